//! Adds routes to the running engine, passes commands to them, and drops the removed ones.

use super::{ConsumerEngine, lifecycle::LifecycleState};
use crate::{
    ConnectionError, Declaration, RouteChangeError, Topology, TopologyError,
    engine::{
        command::{BuildRouter, RouteCommand, RouteResultSender},
        declarer::TopologyDeclarer,
        managed_route::{ManagedRoute, RouteStage, is_subscribing, zip_subscriptions},
        stall_monitor::StallMonitor,
        subscription::Subscription,
        workers::RouteAddress,
    },
    pipeline::{BuiltRoute, BuiltRouter},
    protocol::Event,
};
use std::{ops::Range, sync::Arc, time::Instant};

/// One call of `Handle::add_routes`, which succeeds or fails as a whole.
pub(super) struct Addition {
    subscription_ids: Range<usize>,
    /// `None` once the topology is declared.
    declaration: Option<PendingDeclaration>,
    /// `None` once it has passed. From then on a transient error fails the addition too.
    deadline: Option<Instant>,
    /// Set while the routes of a failed addition are being removed.
    error: Option<RouteChangeError>,
    result_sender: RouteResultSender,
}

struct PendingDeclaration {
    declarer: TopologyDeclarer,
    topology: Topology,
    /// Empty if the router has routes, which then own these declarations.
    unrouted_declarations: Vec<Declaration>,
    /// The first subscription id of each route that consumes one of the added queues and is being
    /// removed. The declaration starts once this is empty.
    replaced_route_ids: Vec<usize>,
}

impl Addition {
    fn includes(&self, route: &ManagedRoute) -> bool {
        self.subscription_ids.contains(&route.subscription_ids.start)
    }
}

impl ConsumerEngine {
    /// Returns the index in `subscriptions`, or `None` if the route has been removed.
    pub(in crate::engine) fn find_subscription(&self, id: usize) -> Option<usize> {
        if self.subscriptions.get(id).is_some_and(|subscription| subscription.id == id) {
            return Some(id);
        }
        self.subscriptions.binary_search_by_key(&id, |subscription| subscription.id).ok()
    }

    pub(super) fn install_route(
        &mut self,
        built_route: BuiltRoute,
        stage: RouteStage,
        now: Instant,
    ) -> &mut ManagedRoute {
        self.requires_workers |= built_route.requires_workers();
        let mut route = self.route_factory.create_route(built_route, self.is_inline);
        route.stage = stage;
        for (partition_index, id) in route.subscription_ids.clone().enumerate() {
            let mut subscription = Subscription::new(id, partition_index, route.route.clone(), now);
            if stage == RouteStage::Declaring {
                subscription.required_topology_pass = 0;
            }
            self.subscriptions.push(subscription);
            self.stall_monitors.push(StallMonitor::default());
            self.inline_scheduler.add_route();
        }
        self.routes.push_mut(route)
    }

    pub(super) fn report_routes(&self) {
        let established = self.routes.iter().filter(|route| route.stage == RouteStage::Established);
        let consumers: Vec<_> =
            established.map(|route| route.route.consumer_status.clone()).collect();
        self.status.update(|inner| inner.consumers.clone_from(&consumers));
    }

    pub(super) fn change_route(&mut self, command: RouteCommand) {
        if self.is_stopping() {
            return command.result_sender.send(Err(RouteChangeError::Stopped));
        }
        let has_name = |route: &ManagedRoute, subscription: &Subscription| {
            let declared_name = &route.route.plan.queue;
            let name = if declared_name.is_empty() {
                subscription.get_queue_name()
            } else {
                declared_name
            };
            !name.is_empty() && *name == command.queue
        };
        // A route that is being removed precedes its replacement.
        let found = zip_subscriptions(&mut self.routes, &mut self.subscriptions)
            .filter(|(route, subscriptions)| has_name(route, &subscriptions[0]))
            .last();
        let Some((route, subscriptions)) = found else {
            let error = RouteChangeError::NotFound { queue: command.queue };
            return command.result_sender.send(Err(error));
        };
        route.apply_command(command, subscriptions);
        self.requires_workers |= route.requires_workers();
    }

    pub(super) fn begin_addition(
        &mut self,
        build_router: BuildRouter,
        caller: Option<RouteAddress>,
        deadline: Instant,
        mut result_sender: RouteResultSender,
        now: Instant,
    ) {
        let BuiltRouter { topology, mut unrouted_declarations, routes, .. } =
            match self.build_added_router(build_router) {
                Ok(built_router) => built_router,
                Err(error) => return result_sender.send(Err(error)),
            };
        let mut replaced_route_ids = Vec::new();
        for route in self.iter_routes_with_same_queue(&routes) {
            replaced_route_ids.push(route.subscription_ids.start);
            if caller == Some(RouteAddress::new(&route.route)) {
                // The removal waits for the calling handler.
                result_sender.send_accepted();
            }
        }
        let router_topology = (!routes.is_empty())
            .then(|| Arc::new(Topology::from_iter(std::mem::take(&mut unrouted_declarations))));
        let first_id = self.route_factory.next_subscription_id;
        for built_route in routes {
            let route = self.install_route(built_route, RouteStage::Declaring, now);
            route.router_topology.clone_from(&router_topology);
        }
        let mut declarer = TopologyDeclarer::new(self.declarer.mode, self.runtime.random(), now);
        declarer.restart_pass(now);
        self.additions.push(Addition {
            subscription_ids: first_id..self.route_factory.next_subscription_id,
            declaration: Some(PendingDeclaration {
                declarer,
                topology,
                unrouted_declarations,
                replaced_route_ids,
            }),
            deadline: Some(deadline),
            error: None,
            result_sender,
        });
    }

    fn build_added_router(
        &self,
        build_router: BuildRouter,
    ) -> Result<BuiltRouter, RouteChangeError> {
        if self.is_stopping() {
            return Err(RouteChangeError::Stopped);
        }
        let built_router = build_router(&self.route_factory.scope)?;
        let duplicate = self
            .iter_routes_with_same_queue(&built_router.routes)
            .find(|route| !route.is_being_removed());
        match duplicate.map(|route| route.route.plan.queue.to_string()) {
            Some(queue) => Err(RouteChangeError::AlreadyExists { queue }),
            None => Ok(built_router),
        }
    }

    fn iter_routes_with_same_queue(
        &self,
        added_routes: &[BuiltRoute],
    ) -> impl Iterator<Item = &ManagedRoute> {
        self.routes.iter().filter(move |route| {
            let queue = &route.route.plan.queue;
            !queue.is_empty() && added_routes.iter().any(|added| added.plan.queue == *queue)
        })
    }

    /// Returns the index of the addition that may declare. Additions declare one at a time, so that
    /// many of them cannot exhaust the channels or `io_timeout`.
    fn find_declaring_addition(&self) -> Option<usize> {
        let find_index = |predicate: fn(&PendingDeclaration) -> bool| {
            self.additions
                .iter()
                .position(|entry| entry.declaration.as_ref().is_some_and(predicate))
        };
        find_index(|pending| pending.declarer.is_running())
            .or_else(|| find_index(|pending| pending.replaced_route_ids.is_empty()))
    }

    fn find_active_declarer(&mut self) -> Option<(usize, &mut TopologyDeclarer)> {
        let index = self.find_declaring_addition()?;
        Some((index, &mut self.additions[index].declaration.as_mut()?.declarer))
    }

    pub(super) fn handle_addition_event(&mut self, event: Event, now: Instant) {
        if let Some((index, declarer)) = self.find_active_declarer()
            && let Some(error) = declarer.handle_event(event, now)
            && !declarer.is_running()
            && self.additions[index].deadline.is_none()
        {
            self.fail_addition(index, error.into(), now);
        }
    }

    /// Restarts the interrupted declaration, unless it is the cause of the connection loss.
    pub(super) fn handle_addition_connection_loss(
        &mut self,
        cause: &ConnectionError,
        now: Instant,
    ) {
        let Some((index, declarer)) = self.find_active_declarer() else { return };
        let error = declarer.explain_connection_loss(cause);
        declarer.restart_pass(now);
        if let Some(error) = error {
            self.fail_addition(index, error.into(), now);
        }
    }

    /// Fails the addition that includes the subscription, unless `error` can still be retried.
    /// Returns whether there is such an addition.
    pub(super) fn handle_addition_error(
        &mut self,
        subscription_id: usize,
        error: &TopologyError,
        now: Instant,
    ) -> bool {
        let mut id_ranges = self.additions.iter().map(|addition| &addition.subscription_ids);
        let Some(index) = id_ranges.position(|ids| ids.contains(&subscription_id)) else {
            return false;
        };
        if !error.is_transient() || self.additions[index].deadline.is_none() {
            self.fail_addition(index, error.clone().into(), now);
        }
        true
    }

    fn fail_addition(&mut self, index: usize, error: RouteChangeError, now: Instant) {
        let addition = &mut self.additions[index];
        addition.declaration = None;
        addition.deadline = None;
        addition.error.get_or_insert(error);
        for route in self.routes.iter_mut().filter(|route| addition.includes(route)) {
            route.stage = RouteStage::Subscribing;
            route.begin_removal(now + self.route_factory.handle.drain_timeout);
        }
    }

    /// Declares the topologies of the additions. Call before the routes advance.
    pub(super) fn advance_additions(&mut self, now: Instant) {
        if self.is_stopping() {
            // Dropping a result sender reports `RouteChangeError::Stopped`.
            return self.additions.clear();
        }
        for index in 0..self.additions.len() {
            let addition = &mut self.additions[index];
            addition.deadline.take_if(|deadline| *deadline <= now);
            if addition.deadline.is_none() && !self.connection.is_connected() {
                let timeout = addition.result_sender.timeout;
                self.fail_addition(index, RouteChangeError::Disconnected { timeout }, now);
            }
        }
        while self.connection.is_connected()
            && let Some(index) = self.find_declaring_addition()
            && let Some(declaration) = self.additions[index].declaration.take_if(|pending| {
                pending.declarer.advance(&pending.topology, &mut self.connection, now)
            })
        {
            if let Some(error) = declaration.declarer.error {
                self.fail_addition(index, error.into(), now);
                continue;
            }
            self.registry.add(declaration.topology, declaration.unrouted_declarations);
            let addition = &self.additions[index];
            for route in self.routes.iter_mut().filter(|route| addition.includes(route)) {
                route.stage = RouteStage::Subscribing;
            }
        }
    }

    /// Drops the removed routes, and resolves the finished additions. Call after the routes advance.
    pub(super) fn finish_route_changes(&mut self) {
        while let Some(index) = self.routes.iter().position(ManagedRoute::is_removed) {
            self.drop_route(index);
        }
        let is_finished = |addition: &mut Addition| match addition.error {
            Some(_) => !self.routes.iter().any(|route| addition.includes(route)),
            None => {
                let ids = &addition.subscription_ids;
                let subscriptions = self.subscriptions.iter();
                addition.declaration.is_none()
                    && !is_subscribing(subscriptions.filter(|entry| ids.contains(&entry.id)))
            }
        };
        for addition in Vec::from_iter(self.additions.extract_if(.., is_finished)) {
            for route in self.routes.iter_mut().filter(|route| addition.includes(route)) {
                route.stage = RouteStage::Established;
                tracing::info!(queue = route.route.plan.label(), "added a route");
            }
            self.report_routes();
            addition.result_sender.send(addition.error.map_or(Ok(()), Err));
        }
    }

    fn drop_route(&mut self, route_index: usize) {
        let route = self.routes.remove(route_index);
        let ids = route.subscription_ids.clone();
        let start = self.subscriptions.partition_point(|subscription| subscription.id < ids.start);
        let indexes = start..start + ids.len();
        self.subscriptions.drain(indexes.clone());
        self.stall_monitors.drain(indexes.clone());
        self.inline_scheduler.remove_routes(indexes);
        self.pending_failures.remove_subscriptions(&ids);
        for topology in route.iter_topologies() {
            let remaining_topologies = self.routes.iter().flat_map(ManagedRoute::iter_topologies);
            let removed_declarations = self.registry.remove(topology, remaining_topologies);
            self.declarer
                .skip_declarations(|declaration| removed_declarations.contains(declaration));
        }
        for pending in self.additions.iter_mut().filter_map(|entry| entry.declaration.as_mut()) {
            pending.replaced_route_ids.retain(|id| *id != ids.start);
        }
        self.report_routes();
        route.finish_removal();
    }

    pub(super) fn poll_addition_timeout(&self) -> Option<Instant> {
        let index = self.find_declaring_addition().filter(|_| self.connection.is_connected());
        let active = index.and_then(|index| self.additions[index].declaration.as_ref());
        let retry_at = active.and_then(|pending| pending.declarer.poll_timeout());
        self.additions.iter().filter_map(|addition| addition.deadline).chain(retry_at).min()
    }

    fn is_stopping(&self) -> bool {
        !matches!(self.lifecycle, LifecycleState::Starting { .. } | LifecycleState::Running)
    }
}
