//! Core's [`Transport`] on lapin.

mod channel;
mod connect;
mod deliveries;
mod hooks;
mod low_water;
mod pending_writes;
mod stream;
#[cfg(test)]
mod tests;

use channel::Channel;
use connect::SocketShutdownHandle;
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use lapin::{Connection, protocol::constants::REPLY_SUCCESS};
use rabbitkit_core::{
    Config, ConnectionError,
    driver::{
        BoxFuture, Command, Endpoint, Event, FilterHandle, FrameFilter, Generation, Method,
        MethodResponse, Transport,
    },
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::{Context, Poll},
};

/// Core's [`Transport`] on lapin, with lapin's automatic recovery disabled. It never blocks.
pub(crate) struct LapinTransport {
    config: Config,
    session: Option<Session>,
    events: VecDeque<Event>,
}

/// One connection, or one connection attempt.
struct Session {
    /// Dropped first, so that the socket is shut down before lapin's destructors write to it.
    socket: Option<SocketShutdownHandle>,
    filter_handle: FilterHandle,
    operations: FuturesUnordered<BoxFuture<'static, Completion>>,
    channels: BTreeMap<Generation, Channel>,
    /// The filter reports the broker's `channel.close` before lapin parses it. Dropping the channel
    /// in between would make lapin send a close of its own, whose response ends the connection.
    broker_closed_channels: Vec<Channel>,
    connection: Option<Arc<Connection>>,
}

/// The result of an operation on the connection.
enum Completion {
    Connect(Result<(SocketShutdownHandle, Connection), ConnectionError>),
    OpenChannel(Generation, lapin::Result<lapin::Channel>),
    Close,
}

impl LapinTransport {
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), session: None, events: VecDeque::new() }
    }

    fn connect(&mut self, connection: Generation, host_index: usize) {
        let filter_handle = FilterHandle::new(connection);
        let endpoint = Endpoint::new(&self.config, host_index);
        let create_filter =
            FrameFilter::prepare(&self.config, host_index, hooks::FILTER_OPTIONS, &filter_handle);
        let operation = connect::open_connection(endpoint, create_filter).map(Completion::Connect);
        self.session = Some(Session {
            socket: None,
            filter_handle,
            operations: FuturesUnordered::from_iter([operation.boxed()]),
            channels: BTreeMap::new(),
            broker_closed_channels: Vec::new(),
            connection: None,
        });
    }
}

impl Session {
    /// Starts `operation`, if the connection is open.
    fn start_operation<F>(&mut self, operation: impl FnOnce(Arc<Connection>) -> F)
    where
        F: Future<Output = Completion> + Send + 'static,
    {
        if let Some(connection) = self.connection.clone() {
            self.operations.push(operation(connection).boxed());
        }
    }

    fn poll_operations(&mut self, cx: &mut Context<'_>, events: &mut VecDeque<Event>) {
        while let Poll::Ready(Some(completion)) = self.operations.poll_next_unpin(cx) {
            match completion {
                Completion::Connect(Ok((socket, connection))) => {
                    self.socket = Some(socket);
                    self.connection = Some(Arc::new(connection));
                    self.filter_handle.report_connected(events);
                }
                Completion::Connect(Err(cause)) => {
                    self.filter_handle.report_disconnected(cause, events)
                }
                Completion::OpenChannel(id, Ok(inner)) => {
                    let expected_writes =
                        self.filter_handle.register_channel(inner.id(), id, events);
                    self.channels.insert(id, Channel::new(id, inner, expected_writes));
                    let response = MethodResponse::Done;
                    events.push_back(Event::Responded { channel: id, response });
                }
                Completion::OpenChannel(id, Err(error)) => {
                    self.filter_handle.report_channel_error(id, &error, events);
                }
                Completion::Close => {
                    self.filter_handle.report_disconnected(ConnectionError::Closed, events);
                }
            }
        }
    }
}

impl Transport for LapinTransport {
    fn execute(&mut self, command: Command) {
        match (command, &mut self.session) {
            (Command::Connect { connection, host_index }, _) => {
                self.connect(connection, host_index);
            }
            (Command::Abort, _) | (_, None) => self.session = None,
            (Command::Close, Some(session)) => session.start_operation(async |connection| {
                let _ = connection.close(REPLY_SUCCESS, "OK".into()).await;
                Completion::Close
            }),
            (Command::SendMethod { channel, method: Method::OpenChannel }, Some(session)) => {
                session.start_operation(|connection| async move {
                    Completion::OpenChannel(channel, connection.create_channel().await)
                });
            }
            (Command::SendMethod { channel, method }, Some(session)) => {
                if let Some(channel) = session.channels.get_mut(&channel) {
                    channel.send_method(method);
                }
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
                if let Some(channel) = session.channels.get_mut(&id)
                    && let Err(error) = channel.publish(messages)
                {
                    session.channels.remove(&id);
                    session.filter_handle.report_channel_error(id, &error, &mut self.events);
                }
            }
        }
    }

    fn poll_events(&mut self, cx: &mut Context<'_>, events: &mut VecDeque<Event>) {
        let Some(session) = &mut self.session else { return events.append(&mut self.events) };
        let first_index = events.len();
        events.append(&mut self.events);
        session.poll_operations(cx, events);
        session.filter_handle.drain_events(Some(cx.waker()), events);
        session.channels.retain(|&id, channel| {
            match channel.poll(cx, events) {
                Some(Ok(response)) => events.push_back(Event::Responded { channel: id, response }),
                Some(Err(error)) => session.filter_handle.report_channel_error(id, &error, events),
                None => {}
            }
            !channel.is_closed()
        });
        for event in events.range(first_index..) {
            if let Event::ChannelClosed { channel, cause } = event
                && let Some(channel) = session.channels.remove(channel)
                // Code 0 is an error of the library, after which the drop closes the channel.
                && cause.code != 0
            {
                session.broker_closed_channels.push(channel);
            }
        }
        session.broker_closed_channels.retain(Channel::is_open_in_library);
    }
}
