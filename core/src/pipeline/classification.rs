//! Decides whether an error is retried, dead-lettered or requeued.

use super::{Context, DeliveryId, RouteControl, Router};
use crate::{
    CancellationReason, Failure, FailureKind, failure::FailureOrigin, offload::catch_panic,
};
use std::error::Error;

/// Returns the kind of a failure, and the depth in its source chain of the error that decided it.
type ClassifyFn = dyn Fn(&Failure) -> Option<(usize, FailureKind)> + Send + Sync;

/// The rule of one [`Router::classify_error_with`] call, stored as router state.
struct ErrorRule(Box<ClassifyFn>);

impl<M: 'static> Router<M> {
    /// Gives `kind` to every failure that is caused by an error of type `E`: one that a handler,
    /// extractor or middleware returns, that is in the returned error's source chain, or that is
    /// inside an `anyhow::Error`. An error that matches no rule is transient.
    ///
    /// An explicit [`Failure::permanent`] or [`Failure::transient`] overrides every rule. Otherwise
    /// the outermost error that matches a rule decides. For one error, a merged router's rule takes
    /// precedence over this router's, and a later rule over an earlier one.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Router, prelude::*};
    /// use std::num::ParseIntError;
    ///
    /// fn count(text: String) -> anyhow::Result<()> {
    ///     println!("{}", text.parse::<u32>()?);
    ///     Ok(())
    /// }
    ///
    /// let app = Router::<Blocking>::new()
    ///     .route(Queue::quorum("counts"), count)
    ///     .classify_error::<ParseIntError>(FailureKind::Permanent);
    /// let mut broker = rabbitkit_testkit::TestBroker::start(app);
    /// broker.publish("", "counts", "seven");
    /// assert_eq!(broker.settlements("counts"), [Settlement::DeadLetter]);
    /// ```
    #[doc(alias("retryable", "non-retryable", "error classifier"))]
    pub fn classify_error<E: Error + Send + Sync + 'static>(self, kind: FailureKind) -> Self {
        self.classify_error_with(move |_: &E| kind)
    }

    /// Like [`classify_error`](Self::classify_error), but `classify` chooses the kind from the
    /// error's value. It returns a [`FailureKind`], or an `Option` of one to leave some errors to
    /// the other rules.
    pub fn classify_error_with<E, K>(
        self,
        classify: impl Fn(&E) -> K + Send + Sync + 'static,
    ) -> Self
    where
        E: Error + Send + Sync + 'static,
        K: Into<Option<FailureKind>>,
    {
        self.state(ErrorRule(Box::new(move |failure| {
            failure
                .find_errors::<E>()
                .find_map(|(depth, error)| Some((depth, classify(error).into()?)))
        })))
    }
}

impl dyn RouteControl + '_ {
    /// Marks `failure` for a requeue if its handler gave up, and otherwise applies the route's
    /// rules. A second call changes nothing.
    pub(super) fn classify_failure(&self, delivery_id: DeliveryId, failure: Failure) -> Failure {
        let route = self.resources();
        if route.plan.is_cancellable && self.get_interruption(delivery_id).is_some() {
            // A handler may give up with any error, such as `bail!("stopping")`.
            let is_rejection = failure.is_classified()
                && failure.kind() == FailureKind::Permanent
                && failure.downcast_ref::<CancellationReason>().is_none();
            if !is_rejection {
                return failure.with_origin(FailureOrigin::Stopping);
            }
        }
        if failure.is_classified() {
            return failure;
        }
        let find_kind = || {
            let matches = route.states.get_all::<ErrorRule>().filter_map(|rule| rule.0(&failure));
            Ok(matches.min_by_key(|(depth, _)| *depth))
        };
        match catch_panic(find_kind) {
            Ok(Some((_, kind))) => failure.with_kind(kind),
            Ok(None) => failure,
            Err(panic) => panic,
        }
    }
}

impl Context<'_> {
    pub(super) fn classify_failure(&self, failure: Failure) -> Failure {
        self.control.classify_failure(self.delivery_id, failure)
    }
}
