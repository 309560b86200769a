//! `dlq delete`.

use crate::fixture::{CliFixture, CommandOutput, DLQ, build_dead_letter};
use rabbitkit_testkit::live::{json, wait_until};
use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, Stdio},
};

#[test]
#[ignore = "needs RabbitMQ"]
fn filtered_delete_preserves_the_order_of_other_messages() {
    let fixture = CliFixture::new();
    fixture.declare_queue("classic", json!({}));
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 }));
    for queue in [DLQ, "classic", "limited"] {
        fixture.publish_dead_letters(queue, 700);
        let output = fixture
            .run_with_stdin(&format!("dlq delete {queue} --error timed"), "y\n")
            .assert_exit(0, "Delete 350 of 700 messages");
        assert_eq!(output.stdout, "deleted 350 messages\n");
        let output = fixture.run(&format!("dlq delete {queue} -H tenant=3 -n 2 --yes --json"));
        assert_eq!(output.assert_success().parse_json_lines()[0]["deleted"], 2);
        fixture.assert_contents(queue, (0..700).filter(|n| n % 2 == 1 && ![3, 13].contains(n)));
    }
    assert_eq!(fixture.get_depth("orders"), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn delete_without_a_confirmation_or_a_match_deletes_nothing() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({}));
    fixture.publish_dead_letters(DLQ, 4);
    for response in ["", "n\n", "maybe\n"] {
        let output = fixture.run_with_stdin("dlq delete orders.dlq", response);
        assert!(output.assert_exit(1, "pass --yes").stderr.contains("declined on order 1"));
    }
    let output = fixture.run("dlq delete orders.dlq --message-id absent").assert_success();
    assert_eq!(output.stdout, "deleted 0 messages\n");
    fixture.run("dlq delete orders.dlq --yes --body-contains=").assert_exit(2, "value is required");

    let mut child = spawn_until_prompt(&fixture, "dlq delete orders.dlq");
    assert!(
        Command::new("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success()
    );
    let status = wait_until("the first SIGINT ends the prompt", || child.try_wait().unwrap());
    assert_eq!(status.code(), Some(130));
    fixture.assert_contents(DLQ, 0..4);
}

fn spawn_until_prompt(fixture: &CliFixture, line: &str) -> Child {
    let mut child = fixture.build_command(line).stdin(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::with_capacity(1, child.stderr.as_mut().unwrap().by_ref());
    let mut prompt = Vec::new();
    stderr.read_until(b']', &mut prompt).unwrap();
    assert!(prompt.ends_with(b"[y/N]"), "{}", String::from_utf8_lossy(&prompt));
    child
}

#[test]
#[ignore = "needs RabbitMQ"]
fn confirmation_deletes_only_the_messages_that_were_counted() {
    let fixture = CliFixture::new();
    let build_message = |n| build_dead_letter(DLQ, n).message_id(format!("id-{n}"));
    fixture.publish_all((0..6).map(build_message));
    let mut child = spawn_until_prompt(&fixture, "dlq delete orders.dlq --error timed");

    // One counted message leaves. A new match and an identical copy of a counted one arrive.
    fixture.run("dlq replay orders.dlq --message-id id-2").assert_success();
    fixture.publish_all([8, 4].map(build_message));
    child.stdin.take().unwrap().write_all(b"yes\n").unwrap();
    let output = CommandOutput::from(child.wait_with_output().unwrap());
    assert_eq!(
        output.assert_exit(1, "1 message had left the queue").stdout,
        "deleted 2 messages\n"
    );
    fixture.assert_contents(DLQ, [1, 3, 5, 8, 4]);
    fixture.assert_contents("orders", [2]);
}

fn assert_killed_delete_keeps_other_messages(queue_type: &str, delivery_limit: Option<i64>) {
    const COUNT: u32 = 600;
    let fixture = CliFixture::empty();
    let mut arguments = json!({ "x-queue-type": queue_type });
    if let Some(limit) = delivery_limit.filter(|limit| *limit >= 0 || !fixture.is_rabbitmq_3()) {
        arguments["x-delivery-limit"] = json!(limit);
    }
    fixture.declare_queue(DLQ, arguments);
    fixture.publish_dead_letters(DLQ, COUNT);
    let lines = (0..6).map(|tenant| format!("dlq delete orders.dlq --yes -H tenant={tenant}"));
    fixture.kill_at_random_points(lines);

    let mut remaining = BTreeSet::new();
    wait_until("every unselected message is in the queue", || {
        remaining.extend(fixture.consume_numbers(DLQ));
        let missing = (0..COUNT).find(|n| n % 10 >= 6 && !remaining.contains(n));
        missing.map_or(Ok(()), Err)
    });
    assert!(remaining.iter().all(|n| n % 10 != 0), "the first delete ran to completion");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_delete_loses_no_other_message_of_a_classic_queue() {
    assert_killed_delete_keeps_other_messages("classic", None);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_delete_loses_no_other_message_of_a_quorum_queue() {
    assert_killed_delete_keeps_other_messages("quorum", Some(-1));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_delete_loses_no_other_message_of_a_queue_with_a_delivery_limit() {
    assert_killed_delete_keeps_other_messages("quorum", Some(20));
}
