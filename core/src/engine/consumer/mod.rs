//! [`ConsumerEngine`]: dispatches transport events and engine commands to its components.

mod inline;
mod lifecycle;
mod routes;

use super::{
    ExecutionMode, Handle, JobResult,
    command::EngineCommand,
    declarer::TopologyDeclarer,
    inline_scheduler::InlineScheduler,
    managed_route::{ManagedRoute, PollContext, RouteStage, zip_subscriptions},
    pending_failures::PendingFailures,
    route_factory::RouteFactory,
    stall_monitor::{StallMonitor, update_route_stalls},
    subscription::{Subscription, TargetState},
    topology_registry::TopologyRegistry,
};
use crate::{
    AmqpError, Config, ConnectionState, ConsumerState, Error, Phase, Status, TopologyError,
    command_queue::CommandQueue,
    connection::{CLOSE_GRACE_PERIOD, ConnectionChange, ConnectionManager},
    pipeline::{BuiltRoute, BuiltRouter},
    protocol::{Command, Event, Generation},
    publish::PublishClient,
    runtime::Runtime,
    state_machine::StateMachine,
    status::{ConnectionRole, SharedConnectionStatus},
};
use lifecycle::LifecycleState;
use routes::Addition;
use std::{collections::VecDeque, sync::Arc, task::Waker, time::Instant};

/// The state machine of the consuming connection. It declares the topology, subscribes, settles
/// deliveries and drains.
pub struct ConsumerEngine {
    pub(super) connection: ConnectionManager,
    pub(super) declarer: TopologyDeclarer,
    /// In the order of their ids, which is also the order of `routes`.
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) pending_failures: PendingFailures,
    pub(super) runtime: Arc<dyn Runtime>,
    /// One for each of `subscriptions`.
    pub(super) stall_monitors: Vec<StallMonitor>,
    routes: Vec<ManagedRoute>,
    route_factory: RouteFactory,
    registry: TopologyRegistry,
    /// Oldest first.
    additions: Vec<Addition>,
    is_inline: bool,
    /// Whether a route cannot run inline. `is_inline` follows once no inline job is running.
    requires_workers: bool,
    is_inline_job_running: bool,
    /// The handlers' client, then the engine's client for republishes, which no handler can close.
    publishers: [PublishClient; 2],
    command_queue: CommandQueue<EngineCommand>,
    /// The batch taken from `command_queue`. It is a field so that its allocation is reused.
    command_buffer: VecDeque<EngineCommand>,
    status: Status,
    connection_status: Arc<SharedConnectionStatus>,
    is_paused: bool,
    inline_scheduler: InlineScheduler,
    lifecycle: LifecycleState,
    /// The cause of the shutdown, or `None` if it was requested through a `Handle`.
    fatal_error: Option<Error>,
}

impl ConsumerEngine {
    pub(super) fn new(
        config: &Config,
        built_router: BuiltRouter,
        route_factory: RouteFactory,
        execution_mode: ExecutionMode,
    ) -> Self {
        let BuiltRouter { topology, unrouted_declarations, routes, transforms, .. } = built_router;
        let Handle { command_queue, runtime, status, .. } = route_factory.handle.clone();
        let publisher = route_factory.publisher.with_transforms(transforms);
        let internal_publisher = route_factory.internal_publisher.clone();
        let now = runtime.now();
        let connection_status = Arc::new(SharedConnectionStatus::new(ConnectionRole::Consume, now));
        status.update(|inner| {
            inner.consuming = Some(connection_status.clone());
            inner.publishing = Some(publisher.connection_status());
        });
        let command_sender = command_queue.clone();
        internal_publisher.on_connected(move |result| {
            command_sender.push(EngineCommand::PublisherConnected(result))
        });
        let renewal_client = config.renew_queues.then(|| internal_publisher.clone());
        let mut engine = Self {
            connection: ConnectionManager::new(
                config,
                connection_status.clone(),
                runtime.random(),
                now,
            ),
            declarer: TopologyDeclarer::new(config.topology, runtime.random(), now),
            stall_monitors: Vec::new(),
            inline_scheduler: InlineScheduler::default(),
            subscriptions: Vec::new(),
            pending_failures: PendingFailures::new(
                internal_publisher.clone(),
                command_queue.clone(),
            ),
            runtime,
            routes: Vec::new(),
            route_factory,
            registry: TopologyRegistry::new(topology, unrouted_declarations, renewal_client, now),
            additions: Vec::new(),
            is_inline: execution_mode == ExecutionMode::InlineIfPossible
                && !routes.iter().any(BuiltRoute::requires_workers),
            requires_workers: false,
            is_inline_job_running: false,
            publishers: [publisher, internal_publisher],
            command_queue,
            command_buffer: VecDeque::new(),
            status,
            connection_status,
            is_paused: false,
            lifecycle: LifecycleState::Starting {
                deadline: now + config.start_timeout,
                is_publisher_connected: false,
                topology_pass: u64::MAX,
            },
            fatal_error: None,
        };
        for built_route in routes {
            engine.install_route(built_route, RouteStage::Established, now);
        }
        engine.report_routes();
        engine
    }

    /// Returns the client that handlers publish through.
    pub fn publisher(&self) -> PublishClient {
        self.publishers[0].clone()
    }

    /// Returns the result of startup, or `None` until it is known. A stop requested during startup
    /// is not an error.
    pub fn get_start_result(&self) -> Option<Result<(), Error>> {
        match (self.lifecycle, &self.fatal_error) {
            (LifecycleState::Stopped(_), Some(error)) => Some(Err(error.clone())),
            (LifecycleState::Starting { .. }, _) | (_, Some(_)) => None,
            _ => Some(Ok(())),
        }
    }

    /// Returns the result of the shutdown, or `None` until the engine has stopped.
    pub fn get_exit_result(&self) -> Option<Result<(), Error>> {
        let LifecycleState::Stopped(report) = self.lifecycle else { return None };
        Some(match &self.fatal_error {
            Some(error) => Err(error.clone()),
            None => report.into_result(),
        })
    }

    fn complete_job(&mut self, job_result: JobResult, now: Instant) {
        let Some(index) = self.find_subscription(job_result.delivery_id.route_index) else {
            return;
        };
        self.subscriptions[index].record_completion(&job_result, now);
        let JobResult { delivery_id, disposition, .. } = job_result;
        if let Some(disposition) = disposition {
            self.apply_disposition(delivery_id, disposition, None, now);
        }
    }

    fn process_commands(&mut self, waker: Option<&Waker>, now: Instant) {
        self.command_queue.take_batch(waker, &mut self.command_buffer);
        while let Some(command) = self.command_buffer.pop_front() {
            self.handle_command(command, now);
        }
    }

    fn handle_command(&mut self, command: EngineCommand, now: Instant) {
        match command {
            EngineCommand::JobCompleted(job_result) => self.complete_job(job_result, now),
            EngineCommand::Settle(delivery_id, disposition, result_sender) => {
                self.apply_disposition(delivery_id, disposition, result_sender, now);
            }
            EngineCommand::RepublishCompleted { failure_id, result } => {
                self.handle_republish_result(failure_id, result, now);
            }
            EngineCommand::Pause => self.is_paused = true,
            EngineCommand::Resume => self.is_paused = false,
            EngineCommand::AddRoutes { build_router, caller, deadline, result_sender } => {
                self.begin_addition(build_router, caller, deadline, result_sender, now);
            }
            EngineCommand::ChangeRoute(command) => self.change_route(*command),
            EngineCommand::Stop { deadline } => self.begin_shutdown(deadline),
            EngineCommand::PublisherConnected(Ok(())) => {
                if let LifecycleState::Starting { is_publisher_connected, .. } = &mut self.lifecycle
                {
                    *is_publisher_connected = true;
                }
            }
            EngineCommand::PublisherConnected(Err(error)) => self.shut_down_with_error(error, now),
            EngineCommand::PublisherClosed { unconfirmed_count } => {
                if let LifecycleState::Closing { report, pending_close_count, .. } =
                    &mut self.lifecycle
                {
                    report.unconfirmed += unconfirmed_count;
                    *pending_close_count -= 1;
                }
            }
            EngineCommand::WorkerExited => {
                let description = "a worker failed to spawn, or its thread or task was aborted";
                self.shut_down_with_error(Error::System(description.into()), now);
            }
        }
    }

    fn handle_connection_change(&mut self, change: ConnectionChange, now: Instant) {
        match change {
            ConnectionChange::Failed(error) => self.shut_down_with_error(error, now),
            ConnectionChange::Connected => {
                let next_pass = self.declarer.restart_pass(now);
                for subscription in &mut self.subscriptions {
                    subscription.required_topology_pass = next_pass;
                }
                if let LifecycleState::Starting { topology_pass, .. } = &mut self.lifecycle {
                    *topology_pass = next_pass;
                }
            }
            ConnectionChange::Lost(cause) => {
                // A stop may have been requested while an inline handler or a blocking method ran.
                self.process_commands(None, now);
                let has_open_channel = self.has_open_channel();
                match &mut self.lifecycle {
                    // Otherwise a declaration that closes the connection would be retried forever.
                    LifecycleState::Starting { deadline, .. } if *deadline <= now => {
                        let endpoint = self.connection_status.snapshot().endpoint;
                        self.shut_down_with_error(
                            Error::Connect { endpoint, cause: cause.clone() },
                            now,
                        );
                    }
                    LifecycleState::Draining { report, .. } => {
                        report.is_connection_aborted |= has_open_channel;
                    }
                    _ => {}
                }
                // RabbitMQ 3.10 closes the connection for an unknown exchange type.
                if let Some(error @ TopologyError::PluginMissing { .. }) =
                    self.declarer.explain_connection_loss(&cause)
                {
                    self.handle_topology_error(error, now);
                }
                self.declarer.cancel_pass();
                self.handle_addition_connection_loss(&cause, now);
                for (route, subscriptions) in
                    zip_subscriptions(&mut self.routes, &mut self.subscriptions)
                {
                    route.handle_connection_loss(subscriptions);
                    for subscription in subscriptions {
                        subscription.handle_connection_loss(&cause);
                    }
                }
            }
        }
    }

    /// Fails startup with `error`. A client library failure (reply code 0) is retried until the
    /// start deadline instead. After startup the declarer retries every error.
    fn handle_topology_error(&mut self, error: TopologyError, now: Instant) {
        if let LifecycleState::Starting { deadline, .. } = self.lifecycle
            && (!error.is_transient() || deadline <= now)
        {
            self.shut_down_with_error(error.into(), now);
        }
    }

    fn handle_consumer_loss(&mut self, index: usize, cause: AmqpError, now: Instant) {
        let subscription = &mut self.subscriptions[index];
        subscription.required_topology_pass = self.declarer.request_pass(now);
        let queue = subscription.route.plan.label();
        if subscription.consumer_state == ConsumerState::Subscribed {
            tracing::warn!(queue, %cause, "consumer lost; resubscribing");
        }
        subscription
            .route
            .consumer_status
            .update(|status| status.last_error = Some(cause.to_string()));
        let subject = format!("a consumer on queue {queue:?}");
        let error = TopologyError::from_amqp_error(subject, cause);
        let subscription_id = subscription.id;
        if !self.handle_addition_error(subscription_id, &error, now) {
            self.handle_topology_error(error, now);
        }
    }

    /// Handles an event of a channel that belongs to no subscription.
    fn handle_control_event(&mut self, channel: Generation, event: Event, now: Instant) {
        if self.declarer.owns_channel(channel) {
            if let Some(error) = self.declarer.handle_event(event, now) {
                self.handle_topology_error(error, now);
            }
        } else if let Some(route) =
            self.routes.iter_mut().find(|route| route.owns_control_channel(channel))
        {
            let subscription_id = route.subscription_ids.start;
            if let Some(cause) = route.handle_event(event, &mut self.connection, now)
                && let Some(index) = self.find_subscription(subscription_id)
            {
                self.handle_consumer_loss(index, cause, now);
            }
        } else {
            self.handle_addition_event(event, now);
        }
    }

    fn advance_routes(&mut self, service_state: TargetState, waker: &Waker, now: Instant) {
        self.update_execution_mode();
        let task_counts = self.routes.iter().map(|route| route.worker_tasks.len());
        let mut cx = PollContext {
            service_task_count: (!self.is_inline).then(|| task_counts.sum()),
            connection: &mut self.connection,
            declarer: &self.declarer,
            waker,
            service_state,
            now,
        };
        for (route, subscriptions) in zip_subscriptions(&mut self.routes, &mut self.subscriptions) {
            route.advance(subscriptions, &mut cx);
        }
        self.finish_route_changes();
        self.registry.update_renewer(now);
    }

    fn update_stalls(&mut self, now: Instant) {
        let mut indexes = 0..0;
        for route in &self.routes {
            indexes = indexes.end..indexes.end + route.subscription_ids.len();
            let monitors = &mut self.stall_monitors[indexes.clone()];
            let subscriptions = &self.subscriptions[indexes.clone()];
            update_route_stalls(monitors, subscriptions, &self.pending_failures, now);
        }
    }

    fn advance_declarer(&mut self, now: Instant) {
        let had_error = self.declarer.error.is_some();
        if self.declarer.advance(&self.registry.topology, &mut self.connection, now) {
            let error = self.declarer.error.as_ref().map(ToString::to_string);
            if let Some(error) = error.as_ref().filter(|_| !had_error) {
                tracing::error!(error, "topology redeclaration failed; retrying");
            }
            self.status.update(|inner| inner.topology_error.clone_from(&error));
        }
    }
}

impl StateMachine for ConsumerEngine {
    fn handle_event(&mut self, event: Event, now: Instant) {
        if !matches!(event, Event::Delivered { .. })
            && let Some(change) = self.connection.handle_event(&event, now)
        {
            return self.handle_connection_change(change, now);
        }
        let Some(channel) = event.channel() else { return };
        match self.subscriptions.iter().position(|subscription| subscription.owns_channel(channel))
        {
            Some(index) => {
                let subscription = &mut self.subscriptions[index];
                if let Some(cause) = subscription.handle_event(event, &mut self.connection, now) {
                    self.handle_consumer_loss(index, cause, now);
                }
            }
            None => self.handle_control_event(channel, event, now),
        }
    }

    fn advance(&mut self, waker: &Waker, now: Instant) {
        self.process_commands(Some(waker), now);
        if let Some(change) = self.connection.advance(now) {
            self.handle_connection_change(change, now);
        }
        let target_state = match self.lifecycle {
            LifecycleState::Starting { .. } | LifecycleState::Running if self.is_paused => {
                TargetState::Paused
            }
            LifecycleState::Starting { .. } | LifecycleState::Running => TargetState::Consuming,
            LifecycleState::Draining { deadline, .. } => TargetState::Stopped { deadline },
            _ => TargetState::Stopped { deadline: now },
        };
        let mut missing_queues = VecDeque::new();
        self.registry.missing_queue_events.take_batch(Some(waker), &mut missing_queues);
        if !missing_queues.is_empty()
            && matches!(self.lifecycle, LifecycleState::Running)
            && self.connection.is_connected()
        {
            self.declarer.request_pass(now);
        }
        self.advance_declarer(now);
        self.advance_additions(now);
        for (route, subscriptions) in zip_subscriptions(&mut self.routes, &mut self.subscriptions) {
            route.apply_target_state(target_state, subscriptions, now);
        }
        self.dead_letter_over_limit(now);
        self.inline_scheduler.advance(now);
        self.advance_pending_failures(now);
        Subscription::schedule_poison_suspects(&mut self.subscriptions, now);
        let mut busy_route_count = 0;
        for subscription in &mut self.subscriptions {
            busy_route_count += usize::from(subscription.update_busy_state(now));
        }
        for subscription in &mut self.subscriptions {
            subscription.prefetch_controller.busy_route_count = busy_route_count;
        }
        self.advance_routes(target_state, waker, now);
        self.update_stalls(now);
        let mut has_flush_timer = false;
        let mut wake_threshold = usize::MAX;
        for subscription in &self.subscriptions {
            has_flush_timer |= subscription.has_flush_timer();
            if subscription.job_count > 0 {
                wake_threshold = wake_threshold.min(subscription.get_remaining_batch_capacity());
            }
        }
        self.advance_lifecycle(now);
        // While a flush timer runs, workers wake the engine only when an ack batch is full.
        let can_defer_wakeup = has_flush_timer && target_state == TargetState::Consuming;
        self.command_queue.set_wake_threshold(if can_defer_wakeup { wake_threshold } else { 1 });
    }

    fn poll_command(&mut self) -> Option<Command> {
        self.connection.commands.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        let lifecycle_deadline = match self.lifecycle {
            LifecycleState::Starting { .. } | LifecycleState::Running => None,
            LifecycleState::Draining { deadline, .. } => Some(deadline),
            LifecycleState::Closing { deadline, .. } => Some(
                deadline + CLOSE_GRACE_PERIOD * if self.connection.is_closed() { 2 } else { 1 },
            ),
            LifecycleState::Stopped(_) => return None,
        };
        let component_deadlines = [
            self.connection.poll_timeout(),
            self.declarer.poll_timeout(),
            self.inline_scheduler.poll_timeout(),
            self.poll_addition_timeout(),
        ];
        let route_deadlines = self
            .subscriptions
            .iter()
            .map(Subscription::poll_timeout)
            .chain(self.routes.iter().map(ManagedRoute::poll_timeout))
            .chain(self.stall_monitors.iter().map(StallMonitor::poll_timeout));
        route_deadlines
            .chain(component_deadlines)
            .chain([self.pending_failures.poll_timeout(), lifecycle_deadline])
            .flatten()
            .min()
    }

    fn is_finished(&self) -> bool {
        matches!(self.lifecycle, LifecycleState::Stopped(_))
    }
}

/// Aborts the workers and closes the publishers, without waiting for either.
impl Drop for ConsumerEngine {
    fn drop(&mut self) {
        let now = self.runtime.now();
        self.command_queue.close();
        self.routes.iter_mut().for_each(ManagedRoute::abort_workers);
        self.subscriptions.iter_mut().for_each(Subscription::handle_channel_loss);
        for publisher in &self.publishers {
            drop(publisher.close());
        }
        self.connection_status.set_state(ConnectionState::Closed, now);
        self.status.advance_phase(Phase::Stopped);
    }
}
