//! The service on `SyncBroker` and the `postgres` crate.

use crate::{service::*, workload::*};
use postgres::NoTls;
use r2d2_postgres::PostgresConnectionManager;
use rabbitkit_conformance::{millis, soak::write_event};
use rabbitkit_sync::{InboxTransaction, Outbox, RustPostgres, prelude::*};
use std::{thread, time::Duration};

type Pool = r2d2::Pool<PostgresConnectionManager<NoTls>>;
type Transaction = InboxTransaction<RustPostgres>;

pub fn create_pool(database_url: &str) -> ServiceResult<Pool> {
    let manager = PostgresConnectionManager::new(database_url.parse()?, NoTls);
    Ok(Pool::builder().min_idle(Some(1)).build(manager)?)
}

pub fn run_service(database_url: &str, write_interval: Duration) -> ServiceResult {
    let pool = create_pool(database_url)?;
    let outbox = Outbox::new(pool.clone());
    outbox.migrate()?;
    let mut transaction = outbox.begin()?;
    let message = DomainEvent::new(EventKind::Recurring).to_message();
    outbox.schedule_recurring(&mut transaction, RECURRING_NAME, create_recurrence(), message)?;
    outbox.commit(transaction)?;

    let router = Router::new()
        .declare(create_queue(AUDIT_QUEUE))
        .route(create_queue(PROBE_QUEUE), report_receipt)
        .route(create_queue(PLAIN_QUEUE).concurrency(HANDLER_CONCURRENCY), apply_event)
        .route_batch(create_queue(BATCH_QUEUE), Batching::new(50, millis(50)), apply_batch)
        .route(create_queue(FOLLOW_UP_QUEUE).concurrency(HANDLER_CONCURRENCY), apply_follow_up);
    let broker = SyncBroker::builder(Config::from_env()?).outbox(outbox.clone()).start(router)?;
    start_writers(broker.handle(), write_interval, move |last_scheduled| {
        write_events(&pool, &outbox, last_scheduled)
    });
    Ok(broker.run()?)
}

fn write_events(
    pool: &Pool,
    outbox: &Outbox<RustPostgres>,
    last_scheduled: &mut LastScheduled,
) -> ServiceResult {
    let plan = TransactionPlan::generate();
    let mut client = pool.get()?;
    let mut transaction = client.transaction()?;
    let reservation =
        transaction.query_one(RESERVE_SEQUENCES, &[&plan.key, &plan.ordered_count])?;
    let events = plan.generate_events(reservation.get(0));
    let mut scheduled = last_scheduled.clone();
    if let Some((id, token)) = scheduled.take_if(|_| plan.cancels_scheduled)
        && outbox.cancel(&mut transaction, id)?
    {
        transaction.execute(CANCEL_EVENT, &[&token])?;
    }
    for event in &events {
        transaction.execute(INSERT_EVENT, &[&event.token])?;
        if let EventKind::Scheduled { due_at } = event.kind {
            let id = outbox.schedule(&mut transaction, event.to_message(), due_at)?;
            scheduled = Some((id, event.token.clone()));
        } else {
            outbox.enqueue(&mut transaction, event.to_message())?;
        }
    }
    thread::sleep(plan.hold_duration);
    match plan.end {
        TransactionEnd::Rollback => {
            transaction.rollback()?;
            return Ok(write_event(&ServiceEvent::RolledBack { event_count: events.len() })?);
        }
        TransactionEnd::Commit => transaction.commit()?,
        TransactionEnd::CommitAndWake => outbox.commit(transaction)?,
    }
    *last_scheduled = scheduled;
    Ok(())
}

fn apply_event(
    message: Message,
    attempt: Attempt,
    mut transaction: Transaction,
) -> Result<Outgoing, Failure> {
    let event = DomainEvent::decode(&message)?;
    transaction.execute(INSERT_EFFECT, &[&PLAIN_QUEUE, &event.token])?;
    event.check_attempt(attempt)?;
    Ok(event.create_follow_up(PLAIN_QUEUE))
}

fn apply_batch(batch: Vec<(Message, Attempt)>, mut transaction: Transaction) -> Outcome {
    for (message, attempt) in batch {
        let event = DomainEvent::decode(&message)?;
        transaction.execute(INSERT_EFFECT, &[&BATCH_QUEUE, &event.token])?;
        transaction.enqueue(event.create_follow_up(BATCH_QUEUE))?;
        event.check_attempt(attempt)?;
    }
    Ok(())
}

fn apply_follow_up(Json(event): Json<DomainEvent>, mut transaction: Transaction) -> Outcome {
    transaction.execute(INSERT_EFFECT, &[&FOLLOW_UP_QUEUE, &event.token])?;
    Ok(())
}
