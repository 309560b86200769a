//! `dlq inspect`, and the checks that precede any read.

use crate::fixture::{CliFixture, DLQ, build_dead_letter, run_command};
use rabbitkit_sync::{Outgoing, Queue, Router, SyncBroker};
use rabbitkit_testkit::live::{Permissions, json};
use std::io::{BufRead, BufReader, Read, Write};

#[test]
#[ignore = "needs RabbitMQ"]
fn inspection_preserves_message_order() {
    let fixture = CliFixture::new();
    fixture.declare_queue("classic", json!({ "x-max-length": 9000, "x-dead-letter-exchange": "" }));
    for queue in [DLQ, "classic"] {
        fixture.publish_dead_letters(queue, 2500);
        let table =
            fixture.run(&format!("dlq inspect {queue} -n 3")).assert_exit(0, "3 of 2500 messages");
        assert_eq!(table.stdout.lines().count(), 4);
        assert!(table.stdout.contains("order.1.created  1         transient  declined on order 1"));
        assert!(
            fixture
                .run(&format!("dlq inspect {queue} --show 700"))
                .assert_success()
                .stdout
                .ends_with("\n699\n")
        );
        let groups = fixture
            .run(&format!("dlq inspect {queue} --by-cause --json"))
            .assert_success()
            .parse_json_lines();
        assert_eq!(groups.iter().map(|group| &group["count"]).collect::<Vec<_>>(), [1250, 1250]);
        fixture.run(&format!("dlq inspect {queue} -n 1")).assert_success();
        let plan = fixture
            .run(&format!("dlq replay {queue} --dry-run -H tenant=3 --limit 7"))
            .assert_success();
        assert_eq!(plan.stdout, "would replay 7 messages to orders\n");
        fixture.assert_contents(queue, 0..2500);
    }
    assert_eq!(fixture.get_depth("orders"), 0);
    let queues = fixture.namespace.management().get(&["queues", fixture.namespace.name()]).unwrap();
    assert!(!queues.to_string().contains("trial"));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn inspections_beyond_the_default_delivery_limit_drop_nothing() {
    let fixture = CliFixture::new();
    fixture.publish_dead_letters(DLQ, 3);
    for _ in 0..23 {
        assert_eq!(
            fixture.run("dlq inspect orders.dlq --json").assert_success().parse_json_lines().len(),
            3
        );
    }
    fixture.assert_contents(DLQ, 0..3);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn queue_with_delivery_limit_is_not_read() {
    let fixture = CliFixture::new();
    fixture.namespace.set_policy("limit", r"\.dlq$", json!({ "delivery-limit": 2 }));
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 5 }));
    for (queue, reason) in [(DLQ, "set by a policy"), ("limited", "5, set by x-delivery-limit")] {
        fixture.publish_dead_letters(queue, 3);
        for command in ["inspect", "export", "replay --dry-run"] {
            assert_eq!(
                fixture.run(&format!("dlq {command} {queue}")).assert_exit(4, reason).stdout,
                ""
            );
        }
        assert!(
            matches!(&fixture.consume_all(queue)[..], all @ [_, _, _] if !all[0].redelivered())
        );
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn quorum_queue_with_default_delivery_limit_is_not_read() {
    let fixture = CliFixture::empty();
    fixture.declare_queue("plain", json!({ "x-queue-type": "quorum" }));
    fixture.publish_dead_letters("plain", 2);
    let overview = fixture.namespace.management().get(&["overview"]).unwrap();
    if overview["rabbitmq_version"].as_str().unwrap().starts_with("3.") {
        fixture.run("dlq inspect plain").assert_success();
    } else {
        fixture.run("dlq inspect plain").assert_exit(4, "RabbitMQ 4's default");
        fixture.namespace.set_policy("lift", "^plain$", json!({ "delivery-limit": -1 }));
        run_command(&mut fixture.build_command_with_management("dlq inspect plain"))
            .assert_success();
    }
    fixture.assert_contents("plain", 0..2);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn messages_dropped_by_an_undetected_policy_are_restored() {
    let fixture = CliFixture::new();
    fixture.namespace.set_policy("limit", r"^orders\.dlq$", json!({ "delivery-limit": 1 }));
    fixture.publish_dead_letters(DLQ, 20);
    run_command(&mut fixture.build_command_with_management("dlq inspect orders.dlq"))
        .assert_exit(4, "1, set by a policy");
    fixture.run("dlq inspect orders.dlq").assert_success();
    fixture.run("dlq inspect orders.dlq").assert_exit(1, "dropped 20 of the messages");
    fixture.assert_contents(DLQ, 0..20);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn unsafe_queues_are_reported_with_the_reason() {
    let fixture = CliFixture::new();
    fixture.declare_queue("stream", json!({ "x-queue-type": "stream" }));
    fixture.run("dlq inspect stream").assert_exit(4, "\"stream\", and only classic and quorum");
    fixture.run("dlq inspect absent").assert_exit(3, "there is no queue \"absent\"");

    fixture.publish_dead_letters(DLQ, 2);
    let reader = fixture
        .namespace
        .create_user("secret", Permissions { configure: "^$", ..Permissions::ALL });
    let as_reader = |line| run_command(fixture.build_command(line).env("AMQP_URL", &reader.url));
    as_reader("dlq inspect orders.dlq").assert_exit(4, "lacks the configure permission");
    run_command(
        fixture
            .build_command_with_management("dlq inspect orders.dlq")
            .env("AMQP_URL", &reader.url),
    )
    .assert_exit(0, "2 of 2");
    as_reader("dlq inspect orders.dlq --skip-checks").assert_exit(0, "2 of 2");

    fixture.publish_dead_letters("orders", 5);
    let busy = Router::new().route(Queue::existing("orders").prefetch(1), || {});
    let _idle_consumer = SyncBroker::builder(fixture.config.clone()).start(busy).unwrap();
    fixture.run("dlq inspect orders").assert_exit(4, "1 consumers");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn auto_delete_queue_survives_inspection() {
    let fixture = CliFixture::new();
    fixture.put_resource("queues", "fleeting", json!({ "durable": true, "auto_delete": true }));
    fixture.publish_dead_letters("fleeting", 50);
    fixture.run("dlq inspect fleeting").assert_exit(0, "50 of 50");
    fixture.run("dlq replay fleeting --error declined").assert_exit(0, "replayed 25");
    fixture.wait_for_depth("fleeting", 25);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn broken_pipe_exits_zero_and_a_second_reader_is_locked_out() {
    let fixture = CliFixture::new();
    fixture.publish_dead_letters(DLQ, 2000);
    let mut child = fixture.build_command("dlq export orders.dlq").spawn().unwrap();
    let mut pipe = BufReader::new(child.stdout.take().unwrap());
    pipe.read_line(&mut String::new()).unwrap();
    fixture.run("dlq inspect orders.dlq").assert_exit(4, "another rabbitkit command");
    drop(pipe);
    let mut stderr = String::new();
    child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    assert_eq!((child.wait().unwrap().code(), stderr.as_str()), (Some(0), ""));
    fixture.assert_contents(DLQ, 0..2000);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn output_is_decompressed_and_escaped() {
    let fixture = CliFixture::new();
    let text = "red\u{1b}[31m \u{9b}2J \u{202e}é";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(text.as_bytes()).unwrap();
    let encoded = |encoding: &str, body: Vec<u8>| {
        let mut message = Outgoing::new("", DLQ, body);
        message.properties_mut().content_encoding = Some(encoding.into());
        message
    };
    fixture.publish_all([
        encoded("GZIP", gzip.finish().unwrap()),
        encoded("zstd", zstd::encode_all(text.as_bytes(), 1).unwrap()),
        encoded("gzip", b"not gzip".into()),
        build_dead_letter(DLQ, 0).header("x-rabbitkit-error-message", text).header(text, text),
    ]);
    for view in ["", "--by-cause", "--json", "--show 1", "--show 2", "--show 4"] {
        let out = fixture.run(&format!("dlq inspect orders.dlq {view}")).assert_success().stdout;
        assert!(out.contains("[31m") && !out.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{out}");
    }
    let all = fixture.run("dlq inspect orders.dlq --json").assert_success().parse_json_lines();
    assert_eq!([&all[0]["body"], &all[1]["body"], &all[2]["body"]], [text, text, "not gzip"]);
    assert!(all[2]["body_error"].is_string());
}

#[test]
#[ignore = "needs RabbitMQ"]
fn empty_queue_suggests_its_dead_letter_queue() {
    let fixture = CliFixture::new();
    assert!(!fixture.run("dlq inspect orders").assert_success().stderr.contains("did you mean"));
    fixture.publish_dead_letters(DLQ, 4);
    for verb in ["inspect", "export", "replay"] {
        fixture
            .run(&format!("dlq {verb} orders"))
            .assert_exit(0, "\"orders.dlq\"? It holds 4 messages");
    }
    fixture.assert_contents(DLQ, 0..4);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn untyped_failure_is_listed_without_a_type() {
    let fixture = CliFixture::new();
    let failed = build_dead_letter(DLQ, 0).header("x-rabbitkit-error-message", "stolen");
    fixture.publish_all(
        ["Failure", "Panic"].map(|name| failed.clone().header("x-rabbitkit-error-type", name)),
    );
    let out = fixture.run("dlq inspect orders.dlq").assert_success().stdout;
    assert!(out.contains("  stolen") && out.contains("Panic: stolen"), "{out}");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn causes_are_grouped_by_status_code_and_shown_by_match_number() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({}));
    fixture.publish_all((0..600).map(|n| {
        let status = if n % 6 == 5 { 401 } else { 503 };
        let error = format!("HTTP {status} from the gateway for order {n}");
        build_dead_letter(DLQ, n).header("x-rabbitkit-error-message", error)
    }));
    let groups = fixture.run("dlq inspect orders.dlq --by-cause --json").parse_json_lines();
    assert_eq!(
        Vec::from_iter(groups.iter().map(|g| json!([g["count"], g["first_position"], g["shape"]]))),
        [
            json!([500, 1, "HTTP 503 from the gateway for order #"]),
            json!([100, 6, "HTTP 401 from the gateway for order #"]),
        ]
    );
    let table = fixture.run("dlq inspect orders.dlq -H tenant=7 -n 2").assert_success().stdout;
    let row = table.lines().last().unwrap();
    assert!(row.starts_with("2 ") && row.ends_with("order 17"), "{table}");
    let shown = fixture.run("dlq inspect orders.dlq -H tenant=7 --show 2").assert_success();
    assert!(shown.stdout.ends_with("\n17\n"), "{shown:?}");
    fixture.run("dlq inspect orders.dlq -H tenant=7 --show 61").assert_exit(2, "matches is 60");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn filters_match_the_message_id_and_the_decoded_body() {
    let fixture = CliFixture::empty();
    fixture.declare_queue(DLQ, json!({}));
    let mut compressed =
        Outgoing::new("", DLQ, zstd::encode_all("Zoë ".repeat(99).as_bytes(), 1).unwrap());
    compressed.properties_mut().content_encoding = Some("zstd".into());
    fixture.publish_all([
        Outgoing::new("", DLQ, "Zoe").message_id("id-1"),
        Outgoing::new("", DLQ, r#"{"name": "Zo\u00eb"}"#).message_id("id-10"),
        Outgoing::new("", DLQ, b"\xff zo\xc3\xab"),
        compressed,
    ]);
    let find_positions = |filter: &str| {
        let output =
            fixture.run(&format!("dlq inspect orders.dlq --json {filter}")).assert_success();
        Vec::from_iter(output.parse_json_lines().iter().map(|row| row["position"].clone()))
    };
    assert_eq!(find_positions("--message-id id-1"), [1]);
    assert_eq!(find_positions("--body-contains ZOË"), [2, 3, 4]);
    fixture.run("dlq inspect orders.dlq --fingerprint 12").assert_exit(2, "32 hex digits");
}
