//! The transport's end of a frame filter.

use super::{ExpectedWrites, byte_limit::ByteLimits, write_verifier::ChannelRegistry};
use crate::{
    AmqpError, ConnectionError,
    command_queue::CommandQueue,
    message::FRAME_MAX,
    protocol::{CredentialsStatus, Event, Generation, ServerInfo, ServerVersion},
};
use bytes::Bytes;
use std::{
    collections::{BTreeMap, VecDeque},
    task::Waker,
};

/// An [`Event`] as the filter reports it: with a channel number in place of a generation.
#[derive(Debug, PartialEq)]
pub(super) enum ControlEvent {
    Tuned(ServerInfo),
    Blocked(String),
    Unblocked,
    Credentials(CredentialsStatus),
    Disconnected(ConnectionError),
    ChannelClosed { channel: u16, cause: AmqpError },
    Cancelled { channel: u16 },
    Returned { channel: u16, routing_key: Bytes, properties: Bytes },
    Confirmed { channel: u16, tag: u64, multiple: bool, is_ack: bool },
}

/// Receives the control events of a [`FrameFilter`](super::FrameFilter) in wire order, and
/// registers channels with it.
///
/// The filter queues an event before the library reads its frame, and each `report_*` method drains
/// the queue first. So the broker's reason for a failure always precedes the library's.
pub struct FilterHandle {
    connection: Generation,
    pub(super) events: CommandQueue<ControlEvent>,
    pub(super) byte_limits: ByteLimits,
    pub(super) channel_registry: ChannelRegistry,
    batch: VecDeque<ControlEvent>,
    /// By channel number.
    generations: BTreeMap<u16, Generation>,
    server: ServerInfo,
}

impl FilterHandle {
    /// Creates the handle of the connection whose generation is `connection`.
    pub fn new(connection: Generation) -> Self {
        Self {
            connection,
            events: CommandQueue::new(),
            byte_limits: ByteLimits::default(),
            channel_registry: ChannelRegistry::default(),
            batch: VecDeque::new(),
            generations: BTreeMap::new(),
            server: ServerInfo::rabbitmq(ServerVersion::default(), FRAME_MAX),
        }
    }

    /// Appends the queued events to `events`, and registers `waker`, if given, for the next one.
    pub fn drain_events(&mut self, waker: Option<&Waker>, events: &mut VecDeque<Event>) {
        self.events.take_batch(waker, &mut self.batch);
        while let Some(control_event) = self.batch.pop_front() {
            events.extend(self.translate_event(control_event));
        }
    }

    /// Returns a function that wakes the waker last given to [`drain_events`](Self::drain_events).
    pub fn create_wake_callback(&self) -> impl Fn() + Send + use<> {
        let events = self.events.clone();
        move || events.wake()
    }

    /// Reports that the library has completed its handshake.
    pub fn report_connected(&mut self, events: &mut VecDeque<Event>) {
        self.drain_events(None, events);
        events.push_back(Event::Connected { connection: self.connection, server: self.server });
    }

    /// Reports that the library has closed the connection, or failed to open it.
    pub fn report_disconnected(&mut self, cause: ConnectionError, events: &mut VecDeque<Event>) {
        self.drain_events(None, events);
        events.push_back(Event::Disconnected { connection: self.connection, cause });
    }

    /// Reports that a library call on `channel` has failed with `error`.
    pub fn report_channel_error(
        &mut self,
        channel: Generation,
        error: &dyn std::error::Error,
        events: &mut VecDeque<Event>,
    ) {
        self.drain_events(None, events);
        let cause = AmqpError { code: 0, text: error.to_string() };
        events.push_back(Event::ChannelClosed { channel, cause });
    }

    /// Assigns the generation `channel` to the newly opened channel `number`, after draining the
    /// events of the previous channel with that number. The transport must record each of the
    /// channel's publishes and settlements in the returned queue.
    pub fn register_channel(
        &mut self,
        number: u16,
        channel: Generation,
        events: &mut VecDeque<Event>,
    ) -> ExpectedWrites {
        self.drain_events(None, events);
        self.generations.insert(number, channel);
        self.byte_limits.remove(number);
        self.channel_registry.insert(number)
    }

    /// Executes [`Command::LimitBytes`](crate::protocol::Command::LimitBytes).
    pub fn limit_bytes(&self, channel: Generation, max_bytes: usize, min_messages: usize) {
        let entry = self.generations.iter().find(|(_, generation)| **generation == channel);
        if let Some((number, _)) = entry {
            self.byte_limits.set(*number, max_bytes, min_messages);
        }
    }

    fn translate_event(&mut self, event: ControlEvent) -> Option<Event> {
        let connection = self.connection;
        let get_generation = |number| self.generations.get(&number).copied();
        Some(match event {
            ControlEvent::Tuned(server) => {
                self.server = server;
                return None;
            }
            ControlEvent::Blocked(reason) => Event::Blocked { connection, reason },
            ControlEvent::Unblocked => Event::Unblocked { connection },
            ControlEvent::Credentials(status) => Event::Credentials { connection, status },
            ControlEvent::Disconnected(cause) => Event::Disconnected { connection, cause },
            ControlEvent::ChannelClosed { channel, cause } => {
                Event::ChannelClosed { channel: get_generation(channel)?, cause }
            }
            ControlEvent::Cancelled { channel } => {
                Event::Cancelled { channel: get_generation(channel)? }
            }
            ControlEvent::Returned { channel, routing_key, properties } => {
                Event::Returned { channel: get_generation(channel)?, routing_key, properties }
            }
            ControlEvent::Confirmed { channel, tag, multiple, is_ack } => {
                Event::Confirmed { channel: get_generation(channel)?, tag, multiple, is_ack }
            }
        })
    }
}
