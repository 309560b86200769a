//! Routes for contracts: their bindings, and the selection of a handler by contract.

use super::{Contract, Event, HasArgument, RepliesWith, RpcContract};
use crate::{
    Arguments, BatchArguments, BatchCompletion, Batching, Completion, Context, Handler, Handlers,
    Message, Middleware, Next, Outcome, Queue, RouteValidator, Router,
};

impl<M: 'static> Router<M> {
    /// Declares `queue`, binds it to the contract of the handler's [`Event`] argument, and passes
    /// that contract's messages to `handler`.
    ///
    /// To receive several contracts on one queue, call it once for each, with clones of the queue.
    /// A message that belongs to none of them is dead-lettered.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Router, prelude::*};
    ///
    /// #[derive(serde::Deserialize, serde::Serialize)]
    /// struct OrderPlaced {
    ///     id: u64,
    /// }
    ///
    /// impl Contract for OrderPlaced {
    ///     const EXCHANGE: &str = "shop";
    ///     const ROUTING_KEY: &str = "order.placed";
    /// }
    ///
    /// fn charge(Event(order): Event<OrderPlaced>) {
    ///     assert_eq!(order.id, 7);
    /// }
    ///
    /// let app = Router::<Blocking>::new().subscribe(Queue::quorum("payments"), charge);
    /// let mut broker = rabbitkit_testkit::TestBroker::start(app);
    /// broker.publish_all([Outgoing::event(&OrderPlaced { id: 7 })]);
    /// assert_eq!(broker.settlements("payments"), [Settlement::Ack]);
    /// ```
    pub fn subscribe<H, A, T, P>(self, queue: Queue, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M> + HasArgument<Event<T>, P>,
        H::Output: Completion<M>,
        T: Contract,
    {
        self.add_subscription(queue.bind_contract::<T>(), |handlers| {
            handlers
                .add_contract_handler(T::NAME, Message::is_event::<T>, handler)
                .add_route_check(check_subscription::<T>)
        })
    }

    /// Like [`subscribe`](Self::subscribe), for an RPC request. `handler` must reply with the
    /// contract's [`Response`](RpcContract::Response) type.
    #[doc(alias = "RPC")]
    pub fn serve<H, A, T, P>(self, queue: Queue, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M> + HasArgument<Event<T>, P>,
        H::Output: Completion<M> + RepliesWith<M, T::Response>,
        T: RpcContract,
    {
        self.subscribe::<H, A, T, P>(queue, handler)
    }

    /// Like [`route_batch`](Self::route_batch) for a handler that takes `Vec<Event<T>>`, and binds
    /// `queue` to the contract `T`. The queue can have no other handler.
    pub fn subscribe_batch<H, A, T>(self, queue: Queue, batching: Batching, handler: H) -> Self
    where
        H: Handler<A>,
        A: BatchArguments<M, Item = Event<T>>,
        H::Output: BatchCompletion<M>,
        T: Contract,
    {
        let router = Self::new().route_batch(queue.bind_contract::<T>(), batching, handler);
        self.merge(router.layer(SubscriptionCheck(check_subscription::<T>)))
    }
}

/// A middleware that only validates its route.
struct SubscriptionCheck(fn(&mut RouteValidator<'_>));

impl Middleware for SubscriptionCheck {
    fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> impl Future<Output = Outcome> + Send {
        next.run(cx)
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        (self.0)(validator);
    }
}

impl<M: 'static> Handlers<M> {
    /// Adds a handler for the contract of its [`Event`] argument, in any version. It creates no
    /// binding: see [`Queue::bind_contract`].
    pub fn event<H, A, T, P>(self, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M> + HasArgument<Event<T>, P>,
        H::Output: Completion<M>,
        T: Contract,
    {
        self.add_contract_handler(T::NAME, Message::is_event::<T>, handler)
    }
}

impl Queue {
    /// Binds the queue to the exchange and routing key of the contract `T`. Does nothing for the
    /// default exchange, which routes by queue name.
    pub fn bind_contract<T: Contract>(self) -> Self {
        if T::EXCHANGE.is_empty() { self } else { self.bind(T::exchange(), T::ROUTING_KEY) }
    }
}

/// Rejects a subscription that would not receive exactly the messages published for `T`.
fn check_subscription<T: Contract>(validator: &mut RouteValidator<'_>) {
    let name = T::NAME;
    let routing_key = T::ROUTING_KEY;
    if name.is_empty() {
        validator.reject_route(format!(
            "the contract `{}` has an empty name; set `Contract::NAME`",
            std::any::type_name::<T>()
        ));
    }
    if T::EXCHANGE.is_empty() {
        if validator.queue().name() != routing_key {
            validator.reject_route(format!(
                "contract {name:?} uses the default exchange, so it reaches only queue {routing_key:?}"
            ));
        }
        return;
    }
    let exchange = T::exchange();
    if exchange.name() != T::EXCHANGE {
        validator.reject_route(format!(
            "contract {name:?} has `EXCHANGE` {:?}, but its `exchange()` is named {:?}",
            T::EXCHANGE,
            exchange.name()
        ));
    }
    if routing_key.split('.').any(|word| matches!(word, "*" | "#") || word.starts_with('{')) {
        validator.reject_route(format!(
            "the `ROUTING_KEY` of contract {name:?} is the pattern {routing_key:?}; messages are published with it, so it must have no wildcard"
        ));
    }
}
