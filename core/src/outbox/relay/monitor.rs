//! Reports the relay's state in the status, the metrics and the log.

use crate::{
    Backlog, OutboxStatus, StallCause, StallImpact, Status,
    outbox::{DatabaseError, Row, row::Columns},
    telemetry::register_metric,
};
use metrics::{Gauge, Unit, describe_gauge, gauge};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// A backlog whose oldest row is older than this is reported as a stall.
const MAX_BACKLOG_AGE: Duration = Duration::from_mins(1);

/// The result of `Operation::Inspect`.
#[derive(Debug)]
pub(in crate::outbox) struct Inspection {
    pub backlog: Backlog,
    pub has_due_retries: bool,
    pub max_id: Option<i64>,
    pub first_publishable_id: Option<i64>,
    pub writers: BTreeSet<String>,
}

impl Inspection {
    pub fn decode(rows: Vec<Row>) -> Result<Self, DatabaseError> {
        let mut columns = Columns::from_first_row(rows);
        let to_duration = |millis: i64| Duration::from_millis(millis.try_into().unwrap_or(0));
        Ok(Self {
            backlog: Backlog {
                message_count: columns.read()?,
                oldest_age: columns.read::<Option<i64>>()?.map(to_duration),
                parked_count: columns.read()?,
            },
            has_due_retries: columns.read::<u64>()? > 0,
            max_id: columns.read()?,
            first_publishable_id: columns.read()?,
            writers: {
                let list = columns.read::<Option<String>>()?.unwrap_or_default();
                list.split_terminator(',').map(String::from).collect()
            },
        })
    }
}

/// A source of database errors. The success of one does not clear the error of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::outbox) enum Subsystem {
    Lease,
    Read,
    Delete,
    Park,
    Inspect,
    Unpark,
    Scheduler,
    Pruning,
}

pub(in crate::outbox) struct Monitor {
    status: Status,
    /// The last error of each subsystem whose last request failed.
    errors: Mutex<BTreeMap<Subsystem, String>>,
    backlog: Gauge,
    oldest_age: Gauge,
    parked: Gauge,
    active: Gauge,
}

impl Monitor {
    pub(super) fn new(status: Status) -> Self {
        status.update(|inner| inner.outbox = Some(OutboxStatus::default()));
        Self {
            status,
            errors: Mutex::default(),
            backlog: register_metric!(
                gauge,
                describe_gauge,
                "rabbitkit_outbox_backlog",
                Count,
                "Outbox rows that wait to be published, without the parked ones"
            ),
            oldest_age: register_metric!(
                gauge,
                describe_gauge,
                "rabbitkit_outbox_oldest_age_seconds",
                Seconds,
                "Age of the oldest outbox row that is not parked"
            ),
            parked: register_metric!(
                gauge,
                describe_gauge,
                "rabbitkit_outbox_parked",
                Count,
                "Outbox rows that the broker refused"
            ),
            active: register_metric!(
                gauge,
                describe_gauge,
                "rabbitkit_outbox_active_relays",
                Count,
                "Relays in this process that hold the lease"
            ),
        }
    }

    pub fn is_active(&self) -> bool {
        self.status.get_outbox().is_some_and(|outbox| outbox.is_active)
    }

    pub(super) fn has_error(&self) -> bool {
        !self.errors.lock().is_empty()
    }

    /// Returns whether the value has changed.
    pub(super) fn set_active(&self, is_active: bool) -> bool {
        if self.is_active() == is_active {
            return false;
        }
        tracing::info!(active = is_active, "the outbox relay's lease changed");
        self.active.increment(if is_active { 1 } else { -1 });
        self.status.update(|inner| inner.outbox.get_or_insert_default().is_active = is_active);
        if !is_active {
            // A standby does not repeat these requests, so nothing else would clear their errors.
            self.errors.lock().retain(|subsystem, _| {
                matches!(
                    subsystem,
                    Subsystem::Lease | Subsystem::Inspect | Subsystem::Delete | Subsystem::Park
                )
            });
        }
        true
    }

    pub fn record_result(&self, subsystem: Subsystem, error: Option<&DatabaseError>, now: Instant) {
        let mut errors = self.errors.lock();
        match error {
            Some(error) => errors.insert(subsystem, error.describe_stall()),
            None => errors.remove(&subsystem),
        };
        self.set_stall(StallCause::DatabaseUnavailable, errors.values().next().cloned(), now);
    }

    pub(super) fn record_backlog(&self, backlog: Backlog, now: Instant) {
        let Backlog { message_count, oldest_age, parked_count } = backlog;
        let age = oldest_age.unwrap_or_default();
        self.backlog.set(message_count as f64);
        self.oldest_age.set(age);
        self.parked.set(parked_count as f64);
        self.status.update(|inner| inner.outbox.get_or_insert_default().backlog = backlog);
        let delay_detail = (age > MAX_BACKLOG_AGE)
            .then(|| format!("the oldest of {message_count} rows is {} s old", age.as_secs()));
        self.set_stall(StallCause::OutboxDelayed, delay_detail, now);
        let parked_detail =
            (parked_count > 0).then(|| format!("{parked_count} rows; see `Outbox::list_parked`"));
        self.set_stall(StallCause::OutboxParked, parked_detail, now);
    }

    /// A relay's stall leaves the service ready, because it can still consume and enqueue.
    fn set_stall(&self, cause: StallCause, detail: Option<String>, now: Instant) {
        match detail {
            Some(detail) => {
                self.status.report_stall(None, cause, StallImpact::Degrading, &detail, now)
            }
            None => self.status.clear_stall(None, cause),
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.set_active(false);
        for cause in
            [StallCause::DatabaseUnavailable, StallCause::OutboxDelayed, StallCause::OutboxParked]
        {
            self.status.clear_stall(None, cause);
        }
    }
}
