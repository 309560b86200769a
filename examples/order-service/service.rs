//! Places three orders. Two are charged and shipped, and the third gets a payment reminder.

use super::{Adapter, Pool};
use crate::contracts::{OrderPaid, OrderPlaced, PaymentOverdue};
use anyhow::Context as _;
use rabbitkit_async::prelude::*;
use std::time::{Duration, SystemTime};
use tokio::time::{sleep, timeout};

const CARD_LIMIT_CENTS: i64 = 10_000;
const REMINDER_DELAY: Duration = Duration::from_secs(2);
const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS example_orders (
    id bigint PRIMARY KEY,
    status text NOT NULL DEFAULT 'placed',
    charged_cents bigint NOT NULL DEFAULT 0,
    reminder_id bigint NOT NULL
)";

/// The row, the event and the reminder commit together, or not at all.
async fn place_order(outbox: &Outbox<Adapter>, cents: i64) -> anyhow::Result<i64> {
    let order_id = rand::random::<u32>().into();
    let mut transaction = outbox.begin().await?;
    let reminder = Outgoing::event(&PaymentOverdue { order_id });
    let due_at = SystemTime::now() + REMINDER_DELAY;
    let ScheduleId(reminder_id) = outbox.schedule(&mut transaction, reminder, due_at).await?;
    sqlx::query("INSERT INTO example_orders (id, reminder_id) VALUES ($1, $2)")
        .bind(order_id)
        .bind(reminder_id)
        .execute(&mut *transaction)
        .await?;
    outbox.enqueue(&mut transaction, Outgoing::event(&OrderPlaced { order_id, cents })).await?;
    outbox.commit(transaction).await?;
    Ok(order_id)
}

/// The inbox skips a redelivery, so no order is charged twice. The update, the cancellation and the
/// returned event commit together.
async fn charge_order(
    Event(OrderPlaced { order_id, cents }): Event<OrderPlaced>,
    outbox: Outbox<Adapter>,
    mut transaction: InboxTransaction<Adapter>,
) -> Result<Option<Outgoing>, Failure> {
    if cents > CARD_LIMIT_CENTS {
        return Ok(None);
    }
    let reminder_id = sqlx::query_scalar(
        "UPDATE example_orders SET status = 'paid', charged_cents = charged_cents + $2
         WHERE id = $1 RETURNING reminder_id",
    )
    .bind(order_id)
    .bind(cents)
    .fetch_one(&mut *transaction)
    .await?;
    outbox.cancel(&mut transaction, ScheduleId(reminder_id)).await?;
    Ok(Some(Outgoing::event(&OrderPaid { order_id })))
}

async fn ship_order(
    Event(paid): Event<OrderPaid>,
    mut transaction: InboxTransaction<Adapter>,
) -> Outcome {
    sqlx::query("UPDATE example_orders SET status = 'shipped' WHERE id = $1")
        .bind(paid.order_id)
        .execute(&mut *transaction)
        .await?;
    Ok(())
}

/// A reminder can fire just before a payment cancels it, so this checks the status.
async fn remind_customer(
    Event(overdue): Event<PaymentOverdue>,
    mut transaction: InboxTransaction<Adapter>,
) -> Outcome {
    sqlx::query(
        "UPDATE example_orders SET status = 'reminded' WHERE id = $1 AND status = 'placed'",
    )
    .bind(overdue.order_id)
    .execute(&mut *transaction)
    .await?;
    Ok(())
}

/// Waits until the order is shipped or its customer is reminded, and prints it.
async fn print_result(pool: &Pool, order_id: i64) -> anyhow::Result<()> {
    loop {
        let (status, charged_cents): (String, i64) =
            sqlx::query_as("SELECT status, charged_cents FROM example_orders WHERE id = $1")
                .bind(order_id)
                .fetch_one(pool)
                .await?;
        if status == "shipped" || status == "reminded" {
            println!("order {order_id}: {status}, charged {charged_cents} cents");
            return Ok(());
        }
        sleep(Duration::from_millis(50)).await;
    }
}

pub async fn run_service(pool: Pool) -> anyhow::Result<()> {
    sqlx::query(SCHEMA).execute(&pool).await?;
    let outbox = Outbox::new(pool.clone());
    outbox.migrate().await?;
    let router = Router::new()
        .subscribe(Queue::quorum("store.payments"), charge_order)
        .subscribe(Queue::quorum("store.shipping"), ship_order)
        .subscribe(Queue::quorum("store.reminders"), remind_customer);
    let builder = AsyncBroker::builder(Config::from_env()?).outbox(outbox.clone());
    let broker = builder.start(router).await?;

    let mut order_ids = Vec::new();
    for cents in [1_250, 4_000, 99_000] {
        order_ids.push(place_order(&outbox, cents).await?);
    }
    for order_id in order_ids {
        timeout(Duration::from_secs(30), print_result(&pool, order_id))
            .await
            .with_context(|| format!("order {order_id} was not processed within 30 s"))??;
    }

    Ok(broker.stop().await?)
}
