//! A topology as the list of declarations that are sent to the broker.

use crate::{BindingSpec, Destination, ExchangeSpec, QueueSpec};
use smol_str::SmolStr;
use std::fmt;

/// How the router's topology is applied to the broker, at start and after each reconnect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TopologyMode {
    /// Declares every exchange, queue and binding, which creates the missing ones.
    #[default]
    Declare,
    /// Declares passively: creates nothing, and fails if a queue or exchange is missing. AMQP
    /// cannot check bindings or arguments without creating them.
    #[doc(alias = "passive")]
    Verify,
    /// Neither declares nor verifies the topology.
    LeaveAlone,
}

/// The exchanges, queues and bindings that a router needs on the broker.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Topology {
    /// The declarations, in the order in which they are sent.
    pub declarations: Vec<Declaration>,
    /// The named queues that have a handler.
    pub consumed: Vec<SmolStr>,
}

/// Collects declarations into a topology that has no consumed queues.
impl FromIterator<Declaration> for Topology {
    fn from_iter<I: IntoIterator<Item = Declaration>>(declarations: I) -> Self {
        Self { declarations: declarations.into_iter().collect(), consumed: Vec::new() }
    }
}

/// One entry of a [`Topology`]. It is exhaustive, so that code which applies a topology cannot skip
/// a part of it.
#[derive(Clone, Debug, PartialEq)]
pub enum Declaration {
    /// An exchange to declare.
    Exchange(ExchangeSpec),
    /// An exchange that must already exist.
    ExistingExchange(SmolStr),
    /// A queue to declare.
    Queue(QueueSpec),
    /// A queue that must already exist.
    ExistingQueue(SmolStr),
    /// A dead-letter queue (DLQ), which is created if it is missing and otherwise left unchanged.
    /// Its arguments depend on the broker's version: see [`QueueSpec::for_dead_letters`].
    DeadLetterQueue(SmolStr),
    /// A binding.
    Binding(BindingSpec),
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(ExchangeSpec { name, .. }) | Self::ExistingExchange(name) => {
                write!(f, "exchange {name:?}")
            }
            Self::Queue(QueueSpec { name, .. })
            | Self::ExistingQueue(name)
            | Self::DeadLetterQueue(name) => write!(f, "queue {name:?}"),
            Self::Binding(binding) => {
                let (Destination::Queue(destination) | Destination::Exchange(destination)) =
                    &binding.destination;
                write!(f, "the binding from {:?} to {destination:?}", binding.source)
            }
        }
    }
}
