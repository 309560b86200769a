//! Publishes some orders, bills them on tokio, and dead-letters a malformed one.
//!
//! `testkit/with-rabbitmq cargo run --example orders_async`

use rabbitkit_async::{DeadLetter, prelude::*};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio::{sync::mpsc, time::timeout};

#[derive(Deserialize, Serialize)]
struct Order {
    id: u64,
    cents: u64,
}

/// Signals that an order was invoiced or dead-lettered, so that the example knows when to stop.
type CompletionSender = mpsc::UnboundedSender<()>;

async fn bill(
    Json(order): Json<Order>,
    Attempt(attempt): Attempt,
    publisher: Publisher,
) -> Outcome {
    if order.id == 2 && attempt == 1 {
        println!("order 2: the card service is down, so it will be retried");
        return Err(Failure::transient("the card service is down"));
    }
    publisher.publish("billing", "invoice.due", Json(&order)).await?;
    Ok(())
}

async fn send_invoice(
    Json(order): Json<Order>,
    State(completion_sender): State<CompletionSender>,
) -> Outcome {
    println!("order {}: handled, invoiced for {} cents", order.id, order.cents);
    Ok(completion_sender.send(())?)
}

async fn print_dead_letter(
    message: Message,
    State(completion_sender): State<CompletionSender>,
) -> Outcome {
    let dead_letter = DeadLetter::read(message);
    println!("dead-lettered: {}", dead_letter.error.unwrap_or_default().escape_debug());
    Ok(completion_sender.send(())?)
}

fn build_router(completion_sender: CompletionSender) -> Router {
    let orders = Queue::quorum("orders")
        .bind(Exchange::topic("shop"), "order.*")
        .retry(Retry::after_secs([1, 10, 60]))
        .concurrency(8);
    let invoices = Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*");
    Router::new()
        .route(orders, bill)
        .route(invoices, send_invoice)
        .route(Queue::existing("orders.dlq").retry(Retry::none()), print_dead_letter)
        .state(completion_sender)
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let (completion_sender, mut completions) = mpsc::unbounded_channel();
    let broker = AsyncBroker::builder(Config::from_env()?)
        .stop_on_signal()
        .start(build_router(completion_sender))
        .await?;

    let publisher = broker.publisher();
    for id in 1..=3 {
        publisher.publish("shop", "order.created", Json(Order { id, cents: id * 250 })).await?;
    }
    publisher.publish("shop", "order.created", r#"{"id": 4, "cents": "a lot"}"#).await?;

    let all_completed = async {
        for _ in 0..4 {
            completions.recv().await;
        }
        println!("all 4 orders are done; stopping");
    };
    broker.run_until(timeout(Duration::from_secs(30), all_completed)).await
}
