//! The scheduler measurement: the time from a message's due time to its receipt.

use crate::{
    queue::{QUEUE, QueueObserver, compute_latencies},
    relays::rabbitkit::{connect_postgres, connect_sqlx},
    run::{RUNTIME, Run, Sample},
    scenario::PACING_INTERVAL,
};
use anyhow::{Result, ensure};
use postgres::{Client, NoTls};
use rabbitkit_async::{Outbox, Outgoing, Publisher, SqlxPostgres};
use std::time::{Duration, Instant, SystemTime};

/// The time from the start of scheduling to the first due time.
const LEAD_TIME: Duration = Duration::from_secs(2);

/// Schedules one short message for tomorrow, and copies its row until `--waiting` rows exist.
pub fn prepare(run: &Run) -> Result<()> {
    let outbox = rabbitkit_sync::Outbox::new(connect_postgres(run)?);
    outbox.migrate()?;
    let mut transaction = outbox.begin()?;
    let tomorrow = SystemTime::now() + Duration::from_hours(24);
    outbox.schedule(&mut transaction, Outgoing::new("", QUEUE, "not due"), tomorrow)?;
    let copy_row = "
        INSERT INTO rabbitkit_schedule (due_at, flags, exchange, routing_key, properties, body)
        SELECT due_at + number, flags, exchange, routing_key, properties, body
        FROM rabbitkit_schedule, generate_series(2, $1::bigint) AS number";
    transaction.execute(copy_row, &[&i64::try_from(run.sizes.waiting)?])?;
    Ok(outbox.commit(transaction)?)
}

pub fn measure(run: &Run) -> Result<Sample> {
    let observer = QueueObserver::connect(run)?;
    let (outbox, publisher, relay) = RUNTIME.block_on(async {
        let outbox = Outbox::new(connect_sqlx(run).await?);
        let publisher = Publisher::connect(run.build_config()?).await?;
        let relay = publisher.start_relay(&outbox);
        anyhow::Ok((outbox, publisher, relay))
    })?;
    let schedule = || RUNTIME.block_on(schedule_orders(run, &outbox));
    let (arrivals, due_times) = observer.receive_orders(run.case.workload.paced_count, schedule)?;
    RUNTIME.block_on(async {
        relay.stop().await;
        publisher.close().await
    })?;

    observer.verify_depth(0)?;
    observer.close()?;
    let sql = "SELECT count(*) FROM rabbitkit_schedule";
    let row_count: i64 = Client::connect(&run.database_url, NoTls)?.query_one(sql, &[])?.get(0);
    let expected_count = run.sizes.waiting;
    ensure!(row_count as u64 == expected_count, "{row_count} rows wait, expected {expected_count}");
    let mut sample = Sample::default();
    sample.record_latencies(compute_latencies(arrivals, &due_times)?);
    Ok(sample)
}

/// Schedules the measured orders in one transaction, and returns their due times.
async fn schedule_orders(run: &Run, outbox: &Outbox<SqlxPostgres>) -> Result<Vec<Instant>> {
    let mut transaction = outbox.begin().await?;
    let (started_at, started_at_wall_clock) = (Instant::now(), SystemTime::now());
    let mut due_times = Vec::new();
    for id in 0..run.case.workload.paced_count {
        let delay = LEAD_TIME + PACING_INTERVAL * u32::try_from(id)?;
        outbox
            .schedule(&mut transaction, run.build_message(id), started_at_wall_clock + delay)
            .await?;
        due_times.push(started_at + delay);
    }
    outbox.commit(transaction).await?;
    let elapsed = started_at.elapsed();
    ensure!(elapsed < LEAD_TIME, "scheduling took {elapsed:.1?}; lower --latency-messages");
    Ok(due_times)
}
