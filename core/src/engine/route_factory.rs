//! Creates the routes of one service, at start and while it runs.

use super::{
    Handle,
    inline_job::{InlineState, ServiceRoutes},
    managed_route::ManagedRoute,
    route::Route,
    work_queue::WorkQueue,
    workers::Worker,
};
use crate::{
    Context, Failure, FromMessage, RuntimeHandle,
    pipeline::{BuiltRoute, RouterScope},
    publish::PublishClient,
    status::SharedConsumerStatus,
    telemetry::RouteMetrics,
};
use std::{sync::Arc, time::Duration};

pub(super) struct RouteFactory {
    pub handle: Handle,
    /// The settings of the router that the service was started with.
    pub scope: RouterScope,
    /// The handlers' client, without transforms.
    pub publisher: PublishClient,
    pub internal_publisher: PublishClient,
    pub io_timeout: Duration,
    pub service_routes: ServiceRoutes,
    pub next_subscription_id: usize,
}

/// The state value behind the [`Handle`] extractor. The type is private, so it does not shadow a
/// `State<Handle>`.
struct BrokerHandle(Handle);

/// Extracts the handle of the broker that runs the handler.
#[diagnostic::do_not_recommend]
impl<M> FromMessage<M> for Handle {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let handle = cx.state::<BrokerHandle>().map(|state| state.0.clone());
        handle.ok_or_else(|| Failure::permanent("the route is not running on a broker"))
    }
}

impl RouteFactory {
    pub fn create_route(&mut self, built_route: BuiltRoute, is_inline: bool) -> ManagedRoute {
        let BuiltRoute { plan, handler_chain, mut states, observers, topology, .. } = built_route;
        let Handle { runtime, command_queue, .. } = &self.handle;
        states.push(BrokerHandle(self.handle.clone()));
        let consumer_status = Arc::new(SharedConsumerStatus::new(
            plan.label(),
            plan.concurrency,
            is_inline,
            runtime.now(),
        ));
        let inline_worker =
            Worker { index: 0, handler_start_time: consumer_status.get_handler_start_time(0) };
        let first_subscription_id = self.next_subscription_id;
        self.next_subscription_id += plan.count_queues();
        let route = Arc::new(Route {
            consumer_status,
            metrics: RouteMetrics::new(plan.label()),
            work_queue: WorkQueue::new(plan.count_queues(), plan.concurrency),
            inline_state: InlineState::new(self.service_routes.clone(), inline_worker),
            runtime: runtime.clone(),
            runtime_handle: RuntimeHandle::new(runtime.clone()),
            publisher: self.publisher.with_transforms(plan.transforms.clone()),
            internal_publisher: self.internal_publisher.clone(),
            command_queue: command_queue.clone(),
            io_timeout: self.io_timeout,
            plan,
            handler_chain,
            states,
            observers,
        });
        let mut service_routes = self.service_routes.lock();
        service_routes.retain(|route| route.strong_count() > 0);
        service_routes.push(Arc::downgrade(&route));
        ManagedRoute::new(route, first_subscription_id..self.next_subscription_id, topology)
    }
}
