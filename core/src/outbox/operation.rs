//! Every request that the outbox, the inbox and the scheduler make of a database.

use super::StoredMessage;
use bytes::Bytes;
use std::time::Duration;

/// The `retry_at` or `due_at` that is never reached.
#[doc(hidden)]
pub const NEVER: i64 = i64::MAX;

/// An atomic database request. A SQL adapter runs [`to_statements`](Self::to_statements), and the
/// test broker interprets it. Times are milliseconds since the Unix epoch, and *now* is the
/// database's clock. Each variant lists the columns of its result, if it has one.
///
/// An outbox row is *publishable* if its `retry_at` is null, and no row with a lower id and the
/// same `ordering_key` has a `retry_at`.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Operation {
    /// Creates the tables unless they exist.
    Migrate,
    /// Inserts outbox rows, in order.
    Enqueue(Vec<StoredMessage>),
    /// Renews the lease of `holder`, or takes an expired lease and increments the term. Result:
    /// `term`, or no row if another relay holds the lease.
    AcquireLease { holder: String, duration: Duration },
    /// Expires the lease if `holder` has it.
    ReleaseLease { holder: String },
    /// Reads publishable rows in `ranges` in id order, unless the lease has another `holder` or
    /// `term`. Stops after `max_count` rows, or once the bodies and properties read add up to
    /// `max_size`. Result: `id`, `enqueued_at`, `attempts`, then [`StoredMessage::to_columns`].
    Read {
        holder: String,
        term: i64,
        ranges: Vec<IdRange>,
        max_count: usize,
        max_size: usize,
        /// Whether a backlog is expected, so that throughput matters more than round trips.
        is_bulk: bool,
    },
    /// Deletes confirmed rows. A row enqueued after `max_enqueued_at` is kept: after a restore,
    /// another row can have one of the `ids`.
    Delete { ids: Vec<i64>, max_enqueued_at: i64 },
    /// Sets the `cause` and `retry_at` of each row, and increments its `attempts`.
    Park(Vec<ParkedRow>),
    /// Clears the `retry_at` of parked rows, and increments the term. Result: `id`, for each.
    Unpark(UnparkTarget),
    /// Deletes a row that has a `cause`, and increments the term. Result: `id`, if it existed.
    DeleteParked { id: i64 },
    /// Lists rows that have a `cause`, in id order. Result: `id`, `exchange`, `routing_key`,
    /// `properties`, the body size, `ordering_key`, `cause`, `attempts`, `enqueued_at`, `retry_at`.
    ListParked { after_id: i64, limit: usize },
    /// Result, in one row: the count of rows without a `cause`, the age of the oldest of those or
    /// null, the count of rows with a `cause`, the count of rows whose `retry_at` has passed, the
    /// highest id or null, the lowest publishable id or null, and the comma-separated ids of the
    /// open transactions that have written to the outbox, or null.
    Inspect,
    /// Inserts a scheduled message that fires once. Result: `id`.
    Schedule { message: StoredMessage, due_at: i64 },
    /// Inserts or replaces the recurring message `name`. An existing one keeps its id, and also its
    /// `due_at` unless `cron` or `time_zone` has changed. Result: `id`.
    ScheduleRecurring {
        name: String,
        cron: String,
        time_zone: String,
        message: StoredMessage,
        due_at: i64,
    },
    /// Deletes a scheduled message. Result: `id`, if it existed.
    Cancel { id: i64 },
    /// Deletes a recurring message. Result: `id`, if it existed.
    CancelRecurring { name: String },
    /// Sets the `due_at` of a scheduled message. Result: `id`, if it exists.
    Reschedule { id: i64, due_at: i64 },
    /// Lists scheduled messages in id order. Result: `id`, `exchange`, `routing_key`, `due_at`,
    /// `name`, `cron`, `time_zone`.
    ListScheduled { after_id: i64, limit: usize },
    /// Result, in one row: now, the earliest `due_at` of the messages that fire once or null, and
    /// the earliest of the recurring ones or null.
    FindNextDue,
    /// Moves up to `limit` due messages that fire once to the outbox, by `due_at` and then id.
    /// Result: one row for each.
    FireDue { now: i64, limit: usize },
    /// Reads due recurring messages. Result: `id`, `due_at`, `cron`, `time_zone`, `properties`.
    ReadDueRecurring { now: i64, limit: usize },
    /// Enqueues each firing, unless its row's `due_at` has changed.
    FireRecurring(Vec<RecurringFiring>),
    /// Inserts the inbox rows that do not exist. `message_ids` is sorted and has no duplicates.
    /// Result: `message_id`, for each inserted row.
    Claim { consumer: String, message_ids: Vec<Bytes>, retention: Duration, stream_offset: i64 },
    /// Deletes up to `limit` expired inbox rows, except those whose `stream_offset` is at or above
    /// their consumer's `next_offset`. Result: one row for each.
    Prune { limit: usize },
    /// Inserts or replaces the position of a stream's consumer group.
    StoreOffset { consumer: String, next_offset: i64, fingerprint: String },
    /// Result: `next_offset` and `fingerprint`, if they are stored.
    LoadOffset { consumer: String },
}

/// The outbox ids from `first` to `last`, inclusive.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    pub first: i64,
    pub last: i64,
}

/// An outbox row that the broker refused.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkedRow {
    pub id: i64,
    /// Identifies the row together with `id`.
    pub enqueued_at: i64,
    pub cause: String,
    /// The time from now until `retry_at`, or `None` for [`NEVER`].
    pub retry_delay: Option<Duration>,
}

/// The rows of [`Operation::Unpark`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnparkTarget {
    /// Up to `limit` rows whose `retry_at` has passed. They keep their `cause` and `attempts`.
    Due { limit: usize },
    /// Up to `limit` rows with a `cause` and an id in `ids`, lowest first. Their `cause` and
    /// `attempts` are reset.
    Range { ids: IdRange, limit: usize },
}

/// One firing of a recurring message.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct RecurringFiring {
    pub id: i64,
    pub due_at: i64,
    pub next_due_at: i64,
    /// Replaces the stored properties in the outbox row.
    pub properties: Bytes,
}

impl Operation {
    /// Returns the name used in errors.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Migrate => "creating the outbox tables",
            Self::AcquireLease { .. } | Self::ReleaseLease { .. } => "updating the relay's lease",
            Self::Read { .. } | Self::ListParked { .. } | Self::Inspect => "reading the outbox",
            Self::Enqueue(_)
            | Self::Delete { .. }
            | Self::Park(_)
            | Self::Unpark(_)
            | Self::DeleteParked { .. } => "updating the outbox",
            Self::ListScheduled { .. } | Self::FindNextDue | Self::ReadDueRecurring { .. } => {
                "reading the schedule"
            }
            Self::Schedule { .. }
            | Self::ScheduleRecurring { .. }
            | Self::Cancel { .. }
            | Self::CancelRecurring { .. }
            | Self::Reschedule { .. }
            | Self::FireDue { .. }
            | Self::FireRecurring(_) => "updating the schedule",
            Self::Claim { .. } | Self::Prune { .. } => "updating the inbox",
            Self::StoreOffset { .. } | Self::LoadOffset { .. } => "accessing a stream offset",
        }
    }
}
