//! Spans that follow OpenTelemetry's messaging conventions.

use crate::{Message, Outgoing};
use tracing::{Span, field::Empty, info_span, level_filters::LevelFilter};

/// Creates the span of one attempt, from the first middleware to the handler's return.
pub(crate) fn create_process_span(queue: &str, message: &Message, attempt: u32) -> Span {
    if !is_tracing_enabled() {
        return Span::none();
    }
    // Without `parent: None`, an inline handler's span would be a child of the caller of `run`.
    let span = info_span!(
        parent: None,
        "process",
        otel.name = format!("process {queue}"),
        otel.kind = "consumer",
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = format_destination(&[message.exchange(), message.routing_key(), queue]),
        messaging.destination.subscription.name = queue,
        messaging.rabbitmq.destination.routing_key = message.routing_key(),
        messaging.message.id = message.message_id(),
        messaging.message.conversation_id = get_conversation_id(message.properties()),
        messaging.message.body.size = message.body().len() as i64,
        attempt = i64::from(attempt),
        otel.status_code = Empty,
        "error.type" = Empty,
    );
    #[cfg(feature = "opentelemetry")]
    super::propagation::set_remote_parent(&span, message);
    span
}

/// Creates the span of one publish, from the call to its outcome. May add trace context headers to
/// `message`.
pub(crate) fn create_publish_span(message: &mut Outgoing) -> Span {
    let span = if is_tracing_enabled() { create_send_span(message) } else { Span::none() };
    #[cfg(feature = "opentelemetry")]
    super::propagation::inject_context(&span, &mut message.properties_mut().headers);
    span
}

fn create_send_span(message: &Outgoing) -> Span {
    info_span!(
        "send",
        // Routing keys have unbounded cardinality, so the span name has only the exchange.
        otel.name = format!("send {}", format_destination(&[message.exchange()])),
        otel.kind = "producer",
        messaging.system = "rabbitmq",
        messaging.operation.name = "send",
        "messaging.operation.type" = "send",
        messaging.destination.name =
            format_destination(&[message.exchange(), message.routing_key()]),
        messaging.rabbitmq.destination.routing_key = message.routing_key(),
        messaging.message.id = message.properties().message_id.as_ref().and_then(|id| id.to_str()),
        messaging.message.conversation_id = get_conversation_id(message.properties()),
        otel.status_code = Empty,
        "error.type" = Empty,
    )
}

/// Without a subscriber, `tracing` evaluates the fields of a span if any crate enables its `log`
/// feature, as sqlx does.
fn is_tracing_enabled() -> bool {
    LevelFilter::current() >= LevelFilter::INFO
}

pub(crate) fn record_span_error(span: &Span, error_type: &str) {
    span.record("otel.status_code", "ERROR").record("error.type", error_type);
}

fn get_conversation_id(properties: &crate::Properties) -> Option<&str> {
    properties.correlation_id.as_ref()?.to_str()
}

/// Formats the destination name as `exchange:key:queue`. Omits empty parts, and a queue that
/// equals the routing key.
fn format_destination(parts: &[&str]) -> String {
    let parts = match parts {
        [.., key, queue] if parts.len() == 3 && key == queue => &parts[..2],
        _ => parts,
    };
    let non_empty_parts: Vec<_> = parts.iter().copied().filter(|part| !part.is_empty()).collect();
    if non_empty_parts.is_empty() { "amq.default".into() } else { non_empty_parts.join(":") }
}
