//! The state machine that owns the admin connection and assigns its channels.

use super::{
    channel::{AdminChannel, PendingMethod},
    lease::{LeaseId, LeaseShared},
};
use crate::{
    AdminErrorKind, Config, ConnectionError, Error,
    command_queue::CommandQueue,
    config::Endpoint,
    connection::{ConnectionChange, ConnectionManager},
    limits::MAX_TIMEOUT,
    protocol::{Command, Event, Generation, Method, ServerVersion, SettleMethod},
    state_machine::StateMachine,
    status::{ConnectionRole, SharedConnectionStatus},
};
use futures_channel::oneshot;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    fmt, mem,
    sync::Arc,
    task::Waker,
    time::Instant,
};

/// A request from a client to the engine.
pub(super) enum Request {
    /// Sends a method on the channel of `lease`, or on the shared channel.
    SendMethod { lease: Option<Arc<LeaseShared>>, pending: PendingMethod },
    /// Sends each settlement, unless the channel of `lease` has closed.
    Settle { lease: LeaseId, settlements: Vec<(u64, SettleMethod)> },
    /// Ends `lease`. Its channel is kept for another lease if `is_reusable`, and is otherwise
    /// closed, which requeues its unacked deliveries.
    Release { lease: LeaseId, is_reusable: bool },
    /// Closes the channels and then the connection. `close_notifier` is dropped at the end.
    Close { deadline: Instant, close_notifier: oneshot::Sender<()> },
}

/// The state that the engine shares with its clients.
pub(super) struct EngineShared {
    pub requests: CommandQueue<Request>,
    pub status: Arc<SharedConnectionStatus>,
    /// The version of the broker that was connected to last.
    pub server_version: Mutex<ServerVersion>,
}

/// The progress toward the first connection.
struct Startup {
    result_sender: oneshot::Sender<Result<(), Error>>,
    deadline: Instant,
    endpoints: Vec<String>,
    failed_attempt_count: usize,
}

struct Shutdown {
    deadline: Instant,
    close_notifiers: Vec<oneshot::Sender<()>>,
}

/// The sans-IO state machine behind an [`AdminClient`](super::AdminClient).
pub struct AdminEngine {
    pub(super) shared: Arc<EngineShared>,
    connection: ConnectionManager,
    /// Runs the methods that yield no delivery.
    shared_channel: AdminChannel,
    leased_channels: BTreeMap<LeaseId, AdminChannel>,
    /// Channels that are closed as soon as their method in flight has completed.
    released_channels: Vec<AdminChannel>,
    /// Open channels without a lease or an unacked delivery. They stay open because closing a
    /// channel discards the acks that it still buffers for a quorum queue.
    idle_channels: Vec<Generation>,
    /// A connection loss that no caller has seen yet. It fails the next method.
    unreported_loss: Option<ConnectionError>,
    startup: Option<Startup>,
    shutdown: Option<Shutdown>,
}

impl AdminEngine {
    /// Creates an engine that reports its first connection, or the failure to make one, to
    /// `result_sender`.
    pub(super) fn new(
        config: &Config,
        result_sender: oneshot::Sender<Result<(), Error>>,
        seed: u128,
        now: Instant,
    ) -> Self {
        let status = Arc::new(SharedConnectionStatus::new(ConnectionRole::Admin, now));
        let host_indices = 0..config.hosts.len();
        let startup = Startup {
            result_sender,
            deadline: now + config.start_timeout,
            endpoints: host_indices.map(|index| Endpoint::new(config, index).to_string()).collect(),
            failed_attempt_count: 0,
        };
        // `check_startup_deadline` enforces `start_timeout`, but only once every host was tried.
        let config = config.clone().start_timeout(MAX_TIMEOUT);
        Self {
            connection: ConnectionManager::new(&config, status.clone(), seed, now),
            shared: Arc::new(EngineShared {
                requests: CommandQueue::new(),
                status,
                server_version: Mutex::default(),
            }),
            shared_channel: AdminChannel::default(),
            leased_channels: BTreeMap::new(),
            released_channels: Vec::new(),
            idle_channels: Vec::new(),
            unreported_loss: None,
            startup: Some(startup),
            shutdown: None,
        }
    }

    /// Iterates over the channels, with the newest lease first because it gets most events.
    fn channels_mut(&mut self) -> impl Iterator<Item = &mut AdminChannel> {
        let leased_channels = self.leased_channels.values_mut().rev();
        leased_channels.chain([&mut self.shared_channel]).chain(&mut self.released_channels)
    }

    fn handle_request(&mut self, request: Request) {
        match request {
            Request::SendMethod { lease, pending } => self.enqueue_method(lease, pending),
            Request::Settle { lease, settlements } => {
                let channel = self.leased_channels.get(&lease);
                if let Some(generation) = channel.and_then(AdminChannel::generation) {
                    let mut send_settlement = self.connection.create_settlement_sink(generation);
                    for (tag, method) in settlements {
                        send_settlement(tag, method);
                    }
                }
            }
            Request::Release { lease, is_reusable } => match self.leased_channels.remove(&lease) {
                Some(channel) if is_reusable && !channel.has_method_in_flight() => {
                    self.idle_channels.extend(channel.generation());
                }
                channel => self.released_channels.extend(channel),
            },
            Request::Close { deadline, close_notifier } => {
                let shutdown = Shutdown { deadline, close_notifiers: Vec::new() };
                self.shutdown.get_or_insert(shutdown).close_notifiers.push(close_notifier);
            }
        }
    }

    fn enqueue_method(&mut self, lease: Option<Arc<LeaseShared>>, pending: PendingMethod) {
        if self.shutdown.is_some() {
            return pending.complete(Err(AdminErrorKind::Closed));
        }
        if let Some(Err(cause)) = lease.as_ref().map(|lease| lease.check_open()) {
            if matches!(cause, AdminErrorKind::ConnectionLost(_)) {
                self.unreported_loss = None;
            }
            return pending.complete(Err(cause));
        }
        if let Some(cause) = self.unreported_loss.take() {
            return pending.complete(Err(AdminErrorKind::ConnectionLost(cause)));
        }
        let channel = match lease {
            Some(lease) => self
                .leased_channels
                .entry(lease.id)
                .or_insert_with(|| AdminChannel::for_lease(lease, self.idle_channels.pop())),
            None => {
                // Idle channels may have used up `channel_max`. The newest one is not taken,
                // because a rejected method would discard the acks that it may still buffer.
                if self.shared_channel.generation().is_none() && self.idle_channels.len() > 1 {
                    self.shared_channel.adopt(self.idle_channels.remove(0));
                }
                &mut self.shared_channel
            }
        };
        channel.enqueue(pending);
    }

    fn handle_connection_change(&mut self, change: Option<ConnectionChange>) {
        match change {
            None => {}
            Some(ConnectionChange::Connected) => {
                if let Some(server) = self.connection.get_unblocked_server() {
                    *self.shared.server_version.lock() = server.version;
                }
                self.finish_startup(Ok(()));
            }
            Some(ConnectionChange::Lost(cause)) => self.handle_connection_loss(cause),
            Some(ConnectionChange::Failed(error)) => self.finish_startup(Err(error)),
        }
    }

    fn handle_connection_loss(&mut self, cause: ConnectionError) {
        self.idle_channels.clear();
        self.released_channels.clear();
        let has_waiting_caller = self.channels_mut().any(|channel| channel.has_method_in_flight());
        let error = AdminErrorKind::ConnectionLost(cause.clone());
        for channel in self.channels_mut() {
            channel.handle_close(&error);
        }
        self.unreported_loss = (!has_waiting_caller).then_some(cause);
    }

    fn finish_startup(&mut self, result: Result<(), Error>) {
        if let Some(startup) = self.startup.take() {
            // `connect` may have been cancelled.
            let _ = startup.result_sender.send(result);
        }
    }

    /// Returns when the startup fails. Until every host was tried, only `connect_timeout` applies.
    fn get_startup_deadline(&self) -> Option<Instant> {
        let startup = self.startup.as_ref()?;
        (startup.failed_attempt_count >= startup.endpoints.len()).then_some(startup.deadline)
    }

    fn check_startup_deadline(&mut self, now: Instant) {
        if self.get_startup_deadline().is_some_and(|deadline| deadline <= now)
            && let Some(startup) = &self.startup
        {
            let endpoint = startup.endpoints.join(" or ");
            let last_error = self.shared.status.snapshot().last_error;
            let cause = last_error.unwrap_or(ConnectionError::Closed);
            self.connection.abort(now);
            self.finish_startup(Err(Error::Connect { endpoint, cause }));
        }
    }

    fn close_released_channels(&mut self, now: Instant) {
        let is_closable = |channel: &mut AdminChannel| !channel.has_method_in_flight();
        for channel in self.released_channels.extract_if(.., is_closable) {
            if let Some(generation) = channel.generation() {
                self.connection.send_method(generation, Method::CloseChannel, now);
            }
        }
    }

    /// Closes the channels before the connection, so that the broker processes their settlements.
    fn advance_shutdown(&mut self, deadline: Instant, now: Instant) {
        let leased_channels = mem::take(&mut self.leased_channels).into_values();
        for mut channel in leased_channels.chain([mem::take(&mut self.shared_channel)]) {
            channel.stop_accepting_methods(&AdminErrorKind::Closed);
            self.released_channels.push(channel);
        }
        self.close_released_channels(now);
        for generation in self.idle_channels.drain(..) {
            self.connection.send_method(generation, Method::CloseChannel, now);
        }
        if deadline <= now {
            self.connection.abort(now);
        } else if !self.connection.has_pending_methods() {
            self.connection.close(deadline, now);
        }
    }
}

impl StateMachine for AdminEngine {
    fn handle_event(&mut self, event: Event, now: Instant) {
        let change = self.connection.handle_event(&event, now);
        self.handle_connection_change(change);
        let Some(generation) = event.channel() else { return };
        if matches!(event, Event::ChannelClosed { .. }) {
            self.idle_channels.retain(|idle_channel| *idle_channel != generation);
        }
        let channel = self.channels_mut().find(|channel| channel.generation() == Some(generation));
        if let Some(channel) = channel {
            channel.handle_event(event, now);
        }
    }

    fn advance(&mut self, waker: &Waker, now: Instant) {
        self.check_startup_deadline(now);
        let change = self.connection.advance(now);
        self.handle_connection_change(change);

        let mut requests = VecDeque::new();
        self.shared.requests.take_batch(Some(waker), &mut requests);
        for request in requests {
            self.handle_request(request);
        }
        if let Some(shutdown) = &self.shutdown {
            return self.advance_shutdown(shutdown.deadline, now);
        }
        self.close_released_channels(now);
        for channel in self.leased_channels.values_mut().chain([&mut self.shared_channel]) {
            channel.advance(&mut self.connection, now);
        }
    }

    fn poll_command(&mut self) -> Option<Command> {
        let command = self.connection.commands.pop_front()?;
        // `ConnectionManager` aborts each connection attempt that fails.
        if let (Command::Abort, Some(startup)) = (&command, &mut self.startup) {
            startup.failed_attempt_count += 1;
        }
        Some(command)
    }

    fn poll_timeout(&self) -> Option<Instant> {
        let shutdown_deadline = self.shutdown.as_ref().map(|shutdown| shutdown.deadline);
        let deadlines =
            [self.connection.poll_timeout(), self.get_startup_deadline(), shutdown_deadline];
        deadlines.into_iter().flatten().min()
    }

    fn is_finished(&self) -> bool {
        self.connection.is_closed()
    }
}

/// Fails every current and future request, also if the driver stops early.
impl Drop for AdminEngine {
    fn drop(&mut self) {
        self.shared.requests.close();
        for channel in self.channels_mut() {
            channel.handle_close(&AdminErrorKind::Closed);
        }
    }
}

impl fmt::Debug for AdminEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminEngine").finish_non_exhaustive()
    }
}
