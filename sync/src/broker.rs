//! [`SyncBroker`], the public interface of the [`owner`](crate::owner) thread's event loop.

use crate::{
    Builder, Publisher,
    owner::{OnIdle, Owner},
};
use rabbitkit_core::{Config, Error, Handle, Phase, Status};
use std::{
    fmt,
    time::{Duration, Instant},
};

/// How long [`SyncBroker::pump_idle`] keeps starting handlers.
const PUMP_IDLE_BUDGET: Duration = Duration::from_millis(50);

/// A running service. It is `!Send`: only the thread that started it, the owner, may call it. Other
/// threads use its [`Handle`], [`Status`] and [`Publisher`].
///
/// While every route has concurrency 1, handlers run inline on the owner thread, in order.
/// Otherwise each route has dedicated worker threads.
///
/// Dropping a broker shuts down its socket without blocking and without running the shutdown hooks.
/// RabbitMQ requeues the unacked deliveries.
#[must_use = "a broker acknowledges nothing until it is run"]
#[doc(alias = "consumer")]
pub struct SyncBroker {
    owner: Owner,
    publisher: Publisher,
}

impl SyncBroker {
    /// Returns a builder for a broker that connects with `config`.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    pub(crate) fn new(owner: Owner) -> Self {
        Self { publisher: owner.publisher(), owner }
    }

    /// Consumes until a signal or a [`Handle`] stops the broker. Reconnects after any connection
    /// failure, with no limit on the number of attempts.
    ///
    /// # Errors
    /// [`Error::Unclean`] if the drain left unfinished work, or [`Error::Hook`] if a shutdown hook
    /// failed.
    pub fn run(self) -> Result<(), Error> {
        self.owner.run_event_loop(None, OnIdle::Wait);
        self.owner.finish_shutdown()
    }

    /// Starts a graceful shutdown and blocks until it completes. Returns the same result as
    /// [`run`](Self::run).
    #[doc(alias = "shutdown", alias = "drain")]
    pub fn stop(self) -> Result<(), Error> {
        self.owner.handle().stop();
        self.run()
    }

    /// Processes the work that is ready, for an application with its own main loop. Returns when no
    /// work is ready, or after about 50 ms. Acks and reconnection happen only while the broker is
    /// pumped; heartbeats are independent of it.
    ///
    /// Once the broker has stopped, returns [`Phase::Stopped`] or the error that
    /// [`run`](Self::run) would return.
    #[doc(alias = "poll", alias = "process_data_events")]
    pub fn pump_idle(&self) -> Result<Phase, Error> {
        self.pump(Some(Instant::now() + PUMP_IDLE_BUDGET), OnIdle::Return)
    }

    /// Like [`pump_idle`](Self::pump_idle), but waits for work until `duration` has elapsed.
    pub fn pump_for(&self, duration: Duration) -> Result<Phase, Error> {
        self.pump(Instant::now().checked_add(duration), OnIdle::Wait)
    }

    /// Returns a handle that stops the broker, pauses it and changes its routes, from any thread.
    pub fn handle(&self) -> Handle {
        self.owner.handle().clone()
    }

    /// Returns a live view of the broker's state, which any thread may read.
    pub fn status(&self) -> Status {
        self.owner.status().clone()
    }

    /// Returns the publisher that handlers receive. It closes when the broker stops.
    pub fn publisher(&self) -> Publisher {
        self.publisher.clone()
    }

    fn pump(&self, deadline: Option<Instant>, on_idle: OnIdle) -> Result<Phase, Error> {
        self.owner.run_event_loop(deadline, on_idle);
        self.owner.flush_settlements();
        self.owner.finish_shutdown()?;
        Ok(self.owner.status().phase())
    }
}

impl fmt::Debug for SyncBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SyncBroker").field("status", self.owner.status()).finish_non_exhaustive()
    }
}
