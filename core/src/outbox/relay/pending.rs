//! The rows that the relay has read, until they are deleted or parked.

use crate::outbox::{DatabaseError, IdRange, StoredMessage, row::Columns};
use std::collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry};

/// A row of `Operation::Read`.
#[derive(Debug)]
pub(super) struct OutboxRow {
    pub id: i64,
    pub enqueued_at: i64,
    pub attempts: u64,
    pub message: StoredMessage,
}

/// What remains of a row once its message is with the publisher.
#[derive(Debug)]
pub(super) struct PendingRow {
    pub enqueued_at: i64,
    pub attempts: u64,
    /// The position of its publish among all of this relay's, or `None` until it is published.
    pub sequence: Option<u64>,
    size: usize,
    ordering_key: Option<String>,
}

/// The rows in memory. At most one row of each ordering key is unconfirmed, because the broker
/// could refuse it and accept the next.
#[derive(Debug, Default)]
pub(super) struct PendingRows {
    rows: BTreeMap<i64, PendingRow>,
    /// The messages that may be published now.
    ready: VecDeque<(i64, StoredMessage)>,
    /// For each key that has a ready or unconfirmed row, the later messages with that key.
    waiting: HashMap<String, VecDeque<(i64, StoredMessage)>>,
    /// The total size of the messages that are not confirmed.
    size: usize,
}

impl OutboxRow {
    pub fn decode(columns: &mut Columns) -> Result<Self, DatabaseError> {
        Ok(Self {
            id: columns.read()?,
            enqueued_at: columns.read()?,
            attempts: columns.read()?,
            message: StoredMessage::decode(columns)?,
        })
    }
}

impl PendingRows {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn get(&self, id: i64) -> Option<&PendingRow> {
        self.rows.get(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = i64> {
        self.rows.keys().copied()
    }

    pub fn has_row_in(&self, ids: IdRange) -> bool {
        self.rows.range(ids.first..=ids.last).next().is_some()
    }

    pub fn insert(&mut self, row: OutboxRow) {
        let OutboxRow { id, enqueued_at, attempts, mut message } = row;
        let ordering_key = message.ordering_key.take();
        let size = message.size();
        match ordering_key.clone().map(|key| self.waiting.entry(key)) {
            Some(Entry::Occupied(entry)) => entry.into_mut().push_back((id, message)),
            Some(Entry::Vacant(entry)) => {
                entry.insert(VecDeque::new());
                self.ready.push_back((id, message));
            }
            None => self.ready.push_back((id, message)),
        }
        self.size += size;
        self.rows
            .insert(id, PendingRow { enqueued_at, attempts, sequence: None, size, ordering_key });
    }

    /// Takes the next message to publish, and records `sequence` in its row.
    pub fn take_ready(&mut self, sequence: u64) -> Option<(i64, StoredMessage)> {
        let (id, message) = self.ready.pop_front()?;
        self.rows.get_mut(&id)?.sequence = Some(sequence);
        Some((id, message))
    }

    /// Makes the next message with the key of row `id` ready. The row stays until it is removed.
    pub fn record_confirm(&mut self, id: i64) {
        let Some(row) = self.rows.get_mut(&id) else { return };
        self.size -= std::mem::take(&mut row.size);
        if let Some(Entry::Occupied(mut entry)) =
            row.ordering_key.take().map(|key| self.waiting.entry(key))
        {
            match entry.get_mut().pop_front() {
                Some(next) => self.ready.push_back(next),
                None => drop(entry.remove()),
            }
        }
    }

    /// Removes row `id`. Unless it was confirmed, also removes the rows that wait for it.
    pub fn remove(&mut self, id: i64) {
        let Some(row) = self.rows.remove(&id) else { return };
        self.size -= row.size;
        let followers = row.ordering_key.and_then(|key| self.waiting.remove(&key));
        for (follower_id, _) in followers.into_iter().flatten() {
            self.remove(follower_id);
        }
    }

    /// Removes every row that is not published yet.
    pub fn remove_unpublished(&mut self) {
        for (id, _) in std::mem::take(&mut self.ready) {
            self.remove(id);
        }
        for (id, _) in self.waiting.values_mut().flat_map(std::mem::take) {
            self.size -= self.rows.remove(&id).map_or(0, |row| row.size);
        }
    }
}
