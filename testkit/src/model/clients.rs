//! The node's state for each client, connection and channel.

use super::{Model, backlog::Entry, queue::QueueId};
use rabbitkit_core::driver::{Command, Event, Generation};
use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

/// Identifies a client of a [`Model`]. Like a transport, a client has one connection at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId(usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConnectionId(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChannelId {
    pub connection: ConnectionId,
    pub generation: Generation,
}

#[derive(Default)]
pub(super) struct ClientState {
    pub connection: Option<ConnectionId>,
    pub events: VecDeque<Event>,
}

pub(super) struct Connection {
    pub client_id: ClientId,
    pub generation: Generation,
    /// The commands that the client has sent since a memory alarm blocked the connection.
    pub blocked_commands: Option<VecDeque<Command>>,
    /// Whether all traffic is dropped in both directions, which neither peer has detected yet.
    pub is_silent: bool,
}

#[derive(Default)]
pub(super) struct Channel {
    pub prefetch: u16,
    pub subscription: Option<Subscription>,
    pub last_tag: u64,
    pub unacked: BTreeMap<u64, UnackedDelivery>,
    pub confirms: Option<ConfirmState>,
    /// The time of the next consumer timeout check.
    pub timeout_check_at: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subscription {
    Queue(QueueId),
    /// A direct reply-to consumer, with the numeric suffix of its reply address.
    DirectReplyTo(u64),
}

#[derive(Default)]
pub(super) struct ConfirmState {
    pub publish_count: u64,
    /// Disables `multiple` confirms, because one would also acknowledge the lost confirm's tag.
    pub has_lost_confirm: bool,
}

#[derive(Clone)]
pub(super) struct UnackedDelivery {
    pub queue: QueueId,
    /// The consumer id, or `None` for a `basic.get`.
    pub consumer: Option<u64>,
    pub entry: Entry,
    pub delivered_at: Duration,
    /// The consumer timeout, if one is enforced.
    pub timeout: Option<Duration>,
    /// RabbitMQ 4.3 has requeued the message after a timeout, and only the tag remains.
    pub is_timed_out: bool,
}

#[derive(Default)]
pub(super) struct Clients {
    states: Vec<ClientState>,
    pub connections: BTreeMap<ConnectionId, Connection>,
    pub channels: BTreeMap<ChannelId, Channel>,
}

impl Clients {
    pub fn client(&mut self, client_id: ClientId) -> &mut ClientState {
        &mut self.states[client_id.0]
    }

    /// Returns the outbound event queue of `connection`, unless it is closed or silent.
    pub fn get_event_queue(&mut self, connection: ConnectionId) -> Option<&mut VecDeque<Event>> {
        let client_id =
            self.connections.get(&connection).filter(|connection| !connection.is_silent)?.client_id;
        Some(&mut self.client(client_id).events)
    }

    pub fn send_event(&mut self, connection: ConnectionId, event: Event) {
        if let Some(event_queue) = self.get_event_queue(connection) {
            event_queue.push_back(event);
        }
    }

    pub fn list_channels(&self, connection: ConnectionId) -> Vec<ChannelId> {
        self.channels.keys().copied().filter(|id| id.connection == connection).collect()
    }
}

impl Model {
    /// Adds a client that has no connection yet, and returns its id.
    pub fn add_client(&mut self) -> ClientId {
        self.clients.states.push(ClientState::default());
        ClientId(self.clients.states.len() - 1)
    }

    /// Returns the ids of the clients that have a connection.
    pub fn list_connected_clients(&self) -> Vec<ClientId> {
        let clients = self.clients.states.iter().enumerate();
        clients
            .filter(|(_, client)| client.connection.is_some())
            .map(|(index, _)| ClientId(index))
            .collect()
    }

    /// Returns whether [`take_events`](Self::take_events) has an event for `client_id`.
    pub fn has_events(&self, client_id: ClientId) -> bool {
        !self.clients.states[client_id.0].events.is_empty()
    }

    /// Moves the events that the node has sent to `client_id` to the end of `events`.
    pub fn take_events(&mut self, client_id: ClientId, events: &mut VecDeque<Event>) {
        events.append(&mut self.clients.client(client_id).events);
    }
}
