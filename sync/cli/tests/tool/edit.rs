//! `dlq edit`.

use crate::fixture::{CliFixture, DLQ, build_dead_letter, create_stdin, run_command};
use rabbitkit_sync::{FieldValue, Outgoing};
use rabbitkit_testkit::live::{json, wait_until};
use std::collections::BTreeSet;

fn create_classic_fixture() -> CliFixture {
    let fixture = CliFixture::empty();
    fixture.declare_queue("orders", json!({}));
    fixture.declare_queue(DLQ, json!({}));
    fixture
}

fn build_identified_message(number: u32) -> Outgoing {
    build_dead_letter(DLQ, number).message_id(format!("id-{number}"))
}

#[test]
#[ignore = "needs RabbitMQ"]
fn edited_message_is_replayed_with_a_record_of_the_edit() {
    let fixture = CliFixture::new();
    fixture.publish_all((0..5).map(|n| build_identified_message(n).header("debug", true)));
    let shown = fixture.run("dlq inspect orders.dlq --show 3 --json").parse_json_lines();
    let fingerprint = shown[0]["fingerprint"].as_str().unwrap();
    let line = format!(
        "dlq edit orders.dlq --fingerprint {fingerprint} --set-body 42 --set-header tenant=9 --set-header note=7 --remove-header debug"
    );
    let output = run_command(fixture.build_command(&line).env("USER", "ann")).assert_success();
    assert_eq!(output.stdout, "replayed 1 edited message to orders\n");

    let [message] = &fixture.consume_all("orders")[..] else { panic!("expected one message") };
    assert_eq!((&message.body()[..], message.message_id()), (&b"42"[..], Some("id-2")));
    let fields = ["body", "headers.debug", "headers.note", "headers.tenant"].map(FieldValue::from);
    for (name, expected) in [
        ("tenant", Some(FieldValue::U32(9))),
        ("note", Some("7".into())),
        ("debug", None),
        ("x-rabbitkit-original-routing-key", Some("order.2.created".into())),
        ("x-rabbitkit-edited-by", Some("ann".into())),
        ("x-rabbitkit-edited-from", Some(fingerprint.into())),
        ("x-rabbitkit-edited-fields", Some(fields.to_vec().into())),
    ] {
        assert_eq!(message.header(name), expected, "{name}");
    }
    let edited_at = message.header("x-rabbitkit-edited-at").unwrap();
    humantime::parse_rfc3339(edited_at.as_str().unwrap()).unwrap();
    fixture.assert_contents(DLQ, [0, 1, 3, 4]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn invalid_or_unroutable_edit_leaves_the_original() {
    let fixture = create_classic_fixture();
    fixture.publish_all([
        build_identified_message(0).content_type("application/json"),
        build_identified_message(1).header("x-rabbitkit-signature", "00"),
    ]);
    for (options, exit_code, error) in [
        ("--set-body 1", 2, "2 messages match"),
        ("--message-id absent --set-body 1", 2, "no message matches"),
        ("--message-id id-0 --set-body {", 2, "the body is not JSON"),
        ("--message-id id-0 --set-header CC=audit", 2, "is reserved"),
        ("--message-id id-0 --remove-header tennant", 2, "has no header \"tennant\""),
        ("--message-id id-1 --set-body 2", 2, "the message is signed"),
        ("--message-id id-0", 2, "no change was given"),
        ("--message-id id-0 --set-body 7 --to absent", 1, "\"absent\" does not exist"),
    ] {
        let mut command = fixture.build_command(&format!("dlq edit orders.dlq {options}"));
        run_command(command.env_remove("VISUAL").env_remove("EDITOR"))
            .assert_exit(exit_code, error);
    }
    fixture.assert_contents(DLQ, 0..2);
    assert_eq!(fixture.get_depth("orders"), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn editor_receives_the_decompressed_body() {
    let fixture = create_classic_fixture();
    let compressed = zstd::encode_all(&br#"{"currency":"EURO"}"#[..], 1).unwrap();
    let mut message = Outgoing::new("", DLQ, compressed).content_type("application/json");
    message.properties_mut().content_encoding = Some("zstd".into());
    fixture.publish_all([message]);
    let directory = tempfile::tempdir().unwrap();
    let run_with_editor = |editor: &str| {
        let mut command = fixture.build_command("dlq edit orders.dlq --to orders");
        run_command(command.env("VISUAL", editor).env("TMPDIR", directory.path()))
    };
    run_with_editor("echo >>").assert_exit(1, "the body is unchanged");
    run_with_editor("false").assert_exit(2, "nothing was replayed");
    run_with_editor("echo oops >").assert_exit(2, "the edited body is saved");
    let saved = std::fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
    assert_eq!(std::fs::read(saved).unwrap(), b"oops");
    run_with_editor("sed -i.bak s/EURO/EUR/").assert_success();

    let [message] = &fixture.consume_all("orders")[..] else { panic!("expected one message") };
    assert_eq!(message.body(), r#"{"currency":"EUR"}"#);
    assert_eq!(message.content_encoding(), None);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn body_file_edits_one_of_two_identical_copies() {
    let fixture = create_classic_fixture();
    let message = build_identified_message(1).content_type("application/json");
    fixture.publish_all([message.clone(), message]);
    let mut command = fixture.build_command("dlq edit orders.dlq --body-file -");
    run_command(command.stdin(create_stdin("\u{feff}77"))).assert_success();
    fixture.assert_contents("orders", [77]);
    fixture.assert_contents(DLQ, [1]);
}

fn assert_killed_edit_loses_no_message(arguments: serde_json::Value) {
    const COUNT: u32 = 300;
    const EDIT_OFFSET: u32 = 1000;
    let fixture = CliFixture::empty();
    fixture.declare_queue("orders", json!({}));
    fixture.declare_queue(DLQ, arguments);
    fixture.publish_all((0..COUNT).map(build_identified_message));
    fixture.kill_at_random_points((0..COUNT).rev().step_by(40).map(|n| {
        format!("dlq edit orders.dlq --message-id id-{n} --set-body {}", n + EDIT_OFFSET)
    }));

    let mut found = BTreeSet::new();
    wait_until("each message is in the queue or was replayed with its edit", || {
        found.extend(fixture.consume_numbers(DLQ));
        found.extend(fixture.consume_numbers("orders").iter().map(|n| n - EDIT_OFFSET));
        (0..COUNT).find(|n| !found.contains(n)).map_or(Ok(()), Err)
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_edit_loses_no_message_of_a_classic_queue() {
    assert_killed_edit_loses_no_message(json!({}));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_edit_loses_no_message_of_a_queue_with_a_delivery_limit() {
    assert_killed_edit_loses_no_message(
        json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 }),
    );
}
