//! Exports a router's topology as RabbitMQ definitions, AsyncAPI, a Mermaid diagram or user
//! permissions. No connection is needed.
//!
//! ```
//! use rabbitkit_core::export::{AsyncApi, Definitions, mermaid, schemars::JsonSchema};
//! use rabbitkit_core::{Blocking, Exchange, Json, Queue, Router};
//!
//! #[derive(serde::Deserialize, JsonSchema)]
//! #[schemars(crate = "rabbitkit_core::export::schemars")]
//! struct Order {
//!     id: u64,
//! }
//!
//! let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*");
//! let router = Router::<Blocking>::new().route(orders, |Json(_): Json<Order>| {});
//! let topology = router.topology()?;
//!
//! let definitions = Definitions::new(&topology).to_json()?;
//! let api = AsyncApi::new(&topology, "Billing", "1.0.0").payload::<Order>("orders").to_json()?;
//! let diagram = mermaid(&topology);
//! # assert!(definitions.contains("orders.dlq") && api.contains("Order") && diagram.contains("shop"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each file imports only from those before it: `error`, `arguments`, `exchange_type`,
// `permissions`, `definitions`, `asyncapi`, `mermaid`.
mod arguments;
mod asyncapi;
mod definitions;
mod error;
mod exchange_type;
mod mermaid;
mod permissions;

pub use arguments::arguments_to_json;
pub use asyncapi::AsyncApi;
pub use definitions::Definitions;
pub use error::ExportError;
pub use mermaid::mermaid;
pub use permissions::Permissions;
pub use schemars;
