//! `dlq replay`.

use crate::fixture::{CliFixture, CommandOutput, DLQ, build_dead_letter, run_command};
use rabbitkit_sync::{
    Exchange, Failure, Message, OrderBy, Outcome, Outgoing, Queue, Router, RoutingKey, SyncBroker,
};
use rabbitkit_testkit::live::{FaultProxy, json, wait_until};
use std::{
    collections::BTreeSet,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

#[test]
#[ignore = "needs RabbitMQ"]
fn replay_targets_only_the_original_queue_once() {
    let fixture = CliFixture::empty();
    let keys = Arc::new(Mutex::new(Vec::new()));
    let handler_keys = keys.clone();
    let fail = move |RoutingKey(key): RoutingKey| -> Outcome {
        handler_keys.lock().unwrap().push(key);
        Err(Failure::permanent("no such customer"))
    };
    let router = Router::new()
        .route(Queue::quorum("orders").bind(Exchange::fanout("shop"), "").concurrency(2), fail)
        .declare(Queue::classic("audit").bind(Exchange::fanout("shop"), ""));
    let broker = SyncBroker::builder(fixture.config.clone()).start(router).unwrap();
    let wait_for_dead_letters = |call_count| {
        wait_until("every message is dead-lettered", || {
            broker.pump_for(Duration::from_millis(20)).unwrap();
            keys.lock().unwrap().len() >= call_count && fixture.get_depth(DLQ) == 40
        });
    };
    fixture.publish_all((0..40).map(|n| Outgoing::new("shop", "order.created", n.to_string())));
    wait_for_dead_letters(40);
    assert!(
        fixture.run("dlq inspect orders.dlq").assert_success().stdout.contains("no such customer")
    );

    let mut replay = fixture.build_command("dlq replay orders.dlq --rate 50").spawn().unwrap();
    wait_until("the replay exits", || {
        broker.pump_idle().is_ok() && replay.try_wait().unwrap().is_some()
    });
    assert_eq!(
        CommandOutput::from(replay.wait_with_output().unwrap()).assert_success().stdout,
        "replayed 40 messages to orders\n"
    );
    wait_for_dead_letters(80);
    assert_eq!(*keys.lock().unwrap(), ["order.created"; 80]);
    assert_eq!(fixture.get_depth("audit"), 40);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn filtered_replay_preserves_the_order_of_other_messages() {
    let fixture = CliFixture::new();
    fixture.declare_queue("classic", json!({}));
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 }));
    for queue in [DLQ, "classic", "limited"] {
        fixture.publish_dead_letters(queue, 2500);
        let mut remaining: Vec<u32> = (0..2500).collect();
        type Predicate = fn(u32) -> bool;
        let steps: [(&str, Predicate); 5] = [
            ("--error TIMED --older-than 1h", |n| n % 2 == 0),
            ("--newer-than 1h", |_| false),
            ("--header tenant=3 --limit 2", |n| n == 3 || n == 13),
            ("--limit 2", |n| n == 1 || n == 5),
            ("--routing-key *.1.#", |n| n % 3 == 1),
        ];
        for (filter, is_selected) in steps {
            fixture.run(&format!("dlq replay {queue} {filter}")).assert_success();
            fixture.assert_contents("orders", remaining.extract_if(.., |n| is_selected(*n)));
        }
        fixture.assert_contents(queue, remaining);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn message_is_acked_only_after_a_routed_confirm() {
    let fixture = CliFixture::new();
    fixture.declare_queue("full", json!({ "x-max-length": 0, "x-overflow": "reject-publish" }));
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 }));
    for queue in [DLQ, "limited"] {
        let to =
            |n, target| build_dead_letter(queue, n).header("x-rabbitkit-original-queue", target);
        fixture.publish_all([
            Outgoing::new("", queue, "0"),
            to(1, "gone"),
            to(2, "orders"),
            to(3, "full"),
        ]);
        let output = fixture
            .run(&format!("dlq replay {queue} --json"))
            .assert_exit(1, "\"gone\" does not exist");
        assert!(
            output.stderr.contains("nacked") && output.stderr.contains("name no source queue"),
            "{output:?}"
        );
        assert_eq!(
            [&output.parse_json_lines()[0]["replayed"], &output.parse_json_lines()[0]["failed"]],
            [1, 3]
        );
        fixture.assert_contents("orders", [2]);
        fixture.run(&format!("dlq replay {queue} --to orders")).assert_success();
        fixture.assert_contents("orders", [0, 1, 3]);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn broker_and_python_dead_letters_are_replayed() {
    let fixture = CliFixture::new();
    let dead_letters = json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": DLQ });
    fixture.declare_queue("plain", dead_letters);
    fixture.publish_all([Outgoing::new("", "plain", "7").expires_after(Duration::ZERO)]);
    fixture.wait_for_depth(DLQ, 1);
    fixture.run("dlq replay orders.dlq --error expired --newer-than 1h").assert_success();
    fixture.assert_contents("plain", [7]);

    const WORKER: &str = "
import sys, threading
from rabbitkit import ConnectionConfig, RabbitConfig, RetryConfig, SyncBroker
broker = SyncBroker(RabbitConfig(connection=ConnectionConfig.from_url(sys.argv[1])))
@broker.subscriber(queue='py', retry=RetryConfig(max_retries=1, delays=(1,)))
def handle(body: bytes) -> None:
    raise TimeoutError('the bank is slow')
threading.Thread(target=broker.run, daemon=True).start()
sys.stdin.read()
";
    let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/python"));
    python.args(["-c", WORKER, &fixture.namespace.url()]).stdin(Stdio::piped());
    let mut worker = python.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the worker has declared its queues", || {
        fixture.namespace.queue("py").and(fixture.namespace.queue("py.dlq"))
    });
    fixture.publish_all([Outgoing::new("", "py", "8")]);
    fixture.wait_for_depth("py.dlq", 1);
    worker.wait().unwrap();
    let found = &fixture.run("dlq inspect py.dlq --json").assert_success().parse_json_lines()[0];
    assert_eq!([&found["queue"], &found["error_type"]], ["py", "TimeoutError"]);
    fixture.run("dlq replay py.dlq --error timeouterror").assert_success();
    fixture.assert_contents("py", [8]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn killed_replay_loses_no_message() {
    const COUNT: u32 = 6000;
    let fixture = CliFixture::new();
    let mut random = fastrand::Rng::with_seed(1);
    fixture.publish_dead_letters(DLQ, COUNT);
    for filter in ["", "--error declined"].repeat(3) {
        let target_depth = fixture.get_depth("orders") + random.u32(1..400);
        let mut child =
            fixture.build_command(&format!("dlq replay orders.dlq {filter}")).spawn().unwrap();
        wait_until("the replay has progressed", || {
            fixture.get_depth("orders") >= target_depth || child.try_wait().unwrap().is_some()
        });
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let mut arrived = BTreeSet::new();
    wait_until("every message has arrived", || {
        fixture.run("dlq replay orders.dlq");
        arrived.extend(fixture.consume_numbers("orders"));
        if arrived.len() == COUNT as usize { Ok(()) } else { Err(arrived.len()) }
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn interrupted_rate_limited_replay_neither_duplicates_nor_reorders() {
    let fixture = CliFixture::new();
    let started = Instant::now();
    fixture.publish_dead_letters(DLQ, 3000);
    let child = fixture.build_command("dlq replay orders.dlq --rate 20").spawn().unwrap();
    wait_until("the replay has progressed", || fixture.get_depth("orders") >= 10);
    assert!(
        run_command(Command::new("kill").args(["-INT", &child.id().to_string()]))
            .assert_success()
            .stderr
            .is_empty()
    );
    CommandOutput::from(child.wait_with_output().unwrap()).assert_exit(130, "interrupted");
    let replayed = fixture.get_depth("orders");
    assert!(f64::from(replayed) <= 2.0 + 20.0 * started.elapsed().as_secs_f64());
    fixture.assert_contents("orders", 0..replayed);
    fixture.assert_contents(DLQ, replayed..3000);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn connection_loss_is_reported_and_loses_no_message() {
    let fixture = CliFixture::new();
    let proxy = FaultProxy::to(&fixture.namespace);
    fixture.publish_dead_letters(DLQ, 500);
    let mut replay = fixture.build_command("dlq replay orders.dlq --rate 100");
    let child = replay.env("AMQP_URL", proxy.url()).spawn().unwrap();
    wait_until("the replay has progressed", || fixture.get_depth("orders") >= 10);
    proxy.cut();
    CommandOutput::from(child.wait_with_output().unwrap()).assert_exit(3, "connection");
    wait_until("the unacked messages are requeued", || {
        fixture.get_depth("orders") + fixture.get_depth(DLQ) >= 500
    });
    assert_eq!(
        BTreeSet::from_iter(
            [fixture.consume_numbers("orders"), fixture.consume_numbers(DLQ)].concat()
        )
        .len(),
        500
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn replay_to_keeps_the_origin_of_a_message_without_failure_headers() {
    let fixture = CliFixture::empty();
    let origins = Arc::new(Mutex::new(Vec::new()));
    let handler_origins = origins.clone();
    let record_origin = move |message: Message| {
        let origin = format!("{} {}", message.exchange(), message.routing_key());
        handler_origins.lock().unwrap().push(origin);
    };
    let router = Router::new()
        .route(Queue::classic("orders"), record_origin)
        .declare(Queue::classic("backlog").bind(Exchange::topic("shop"), "#"));
    let broker = SyncBroker::builder(fixture.config.clone()).start(router).unwrap();
    fixture.publish_all([Outgoing::new("shop", "order.created", "7")]);
    fixture.run("dlq replay backlog --to orders").assert_success();
    wait_until("the handler has run", || {
        broker.pump_for(Duration::from_millis(20)).unwrap();
        !origins.lock().unwrap().is_empty()
    });
    assert_eq!(*origins.lock().unwrap(), ["shop order.created"]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn replay_and_edit_return_a_message_to_its_partition() {
    let fixture = CliFixture::empty();
    let orders = Queue::quorum("orders")
        .bind(Exchange::topic("shop"), "#")
        .order_by(OrderBy::RoutingKey)
        .partitions(2);
    let fail = || -> Outcome { Err(Failure::permanent("no such customer")) };
    let broker = SyncBroker::builder(fixture.config.clone())
        .start(Router::new().route(orders, fail))
        .unwrap();
    let build_message = |n: u32| Outgoing::new("shop", format!("key-{}", n % 8), n.to_string());
    fixture.publish_all((0..8).map(build_message));
    wait_until("every message is dead-lettered", || {
        broker.pump_for(Duration::from_millis(20)).unwrap();
        fixture.get_depth(DLQ) == 8
    });
    drop(broker);

    fixture.run("dlq edit orders.dlq --routing-key key-3 --set-header note=7").assert_success();
    fixture.run("dlq replay orders.dlq").assert_exit(0, "replayed 7");
    // The exchange routes a new message with each key to the same partition.
    fixture.publish_all((8..16).map(build_message));
    let mut message_count = 0;
    for partition in ["orders.partition.000", "orders.partition.001"] {
        let numbers = BTreeSet::from_iter(fixture.consume_numbers(partition));
        assert!(numbers.iter().all(|n| numbers.contains(&((n + 8) % 16))), "{numbers:?}");
        message_count += numbers.len();
    }
    assert_eq!(message_count, 16);
}
