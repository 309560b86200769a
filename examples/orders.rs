//! Publishes some orders, bills them on threads, and dead-letters a malformed one.
//!
//! `testkit/with-rabbitmq cargo run --example orders`

use rabbitkit_sync::{DeadLetter, prelude::*};
use serde::{Deserialize, Serialize};
use std::{sync::mpsc, thread, time::Duration};

#[derive(Deserialize, Serialize)]
struct Order {
    id: u64,
    cents: u64,
}

/// Signals that an order was invoiced or dead-lettered, so that the example knows when to stop.
type CompletionSender = mpsc::Sender<()>;

fn bill(Json(order): Json<Order>, Attempt(attempt): Attempt, publisher: Publisher) -> Outcome {
    if order.id == 2 && attempt == 1 {
        println!("order 2: the card service is down, so it will be retried");
        return Err(Failure::transient("the card service is down"));
    }
    publisher.publish("billing", "invoice.due", Json(&order))?;
    Ok(())
}

fn send_invoice(
    Json(order): Json<Order>,
    State(completion_sender): State<CompletionSender>,
) -> Outcome {
    println!("order {}: handled, invoiced for {} cents", order.id, order.cents);
    Ok(completion_sender.send(())?)
}

fn print_dead_letter(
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

fn main() -> Result<(), Error> {
    let (completion_sender, completions) = mpsc::channel();
    let broker = SyncBroker::builder(Config::from_env()?)
        .stop_on_signal()
        .start(build_router(completion_sender))?;

    let publisher = broker.publisher();
    for id in 1..=3 {
        publisher.publish("shop", "order.created", Json(Order { id, cents: id * 250 }))?;
    }
    publisher.publish("shop", "order.created", r#"{"id": 4, "cents": "a lot"}"#)?;

    let handle = broker.handle();
    thread::spawn(move || {
        let completed_orders =
            (0..4).map_while(|_| completions.recv_timeout(Duration::from_secs(30)).ok());
        println!("{} of 4 orders are done; stopping", completed_orders.count());
        handle.stop();
    });
    broker.run()
}
