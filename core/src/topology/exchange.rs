//! The builders of exchanges and bindings.

use super::{TopicPattern, millis::round_up_to_millis};
use crate::{ExchangeKind, ExchangeSpec, FieldValue, Headers, ShortStr};
use smol_str::SmolStr;
use std::time::Duration;

/// An exchange definition. It is durable by default, and is declared with any queue that binds to
/// it.
#[doc(alias = "exchange.declare")]
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Exchange {
    pub(super) spec: ExchangeSpec,
    pub(super) is_existing: bool,
    pub(super) alternate: Option<Box<Exchange>>,
    pub(super) bindings: Vec<Binding>,
    pub(crate) delays: Vec<Duration>,
}

/// A binding, stored in its destination queue or exchange.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub source: Exchange,
    /// The binding key as sent to the broker, without capture names.
    pub key: SmolStr,
    /// Set if `source` routes by topic.
    pub pattern: Option<TopicPattern>,
    pub arguments: Headers,
}

impl Exchange {
    /// Creates a direct exchange, which routes to the bindings whose key equals the routing key.
    pub fn direct(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), ExchangeKind::Direct)
    }

    /// Creates a topic exchange, which routes by pattern: `*` matches one word of the routing key,
    /// and `#` matches zero or more.
    pub fn topic(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), ExchangeKind::Topic)
    }

    /// Creates a fanout exchange, which routes to every binding and ignores the routing key.
    #[doc(alias("broadcast", "pubsub"))]
    pub fn fanout(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), ExchangeKind::Fanout)
    }

    /// Creates a headers exchange. Bind to it with a [`HeaderMatch`].
    pub fn headers(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), ExchangeKind::Headers)
    }

    /// Creates an exchange of a type that a broker plugin provides. Bind to it with a key or a
    /// [`HeaderMatch`], whichever the plugin reads.
    ///
    /// ```
    /// use rabbitkit_core::{Exchange, Queue};
    ///
    /// let shards = Exchange::plugin("shards", "x-consistent-hash").argument("hash-header", "account");
    /// let shard = Queue::quorum("shard.0").bind(shards, "1"); // The key is the queue's weight.
    /// # assert_eq!(shard.name(), "shard.0");
    /// ```
    #[doc(alias = "x-consistent-hash", alias = "x-delayed-message", alias = "custom")]
    pub fn plugin(name: impl AsRef<str>, exchange_type: &'static str) -> Self {
        let built_in = ExchangeKind::find_built_in(exchange_type);
        Self::new(name.as_ref(), built_in.unwrap_or(ExchangeKind::Plugin(exchange_type)))
    }

    /// Refers to an exchange that is declared elsewhere. Only its existence is checked.
    #[doc(alias = "passive")]
    pub fn existing(name: impl AsRef<str>) -> Self {
        Self { is_existing: true, ..Self::topic(name) }
    }

    fn new(name: &str, kind: ExchangeKind) -> Self {
        let spec = ExchangeSpec {
            name: name.into(),
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Headers::new(),
        };
        // The broker predeclares the `amq.*` exchanges, and rejects a declaration of one.
        let is_existing = name.starts_with("amq.");
        Self { spec, is_existing, alternate: None, bindings: Vec::new(), delays: Vec::new() }
    }

    /// Returns the kind that decides how bindings match. For `x-delayed-message`, that is its
    /// `x-delayed-type` argument.
    pub(super) fn get_routing_kind(&self) -> ExchangeKind {
        if self.spec.kind != ExchangeKind::Plugin("x-delayed-message") {
            return self.spec.kind;
        }
        let delegate = self.spec.arguments.get("x-delayed-type").and_then(FieldValue::as_str);
        delegate.and_then(ExchangeKind::find_built_in).unwrap_or(self.spec.kind)
    }

    /// Returns the exchange's name.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// Makes the exchange non-durable, so that a broker restart deletes it.
    #[doc(alias = "durable")]
    pub fn transient(mut self) -> Self {
        self.spec.durable = false;
        self
    }

    /// Makes the broker delete the exchange when its last binding is removed.
    pub fn auto_delete(mut self) -> Self {
        self.spec.auto_delete = true;
        self
    }

    /// Makes the exchange internal: it accepts messages only from other exchanges.
    pub fn internal(mut self) -> Self {
        self.spec.internal = true;
        self
    }

    /// Sets the alternate exchange, which receives the messages that this exchange cannot route.
    #[doc(alias("alternate-exchange", "ae"))]
    pub fn alternate(mut self, alternate: Exchange) -> Self {
        self.spec.arguments.insert("alternate-exchange", alternate.name());
        self.alternate = Some(Box::new(alternate));
        self
    }

    /// Sets a declaration argument that has no dedicated method.
    pub fn argument(mut self, name: &str, value: impl Into<FieldValue>) -> Self {
        self.spec.arguments.insert(name, value);
        self
    }

    /// Adds an exchange-to-exchange binding from `source` with the binding key `key`.
    #[doc(alias("exchange.bind", "e2e"))]
    pub fn bind(mut self, source: Exchange, key: impl AsRef<str>) -> Self {
        self.bindings.push(Binding::from_key(source, key.as_ref()));
        self
    }

    /// Adds an exchange-to-exchange binding from the headers exchange `source`, matching `rule`.
    pub fn bind_headers(mut self, source: Exchange, rule: HeaderMatch) -> Self {
        self.bindings.push(Binding::from_headers(source, rule));
        self
    }

    /// Declares a delay queue for each step, for [`Outgoing::delayed`](crate::Outgoing::delayed).
    pub fn delay_steps(mut self, steps: impl IntoIterator<Item = Duration>) -> Self {
        self.delays = steps.into_iter().map(round_up_to_millis).collect();
        self
    }
}

impl Binding {
    pub fn from_key(source: Exchange, key: &str) -> Self {
        let pattern =
            (source.get_routing_kind() == ExchangeKind::Topic).then(|| TopicPattern::new(key));
        let key = pattern.as_ref().map_or_else(|| key.into(), TopicPattern::binding_key);
        Self { source, key, pattern, arguments: Headers::new() }
    }

    /// Returns whether a message published to `exchange` with `key` can match this binding. Header
    /// conditions are ignored.
    pub fn matches(&self, exchange: &str, key: &str) -> bool {
        let matches_key = match &self.pattern {
            Some(pattern) => pattern.capture(key).is_some(),
            None => self.source.get_routing_kind() != ExchangeKind::Direct || self.key == key,
        };
        let matches_upstream =
            || self.source.bindings.iter().any(|binding| binding.matches(exchange, key));
        matches_key && (self.source.name() == exchange || matches_upstream())
    }

    pub fn from_headers(source: Exchange, rule: HeaderMatch) -> Self {
        // The modes `all` and `any` ignore `x-` headers, so the binding would match too many
        // messages.
        let has_x_header = rule.headers.iter().any(|(name, _)| name.as_bytes().starts_with(b"x-"));
        let mode = format!("{}{}", rule.mode, if has_x_header { "-with-x" } else { "" });
        Self {
            source,
            key: SmolStr::default(),
            pattern: None,
            arguments: rule.headers.with("x-match", mode),
        }
    }
}

/// The conditions of a binding to a headers exchange.
#[doc(alias = "x-match")]
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct HeaderMatch {
    mode: &'static str,
    headers: Headers,
}

impl HeaderMatch {
    /// Matches the messages that meet every condition.
    pub fn all() -> Self {
        Self { mode: "all", headers: Headers::new() }
    }

    /// Matches the messages that meet at least one condition.
    pub fn any() -> Self {
        Self { mode: "any", headers: Headers::new() }
    }

    /// Adds the condition that header `name` equals `value`.
    pub fn equals(mut self, name: impl Into<ShortStr>, value: impl Into<FieldValue>) -> Self {
        self.headers.insert(name, value);
        self
    }

    /// Adds the condition that header `name` is present, with any value.
    pub fn present(self, name: impl Into<ShortStr>) -> Self {
        self.equals(name, FieldValue::Void)
    }
}
