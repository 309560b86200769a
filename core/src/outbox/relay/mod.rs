//! The relay, which publishes committed outbox rows.
//!
//! `state` is its sans-IO state machine, and `task` executes that machine's actions. `unread` tracks
//! the ids that remain to be read, `pending` the rows in memory, and `refusal` decides which failed
//! publishes park their row. `monitor` reports to the status and the metrics.

mod handle;
mod monitor;
mod pending;
mod refusal;
mod slot;
mod state;
mod task;
#[cfg(test)]
mod tests;
mod unread;

pub use handle::Relay;
pub(crate) use handle::{RelayAttachment, attach_relay};
pub(super) use monitor::{Inspection, Monitor, Subsystem};
