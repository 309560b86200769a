//! The router: collects routes, state and middleware, and validates them at startup.

use super::{
    Arguments, Completion, ErasedHandler, Handler, Handlers, Middleware, NestedTransforms,
    RouteValidator, StreamProgress, handler::HandlerAdapter, middleware::MiddlewareAdapter,
    undo_transforms::UndoTransforms,
};
use crate::{
    AckPolicy, Declaration, Exchange, Queue, Settled, Topology, TopologyError, Transform,
    sealed::Sealed,
    topology::{Planner, RoutePlan, check_exchange_types},
    transform::Transforms,
};
use std::{any::Any, collections::BTreeSet, fmt, marker::PhantomData, sync::Arc};

type LayerFn = Arc<dyn Fn(Box<dyn ErasedHandler>) -> Box<dyn ErasedHandler> + Send + Sync>;
type CheckFn = Arc<dyn Fn(&mut RouteValidator<'_>) + Send + Sync>;
pub(crate) type Observer = Arc<dyn Fn(Settled<'_>) + Send + Sync>;

/// The definition of a service: its queues, their handlers, and shared state and middleware.
///
/// State, middleware and observers apply to all routes of the router, whether they are added
/// before or after the routes. `M` is [`Blocking`](super::Blocking) or [`Async`](super::Async);
/// each broker crate has a type alias for its mode.
///
/// A router may be built on one thread and started on another. Workers share the handlers, state
/// and middleware, which must therefore be `Send + Sync`.
#[must_use]
pub struct Router<M> {
    routes: Vec<RouteEntry>,
    queues: Vec<Queue>,
    exchanges: Vec<Exchange>,
    /// The queues that `subscribe` and `task` may still add handlers to.
    pub(super) subscriptions: Vec<(Queue, Handlers<M>)>,
    scope: RouterScope,
    mode: PhantomData<fn(M)>,
}

struct RouteEntry {
    queue: Queue,
    handler_chain: Box<dyn ErasedHandler>,
    check: CheckFn,
    /// The settings inherited so far from the routers that contained this route.
    scope: RouterScope,
}

/// The settings that a router applies to all of its routes.
#[derive(Clone, Default)]
pub(crate) struct RouterScope {
    states: StateMap,
    layers: Vec<LayerFn>,
    checks: Vec<CheckFn>,
    transforms: Transforms,
    observers: Vec<Observer>,
    may_wait: bool,
}

/// State values, looked up by type. The first value of a type takes precedence.
#[derive(Clone, Default)]
pub(crate) struct StateMap(Vec<Arc<dyn Any + Send + Sync>>);

impl StateMap {
    /// Adds `value` with the lowest precedence.
    pub fn push<T: Any + Send + Sync>(&mut self, value: T) {
        self.0.push(Arc::new(value));
    }

    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.iter().find_map(|state| state.downcast_ref())
    }

    /// Returns every value of type `T`, in order of precedence.
    pub fn get_all<T: Any>(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|state| state.downcast_ref())
    }
}

/// A validated router.
pub(crate) struct BuiltRouter {
    pub topology: Topology,
    /// The declarations from [`Router::declare`].
    pub unrouted_declarations: Vec<Declaration>,
    pub routes: Vec<BuiltRoute>,
    /// The outermost router's settings, which apply to the routes that are added later.
    pub scope: RouterScope,
    /// The outermost router's transforms, which the broker's publisher applies.
    pub transforms: Transforms,
}

pub(crate) struct BuiltRoute {
    pub plan: RoutePlan,
    pub handler_chain: Box<dyn ErasedHandler>,
    pub states: StateMap,
    pub observers: Vec<Observer>,
    pub may_wait: bool,
    /// What the route would declare if it were the only one.
    pub topology: Topology,
}

impl BuiltRoute {
    /// Whether the route cannot run inline.
    pub fn requires_workers(&self) -> bool {
        self.plan.concurrency > 1 || self.may_wait || self.plan.is_partitioned()
    }
}

/// A [`Queue`] or an [`Exchange`], for [`Router::declare`]. This trait is sealed.
pub trait Declare: Sealed {
    #[doc(hidden)]
    fn add_to<M>(self, router: &mut Router<M>);
}

impl Sealed for Queue {}
impl Sealed for Exchange {}

impl Declare for Queue {
    fn add_to<M>(self, router: &mut Router<M>) {
        router.queues.push(self);
    }
}

impl Declare for Exchange {
    fn add_to<M>(self, router: &mut Router<M>) {
        router.exchanges.push(self);
    }
}

impl<M> Default for Router<M> {
    fn default() -> Self {
        Self {
            routes: Vec::new(),
            queues: Vec::new(),
            exchanges: Vec::new(),
            subscriptions: Vec::new(),
            scope: RouterScope::default(),
            mode: PhantomData,
        }
    }
}

impl<M: 'static> Router<M> {
    /// Creates an empty router.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares `queue`, consumes from it, and passes each message to `handler`.
    #[doc(alias("consume", "basic_consume"))]
    pub fn route<H, A>(self, queue: Queue, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        self.add_route(
            queue,
            Box::new(HandlerAdapter::<H, M, A>(handler, PhantomData)),
            Arc::new(A::check),
        )
    }

    /// Declares `queue`, consumes from it, and passes each message to the first of `handlers` that
    /// matches.
    pub fn dispatch(self, queue: Queue, handlers: Handlers<M>) -> Self {
        let handlers = Arc::new(handlers);
        self.add_route(
            queue,
            Box::new(handlers.clone()),
            Arc::new(move |validator| handlers.check(validator)),
        )
    }

    pub(crate) fn add_route(
        mut self,
        queue: Queue,
        handler_chain: Box<dyn ErasedHandler>,
        check: CheckFn,
    ) -> Self {
        self.routes.push(RouteEntry { queue, handler_chain, check, scope: RouterScope::default() });
        self
    }

    /// Declares an exchange, or a queue that this service does not consume.
    #[doc(alias("queue_declare", "exchange_declare"))]
    pub fn declare(mut self, item: impl Declare) -> Self {
        item.add_to(&mut self);
        self
    }

    /// Makes `value` available to the [`State<T>`](super::State) extractor. Replaces any earlier
    /// value of the same type.
    #[doc(alias = "with_state")]
    pub fn state<T: Any + Send + Sync>(mut self, value: T) -> Self {
        self.scope.states.0.insert(0, Arc::new(value));
        self
    }

    /// Adds a value that any state of the same type takes precedence over.
    #[cfg(feature = "outbox")]
    pub(crate) fn add_default_state(&mut self, value: Arc<dyn Any + Send + Sync>) {
        self.scope.states.0.push(value);
    }

    /// Like [`state`](Self::state), but also overrides the state of merged and nested routers. Use
    /// it to substitute a fake in a test.
    pub fn replace_state<T: Any + Send + Sync>(mut self, value: T) -> Self {
        for entry in &mut self.routes {
            entry.scope.states.0.retain(|state| !state.is::<T>());
        }
        self.state(value)
    }

    /// Wraps every handler in `middleware`. The first middleware added is the outermost.
    #[doc(alias = "middleware")]
    pub fn layer<L: Middleware>(mut self, middleware: L) -> Self {
        let middleware = Arc::new(middleware);
        let checked_middleware = middleware.clone();
        self.scope.checks.push(Arc::new(move |validator| checked_middleware.check(validator)));
        self.scope
            .layers
            .push(Arc::new(move |inner| Box::new(MiddlewareAdapter(middleware.clone(), inner))));
        self.scope.may_wait |= L::WAITS;
        self
    }

    /// Applies `transform` to the messages that handlers publish, and undoes it on the messages
    /// that they receive. The outermost router's transforms also apply to the broker's publisher.
    ///
    /// Transforms are applied in the order they are added, those of a nested router first.
    pub fn transform(mut self, transform: impl Transform) -> Self {
        self.scope.transforms = self.scope.transforms.then(&Transforms::from_transform(transform));
        self
    }

    /// Calls `observer` with the settlement of each delivery. `observer` may run on the broker's
    /// own thread, so it must not block.
    pub fn observe(mut self, observer: impl Fn(Settled<'_>) + Send + Sync + 'static) -> Self {
        self.scope.observers.push(Arc::new(observer));
        self
    }

    /// Adds the routes of `other`. Those routes keep their own state and middleware, and this
    /// router's middleware wraps theirs.
    pub fn merge(mut self, mut other: Self) -> Self {
        other.apply_scope_to_routes();
        self.routes.append(&mut other.routes);
        self.queues.append(&mut other.queues);
        self.exchanges.append(&mut other.exchanges);
        self
    }

    /// Like [`merge`](Self::merge), but renames each queue that `other` declares to `prefix.name`.
    pub fn nest(self, prefix: &str, mut other: Self) -> Self {
        other.add_subscription_routes();
        let routed_queues = other.routes.iter_mut().map(|entry| &mut entry.queue);
        for queue in routed_queues.chain(&mut other.queues) {
            queue.add_name_prefix(prefix);
        }
        self.merge(other)
    }

    /// Validates the router and returns the topology that it would declare, without connecting.
    ///
    /// # Errors
    /// Returns the same [`TopologyError::Invalid`] that startup would return.
    pub fn topology(self) -> Result<Topology, TopologyError> {
        self.build().map(|built| built.topology)
    }

    /// Builds the router as if it were merged into one with the settings `scope`.
    pub(crate) fn build_within(self, scope: &RouterScope) -> Result<BuiltRouter, TopologyError> {
        Self { scope: scope.clone(), ..Self::new() }.merge(self).build()
    }

    pub(crate) fn build(mut self) -> Result<BuiltRouter, TopologyError> {
        let scope = self.scope.clone();
        let transforms = scope.transforms.clone();
        self.apply_scope_to_routes();
        let mut planner = Planner::default();
        let mut routed_queue_names = BTreeSet::new();
        self.exchanges.iter().try_for_each(|exchange| planner.plan_exchange(exchange))?;
        self.queues.iter().try_for_each(|queue| planner.plan_unconsumed_queue(queue))?;
        let unrouted_declarations = planner.clone().finish().declarations;
        let build_route = |RouteEntry { mut queue, handler_chain, check, scope }| {
            let RouterScope { mut states, checks, transforms, observers, may_wait, .. } = scope;
            let mut validator = RouteValidator::new(&queue, &states);
            check(&mut validator);
            for check in &checks {
                check(&mut validator);
            }
            if !queue.name().is_empty() && !routed_queue_names.insert(queue.name.clone()) {
                validator.reject_route("the queue has two handlers, which would compete for its messages; combine them with `Router::dispatch`");
            }
            match (validator.acker_count, queue.ack) {
                (0, AckPolicy::Manual) => {
                    validator.reject_route("with `AckPolicy::Manual`, the handler must take an `Acker`")
                }
                (0, _) | (1, AckPolicy::Auto | AckPolicy::Manual) => {}
                (1, _) => validator.reject_route("the handler takes an `Acker`, which requires `AckPolicy::Manual` or the default policy"),
                _ => validator.reject_route("the handler takes more than one `Acker`"),
            }
            if validator.inbox.is_some() && validator.has_acker() {
                validator.reject_route("an `InboxTransaction` must commit before the ack, so its handler cannot take an `Acker`");
            }
            let RouteValidator { error, inbox, acker_count, is_cancellable, .. } = validator;
            if let Some(error) = error {
                return Err(TopologyError::invalid(&queue.describe(), error));
            }
            if acker_count == 1 {
                queue.ack = AckPolicy::Manual;
            }
            let handler_chain = if transforms.is_empty() {
                handler_chain
            } else {
                Box::new(UndoTransforms(handler_chain))
            };
            let plan = RoutePlan { transforms, is_cancellable, ..planner.plan_route(&queue)? };
            let has_inbox = inbox.is_some();
            if let Some(inbox) = inbox.filter(|_| plan.offset_queue.is_some()) {
                states.0.push(Arc::new(StreamProgress::new(inbox)));
            }
            let mut route_planner = Planner::default();
            route_planner.plan_route(&queue)?;
            Ok(BuiltRoute {
                topology: route_planner.finish(),
                may_wait: may_wait || has_inbox || is_cancellable || plan.retry.is_in_place,
                plan,
                handler_chain,
                states,
                observers,
            })
        };
        let routes = self.routes.into_iter().map(build_route).collect::<Result<_, _>>()?;
        let topology = planner.finish();
        check_exchange_types(&topology)?;
        Ok(BuiltRouter { topology, unrouted_declarations, routes, scope, transforms })
    }

    fn add_subscription_routes(&mut self) {
        for (queue, handlers) in std::mem::take(&mut self.subscriptions) {
            *self = std::mem::take(self).dispatch(queue, handlers);
        }
    }

    /// Moves this router's state, middleware, transforms and observers into each of its routes.
    fn apply_scope_to_routes(&mut self) {
        self.add_subscription_routes();
        let scope = std::mem::take(&mut self.scope);
        let apply_scope = |mut entry: RouteEntry| {
            // The last router to insert this is the outermost, and its value takes precedence.
            if !entry.scope.transforms.is_empty() {
                let nested_transforms = NestedTransforms(entry.scope.transforms.clone());
                entry.scope.states.0.insert(0, Arc::new(nested_transforms));
            }
            entry.handler_chain =
                scope.layers.iter().rev().fold(entry.handler_chain, |inner, wrap| wrap(inner));
            entry.scope.states.0.extend_from_slice(&scope.states.0);
            entry.scope.observers.extend_from_slice(&scope.observers);
            entry.scope.checks.extend_from_slice(&scope.checks);
            entry.scope.transforms = entry.scope.transforms.then(&scope.transforms);
            entry.scope.may_wait |= scope.may_wait;
            entry
        };
        self.routes = self.routes.drain(..).map(apply_scope).collect();
    }
}

impl<M> fmt::Debug for Router<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routes: Vec<_> = self.routes.iter().map(|entry| entry.queue.name()).collect();
        f.debug_struct("Router").field("routes", &routes).finish_non_exhaustive()
    }
}
