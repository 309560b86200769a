//! `dlq list`.

use crate::fixture::{CliFixture, DLQ, run_command};
use rabbitkit_sync::{Exchange, Queue, Router};
use rabbitkit_testkit::live::json;

#[test]
#[ignore = "needs RabbitMQ"]
fn dead_letter_queues_are_listed_with_exact_depths() {
    let fixture = CliFixture::empty();
    let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "#");
    let topology = Router::new().route(orders, || {}).topology().unwrap();
    fixture.create_tool().apply(&topology, |_, _| {}).unwrap();

    // A policy sends the dead letters of `mail` through a direct exchange to `undelivered`.
    fixture.put_resource("exchanges", "failures", json!({ "type": "direct" }));
    let policy = json!({ "dead-letter-exchange": "failures", "dead-letter-routing-key": "mail" });
    fixture.namespace.set_policy("mail", "^mail$", policy);
    for (queue, key) in [("undelivered", "mail"), ("unrelated", "other")] {
        fixture.declare_queue(queue, json!({}));
        let binding = ["bindings", fixture.namespace.name(), "e", "failures", "q", queue];
        fixture.namespace.management().post(&binding, json!({ "routing_key": key }));
    }
    fixture.declare_queue("mail", json!({}));
    fixture.declare_queue("billing_error", json!({}));

    // `jobs` and `backoff` dead-letter to each other, which is a retry loop.
    let forward_to =
        |queue| json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue });
    let mut backoff = forward_to("jobs");
    backoff["x-message-ttl"] = json!(1000);
    fixture.declare_queue("jobs", forward_to("backoff"));
    fixture.declare_queue("backoff", backoff);

    fixture.publish_dead_letters(DLQ, 3);
    fixture.publish_dead_letters("undelivered", 5);
    let output = run_command(&mut fixture.build_command_with_management("dlq list --json"))
        .assert_exit(0, "8 messages in 2 of 3 dead-letter queues");
    assert_eq!(
        output.parse_json_lines(),
        [
            json!({ "queue": "undelivered", "depth": 5, "type": "classic", "source_queues": ["mail"] }),
            json!({ "queue": DLQ, "depth": 3, "type": "quorum", "source_queues": ["orders"] }),
            json!({ "queue": "billing_error", "depth": 0, "type": "classic", "source_queues": [] }),
        ]
    );
    let table = run_command(&mut fixture.build_command_with_management("dlq list"));
    assert!(table.stdout.contains("3      quorum   orders   orders.dlq"), "{table:?}");
    fixture.run("dlq list").assert_exit(2, "--management-url");
}
