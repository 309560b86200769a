//! The outbox's types in this crate's mode, and the two ways to run its relay.

use crate::{Builder, Publisher};
use rabbitkit_core::{Async, Database};

/// A transactional outbox, inbox and scheduler with async methods. See
/// [`rabbitkit_core::Outbox`].
pub type Outbox<D> = rabbitkit_core::Outbox<Async, D>;

/// The transaction in which a handler applies its message exactly once. See
/// [`rabbitkit_core::InboxTransaction`].
pub type InboxTransaction<D> = rabbitkit_core::InboxTransaction<Async, D>;

/// An outbox relay that runs without a broker. See [`rabbitkit_core::Relay`].
pub type Relay = rabbitkit_core::Relay<Async>;

impl Builder {
    /// Runs the relay of `outbox` from startup until the handlers have drained, and makes `outbox`
    /// available to handlers. The relay applies the outermost router's transforms.
    pub fn outbox<D: Database>(mut self, outbox: Outbox<D>) -> Self {
        self.options.set_outbox(outbox);
        self
    }
}

impl Publisher {
    /// Starts the relay of `outbox` on this publisher's connection, with its transforms.
    pub fn start_relay<D: Database>(&self, outbox: &Outbox<D>) -> Relay {
        Relay::start(outbox, &self.0)
    }
}
