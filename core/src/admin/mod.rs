//! The admin API: declares, binds, deletes, purges, queue depths and `basic.get`.
//!
//! [`AdminEngine`] is the sans-IO state machine that owns the connection and its channels.
//! [`AdminClient`] composes each operation from AMQP methods, which it sends through the engine.
//! The `Admin` of each broker crate wraps a client and drives its engine.

mod batch;
mod channel;
mod client;
mod depth;
mod engine;
mod error_context;
mod fetch;
mod lease;
mod republish;
mod topology;
mod validation;

pub use batch::{BatchedDelivery, DeliveryTag, UnackedBatch, UnackedDelivery};
pub use client::AdminClient;
pub use depth::QueueDepth;
pub use engine::AdminEngine;
