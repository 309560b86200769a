//! Export, import, publish and purge.

use crate::fixture::{CliFixture, CommandOutput, DLQ, create_stdin, run_command};
use rabbitkit_sync::{Bytes, DeliveryMode, FieldValue as V, Headers, Message, Outgoing};
use rabbitkit_testkit::live::{FaultProxy, Permissions, json, wait_until};
use std::{collections::BTreeSet, io::Write, process::Stdio, thread, time::Duration};

fn list_bodies(messages: &[Message]) -> Vec<&[u8]> {
    messages.iter().map(|message| &message.body()[..]).collect()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn export_and_import_preserve_bodies_and_headers() {
    let fixture = CliFixture::new();
    let values = [
        V::Void,
        V::Bool(true),
        V::I8(-1),
        V::U8(200),
        V::I16(-300),
        V::U16(60_000),
        V::I32(-70_000),
        V::U32(u32::MAX),
        V::I64(i64::MIN),
        V::F32(0.1),
        V::F64(0.1 + 0.2),
        V::Decimal { scale: 2, value: 1999 },
        V::from("é\n"),
        V::string(b"\xff"),
        V::from(b"\x00\xfe".to_vec()),
        V::Timestamp(u64::MAX),
    ];
    let mut typed =
        Outgoing::new("", "source", Vec::from_iter(0..=255)).priority(3).message_type("t");
    let headers = &mut typed.properties_mut().headers;
    headers.extend(values.iter().enumerate().map(|(n, value)| (n.to_string(), value.clone())));
    headers.insert("nested", Headers::new().with("all", values.to_vec()));
    let binary_name = Outgoing::new("", "source", "").header(Bytes::from_static(b"\xff"), 1);
    fixture.declare_queue("source", json!({}));
    fixture.declare_queue("copy", json!({}));
    fixture.publish_all([typed, binary_name.correlation_id(&b"\x80\x81"[..]).transient()]);

    fixture
        .run_with_stdin(
            "dlq import copy",
            fixture.run("dlq export source").assert_exit(0, "exported 2").stdout,
        )
        .assert_success();
    let content = |queue| {
        Vec::from_iter(
            fixture.consume_all(queue).iter().map(|m| (m.properties().clone(), m.body().clone())),
        )
    };
    let mut original = content("source");
    // The one difference: an imported message is always persistent.
    original[1].0.delivery_mode = Some(DeliveryMode::Persistent);
    assert_eq!((original.len(), original[0].0.headers.len()), (2, 17));
    assert_eq!(content("copy"), original);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn import_preserves_the_original_queue() {
    let fixture = CliFixture::new();
    fixture.declare_queue(
        "plain",
        json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": DLQ }),
    );
    fixture.publish_all([Outgoing::new("", "plain", "7").expires_after(Duration::ZERO)]);
    fixture.wait_for_depth(DLQ, 1);
    let file = fixture.run("dlq export orders.dlq").assert_success().stdout;
    fixture.run("dlq purge orders.dlq --yes").assert_success();
    fixture.run_with_stdin("dlq import orders.dlq", file).assert_success();
    fixture.run("dlq replay orders.dlq").assert_success();
    fixture.assert_contents("plain", [7]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn import_neutralizes_user_id_expiration_and_cc() {
    let fixture = CliFixture::new();
    let user = fixture.namespace.create_user("secret", Permissions::ALL);
    let record = json!({
        "body": "1",
        "properties": { "user_id": "someone", "expiration": "0" },
        "headers": { "CC": ["orders"], "BCC": ["orders"] },
    });
    let mut import = fixture.build_command("dlq import orders.dlq");
    run_command(import.env("AMQP_URL", &user.url).stdin(create_stdin(record.to_string())))
        .assert_success();
    let [message] = &fixture.consume_all(DLQ)[..] else { panic!("not exactly one message") };
    assert_eq!(message.header("x-rabbitkit-original-user-id"), Some("someone".into()));
    assert_eq!(message.header("x-rabbitkit-original-expiration"), Some("0".into()));
    fixture
        .run_with_stdin("publish -q orders.dlq -H CC=orders --lines -", "1")
        .assert_exit(1, "CC header");
    assert_eq!(fixture.get_depth("orders"), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn failed_lines_are_reported_and_other_lines_are_published() {
    let fixture = CliFixture::new();
    let records = "{\"body\":\"1\"}\n{\"body\":\n\n{\"Body\":\"2\"}\n[]\n{\"body\":\"3\"}";
    let output = fixture
        .run_with_stdin("dlq import orders", records)
        .assert_exit(1, "line 4: not a record: unknown field");
    assert_eq!(output.stdout, "published 2 messages, and 3 failed\n");
    assert!(output.stderr.contains("line 2: ") && output.stderr.contains("line 5: "));
    fixture.assert_contents("orders", [1, 3]);

    let output = fixture
        .run_with_stdin("publish -q orders --json --max-body-size 3 --lines -", "1\n{\n1234\n4\n");
    assert!(output.assert_exit(1, "line 2: not JSON").stderr.contains("line 3: invalid message"));
    fixture.assert_contents("orders", [1, 4]);
    fixture
        .run_with_stdin("publish -e amq.topic -k nobody --lines -", "a\nb")
        .assert_exit(1, "line 2: no queue is bound");
    fixture.run("publish -e absent hello").assert_exit(1, "\"absent\" does not exist");
    fixture.run_with_stdin("dlq import absent", records).assert_exit(3, "there is no queue");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn lines_are_independent_of_encoding_and_line_endings() {
    let fixture = CliFixture::new();
    let windows = "\u{feff}é 1\r\n\r\nb\r\n";
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for file in ["é 1\nb".as_bytes(), windows.as_bytes(), &utf16] {
        fixture.run_with_stdin("publish --queue orders --lines -", file).assert_success();
        assert_eq!(list_bodies(&fixture.consume_all("orders")), ["é 1".as_bytes(), b"b"]);
    }
    fixture
        .run_with_stdin("publish --queue orders --lines -", b"\xe9\n")
        .assert_exit(1, "line 1: invalid or truncated text");
    fixture
        .run_with_stdin("publish --queue orders --body-file - -H a=b", b"\xe9\n")
        .assert_success();
    fixture.run("publish --queue orders hello").assert_success();
    let messages = fixture.consume_all("orders");
    assert_eq!(list_bodies(&messages), [&b"\xe9\n"[..], b"hello"]);
    assert_eq!(messages[0].header("a"), Some("b".into()));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn publish_sets_message_id_and_type() {
    let fixture = CliFixture::new();
    fixture.run("publish -q orders --message-id o5 --type Refund hello").assert_success();
    fixture.run_with_stdin("publish -q orders --type Refund --lines -", "a").assert_success();
    // Deduplication would drop every line but the first.
    fixture
        .run_with_stdin("publish -q orders --message-id o5 --lines -", "a\nb")
        .assert_exit(2, "--message-id");
    let messages = fixture.consume_all("orders");
    let types = Vec::from_iter(messages.iter().map(|m| m.properties().message_type.clone()));
    assert_eq!((messages[0].message_id(), types), (Some("o5"), vec![Some("Refund".into()); 2]));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_import_resumes_without_gaps() {
    let fixture = CliFixture::new();
    let mut random = fastrand::Rng::with_seed(2);
    let file = String::from_iter((0..8000).map(|n| format!("{{\"body\":\"{n}\"}}\n")));
    let mut arrived = BTreeSet::new();
    let resume = |from: usize| {
        let mut import =
            fixture.build_command(&format!("dlq import orders --from-line {}", from + 1));
        import.stdin(create_stdin(&file)).spawn().unwrap()
    };
    for _ in 0..4 {
        let mut child = resume(arrived.len());
        let target_depth = random.u32(1..800);
        wait_until("the import has progressed", || {
            fixture.get_depth("orders") >= target_depth || child.try_wait().unwrap().is_some()
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        // Publishes still in the broker's socket buffer may arrive later, so only the contiguous
        // prefix counts.
        let numbers = BTreeSet::from_iter(fixture.consume_numbers("orders"));
        arrived.extend((arrived.len() as u32..).take_while(|n| numbers.contains(n)));
    }
    assert!(resume(arrived.len()).wait().unwrap().success());
    arrived.extend(fixture.consume_numbers("orders"));
    assert!(arrived.into_iter().eq(0..8000));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn piped_input_stops_at_the_first_line_after_a_publish_timeout() {
    let fixture = CliFixture::new();
    let proxy = FaultProxy::to(&fixture.namespace);
    let mut command = fixture.build_command("publish --queue orders --lines -");
    command.env("AMQP_URL", proxy.url());
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    writeln!(stdin, "first").unwrap();
    wait_until("the first line is stored", || fixture.get_depth("orders") == 1);

    proxy.silence();
    wait_until("the command exits although its input is open", || {
        // The write fails once the command has exited.
        let _ = writeln!(stdin, "later");
        thread::sleep(Duration::from_millis(200));
        child.try_wait().unwrap().is_some()
    });
    let output = CommandOutput::from(child.wait_with_output().unwrap());
    assert!(output.stderr.contains("resume with --from-line"), "{output:?}");
    assert!(output.stderr.contains("timed out after 10s"), "{output:?}");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn purge_requires_confirmation() {
    let fixture = CliFixture::new();
    fixture.publish_dead_letters(DLQ, 3);
    for answer in ["", "\n", "no\n"] {
        fixture
            .run_with_stdin("dlq purge orders.dlq", answer)
            .assert_exit(1, "Delete 3 messages from \"orders.dlq\"");
    }
    assert_eq!(fixture.get_depth(DLQ), 3);
    assert_eq!(
        fixture.run_with_stdin("dlq purge orders.dlq", " Yes\r\n").assert_success().stdout,
        "deleted 3 messages\n"
    );
    assert_eq!(fixture.get_depth(DLQ), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn truncated_utf16_file_fails_with_its_line_number() {
    let fixture = CliFixture::new();
    let encode = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let file = encode("\u{feff}1\r\n2😀");
    for removed_byte_count in 1..4 {
        let truncated = &file[..file.len() - removed_byte_count];
        fixture.run_with_stdin("publish -q orders --lines -", truncated).assert_exit(1, "line 2: ");
        fixture.assert_contents("orders", [1]);
        fixture
            .run_with_stdin("topology apply -", truncated)
            .assert_exit(2, "line 2: invalid or truncated text");
        fixture
            .run_with_stdin("publish -q orders --json --body-file -", truncated)
            .assert_exit(2, "line 2: ");
    }
    fixture
        .run_with_stdin("publish -q orders --json --body-file -", encode("\u{feff}7"))
        .assert_success();
    fixture.run_with_stdin("publish -q orders --json --body-file -", "\u{feff}8").assert_success();
    fixture.assert_contents("orders", [7, 8]);
}
