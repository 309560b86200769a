//! Exchanges, bindings and message routing.

use super::{
    Model,
    consistent_hash::{CONSISTENT_HASH, select_binding},
    content::Content,
    matching::{headers_match, topic_matches},
    queue::QueueId,
};
use rabbitkit_core::{
    BindingSpec, Destination, ExchangeKind, ExchangeSpec, FieldValue, Headers, SmolStr,
};
use std::collections::BTreeMap;

pub(super) const ALTERNATE_EXCHANGE: &str = "alternate-exchange";

pub(super) struct Exchange {
    pub spec: ExchangeSpec,
    pub bindings: Vec<BindingSpec>,
}

impl Exchange {
    fn find_matching_bindings(&self, content: &Content) -> impl Iterator<Item = &BindingSpec> {
        let (selected, candidates) = if self.spec.kind == CONSISTENT_HASH {
            (select_binding(&self.spec.arguments, &self.bindings, &content.message), &[][..])
        } else {
            (None, &self.bindings[..])
        };
        selected
            .into_iter()
            .chain(candidates.iter().filter(|binding| self.matches(binding, content)))
    }

    /// A consistent-hash exchange ignores a second binding to a destination, whatever its weight.
    fn has_binding(&self, binding: &BindingSpec) -> bool {
        self.bindings.iter().any(|existing| {
            existing == binding
                || self.spec.kind == CONSISTENT_HASH && existing.destination == binding.destination
        })
    }

    fn matches(&self, binding: &BindingSpec, content: &Content) -> bool {
        match self.spec.kind {
            ExchangeKind::Direct => content.routing_keys().any(|key| key == binding.routing_key),
            ExchangeKind::Topic => {
                content.routing_keys().any(|key| topic_matches(&binding.routing_key, key))
            }
            ExchangeKind::Fanout => true,
            ExchangeKind::Headers => headers_match(&binding.arguments, &content.message),
            // A test must not rely on guessed routing for a plugin's exchange type.
            exchange_type => panic!(
                "the test broker cannot route through exchange {:?}, because it does not model the \
                 type {exchange_type}; publish to the queue directly, or use a real broker",
                self.spec.name
            ),
        }
    }
}

pub(super) struct Exchanges(BTreeMap<SmolStr, Exchange>);

impl Default for Exchanges {
    fn default() -> Self {
        let mut exchanges = Self(BTreeMap::new());
        for (name, kind) in [
            ("", ExchangeKind::Direct),
            ("amq.direct", ExchangeKind::Direct),
            ("amq.fanout", ExchangeKind::Fanout),
            ("amq.headers", ExchangeKind::Headers),
            ("amq.match", ExchangeKind::Headers),
            ("amq.topic", ExchangeKind::Topic),
        ] {
            exchanges.insert(ExchangeSpec {
                name: SmolStr::new_static(name),
                kind,
                durable: true,
                auto_delete: false,
                internal: false,
                arguments: Headers::new(),
            });
        }
        exchanges
    }
}

impl Exchanges {
    pub fn get(&self, name: &str) -> Option<&Exchange> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Exchange> {
        self.0.values()
    }

    pub fn insert(&mut self, spec: ExchangeSpec) {
        self.0.insert(spec.name.clone(), Exchange { spec, bindings: Vec::new() });
    }

    pub fn bind(&mut self, binding: BindingSpec) {
        if let Some(source) = self.0.get_mut(&binding.source)
            && !source.has_binding(&binding)
        {
            source.bindings.push(binding);
        }
    }

    /// Removes `destination` and the bindings to it, then each auto-delete exchange that has lost
    /// its last binding.
    pub fn remove_destination(&mut self, destination: Destination) {
        let mut removed_destinations = vec![destination];
        while let Some(destination) = removed_destinations.pop() {
            if let Destination::Exchange(name) = &destination {
                self.0.remove(name);
            }
            for exchange in self.0.values_mut().filter(|exchange| !exchange.bindings.is_empty()) {
                exchange.bindings.retain(|binding| binding.destination != destination);
                if exchange.spec.auto_delete && exchange.bindings.is_empty() {
                    removed_destinations.push(Destination::Exchange(exchange.spec.name.clone()));
                }
            }
        }
    }
}

impl Model {
    /// Returns the distinct target queues of `content`. If `should_tap` is set, records the
    /// message in the tap of each visited exchange.
    pub(super) fn route_message(&mut self, content: &Content, should_tap: bool) -> Vec<QueueId> {
        let mut targets = Vec::new();
        // Each exchange is visited once, so cycles of exchange bindings terminate.
        let mut exchange_names = vec![content.message.exchange()];
        let mut visited_count = 0;
        while let Some(&name) = exchange_names.get(visited_count) {
            visited_count += 1;
            let Some(exchange) = self.exchanges.get(name) else { continue };
            if should_tap && let Some(tap) = self.taps.get_mut(name) {
                tap.push(content.message.clone());
            }
            if name.is_empty() {
                targets.extend(content.routing_keys().filter_map(|key| self.queues.find_id(key)));
            }
            let mut visit = |next| {
                if !exchange_names.contains(&next) {
                    exchange_names.push(next);
                }
            };
            let mut has_match = false;
            for binding in exchange.find_matching_bindings(content) {
                has_match = true;
                match &binding.destination {
                    Destination::Queue(queue) => targets.extend(self.queues.find_id(queue)),
                    Destination::Exchange(next) => visit(next.as_str()),
                }
            }
            if !has_match
                && let Some(next) =
                    exchange.spec.arguments.get(ALTERNATE_EXCHANGE).and_then(FieldValue::as_str)
            {
                visit(next);
            }
        }
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}
