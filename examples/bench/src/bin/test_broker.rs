//! The speed of the in-memory test broker.
//!
//! ```text
//! cargo run --release --manifest-path examples/bench/Cargo.toml --bin test_broker
//! ```

#![forbid(unsafe_code)]

use clap::{Parser, value_parser};
use rabbitkit_bench::{measure_seconds, median, warn_if_debug_build};
use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_testkit::TestBroker;
use serde::{Deserialize, Serialize};
use std::{hint::black_box, time::Duration};

const RETRY_RUN_COUNT: usize = 1001;
const THROUGHPUT_RUN_COUNT: usize = 5;

/// Measures the speed of the in-memory test broker
#[derive(Parser)]
struct Options {
    /// Messages in each throughput run; one column per value
    #[arg(
        long,
        value_delimiter = ',',
        default_values_t = [10_000, 100_000, 1_000_000],
        value_parser = value_parser!(u64).range(1..)
    )]
    messages: Vec<u64>,
}

#[derive(Deserialize, Serialize)]
struct Order {
    id: u64,
}

fn build_queue() -> Queue {
    Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*")
}

fn build_order(id: u64) -> Outgoing {
    Outgoing::new("shop", "order.created", Json(Order { id }))
}

/// Starts a broker, fails one message until it is dead-lettered after five retries, and drops the
/// broker.
fn run_retries() {
    let queue = build_queue().retry(Retry::after_secs([1, 10, 60, 600, 2929]));
    let fail = |_: Json<Order>| -> Outcome { Err(Failure::transient("the bank is closed")) };
    let mut broker = TestBroker::start(Router::<Blocking>::new().route(queue, fail));
    broker.publish_all([build_order(1)]);
    broker.advance(Duration::from_secs(3600));
    assert_eq!(broker.dead_letters("orders")[0].attempts, 6);
}

/// Encodes, routes, delivers, decodes and acks `message_count` messages, `batch_size` at a time.
fn process_messages(message_count: u64, batch_size: u64, concurrency: usize) {
    let handler = |Json(order): Json<Order>| _ = black_box(order.id);
    let router = Router::<Blocking>::new().route(build_queue().concurrency(concurrency), handler);
    let mut broker = TestBroker::start(router);
    for first_id in (0..message_count).step_by(batch_size as usize) {
        broker.publish_all((first_id..first_id + batch_size).map(build_order));
    }
    let settlements = broker.settlements("orders").into_iter();
    let ack_count = settlements.filter(|settlement| *settlement == Settlement::Ack).count();
    assert_eq!(ack_count as u64, message_count);
}

fn measure_median_seconds(run_count: usize, work: impl Fn()) -> f64 {
    median((0..run_count).map(|_| measure_seconds(&work))).expect("run_count is at least 1")
}

fn main() {
    let message_counts = Options::parse().messages;
    warn_if_debug_build();
    let retry_millis = measure_median_seconds(RETRY_RUN_COUNT, run_retries) * 1e3;
    println!("a new broker and one hour of retries: {retry_millis:.2} ms\n");
    print!("{:19}", "messages per second");
    for message_count in &message_counts {
        print!("{message_count:>12}");
    }
    println!();
    for (name, is_backlog, concurrency) in [
        ("backlog, inline", true, 1),
        ("backlog, 8 workers", true, 8),
        ("one by one, inline", false, 1),
    ] {
        print!("{name:19}");
        for &message_count in &message_counts {
            let batch_size = if is_backlog { message_count } else { 1 };
            let seconds = measure_median_seconds(THROUGHPUT_RUN_COUNT, || {
                process_messages(message_count, batch_size, concurrency)
            });
            print!("{:>12.0}", message_count as f64 / seconds);
        }
        println!();
    }
}
