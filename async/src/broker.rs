//! [`AsyncBroker`], the public interface of the [`owner`](crate::owner) task.

use crate::{Builder, Publisher, owner::OwnerTask};
use futures_lite::future;
use rabbitkit_core::{Config, Error, Handle, Status};

/// A running service. It runs on its own tasks, on a current-thread or a multi-thread runtime, and
/// any thread may call it.
///
/// Dropping a broker, or cancelling a future that owns it, starts the drain in the background and
/// does not block. If the runtime shuts down first, RabbitMQ requeues the unacked deliveries.
#[derive(Debug)]
#[must_use = "dropping a broker stops it"]
#[doc(alias = "consumer")]
pub struct AsyncBroker {
    owner: OwnerTask,
    publisher: Publisher,
}

impl AsyncBroker {
    /// Returns a builder for a broker that connects with `config`.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    pub(crate) fn new(owner: OwnerTask, publisher: Publisher) -> Self {
        Self { owner, publisher }
    }

    /// Consumes until a signal or a [`Handle`] stops the broker. Reconnects after any connection
    /// failure, with no limit on the number of attempts.
    ///
    /// Cancelling this future drops the broker.
    ///
    /// # Errors
    /// [`Error::Unclean`] if the drain left unfinished work, or [`Error::Hook`] if a shutdown hook
    /// failed.
    pub async fn run(mut self) -> Result<(), Error> {
        self.owner.join().await
    }

    /// Like [`run`](Self::run), but also starts the drain when `shutdown` completes.
    #[doc(alias = "with_graceful_shutdown")]
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), Error> {
        let handle = self.handle();
        let trigger = async {
            shutdown.await;
            handle.stop();
            future::pending().await
        };
        future::or(self.run(), trigger).await
    }

    /// Starts a graceful shutdown and waits until it completes. Returns the same result as
    /// [`run`](Self::run). If this future is cancelled, the drain continues in the background.
    #[doc(alias = "shutdown", alias = "drain")]
    pub async fn stop(self) -> Result<(), Error> {
        self.owner.handle().stop();
        self.run().await
    }

    /// Returns a handle that stops the broker, pauses it and changes its routes, from any thread.
    pub fn handle(&self) -> Handle {
        self.owner.handle().clone()
    }

    /// Returns a live view of the broker's state, which any thread may read.
    pub fn status(&self) -> Status {
        self.owner.handle().status()
    }

    /// Returns the publisher that handlers receive. It closes when the broker stops.
    pub fn publisher(&self) -> Publisher {
        self.publisher.clone()
    }
}
