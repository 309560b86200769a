//! The consumer side: [`ConsumerEngine`], a sans-IO state machine, and the workers that run
//! handlers.
//!
//! One delivery passes through these modules:
//!
//! 1. `consumer` receives `Event::Delivered` from the transport, and passes it to the subscription
//!    that owns the channel.
//! 2. `subscription` records the delivery tag as unsettled, and enqueues a `Job` in the route's
//!    `work_queue`.
//! 3. One of the `workers` dequeues the job, runs it through its `route`, and sends a
//!    [`JobResult`] to the engine as a `command`. `inline_job` does this on the owner thread.
//! 4. `settlement` applies the result's `Disposition`. A failed delivery waits in
//!    `pending_failures` until the broker confirms its republish to a delay or dead-letter queue.
//! 5. `ack_tracker` buffers the ack or reject. When `ack_batcher` finds the batch full or due, the
//!    subscription sends it to the transport in the fewest frames.
//!
//! A `managed_route` drives the subscriptions of one route, one for each of its `partitions`, and
//! applies each `route_change` that a [`Handle`] requests.
//!
//! # Terms
//!
//! - The *owner thread* polls the engine. An *inline* handler runs on it, instead of on a worker.
//! - The *prefetch window* is a consumer's unacked deliveries. It is full at the prefetch count.
//! - A *resize* changes the prefetch count, which requires replacing the consumer.
//! - A *standby* is a consumer that waits behind a queue's single active consumer.

mod ack_batcher;
mod ack_tracker;
mod close_barrier;
mod command;
mod consumer;
mod consumer_group;
mod declarer;
mod handle;
mod hooks;
mod inline_job;
mod inline_scheduler;
mod managed_route;
mod method_sequence;
mod partitions;
mod pending_failures;
mod prefetch;
mod queue_profile;
mod redelivery;
mod route;
mod route_change;
mod route_factory;
mod settlement;
mod setup;
mod stall_monitor;
mod stream_position;
mod subscription;
mod topology_registry;
mod work_queue;
mod workers;

pub(crate) use ack_tracker::AckTracker;
pub(crate) use close_barrier::{CloseAction, CloseBarrier};
pub use command::JobResult;
pub use consumer::ConsumerEngine;
pub use handle::Handle;
pub use hooks::Hooks;
pub use inline_job::InlineJob;
pub use route_change::RouteChange;
pub use setup::{BrokerOptions, EngineLauncher, ExecutionMode, PreparedBroker};
