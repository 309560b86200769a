//! Lists, retries and deletes the outbox rows that the broker refused.

use super::{
    Database, DatabaseError, IdRange, NEVER, Operation, Outbox, OutboxError, SqlValue,
    UnparkTarget,
    methods::define_methods,
    row::{Columns, FromColumn, decode_rows},
};
use crate::Properties;
use std::{fmt, time::SystemTime};

/// The most rows that one call lists.
pub(super) const MAX_PAGE_SIZE: usize = 1000;

/// The id of an outbox row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OutboxId(pub i64);

impl fmt::Display for OutboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An outbox row that the broker refused. Later rows with its ordering key wait for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParkedMessage {
    /// The id of the row.
    pub id: OutboxId,
    /// The exchange that the message is published to.
    pub exchange: String,
    /// The routing key.
    pub routing_key: String,
    /// The `message_id` property.
    pub message_id: Option<String>,
    /// The size of the body, in bytes.
    pub body_size: u64,
    /// The ordering key.
    pub ordering_key: Option<String>,
    /// The error of the last publish.
    pub cause: String,
    /// How many publishes the broker has refused.
    pub attempts: u64,
    /// When the message was enqueued, on the database's clock.
    pub enqueued_at: SystemTime,
    /// When the relay retries it, or `None` if it waits for `retry_parked`.
    pub retry_at: Option<SystemTime>,
}

impl ParkedMessage {
    fn decode(columns: &mut Columns) -> Result<Self, DatabaseError> {
        let id = OutboxId(columns.read()?);
        let exchange = columns.read()?;
        let routing_key = columns.read()?;
        let message_id = Properties::decode(&columns.read()?).message_id;
        let body_size = columns.read()?;
        let ordering_key = columns.read()?;
        let cause = columns.read()?;
        let attempts = columns.read()?;
        let enqueued_at = columns.read()?;
        let retry_at = match columns.read()? {
            // The retry is due, and in progress.
            None => Some(enqueued_at),
            Some(NEVER) => None,
            Some(millis) => SystemTime::from_column(SqlValue::Integer(millis)),
        };
        Ok(Self {
            id,
            exchange,
            routing_key,
            message_id: message_id.map(|id| id.to_string_lossy().into()),
            body_size,
            ordering_key,
            cause,
            attempts,
            enqueued_at,
            retry_at,
        })
    }
}

impl<M, D: Database> Outbox<M, D> {
    /// Runs an operation that increments the lease's term, and returns the ids that it changed.
    async fn update_parked(&self, operation: Operation) -> Result<Vec<i64>, OutboxError> {
        let rows = self.execute(operation).await?;
        self.shared.signals.lease.notify();
        Ok(decode_rows(rows, Columns::read)?)
    }

    async fn unpark(&self, ids: IdRange) -> Result<Vec<i64>, OutboxError> {
        self.update_parked(Operation::Unpark(UnparkTarget::Range {
            ids,
            limit: 10 * MAX_PAGE_SIZE,
        }))
        .await
    }
}

define_methods! {
    Outbox, self.runtime();

    /// Returns up to `limit` parked rows with an id above `after`, in id order. One call returns
    /// at most 1,000.
    pub async fn list_parked(
        &self,
        after: Option<OutboxId>,
        limit: usize,
    ) -> Result<Vec<ParkedMessage>, OutboxError> {
        let after_id = after.map_or(0, |id| id.0);
        let operation = Operation::ListParked { after_id, limit: limit.min(MAX_PAGE_SIZE) };
        Ok(decode_rows(self.execute(operation).await?, ParkedMessage::decode)?)
    }

    /// Has the relay publish a parked row again. Returns `false` if no such row is parked.
    pub async fn retry_parked(&self, id: OutboxId) -> Result<bool, OutboxError> {
        Ok(!self.unpark(IdRange { first: id.0, last: id.0 }).await?.is_empty())
    }

    /// Has the relay publish every parked row again, and returns their count.
    pub async fn retry_all_parked(&self) -> Result<u64, OutboxError> {
        let mut row_count = 0;
        let mut first = 0;
        loop {
            let ids = self.unpark(IdRange { first, last: i64::MAX }).await?;
            let Some(max_id) = ids.iter().max() else { return Ok(row_count) };
            row_count += ids.len() as u64;
            first = max_id.saturating_add(1);
        }
    }

    /// Deletes a parked row, which releases the rows that wait for it. Returns `false` if no such
    /// row is parked.
    pub async fn delete_parked(&self, id: OutboxId) -> Result<bool, OutboxError> {
        Ok(!self.update_parked(Operation::DeleteParked { id: id.0 }).await?.is_empty())
    }
}
