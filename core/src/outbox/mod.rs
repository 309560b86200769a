//! The transactional outbox, the inbox and the scheduler, on the user's own database.
//!
//! `client` is the user's API. It turns each call into an `operation`, which `sql` renders and a
//! `database` adapter executes. `relay` publishes the committed rows, `scheduler` enqueues the due
//! ones, and `inbox` runs handlers in a transaction.

mod client;
mod database;
mod error;
mod inbox;
mod methods;
mod operation;
mod parked;
mod postgres_protocol;
mod recurrence;
mod relay;
mod row;
mod schedule;
mod scheduler;
mod signal;
mod sql;
mod stored_message;
mod transaction;

pub use client::Outbox;
pub use database::{Commit, Database, Executor, IntoDatabase, RelayTiming};
pub use error::{DatabaseError, DatabaseErrorKind, OutboxError};
pub use operation::{IdRange, NEVER, Operation, ParkedRow, RecurringFiring, UnparkTarget};
pub use parked::{OutboxId, ParkedMessage};
pub use recurrence::Recurrence;
pub use relay::Relay;
pub(crate) use relay::{RelayAttachment, attach_relay};
pub use row::{Row, SqlValue};
pub use schedule::{ScheduleId, ScheduledMessage};
pub use signal::Signals;
pub use sql::{Dialect, Statement};
pub use stored_message::StoredMessage;
pub use transaction::InboxTransaction;
