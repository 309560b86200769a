//! Runs a rabbitkit router on an in-memory RabbitMQ with a virtual clock.
//!
//! The engines, the pipeline and the topology are the ones that run in production. Only the broker
//! and the clock are replaced, so a test needs no server and an hour of retry delays completes
//! instantly.
//!
//! ```
//! use rabbitkit_core::{Blocking, Failure, Outcome, Queue, Retry, Router, Settlement};
//! use rabbitkit_testkit::TestBroker;
//! use std::time::Duration;
//!
//! fn send(address: String) -> Outcome {
//!     Err(Failure::transient(format!("no mail server for {address}")))
//! }
//!
//! let mail = Queue::quorum("mail").retry(Retry::after_secs([3600]));
//! let mut broker = TestBroker::start(Router::<Blocking>::new().route(mail, send));
//!
//! broker.publish("", "mail", "a@example.com");
//! broker.advance(Duration::from_secs(3600));
//!
//! assert_eq!(broker.settlements("mail"), [Settlement::Retry, Settlement::DeadLetter]);
//! assert_eq!(broker.dead_letters("mail")[0].attempts, 2);
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `json` (default) | JSON decoding of the messages in queues and taps, and assertions for contracts |
//! | `outbox` | `MemoryDatabase`, for the outbox, the inbox and the scheduler |
//! | `tokio` | `AsyncTestBroker`, for handlers that use tokio's timers or I/O |
//! | `live` | the module `live`: fixtures for tests against a real RabbitMQ |

#[cfg(feature = "tokio")]
mod async_broker;
mod broker;
mod builder;
mod controls;
#[cfg(feature = "outbox")]
mod database;
mod instance;
mod model;
mod service;
mod settlement_log;
mod simulation;

#[cfg(feature = "live")]
pub mod live;

#[cfg(feature = "tokio")]
pub use async_broker::AsyncTestBroker;
pub use broker::TestBroker;
pub use builder::Builder;
pub use controls::Controls;
#[cfg(feature = "outbox")]
pub use database::{MemoryConnection, MemoryDatabase, MemoryTransaction};
pub use instance::Instance;
pub use model::{QueueState, RabbitMqVersion};
pub use simulation::abort_service;

/// The in-memory RabbitMQ node that [`Controls::with_node`] exposes. It uses the internal driver
/// protocol, so it may change in any release.
#[doc(hidden)]
pub mod node {
    pub use crate::model::{ClientId, Model, PublishFault, PublishOutcome, Reachability};
}
