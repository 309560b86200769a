//! Interoperability with the Python package `rabbitkit`, which consumes the queue `py`.

use crate::{
    dedup::test_with_redis,
    extractors::{assert_each_contains, wait_for_dead_letter_errors},
    locks::ObservedStore,
    transforms::create_long_text,
};
use rabbitkit_conformance::*;
use rabbitkit_core::{DeathCause, DeathReason, DedupStore, LockStore, ResultStore};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
};

test_live_drivers!(
    plain_messages_and_rpc_interoperate,
    compressed_and_signed_messages_interoperate,
    zstd_messages_interoperate,
    retry_count_carries_over_in_both_directions,
    both_consume_a_queue_declared_by_either,
);

test_with_redis!(dedup_records_interoperate, locks_and_stored_results_interoperate);

const SIGNING_KEY: &str = "a key of thirty-two bytes or more";

struct PythonPeer {
    process: Child,
    events: Receiver<Value>,
}

impl PythonPeer {
    fn start<D: Driver>(harness: &LiveHarness<D>, mut settings: Value) -> Self {
        settings["url"] = harness.namespace.url().into();
        let mut process = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../python"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/python_peer.py"))
            .arg(settings.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, events) = mpsc::channel();
        let mut lines =
            BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line.parse().unwrap())));
        // The test harness captures `eprintln!`, so this output appears only if the test fails.
        let stderr_lines =
            BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        thread::spawn(|| {
            for line in stderr_lines {
                eprintln!("python: {line}");
            }
        });
        let peer = Self { process, events };
        assert_eq!(peer.receive_event(), "ready");
        peer
    }

    fn send_command(&mut self, command: Value) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    #[track_caller]
    fn receive_event(&self) -> Value {
        // The first start may install the package.
        self.events.recv_timeout(secs(180)).expect("no event from the Python peer within 180s")
    }
}

impl Drop for PythonPeer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn create_queue(name: &str) -> Queue {
    Queue::classic(name).retry(Retry::none())
}

fn plain_messages_and_rpc_interoperate<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let replies = Recorder::new();
    let reply_handler = |text: String| finish_with_value(Reply(Json(format!("rust read {text}"))));
    let router = Router::new()
        .route(create_queue("rs"), received.create_handler(|Json(value): Json<Value>| value))
        .route(create_queue("replies"), replies.create_handler(|message: Message| message))
        .route(create_queue("requests"), reply_handler);
    harness.start(router);
    let mut python = PythonPeer::start(&harness, json!({"consume": "classic"}));

    python.send_command(json!({"to": "rs", "text": r#"{"name": "Zoë"}"#}));
    assert_eq!(harness.wait_for_entries(&received, 1), [json!({"name": "Zoë"})]);
    python.send_command(json!({"to": "requests", "text": "this", "call": true}));
    assert_eq!(python.receive_event()["reply"], "rust read this");

    harness.send(Outgoing::new("", "py", "Zoë").reply_to("replies").correlation_id("c1"));
    assert_eq!(python.receive_event()["text"], "Zoë");
    let reply = harness.wait_for_entries(&replies, 1).remove(0);
    assert_eq!(Json::<String>::from_bytes(reply.body()).unwrap().0, "python read Zoë");
    assert_eq!(reply.properties().correlation_id, Some("c1".into()));

    let caller = rabbitkit_sync::Publisher::connect(harness.config()).unwrap();
    let result = caller.call::<Json<String>>(Outgoing::new("", "py", "that"), secs(60));
    assert_eq!(result.unwrap(), "python read that");
}

fn compressed_and_signed_messages_interoperate<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let signing = Signing::new(SIGNING_KEY).unwrap();
    let (texts, recorder) = Recorder::pair();
    let fail_once = move |text: String| {
        finish_now(if recorder.push(text) == 1 {
            Err(Failure::transient("unavailable"))
        } else {
            Ok(())
        })
    };
    let add_transforms =
        |router: Router<D::Mode>, signing| router.transform(Compression::gzip()).transform(signing);
    let strict =
        Router::new().route(create_queue("strict"), received.create_handler(|text: String| text));
    let lenient =
        Router::new().route(create_queue("rs").retry(Retry::after([millis(20)])), fail_once);
    harness.start(add_transforms(lenient, signing.clone().python_compatible()));
    let mut python = PythonPeer::start(
        &harness,
        json!({"consume": "classic", "compression": "gzip", "key": SIGNING_KEY}),
    );

    python.send_command(json!({"to": "rs", "text": create_long_text()}));
    assert_eq!(harness.wait_for_entries(&texts, 2), [create_long_text(), create_long_text()]);

    harness.start(add_transforms(strict, signing));
    python.send_command(json!({"to": "strict", "text": "hello"}));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "strict", 1),
        &["`Signing::python_compatible`"],
    );
    assert_eq!(received.count(), 0);

    harness.publish("", "py", "unsigned");
    // Each message has a different timestamp, which Python must format identically to verify the
    // signature.
    for number in 0..50 {
        let text = format!("{number} {}", create_long_text());
        D::send(&harness.publisher(), Outgoing::new("", "py", text.as_str())).unwrap();
        assert_eq!(python.receive_event()["text"], text);
    }
    assert_eq!(harness.wait_for_dead_letters("py", 1)[0].message.body(), "unsigned");
}

fn zstd_messages_interoperate<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let handler = received.create_handler(|(text, raw): (String, Message)| {
        (text, raw.content_encoding() == Some("zstd"))
    });
    harness.start(Router::new().route(create_queue("rs"), handler).transform(Compression::zstd()));
    let mut python =
        PythonPeer::start(&harness, json!({"consume": "classic", "compression": "zstd"}));
    python.send_command(json!({"to": "rs", "text": create_long_text()}));
    assert_eq!(harness.wait_for_entries(&received, 1), [(create_long_text(), true)]);
    D::send(&harness.publisher(), Outgoing::new("", "py", create_long_text())).unwrap();
    assert_eq!(python.receive_event()["text"], create_long_text());
}

fn retry_count_carries_over_in_both_directions<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let create_settings = || json!({"consume": "quorum", "delays": [1, 1, 1]});
    let python = PythonPeer::start(&harness, create_settings());
    harness.publish("", "py", "fail");
    assert_eq!(python.receive_event()["retries"], 0);
    // Python may make another attempt before it is stopped.
    harness.wait_until("Python has scheduled a retry", |harness| {
        (1..=3).any(|retry_number| harness.get_depth(&format!("py.retry.{retry_number}")) > 0)
    });
    drop(python);

    let queue = Queue::existing("py").retry(Retry::after_secs([1; 20]));
    let router = Router::new().route(
        queue,
        crate::retries::create_flaky_handler(&received, crate::retries::NEVER_SUCCEED),
    );
    harness.start(router);
    let get_max_attempt =
        || received.entries().into_iter().map(|(attempt, _)| attempt).max().unwrap_or(0);
    let is_python_retry = |(attempt, message): &(u32, Message)| {
        *attempt >= 2 && message.header("x-rabbitkit-error-type") == Some("TimeoutError".into())
    };
    harness.wait_until("Rust continues Python's retry count", |_| {
        received.entries().iter().any(is_python_retry)
    });
    harness.stop().unwrap();
    let last_attempt = get_max_attempt();

    let python = PythonPeer::start(&harness, create_settings());
    // Killing the first peer may have left a duplicate with a lower retry count.
    while python.receive_event()["retries"] != last_attempt {}
    harness
        .wait_until("Python dead-letters the message", |harness| harness.get_depth("py.dlq") > 0);
    let letter = rabbitkit_core::DeadLetter::read(harness.get_messages("py.dlq").remove(0));
    assert_eq!(letter.cause, DeathCause::Broker(DeathReason::Rejected));
    assert!(letter.attempts >= 4);
}

fn both_consume_a_queue_declared_by_either<D: Driver>(_: LiveHarness<D>) {
    for (queue_type, queue, is_rust_first) in [
        ("classic", Queue::existing("py"), false),
        ("classic", Queue::classic("py").python_compatible(), true),
        ("quorum", Queue::quorum("py").python_compatible(), true),
    ] {
        let mut harness = LiveHarness::<D>::default();
        let received = Recorder::new();
        let start_peer = |harness: &LiveHarness<D>| {
            PythonPeer::start(harness, json!({"consume": queue_type, "delays": [5]}))
        };
        let early_peer = (!is_rust_first).then(|| start_peer(&harness));
        let create_router = || {
            Router::new().route(
                queue.clone().retry(Retry::after_secs([5])),
                received.create_number_handler(),
            )
        };
        harness.start(create_router());
        let python = early_peer.unwrap_or_else(|| start_peer(&harness));
        // Redeclaring the queue after Python has declared it also succeeds.
        harness.start(create_router());

        let mut sent_count = 0;
        let mut python_events = Vec::new();
        harness.wait_until("both consumers have received a message", |harness| {
            harness.publish_numbers("py", sent_count..sent_count + 1);
            sent_count += 1;
            python_events.extend(python.events.try_iter());
            !python_events.is_empty() && received.count() > 0
        });
        harness.wait_until("all messages are handled", |_| {
            python_events.extend(python.events.try_iter());
            python_events.len() + received.count() >= sent_count as usize
        });
        let python_events =
            python_events.iter().map(|event| event["text"].as_str().unwrap().parse().unwrap());
        let mut numbers: Vec<u32> = python_events.chain(received.entries()).collect();
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(0..sent_count));
    }
}

fn dedup_records_interoperate<D: Driver>(
    mut harness: LiveHarness<D>,
    store: impl DedupStore,
    redis: RedisServer,
) {
    let dedup = std::sync::Arc::new(Dedup::new(store));
    for policy in ["on_success", "claim"] {
        // Braces change the name of the lease key, but not that of the shared record.
        let format_id = |name: &str| format!("{{{policy}}}-{name}");
        let create_message = |name| Outgoing::new("", "py", name).message_id(format_id(name));
        let received = Recorder::new();
        let settled = Recorder::new();
        let create_router = || {
            let router = Router::new().route(
                create_queue("py").python_compatible(),
                received.create_handler(|text: String| text),
            );
            router.layer(dedup.clone()).observe(settled.create_observer())
        };
        harness.start(create_router());
        harness.send(create_message("rust"));
        harness.wait_for_entries(&settled, 1);
        harness.stop().unwrap();

        let address = json!([RedisServer::SCRIPT, redis.port()]);
        let python = PythonPeer::start(
            &harness,
            json!({"consume": "classic", "redis": address, "policy": policy}),
        );
        harness.send(create_message("rust"));
        harness.send(create_message("python"));
        assert_eq!(python.receive_event()["text"], "python");
        let key = format!("rabbitkit:dedup:py:{}", format_id("python"));
        harness.wait_until("Python has stored the dedup record", |_| {
            matches!(&*redis.run_command(&["get", &key]), "1" | "completed")
        });
        drop(python);

        harness.start(create_router());
        harness.send(create_message("python"));
        harness.send(create_message("last"));
        assert_eq!(harness.wait_for_entries(&received, 2), ["rust", "last"]);
        harness.stop().unwrap();
    }
}

fn locks_and_stored_results_interoperate<D: Driver>(
    mut harness: LiveHarness<D>,
    store: impl LockStore + ResultStore,
    redis: RedisServer,
) {
    let store = std::sync::Arc::new(store);
    let address = json!([RedisServer::SCRIPT, redis.port()]);
    let mut python = PythonPeer::start(
        &harness,
        json!({"consume": "classic", "redis": address, "lock": true, "store_results": true}),
    );
    let mut call_python = |command: Value| {
        python.send_command(command);
        python.receive_event()
    };
    let started = Recorder::new();
    let settled = Recorder::new();
    let gate = Gate::default();
    let lock_store = ObservedStore::new(store.clone());
    let acquisitions = lock_store.acquisitions.clone();
    let router = Router::new()
        .route(create_queue("rs"), create_gated_handler(&started, &gate))
        .route(create_queue("jobs"), || finish_with_value(Reply(Json(json!({"name": "Zoë"})))))
        .layer(Lock::new(lock_store))
        .layer(StoreResults::new(store));
    harness.start(router.observe(settled.create_observer()));

    // Both sides lock the routing key by default.
    assert_eq!(call_python(json!({"acquire": "rs"})), true);
    harness.publish_numbers("rs", 0..1);
    assert_eq!(harness.wait_for_entries(&acquisitions, 2)[..2], [false, false]);
    assert_eq!(call_python(json!({"release": "rs"})), "released");
    harness.wait_for_entries(&started, 1);
    assert_eq!(call_python(json!({"acquire": "rs"})), false);
    gate.open();
    harness.wait_for_entries(&settled, 1);
    assert_eq!(call_python(json!({"acquire": "rs"})), true);

    harness.send(Outgoing::new("", "jobs", "").correlation_id("from-rust"));
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Ack; 2]);
    assert_eq!(call_python(json!({"fetch": "from-rust"})), r#"{"name":"Zoë"}"#);

    harness.send(Outgoing::new("", "py", "Zoë").correlation_id("from-python"));
    let reader =
        rabbitkit_sync::ResultReader::new(rabbitkit_sync::Redis::store(&redis.url()).unwrap());
    let result = reader.wait_for_result("from-python", secs(60)).unwrap().unwrap();
    assert_eq!(Json::<String>::from_bytes(&result).unwrap().0, "python read Zoë");
}
