//! The router setting and the extractor of context propagation.

use super::{Context, FromMessage, Router};
use crate::{Failure, Propagation, ShortStr};
use std::sync::Arc;

/// The names of one [`Router::propagate_headers`] call, stored as router state.
struct PropagatedHeaders(Arc<[ShortStr]>);

impl<M: 'static> Router<M> {
    /// Copies the headers `names` from each delivery to the messages that its handler publishes,
    /// returns or enqueues, unless a message sets that header itself.
    ///
    /// Name matching ignores letter case, `-` and `_`, as [`Header`](super::Header) does. The names
    /// of several calls, and of the routers that contain this one, add up. The correlation id and
    /// the causation id are propagated without this setting.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Router, prelude::*};
    ///
    /// let app = Router::<Blocking>::new()
    ///     .route(Queue::quorum("orders"), || Outgoing::new("", "invoices", "invoice"))
    ///     .declare(Queue::quorum("invoices"))
    ///     .propagate_headers(["tenant-id"]);
    /// let mut broker = rabbitkit_testkit::TestBroker::start(app);
    /// broker.publish_all([Outgoing::new("", "orders", "order").header("tenant-id", "acme")]);
    /// assert_eq!(broker.messages("invoices")[0].header("tenant-id"), Some("acme".into()));
    /// ```
    #[doc(alias("baggage", "tenant"))]
    pub fn propagate_headers(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.state(PropagatedHeaders(names.into_iter().map(|name| name.as_ref().into()).collect()))
    }
}

impl Context<'_> {
    /// Returns the context that flows to the messages that this attempt publishes.
    ///
    /// It is empty for the arguments that a batch handler takes once per batch, because the
    /// messages of a batch can belong to different conversations and tenants.
    pub fn propagation(&self) -> Propagation {
        if self.is_batch_call {
            return Propagation::default();
        }
        let name_lists = self.route.states.get_all::<PropagatedHeaders>();
        let header_names = name_lists
            .map(|names| names.0.clone())
            .reduce(|inner, outer| inner.iter().chain(&*outer).cloned().collect());
        Propagation::new(self.message(), header_names)
    }
}

impl<M> FromMessage<M> for Propagation {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(cx.propagation())
    }
}
