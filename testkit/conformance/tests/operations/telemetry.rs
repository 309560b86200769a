//! OpenTelemetry traces, Prometheus metrics and failure logs.

use crate::{
    recording::{self, SPANS},
    service::{Driver, TestService},
    test_live_drivers,
};
use opentelemetry::trace::{SpanKind, TraceContextExt, TraceId};
use opentelemetry_sdk::trace::SpanData;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::{
    TestBroker,
    live::{Namespace, wait_until},
};
use std::time::Duration;
use tracing_opentelemetry::OpenTelemetrySpanExt;

test_live_drivers!(
    trace_spans_publish_retry_and_handler,
    metrics_parse_and_each_failure_is_logged_once,
);

fn build_retrying_queue(name: &str) -> Queue {
    Queue::quorum(name).retry(Retry::after([Duration::from_millis(100)]))
}

fn find_spans(trace: TraceId, name: &str) -> Vec<SpanData> {
    let is_match = |span: &&SpanData| span.span_context.trace_id() == trace && span.name == name;
    SPANS.lock().iter().filter(is_match).cloned().collect()
}

fn get_attribute(span: &SpanData, key: &str) -> String {
    span.attributes.iter().find(|pair| pair.key.as_str() == key).unwrap().value.to_string()
}

fn trace_spans_publish_retry_and_handler(driver: Driver) {
    let namespace = Namespace::new();
    let queue = build_retrying_queue("traced").bind(Exchange::topic("shop"), "order.*");
    let service = TestService::start(driver, &namespace.url(), queue);
    let request = tracing::info_span!("request");
    let caller = request.context().span().span_context().clone();
    request.in_scope(|| service.send(Outgoing::new("shop", "order.created", "once"))).unwrap();

    let trace = caller.trace_id();
    let (send, attempts) = wait_until("the publish and both attempts have ended", || {
        let attempts = <[_; 2]>::try_from(find_spans(trace, "process traced")).ok();
        find_spans(trace, "send shop").pop().zip(attempts)
    });
    assert_eq!((send.parent_span_id, &send.span_kind), (caller.span_id(), &SpanKind::Producer));
    assert_eq!(get_attribute(&send, "messaging.destination.name"), "shop:order.created");
    assert_eq!(get_attribute(&send, "messaging.operation.type"), "send");
    let handlers = find_spans(trace, "handler");
    for (index, attempt) in attempts.iter().enumerate() {
        assert_eq!(attempt.parent_span_id, send.span_context.span_id());
        assert_eq!(attempt.span_kind, SpanKind::Consumer);
        assert_eq!(get_attribute(attempt, "attempt"), (index + 1).to_string());
        assert_eq!(get_attribute(attempt, "messaging.system"), "rabbitmq");
        assert_eq!(
            get_attribute(attempt, "messaging.destination.name"),
            "shop:order.created:traced"
        );
        assert_eq!(handlers[index].parent_span_id, attempt.span_context.span_id());
    }
}

#[test]
fn incoming_trace_context_propagates_to_handler_publish() {
    recording::install();
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let relay = |publisher: Publisher| -> Outcome { Ok(publisher.publish("", "next", "")?) };
    let app = Router::new().route(Queue::quorum("first"), relay).declare(Queue::quorum("next"));
    let mut broker = TestBroker::start(app);
    broker.publish_all([Outgoing::new("", "first", "")
        .header("traceparent", format!("00-{trace}-00f067aa0ba902b7-01"))
        .header("tracestate", "vendor=x")]);

    let send = &find_spans(TraceId::from_hex(trace).unwrap(), "send amq.default")[0];
    let forwarded = &broker.messages("next")[0];
    let expected = format!("00-{trace}-{}-01", send.span_context.span_id());
    assert_eq!(forwarded.header("traceparent"), Some(expected.into()));
    assert_eq!(forwarded.header("tracestate"), Some("vendor=x".into()));
}

fn metrics_parse_and_each_failure_is_logged_once(driver: Driver) {
    let namespace = Namespace::new();
    let name = format!("{driver:?} \"é\\x}}");
    let service =
        TestService::start(driver, &namespace.url(), build_retrying_queue(&name).prefetch(7));
    for command in ["ok", "once", "fail"] {
        service.send_command(command);
    }

    let samples = wait_until("every sample is as expected", || {
        let samples = service.client.get_samples();
        for (metric, outcome, expected) in [
            ("deliveries_total", None, 4.0),
            ("settlements_total", Some("ack"), 2.0),
            ("settlements_total", Some("retry"), 1.0),
            ("settlements_total", Some("dead_letter"), 1.0),
            ("handler_seconds_count", None, 4.0),
            ("in_flight", None, 0.0),
            ("prefetch", None, 7.0),
        ] {
            let sample = samples.iter().find(|sample| {
                sample["name"] == format!("rabbitkit_{metric}")
                    && sample["labels"]["queue"] == name
                    && sample["labels"]["outcome"].as_str() == outcome
            });
            let value = sample.and_then(|sample| sample["value"].as_str()?.parse::<f64>().ok());
            if value != Some(expected) {
                return Err(format!("{metric} {outcome:?} is {value:?}"));
            }
        }
        Ok(samples)
    });
    assert!(samples.iter().all(|sample| sample["help"] != "" && sample["type"] != "unknown"));
    for name in ["confirm_seconds_bucket", "publishes_total", "reconnects_total"] {
        assert!(samples.iter().any(|sample| sample["name"] == format!("rabbitkit_{name}")));
    }
    let mut levels = recording::get_log_levels(&format!("{name:?}"));
    levels.sort();
    assert_eq!(levels, ["ERROR", "WARN"]);
}

#[test]
fn skipped_duplicate_is_counted() -> Result<(), Error> {
    recording::install();
    rabbitkit_health::record_metrics()?;
    let app = Router::new().route(Queue::quorum("twins"), || ());
    let mut broker = TestBroker::start(app.layer(Dedup::new(MemoryStore::new())));
    broker.publish_all(vec![Outgoing::new("", "twins", "").message_id("same"); 3]);
    let page = rabbitkit_health::Probes::new(broker.status()).answer("/metrics").into_body();
    assert!(page.contains("rabbitkit_duplicates_total{queue=\"twins\"} 2\n"), "{page}");
    Ok(())
}
