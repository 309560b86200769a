//! The rows of `rabbitkit_schedule`.

use rabbitkit_core::{
    SqlValue::{self, Integer, Null, Text},
    driver::{NEVER, RecurringFiring, Row, StoredMessage},
};
use std::collections::BTreeMap;

#[derive(Clone)]
struct ScheduleRow {
    message: StoredMessage,
    due_at: i64,
    recurrence: Option<StoredRecurrence>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct StoredRecurrence {
    name: String,
    cron: String,
    time_zone: String,
}

/// One transaction's version of each row that it has written, or `None` for a deleted row.
#[derive(Default)]
pub(super) struct ScheduleWrites(BTreeMap<i64, Option<ScheduleRow>>);

#[derive(Default)]
pub(super) struct ScheduleTable {
    rows: BTreeMap<i64, ScheduleRow>,
    last_id: i64,
}

impl ScheduleRow {
    fn has_name(&self, name: &str) -> bool {
        self.recurrence.as_ref().is_some_and(|recurrence| recurrence.name == name)
    }
}

impl ScheduleWrites {
    pub fn contains(&self, id: i64) -> bool {
        self.0.contains_key(&id)
    }
}

impl ScheduleTable {
    pub fn commit(&mut self, writes: ScheduleWrites) {
        for (id, row) in writes.0 {
            match row {
                Some(row) => self.rows.insert(id, row),
                None => self.rows.remove(&id),
            };
        }
    }

    /// Returns row `id` as the transaction with `writes` sees it.
    fn get_row<'a>(&'a self, writes: &'a ScheduleWrites, id: i64) -> Option<&'a ScheduleRow> {
        writes.0.get(&id).map_or_else(|| self.rows.get(&id), Option::as_ref)
    }

    fn find_id(&self, writes: &ScheduleWrites, name: &str) -> Option<i64> {
        let mut ids = writes.0.keys().chain(self.rows.keys()).copied();
        ids.find(|id| self.get_row(writes, *id).is_some_and(|row| row.has_name(name)))
    }

    /// Whether `writes` changes or deletes the committed row `id`. An uncommitted insert is
    /// invisible, so nothing waits for it.
    pub fn is_id_locked(&self, id: i64, writes: &ScheduleWrites) -> bool {
        self.rows.contains_key(&id) && writes.contains(id)
    }

    /// Whether `writes` inserts, changes or deletes the recurring message `name`.
    pub fn is_name_locked(&self, name: &str, writes: &ScheduleWrites) -> bool {
        writes.0.iter().any(|(id, row)| {
            row.as_ref().or(self.rows.get(id)).is_some_and(|row| row.has_name(name))
        })
    }

    pub fn insert(
        &mut self,
        writes: &mut ScheduleWrites,
        message: &StoredMessage,
        due_at: i64,
        recurrence: Option<StoredRecurrence>,
    ) -> i64 {
        self.last_id += 1;
        let row = ScheduleRow { message: message.clone(), due_at, recurrence };
        writes.0.insert(self.last_id, Some(row));
        self.last_id
    }

    pub fn upsert(
        &mut self,
        writes: &mut ScheduleWrites,
        message: &StoredMessage,
        due_at: i64,
        [name, cron, time_zone]: [&str; 3],
    ) -> i64 {
        let recurrence = Some(StoredRecurrence {
            name: name.into(),
            cron: cron.into(),
            time_zone: time_zone.into(),
        });
        let Some(id) = self.find_id(writes, name) else {
            return self.insert(writes, message, due_at, recurrence);
        };
        let unchanged_row = self.get_row(writes, id).filter(|row| row.recurrence == recurrence);
        let due_at = unchanged_row.map_or(due_at, |row| row.due_at);
        writes.0.insert(id, Some(ScheduleRow { message: message.clone(), due_at, recurrence }));
        id
    }

    pub fn cancel(&self, writes: &mut ScheduleWrites, id: i64) -> Option<i64> {
        self.get_row(writes, id)?;
        writes.0.insert(id, None);
        Some(id)
    }

    pub fn cancel_recurring(&self, writes: &mut ScheduleWrites, name: &str) -> Option<i64> {
        let id = self.find_id(writes, name)?;
        self.cancel(writes, id)
    }

    pub fn reschedule(&self, writes: &mut ScheduleWrites, id: i64, due_at: i64) -> Option<i64> {
        let row = ScheduleRow { due_at, ..self.get_row(writes, id)?.clone() };
        writes.0.insert(id, Some(row));
        Some(id)
    }

    pub fn list(&self, after_id: i64, limit: usize) -> Vec<Row> {
        let rows = self.rows.iter().filter(|(id, _)| **id > after_id).map(|(id, row)| {
            let texts = row.recurrence.clone().map_or([Null, Null, Null], |recurrence| {
                [recurrence.name, recurrence.cron, recurrence.time_zone].map(Text)
            });
            let exchange = Text(row.message.exchange.clone());
            let routing_key = Text(row.message.routing_key.clone());
            [Integer(*id), exchange, routing_key, Integer(row.due_at)]
                .into_iter()
                .chain(texts)
                .collect()
        });
        rows.take(limit).collect()
    }

    pub fn find_next_due_time(&self) -> Option<i64> {
        self.rows.values().map(|row| row.due_at).min().filter(|due_at| *due_at != NEVER)
    }

    pub fn has_due_rows(&self, now: i64, is_locked: impl Fn(i64) -> bool) -> bool {
        self.rows.iter().any(|(id, row)| row.due_at <= now && !is_locked(*id))
    }

    /// Returns the result of `Operation::FindNextDue`.
    pub fn find_next_due(&self, now: i64) -> Row {
        let find_earliest = |is_recurring| {
            let rows = self.rows.values().filter(|row| row.recurrence.is_some() == is_recurring);
            rows.map(|row| row.due_at).min().map_or(Null, Integer)
        };
        vec![Integer(now), find_earliest(false), find_earliest(true)]
    }

    /// Returns the due rows of one kind, by due time and then by id.
    fn list_due(&self, now: i64, is_recurring: bool) -> Vec<(i64, &ScheduleRow)> {
        let mut rows = Vec::from_iter(self.rows.iter().map(|(id, row)| (*id, row)));
        rows.retain(|(_, row)| row.due_at <= now && row.recurrence.is_some() == is_recurring);
        rows.sort_by_key(|(_, row)| row.due_at);
        rows
    }

    /// Removes the due messages that fire once, except those that a transaction has locked.
    pub fn take_due(
        &mut self,
        now: i64,
        limit: usize,
        is_locked: impl Fn(i64) -> bool,
    ) -> Vec<StoredMessage> {
        let due_ids = self.list_due(now, false).into_iter().map(|(id, _)| id);
        let ids = Vec::from_iter(due_ids.filter(|id| !is_locked(*id)).take(limit));
        ids.iter().filter_map(|id| self.rows.remove(id)).map(|row| row.message).collect()
    }

    pub fn read_due_recurring(&self, now: i64, limit: usize) -> Vec<Row> {
        let rows = self.list_due(now, true).into_iter().filter_map(|(id, row)| {
            let StoredRecurrence { cron, time_zone, .. } = row.recurrence.clone()?;
            let properties = SqlValue::Bytes(row.message.properties.clone());
            Some(vec![Integer(id), Integer(row.due_at), Text(cron), Text(time_zone), properties])
        });
        rows.take(limit).collect()
    }

    /// Returns the message to enqueue, unless the row's due time has changed.
    pub fn fire_recurring(&mut self, firing: &RecurringFiring) -> Option<StoredMessage> {
        let row = self.rows.get_mut(&firing.id).filter(|row| row.due_at == firing.due_at)?;
        row.due_at = firing.next_due_at;
        Some(StoredMessage { properties: firing.properties.clone(), ..row.message.clone() })
    }
}
