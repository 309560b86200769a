//! The methods of [`Handle`] that change one route, and their result, [`RouteChange`].

use super::{
    Handle,
    command::{EngineCommand, RouteAction, RouteCommand, RouteResultSender},
    workers::RouteAddress,
};
use crate::{
    RouteChangeError, Router, TopologyError,
    limits::MAX_TIMEOUT,
    pipeline::RouterScope,
    runtime::{BoxFuture, Runtime},
};
use futures_channel::oneshot;
use std::{
    any::TypeId,
    fmt,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

/// How much longer than the engine a caller waits, so that it receives the engine's result.
const RESULT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The pending result of a change to a broker's routes. Any thread may [`wait`](Self::wait) for it,
/// and on an `AsyncBroker` any task may `.await` it. Dropping it does not cancel the change; a
/// failure is then only logged.
///
/// A handler cannot wait for its own end. If it changes its own route, the result is therefore
/// `Ok` as soon as the broker has accepted the change.
#[must_use = "the change can fail; call `wait`, or `.await` it"]
pub struct RouteChange {
    result_receiver: oneshot::Receiver<Result<(), RouteChangeError>>,
    runtime: Arc<dyn Runtime>,
    requested_at: Instant,
    timeout: Duration,
}

impl Handle {
    /// Declares the topology of `router` and starts its routes. They get the state, middleware,
    /// transforms and observers of the running router, as with [`Router::merge`].
    ///
    /// The result is `Ok` once every route is subscribed. If one fails, none is added, and the
    /// running routes are unaffected. The timeout is `Config::start_timeout`. If one of the queues
    /// has a route that is being removed, the addition waits for that removal.
    #[doc(alias("add_route", "dynamic consumer"))]
    pub fn add_routes<M: 'static>(&self, router: Router<M>) -> RouteChange {
        let is_same_mode = TypeId::of::<M>() == self.router_mode;
        let build_router = Box::new(move |scope: &RouterScope| {
            if !is_same_mode {
                let problem = "its mode (`Blocking` or `Async`) differs from the running router's";
                return Err(TopologyError::invalid("the added router", problem));
            }
            router.build_within(scope)
        });
        self.request_change(self.start_timeout, |deadline, result_sender| {
            let caller = RouteAddress::get_current();
            EngineCommand::AddRoutes { build_router, caller, deadline, result_sender }
        })
    }

    /// Drains the route of `queue` as a graceful shutdown does, and removes it. Its topology stays
    /// on the broker, except an exclusive queue, and is no longer redeclared.
    #[doc(alias("unsubscribe", "basic.cancel"))]
    pub fn remove_route(&self, queue: &str) -> RouteChange {
        self.change_route(queue, RouteAction::Remove, self.drain_timeout)
    }

    /// Requeues the unstarted deliveries of the route of `queue`, and waits up to the drain timeout
    /// for its running handlers. Unlike [`pause`](Self::pause), it leaves the broker ready.
    pub fn pause_route(&self, queue: &str) -> RouteChange {
        self.change_route(queue, RouteAction::Pause, self.drain_timeout)
    }

    /// Consumes `queue` again after [`pause_route`](Self::pause_route). The result is `Ok` once the
    /// route is subscribed, or at once if the whole broker is paused.
    pub fn resume_route(&self, queue: &str) -> RouteChange {
        self.change_route(queue, RouteAction::Resume, self.start_timeout)
    }

    /// Changes the [`concurrency`](crate::Queue::concurrency) of the route of `queue`, and
    /// interrupts no handler. The result is `Ok` once at most `handler_count` handlers are running.
    pub fn set_concurrency(&self, queue: &str, handler_count: usize) -> RouteChange {
        self.change_route(queue, RouteAction::SetConcurrency(handler_count), self.drain_timeout)
    }

    fn change_route(&self, queue: &str, action: RouteAction, timeout: Duration) -> RouteChange {
        self.request_change(timeout, |deadline, result_sender| {
            EngineCommand::ChangeRoute(Box::new(RouteCommand {
                queue: queue.into(),
                action,
                caller: RouteAddress::get_current(),
                deadline,
                result_sender,
            }))
        })
    }

    fn request_change(
        &self,
        timeout: Duration,
        create_command: impl FnOnce(Instant, RouteResultSender) -> EngineCommand,
    ) -> RouteChange {
        let (sender, result_receiver) = oneshot::channel();
        let requested_at = self.runtime.now();
        let result_sender = RouteResultSender { sender, timeout };
        self.command_queue.push(create_command(requested_at + timeout, result_sender));
        RouteChange {
            result_receiver,
            runtime: self.runtime.clone(),
            requested_at,
            timeout: timeout + RESULT_GRACE_PERIOD,
        }
    }
}

impl RouteChange {
    /// Sets how long after the request the wait ends with [`RouteChangeError::TimedOut`]. The
    /// default is one second more than the timeout of the change itself.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Blocks until the change has completed. On the owner thread of a `SyncBroker`, the connection
    /// is serviced meanwhile.
    ///
    /// # Panics
    /// If an async task of an `AsyncBroker`'s runtime calls it. Use `.await` there.
    pub fn wait(self) -> Result<(), RouteChangeError> {
        let runtime = self.runtime.clone();
        let mut result = Err(RouteChangeError::Stopped);
        runtime.wait_for_engine(pin!(async { result = self.await }));
        result
    }
}

impl IntoFuture for RouteChange {
    type Output = Result<(), RouteChangeError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { result_receiver, runtime, requested_at, timeout } = self;
        Box::pin(async move {
            match runtime.timeout_at(requested_at + timeout, result_receiver).await {
                Some(result) => result.unwrap_or(Err(RouteChangeError::Stopped)),
                None => Err(RouteChangeError::TimedOut { timeout }),
            }
        })
    }
}

impl fmt::Debug for RouteChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteChange").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
