//! The thread that publishes one route's messages.

use crate::{
    ledger::Ledgers,
    workload::{KEY_COUNT, MessageKind, Route, create_message},
};
use parking_lot::Mutex;
use rabbitkit_conformance::{Driver, millis};
use std::{
    collections::VecDeque,
    iter,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

const BATCH_INTERVAL: Duration = millis(50);
/// Each batch is the remaining count divided by this, so a burst decays over a few seconds.
const BURST_DIVISOR: usize = 30;
const MAX_BATCH_SIZE: usize = 1000;

#[derive(Clone, Copy)]
pub enum Target {
    /// Publish a burst up to this count, then one message per batch, so that recovery is observable.
    AtLeast(usize),
    Exactly(usize),
    Stop,
}

struct Plan {
    target: Target,
    /// The kinds of the next messages. Normal messages follow them.
    next_kinds: VecDeque<MessageKind>,
}

pub struct Producer {
    plan: Arc<Mutex<Plan>>,
    thread: JoinHandle<bool>,
}

impl Producer {
    pub fn spawn<D: Driver>(publisher: D::Publisher, route: Route, ledgers: Ledgers) -> Self {
        let plan =
            Arc::new(Mutex::new(Plan { target: Target::AtLeast(0), next_kinds: VecDeque::new() }));
        let thread_plan = plan.clone();
        let thread = thread::spawn(move || {
            publish_until_stopped::<D>(&publisher, route, &ledgers, &thread_plan);
            D::close(&publisher).inspect_err(|error| eprintln!("publisher: {error}")).is_ok()
        });
        Self { plan, thread }
    }

    pub fn set_target(&self, target: Target) {
        self.plan.lock().target = target;
    }

    pub fn enqueue_messages(&self, kind: MessageKind, count: usize) {
        self.plan.lock().next_kinds.extend(iter::repeat_n(kind, count));
    }

    /// Returns whether the publisher closed cleanly.
    pub fn stop(self) -> bool {
        self.set_target(Target::Stop);
        self.thread.join().unwrap_or(false)
    }
}

/// Publishes until the target is `Stop`, and retries each failed publish.
fn publish_until_stopped<D: Driver>(
    publisher: &D::Publisher,
    route: Route,
    ledgers: &Ledgers,
    plan: &Mutex<Plan>,
) {
    // With one unconfirmed message for each key, each key is enqueued in number order.
    let chunk_size = if route == Route::Ordered { KEY_COUNT } else { usize::MAX };
    let mut pending = Vec::new();
    while let Some(messages) = issue_messages(route, ledgers, plan) {
        pending.extend(messages);
        while !pending.is_empty() {
            // After a failure the numbers have gaps, so the chunk is bounded by number.
            let first_number = pending[0].0;
            let count = pending.partition_point(|(number, _)| number - first_number < chunk_size);
            let chunk: Vec<_> = pending.drain(..count).collect();
            let messages = chunk.iter().map(|&(number, kind)| create_message(route, number, kind));
            let results = D::publish_all(publisher, messages.collect::<Vec<_>>());
            let mut failed = Vec::new();
            for ((number, kind), result) in chunk.into_iter().zip(results) {
                ledgers.lock(route).record_publish(number, &result);
                if result.is_err() {
                    failed.push((number, kind));
                }
            }
            if !failed.is_empty() {
                pending.splice(..0, failed);
                break;
            }
        }
        thread::sleep(BATCH_INTERVAL);
    }
}

/// Returns the number and kind of each message that is due, or `None` at the end.
fn issue_messages(
    route: Route,
    ledgers: &Ledgers,
    plan: &Mutex<Plan>,
) -> Option<Vec<(usize, MessageKind)>> {
    let mut plan = plan.lock();
    let mut ledger = ledgers.lock(route);
    let count = match plan.target {
        Target::AtLeast(total) => {
            (total.saturating_sub(ledger.count_issued()) / BURST_DIVISOR).max(1)
        }
        Target::Exactly(total) => total.saturating_sub(ledger.count_issued()).min(MAX_BATCH_SIZE),
        Target::Stop => return None,
    };
    let kinds = plan.next_kinds.drain(..).chain(iter::repeat_n(MessageKind::Normal, count));
    Some(kinds.map(|kind| (ledger.issue_number(kind, SystemTime::now()), kind)).collect())
}
