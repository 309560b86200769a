//! Plans a fallback queue for the delayed messages that their exchange cannot route.
//!
//! A delay queue dead-letters at least once. RabbitMQ retains an unroutable dead letter, and stops
//! forwarding from that queue once it holds 32. Only an alternate exchange detects "no route", and
//! adding one to the user's exchange `X` would fail every other declaration of `X`. So delayed
//! messages, and no others, also pass from `X` to `X.delay.bindings`, which repeats the known queue
//! bindings of `X` and has the alternate exchange `X.delay.dlq`. A queue that both exchanges match
//! receives one copy.

use super::{Exchange, partitions::is_partition_exchange};
use crate::{
    BindingSpec, Destination, ExchangeKind, ExchangeSpec, FieldValue, Headers, QueueSpec, ShortStr,
    failure::header_names::DELAYED,
};
use smol_str::{SmolStr, format_smolstr};

/// The length limit of `X.delay.dlq`. That queue also receives the messages that match only
/// bindings which the router does not declare, so it must be bounded.
const MAX_LENGTH: i64 = 100_000;
const MAX_LENGTH_BYTES: i64 = 256 << 20;

/// The word count of a `BCC` key that is not derived from a routing key. Few topic patterns are
/// this long.
const DEFAULT_WORD_COUNT: usize = 12;

impl Exchange {
    /// Adds the headers that route a delayed message with `routing_key` to the fallback.
    pub(crate) fn mark_delayed(&self, routing_key: &str, headers: &mut Headers) {
        if !self.needs_delay_fallback() {
            return;
        }
        headers.insert(ShortStr::from_static(DELAYED), true);
        // With the word count of `routing_key`, the `BCC` key matches no additional wildcard
        // pattern.
        let word_count = match self.spec.kind {
            ExchangeKind::Topic if !routing_key.is_empty() => routing_key.split('.').count(),
            ExchangeKind::Topic | ExchangeKind::Direct => DEFAULT_WORD_COUNT,
            _ => return,
        };
        headers.insert("BCC", vec![FieldValue::from(format_bcc_key(word_count))]);
    }

    /// Returns whether the exchange has delay steps and needs a fallback. An existing exchange has
    /// an unknown type, and an alternate exchange is already a fallback.
    pub(super) fn needs_delay_fallback(&self) -> bool {
        use ExchangeKind::{Direct, Fanout, Headers, Topic};
        !self.delays.is_empty()
            && !self.is_existing
            && self.spec.arguments.get("alternate-exchange").is_none()
            && [Direct, Fanout, Headers, Topic].contains(&self.spec.kind)
    }
}

/// The declarations of one exchange's fallback.
pub(super) struct DelayFallback {
    pub queue: QueueSpec,
    pub exchanges: [ExchangeSpec; 2],
    /// In the order in which they must be declared.
    pub bindings: Vec<BindingSpec>,
}

impl DelayFallback {
    /// Plans the fallback of `exchange`, given every binding of the topology. Returns `None` if the
    /// derived names are too long.
    pub fn plan(exchange: &ExchangeSpec, all_bindings: &[BindingSpec]) -> Option<Self> {
        let bindings_exchange_name = format_smolstr!("{}.delay.bindings", exchange.name);
        let queue_name = format_smolstr!("{}.delay.dlq", exchange.name);
        let mut known_bindings: Vec<_> = all_bindings
            .iter()
            .filter(|binding| {
                binding.source == exchange.name
                    && match &binding.destination {
                        Destination::Queue(_) => true,
                        // Unlike other exchanges, it routes every message to a queue.
                        Destination::Exchange(name) => is_partition_exchange(name, all_bindings),
                    }
            })
            .map(|binding| BindingSpec {
                source: bindings_exchange_name.clone(),
                ..binding.clone()
            })
            .collect();
        if bindings_exchange_name.len() > ShortStr::MAX_LEN {
            return None;
        }

        let mut entry_binding = build_delayed_only_binding(
            &exchange.name,
            Destination::Exchange(bindings_exchange_name.clone()),
        );
        let mut bindings_exchange = Exchange::headers(&bindings_exchange_name).internal().spec;
        bindings_exchange.arguments.insert("alternate-exchange", queue_name.as_str());
        match exchange.kind {
            ExchangeKind::Direct | ExchangeKind::Topic => {
                bindings_exchange.kind = exchange.kind;
                entry_binding.arguments = Headers::new();
                entry_binding.routing_key = match exchange.kind {
                    ExchangeKind::Topic => format_smolstr!("{DELAYED}.#"),
                    _ => format_bcc_key(DEFAULT_WORD_COUNT).into(),
                };
            }
            // A fanout routes every message to `X.delay.bindings`, whose bindings therefore select
            // the delayed ones.
            ExchangeKind::Fanout => {
                for binding in &mut known_bindings {
                    *binding = build_delayed_only_binding(
                        &bindings_exchange_name,
                        binding.destination.clone(),
                    );
                }
            }
            _ => {}
        }

        // A classic queue has no delivery limit for inspections to count toward.
        let arguments = Headers::new()
            .with("x-queue-type", "classic")
            .with("x-max-length", MAX_LENGTH)
            .with("x-max-length-bytes", MAX_LENGTH_BYTES);
        let mut bindings = known_bindings;
        bindings
            .push(build_delayed_only_binding(&queue_name, Destination::Queue(queue_name.clone())));
        // `entry_binding` is last, so that no message reaches `X.delay.bindings` before its
        // bindings exist.
        bindings.push(entry_binding);
        Some(Self {
            exchanges: [bindings_exchange, Exchange::headers(&queue_name).internal().spec],
            queue: QueueSpec::durable(queue_name, arguments),
            bindings,
        })
    }
}

/// Returns a binding with which a headers exchange matches delayed messages only.
fn build_delayed_only_binding(source: &SmolStr, destination: Destination) -> BindingSpec {
    BindingSpec {
        source: source.clone(),
        destination,
        routing_key: SmolStr::default(),
        arguments: Headers::new().with("x-match", "all-with-x").with(DELAYED, true),
    }
}

/// Returns the `DELAYED` header name followed by empty words, `word_count` words in total.
fn format_bcc_key(word_count: usize) -> String {
    format!("{DELAYED}{}", ".".repeat(word_count - 1))
}
