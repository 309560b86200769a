//! Typed RabbitMQ handlers on threads, with retries, dead-lettering, publisher confirms,
//! reconnection and graceful shutdown. `rabbitkit-async` has the same API on tokio.
//!
//! ```no_run
//! use rabbitkit_sync::prelude::*;
//!
//! #[derive(serde::Deserialize, serde::Serialize)]
//! struct Order {
//!     id: u64,
//! }
//!
//! fn bill(Json(order): Json<Order>, publisher: Publisher) -> Outcome {
//!     publisher.publish("billing", "invoice.due", Json(&order))?; // returns once confirmed
//!     Ok(()) // acks; an error is retried, then dead-lettered
//! }
//!
//! fn main() -> Result<(), Error> {
//!     let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*");
//!     let invoices = Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*");
//!     let app = Router::new().route(orders, bill).declare(invoices);
//!     SyncBroker::builder(Config::from_env()?).stop_on_signal().start(app)?.run()
//! }
//! ```
//!
//! # Threads
//!
//! Each connection belongs to one thread, and other threads send it requests.
//!
//! | Thread | Job | Source module |
//! |---|---|---|
//! | The owner, which called [`Builder::start`] | Declares, dispatches, settles and reconnects; runs inline handlers | `owner` |
//! | `rabbitkit-worker`, up to `concurrency` per route | Runs handlers, unless every route runs inline | `worker_pool` |
//! | `rabbitkit-publisher`, one per publishing connection | Publishes and tracks confirms | `publisher_thread` |
//! | `rabbitkit-admin`, one per [`Admin`] | Executes admin methods | `admin` |
//! | amiquip's I/O thread, `rabbitkit-connect` and `rabbitkit-watchdog` | Socket I/O and heartbeats, connecting, and I/O timeouts | `transport` |
//! | `rabbitkit-signals` | Turns SIGTERM and SIGINT into stop requests | `signals` |
//!
//! The module `marshal` carries requests between these threads, and `runtime` has the executor and
//! the timers with which each thread runs the futures of `rabbitkit-core`.

mod admin;
mod broker;
mod builder;
#[cfg(feature = "json")]
mod contract;
#[cfg(any(feature = "diesel", feature = "postgres"))]
mod database;
mod marshal;
#[cfg(any(feature = "diesel", feature = "postgres"))]
mod outbox;
mod owner;
mod pool;
mod publisher;
mod publisher_thread;
#[cfg(feature = "redis")]
mod redis;
mod result_reader;
mod runtime;
mod signals;
mod transport;

mod worker_pool;

pub use admin::{Admin, Delivery, DeliveryBatch};
pub use broker::SyncBroker;
pub use builder::Builder;
pub use pool::Pool;
pub use publisher::{PendingConfirm, Publisher};
pub use rabbitkit_core::*;
#[cfg(feature = "redis")]
pub use redis::Redis;
pub use result_reader::ResultReader;
#[cfg(any(feature = "diesel", feature = "postgres"))]
pub use {
    database::*,
    outbox::{InboxTransaction, Outbox, Relay},
};

/// A router of blocking functions. See [`rabbitkit_core::Router`] for its methods.
pub type Router = rabbitkit_core::Router<Blocking>;

/// Acks, requeues or rejects one delivery, with blocking methods. See [`rabbitkit_core::Acker`].
pub type Acker = rabbitkit_core::Acker<Blocking>;

/// The items that most applications import.
pub mod prelude {
    #[cfg(feature = "diesel")]
    pub use crate::DieselPostgres;
    #[cfg(feature = "postgres")]
    pub use crate::RustPostgres;
    pub use crate::{Acker, Admin, Publisher, ResultReader, Router, SyncBroker};
    #[cfg(any(feature = "diesel", feature = "postgres"))]
    pub use crate::{InboxTransaction, Outbox, Relay};

    pub use rabbitkit_core::prelude::*;
}

/// The transport and the executor, for rabbitkit's own crates and tests. This module is not part
/// of the public API, and may change in any release.
#[doc(hidden)]
pub mod driver {
    pub use crate::runtime::{current_thread_waker, park_until};
    pub use crate::transport::AmiquipTransport;
    pub use rabbitkit_core::driver::*;
}
