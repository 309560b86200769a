//! Tests the declarations and the validation errors that a router's definitions produce.

use crate::{Blocking, Declaration, FieldValue, Router, prelude::*};
use std::time::Duration;

fn build_router(queue: Queue) -> Router<Blocking> {
    Router::new().route(queue, || ())
}

/// Formats each declaration and its arguments on one line.
fn format_declarations(router: Router<Blocking>) -> String {
    let value = |value: &FieldValue| match value.as_i64() {
        Some(number) => number.to_string(),
        None => format!("{:?}", value.as_str().unwrap()),
    };
    let format_line = |declaration: &Declaration| match declaration {
        Declaration::Queue(spec) => {
            let arguments = spec.arguments.iter().map(|(k, v)| format!(" {k}={}", value(v)));
            format!("{}:{}\n", spec.name, arguments.collect::<String>())
        }
        Declaration::DeadLetterQueue(name) => format!("{name}, if missing\n"),
        other => format!("{other}\n"),
    };
    router.topology().unwrap().declarations.iter().map(format_line).collect()
}

/// These names and arguments exist on users' brokers. Changing one makes their services fail to
/// start.
#[test]
fn stored_names_and_arguments_are_stable() {
    let retry = Retry::after([Duration::from_millis(250), Duration::from_secs(60)]);
    let router = build_router(Queue::quorum("q").retry(retry))
        .declare(Queue::classic("c"))
        .declare(Queue::stream("s"))
        .declare(Exchange::topic("x").delay_steps([Duration::from_secs(5)]));
    let expected = r#"exchange "x"
exchange "x.delay.5s"
exchange "x.delay.bindings"
exchange "x.delay.dlq"
c: x-dead-letter-exchange="" x-dead-letter-routing-key="c.dlq" x-queue-type="classic"
q: x-dead-letter-exchange="" x-dead-letter-routing-key="q.dlq" x-dead-letter-strategy="at-least-once" x-overflow="reject-publish" x-queue-type="quorum"
s: x-queue-type="stream"
c.dlq, if missing
q.dlq, if missing
q.retry.250ms: x-dead-letter-exchange="" x-dead-letter-routing-key="q" x-dead-letter-strategy="at-least-once" x-message-ttl=250 x-overflow="reject-publish" x-queue-type="quorum"
q.retry.60s: x-dead-letter-exchange="" x-dead-letter-routing-key="q" x-dead-letter-strategy="at-least-once" x-message-ttl=60000 x-overflow="reject-publish" x-queue-type="quorum"
x.delay.5s: x-dead-letter-exchange="x" x-dead-letter-strategy="at-least-once" x-message-ttl=5000 x-overflow="reject-publish" x-queue-type="quorum"
x.delay.dlq: x-max-length=100000 x-max-length-bytes=268435456 x-queue-type="classic"
the binding from "x.delay.5s" to "x.delay.5s"
the binding from "x.delay.dlq" to "x.delay.dlq"
the binding from "x" to "x.delay.bindings"
"#;
    assert_eq!(format_declarations(router), expected);
}

#[test]
fn exponential_backoff_declares_each_delay_once() {
    let retry = Retry::exponential(Duration::from_secs(1), Duration::from_secs(5), 50);
    let text = format_declarations(build_router(Queue::quorum("q").retry(retry)));
    let names: Vec<_> =
        text.lines().filter_map(|line| line.split(':').next()?.strip_prefix("q.retry.")).collect();
    assert_eq!(names, ["1s", "2s", "4s", "5s"]);
}

#[test]
fn invalid_topology_is_reported_without_connecting() {
    let build_queue = || Queue::quorum("q");
    for (router, expected) in [
        (build_router(Queue::quorum("")), "the name is empty"),
        (build_router(Queue::quorum("a\nb")), "line break"),
        (build_router(Queue::quorum("amq.mine")), "reserved"),
        (build_router(Queue::quorum("q".repeat(250))), ".retry.1s\": the name is 259 bytes"),
        (
            build_router(build_queue().bind(Exchange::topic("x"), "é".repeat(128))),
            "binding key is 256 bytes",
        ),
        (
            build_router(build_queue().bind(Exchange::topic(""), "k")),
            "exchange \"\": the name is empty",
        ),
        (build_router(build_queue().bind(Exchange::headers("x"), "k")), "use `bind_headers`"),
        (
            build_router(build_queue().bind(Exchange::plugin("x", ""), "k")),
            "the exchange type is empty",
        ),
        (
            build_router(build_queue().bind(Exchange::plugin("x", "headers"), "k")),
            "use `bind_headers`",
        ),
        (build_router(build_queue().max_priority(5)), "does not support `x-max-priority`"),
        (build_router(build_queue().exclusive()), "only a classic queue"),
        (
            build_router(build_queue().argument("x-dead-letter-exchange", "x")),
            "`dead_letter_queue`",
        ),
        (build_router(build_queue().argument("ratio", f64::NAN)), "not a finite number"),
        (build_router(Queue::existing("q").max_length(1)), "takes no arguments"),
        (build_router(build_queue().prefetch(0)), "whole backlog"),
        (build_router(build_queue().concurrency(0)), "from 1 to 10,000"),
        (build_router(build_queue().retry(Retry::after_secs(1..))), "1,000 retries"),
        (build_router(build_queue().retry(Retry::after([Duration::MAX]))), "ten years"),
        (build_router(build_queue().retry(Retry::after_secs([3600]).in_place())), "20 minutes"),
        (build_router(build_queue().ack(AckPolicy::Manual)), "must take an `Acker`"),
        (build_router(build_queue()).route(build_queue(), || ()), "two handlers"),
        (build_router(build_queue()).declare(Queue::classic("q")), "declared twice"),
        (
            build_router(build_queue())
                .declare(Exchange::topic("x"))
                .declare(Exchange::fanout("x")),
            "declared twice",
        ),
        (Router::new().route(build_queue(), |_: State<u8>| ()), "state of type `u8`"),
    ] {
        let error = router.topology().expect_err(expected).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn plugin_binding_key_is_pattern_only_with_topic_routing() {
    let delayed = Exchange::plugin("x", "x-delayed-message").argument("x-delayed-type", "topic");
    for (exchange, expected) in [(delayed, "a.*"), (Exchange::plugin("x", "x-random"), "a.{b}")] {
        let topology = build_router(Queue::quorum("q").bind(exchange, "a.{b}")).topology().unwrap();
        let Some(Declaration::Binding(binding)) = topology.declarations.last() else { panic!() };
        assert_eq!(binding.routing_key, expected);
    }
}
