//! Random exchanges, queues and bindings.
//!
//! RabbitMQ's queues run concurrently, so dead letters from two queues reach a shared target in any
//! order. Each source queue therefore has its own sink queue, which has no limit.

use crate::{
    builders::{create_bind_method, create_dlx_arguments, create_exchange_spec, create_queue_spec},
    comparator::{Channel, Comparator},
};
use rabbitkit_core::{Destination, ExchangeKind, FieldValue, Headers, SmolStr, driver::Method};
use rand::{RngExt, rngs::SmallRng};

const EXCHANGE_KINDS: [ExchangeKind; 4] =
    [ExchangeKind::Direct, ExchangeKind::Topic, ExchangeKind::Fanout, ExchangeKind::Headers];

pub fn choose<T: Clone>(rng: &mut SmallRng, items: &[T]) -> T {
    items[rng.random_range(..items.len())].clone()
}

/// Returns a routing key of up to three words, which may include wildcards if `is_pattern`.
pub fn generate_routing_key(rng: &mut SmallRng, is_pattern: bool) -> String {
    let words = &["a", "a", "b", "", "*", "#", "#"][..if is_pattern { 7 } else { 4 }];
    let count = choose(rng, &[0, 1, 1, 1, 2, 2, 3]);
    (0..count).map(|_| choose(rng, words)).collect::<Vec<_>>().join(".")
}

pub fn generate_headers(rng: &mut SmallRng) -> Headers {
    let values = [1_i32.into(), 1_i64.into(), 2_i16.into(), "1".into(), FieldValue::Void];
    let names = ["j", "k", "x-k"].into_iter();
    let chosen: Vec<_> = names.filter(|_| rng.random_bool(0.4)).collect();
    chosen.into_iter().map(|name| (name, choose(rng, &values))).collect()
}

pub struct Topology {
    pub exchanges: Vec<(SmolStr, ExchangeKind)>,
    pub source_queues: Vec<SmolStr>,
    pub sink_queues: Vec<SmolStr>,
    /// The source queues whose delivery limit is low enough for a run to reach.
    pub low_limit_queues: Vec<SmolStr>,
}

impl Topology {
    pub fn declare(
        comparator: &mut Comparator,
        channel: Channel,
        rng: &mut SmallRng,
        queue_type: &str,
    ) -> Self {
        let generate_names = |prefix: &str, count| {
            (0..count).map(|index| SmolStr::from(format!("{prefix}{index}"))).collect()
        };
        let exchanges: Vec<_> = generate_names("x", 4);
        let source_queues = generate_names("q", 3);
        let sink_queues = generate_names("sink", 3);
        let exchanges =
            exchanges.into_iter().map(|name| (name, choose(rng, &EXCHANGE_KINDS))).collect();
        let mut topology =
            Self { exchanges, source_queues, sink_queues, low_limit_queues: Vec::new() };
        for (name, kind) in &topology.exchanges {
            let mut spec = create_exchange_spec(name, *kind);
            if rng.random_bool(0.3) {
                spec.arguments
                    .insert("alternate-exchange", choose(rng, &topology.exchanges).0.as_str());
            }
            comparator.invoke_method(channel, Method::DeclareExchange(spec));
        }
        for (source, sink) in topology.source_queues.iter().zip(&topology.sink_queues) {
            if declare_source_queue(comparator, channel, rng, queue_type, source, sink) {
                topology.low_limit_queues.push(source.clone());
            }
        }
        for _ in 0..8 {
            comparator.invoke_method(channel, topology.generate_binding(rng));
        }
        topology
    }

    pub fn generate_binding(&self, rng: &mut SmallRng) -> Method {
        let (source, kind) = choose(rng, &self.exchanges);
        let destination = if rng.random_bool(0.3) {
            Destination::Exchange(choose(rng, &self.exchanges).0)
        } else {
            Destination::Queue(choose(rng, &self.source_queues))
        };
        let mut criteria = Headers::new();
        if kind == ExchangeKind::Headers {
            criteria = generate_headers(rng);
            let modes = [None, Some("all"), Some("any"), Some("all-with-x"), Some("any-with-x")];
            criteria.extend(choose(rng, &modes).map(|mode| ("x-match", mode)));
        }
        create_bind_method(
            &source,
            destination,
            &generate_routing_key(rng, kind == ExchangeKind::Topic),
            criteria,
        )
    }
}

/// Declares the queue `name` and its `sink`. Returns whether `name` has a low delivery limit.
fn declare_source_queue(
    comparator: &mut Comparator,
    channel: Channel,
    rng: &mut SmallRng,
    queue_type: &str,
    name: &SmolStr,
    sink: &SmolStr,
) -> bool {
    let dead_letter_exchange = format!("{sink}.x");
    let mut arguments = match rng.random_range(0..5) {
        0 => Headers::new(),
        1 | 2 => create_dlx_arguments(sink),
        _ => Headers::new().with("x-dead-letter-exchange", dead_letter_exchange.as_str()),
    };
    let has_dlx = !arguments.is_empty();
    let mut add_random_argument = |probability: f64, name: &str, values: &[FieldValue]| {
        let is_chosen = rng.random_bool(probability);
        arguments.extend(is_chosen.then(|| (name, choose(rng, values))));
        is_chosen
    };
    let has_limit = add_random_argument(0.35, "x-max-length", &[1.into(), 2.into(), 5.into()])
        | add_random_argument(0.15, "x-max-length-bytes", &[8.into(), 20.into()])
        | add_random_argument(0.1, "x-message-ttl", &[0.into()]);
    add_random_argument(0.25, "x-single-active-consumer", &[true.into()]);
    if queue_type == "classic" {
        add_random_argument(
            0.5,
            "x-overflow",
            &["drop-head", "reject-publish", "reject-publish-dlx"].map(Into::into),
        );
        add_random_argument(0.4, "x-max-priority", &[1.into(), 5.into(), 10.into()]);
    } else {
        add_random_argument(
            0.6,
            "x-overflow",
            &["drop-head", "reject-publish", "reject-publish"].map(Into::into),
        );
        add_random_argument(0.6, "x-delivery-limit", &[(-1).into(), 0.into(), 1.into(), 2.into()]);
        add_random_argument(
            if has_dlx { 0.5 } else { 0.0 },
            "x-dead-letter-strategy",
            &["at-least-once".into()],
        );
    }
    let has_low_limit = arguments.get("x-delivery-limit").and_then(FieldValue::as_i64) >= Some(0);
    let sink_arguments = if has_limit { Headers::new() } else { create_dlx_arguments(name) };
    for method in [
        Method::DeclareQueue(create_queue_spec(
            sink,
            choose(rng, &[queue_type, "classic"]),
            sink_arguments,
        )),
        Method::DeclareExchange(create_exchange_spec(&dead_letter_exchange, ExchangeKind::Fanout)),
        create_bind_method(
            &dead_letter_exchange,
            Destination::Queue(sink.clone()),
            "",
            Headers::new(),
        ),
        Method::DeclareQueue(create_queue_spec(name, queue_type, arguments)),
    ] {
        comparator.invoke_method(channel, method);
    }
    comparator.watch_queue(name);
    comparator.watch_queue(sink);
    has_low_limit
}
