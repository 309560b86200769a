//! Policies and broker states under which reading or purging a queue could lose messages.

use crate::fixture::{CliFixture, DLQ, run_command};
use rabbitkit_testkit::live::{Namespace, Node, Value, json};

fn set_policy(fixture: &CliFixture, name: &str, priority: i64, definition: Value) {
    let policy = json!({
        "pattern": r"^orders\.dlq$",
        "apply-to": "queues",
        "priority": priority,
        "definition": definition,
    });
    fixture.put_resource("policies", name, policy);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn inapplicable_policy_does_not_hide_a_delivery_limit() {
    let fixture = CliFixture::new();
    set_policy(&fixture, "limit", 0, json!({ "delivery-limit": 2 }));
    set_policy(&fixture, "lazy", 9, json!({ "queue-mode": "lazy" }));
    fixture.publish_dead_letters(DLQ, 5);
    for _ in 0..4 {
        run_command(&mut fixture.build_command_with_management("dlq inspect orders.dlq"))
            .assert_exit(4, "2, set by a policy");
    }
    fixture.assert_contents(DLQ, 0..5);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn spool_is_written_when_checks_are_skipped() {
    let fixture = CliFixture::new();
    set_policy(&fixture, "limit", 0, json!({ "delivery-limit": 1 }));
    fixture.publish_dead_letters(DLQ, 5);
    run_command(&mut fixture.build_command_with_management("dlq inspect orders.dlq --skip-checks"))
        .assert_success();
    run_command(&mut fixture.build_command_with_management("dlq inspect orders.dlq --skip-checks"))
        .assert_exit(1, "dropped 5 of the");
    fixture.assert_contents(DLQ, 0..5);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn messages_missing_from_a_queue_with_a_length_limit_are_saved_to_a_file() {
    let fixture = CliFixture::empty();
    let mut arguments = json!({ "x-queue-type": "quorum", "x-max-length": 100 });
    if !fixture.is_rabbitmq_3() {
        arguments["x-delivery-limit"] = json!(-1);
    }
    fixture.declare_queue(DLQ, arguments);
    set_policy(&fixture, "limit", 0, json!({ "delivery-limit": 1 }));
    fixture.publish_dead_letters(DLQ, 5);
    fixture.run("dlq inspect orders.dlq").assert_success();

    let directory = tempfile::tempdir().unwrap();
    run_command(fixture.build_command("dlq inspect orders.dlq").env("TMPDIR", directory.path()))
        .assert_exit(1, "5 of the messages that were read are missing");
    assert_eq!(fixture.get_depth(DLQ), 0);
    let saved = std::fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
    fixture.run_with_stdin("dlq import orders.dlq", std::fs::read(saved).unwrap()).assert_success();
    fixture.assert_contents(DLQ, 0..5);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn slow_quorum_queue_is_not_reported_as_empty() {
    let node = Node::start();
    let fixture = CliFixture::with_namespace(Namespace::on(&node));
    fixture.declare_queue("orders", json!({}));
    fixture.declare_queue(DLQ, json!({ "x-queue-type": "quorum" }));
    fixture.publish_dead_letters(DLQ, 5);
    // While its process is suspended, the broker reports 0 messages after a 250 ms timeout.
    let suspend_queue = format!(
        r#"{{ok, Queue}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{}">>, queue, <<"{DLQ}">>)),
           {{Name, _}} = amqqueue:get_pid(Queue),
           sys:suspend(Name),
           timer:apply_after(4000, sys, resume, [Name])."#,
        fixture.namespace.name()
    );
    node.ctl(&["eval", &suspend_queue]);
    let replay =
        fixture.build_command("dlq replay orders.dlq --limit 1 --to absent").spawn().unwrap();
    fixture
        .run_with_stdin("dlq purge orders.dlq", "no\n")
        .assert_exit(1, "messages from \"orders.dlq\"");
    crate::fixture::CommandOutput::from(replay.wait_with_output().unwrap())
        .assert_exit(1, "replayed 0 of 5");
    fixture.wait_for_depth(DLQ, 5);
}
