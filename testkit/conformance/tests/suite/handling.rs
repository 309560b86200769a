//! Handler invocation, and settlement of handler outcomes.

use rabbitkit_conformance::*;
use rabbitkit_core::{DeathCause, FailureKind};
use serde::Deserialize;

test_all_drivers!(
    handler_receives_arguments_and_publishes,
    json_accepts_a_bom_a_charset_and_whitespace,
    decode_error_panic_and_permanent_failure_are_dead_lettered,
    middleware_runs_outermost_first_and_sees_a_panic_as_a_failure,
    slow_message_blocks_neither_later_acks_nor_other_routes,
    concurrency_is_reached_and_not_exceeded,
    empty_and_multi_frame_bodies_arrive_intact,
);

#[derive(Clone, Debug, Deserialize, PartialEq)]
struct Order {
    id: u64,
    #[serde(default)]
    lines: Vec<Line>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
struct Line {
    cents: u32,
}

fn handler_receives_arguments_and_publishes<H: TestHarness>(mut harness: H) {
    let publish_invoice =
        |Json(order): Json<Order>, RoutingKey(key), State(tax): State<u8>, HandlerIo(io)| {
            let invoice =
                Outgoing::new("billing", "invoice.due", format!("{} {key} {tax}", order.id));
            finish_after(async move { Ok(io.publish(invoice).await?) })
        };
    let settled = Recorder::new();
    harness.start(
        Router::new()
            .route(
                Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*"),
                publish_invoice,
            )
            .declare(Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*"))
            .state(19_u8)
            .observe(settled.create_observer()),
    );
    harness.publish("shop", "order.created", r#"{"id": 7}"#);
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Ack]);
    let invoices = harness.get_messages("invoices");
    assert_eq!(invoices[0].body(), "7 order.created 19");
    assert_eq!(invoices[0].message_id().map(str::len), Some(36));
    assert_eq!(invoices[0].properties().delivery_mode.map(|mode| mode as u8), Some(2));
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("orders"), 0);
}

fn json_accepts_a_bom_a_charset_and_whitespace<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(
        Router::new()
            .route(Queue::classic("q"), received.create_handler(|Json::<Order>(order)| order.id)),
    );
    harness.publish("", "q", b"\xef\xbb\xbf{\"id\":1}");
    harness.send(
        Outgoing::new("", "q", b"{\"id\":2}").content_type("application/JSON; charset=utf-8"),
    );
    harness.publish("", "q", b" {\r\n  \"id\": 3\r\n}\r\n");
    assert_eq!(harness.wait_for_entries(&received, 3), [1, 2, 3]);
}

fn decode_error_panic_and_permanent_failure_are_dead_lettered<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let recorder = received.clone();
    harness.start(Router::new().route(Queue::quorum("q"), move |Json::<Order>(order)| {
        assert_ne!(order.id, 3, "injected panic");
        recorder.push(order.id);
        finish_now(if order.id == 4 { Err(Failure::permanent("no stock")) } else { Ok(()) })
    }));
    harness.publish("", "q", r#"{"id": 2, "lines": [{"cents": 1}, {"cents": "x"}]}"#);
    for id in [3, 4, 5] {
        harness.publish("", "q", format!(r#"{{"id": {id}}}"#));
    }
    assert_eq!(harness.wait_for_entries(&received, 2), [4, 5]);
    let letters = harness.wait_for_dead_letters("q", 3);
    for (letter, (error_type, text)) in letters.iter().zip([
        ("DecodeError", "`lines[1].cents`"),
        ("Panic", "injected panic"),
        ("Failure", "no stock"),
    ]) {
        assert_eq!(letter.error_type.as_deref(), Some(error_type));
        assert!(letter.error.as_ref().unwrap().contains(text), "{letter:?}");
        assert_eq!(
            (&letter.cause, letter.attempts),
            (&DeathCause::Failed(FailureKind::Permanent), 1)
        );
    }
}

struct RecordingMiddleware(&'static str, Recorder<String>);

impl Middleware for RecordingMiddleware {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        self.1.push(format!("{} in", self.0));
        let outcome = next.run(cx).await;
        self.1.push(format!("{} {}", self.0, if outcome.is_ok() { "ok" } else { "failed" }));
        outcome
    }
}

fn middleware_runs_outermost_first_and_sees_a_panic_as_a_failure<H: TestHarness>(mut harness: H) {
    let events = Recorder::new();
    let create_middleware = |name| RecordingMiddleware(name, events.clone());
    let handler =
        |State(name): State<&'static str>| -> HandlerFuture { panic!("state from {name}") };
    let inner = Router::new()
        .route(Queue::classic("q"), handler)
        .layer(create_middleware("d"))
        .state("inner");
    let outer = Router::new()
        .layer(create_middleware("a"))
        .layer((create_middleware("b"), create_middleware("c")))
        .state("outer");
    harness.start(outer.nest("shop", inner));
    harness.publish("", "shop.q", "x");
    let expected = "a in, b in, c in, d in, d failed, c failed, b failed, a failed";
    assert_eq!(harness.wait_for_entries(&events, 8).join(", "), expected);
    assert_eq!(
        harness.wait_for_dead_letters("shop.q", 1)[0].error.as_deref(),
        Some("panicked: state from inner")
    );
}

fn slow_message_blocks_neither_later_acks_nor_other_routes<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let other_received = Recorder::new();
    let gate = Gate::default();
    let recorder = received.clone();
    let handler_gate = gate.clone();
    let handler = move |Json::<u32>(number)| {
        let recorder = recorder.clone();
        let handler_gate = handler_gate.clone();
        finish_after(async move {
            if number == 0 || number == 200 {
                handler_gate.wait_until_open().await;
            }
            recorder.push(number);
            Ok(())
        })
    };
    let busy_queue = Queue::quorum("q").concurrency(2).prefetch(8);
    harness.start(
        Router::new()
            .route(busy_queue, handler)
            .route(Queue::classic("other"), other_received.create_number_handler()),
    );
    // With a prefetch of 8, all of these arrive only if the unacked message 0 does not block later
    // acks.
    harness.publish_numbers("q", 0..201);
    assert_eq!(harness.wait_for_entries(&received, 199), Vec::from_iter(1..200));
    harness.publish_numbers("other", 0..3);
    assert_eq!(harness.wait_for_entries(&other_received, 3), [0, 1, 2]);
    gate.open();
    harness.wait_for_entries(&received, 201);
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 0);
}

fn concurrency_is_reached_and_not_exceeded<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gate = Gate::default();
    let handler = create_gated_handler(&started, &gate);
    harness.start(Router::new().route(Queue::classic("q").concurrency(5).prefetch(20), handler));
    harness.publish_numbers("q", 0..20);
    harness.wait_for_entries(&started, 5);
    harness.wait_until("all 20 messages are delivered", |harness| {
        harness.status().snapshot().consumers[0].in_flight == 20
    });
    assert_eq!((started.count(), harness.status().snapshot().consumers[0].running.len()), (5, 5));
    gate.open();
    harness.wait_for_entries(&started, 20);
}

fn empty_and_multi_frame_bodies_arrive_intact<H: TestHarness>(mut harness: H) {
    let raw = Recorder::new();
    let decoded = Recorder::new();
    harness.start(
        Router::new()
            .route(Queue::classic("raw"), raw.create_handler(|body: Bytes| body))
            .route(Queue::classic("json"), decoded.create_handler(|Json::<Vec<u32>>(list)| list)),
    );
    let sizes = [0, 1, 131_000, 131_064, 131_072, 3 << 20];
    let bodies = sizes.map(|size| Bytes::from_iter((0..size).map(|index| (index % 251) as u8)));
    for body in &bodies {
        harness.publish("", "raw", body.clone());
    }
    assert!(harness.wait_for_entries(&raw, sizes.len()) == bodies);
    let list = Vec::from_iter(0..100_000);
    harness.publish("", "json", Json(&list));
    assert!(harness.wait_for_entries(&decoded, 1) == [list]);
}
