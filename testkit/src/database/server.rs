//! The tables, and the open transactions with their uncommitted writes and row locks.

use super::{
    create_unavailable_error,
    inbox_table::{InboxTable, InboxWrites},
    lease::Lease,
    outbox_table::{OutboxRow, OutboxTable},
    schedule_table::{ScheduleTable, ScheduleWrites},
};
use rabbitkit_core::{
    DatabaseError, DatabaseErrorKind, SqlValue,
    driver::{Operation, Row},
};
use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

pub(super) type TransactionId = u64;
type UserRow = Box<dyn Any + Send>;

pub(super) enum CommitFault {
    Reject,
    LoseResponse,
}

/// The uncommitted writes of one transaction. It has the lock of every row in them.
#[derive(Default)]
pub(super) struct Writes {
    outbox: Vec<(i64, OutboxRow)>,
    schedule: ScheduleWrites,
    inbox: InboxWrites,
    user_rows: Vec<UserRow>,
}

#[derive(Default)]
pub(super) struct Server {
    pub is_attached: bool,
    pub is_unavailable: bool,
    /// The virtual time at which the last outage ended.
    pub recovered_at: Option<Duration>,
    /// The virtual time of the last failed request.
    pub failed_at: Option<Duration>,
    pub commit_faults: VecDeque<CommitFault>,
    pub lock_waiters: Vec<Waker>,
    outbox: OutboxTable,
    schedule: ScheduleTable,
    inbox: InboxTable,
    lease: Lease,
    user_rows: Vec<UserRow>,
    transactions: BTreeMap<TransactionId, Writes>,
    last_transaction_id: TransactionId,
}

impl Server {
    pub fn begin(&mut self) -> TransactionId {
        self.last_transaction_id += 1;
        self.transactions.insert(self.last_transaction_id, Writes::default());
        self.last_transaction_id
    }

    pub fn check_open(&self, id: TransactionId) -> Result<(), DatabaseError> {
        self.transactions.get(&id).map(drop).ok_or_else(create_aborted_error)
    }

    /// Releases the locks of transaction `id`, and returns its writes if it was open.
    pub fn end_transaction(&mut self, id: TransactionId) -> Option<Writes> {
        self.transactions.remove(&id)
    }

    pub fn commit(&mut self, id: TransactionId) -> Result<(), DatabaseError> {
        let writes = self.end_transaction(id).ok_or_else(create_aborted_error)?;
        match self.commit_faults.pop_front() {
            None => {
                self.apply_writes(writes);
                Ok(())
            }
            Some(CommitFault::LoseResponse) => {
                self.apply_writes(writes);
                Err(create_unavailable_error("connection reset during the commit"))
            }
            Some(CommitFault::Reject) => Err(DatabaseError::new(
                DatabaseErrorKind::Statement,
                "the commit was rejected by `reject_next_commit`",
            )),
        }
    }

    pub fn begin_outage(&mut self) {
        self.is_unavailable = true;
        self.transactions.clear();
    }

    pub fn insert_user_row(&mut self, id: TransactionId, row: UserRow) {
        if let Some(writes) = self.transactions.get_mut(&id) {
            writes.user_rows.push(row);
        }
    }

    /// Returns the rows of type `T` that are committed, or that `reader` has inserted.
    pub fn list_user_rows<T: Clone + 'static>(&self, reader: Option<TransactionId>) -> Vec<T> {
        let writes = reader.and_then(|id| self.transactions.get(&id));
        let rows = self.user_rows.iter().chain(writes.into_iter().flat_map(|own| &own.user_rows));
        rows.filter_map(|row| row.downcast_ref::<T>()).cloned().collect()
    }

    /// Returns the earliest time at which a relay has something to do. It may be in the past.
    pub fn find_next_work(&self) -> Option<i64> {
        let times = [
            self.is_unavailable.then_some(0),
            self.outbox.find_next_work(),
            self.schedule.find_next_due_time(),
            self.inbox.find_next_expiry(),
        ];
        times.into_iter().flatten().min()
    }

    /// Whether a message is due at `now`, or will be retried soon.
    pub fn has_due_messages(&self, now: i64) -> bool {
        let is_locked = |id| self.transactions.values().any(|writes| writes.schedule.contains(id));
        self.outbox.has_pending_rows() || self.schedule.has_due_rows(now, is_locked)
    }

    /// Runs `operation` in a transaction of its own.
    pub fn execute_autocommit(
        &mut self,
        operation: &Operation,
        now: i64,
    ) -> Poll<Result<Vec<Row>, DatabaseError>> {
        if self.is_blocked(operation) {
            return Poll::Pending;
        }
        let mut writes = Writes::default();
        let rows = self.apply_operation(&mut writes, operation, now);
        self.apply_writes(writes);
        Poll::Ready(Ok(rows))
    }

    /// Runs `operation` in transaction `id`.
    pub fn execute(
        &mut self,
        id: TransactionId,
        operation: &Operation,
        now: i64,
    ) -> Poll<Result<Vec<Row>, DatabaseError>> {
        let mut writes = self.transactions.remove(&id).ok_or_else(create_aborted_error)?;
        let response = if self.is_blocked(operation) {
            Poll::Pending
        } else {
            Poll::Ready(Ok(self.apply_operation(&mut writes, operation, now)))
        };
        self.transactions.insert(id, writes);
        response
    }

    /// Whether `operation` writes a row that one of `transactions` has locked.
    fn is_blocked(&self, operation: &Operation) -> bool {
        self.transactions.values().any(|other| match operation {
            Operation::Claim { consumer, message_ids, .. } => {
                other.inbox.has_any_claim(consumer, message_ids)
            }
            Operation::StoreOffset { consumer, .. } => other.inbox.has_offset(consumer),
            Operation::Cancel { id } | Operation::Reschedule { id, .. } => {
                self.schedule.is_id_locked(*id, &other.schedule)
            }
            Operation::ScheduleRecurring { name, .. } | Operation::CancelRecurring { name } => {
                self.schedule.is_name_locked(name, &other.schedule)
            }
            _ => false,
        })
    }

    fn apply_writes(&mut self, writes: Writes) {
        self.outbox.commit(writes.outbox);
        self.schedule.commit(writes.schedule);
        self.inbox.commit(writes.inbox);
        self.user_rows.extend(writes.user_rows);
    }

    /// The operations that only the relay and the operator run change the tables directly, because
    /// they always have a transaction of their own.
    fn apply_operation(
        &mut self,
        writes: &mut Writes,
        operation: &Operation,
        now: i64,
    ) -> Vec<Row> {
        let Self { outbox, schedule, inbox, lease, transactions, .. } = self;
        let is_locked = |id| transactions.values().any(|other| other.schedule.contains(id));
        let mut enqueue = |message| {
            let (id, row) = outbox.create_row(message, now);
            writes.outbox.push((id, row));
            id
        };
        let ids = match operation {
            Operation::Migrate => Vec::new(),
            Operation::Enqueue(messages) => messages.iter().cloned().map(enqueue).collect(),
            Operation::AcquireLease { holder, duration } => {
                Vec::from_iter(lease.acquire(holder, add_duration(now, *duration), now))
            }
            Operation::ReleaseLease { holder } => {
                lease.release(holder);
                Vec::new()
            }
            Operation::Read { holder, term, .. } if !lease.is_held(holder, *term) => Vec::new(),
            Operation::Read { ranges, max_count, max_size, .. } => {
                return outbox.read(ranges, *max_count, *max_size);
            }
            Operation::Delete { ids, max_enqueued_at } => outbox.delete(ids, *max_enqueued_at),
            Operation::Park(rows) => {
                for row in rows {
                    outbox.park(row, row.retry_delay.map(|delay| add_duration(now, delay)));
                }
                Vec::new()
            }
            Operation::Unpark(target) => {
                lease.increment_term();
                outbox.unpark(*target, now)
            }
            Operation::DeleteParked { id } => {
                lease.increment_term();
                Vec::from_iter(outbox.delete_parked(*id))
            }
            Operation::ListParked { after_id, limit } => {
                return outbox.list_parked(*after_id, *limit);
            }
            Operation::Inspect => {
                let writers = transactions.iter().filter(|(_, other)| !other.outbox.is_empty());
                let writer_ids = Vec::from_iter(writers.map(|(id, _)| id.to_string()));
                return vec![outbox.inspect(&writer_ids, now)];
            }
            Operation::Schedule { message, due_at } => {
                vec![schedule.insert(&mut writes.schedule, message, *due_at, None)]
            }
            Operation::ScheduleRecurring { name, cron, time_zone, message, due_at } => {
                let recurrence = [name, cron, time_zone].map(String::as_str);
                vec![schedule.upsert(&mut writes.schedule, message, *due_at, recurrence)]
            }
            Operation::Cancel { id } => Vec::from_iter(schedule.cancel(&mut writes.schedule, *id)),
            Operation::CancelRecurring { name } => {
                Vec::from_iter(schedule.cancel_recurring(&mut writes.schedule, name))
            }
            Operation::Reschedule { id, due_at } => {
                Vec::from_iter(schedule.reschedule(&mut writes.schedule, *id, *due_at))
            }
            Operation::ListScheduled { after_id, limit } => {
                return schedule.list(*after_id, *limit);
            }
            Operation::FindNextDue => return vec![schedule.find_next_due(now)],
            Operation::FireDue { now, limit } => {
                schedule.take_due(*now, *limit, is_locked).into_iter().map(enqueue).collect()
            }
            Operation::ReadDueRecurring { now, limit } => {
                return schedule.read_due_recurring(*now, *limit);
            }
            Operation::FireRecurring(firings) => {
                let unlocked = firings.iter().filter(|firing| !is_locked(firing.id));
                unlocked
                    .filter_map(|firing| schedule.fire_recurring(firing))
                    .map(&mut enqueue)
                    .collect()
            }
            Operation::Claim { consumer, message_ids, retention, stream_offset } => {
                let expires_at = add_duration(now, *retention);
                return inbox.claim(
                    &mut writes.inbox,
                    consumer,
                    message_ids,
                    expires_at,
                    *stream_offset,
                );
            }
            Operation::Prune { limit } => inbox.prune(*limit, now),
            Operation::StoreOffset { consumer, next_offset, fingerprint } => {
                writes.inbox.store_offset(consumer, *next_offset, fingerprint);
                Vec::new()
            }
            Operation::LoadOffset { consumer } => {
                return Vec::from_iter(inbox.load_offset(consumer));
            }
        };
        ids.into_iter().map(|id| vec![SqlValue::Integer(id)]).collect()
    }
}

fn add_duration(millis: i64, duration: Duration) -> i64 {
    millis.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX))
}

fn create_aborted_error() -> DatabaseError {
    create_unavailable_error("the transaction's connection was lost")
}
