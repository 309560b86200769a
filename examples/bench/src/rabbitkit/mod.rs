//! rabbitkit through its public API, with every safety default left on.

pub mod async_broker;
pub mod sync_broker;

use crate::{
    contenders::Job,
    run::Run,
    workload::{Feature, Order, QUEUE, QueueType},
};
use anyhow::Result;
use rabbitkit_core::{Router, StreamStart, prelude::*};
use std::{sync::OnceLock, time::Duration};

/// The number of threads or tasks that publish concurrently for the `*-callers` contenders.
const CALLER_COUNT: u64 = 256;
const TIMEOUT: Duration = Duration::from_secs(30);

static HANDLE: OnceLock<Handle> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Prefetch {
    /// The default, adaptive prefetch.
    Automatic,
    /// A fixed prefetch of `--window`, as the baselines use.
    Window,
}

fn build_batching() -> Batching {
    Batching::new(64, Duration::from_millis(5))
}

/// Adds the workload's transform, if any, to `$target`, which is a router or a publisher.
macro_rules! add_transform {
    ($target:expr) => {
        match Run::current().workload.feature {
            Some(Feature::Signing) => $target.transform(Signing::new([7; 32])?),
            Some(Feature::Gzip) => $target.transform(Compression::gzip()),
            Some(Feature::Zstd) => $target.transform(Compression::zstd()),
            _ => $target,
        }
    };
}
use add_transform;

fn build_queue(run: &Run, name: String, prefetch: Prefetch) -> Queue {
    let workload = &run.workload;
    let queue = match workload.queue_type {
        _ if workload.feature == Some(Feature::Existing) => Queue::existing(name),
        QueueType::Quorum if workload.feature == Some(Feature::SingleActive) => {
            Queue::quorum(name).single_active_consumer()
        }
        QueueType::Quorum => Queue::quorum(name),
        QueueType::Classic => Queue::classic(name),
        QueueType::Stream => Queue::stream(name).start_at(StreamStart::First),
    };
    let queue = match prefetch {
        Prefetch::Automatic => queue,
        Prefetch::Window => queue.prefetch(workload.window),
    };
    let queue = queue.concurrency(workload.concurrency.into());
    match (run.job, workload.feature) {
        (Job::Retry, _) => queue.retry(Retry::after_secs([3600])),
        (_, Some(Feature::Timeout)) => queue.timeout(TIMEOUT),
        // Declaring three delay queues for each route would take longer than the run.
        _ if workload.routes > 1 => queue.retry(Retry::none()),
        _ => queue,
    }
}

/// Calls `add_route` for each queue, and then adds the workload's feature.
fn build_router<M: 'static>(
    run: &'static Run,
    prefetch: Prefetch,
    add_route: impl Fn(Router<M>, Queue) -> Router<M>,
) -> Result<Router<M>> {
    let queues = run.workload.queues().map(|(name, _)| build_queue(run, name, prefetch));
    let mut router = queues.fold(Router::new(), add_route);
    if matches!(run.job, Job::Relay | Job::Retry) {
        router = router.observe(|_| stop_if(run.count_completion()));
    }
    Ok(match run.workload.feature {
        Some(Feature::RateLimit) => router.layer(RateLimit::per_second(10_000_000)),
        Some(Feature::CircuitBreaker) => router.layer(CircuitBreaker::new(5, TIMEOUT)),
        Some(Feature::Dedup) => router.layer(Dedup::new(MemoryStore::new())),
        _ => add_transform!(router),
    })
}

fn stop_if(is_last: bool) {
    if is_last {
        HANDLE.wait().stop();
    }
}

fn handle_order(Json(order): Json<Order>) {
    stop_if(Run::current().handle_order(order));
}

fn handle_empty_body() {
    handle_order(Json(Order::default()));
}

fn handle_batch(orders: Vec<Json<Order>>) {
    orders.into_iter().for_each(handle_order);
}

fn forward_order(Json(order): Json<Order>) -> Outgoing {
    Run::current().record_order(&order);
    Outgoing::new("", crate::workload::RELAY_QUEUE, Json(order))
}

fn fail_order(Json(order): Json<Order>) -> Outcome {
    Run::current().record_order(&order);
    Err(Failure::transient("not now"))
}

fn echo_order(order: Json<Order>) -> Reply<Json<Order>> {
    Reply(order)
}

fn build_message(order: Order) -> Outgoing {
    let message = if order.is_empty() {
        Outgoing::new("", QUEUE, Bytes::new())
    } else {
        Outgoing::new("", QUEUE, Json(order))
    };
    let headers = Run::current().workload.header_pairs();
    headers.fold(message, |message, (name, value)| message.header(name, value))
}
