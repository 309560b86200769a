//! Moves due scheduled messages to the outbox, while this instance's relay is active.
//!
//! Each firing is one transaction that changes the schedule row and inserts the outbox row, so it
//! happens once even if two instances consider themselves active.

use super::{
    Database, DatabaseError, NEVER, Operation, Recurrence, RecurringFiring,
    client::OutboxShared,
    database::execute_with_timeout,
    relay::{Monitor, Subsystem},
    row::{Columns, decode_rows},
};
use crate::{FieldValue, Properties, outgoing::derive_id, runtime::Runtime};
use bytes::Bytes;
use futures_lite::FutureExt;
use std::time::Duration;

/// The header that holds the due time of a recurring message's firing, in milliseconds since the
/// Unix epoch.
const DUE_AT_HEADER: &str = "x-rabbitkit-due-at";

/// The most messages that one transaction fires.
const MAX_ONE_TIME_BATCH_SIZE: usize = 1000;
const MAX_RECURRING_BATCH_SIZE: usize = 100;

/// Runs until it is dropped.
pub(super) async fn run_scheduler<D: Database>(
    outbox: &OutboxShared<D>,
    runtime: &dyn Runtime,
    monitor: &Monitor,
) {
    let signal = &outbox.signals.schedule;
    let poll_interval = 2 * outbox.database.timing().poll_interval;
    loop {
        let version = signal.version();
        if !monitor.is_active() {
            signal.wait_for_change(version).await;
            continue;
        }
        let result = fire_due_messages(outbox, runtime).await;
        let error = result.as_ref().err().filter(|_| monitor.is_active());
        monitor.record_result(Subsystem::Scheduler, error, runtime.now());
        let delay = result.unwrap_or(Duration::MAX).min(poll_interval);
        if !delay.is_zero() {
            let timer = runtime.sleep_in_background(runtime.now() + delay);
            signal.wait_for_change(version).or(timer).await;
        }
    }
}

/// Fires one batch, and returns the time until more messages are due.
async fn fire_due_messages<D: Database>(
    outbox: &OutboxShared<D>,
    runtime: &dyn Runtime,
) -> Result<Duration, DatabaseError> {
    let execute = |operation| execute_with_timeout(&outbox.database, runtime, operation);
    let mut columns = Columns::from_first_row(execute(Operation::FindNextDue).await?);
    let now: i64 = columns.read()?;
    let next_once = columns.read::<Option<i64>>()?.unwrap_or(NEVER);
    let next_recurring = columns.read::<Option<i64>>()?.unwrap_or(NEVER);
    let next_due_at = next_once.min(next_recurring);
    if next_due_at > now {
        return Ok(Duration::from_millis(next_due_at.abs_diff(now)));
    }
    let mut has_more = false;
    if next_once <= now {
        has_more |=
            execute(Operation::FireDue { now, limit: MAX_ONE_TIME_BATCH_SIZE }).await?.len()
                == MAX_ONE_TIME_BATCH_SIZE;
        outbox.signals.outbox.notify();
    }
    if next_recurring <= now {
        let rows =
            execute(Operation::ReadDueRecurring { now, limit: MAX_RECURRING_BATCH_SIZE }).await?;
        let firings = decode_rows(rows, |columns| plan_firing(columns, now))?;
        if !firings.is_empty() {
            execute(Operation::FireRecurring(firings)).await?;
            outbox.signals.outbox.notify();
        }
    }
    // The pause lets due messages accumulate, and bounds the polling of a row that is locked.
    Ok(if has_more { Duration::ZERO } else { Duration::from_millis(10) })
}

/// Plans the firing of one row of `Operation::ReadDueRecurring`. The next one is the first after
/// `now`, so all the firings that were missed during downtime become this one.
fn plan_firing(columns: &mut Columns, now: i64) -> Result<RecurringFiring, DatabaseError> {
    let id: i64 = columns.read()?;
    let due_at: i64 = columns.read()?;
    let cron = columns.read::<Option<String>>()?.unwrap_or_default();
    let time_zone = columns.read::<Option<String>>()?.unwrap_or_default();
    let stored_properties: Bytes = columns.read()?;
    let next_due_at = match Recurrence::new(&cron, &time_zone) {
        Ok(recurrence) => recurrence.find_next_due_time(now),
        Err(error) => {
            tracing::error!(id, %error, "a recurring message will not fire again");
            NEVER
        }
    };
    let mut properties = Properties::decode(&stored_properties);
    // With the stored id, a consumer would skip every firing after the first as a duplicate.
    let stored_id = properties.message_id.take().unwrap_or_default();
    let firing_id = derive_id(&stored_id, &[&id.to_be_bytes(), &due_at.to_be_bytes()]);
    // A Celery task repeats its message id as its task id.
    for name in ["id", "root_id"] {
        if properties.headers.get(name).and_then(FieldValue::as_bytes) == Some(stored_id.as_bytes())
        {
            properties.headers.insert(name, FieldValue::string(firing_id.as_bytes()));
        }
    }
    if properties.correlation_id.as_ref() == Some(&stored_id) {
        properties.correlation_id = Some(firing_id.clone());
    }
    properties.message_id = Some(firing_id);
    properties.headers.insert(DUE_AT_HEADER, due_at);
    let properties = properties.encode().unwrap_or(stored_properties);
    Ok(RecurringFiring { id, due_at, next_due_at, properties })
}
