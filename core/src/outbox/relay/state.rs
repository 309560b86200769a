//! The relay's sans-IO state machine: results go in through `handle_*`, and actions come out of
//! `poll_operation` and `poll_publish`.
//!
//! Reading, publishing and deleting overlap. At most one operation of each [`Request`] kind is
//! outstanding. Whenever the rows in memory may disagree with the table, the relay *rescans*: it
//! drops its unpublished rows and reads from the lowest id. The lease's term changes with every new
//! holder and whenever a row is unparked, and a read with an old term returns nothing.

use super::{
    Inspection,
    pending::{OutboxRow, PendingRows},
    refusal::{FailedPublish, FailureAction},
    slot::Slot,
    unread::UnreadIds,
};
use crate::{
    PublishError,
    backoff::Backoff,
    outbox::{
        DatabaseError, Operation, ParkedRow, RelayTiming, Row, StoredMessage, UnparkTarget,
        row::{Columns, decode_rows},
    },
};
use std::time::{Duration, Instant};

/// The limits of one read.
const READ_COUNT: usize = 1000;
const READ_SIZE: usize = 8 << 20;
/// After a read of this many bytes, the next one is expected to be large too.
const BULK_READ_SIZE: usize = 64 << 10;
/// No read starts while this many rows, or unconfirmed bytes, are in memory.
const MAX_PENDING_COUNT: usize = 4000;
const MAX_PENDING_SIZE: usize = 16 << 20;
/// Confirmed rows are deleted together, at this count or after this delay.
const DELETE_COUNT: usize = 1000;
const DELETE_DELAY: Duration = Duration::from_millis(50);
/// The poll interval while polling keeps finding rows.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const UNPARK_COUNT: usize = 10_000;
/// The delay before a failed delete or park is repeated.
const WRITE_RETRY_DELAY: Duration = Duration::from_millis(500);

/// An outstanding operation, with what its result needs.
#[derive(Debug)]
pub(super) enum Request {
    Lease,
    Read { scan: u64, settled_below: i64, was_woken: bool },
    Delete(Vec<i64>),
    Park(Vec<ParkedRow>),
    Inspect { scan: u64, open_start: i64 },
    Unpark,
}

#[derive(Clone, Copy, Debug)]
struct Lease {
    term: i64,
    /// Counted from the response, because a request can wait longer than the lease for its
    /// connection. A relay that is late can only repeat rows: each read checks the holder.
    expires_at: Instant,
}

pub(super) struct RelayState {
    holder: String,
    timing: RelayTiming,
    lease: Option<Lease>,
    is_connected: bool,
    /// Cleared at shutdown, after which only outstanding work is completed.
    is_accepting: bool,

    unread: UnreadIds,
    pending: PendingRows,
    /// Counts the rescans, so that a result from before one is recognized.
    scan: u64,
    needs_rescan: bool,
    /// Whether rows were committed since the last read started.
    is_woken: bool,
    /// Whether the last read stayed below its limits.
    is_drained: bool,
    last_read_size: usize,
    poll_interval: Duration,
    /// The lowest publishable id at the last inspection.
    first_publishable_id: Option<i64>,

    max_unconfirmed: usize,
    unconfirmed_count: usize,
    next_sequence: u64,
    last_confirmed_sequence: u64,
    /// When the first publish failed since the last confirm or connection loss.
    failing_since: Option<Instant>,
    /// Publishes with a lower sequence number are sent one at a time.
    isolate_below: u64,
    last_isolated_sequence: u64,
    backoff: Backoff,
    /// Set after an error, until reading may resume.
    paused_until: Option<Instant>,

    confirmed_ids: Vec<i64>,
    refused_rows: Vec<ParkedRow>,

    lease_slot: Slot,
    read_slot: Slot,
    delete_slot: Slot,
    park_slot: Slot,
    inspect_slot: Slot,
    unpark_slot: Slot,
}

impl RelayState {
    pub fn new(random: u128, timing: RelayTiming, max_unconfirmed: usize, now: Instant) -> Self {
        Self {
            holder: format!("{random:032x}"),
            timing,
            lease: None,
            is_connected: false,
            is_accepting: true,
            unread: UnreadIds::all_except([]),
            pending: PendingRows::default(),
            scan: 0,
            needs_rescan: false,
            is_woken: false,
            is_drained: false,
            last_read_size: BULK_READ_SIZE,
            poll_interval: timing.poll_interval,
            first_publishable_id: None,
            max_unconfirmed,
            unconfirmed_count: 0,
            next_sequence: 1,
            last_confirmed_sequence: 0,
            failing_since: None,
            isolate_below: 0,
            last_isolated_sequence: 0,
            backoff: Backoff::new(random),
            paused_until: None,
            confirmed_ids: Vec::new(),
            refused_rows: Vec::new(),
            lease_slot: Slot::DueAt(now),
            read_slot: Slot::DueAt(now),
            delete_slot: Slot::Idle,
            park_slot: Slot::Idle,
            inspect_slot: Slot::DueAt(now),
            unpark_slot: Slot::Idle,
        }
    }

    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// Whether this relay holds the lease.
    pub fn is_active(&self, now: Instant) -> bool {
        self.lease.is_some_and(|lease| now < lease.expires_at)
    }

    /// Whether the relay has rows in memory, or has not yet found the outbox empty.
    pub fn has_work(&self, now: Instant) -> bool {
        let may_read = self.is_accepting && self.is_connected && self.is_active(now);
        !self.pending.is_empty() || may_read && (self.is_woken || !self.is_drained)
    }

    /// Whether the lease is held, or may be once the outstanding request completes.
    pub fn may_hold_lease(&self) -> bool {
        self.lease.is_some() || self.is_lease_outstanding()
    }

    pub fn is_lease_outstanding(&self) -> bool {
        matches!(self.lease_slot, Slot::Outstanding { .. })
    }

    pub fn set_connected(&mut self, is_connected: bool) {
        self.is_connected = is_connected;
        self.failing_since.take_if(|_| !is_connected);
    }

    /// Call when rows may have been committed.
    pub fn handle_commit(&mut self) {
        self.is_woken = true;
    }

    /// Call when the lease or its term may have changed.
    pub fn handle_lease_change(&mut self, now: Instant) {
        self.lease_slot.schedule(now);
    }

    /// Stops reading and publishing. Unconfirmed publishes are still awaited and recorded.
    pub fn stop_accepting(&mut self) {
        self.is_accepting = false;
        self.pending.remove_unpublished();
    }

    /// Returns the next database operation to start.
    pub fn poll_operation(&mut self, now: Instant) -> Option<(Request, Operation)> {
        // A row that is being parked can be unparked at any time, so a rescan must not exclude it.
        let is_parking = self.park_slot != Slot::Idle;
        if self.needs_rescan && !is_parking {
            self.rescan(now);
        }
        if self.is_accepting && self.lease_slot.try_start(now) {
            // Without a broker connection the lease is left to expire, so that a standby that has
            // one takes over.
            if self.is_connected {
                let duration = self.timing.lease_duration;
                let holder = self.holder.clone();
                return Some((Request::Lease, Operation::AcquireLease { holder, duration }));
            }
            self.lease_slot = Slot::DueAt(now + self.get_standby_interval());
        }
        // A read that overlaps a park could return a later row with the parked row's key.
        let is_reading = matches!(self.read_slot, Slot::Outstanding { .. });
        if !is_reading && self.park_slot.try_start(now) {
            let rows = std::mem::take(&mut self.refused_rows);
            return Some((Request::Park(rows.clone()), Operation::Park(rows)));
        }
        if !is_parking && let Some(read) = self.start_read(now) {
            return Some(read);
        }
        if self.delete_slot.try_start(now) {
            let ids = std::mem::take(&mut self.confirmed_ids);
            let rows = ids.iter().filter_map(|id| self.pending.get(*id));
            let max_enqueued_at = rows.map(|row| row.enqueued_at).max().unwrap_or(0);
            return Some((
                Request::Delete(ids.clone()),
                Operation::Delete { ids, max_enqueued_at },
            ));
        }
        if self.is_accepting && self.inspect_slot.try_start(now) {
            let open_start = self.unread.get_open_start();
            return Some((Request::Inspect { scan: self.scan, open_start }, Operation::Inspect));
        }
        let unpark = Operation::Unpark(UnparkTarget::Due { limit: UNPARK_COUNT });
        self.unpark_slot.try_start(now).then_some((Request::Unpark, unpark))
    }

    /// Returns the next message to publish, and its row's id.
    pub fn poll_publish(&mut self, now: Instant) -> Option<(i64, StoredMessage)> {
        let limit = if self.next_sequence < self.isolate_below { 1 } else { self.max_unconfirmed };
        let may_publish = self.is_connected && self.is_active(now) && !self.needs_rescan;
        if !may_publish || self.unconfirmed_count >= limit {
            return None;
        }
        let message = self.pending.take_ready(self.next_sequence)?;
        if limit == 1 {
            self.last_isolated_sequence = self.next_sequence;
        }
        self.next_sequence += 1;
        self.unconfirmed_count += 1;
        Some(message)
    }

    /// Returns the next time after `now` at which an operation becomes due.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let slots =
            [self.lease_slot, self.read_slot, self.delete_slot, self.park_slot, self.inspect_slot];
        let due_times = slots.into_iter().filter_map(|slot| match slot {
            Slot::DueAt(due_at) => Some(due_at),
            Slot::Idle | Slot::Outstanding { .. } => None,
        });
        let lease_expiry = self.lease.map(|lease| lease.expires_at);
        due_times.chain(self.paused_until).chain(lease_expiry).filter(|due_at| *due_at > now).min()
    }

    pub fn handle_publish_result(
        &mut self,
        id: i64,
        result: Result<(), PublishError>,
        now: Instant,
    ) {
        self.unconfirmed_count -= 1;
        let Some(row) = self.pending.get(id) else { return };
        let sequence = row.sequence.unwrap_or(0);
        let Err(error) = result else {
            self.last_confirmed_sequence = self.last_confirmed_sequence.max(sequence);
            self.backoff.reset();
            self.failing_since = None;
            self.pending.record_confirm(id);
            self.confirmed_ids.push(id);
            return self.schedule_delete(now);
        };
        let failed = FailedPublish {
            error: &error,
            attempts: row.attempts,
            was_isolated: sequence == self.last_isolated_sequence
                && sequence + 1 == self.next_sequence,
            was_overtaken: sequence < self.last_confirmed_sequence,
            timeout_duration: now - *self.failing_since.get_or_insert(now),
        };
        let action = failed.choose_action();
        if let FailureAction::Park(retry_delay) = action {
            // PostgreSQL's text cannot hold NUL.
            let cause = error.to_string().replace('\0', "\u{fffd}");
            self.refused_rows.push(ParkedRow {
                id,
                enqueued_at: row.enqueued_at,
                cause,
                retry_delay,
            });
            return self.park_slot.schedule(now);
        }
        if action == FailureAction::Isolate {
            self.isolate_below = self.isolate_below.max(self.next_sequence) + 1;
        }
        self.pending.remove(id);
        self.needs_rescan = true;
        self.pause_reading(now);
    }

    /// Applies the result of an operation. Returns the inspection, if it was one.
    pub fn handle_response(
        &mut self,
        request: Request,
        result: Result<Vec<Row>, DatabaseError>,
        now: Instant,
    ) -> Result<Option<Inspection>, DatabaseError> {
        match request {
            Request::Lease => self.finish_lease(result, now)?,
            Request::Read { scan, settled_below, was_woken } => {
                let duration = now - self.read_slot.finish(now);
                self.read_slot.schedule(now);
                let rows = result.and_then(|rows| decode_rows(rows, OutboxRow::decode));
                let rows = rows.inspect_err(|_| self.pause_reading(now))?;
                if scan == self.scan && self.is_accepting {
                    let delay = self.choose_read_delay(&rows, was_woken, duration);
                    self.read_slot = Slot::DueAt(now + delay);
                    self.add_rows(rows, settled_below);
                }
            }
            Request::Delete(mut ids) => {
                self.delete_slot.finish(now);
                if let Err(error) = result {
                    self.confirmed_ids.append(&mut ids);
                    self.delete_slot.schedule(now + WRITE_RETRY_DELAY);
                    return Err(error);
                }
                for id in ids {
                    self.pending.remove(id);
                }
                self.schedule_delete(now);
            }
            Request::Park(mut rows) => {
                self.park_slot.finish(now);
                if let Err(error) = result {
                    self.refused_rows.append(&mut rows);
                    self.park_slot.schedule(now + WRITE_RETRY_DELAY);
                    return Err(error);
                }
                for row in rows {
                    self.pending.remove(row.id);
                }
                if !self.refused_rows.is_empty() {
                    self.park_slot.schedule(now);
                }
            }
            Request::Inspect { scan, open_start } => {
                // An inspection counts the whole backlog, so it gets a bounded share of the time.
                let duration = now - self.inspect_slot.finish(now);
                let rest = if result.is_ok() { 20 * duration } else { Duration::ZERO };
                self.inspect_slot.schedule(now + self.get_renewal_interval().max(rest));
                let inspection = Inspection::decode(result?)?;
                if scan == self.scan && self.is_active(now) {
                    self.apply_inspection(&inspection, open_start, now);
                }
                return Ok(Some(inspection));
            }
            Request::Unpark => {
                self.unpark_slot.finish(now);
                self.handle_lease_change(now);
                result?;
            }
        }
        Ok(None)
    }

    fn get_renewal_interval(&self) -> Duration {
        self.timing.lease_duration / 3
    }

    fn get_standby_interval(&self) -> Duration {
        self.timing.lease_duration / 10
    }

    fn finish_lease(
        &mut self,
        result: Result<Vec<Row>, DatabaseError>,
        now: Instant,
    ) -> Result<(), DatabaseError> {
        let started_at = self.lease_slot.finish(now);
        self.lease_slot.schedule(now + self.get_standby_interval());
        let term = result?.pop().map(|row| Columns::new(row).read()).transpose()?;
        self.needs_rescan |= term != self.lease.map(|lease| lease.term);
        let expires_at = now + self.timing.lease_duration;
        self.lease = term.map(|term| Lease { term, expires_at });
        if self.lease.is_some() {
            self.lease_slot = Slot::DueAt(started_at + self.get_renewal_interval());
        }
        Ok(())
    }

    fn start_read(&mut self, now: Instant) -> Option<(Request, Operation)> {
        self.paused_until.take_if(|until| *until <= now);
        let term = self.lease.filter(|lease| now < lease.expires_at)?.term;
        let has_capacity =
            self.pending.len() < MAX_PENDING_COUNT && self.pending.size() < MAX_PENDING_SIZE;
        if !self.is_accepting || !self.is_connected || self.paused_until.is_some() || !has_capacity
        {
            return None;
        }
        if self.is_woken {
            self.read_slot.schedule(now);
        }
        if !self.read_slot.try_start(now) {
            return None;
        }
        let was_woken = std::mem::take(&mut self.is_woken);
        self.is_drained &= !was_woken;
        self.unread.limit_range_count(|ids| self.pending.has_row_in(ids));
        let settled_below = self.unread.settled_below();
        let operation = Operation::Read {
            holder: self.holder.clone(),
            term,
            ranges: self.unread.ranges().to_vec(),
            max_count: READ_COUNT,
            max_size: READ_SIZE,
            is_bulk: self.last_read_size >= BULK_READ_SIZE,
        };
        Some((Request::Read { scan: self.scan, settled_below, was_woken }, operation))
    }

    /// Returns the time until the next read, after one that took `duration` and returned `rows`.
    fn choose_read_delay(
        &mut self,
        rows: &[OutboxRow],
        was_woken: bool,
        duration: Duration,
    ) -> Duration {
        let size: usize = rows.iter().map(|row| row.message.size()).sum();
        self.last_read_size = size;
        self.is_drained = rows.len() < READ_COUNT && size < READ_SIZE;
        if !self.is_drained {
            return Duration::ZERO;
        }
        // Rows that arrive without a wakeup come from a plain commit or from another instance.
        self.poll_interval = if rows.is_empty() || was_woken {
            (2 * self.poll_interval).min(self.timing.poll_interval)
        } else {
            MIN_POLL_INTERVAL
        };
        self.poll_interval.max(duration)
    }

    fn add_rows(&mut self, rows: Vec<OutboxRow>, settled_below: i64) {
        self.unread.record_read(&Vec::from_iter(rows.iter().map(|row| row.id)), settled_below);
        for row in rows {
            self.pending.insert(row);
        }
    }

    fn apply_inspection(&mut self, inspection: &Inspection, open_start: i64, now: Instant) {
        let drawn_below = inspection.max_id.map_or(0, |id| id.saturating_add(1)).max(open_start);
        self.unread.record_writers(drawn_below, inspection.writers.clone());
        if inspection.has_due_retries {
            self.unpark_slot.schedule(now);
        }
        // A row that stays in the table, and is neither unread nor in memory, has appeared below
        // the ids already read. A restore or a manual update causes that.
        let previous_id =
            std::mem::replace(&mut self.first_publishable_id, inspection.first_publishable_id);
        self.needs_rescan |= self.first_publishable_id.is_some_and(|id| {
            previous_id == Some(id) && !self.unread.contains(id) && self.pending.get(id).is_none()
        });
    }

    fn rescan(&mut self, now: Instant) {
        self.needs_rescan = false;
        self.scan += 1;
        self.is_drained = false;
        self.pending.remove_unpublished();
        self.unread = UnreadIds::all_except(self.pending.ids());
        self.read_slot.schedule(now);
    }

    fn pause_reading(&mut self, now: Instant) {
        self.paused_until.get_or_insert_with(|| now + self.backoff.next_delay());
    }

    fn schedule_delete(&mut self, now: Instant) {
        match self.confirmed_ids.len() {
            0 => {}
            1..DELETE_COUNT => self.delete_slot.schedule(now + DELETE_DELAY),
            _ => self.delete_slot.schedule(now),
        }
    }
}
