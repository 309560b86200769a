//! `--republish`, which reads a quorum queue that has a delivery limit.

use crate::fixture::{CliFixture, DLQ, build_dead_letter};
use rabbitkit_sync::{Outgoing, Queue, Router, SyncBroker};
use rabbitkit_testkit::live::json;
use std::collections::BTreeSet;

#[test]
#[ignore = "needs RabbitMQ"]
fn republishing_reads_beyond_the_delivery_limit_and_preserves_the_order() {
    let fixture = CliFixture::empty();
    // With this limit the queue drops any requeued message. It is also full.
    let arguments = json!({ "x-queue-type": "quorum", "x-delivery-limit": 0, "x-max-length": 400 });
    fixture.declare_queue(DLQ, arguments);
    fixture.publish_dead_letters(DLQ, 400);
    fixture.run("dlq inspect orders.dlq").assert_exit(4, "(--republish)");
    fixture.run("dlq inspect orders.dlq --republish -n 1").assert_exit(0, "1 of 400");
    let shown = fixture.run("dlq inspect orders.dlq --republish --show 100").assert_success();
    assert!(shown.stdout.ends_with("\n99\n"));
    fixture.run("dlq export orders.dlq --republish").assert_exit(0, "exported 400");

    let mut export = fixture.build_command("dlq export orders.dlq --republish").spawn().unwrap();
    drop(export.stdout.take());
    assert!(export.wait().unwrap().success());
    fixture.assert_contents(DLQ, 0..400);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn republishing_preserves_the_failure_and_the_fingerprint() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 }));
    let dead_letters = json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": DLQ });
    fixture.declare_queue("orders", dead_letters);
    // The management API publishes without a message id.
    for (queue, key, properties) in [
        ("orders", "order.created", json!({ "expiration": "0" })),
        (DLQ, "order.failed", json!({ "expiration": "600000" })),
    ] {
        let management = fixture.namespace.management();
        let vhost = fixture.namespace.name();
        management.post(
            &["bindings", vhost, "e", "amq.topic", "q", queue],
            json!({ "routing_key": key }),
        );
        let message = json!({ "routing_key": key, "properties": properties, "payload": "7", "payload_encoding": "string" });
        management.post(&["exchanges", vhost, "amq.topic", "publish"], message);
        fixture.wait_for_depth(DLQ, if queue == DLQ { 2 } else { 1 });
    }
    let read_summaries = || {
        let output = fixture.run("dlq inspect orders.dlq --republish --json").assert_success();
        let keys = ["fingerprint", "cause", "queue", "exchange", "routing_key", "last_failed_at"];
        Vec::from_iter(output.parse_json_lines().iter().map(|row| keys.map(|key| row[key].clone())))
    };
    let summaries = read_summaries();
    assert_eq!(summaries[0][1..5], ["expired", "orders", "amq.topic", "order.created"]);
    assert_eq!(summaries[1][3..5], ["amq.topic", "order.failed"]);
    assert_eq!(read_summaries(), summaries);
    assert_eq!(read_summaries(), summaries);

    fixture.run("dlq replay orders.dlq --to orders").assert_exit(0, "replayed 2");
    fixture.wait_for_depth("orders", 2);
    for message in fixture.consume_all("orders") {
        assert_eq!(message.header("x-rabbitkit-pass-id"), None);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn republishing_visits_each_message_once_despite_priorities() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 }));
    let get_priority = |n: u32| if n.is_multiple_of(10) { 9 } else { 0 };
    fixture.publish_all((0..600).map(|n| build_dead_letter(DLQ, n).priority(get_priority(n))));
    let rows = fixture.run("dlq export orders.dlq --republish").assert_success().parse_json_lines();
    let bodies = BTreeSet::from_iter(rows.iter().map(|row| row["body"].as_str()));
    assert_eq!((rows.len(), bodies.len()), (600, 600));
    let mut numbers = fixture.consume_numbers(DLQ);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..600));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn queue_with_consumers_is_not_republished() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 }));
    fixture.publish_all((0..5).map(|n| Outgoing::new("", DLQ, n.to_string())));
    let router = Router::new().route(Queue::existing(DLQ).prefetch(1), || {});
    let _idle_consumer = SyncBroker::builder(fixture.config.clone()).start(router).unwrap();
    fixture.run("dlq inspect orders.dlq --republish").assert_exit(4, "1 consumers");
    fixture.run("dlq delete orders.dlq --yes").assert_exit(4, "1 consumers");
}
