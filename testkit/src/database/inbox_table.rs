//! The rows of `rabbitkit_inbox` and `rabbitkit_offsets`.

use rabbitkit_core::{Bytes, SqlValue, driver::Row};
use std::collections::BTreeMap;

/// The consumer and the message id.
type InboxKey = (String, Bytes);

struct InboxRow {
    expires_at: i64,
    stream_offset: i64,
}

struct OffsetRow {
    next_offset: i64,
    fingerprint: String,
}

/// The rows that one transaction has written.
#[derive(Default)]
pub(super) struct InboxWrites(InboxTable);

#[derive(Default)]
pub(super) struct InboxTable {
    rows: BTreeMap<InboxKey, InboxRow>,
    offsets: BTreeMap<String, OffsetRow>,
}

impl InboxWrites {
    pub fn has_any_claim(&self, consumer: &str, message_ids: &[Bytes]) -> bool {
        message_ids.iter().any(|id| self.0.rows.contains_key(&(consumer.into(), id.clone())))
    }

    pub fn has_offset(&self, consumer: &str) -> bool {
        self.0.offsets.contains_key(consumer)
    }

    pub fn store_offset(&mut self, consumer: &str, next_offset: i64, fingerprint: &str) {
        let row = OffsetRow { next_offset, fingerprint: fingerprint.into() };
        self.0.offsets.insert(consumer.into(), row);
    }
}

impl InboxTable {
    pub fn commit(&mut self, writes: InboxWrites) {
        self.rows.extend(writes.0.rows);
        self.offsets.extend(writes.0.offsets);
    }

    /// Inserts the ids that are new, and returns a row for each.
    pub fn claim(
        &self,
        writes: &mut InboxWrites,
        consumer: &str,
        message_ids: &[Bytes],
        expires_at: i64,
        stream_offset: i64,
    ) -> Vec<Row> {
        let mut new_ids = Vec::new();
        for id in message_ids {
            let key = (consumer.into(), id.clone());
            if !self.rows.contains_key(&key) && !writes.0.rows.contains_key(&key) {
                writes.0.rows.insert(key, InboxRow { expires_at, stream_offset });
                new_ids.push(vec![SqlValue::Bytes(id.clone())]);
            }
        }
        new_ids
    }

    /// Returns the rows that no consumer group would read again after a restart.
    fn list_prunable(&self) -> impl Iterator<Item = (&InboxKey, &InboxRow)> {
        self.rows.iter().filter(|((consumer, _), row)| {
            self.offsets.get(consumer).is_none_or(|offset| row.stream_offset < offset.next_offset)
        })
    }

    pub fn find_next_expiry(&self) -> Option<i64> {
        self.list_prunable().map(|(_, row)| row.expires_at).min()
    }

    /// Returns the expiry time of each deleted row.
    pub fn prune(&mut self, limit: usize, now: i64) -> Vec<i64> {
        let expired_rows = self.list_prunable().filter(|(_, row)| row.expires_at <= now);
        let keys = Vec::from_iter(expired_rows.take(limit).map(|(key, _)| key.clone()));
        keys.iter().filter_map(|key| self.rows.remove(key)).map(|row| row.expires_at).collect()
    }

    pub fn load_offset(&self, consumer: &str) -> Option<Row> {
        let OffsetRow { next_offset, fingerprint } = self.offsets.get(consumer)?;
        Some(vec![SqlValue::Integer(*next_offset), SqlValue::Text(fingerprint.clone())])
    }
}
