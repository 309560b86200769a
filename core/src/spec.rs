//! Exchanges, queues and bindings exactly as they are declared to a broker.

use crate::Headers;
use smol_str::SmolStr;

/// The type of an exchange, which decides how it routes messages.
#[doc(alias = "ExchangeType")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExchangeKind {
    /// Routes to the bindings whose key equals the routing key.
    Direct,
    /// Routes by pattern: `*` matches one word of the routing key, and `#` matches zero or more.
    Topic,
    /// Routes to every binding.
    Fanout,
    /// Routes by message headers.
    Headers,
    /// A type that a broker plugin provides, such as `x-consistent-hash`.
    Plugin(&'static str),
}

impl ExchangeKind {
    /// Returns the built-in kind that the broker calls `name`.
    pub(crate) fn find_built_in(name: &str) -> Option<Self> {
        let built_in = [Self::Direct, Self::Topic, Self::Fanout, Self::Headers];
        built_in.into_iter().find(|kind| kind.as_str() == name)
    }

    /// Returns the type name that `exchange.declare` uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Topic => "topic",
            Self::Fanout => "fanout",
            Self::Headers => "headers",
            Self::Plugin(name) => name,
        }
    }
}

/// The fields of `exchange.declare`.
#[derive(Clone, Debug, PartialEq)]
pub struct ExchangeSpec {
    /// The exchange's name.
    pub name: SmolStr,
    /// The exchange type.
    pub kind: ExchangeKind,
    /// Whether the exchange survives a broker restart.
    pub durable: bool,
    /// Whether the exchange is deleted when its last binding is removed.
    pub auto_delete: bool,
    /// Whether only other exchanges may publish to it.
    pub internal: bool,
    /// The optional arguments, such as `alternate-exchange`.
    pub arguments: Headers,
}

/// The fields of `queue.declare`.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueSpec {
    /// The queue's name. If it is empty, the broker generates one.
    pub name: SmolStr,
    /// Whether the queue survives a broker restart.
    pub durable: bool,
    /// Whether the queue belongs to one connection, and is deleted when that connection closes.
    pub exclusive: bool,
    /// Whether the queue is deleted when its last consumer is cancelled.
    pub auto_delete: bool,
    /// The optional arguments, such as `x-queue-type`.
    pub arguments: Headers,
}

/// The fields of `queue.bind` and `exchange.bind`.
#[derive(Clone, Debug, PartialEq)]
pub struct BindingSpec {
    /// The source exchange.
    pub source: SmolStr,
    /// The queue or exchange that receives the matching messages.
    pub destination: Destination,
    /// The binding key, which is a pattern on a topic exchange.
    pub routing_key: SmolStr,
    /// The binding arguments, such as the conditions for a headers exchange.
    pub arguments: Headers,
}

impl BindingSpec {
    /// Whether the exchange `name` is the source or the destination.
    pub(crate) fn involves_exchange(&self, name: &str) -> bool {
        self.source == name
            || matches!(&self.destination, Destination::Exchange(destination) if destination == name)
    }
}

/// The destination of a binding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// A queue.
    Queue(SmolStr),
    /// Another exchange.
    Exchange(SmolStr),
}
