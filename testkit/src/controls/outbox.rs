//! Runs an outbox's relay in each service of a test broker.

use super::Controls;
use crate::{Builder, MemoryDatabase};
use rabbitkit_core::{Outbox, driver::BrokerOptions};

/// An outbox, without its mode.
pub(crate) struct OutboxSettings {
    pub database: MemoryDatabase,
    pub attach_relay: Box<dyn Fn(&mut BrokerOptions) + Send + Sync>,
}

impl<B> Builder<B> {
    /// Runs the relay and the scheduler of `outbox`, and passes it to the handlers, as a real
    /// broker's builder does. `restart` and `start_instance` use it too, and its database survives
    /// a `crash`.
    pub fn outbox<M: 'static>(mut self, outbox: Outbox<M, MemoryDatabase>) -> Self {
        self.settings.outbox = Some(OutboxSettings {
            database: outbox.database().clone(),
            attach_relay: Box::new(move |options| options.set_outbox(outbox.clone())),
        });
        self
    }
}

impl Controls {
    /// Whether a relay or a handler has work that only a background timer resumes.
    pub(super) fn has_database_work(&self) -> bool {
        let Some(OutboxSettings { database, .. }) = &self.settings.outbox else { return false };
        let has_relay = || self.list_services().any(|service| service.stop_result().is_none());
        database.has_relay_work() && has_relay()
            || database.has_failed_recently() && self.has_running_deliveries()
    }
}
