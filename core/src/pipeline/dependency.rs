//! Dependency injection of values that live for one attempt.

use super::{Context, Deadline, FromMessage, RouteValidator, catch_panic_async};
use crate::{Failure, Outcome, runtime::BoxFuture};
use std::{any::Any, ops::Deref, sync::Arc};

/// A value that is built for one attempt and cleaned up after it, such as a database transaction.
/// A handler takes it as [`Depends<T>`].
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
/// use std::sync::{Arc, Mutex};
///
/// type Table = Arc<Mutex<Vec<String>>>;
///
/// struct Transaction {
///     table: Table,
///     rows: Mutex<Vec<String>>,
/// }
///
/// impl Dependency for Transaction {
///     async fn build(cx: &mut Context<'_>) -> Result<Self, Failure> {
///         let table = cx.state::<Table>().ok_or("no table")?.clone();
///         Ok(Self { table, rows: Mutex::default() })
///     }
///
///     async fn finish(&self, outcome: &Outcome) -> Outcome {
///         if outcome.is_ok() {
///             self.table.lock().unwrap().append(&mut self.rows.lock().unwrap());
///         }
///         Ok(())
///     }
/// }
///
/// fn save(row: String, transaction: Depends<Transaction>) {
///     transaction.rows.lock().unwrap().push(row);
/// }
///
/// let table = Table::default();
/// let app = Router::<Blocking>::new().route(Queue::quorum("rows"), save).state(table.clone());
/// rabbitkit_testkit::TestBroker::start(app).publish("", "rows", "first");
/// assert_eq!(*table.lock().unwrap(), ["first"]);
/// ```
#[doc(alias("dependency injection", "scoped"))]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a per-message dependency",
    note = "implement `Dependency` for it, or give it to `Router::state` and take `State<{Self}>`"
)]
pub trait Dependency: Any + Send + Sync + Sized {
    /// Builds the value. Runs at most once per attempt, however many extractors request the value.
    /// Use [`Depends::resolve`] to obtain other dependencies.
    fn build(cx: &mut Context<'_>) -> impl Future<Output = Result<Self, Failure>> + Send;

    /// Cleans up after the handler has returned, failed, panicked or timed out, and before its
    /// response is published. Dependencies finish in reverse build order. An error fails the
    /// attempt.
    ///
    /// If the shutdown deadline cancels the handler, the value is dropped without this call.
    fn finish(&self, _outcome: &Outcome) -> impl Future<Output = Outcome> + Send {
        async { Ok(()) }
    }

    /// Validates the route once, at startup. Call [`RouteValidator::require_state`] here for the
    /// state that [`build`](Self::build) reads.
    fn check(_validator: &mut RouteValidator<'_>) {}
}

/// An extractor for this attempt's instance of a [`Dependency`].
#[derive(Debug)]
pub struct Depends<T>(pub Arc<T>);

impl<T: Dependency> Depends<T> {
    /// Returns this attempt's instance of `T`, and builds it on first use.
    pub async fn resolve(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let downcast = |dependency: &Arc<dyn ErasedDependency>| {
            (dependency.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
        };
        if let Some(value) = cx.dependencies.iter().find_map(downcast) {
            return Ok(Self(value));
        }
        let value = Arc::new(T::build(cx).await?);
        cx.dependencies.push(value.clone());
        Ok(Self(value))
    }
}

impl<T> Clone for Depends<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Depends<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<M, T: Dependency> FromMessage<M> for Depends<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Self::resolve(cx).await
    }

    fn check(validator: &mut RouteValidator<'_>) {
        T::check(validator);
    }
}

/// The dyn-compatible part of [`Dependency`].
pub(super) trait ErasedDependency: Any + Send + Sync {
    fn finish<'a>(&'a self, outcome: &'a Outcome) -> BoxFuture<'a, Outcome>;
}

impl<T: Dependency> ErasedDependency for T {
    fn finish<'a>(&'a self, outcome: &'a Outcome) -> BoxFuture<'a, Outcome> {
        Box::pin(catch_panic_async(async move { Dependency::finish(self, outcome).await }))
    }
}

/// Finishes this attempt's dependencies, each with its own deadline. Returns the first failure,
/// starting with `outcome`.
pub(super) async fn finish_dependencies(cx: &mut Context<'_>, mut outcome: Outcome) -> Outcome {
    while let Some(dependency) = cx.dependencies.pop() {
        let deadline = Deadline::start(cx);
        let finish_outcome =
            Deadline::enforce(deadline.as_ref(), dependency.finish(&outcome)).await;
        if let (Err(_), Err(failure)) = (&outcome, &finish_outcome) {
            tracing::warn!(
                queue = cx.queue(),
                ?failure,
                "`Dependency::finish` failed after the attempt had already failed"
            );
        }
        outcome = outcome.and(finish_outcome);
    }
    outcome
}
