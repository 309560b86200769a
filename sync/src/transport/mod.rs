//! Core's [`Transport`] on amiquip.

mod channel;
mod connect;
mod deliveries;
mod hooks;
#[cfg(target_os = "linux")]
mod low_water;
mod owner_thread;
mod stream;
#[cfg(test)]
mod tests;
pub(crate) mod watchdog;

use amiquip::Connection;
use channel::Channel;
use connect::PendingConnection;
use owner_thread::OwnerThread;
use rabbitkit_core::{
    Config, ConnectionError,
    driver::{
        Command, Endpoint, Event, FilterHandle, FrameFilter, Generation, Method, MethodResponse,
        Transport,
    },
};
use std::{
    collections::{BTreeMap, VecDeque},
    task::Context,
    time::{Duration, Instant},
};
use watchdog::{SocketShutdownHandle, Watchdog};

/// Core's [`Transport`] on amiquip. Only the thread that created it may use it.
///
/// It connects on a short-lived thread. A method blocks until its response arrives, or until
/// `io_timeout` expires and the watchdog shuts down the socket.
#[expect(missing_debug_implementations, reason = "it is not part of the public API")]
pub struct AmiquipTransport {
    config: Config,
    owner: OwnerThread,
    watchdog: Watchdog,
    session: Option<Session>,
    events: VecDeque<Event>,
}

/// One connection, or one connection attempt.
struct Session {
    socket: SocketShutdownHandle,
    filter_handle: FilterHandle,
    io_timeout: Duration,
    /// The blocking method that exceeded `io_timeout`, if one has.
    timed_out_method: Option<&'static str>,
    pending_connection: Option<PendingConnection>,
    channels: BTreeMap<Generation, Channel>,
    connection: Option<Connection>,
}

/// amiquip's destructors wait for the broker, unless the socket has been shut down.
impl Drop for Session {
    fn drop(&mut self) {
        self.socket.shutdown();
    }
}

impl AmiquipTransport {
    /// Creates a transport that is not yet connected, and is owned by the current thread.
    pub fn new(config: &Config) -> Self {
        Self::with_watchdog(config, Watchdog::default())
    }

    pub(crate) fn with_watchdog(config: &Config, watchdog: Watchdog) -> Self {
        watchdog.start();
        Self {
            config: config.clone(),
            owner: OwnerThread::current(),
            watchdog,
            session: None,
            events: VecDeque::new(),
        }
    }

    fn connect(&mut self, connection: Generation, host_index: usize) {
        let filter_handle = FilterHandle::new(connection);
        let socket = SocketShutdownHandle::default();
        let endpoint = Endpoint::new(&self.config, host_index);
        let io_timeout = endpoint.io_timeout;
        let create_filter =
            FrameFilter::prepare(&self.config, host_index, hooks::FILTER_OPTIONS, &filter_handle);
        // The previous connection ends before the next one opens.
        self.session = None;
        self.watchdog.watch_socket(socket.clone());
        let shutdown_handle = socket.clone();
        let pending_connection = PendingConnection::spawn(
            move || connect::open_connection(&endpoint, create_filter()?, &shutdown_handle),
            filter_handle.create_wake_callback(),
        );
        self.session = Some(Session {
            socket,
            filter_handle,
            io_timeout,
            timed_out_method: None,
            pending_connection: Some(pending_connection),
            channels: BTreeMap::new(),
            connection: None,
        });
    }
}

impl Session {
    /// Runs the blocking `call`, which `watchdog` ends if it exceeds `io_timeout`.
    fn run_with_timeout(
        &mut self,
        watchdog: &Watchdog,
        method_name: &'static str,
        call: impl FnOnce(&mut Self),
    ) {
        let deadline = Instant::now() + self.io_timeout;
        watchdog.run_until(deadline, || call(self));
        if Instant::now() >= deadline {
            self.timed_out_method.get_or_insert(method_name);
        }
    }

    /// Returns why the watchdog shut down the socket.
    fn get_shutdown_cause(&self) -> ConnectionError {
        match self.timed_out_method {
            Some(operation) => ConnectionError::TimedOut {
                operation,
                timeout: self.io_timeout,
                setting: "io_timeout",
            },
            None => {
                ConnectionError::Network("the socket was shut down at the drain deadline".into())
            }
        }
    }

    /// Sends `method`, and blocks until its response arrives.
    fn send_method(&mut self, id: Generation, method: Method, events: &mut VecDeque<Event>) {
        let result = match (method, &mut self.connection, self.channels.get_mut(&id)) {
            (Method::OpenChannel, Some(connection), _) => {
                connection.open_channel(None).map(|inner| {
                    let expected =
                        self.filter_handle.register_channel(inner.channel_id(), id, events);
                    self.channels.insert(id, Channel::new(id, inner, expected));
                    MethodResponse::Done
                })
            }
            (Method::CloseChannel, ..) => {
                if let Some(channel) = self.channels.remove(&id) {
                    channel.close();
                }
                Ok(MethodResponse::Done)
            }
            (method, _, Some(channel)) => channel.send_method(method, events),
            _ => return,
        };
        match result {
            Ok(response) => {
                // If the connection ended meanwhile, that event must precede the response.
                self.filter_handle.drain_events(None, events);
                events.push_back(Event::Responded { channel: id, response });
            }
            Err(error) => self.filter_handle.report_channel_error(id, &error, events),
        }
    }

    fn poll_connection(&mut self, events: &mut VecDeque<Event>) {
        let pending_connection = self.pending_connection.as_ref();
        let Some(result) = pending_connection.and_then(PendingConnection::try_receive) else {
            return;
        };
        self.pending_connection = None;
        match result {
            Ok(connection) => {
                self.connection = Some(connection);
                self.filter_handle.report_connected(events);
            }
            Err(cause) => self.filter_handle.report_disconnected(cause, events),
        }
    }
}

impl Transport for AmiquipTransport {
    fn execute(&mut self, command: Command) {
        self.owner.assert_current();
        let events = &mut self.events;
        match (command, &mut self.session) {
            (Command::Connect { connection, host_index }, _) => {
                self.connect(connection, host_index)
            }
            (Command::Abort, _) | (_, None) => self.session = None,
            (Command::Close, Some(session)) => {
                session.run_with_timeout(&self.watchdog, "connection.close", |session| {
                    session.channels.clear();
                    session.connection = None;
                    session.filter_handle.report_disconnected(ConnectionError::Closed, events);
                });
            }
            (Command::SendMethod { channel, method }, Some(session)) => {
                session.run_with_timeout(&self.watchdog, method.name(), |session| {
                    session.send_method(channel, method, events);
                });
            }
            (Command::Settle { channel, tag, method }, Some(session)) => {
                if let Some(channel) = session.channels.get_mut(&channel) {
                    channel.settle(tag, method);
                }
            }
            (Command::LimitBytes { channel, max_bytes, min_messages }, Some(session)) => {
                session.filter_handle.limit_bytes(channel, max_bytes, min_messages);
            }
            (Command::Publish { channel: id, messages }, Some(session)) => {
                if let Some(channel) = session.channels.get(&id)
                    && let Err(error) = channel.publish(&messages)
                {
                    session.filter_handle.report_channel_error(id, &error, events);
                }
            }
        }
    }

    fn poll_events(&mut self, cx: &mut Context<'_>, events: &mut VecDeque<Event>) {
        self.owner.assert_current();
        let Some(session) = &mut self.session else { return events.append(&mut self.events) };
        // The connect thread and deliveries wake this waker too, so it is registered first.
        session.filter_handle.drain_events(Some(cx.waker()), &mut self.events);
        session.poll_connection(&mut self.events);
        for mut event in self.events.drain(..) {
            match &mut event {
                Event::Disconnected { cause, .. } if session.socket.is_shut_down() => {
                    *cause = session.get_shutdown_cause();
                }
                Event::ChannelClosed { channel, .. } => {
                    session.run_with_timeout(&self.watchdog, "channel.close", |session| {
                        session.channels.remove(channel);
                    });
                }
                _ => {}
            }
            events.push_back(event);
        }
        for channel in session.channels.values_mut() {
            channel.poll(events);
        }
    }
}

impl Drop for AmiquipTransport {
    fn drop(&mut self) {
        self.watchdog.stop();
    }
}
