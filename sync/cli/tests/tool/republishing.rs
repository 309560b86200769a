//! The broker must not expire, reject or fan out a message that the CLI republishes.

use crate::fixture::{CliFixture, DLQ, build_dead_letter, create_stdin, run_command};
use rabbitkit_sync::{DeliveryMode, FieldValue, Outgoing};
use rabbitkit_testkit::live::{Permissions, json};

/// Publishes a transient dead letter to `queue`, with the `user_id` of the fixture's user and a
/// `CC` to the queue `audit`, which does not exist yet. Then declares `audit`.
fn publish_with_directives(fixture: &CliFixture, queue: &str) {
    let url = fixture.namespace.url();
    let user = url.trim_start_matches("amqp://").split(':').next().unwrap();
    let mut message = build_dead_letter(queue, 1).transient();
    message.properties_mut().user_id = Some(user.into());
    message.properties_mut().headers.insert("CC", vec![FieldValue::from("audit")]);
    fixture.publish_all([message]);
    fixture.declare_queue("audit", json!({}));
}

/// Runs the CLI as another user, for whom the broker would reject the original `user_id`.
fn run_as_other_user(
    fixture: &CliFixture,
    line: &str,
    stdin: &str,
) -> crate::fixture::CommandOutput {
    let user = fixture.namespace.create_user("secret", Permissions::ALL);
    run_command(fixture.build_command(line).env("AMQP_URL", &user.url).stdin(create_stdin(stdin)))
}

#[track_caller]
fn assert_one_storable_message(fixture: &CliFixture, queue: &str) {
    let [message] = &fixture.consume_all(queue)[..] else {
        panic!("expected one message in {queue}")
    };
    assert_eq!(message.properties().delivery_mode, Some(DeliveryMode::Persistent));
    assert_eq!(message.properties().user_id, None);
    assert_eq!(message.header("CC"), None);
    assert_eq!(fixture.get_depth("audit"), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn imported_and_replayed_messages_are_storable() {
    let fixture = CliFixture::new();
    fixture.declare_queue("source", json!({}));
    fixture.declare_queue("imported", json!({}));
    publish_with_directives(&fixture, "source");
    let file = fixture.run("dlq export source").assert_success().stdout;
    run_as_other_user(&fixture, "dlq import imported", &file).assert_success();
    assert_one_storable_message(&fixture, "imported");
    run_as_other_user(&fixture, "dlq replay source", "").assert_success();
    assert_one_storable_message(&fixture, "orders");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn message_moved_to_the_back_is_storable() {
    let fixture = CliFixture::new();
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 }));
    publish_with_directives(&fixture, "limited");
    run_as_other_user(&fixture, "dlq replay limited --error absent", "")
        .assert_exit(0, "kept 1 message");
    assert_one_storable_message(&fixture, "limited");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn message_restored_from_the_spool_is_storable() {
    let fixture = CliFixture::new();
    fixture.namespace.set_policy("limit", r"^orders\.dlq$", json!({ "delivery-limit": 0 }));
    publish_with_directives(&fixture, DLQ);
    run_as_other_user(&fixture, "dlq inspect orders.dlq", "")
        .assert_exit(1, "republished to the back");
    assert_one_storable_message(&fixture, DLQ);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn twice_dead_lettered_message_is_replayed_to_its_first_queue() {
    let fixture = CliFixture::empty();
    let forward_to =
        |queue| json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue });
    let mut waiting = forward_to("parking");
    waiting["x-message-ttl"] = json!(1);
    fixture.declare_queue("orders", forward_to("waiting"));
    fixture.declare_queue("waiting", waiting);
    fixture.declare_queue("parking", json!({}));
    let binding = ["bindings", fixture.namespace.name(), "e", "amq.topic", "q", "orders"];
    fixture.namespace.management().post(&binding, json!({ "routing_key": "order.*" }));
    fixture.publish_all([Outgoing::new("amq.topic", "order.created", "7")]);
    let reject = json!({ "count": 1, "ackmode": "reject_requeue_false", "encoding": "auto" });
    fixture
        .namespace
        .management()
        .post(&["queues", fixture.namespace.name(), "orders", "get"], reject);
    fixture.wait_for_depth("parking", 1);

    let listed = fixture.run("dlq inspect parking --json").assert_success().parse_json_lines();
    assert_eq!(listed[0]["queue"], "orders");
    assert_eq!(listed[0]["routing_key"], "order.created");
    assert_eq!(
        fixture.run("dlq replay parking").assert_success().stdout,
        "replayed 1 message to orders\n"
    );
    fixture.assert_contents("orders", [7]);
}
