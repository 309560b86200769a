//! Propagates W3C trace context in message headers. A retry or a dead letter keeps its original
//! headers, so the span of every attempt is a child of the original publish span.
//!
//! OpenTelemetry's global propagator is not used: it does nothing until an application sets it.

use crate::{FieldValue, Headers, Message};
use opentelemetry::{
    Context,
    trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId},
};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const TRACEPARENT_HEADER: &str = "traceparent";
const TRACESTATE_HEADER: &str = "tracestate";
/// The `tracestate` length that W3C Trace Context asks every system to propagate.
const MAX_TRACESTATE_LEN: usize = 512;

/// Sets the parent of `span` to the trace context in the headers of `message`.
pub(super) fn set_remote_parent(span: &Span, message: &Message) {
    if !span.is_disabled()
        && let Some(parent) = extract_context(message.header(TRACEPARENT_HEADER), || {
            message.header(TRACESTATE_HEADER)
        })
    {
        // Fails only if no OpenTelemetry layer is installed.
        let _ = span.set_parent(Context::new().with_remote_span_context(parent));
    }
}

/// Writes the trace context of `span` to `headers`, or the current context if `span` is disabled.
/// If `headers` already has a context, as a forwarded message does, links `span` to it instead.
pub(super) fn inject_context(span: &Span, headers: &mut Headers) {
    if let Some(origin) = extract_context(headers.get(TRACEPARENT_HEADER).cloned(), || {
        headers.get(TRACESTATE_HEADER).cloned()
    }) {
        return span.add_link(origin);
    }
    let get_valid_span_context = |context: &Context| {
        Some(context.span().span_context()).filter(|span| span.is_valid()).cloned()
    };
    let span_context = Some(span)
        .filter(|span| !span.is_disabled())
        .and_then(|span| get_valid_span_context(&span.context()));
    let Some(context) = span_context.or_else(|| Context::map_current(get_valid_span_context))
    else {
        return;
    };
    let trace_id = context.trace_id();
    let span_id = context.span_id();
    let flags = context.trace_flags();
    headers.insert(TRACEPARENT_HEADER, format!("00-{trace_id}-{span_id}-{flags:02x}"));
    let state = context.trace_state().header();
    if state.is_empty() {
        headers.remove(TRACESTATE_HEADER);
    } else {
        headers.insert(TRACESTATE_HEADER, state);
    }
}

/// Parses the `traceparent` and `tracestate` values. Returns `None` for a malformed `traceparent`,
/// as W3C Trace Context requires.
fn extract_context(
    parent: Option<FieldValue>,
    state: impl FnOnce() -> Option<FieldValue>,
) -> Option<SpanContext> {
    let parent = parent?;
    let mut fields = parent.as_str()?.trim().split('-');
    let mut next_hex_field = |len| {
        let field = fields.next().filter(|field| field.len() == len)?;
        field.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(field)
    };
    let version = u8::from_str_radix(next_hex_field(2)?, 16).ok()?;
    let trace = TraceId::from_hex(next_hex_field(32)?).ok()?;
    let span = SpanId::from_hex(next_hex_field(16)?).ok()?;
    let flags =
        TraceFlags::new(u8::from_str_radix(next_hex_field(2)?, 16).ok()?) & TraceFlags::SAMPLED;
    // A later version may add fields.
    if version == u8::MAX || version == 0 && fields.next().is_some() {
        return None;
    }
    let state = state().and_then(|state| {
        state.as_str().filter(|text| text.len() <= MAX_TRACESTATE_LEN)?.parse().ok()
    });
    let context = SpanContext::new(trace, span, flags, true, state.unwrap_or_default());
    context.is_valid().then_some(context)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn parse_traceparent(parent: &str) -> Option<SpanContext> {
        extract_context(Some(parent.into()), || None)
    }

    #[test]
    fn malformed_traceparent_is_ignored() {
        let trace = "1".repeat(32);
        let span = "2".repeat(16);
        assert!(parse_traceparent(&format!("01-{trace}-{span}-01-more")).is_some());
        for malformed in [
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{}-{span}-01", "0".repeat(32)),
            format!("00-{trace}-+{}-01", &span[1..]),
            format!("00-{trace}-{span}"),
            "é".into(),
        ] {
            assert_eq!(parse_traceparent(&malformed), None, "{malformed}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn injected_context_round_trips(trace in 1_u128.., span in 1_u64.., flags in 0..2_u8) {
            let state = "vendor=x,other=y".parse().unwrap();
            let sent =
                SpanContext::new(trace.into(), span.into(), TraceFlags::new(flags), true, state);
            let _current = Context::new().with_remote_span_context(sent.clone()).attach();
            let mut headers = Headers::new();
            inject_context(&Span::none(), &mut headers);
            let extracted = extract_context(headers.remove(TRACEPARENT_HEADER), || headers.remove(TRACESTATE_HEADER));
            prop_assert_eq!(extracted, Some(sent));
        }
    }
}
