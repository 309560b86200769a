//! The broker's `consumer_max_per_channel`, which closes a connection that exceeds the limit.

use crate::shared_node::SharedNode;
use rabbitkit_conformance::*;
use rabbitkit_testkit::live::Node;
use std::{collections::BTreeSet, path::Path};

test_on_shared_node!(start_consumer_limit_node; existing_queues_cause_at_most_one_reconnect);

fn start_consumer_limit_node(_: &Path) -> Node {
    let node = Node::builder().start();
    // RabbitMQ 3.10 has no such limit, and would reject the key in its configuration file.
    node.ctl(&["eval", "application:set_env(rabbit, consumer_max_per_channel, 1)."]);
    node
}

fn existing_queues_cause_at_most_one_reconnect<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    let queues = ["a", "b", "c"];
    let received = Recorder::new();
    let build_router = |add_queue: &dyn Fn(Router<_>, &str) -> Router<_>| {
        queues.into_iter().fold(Router::new(), add_queue)
    };
    harness.declare(build_router(&|router, name| router.declare(Queue::quorum(name))));
    for (index, name) in queues.into_iter().enumerate() {
        let end = 1000 * (index + 1) as u32;
        harness.publish_numbers(name, end - 1000..end);
        if index == 0 {
            harness.start(build_router(&|router, name| {
                router.route(Queue::existing(name), received.create_number_handler())
            }));
        }
        harness.wait_until("all messages are handled", |_| {
            BTreeSet::from_iter(received.entries()).into_iter().eq(0..end)
        });
    }
    let snapshot = harness.status().snapshot();
    let is_prefetch_fixed = snapshot.consumers.iter().all(|consumer| consumer.prefetch == 64);
    assert_eq!(snapshot.consuming.unwrap().reconnects, u64::from(is_prefetch_fixed));
    harness.stop().unwrap();
}
