//! The extractor trait, startup validation of routes, and the basic extractors.

use super::{Context, InboxLookup, StateMap, inbox::Inbox};
use crate::{Failure, Headers, Message, Properties, Queue, topology::TopicPattern};
use std::{
    any::{Any, TypeId, type_name},
    fmt,
    sync::Arc,
};

/// An extractor: a type that a handler can take as an argument, on a router of mode `M`.
#[doc(alias("extractor", "FromRequest"))]
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `{Self}` as an argument",
    label = "each argument of this handler must be an extractor",
    note = "to decode the body, take `Json<{Self}>`",
    note = "for a value given to `Router::state`, take `State<{Self}>`",
    note = "`Json<T>` needs `T: serde::de::DeserializeOwned + Send`, and `State<T>` needs `T: Clone`"
)]
pub trait FromMessage<M>: Sized + Send {
    /// Set if the handler must run in an inbox transaction, which begins before any extractor.
    #[doc(hidden)]
    const INBOX: Option<InboxLookup> = None;

    /// Extracts the argument. If extraction fails, the handler is not called.
    fn extract(cx: &mut Context<'_>) -> impl Future<Output = Result<Self, Failure>> + Send;

    /// Extracts the argument `Option<Self>`. Returns `None` if the source value is absent, and
    /// fails if it is malformed.
    fn extract_optional(
        cx: &mut Context<'_>,
    ) -> impl Future<Output = Result<Option<Self>, Failure>> + Send {
        async { Self::extract(cx).await.map(Some) }
    }

    /// Validates the route once, at startup, so that a misconfigured route fails before it
    /// consumes.
    fn check(_validator: &mut RouteValidator<'_>) {}
}

/// Validates a route at startup. Passed to the `check` method of extractors, dependencies and
/// middleware.
pub struct RouteValidator<'a> {
    pub(super) queue: &'a Queue,
    pub(super) states: &'a StateMap,
    /// The number of `Acker` arguments of the handler.
    pub(super) acker_count: usize,
    /// The inbox, if a handler takes an `InboxTransaction`.
    pub(super) inbox: Option<Arc<dyn Inbox>>,
    /// Whether the handler takes a `Cancellation`.
    pub(super) is_cancellable: bool,
    /// The marker types passed to `register_middleware`.
    middleware_types: Vec<TypeId>,
    /// The first reason passed to `reject_route`.
    pub(super) error: Option<String>,
    /// Whether the extractor being checked is inside an `Option`.
    pub(super) is_optional: bool,
    pub(super) is_batch_argument: bool,
    /// Whether the handler is one of a `Handlers`, and so receives only some of the messages.
    pub(super) is_dispatched: bool,
    /// The handler's `Handlers::key` pattern.
    pub(super) pattern: Option<Arc<TopicPattern>>,
}

impl<'a> RouteValidator<'a> {
    pub(super) fn new(queue: &'a Queue, states: &'a StateMap) -> Self {
        Self {
            queue,
            states,
            acker_count: 0,
            inbox: None,
            is_cancellable: false,
            middleware_types: Vec::new(),
            error: None,
            is_optional: false,
            is_batch_argument: false,
            is_dispatched: false,
            pattern: None,
        }
    }

    /// Returns the route's queue.
    pub fn queue(&self) -> &Queue {
        self.queue
    }

    /// Returns whether the handler takes an [`Acker`](super::Acker). A middleware then cannot tell
    /// from the outcome whether the message was acked.
    pub fn has_acker(&self) -> bool {
        self.acker_count > 0
    }

    /// Returns how many messages the route handles at once: its concurrency times its batch size.
    pub fn max_concurrent_messages(&self) -> usize {
        self.queue.concurrency.saturating_mul(self.queue.batch_size)
    }

    /// Returns whether the handler takes an `InboxTransaction`. Its effects are then committed
    /// before a middleware sees the outcome, and a redelivery does not reach it.
    pub fn has_inbox(&self) -> bool {
        self.inbox.is_some()
    }

    /// Returns whether the extractor being checked runs once for a whole batch.
    pub(crate) fn is_batch_argument(&self) -> bool {
        self.is_batch_argument
    }

    /// Returns whether the handler receives batches of more than one message.
    pub fn has_batches(&self) -> bool {
        self.queue.batch_size > 1
    }

    /// Records that the route has a middleware of the kind that the marker type `T` identifies.
    /// Returns `false` if it already has one.
    pub fn register_middleware<T: Any>(&mut self) -> bool {
        let type_id = TypeId::of::<T>();
        let is_first = !self.middleware_types.contains(&type_id);
        self.middleware_types.push(type_id);
        is_first
    }

    /// Rejects the route unless its router has state of type `T`.
    pub fn require_state<T: Any>(&mut self) {
        if self.states.get::<T>().is_none() {
            let name = type_name::<T>();
            self.reject_route(format!(
                "the handler requires state of type `{name}`; add it with `Router::state`"
            ));
        }
    }

    /// Fails startup with `reason`, which should say what to change. Only the first reason is
    /// reported.
    pub fn reject_route(&mut self, reason: impl Into<String>) {
        self.error.get_or_insert(reason.into());
    }
}

impl fmt::Debug for RouteValidator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteValidator").field("queue", &self.queue.name()).finish_non_exhaustive()
    }
}

/// An extractor for a clone of the [`Router::state`](crate::Router::state) value of type `T`. Wrap
/// a value that is expensive to clone in an `Arc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct State<T>(pub T);

impl<M, T: Clone + Send + 'static> FromMessage<M> for State<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let missing_state_error = || {
            Failure::permanent(format_args!(
                "the router has no state of type `{}`",
                type_name::<T>()
            ))
        };
        cx.state().cloned().map(Self).ok_or_else(missing_state_error)
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        Ok(cx.state().cloned().map(Self))
    }

    fn check(validator: &mut RouteValidator<'_>) {
        if !validator.is_optional {
            validator.require_state::<T>();
        }
    }
}

/// Extracts `None` for an absent header, routing key word, state or timeout, or for an empty body.
#[diagnostic::do_not_recommend]
impl<M, E: FromMessage<M>> FromMessage<M> for Option<E> {
    const INBOX: Option<InboxLookup> = E::INBOX;

    fn extract(cx: &mut Context<'_>) -> impl Future<Output = Result<Self, Failure>> + Send {
        E::extract_optional(cx)
    }

    fn check(validator: &mut RouteValidator<'_>) {
        let was_optional = std::mem::replace(&mut validator.is_optional, true);
        E::check(validator);
        validator.is_optional = was_optional;
    }
}

/// Passes the extractor's failure to the handler instead of failing the attempt.
#[diagnostic::do_not_recommend]
impl<M, E: FromMessage<M>> FromMessage<M> for Result<E, Failure> {
    const INBOX: Option<InboxLookup> = E::INBOX;

    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(E::extract(cx).await)
    }

    fn check(validator: &mut RouteValidator<'_>) {
        E::check(validator);
    }
}

/// An extractor for the routing key that the message was originally published with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutingKey(pub String);

impl<M> FromMessage<M> for RoutingKey {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.message().routing_key().into()))
    }
}

/// An extractor for the attempt number, which starts at 1 and increases by 1 with each retry.
#[doc(alias = "retry count")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt(pub u32);

impl<M> FromMessage<M> for Attempt {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.attempt()))
    }
}

/// Extracts all properties.
impl<M> FromMessage<M> for Properties {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self::decode(cx.message().encoded_properties()))
    }
}

/// Extracts all headers.
impl<M> FromMessage<M> for Headers {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(cx.message().headers().clone())
    }
}

/// Extracts the message as it was received, so its body may still be compressed.
impl<M> FromMessage<M> for Message {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(cx.message().clone())
    }
}
