//! Schedules, moves, cancels and lists messages.

use super::{
    Database, DatabaseError, Executor, NEVER, Operation, Outbox, OutboxError, Recurrence, Row,
    SqlValue,
    methods::define_methods,
    parked::MAX_PAGE_SIZE,
    row::{Columns, FromColumn, decode_rows},
};
use crate::{Outgoing, ShortStr};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::atomic::Ordering::Relaxed, time::SystemTime};

/// The id of a scheduled message. Store it to cancel or move the message later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ScheduleId(pub i64);

impl fmt::Display for ScheduleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A message that waits in the schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScheduledMessage {
    /// The id that `cancel` and `reschedule` take.
    pub id: ScheduleId,
    /// The exchange that the message is published to.
    pub exchange: String,
    /// The routing key.
    pub routing_key: String,
    /// When it fires next, or `None` for a recurring message that has no further firing.
    pub due_at: Option<SystemTime>,
    /// The name of a recurring message.
    pub name: Option<String>,
    /// The cron expression of a recurring message.
    pub cron: Option<String>,
    /// The time zone of a recurring message.
    pub time_zone: Option<String>,
}

impl ScheduledMessage {
    fn decode(columns: &mut Columns) -> Result<Self, DatabaseError> {
        Ok(Self {
            id: ScheduleId(columns.read()?),
            exchange: columns.read()?,
            routing_key: columns.read()?,
            due_at: match columns.read()? {
                NEVER => None,
                millis => SystemTime::from_column(SqlValue::Integer(millis)),
            },
            name: columns.read()?,
            cron: columns.read()?,
            time_zone: columns.read()?,
        })
    }
}

impl<M, D: Database> Outbox<M, D> {
    async fn update_schedule(
        &self,
        transaction: &mut impl Executor<D>,
        operation: Operation,
    ) -> Result<Vec<Row>, OutboxError> {
        let rows = transaction.execute_operation(&operation).await?;
        self.shared.is_schedule_changed.store(true, Relaxed);
        Ok(rows)
    }
}

define_methods! {
    Outbox, self.runtime();

    /// Schedules `message` in `transaction`, to be published at `due_at` on the database's clock.
    /// A time in the past publishes it at once.
    #[doc(alias("delay", "publish_at"))]
    pub async fn schedule(
        &self,
        transaction: &mut impl Executor<D>,
        message: Outgoing,
        due_at: impl Into<SystemTime>,
    ) -> Result<ScheduleId, OutboxError> {
        let due_at = encode_due_time(due_at.into())?;
        let operation = Operation::Schedule { message: self.encode(message).await?, due_at };
        let rows = self.update_schedule(transaction, operation).await?;
        Ok(ScheduleId(Columns::from_first_row(rows).read()?))
    }

    /// Cancels a scheduled or recurring message in `transaction`. Returns `false` if it has
    /// already fired or been cancelled.
    pub async fn cancel(
        &self,
        transaction: &mut impl Executor<D>,
        id: ScheduleId,
    ) -> Result<bool, OutboxError> {
        Ok(!self.update_schedule(transaction, Operation::Cancel { id: id.0 }).await?.is_empty())
    }

    /// Moves a scheduled message, or the next firing of a recurring one, to `due_at`. Returns
    /// `false` if it has already fired or been cancelled.
    pub async fn reschedule(
        &self,
        transaction: &mut impl Executor<D>,
        id: ScheduleId,
        due_at: impl Into<SystemTime>,
    ) -> Result<bool, OutboxError> {
        let operation = Operation::Reschedule { id: id.0, due_at: encode_due_time(due_at.into())? };
        Ok(!self.update_schedule(transaction, operation).await?.is_empty())
    }

    /// Publishes `message` at each time of `recurrence`, each time with a new message id.
    ///
    /// This replaces any recurring message called `name`, so every instance can call it at
    /// startup. The next firing moves only if the expression or the time zone has changed.
    #[doc(alias = "cron")]
    pub async fn schedule_recurring(
        &self,
        transaction: &mut impl Executor<D>,
        name: &str,
        recurrence: Recurrence,
        message: Outgoing,
    ) -> Result<ScheduleId, OutboxError> {
        let operation = Operation::ScheduleRecurring {
            name: validate_name(name)?,
            cron: recurrence.expression().into(),
            time_zone: recurrence.time_zone().into(),
            due_at: recurrence.find_first_due_time(self.runtime().wall_time())?,
            // The firings are not part of the trace that registers them.
            message: self.encode_untraced(message).await?,
        };
        let rows = self.update_schedule(transaction, operation).await?;
        Ok(ScheduleId(Columns::from_first_row(rows).read()?))
    }

    /// Cancels the recurring message `name`. Returns `false` if there is none.
    pub async fn cancel_recurring(
        &self,
        transaction: &mut impl Executor<D>,
        name: &str,
    ) -> Result<bool, OutboxError> {
        let operation = Operation::CancelRecurring { name: validate_name(name)? };
        Ok(!self.update_schedule(transaction, operation).await?.is_empty())
    }

    /// Returns up to `limit` scheduled and recurring messages with an id above `after`, in id
    /// order. One call returns at most 1,000.
    pub async fn list_scheduled(
        &self,
        after: Option<ScheduleId>,
        limit: usize,
    ) -> Result<Vec<ScheduledMessage>, OutboxError> {
        let after_id = after.map_or(0, |id| id.0);
        let operation = Operation::ListScheduled { after_id, limit: limit.min(MAX_PAGE_SIZE) };
        Ok(decode_rows(self.execute(operation).await?, ScheduledMessage::decode)?)
    }
}

/// Rounds up to milliseconds, so that a message never fires early.
fn encode_due_time(time: SystemTime) -> Result<i64, OutboxError> {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let millis = i64::try_from(since_epoch.as_nanos().div_ceil(1_000_000)).ok();
    millis.filter(|millis| *millis != NEVER).ok_or_else(|| {
        OutboxError::InvalidSchedule(format!(
            "`due_at` is {} s after 1970, which is out of range",
            since_epoch.as_secs()
        ))
    })
}

fn validate_name(name: &str) -> Result<String, OutboxError> {
    if (1..=ShortStr::MAX_LEN).contains(&name.len()) && !name.contains('\0') {
        return Ok(name.into());
    }
    Err(OutboxError::InvalidSchedule(format!(
        "the name of a recurring message must have 1 to {} bytes, none of them NUL; it has {}",
        ShortStr::MAX_LEN,
        name.len()
    )))
}
