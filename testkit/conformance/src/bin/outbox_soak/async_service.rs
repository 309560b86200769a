//! The service on `AsyncBroker` and sqlx.

use crate::{service::*, workload::*};
use rabbitkit_async::{InboxTransaction, Outbox, SqlxPostgres, prelude::*};
use rabbitkit_conformance::{AsyncDriver, millis, soak::write_event};
use sqlx::PgPool;
use std::time::Duration;

type Transaction = InboxTransaction<SqlxPostgres>;

pub async fn run_service(database_url: &str, write_interval: Duration) -> ServiceResult {
    let pool = PgPool::connect(database_url).await?;
    let outbox = Outbox::new(pool.clone());
    outbox.migrate().await?;
    let mut transaction = pool.begin().await?;
    let message = DomainEvent::new(EventKind::Recurring).to_message();
    outbox
        .schedule_recurring(&mut transaction, RECURRING_NAME, create_recurrence(), message)
        .await?;
    transaction.commit().await?;

    let router = Router::new()
        .declare(create_queue(AUDIT_QUEUE))
        .route(create_queue(PROBE_QUEUE), report_receipt)
        .route(create_queue(PLAIN_QUEUE).concurrency(HANDLER_CONCURRENCY), apply_event)
        .route_batch(create_queue(BATCH_QUEUE), Batching::new(50, millis(50)), apply_batch)
        .route(create_queue(FOLLOW_UP_QUEUE).concurrency(HANDLER_CONCURRENCY), apply_follow_up);
    let builder = AsyncBroker::builder(Config::from_env()?).outbox(outbox.clone());
    let broker = builder.start(router).await?;
    start_writers(broker.handle(), write_interval, move |last_scheduled| {
        AsyncDriver::block_on(write_events(&pool, &outbox, last_scheduled))
    });
    Ok(broker.run().await?)
}

async fn write_events(
    pool: &PgPool,
    outbox: &Outbox<SqlxPostgres>,
    last_scheduled: &mut LastScheduled,
) -> ServiceResult {
    let plan = TransactionPlan::generate();
    let mut transaction = pool.begin().await?;
    let reservation = sqlx::query_scalar(RESERVE_SEQUENCES).bind(plan.key).bind(plan.ordered_count);
    let events = plan.generate_events(reservation.fetch_one(&mut *transaction).await?);
    let mut scheduled = last_scheduled.clone();
    if let Some((id, token)) = scheduled.take_if(|_| plan.cancels_scheduled)
        && outbox.cancel(&mut transaction, id).await?
    {
        sqlx::query(CANCEL_EVENT).bind(token).execute(&mut *transaction).await?;
    }
    for event in &events {
        sqlx::query(INSERT_EVENT).bind(&event.token).execute(&mut *transaction).await?;
        if let EventKind::Scheduled { due_at } = event.kind {
            let id = outbox.schedule(&mut transaction, event.to_message(), due_at).await?;
            scheduled = Some((id, event.token.clone()));
        } else {
            outbox.enqueue(&mut transaction, event.to_message()).await?;
        }
    }
    tokio::time::sleep(plan.hold_duration).await;
    match plan.end {
        TransactionEnd::Rollback => {
            transaction.rollback().await?;
            return Ok(write_event(&ServiceEvent::RolledBack { event_count: events.len() })?);
        }
        TransactionEnd::Commit => transaction.commit().await?,
        TransactionEnd::CommitAndWake => outbox.commit(transaction).await?,
    }
    *last_scheduled = scheduled;
    Ok(())
}

async fn apply_event(
    message: Message,
    attempt: Attempt,
    mut transaction: Transaction,
) -> Result<Outgoing, Failure> {
    let event = DomainEvent::decode(&message)?;
    insert_effect(&mut transaction, PLAIN_QUEUE, &event).await?;
    event.check_attempt(attempt)?;
    Ok(event.create_follow_up(PLAIN_QUEUE))
}

async fn apply_batch(batch: Vec<(Message, Attempt)>, mut transaction: Transaction) -> Outcome {
    for (message, attempt) in batch {
        let event = DomainEvent::decode(&message)?;
        insert_effect(&mut transaction, BATCH_QUEUE, &event).await?;
        transaction.enqueue(event.create_follow_up(BATCH_QUEUE)).await?;
        event.check_attempt(attempt)?;
    }
    Ok(())
}

async fn apply_follow_up(Json(event): Json<DomainEvent>, mut transaction: Transaction) -> Outcome {
    insert_effect(&mut transaction, FOLLOW_UP_QUEUE, &event).await
}

async fn insert_effect(transaction: &mut Transaction, queue: &str, event: &DomainEvent) -> Outcome {
    sqlx::query(INSERT_EFFECT).bind(queue).bind(&event.token).execute(&mut **transaction).await?;
    Ok(())
}
