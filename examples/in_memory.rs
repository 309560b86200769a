//! A tour of rabbitkit with no server: a real router on the in-memory RabbitMQ.
//!
//! `cargo run --example in_memory`

use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::TestBroker;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

#[derive(Debug, Deserialize, Serialize)]
struct Order {
    id: u64,
    cents: u64,
}

fn bill(Json(order): Json<Order>, publisher: Publisher) -> Outcome {
    if order.cents > 100_000 {
        return Err(Failure::transient("the fraud check timed out"));
    }
    publisher.publish("billing", "invoice.due", Json(&order))?;
    Ok(())
}

fn build_router() -> Router {
    let orders = Queue::quorum("orders")
        .bind(Exchange::topic("shop"), "order.*")
        .retry(Retry::after_secs([1, 60, 3600]))
        .concurrency(8);
    let invoices = Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*");
    Router::new().route(orders, bill).declare(invoices)
}

fn build_order(id: u64, cents: u64) -> Outgoing {
    Outgoing::new("shop", "order.created", Json(Order { id, cents }))
}

/// Runs `scenario` on a new broker, and prints the results.
fn run_scenario(title: &str, scenario: impl FnOnce(&mut TestBroker)) {
    let mut broker = TestBroker::start(build_router());
    println!("\n{title}");
    scenario(&mut broker);
    broker.advance_until_idle();
    println!("  settlements: {:?}", broker.settlements("orders"));
    println!("  invoices:    {:?}", broker.json::<Order>("invoices"));
    for dead_letter in broker.dead_letters("orders") {
        let error = dead_letter.error.unwrap_or_default();
        println!("  dead letter: {error:?}, at attempt {}", dead_letter.attempts);
    }
    println!("  virtual time: {:.1?}", broker.elapsed());
}

fn main() {
    println!("The router declares:");
    for name in TestBroker::start(build_router()).queue_names() {
        println!("  {name}");
    }

    run_scenario("An order is decoded, billed with a confirmed publish, and acked.", |broker| {
        broker.publish_all([build_order(1, 250)]);
    });
    run_scenario(
        "The broker nacks the invoice, so the order is retried a second later.",
        |broker| {
            broker.nack_next_publish_to("billing");
            broker.publish_all([build_order(2, 250)]);
        },
    );
    run_scenario(
        "An order that keeps failing exhausts its retries and is dead-lettered.",
        |broker| {
            broker.publish_all([build_order(3, 999_999)]);
        },
    );
    run_scenario("A body that does not decode is dead-lettered at once.", |broker| {
        broker.publish("shop", "order.created", r#"{"id": 4, "cents": "a lot"}"#);
    });
    run_scenario("RabbitMQ is down for five minutes, and the service reconnects.", |broker| {
        broker.begin_outage();
        broker.publish_all([build_order(5, 250)]);
        broker.advance(Duration::from_secs(300));
        println!("  ready during the outage: {}", broker.status().is_ready());
        broker.end_outage();
    });
    run_scenario("A lost ack shows that this handler is not idempotent.", |broker| {
        broker.deliver_twice("orders");
        broker.publish_all([build_order(6, 250)]);
    });

    println!("\nTen orders under each of 100 seeds of random faults.");
    let mut lost_count = 0;
    let mut duplicate_count = 0;
    for seed in 0..100 {
        let mut broker = TestBroker::builder().chaos(seed).start(build_router());
        broker.publish_all((0..10).map(|id| build_order(id, 250)));
        broker.advance_until_idle();
        let mut received_orders = broker.json::<Order>("invoices");
        received_orders.extend(broker.json("orders.dlq"));
        let distinct_count =
            received_orders.iter().map(|order| order.id).collect::<BTreeSet<_>>().len();
        lost_count += 10 - distinct_count;
        duplicate_count += received_orders.len() - distinct_count;
    }
    println!("  lost: {lost_count}, duplicated: {duplicate_count}");
}
