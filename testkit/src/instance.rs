//! A further instance of a service, on the same in-memory RabbitMQ.

use crate::{service::Service, simulation::Process};
use rabbitkit_core::{Handle, Status};
use std::{fmt, sync::Arc};

/// An instance that [`TestBroker::start_instance`](crate::TestBroker::start_instance) has started.
/// It has its own connections, and runs whenever the test broker does.
///
/// Dropping this value does not stop the instance. Use it only on the test broker's thread.
#[doc(alias("replica", "competing consumers"))]
#[derive(Clone)]
pub struct Instance {
    handle: Handle,
    process: Arc<Process>,
}

impl Instance {
    pub(crate) fn new(service: &Service) -> Self {
        Self { handle: service.handle.clone(), process: service.process.clone() }
    }

    /// Returns the handle that stops, pauses and resumes this instance. A request takes effect when
    /// the broker next runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Returns the live status of this instance.
    pub fn status(&self) -> Status {
        self.handle.status()
    }

    /// Kills this instance, as [`Controls::crash`](crate::Controls::crash) kills the first one.
    pub fn crash(&self) {
        self.process.kill();
    }

    /// Returns whether this instance has been killed.
    pub fn has_crashed(&self) -> bool {
        self.process.is_killed()
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Instance").field("has_crashed", &self.has_crashed()).finish_non_exhaustive()
    }
}
