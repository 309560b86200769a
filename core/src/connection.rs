//! Maintains one connection: timeouts, failover, reconnect backoff and generations. The consumer,
//! publish and admin engines each have one.

use crate::{
    AmqpError, Config, ConnectionError, ConnectionState, Error,
    backoff::Backoff,
    config::Endpoint,
    protocol::{Command, CredentialsStatus, Event, Generation, Method, ServerInfo, SettleMethod},
    status::{ConnectionMetrics, SharedConnectionStatus, StallCause, StallImpact},
};
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

/// A connection that closes sooner does not reset the backoff, so that a broker that accepts and
/// then drops connections causes no tight reconnect loop.
const STABLE_CONNECTION_AGE: Duration = Duration::from_secs(2);
/// How long the close handshake may take after a shutdown's deadline has passed.
pub(crate) const CLOSE_GRACE_PERIOD: Duration = Duration::from_millis(300);
/// The minimum time between reconnects that a 403 causes. Without it, a missing permission and a
/// callback that issues new credentials on every call would reconnect in a loop.
const ACCESS_REFUSED_RECONNECT_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct ConnectionManager {
    /// The commands that the transport has not executed yet.
    pub commands: VecDeque<Command>,
    config: Config,
    shared_status: Arc<SharedConnectionStatus>,
    metrics: ConnectionMetrics,
    state: State,
    /// The generation of the current connection or connection attempt.
    generation: Generation,
    generation_counter: Generation,
    host_index: usize,
    backoff: Backoff,
    /// The deadline for the first connection. `None` once it has been established.
    start_deadline: Option<Instant>,
    /// The cause of the current outage.
    outage_cause: Option<ConnectionError>,
    blocked_since: Option<Instant>,
    /// When to replace the connection in order to log in with changed credentials.
    reconnect_at: Option<Instant>,
    last_credentials_reconnect: Option<Instant>,
    /// Oldest first.
    pending_methods: VecDeque<PendingMethod>,
}

/// A method whose response has not arrived.
struct PendingMethod {
    channel: Generation,
    name: &'static str,
    deadline: Instant,
}

#[derive(Clone, Copy)]
enum State {
    Disconnected { retry_at: Instant },
    Connecting { deadline: Instant },
    Connected { server: ServerInfo, since: Instant },
    Closing { deadline: Instant },
    Closed,
}

pub(crate) enum ConnectionChange {
    Connected,
    /// The connection has closed, with all of its channels. A reconnect follows.
    Lost(ConnectionError),
    /// The first connection could not be established, and is not retried.
    Failed(Error),
}

impl ConnectionManager {
    pub fn new(
        config: &Config,
        shared_status: Arc<SharedConnectionStatus>,
        seed: u128,
        now: Instant,
    ) -> Self {
        Self {
            commands: VecDeque::new(),
            config: config.clone(),
            metrics: ConnectionMetrics::new(shared_status.role),
            shared_status,
            state: State::Disconnected { retry_at: now },
            generation: Generation::default(),
            generation_counter: Generation::default(),
            host_index: 0,
            backoff: Backoff::new(seed),
            start_deadline: Some(now + config.start_timeout),
            outage_cause: None,
            blocked_since: None,
            reconnect_at: None,
            last_credentials_reconnect: None,
            pending_methods: VecDeque::new(),
        }
    }

    /// Returns the server's properties, if the connection is open and not blocked.
    pub fn get_unblocked_server(&self) -> Option<ServerInfo> {
        match self.state {
            State::Connected { server, .. } if self.blocked_since.is_none() => Some(server),
            _ => None,
        }
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected { .. })
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn open_channel(&mut self, now: Instant) -> Generation {
        let channel = self.generation_counter.advance();
        self.send_method(channel, Method::OpenChannel, now);
        channel
    }

    /// Enqueues `method`. The connection fails unless the response arrives within `io_timeout`.
    pub fn send_method(&mut self, channel: Generation, method: Method, now: Instant) {
        let deadline = now + self.config.io_timeout;
        self.pending_methods.push_back(PendingMethod { channel, name: method.name(), deadline });
        self.commands.push_back(Command::SendMethod { channel, method });
    }

    /// Returns a closure that enqueues a `Command::Settle` on `channel` for each tag passed to it.
    pub fn create_settlement_sink(&mut self, channel: Generation) -> impl FnMut(u64, SettleMethod) {
        move |tag, method| self.commands.push_back(Command::Settle { channel, tag, method })
    }

    /// Whether a response is pending on `channel`.
    pub fn is_awaiting_response(&self, channel: Generation) -> bool {
        self.pending_methods.iter().any(|method| method.channel == channel)
    }

    /// Whether a response is pending on any channel, including one whose owner has already closed
    /// it.
    pub fn has_pending_methods(&self) -> bool {
        !self.pending_methods.is_empty()
    }

    /// Closes the connection permanently. An idle, unblocked connection has until `deadline` for
    /// the close handshake; any other is aborted.
    pub fn close(&mut self, deadline: Instant, now: Instant) {
        match self.state {
            State::Closing { .. } | State::Closed => {}
            State::Connected { .. }
                if self.blocked_since.is_none() && !self.has_pending_methods() =>
            {
                self.commands.push_back(Command::Close);
                self.state = State::Closing { deadline };
            }
            _ => self.abort(now),
        }
    }

    /// Drops the connection permanently, without the close handshake.
    pub fn abort(&mut self, now: Instant) {
        if !self.is_closed() {
            self.commands.push_back(Command::Abort);
            self.state = State::Closed;
            self.pending_methods.clear();
            self.clear_blocked(now);
            self.shared_status.set_state(ConnectionState::Closed, now);
        }
    }

    pub fn handle_event(&mut self, event: &Event, now: Instant) -> Option<ConnectionChange> {
        let is_current = |connection: &Generation| *connection == self.generation;
        match (event, self.state) {
            (Event::Responded { channel, .. } | Event::ChannelClosed { channel, .. }, _) => {
                self.pending_methods.retain(|method| method.channel != *channel);
            }
            (Event::Connected { connection, server }, State::Connecting { .. })
                if is_current(connection) =>
            {
                self.state = State::Connected { server: *server, since: now };
                let is_reconnect = self.start_deadline.take().is_none();
                self.outage_cause = None;
                self.shared_status.record_connect(self.format_endpoint(), is_reconnect, now);
                self.metrics.record_connection(is_reconnect);
                tracing::info!(
                    role = self.shared_status.role.as_str(),
                    endpoint = self.format_endpoint(),
                    "connected"
                );
                return Some(ConnectionChange::Connected);
            }
            (Event::Disconnected { connection, cause }, _) if is_current(connection) => {
                return self.handle_failure(cause.clone(), now);
            }
            // The refresher's first report can precede `Connected`.
            (
                Event::Credentials { connection, status },
                State::Connecting { .. } | State::Connected { .. },
            ) if is_current(connection) => {
                self.handle_credentials_status(status, now);
            }
            (Event::Blocked { connection, reason }, State::Connected { .. })
                if is_current(connection) =>
            {
                tracing::warn!(?reason, "the broker has blocked publishing");
                self.blocked_since.get_or_insert(now);
                self.shared_status
                    .set_state(ConnectionState::Blocked { reason: reason.clone() }, now);
            }
            (Event::Unblocked { connection }, State::Connected { .. })
                if is_current(connection) =>
            {
                tracing::info!("the broker has unblocked publishing");
                self.clear_blocked(now);
                self.shared_status.set_state(ConnectionState::Connected, now);
                for method in &mut self.pending_methods {
                    method.deadline = now + self.config.io_timeout;
                }
            }
            _ => {}
        }
        None
    }

    pub fn advance(&mut self, now: Instant) -> Option<ConnectionChange> {
        self.shared_status.record_poll(now);
        if self.poll_timeout().is_none_or(|deadline| now < deadline) {
            return None;
        }
        match self.state {
            State::Disconnected { .. } | State::Connecting { .. }
                if self.start_deadline.is_some_and(|deadline| deadline <= now) =>
            {
                let cause = self.outage_cause.take().unwrap_or(ConnectionError::TimedOut {
                    operation: "connect",
                    timeout: self.config.start_timeout,
                    setting: "start_timeout",
                });
                Some(self.fail_permanently(cause, now))
            }
            State::Disconnected { .. } => {
                self.generation = self.generation_counter.advance();
                let connection = self.generation;
                let host_index = self.host_index;
                self.commands.push_back(Command::Connect { connection, host_index });
                self.state = State::Connecting { deadline: now + self.config.connect_timeout };
                None
            }
            State::Connected { .. }
                if self.reconnect_at.is_some_and(|deadline| deadline <= now) =>
            {
                self.last_credentials_reconnect = Some(now);
                self.handle_failure(ConnectionError::CredentialsChanged, now)
            }
            State::Connecting { .. } => {
                let cause = ConnectionError::TimedOut {
                    operation: "connect",
                    timeout: self.config.connect_timeout,
                    setting: "connect_timeout",
                };
                self.handle_failure(cause, now)
            }
            State::Connected { .. } => {
                let cause = ConnectionError::TimedOut {
                    operation: self.pending_methods.front()?.name,
                    timeout: self.config.io_timeout,
                    setting: "io_timeout",
                };
                self.handle_failure(cause, now)
            }
            State::Closing { .. } | State::Closed => {
                self.abort(now);
                None
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.state {
            State::Disconnected { retry_at: next_timeout }
            | State::Connecting { deadline: next_timeout } => Some(
                self.start_deadline.map_or(next_timeout, |deadline| deadline.min(next_timeout)),
            ),
            // A blocked connection receives no responses, and a new one would be blocked as well.
            State::Connected { .. } if self.blocked_since.is_some() => None,
            State::Connected { .. } => {
                let response_deadline = self.pending_methods.front().map(|method| method.deadline);
                response_deadline.into_iter().chain(self.reconnect_at).min()
            }
            State::Closing { deadline } => Some(deadline),
            State::Closed => None,
        }
    }

    fn handle_credentials_status(&mut self, status: &CredentialsStatus, now: Instant) {
        const CAUSE: StallCause = StallCause::CredentialsRefreshFailed;
        self.reconnect_at = None;
        match status {
            CredentialsStatus::Valid => self.shared_status.clear_stall(CAUSE),
            CredentialsStatus::RefreshFailed { detail, is_expired } => {
                let impact =
                    if *is_expired { StallImpact::Blocking } else { StallImpact::Degrading };
                self.shared_status.report_stall(CAUSE, impact, detail, now);
            }
            CredentialsStatus::Changed { is_after_access_refused } => {
                let previous = self.last_credentials_reconnect.filter(|_| *is_after_access_refused);
                self.reconnect_at = Some(previous.map_or(now, |reconnected_at| {
                    reconnected_at + ACCESS_REFUSED_RECONNECT_INTERVAL
                }));
            }
        }
    }

    fn handle_failure(&mut self, cause: ConnectionError, now: Instant) -> Option<ConnectionChange> {
        let was_connected = match self.state {
            State::Disconnected { .. } | State::Closed => return None,
            State::Closing { .. } => {
                self.abort(now);
                return None;
            }
            State::Connecting { .. } => false,
            State::Connected { since, .. } => {
                if now >= since + STABLE_CONNECTION_AGE {
                    self.backoff.reset();
                }
                true
            }
        };
        // Retrying cannot fix a wrong password or certificate, but another host may accept them.
        let is_fatal = matches!(
            cause,
            ConnectionError::Tls(_)
                | ConnectionError::UnsupportedServer { .. }
                | ConnectionError::Refused(AmqpError {
                    code: AmqpError::ACCESS_REFUSED | AmqpError::NOT_ALLOWED,
                    ..
                })
        );
        if is_fatal
            && self.start_deadline.is_some()
            && self.host_index + 1 == self.config.hosts.len()
        {
            return Some(self.fail_permanently(cause, now));
        }
        let role = self.shared_status.role.as_str();
        let endpoint = self.format_endpoint();
        match self.outage_cause.replace(cause.clone()) {
            None => tracing::warn!(role, endpoint, %cause, "connection failed; reconnecting"),
            Some(_) => tracing::debug!(role, endpoint, %cause, "reconnect attempt failed"),
        }
        self.commands.push_back(Command::Abort);
        self.pending_methods.clear();
        self.clear_blocked(now);
        self.reconnect_at = None;
        self.shared_status.record_disconnect(endpoint, cause.clone(), now);
        self.host_index = (self.host_index + 1) % self.config.hosts.len();
        self.state = State::Disconnected { retry_at: now + self.backoff.next_delay() };
        was_connected.then_some(ConnectionChange::Lost(cause))
    }

    fn fail_permanently(&mut self, cause: ConnectionError, now: Instant) -> ConnectionChange {
        self.abort(now);
        let hosts = 0..self.config.hosts.len();
        let endpoints: Vec<_> =
            hosts.map(|host_index| Endpoint::new(&self.config, host_index).to_string()).collect();
        ConnectionChange::Failed(Error::Connect { endpoint: endpoints.join(" or "), cause })
    }

    fn clear_blocked(&mut self, now: Instant) {
        if let Some(since) = self.blocked_since.take() {
            self.metrics.record_blocked_time(now - since);
        }
    }

    fn format_endpoint(&self) -> String {
        Endpoint::new(&self.config, self.host_index).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{protocol::ServerVersion, status::ConnectionRole};

    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
    fn create_connection() -> (ConnectionManager, Instant) {
        let now = Instant::now();
        let shared_status = Arc::new(SharedConnectionStatus::new(ConnectionRole::Publish, now));
        (ConnectionManager::new(&Config::default(), shared_status, 1, now), now)
    }

    /// Completes the next connection attempt, and returns when that was.
    fn connect(connection: &mut ConnectionManager) -> Instant {
        let now = connection.poll_timeout().unwrap();
        connection.advance(now);
        let server = ServerInfo::rabbitmq(ServerVersion::new(4, 2, 5), 8192);
        connection
            .handle_event(&Event::Connected { connection: connection.generation, server }, now);
        now
    }

    #[test]
    fn reconnects_after_access_refused_are_rate_limited() {
        let (mut connection, start) = create_connection();
        for expected in [start, start + ACCESS_REFUSED_RECONNECT_INTERVAL] {
            let now = connect(&mut connection);
            let status = CredentialsStatus::Changed { is_after_access_refused: true };
            connection.handle_event(
                &Event::Credentials { connection: connection.generation, status },
                now,
            );
            assert_eq!(connection.poll_timeout(), Some(expected));
            let change = connection.advance(expected);
            assert!(matches!(
                change,
                Some(ConnectionChange::Lost(ConnectionError::CredentialsChanged))
            ));
        }
    }

    #[test]
    fn timeout_names_the_operation_and_the_setting() {
        let (mut connection, now) = create_connection();
        connection.advance(now);
        let now = connection.poll_timeout().unwrap();
        connection.advance(now);
        let cause = connection.outage_cause.clone().unwrap();
        assert_eq!(cause.to_string(), "connect timed out after 10s (`connect_timeout`)");

        let now = connect(&mut connection);
        connection.send_method(Generation::default(), Method::DeclareQueuePassive("q".into()), now);
        let deadline = connection.poll_timeout().unwrap();
        let Some(ConnectionChange::Lost(cause)) = connection.advance(deadline) else {
            panic!("expected `ConnectionChange::Lost`");
        };
        assert_eq!(cause.to_string(), "queue.declare timed out after 20s (`io_timeout`)");
    }

    #[test]
    fn unsupported_server_fails_startup_without_retry() {
        let (mut connection, now) = create_connection();
        connection.advance(now);
        let cause = ConnectionError::UnsupportedServer { product: "LavinMQ".into() };
        let event = Event::Disconnected { connection: connection.generation, cause };
        let Some(ConnectionChange::Failed(error)) = connection.handle_event(&event, now) else {
            panic!("expected `ConnectionChange::Failed`");
        };
        let text = format!("{error:?}");
        assert!(text.contains("LavinMQ") && text.contains("allow_non_rabbitmq"), "{text}");
    }
}
