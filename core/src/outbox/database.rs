//! The traits that an adapter for a SQL library implements.

use super::{DatabaseError, DatabaseErrorKind, Dialect, Operation, Row, Signals};
use crate::runtime::Runtime;
use std::{ops::DerefMut, sync::Arc, time::Duration};

/// The timeout of each operation on a pooled connection, including the wait for the connection.
pub(super) const DATABASE_TIMEOUT: Duration = Duration::from_secs(20);

/// A connection pool of one SQL library. Each broker crate and the test broker implement it; use
/// it as a bound to write code that runs on any of them.
pub trait Database: Send + Sync + Sized + 'static {
    /// A transaction that owns its pooled connection, dereferences to it, and rolls back on drop.
    type Transaction: Executor<Self> + Commit<Self> + DerefMut + Send + 'static;

    /// The SQL dialect of the server.
    const DIALECT: Dialect;

    #[doc(hidden)]
    fn runtime(&self) -> Arc<dyn Runtime>;

    /// Runs `operation` atomically on a pooled connection. Must not block the calling thread,
    /// because the relay runs several operations at once and drops one at its deadline.
    #[doc(hidden)]
    fn execute(
        &self,
        operation: Operation,
    ) -> impl Future<Output = Result<Vec<Row>, DatabaseError>> + Send;

    /// Begins a transaction, and runs `first` in it.
    #[doc(hidden)]
    fn begin(
        &self,
        first: Option<&Operation>,
    ) -> impl Future<Output = Result<(Self::Transaction, Vec<Row>), DatabaseError>> + Send;

    #[doc(hidden)]
    fn timing(&self) -> RelayTiming {
        RelayTiming {
            lease_duration: Duration::from_secs(3),
            poll_interval: Duration::from_millis(100),
        }
    }

    /// Returns the signals of a new `Outbox`. A database that observes every commit can share one
    /// set and notify it, so that it needs no frequent polling.
    #[doc(hidden)]
    fn create_signals(&self) -> Arc<Signals> {
        Arc::default()
    }
}

/// The intervals of a relay. Every other interval is derived from them.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelayTiming {
    /// How long a lease lasts without renewal.
    pub lease_duration: Duration,
    /// The longest interval between two reads of an idle relay.
    pub poll_interval: Duration,
}

/// A connection pool that [`Outbox::new`](super::Outbox::new) accepts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a supported connection pool",
    note = "enable the feature of its library: `sqlx`, `sqlite`, `tokio-postgres`, `postgres` or `diesel`"
)]
pub trait IntoDatabase<D> {
    /// Wraps the pool in its adapter.
    fn into_database(self) -> D;
}

/// A transaction or a connection of the library that `D` adapts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction or a connection of `{D}`",
    note = "pass `&mut transaction`, from the same SQL library as the outbox's pool"
)]
pub trait Executor<D>: Send {
    #[doc(hidden)]
    fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> impl Future<Output = Result<Vec<Row>, DatabaseError>> + Send;
}

/// A transaction that [`Outbox::commit`](super::Outbox) accepts.
pub trait Commit<D>: Send {
    /// Commits. Must fail if an earlier error has aborted the transaction.
    #[doc(hidden)]
    fn commit_transaction(self) -> impl Future<Output = Result<(), DatabaseError>> + Send;

    #[doc(hidden)]
    fn rollback_transaction(self) -> impl Future<Output = Result<(), DatabaseError>> + Send;
}

/// Awaits `request` for at most [`DATABASE_TIMEOUT`]. `name` identifies it in the error.
pub(super) async fn enforce_timeout<T>(
    runtime: &dyn Runtime,
    name: &str,
    request: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    runtime.timeout_at(runtime.now() + DATABASE_TIMEOUT, request).await.unwrap_or_else(|| {
        let message = format!("{name} timed out after {DATABASE_TIMEOUT:?}");
        Err(DatabaseError::new(DatabaseErrorKind::Unavailable, message))
    })
}

/// Runs `operation` on a pooled connection of `database`, with a timeout.
pub(super) async fn execute_with_timeout(
    database: &impl Database,
    runtime: &dyn Runtime,
    operation: Operation,
) -> Result<Vec<Row>, DatabaseError> {
    enforce_timeout(runtime, operation.name(), database.execute(operation)).await
}
