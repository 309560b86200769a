//! Runs a job on the owner thread, which also polls the engine.

use super::{
    JobResult,
    command::EngineCommand,
    route::Route,
    work_queue::Job,
    workers::{RouteScope, Worker},
};
use crate::{
    CallError,
    message::{PropertyIndex, peek_property},
    publish::{InlineServer, InlineServerScope, RequestAddress},
    runtime::BoxFuture,
};
use parking_lot::Mutex;
use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

/// A job for the driver to run on the owner thread.
pub struct InlineJob(pub(super) Arc<Route>, pub(super) Job);

/// Every route of one service.
pub(super) type ServiceRoutes = Arc<Mutex<Vec<Weak<Route>>>>;

/// The state that lets an inline route serve an RPC request made by another inline handler.
pub(super) struct InlineState {
    routes: ServiceRoutes,
    worker: Worker,
    is_running: AtomicBool,
}

impl InlineState {
    pub fn new(routes: ServiceRoutes, worker: Worker) -> Self {
        Self { routes, worker, is_running: AtomicBool::new(false) }
    }
}

impl InlineJob {
    /// Runs the middleware and the handler. Pass the result to
    /// [`ConsumerEngine::complete_inline_job`](super::ConsumerEngine::complete_inline_job).
    pub async fn run(&mut self) -> JobResult {
        let Self(route, job) = self;
        route.inline_state.is_running.store(true, Relaxed);
        let mut pipeline = pin!(route.process_job(&route.inline_state.worker, job));
        let job_result = poll_fn(|cx| {
            let _scope = InlineServerScope::enter(route.clone());
            let _route_scope = RouteScope::enter(route);
            pipeline.as_mut().poll(cx)
        })
        .await;
        route.inline_state.is_running.store(false, Relaxed);
        job_result
    }
}

impl Route {
    fn list_service_routes(&self) -> impl Iterator<Item = Arc<Self>> {
        let routes = self.inline_state.routes.lock();
        Vec::from_iter(routes.iter().filter_map(Weak::upgrade)).into_iter()
    }

    fn is_running_inline(&self) -> bool {
        self.inline_state.is_running.load(Relaxed)
    }
}

impl InlineServer for Route {
    fn check_request(&self, request: &RequestAddress<'_>) -> Result<(), CallError> {
        // Through any other exchange, another service may receive the request too.
        let is_own_queue =
            |route: Arc<Self>| route.is_running_inline() && route.plan.queue == request.routing_key;
        if request.exchange.is_empty() && self.list_service_routes().any(is_own_queue) {
            return Err(CallError::Deadlock { queue: request.routing_key.to_owned() });
        }
        Ok(())
    }

    fn poll_job(
        &self,
        request: &RequestAddress<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<BoxFuture<'static, ()>> {
        let is_request = |job: &Job| {
            peek_property(job.message.encoded_properties(), PropertyIndex::CorrelationId)
                == Some(request.correlation_id)
        };
        for route in self.list_service_routes().filter(|route| !route.is_running_inline()) {
            // The bindings of an existing queue are unknown, so its deliveries are checked too.
            let is_bound = route.plan.is_routed_to_queue(request.exchange, request.routing_key);
            if let Some(job) =
                route.work_queue.pop_if_any(|job| is_bound || is_request(job), cx.waker())
            {
                return Poll::Ready(Box::pin(async move {
                    let job_result = InlineJob(route.clone(), job).run().await;
                    route.command_queue.push(EngineCommand::JobCompleted(job_result));
                }));
            }
        }
        Poll::Pending
    }
}
