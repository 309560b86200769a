//! Detects settings that RabbitMQ would reject or mishandle, before anything is sent.

use super::{
    AckPolicy, Declaration, Queue, Retry, Topology, TopologyError,
    exchange::Binding,
    names::{check_name, check_short_string},
    queue::{DeadLetterTarget, QueueKind},
};
use crate::{ExchangeKind, FieldValue, Headers, message::table};
use std::time::Duration;

/// RabbitMQ's longest TTL, ten years.
pub(crate) const MAX_TTL: Duration = Duration::from_millis(315_360_000_000);
const MAX_CONCURRENCY: usize = 10_000;
/// Arguments must fit in one method frame, and RabbitMQ 4's minimum `frame_max` is 8 KiB.
const MAX_ARGUMENT_BYTES: usize = 7000;

/// The arguments that only some queue types support, each with those types.
const TYPE_SPECIFIC_ARGUMENTS: [(&str, &[QueueKind]); 8] = [
    ("x-max-priority", &[QueueKind::Classic, QueueKind::ServerNamed]),
    ("x-delivery-limit", &[QueueKind::Quorum]),
    ("x-max-age", &[QueueKind::Stream]),
    ("x-message-ttl", NON_STREAM_KINDS),
    ("x-expires", NON_STREAM_KINDS),
    ("x-max-length", NON_STREAM_KINDS),
    ("x-overflow", NON_STREAM_KINDS),
    ("x-single-active-consumer", NON_STREAM_KINDS),
];
const NON_STREAM_KINDS: &[QueueKind] =
    &[QueueKind::Quorum, QueueKind::Classic, QueueKind::ServerNamed];

/// Returns an error with the message of the first rule whose condition is `true`.
pub(super) fn check_rules(subject: &str, rules: &[(bool, &str)]) -> Result<(), TopologyError> {
    match rules.iter().find(|(is_violated, _)| *is_violated) {
        Some((_, problem)) => Err(TopologyError::invalid(subject, *problem)),
        None => Ok(()),
    }
}

pub(super) fn check_queue(subject: &str, queue: &Queue) -> Result<(), TopologyError> {
    if queue.kind != QueueKind::ServerNamed {
        check_name(subject, &queue.name)?;
    }
    let has_argument = |name| queue.arguments.get(name).is_some();
    let unsupported = TYPE_SPECIFIC_ARGUMENTS
        .iter()
        .find(|(name, kinds)| has_argument(*name) && !kinds.contains(&queue.kind));
    let exceeds_max_ttl = |name| {
        let millis = queue.arguments.get(name).and_then(FieldValue::as_i64);
        millis.is_some_and(|millis| millis > MAX_TTL.as_millis() as i64)
    };
    let is_classic = matches!(queue.kind, QueueKind::Classic | QueueKind::ServerNamed);
    let is_existing = queue.kind == QueueKind::Existing;
    check_rules(
        subject,
        &[
            (
                !is_existing && queue.name.starts_with("amq."),
                "names that start with `amq.` are reserved by RabbitMQ",
            ),
            (
                is_existing && !queue.arguments.is_empty(),
                "`Queue::existing` does not declare the queue, so it takes no arguments",
            ),
            (
                !is_classic && (queue.exclusive || queue.auto_delete),
                "only a classic queue can be exclusive or auto-delete",
            ),
            (
                unsupported.is_some(),
                &format!(
                    "this queue type does not support `{}`",
                    unsupported.map_or("", |rule| rule.0)
                ),
            ),
            (
                has_argument("x-queue-type"),
                "`x-queue-type` cannot be set as an argument; use `Queue::quorum`, `classic` or `stream`",
            ),
            (
                has_argument("x-dead-letter-exchange") || has_argument("x-dead-letter-routing-key"),
                "`x-dead-letter-exchange` and `x-dead-letter-routing-key` cannot be set as arguments; use `dead_letter_queue`",
            ),
            (
                exceeds_max_ttl("x-message-ttl") || exceeds_max_ttl("x-expires"),
                "`x-message-ttl` and `x-expires` must be at most ten years",
            ),
            (
                (queue.start.is_some() || queue.consumer_group.is_some()) && !queue.is_stream(),
                "`start_at` and `consumer_group` apply only to a stream",
            ),
            (
                queue.stream_filter.is_some() && !queue.is_stream(),
                "`filter` applies only to a stream",
            ),
            (
                queue.stream_filter.as_ref().is_some_and(|filter| !filter.is_valid()),
                "a `StreamFilter` needs at least one value, and no value may be empty",
            ),
            (queue.consumer_group.as_deref() == Some(""), "the `consumer_group` name is empty"),
            (
                queue.rejects_failures && queue.is_stream(),
                "a stream has no dead-letter exchange, so `reject_failures` would drop failures",
            ),
            (
                queue.rejects_failures && queue.dead_letter_target == DeadLetterTarget::Discarded,
                "choose one of `reject_failures` and `discard_failures`",
            ),
            (
                queue.rejects_failures
                    && is_existing
                    && matches!(queue.dead_letter_target, DeadLetterTarget::Named(_)),
                "`reject_failures` uses the queue's own dead-letter exchange, so `dead_letter_queue` has no effect",
            ),
        ],
    )?;
    if let Some(filter) = &queue.stream_filter {
        check_arguments(subject, &filter.to_arguments())?;
    }
    check_arguments(subject, &queue.arguments)
}

pub(crate) fn check_concurrency(
    subject: &str,
    concurrency: usize,
    batch_size: usize,
) -> Result<(), TopologyError> {
    check_rules(
        subject,
        &[
            (
                !(1..=MAX_CONCURRENCY).contains(&concurrency),
                &format!("concurrency must be from 1 to 10,000, but is {concurrency}"),
            ),
            (
                !(1..=MAX_CONCURRENCY).contains(&concurrency.saturating_mul(batch_size)),
                &format!(
                    "the batch size ({batch_size}) times the concurrency ({concurrency}) must be from 1 to 10,000"
                ),
            ),
        ],
    )
}

pub(super) fn check_route(
    subject: &str,
    queue: &Queue,
    retry: &Retry,
) -> Result<(), TopologyError> {
    let Queue { concurrency, batch_size, .. } = *queue;
    check_concurrency(subject, concurrency, batch_size)?;
    check_rules(
        subject,
        &[
            (
                queue.batch_size > 1 && queue.order_by.is_some(),
                "`order_by` would allow one message of a key in each batch; use concurrency 1 instead",
            ),
            (
                queue.batch_size > 1
                    && queue
                        .prefetch
                        .is_some_and(|prefetch| usize::from(prefetch) < queue.batch_size),
                &format!(
                    "prefetch ({}) is below the batch size ({batch_size}), so no batch could fill",
                    queue.prefetch.unwrap_or_default()
                ),
            ),
            (
                queue.prefetch == Some(0),
                "prefetch 0 is unlimited and would load the whole backlog into memory; leave it unset or set a limit",
            ),
            (queue.timeout == Some(Duration::ZERO), "a timeout of zero would fail every message"),
            (retry.delays.len() > Retry::MAX_RETRIES, "a route can have 1,000 retries at most"),
            (
                retry.is_in_place && !retry.fits_in_place(retry.delays.len()),
                "in-place retries leave the message unacked, so their delays may total at most 20 minutes",
            ),
            (
                queue.is_stream() && queue.start.is_none() && queue.consumer_group.is_none(),
                "a stream route needs a start position: `consumer_group(name)` resumes at the stored offset, and `start_at(..)` starts at the same position every time",
            ),
            (
                queue.rejects_failures && queue.ack == AckPolicy::AckFirst,
                "`reject_failures` cannot reject a message that `AckPolicy::AckFirst` has acked",
            ),
            (
                queue.is_stream()
                    && matches!(queue.ack, AckPolicy::Manual | AckPolicy::RequeueOnError),
                "a stream cannot requeue a message, so it does not support `AckPolicy::Manual` or `AckPolicy::RequeueOnError`",
            ),
        ],
    )
}

pub(super) fn check_delay(subject: &str, delay: Duration) -> Result<(), TopologyError> {
    let problem = format!("the delay {delay:?} exceeds RabbitMQ's maximum TTL of ten years");
    check_rules(subject, &[(delay > MAX_TTL, &problem)])
}

/// Checks that the name of each plugin's exchange type fits `exchange.declare`.
pub(crate) fn check_exchange_types(topology: &Topology) -> Result<(), TopologyError> {
    for declaration in &topology.declarations {
        if let Declaration::Exchange(spec) = declaration {
            let subject = declaration.to_string();
            check_short_string(&subject, "exchange type", spec.kind.as_str())?;
            check_rules(
                &subject,
                &[(spec.kind.as_str().is_empty(), "the exchange type is empty")],
            )?;
        }
    }
    Ok(())
}

pub(super) fn check_binding(subject: &str, binding: &Binding) -> Result<(), TopologyError> {
    check_short_string(subject, "binding key", &binding.key)?;
    check_arguments(subject, &binding.arguments)?;
    let source = &binding.source;
    let kind = source.get_routing_kind();
    let is_headers_exchange = kind == ExchangeKind::Headers;
    let is_known = !source.is_existing && !matches!(kind, ExchangeKind::Plugin(_));
    let is_mismatch = is_known && is_headers_exchange == binding.arguments.is_empty();
    let remedy = if is_headers_exchange { "`bind_headers`" } else { "`bind`" };
    let name = source.name();
    check_rules(
        subject,
        &[(is_mismatch, &format!("{name:?} is a {kind} exchange, so use {remedy}"))],
    )
}

pub(crate) fn check_arguments(subject: &str, arguments: &Headers) -> Result<(), TopologyError> {
    let mut encoded = Vec::new();
    table::encode(arguments, &mut encoded)
        .map_err(|error| TopologyError::invalid(subject, format!("invalid arguments: {error}")))?;
    check_rules(
        subject,
        &[
            (
                encoded.len() > MAX_ARGUMENT_BYTES,
                &format!(
                    "the encoded arguments are {} bytes (limit {MAX_ARGUMENT_BYTES})",
                    encoded.len()
                ),
            ),
            (
                !is_supported_table(arguments),
                "arguments cannot contain decimals or non-UTF-8 strings",
            ),
        ],
    )
}

/// Returns whether the client libraries can encode `arguments`. Unlike message headers, arguments
/// pass through their types, whose strings must be UTF-8.
fn is_supported_table(arguments: &Headers) -> bool {
    fn is_supported_value(value: &FieldValue) -> bool {
        match value {
            FieldValue::BinaryString(_) | FieldValue::Deep(_) | FieldValue::Decimal { .. } => false,
            FieldValue::Array(items) => items.iter().all(is_supported_value),
            FieldValue::Table(table) => is_supported_table(table),
            _ => true,
        }
    }
    let is_supported_name =
        |name: &crate::ShortStr| name.to_str().is_some_and(|name| !name.contains('\0'));
    arguments.iter().all(|(name, value)| is_supported_name(name) && is_supported_value(value))
}
