//! Typed RabbitMQ handlers on tokio, with retries, dead-lettering, publisher confirms,
//! reconnection and graceful shutdown. `rabbitkit-sync` has the same API on threads.
//!
//! ```no_run
//! use rabbitkit_async::prelude::*;
//!
//! #[derive(serde::Deserialize, serde::Serialize)]
//! struct Order {
//!     id: u64,
//! }
//!
//! async fn bill(Json(order): Json<Order>, publisher: Publisher) -> Outcome {
//!     publisher.publish("billing", "invoice.due", Json(&order)).await?; // returns once confirmed
//!     Ok(()) // acks; an error is retried, then dead-lettered
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Error> {
//!     let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*");
//!     let invoices = Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*");
//!     let app = Router::new().route(orders, bill).declare(invoices);
//!     AsyncBroker::builder(Config::from_env()?).stop_on_signal().start(app).await?.run().await
//! }
//! ```
//!
//! # Tasks
//!
//! Each connection belongs to one task, and other tasks send it requests.
//!
//! | Task | Job | Source module |
//! |---|---|---|
//! | The owner, spawned by [`Builder::start`] | Declares, dispatches, settles and reconnects | `owner` |
//! | Workers, up to `concurrency` per route | Run handlers | `runtime` |
//! | The publisher, one per publishing connection | Publishes and tracks confirms | `publisher_task` |
//! | lapin's I/O thread and its tasks | Socket I/O on the thread; heartbeats on a task | `transport` |
//! | The `rabbitkit-signals` threads | Turn SIGTERM and SIGINT into stop requests | `signals` |

mod admin;
mod broker;
mod builder;
#[cfg(feature = "json")]
mod contract;
#[cfg(any(feature = "sqlite", feature = "sqlx", feature = "tokio-postgres"))]
mod database;
#[cfg(any(feature = "sqlite", feature = "sqlx", feature = "tokio-postgres"))]
mod outbox;
mod owner;
mod pool;
mod publisher;
mod publisher_task;
#[cfg(feature = "redis")]
mod redis;
mod result_reader;
mod runtime;
mod signals;
mod transport;

pub use admin::{Admin, Delivery, DeliveryBatch};
pub use broker::AsyncBroker;
pub use builder::Builder;
pub use pool::Pool;
pub use publisher::{PendingConfirm, Publisher};
pub use rabbitkit_core::*;
#[cfg(feature = "redis")]
pub use redis::Redis;
pub use result_reader::ResultReader;
#[cfg(any(feature = "sqlite", feature = "sqlx", feature = "tokio-postgres"))]
pub use {
    database::*,
    outbox::{InboxTransaction, Outbox, Relay},
};

/// A router of async functions. See [`rabbitkit_core::Router`] for its methods.
pub type Router = rabbitkit_core::Router<Async>;

/// Acks, requeues or rejects one delivery, with async methods. See [`rabbitkit_core::Acker`].
pub type Acker = rabbitkit_core::Acker<Async>;

/// The items that most applications import.
pub mod prelude {
    #[cfg(feature = "sqlx")]
    pub use crate::SqlxPostgres;
    #[cfg(feature = "sqlite")]
    pub use crate::SqlxSqlite;
    #[cfg(feature = "tokio-postgres")]
    pub use crate::TokioPostgres;
    pub use crate::{Acker, Admin, AsyncBroker, Publisher, ResultReader, Router};
    #[cfg(any(feature = "sqlite", feature = "sqlx", feature = "tokio-postgres"))]
    pub use crate::{InboxTransaction, Outbox, Relay};

    pub use rabbitkit_core::prelude::*;
}
