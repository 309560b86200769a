//! Poison messages and memory use, which need a separate process.

use crate::subprocess::{NamedDriver, Subprocess};
use rabbitkit_conformance::*;
use std::collections::BTreeSet;

test_live_drivers!(
    plain_route_dead_letters_only_poison_message,
    concurrent_route_dead_letters_only_poison_message,
    batch_route_dead_letters_only_poison_message,
    fixed_prefetch_dead_letters_only_poison_message,
    existing_queue_dead_letters_only_poison_message,
    single_active_queue_dead_letters_only_poison_message,
    large_bodies_after_small_ones_stay_within_memory_budget,
);

/// Restarts the service after each crash, as a supervisor would, until the queue is empty.
fn supervise_until_empty<D: NamedDriver>(
    mut harness: LiveHarness<D>,
    declared: Queue,
    route_kind: &str,
) {
    const MESSAGE_COUNT: usize = 400;
    harness.declare(Router::new().declare(declared));
    harness.publish_numbers("q", 0..MESSAGE_COUNT as u32);
    let mut handled = BTreeSet::new();
    for _ in 0..30 {
        let mut subprocess =
            Subprocess::start::<D>("poison", &harness.namespace.url(), &[route_kind]);
        let mut is_finished = false;
        harness.wait_until("the service crashes or the queue is empty", |harness| {
            handled.extend(
                subprocess.list_lines().into_iter().filter(|line| line.starts_with("handled")),
            );
            let dead_letter_count = harness.get_depth("q.dlq");
            is_finished =
                dead_letter_count > 0 && handled.len() + dead_letter_count >= MESSAGE_COUNT;
            is_finished || !subprocess.is_running()
        });
        if is_finished {
            let dead_letters = harness.get_messages("q.dlq");
            assert_eq!(Vec::from_iter(dead_letters.iter().map(Message::body)), ["150"]);
            return;
        }
        handled.extend(subprocess.expect_exit_code(70).lines().map(String::from));
    }
    panic!("the poison message was not dead-lettered in 30 starts");
}

fn plain_route_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q"), "plain");
}

fn concurrent_route_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q"), "concurrent");
}

fn batch_route_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q"), "batch");
}

fn fixed_prefetch_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q"), "fixed");
}

fn existing_queue_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q").discard_failures(), "existing");
}

fn single_active_queue_dead_letters_only_poison_message<D: NamedDriver>(harness: LiveHarness<D>) {
    supervise_until_empty(harness, Queue::quorum("q").single_active_consumer(), "single-active");
}

fn large_bodies_after_small_ones_stay_within_memory_budget<D: NamedDriver>(
    mut harness: LiveHarness<D>,
) {
    harness.declare(Router::new().declare(Queue::quorum("q")));
    harness.publish_numbers("q", 0..3000);
    let large_body = Bytes::from(vec![7; 2 << 20]);
    for _ in 0..120 {
        harness.publish("", "q", large_body.clone());
    }
    harness.publish("", "q", "end");
    let output =
        Subprocess::start::<D>("memory", &harness.namespace.url(), &[]).expect_exit_code(0);
    let peak_kib: usize = output.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(peak_kib < 128 << 10, "the peak was {peak_kib} KiB");
    assert_eq!((harness.get_depth("q"), harness.get_depth("q.dlq")), (0, 0));
}
