//! The committed rows of `rabbitkit_outbox`.

use rabbitkit_core::{
    SqlValue::{self, Integer, Null, Text},
    driver::{IdRange, NEVER, ParkedRow, Row, StoredMessage, UnparkTarget},
};
use std::collections::{BTreeMap, BTreeSet};

/// A row that was refused this often no longer keeps the test broker from being idle, because a
/// nacked row is retried without limit.
const MAX_AWAITED_ATTEMPTS: i64 = 8;

pub(super) struct OutboxRow {
    message: StoredMessage,
    enqueued_at: i64,
    attempts: i64,
    retry_at: Option<i64>,
    cause: Option<String>,
}

#[derive(Default)]
pub(super) struct OutboxTable {
    rows: BTreeMap<i64, OutboxRow>,
    last_id: i64,
}

impl OutboxTable {
    /// Takes the next id, which a rollback does not return.
    pub fn create_row(&mut self, message: StoredMessage, now: i64) -> (i64, OutboxRow) {
        self.last_id += 1;
        (
            self.last_id,
            OutboxRow { message, enqueued_at: now, attempts: 0, retry_at: None, cause: None },
        )
    }

    pub fn commit(&mut self, rows: Vec<(i64, OutboxRow)>) {
        self.rows.extend(rows);
    }

    /// Returns the rows that are not parked and follow no parked row with their key, in id order.
    fn list_publishable(&self) -> impl Iterator<Item = (i64, &OutboxRow)> {
        let mut blocked_keys = BTreeSet::new();
        self.rows.iter().map(|(id, row)| (*id, row)).filter(move |&(_, row)| {
            let key = row.message.ordering_key.as_deref();
            if row.retry_at.is_some() {
                blocked_keys.extend(key);
                return false;
            }
            key.is_none_or(|key| !blocked_keys.contains(key))
        })
    }

    /// Whether a row is publishable, or is parked and will be retried soon.
    pub fn has_pending_rows(&self) -> bool {
        let is_awaited = |row: &OutboxRow| row.attempts < MAX_AWAITED_ATTEMPTS;
        self.list_publishable().next().is_some()
            || self
                .rows
                .values()
                .any(|row| is_awaited(row) && row.retry_at.is_some_and(|at| at != NEVER))
    }

    /// Returns 0 if a row is publishable, and otherwise the time of the next retry.
    pub fn find_next_work(&self) -> Option<i64> {
        let find_next_retry =
            || self.rows.values().filter_map(|row| row.retry_at).min().filter(|at| *at != NEVER);
        self.list_publishable().next().map(|_| 0).or_else(find_next_retry)
    }

    pub fn read(&self, ranges: &[IdRange], max_count: usize, max_size: usize) -> Vec<Row> {
        let is_requested = |id| ranges.iter().any(|range| (range.first..=range.last).contains(&id));
        let mut rows = Vec::new();
        let mut size = 0;
        for (id, row) in self.list_publishable().filter(|(id, _)| is_requested(*id)) {
            if rows.len() >= max_count || size >= max_size {
                break;
            }
            size += row.message.size();
            let columns = [id, row.enqueued_at, row.attempts].map(Integer);
            rows.push(columns.into_iter().chain(row.message.to_columns()).collect());
        }
        rows
    }

    /// Returns the ids of the deleted rows.
    pub fn delete(&mut self, ids: &[i64], max_enqueued_at: i64) -> Vec<i64> {
        let mut ids = ids.to_vec();
        ids.retain(|id| self.rows.get(id).is_some_and(|row| row.enqueued_at <= max_enqueued_at));
        for id in &ids {
            self.rows.remove(id);
        }
        ids
    }

    pub fn park(&mut self, parked: &ParkedRow, retry_at: Option<i64>) {
        if let Some(row) = self.rows.get_mut(&parked.id)
            && row.enqueued_at == parked.enqueued_at
        {
            row.cause = Some(parked.cause.clone());
            row.retry_at = Some(retry_at.unwrap_or(NEVER));
            row.attempts += 1;
        }
    }

    /// Returns the ids of the changed rows.
    pub fn unpark(&mut self, target: UnparkTarget, now: i64) -> Vec<i64> {
        let (UnparkTarget::Due { limit } | UnparkTarget::Range { limit, .. }) = target;
        let is_selected = |id: i64, row: &OutboxRow| match target {
            UnparkTarget::Due { .. } => row.retry_at.is_some_and(|at| at <= now),
            UnparkTarget::Range { ids, .. } => {
                row.cause.is_some() && (ids.first..=ids.last).contains(&id)
            }
        };
        let mut ids = Vec::new();
        for (id, row) in self.rows.iter_mut().filter(|(id, row)| is_selected(**id, row)).take(limit)
        {
            row.retry_at = None;
            if matches!(target, UnparkTarget::Range { .. }) {
                row.cause = None;
                row.attempts = 0;
            }
            ids.push(*id);
        }
        ids
    }

    pub fn delete_parked(&mut self, id: i64) -> Option<i64> {
        self.rows.get(&id)?.cause.as_ref()?;
        self.rows.remove(&id).map(|_| id)
    }

    pub fn list_parked(&self, after_id: i64, limit: usize) -> Vec<Row> {
        let rows = self.rows.iter().filter(|(id, _)| **id > after_id).filter_map(|(id, row)| {
            let message = &row.message;
            Some(vec![
                Integer(*id),
                Text(message.exchange.clone()),
                Text(message.routing_key.clone()),
                SqlValue::Bytes(message.properties.clone()),
                Integer(message.body.len() as i64),
                message.ordering_key.clone().map_or(Null, Text),
                Text(row.cause.clone()?),
                Integer(row.attempts),
                Integer(row.enqueued_at),
                row.retry_at.map_or(Null, Integer),
            ])
        });
        rows.take(limit).collect()
    }

    /// `writer_ids` identifies the open transactions that have inserted a row.
    pub fn inspect(&self, writer_ids: &[String], now: i64) -> Row {
        let waiting_rows = self.rows.values().filter(|row| row.cause.is_none());
        let waiting_count = waiting_rows.clone().count();
        let due_rows = self.rows.values().filter(|row| row.retry_at.is_some_and(|at| at <= now));
        vec![
            Integer(waiting_count as i64),
            waiting_rows.map(|row| now - row.enqueued_at).max().map_or(Null, Integer),
            Integer((self.rows.len() - waiting_count) as i64),
            Integer(due_rows.count() as i64),
            self.rows.last_key_value().map_or(Null, |(id, _)| Integer(*id)),
            self.list_publishable().next().map_or(Null, |(id, _)| Integer(id)),
            if writer_ids.is_empty() { Null } else { Text(writer_ids.join(",")) },
        ]
    }
}
