//! The top-level error of starting and stopping a broker or a publisher.

use crate::{
    AdminError, ConfigError, ConnectionError, PublishError, TopologyError, redact::redact,
};
use std::{fmt, time::Duration};

/// The error of a broker or a publisher that failed to start, or did not stop cleanly.
///
/// `Debug` prints the same text as `Display`, because an error returned from `main` is printed with
/// `Debug`.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration is invalid.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The router is invalid, or its topology conflicts with the broker's.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// The first connection could not be established.
    #[error("cannot connect to {endpoint}: {cause}")]
    Connect {
        /// The hosts and ports that were tried.
        endpoint: String,
        /// The error of the last attempt.
        cause: ConnectionError,
    },
    /// A startup or shutdown hook failed, panicked or timed out.
    #[error("{hook} failed: {cause}")]
    Hook {
        /// The hook's stage and position, such as `startup hook 2`.
        hook: String,
        /// The hook's error message.
        cause: String,
    },
    /// The shutdown completed with unfinished deliveries or unconfirmed publishes, or aborted the
    /// connection.
    #[error(transparent)]
    Unclean(#[from] ShutdownReport),
    /// A publish failed. This variant lets `main` use `?`.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// An admin operation failed. This variant lets `main` use `?`.
    #[error(transparent)]
    Admin(#[from] AdminError),
    /// A change to a running broker's routes failed. This variant lets `main` use `?`.
    #[error(transparent)]
    RouteChange(#[from] RouteChangeError),
    /// A signing key is too short. This variant lets `main` use `?`.
    #[cfg(feature = "signing")]
    #[error(transparent)]
    Key(#[from] crate::SigningKeyTooShort),
    /// A deduplication store could not be opened. This variant lets `main` use `?`.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The operating system, the async runtime or another service failed to provide a resource,
    /// such as a thread.
    #[error("{0}")]
    System(String),
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

const ABORTED_CONNECTION_SUFFIX: &str =
    ", and the connection ended before `channel.close-ok`, so acked messages may be redelivered";

/// The work that a graceful shutdown could not complete before its deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error(
    "the shutdown was not clean: {unfinished} unfinished deliveries are requeued, {unconfirmed} \
     publishes were not confirmed{}",
    if *is_connection_aborted { ABORTED_CONNECTION_SUFFIX } else { "" }
)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// The number of deliveries whose handling had begun. The broker redelivers them, which uses no
    /// retry attempt.
    pub unfinished: usize,
    /// The number of publishes still unconfirmed at the deadline. Each also returned its own error.
    pub unconfirmed: usize,
    /// Whether the consuming connection was aborted or lost before its channels had closed.
    pub is_connection_aborted: bool,
}

impl ShutdownReport {
    pub(crate) fn into_result(self) -> Result<(), Error> {
        if self == Self::default() { Ok(()) } else { Err(self.into()) }
    }
}

/// The error of a [`RouteChange`](crate::RouteChange).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RouteChangeError {
    /// The router or the concurrency is invalid, or the broker rejected a declaration or a consumer.
    /// No route has changed.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// No route consumes the queue, or its route is being removed.
    #[error("no route consumes queue {queue:?}")]
    NotFound {
        /// The queue's name.
        queue: String,
    },
    /// A route consumes the queue already. No route was added.
    #[error(
        "a route consumes queue {queue:?} already; call `remove_route` and wait for its result"
    )]
    AlreadyExists {
        /// The queue's name.
        queue: String,
    },
    /// The consuming connection was down when the timeout expired. No route was added.
    #[error("cannot add the routes: the connection is down after {timeout:?} (`start_timeout`)")]
    Disconnected {
        /// The value of `Config::start_timeout`.
        timeout: Duration,
    },
    /// The route is paused or removed, but its drain did not complete. The broker redelivers the
    /// unfinished messages.
    #[error(
        "the route's drain was not clean: {} deliveries were unfinished{}",
        .0.unfinished,
        if .0.is_connection_aborted { ABORTED_CONNECTION_SUFFIX } else { "" }
    )]
    Unclean(ShutdownReport),
    /// The wait has ended before the change completed. The change continues.
    #[error("the route change did not complete within {timeout:?}; it continues in the background")]
    TimedOut {
        /// How long the caller waited.
        timeout: Duration,
    },
    /// A later pause, resume or removal of the route has replaced the change.
    #[error("a later change of the same route has superseded this one")]
    Superseded,
    /// The broker is shutting down or has stopped.
    #[error("cannot change a route: the broker is stopping or has stopped")]
    Stopped,
}

/// An error from opening or calling a store of deduplication records, locks or results.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the store failed: {0}")]
pub struct StoreError(String);

impl StoreError {
    /// Creates an error from the text of `cause`, with secrets in URLs redacted.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self(redact(&cause))
    }
}
