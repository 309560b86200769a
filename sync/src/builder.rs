//! [`Builder`], which collects the options and hooks of a broker.

use crate::{Router, SyncBroker, owner::Owner};
use rabbitkit_core::{Config, Error, IntoOutcome, Status, driver::BrokerOptions};
use std::{fmt, time::Duration};

/// Configures a [`SyncBroker`]. It is `Send`; the thread that calls [`start`](Self::start) becomes
/// the owner.
#[must_use]
pub struct Builder {
    pub(crate) options: BrokerOptions,
    stops_on_signal: bool,
}

impl Builder {
    pub(crate) fn new(config: Config) -> Self {
        Self { options: BrokerOptions::new(config), stops_on_signal: false }
    }

    /// Sets how long a graceful shutdown waits for running handlers and their publisher confirms.
    /// The default is 25 s.
    #[doc(alias = "shutdown_timeout", alias = "grace_period")]
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.options.drain_timeout = timeout;
        self
    }

    /// Starts a graceful shutdown on SIGTERM or SIGINT (Ctrl-C), and stops immediately on a second
    /// signal. If a hung inline handler prevents that, the second signal terminates the process.
    ///
    /// While no broker is subscribed, either signal has its default action and terminates the
    /// process; PID 1 exits with 128 plus the signal number. A signal for which the application has
    /// its own handler never terminates the process.
    #[doc(alias = "SIGTERM", alias = "graceful_shutdown")]
    pub fn stop_on_signal(mut self) -> Self {
        self.stops_on_signal = true;
        self
    }

    /// Runs `hook` on a dedicated thread before connecting. If `hook` returns an error, panics or
    /// exceeds `timeout`, [`start`](Self::start) fails.
    pub fn on_startup<R: IntoOutcome>(
        mut self,
        timeout: Duration,
        hook: impl FnOnce() -> R + Send + 'static,
    ) -> Self {
        self.options.startup_hooks.add(timeout, async { hook().into_outcome() });
        self
    }

    /// Runs `hook` on a dedicated thread after the connections have closed. If `hook` returns an
    /// error, panics or exceeds `timeout`, the failure is reported and the later hooks still run.
    pub fn on_shutdown<R: IntoOutcome>(
        mut self,
        timeout: Duration,
        hook: impl FnOnce() -> R + Send + 'static,
    ) -> Self {
        self.options.shutdown_hooks.add(timeout, async { hook().into_outcome() });
        self
    }

    /// Returns the broker's status before it starts, so that health probes can respond during
    /// startup.
    pub fn status(&self) -> Status {
        self.options.status.clone()
    }

    /// Connects, declares the topology and subscribes. Nothing is acknowledged until
    /// [`SyncBroker::run`] or [`SyncBroker::pump_idle`] is called.
    ///
    /// # Errors
    /// - [`Error::Config`] or [`Error::Topology`], without a retry, for an invalid setting or a
    ///   conflicting declaration.
    /// - [`Error::Hook`] if a startup hook fails.
    /// - [`Error::Connect`] if `start_timeout` expires or authentication fails.
    pub fn start(self, router: Router) -> Result<SyncBroker, Error> {
        Owner::start(self.options, router, self.stops_on_signal).map(SyncBroker::new)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.options.config).finish_non_exhaustive()
    }
}
