//! Fault injection.

use super::{ClientId, Model, Timer, consumer_timeout::create_timeout_error};
use rabbitkit_core::{
    ConnectionError, SmolStr,
    driver::{Event, Publication},
};
use std::time::Duration;

/// Two missed heartbeats at the default interval.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

/// How the node responds to a connection attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reachability {
    /// The connection succeeds.
    #[default]
    Reachable,
    /// The connection is refused immediately.
    Refusing,
    /// The node never responds.
    Silent,
}

/// A fault that affects one publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishFault {
    /// The message is not routed, and the publisher receives `basic.nack`.
    Nack,
    /// The message is routed normally, and the publisher receives no confirm.
    LoseConfirm,
}

#[derive(Default)]
pub(super) struct Faults {
    pub reachability: Reachability,
    pub has_alarm: bool,
    publish_faults: Vec<(Option<SmolStr>, PublishFault)>,
    lost_acks: Vec<Option<SmolStr>>,
}

impl Faults {
    pub fn take_publish_fault(&mut self, message: &Publication) -> Option<PublishFault> {
        let destination =
            if message.exchange.is_empty() { &message.routing_key } else { &message.exchange };
        let matches_target =
            |target: &SmolStr| target == destination || *target == message.exchange;
        let index = self
            .publish_faults
            .iter()
            .position(|(target, _)| target.as_ref().is_none_or(matches_target))?;
        Some(self.publish_faults.remove(index).1)
    }

    pub fn take_lost_ack(&mut self, queue: &SmolStr) -> bool {
        let index =
            self.lost_acks.iter().position(|name| name.as_ref().is_none_or(|name| name == queue));
        index.map(|index| self.lost_acks.remove(index)).is_some()
    }
}

impl Model {
    /// Sets how the node responds to new connections. Open connections are not affected.
    pub fn set_reachability(&mut self, reachability: Reachability) {
        self.faults.reachability = reachability;
    }

    /// Applies `fault` to the next publish to `target`, or to any destination if `target` is
    /// `None`. `target` names an exchange, or a queue reached through the default exchange.
    pub fn inject_publish_fault(&mut self, target: Option<&str>, fault: PublishFault) {
        self.faults.publish_faults.push((target.map(SmolStr::new), fault));
    }

    /// Drops the next ack on `queue`, or on any queue if `queue` is `None`, and requeues the
    /// delivery.
    pub fn lose_next_ack(&mut self, queue: Option<&str>) {
        self.faults.lost_acks.push(queue.map(SmolStr::new));
    }

    /// Raises or clears a memory alarm. During the alarm, the node blocks each connection that
    /// publishes.
    pub fn set_alarm(&mut self, is_raised: bool) {
        self.faults.has_alarm = is_raised;
        if is_raised {
            return;
        }
        let connections = self.clients.connections.iter_mut();
        let blocked = connections.filter_map(|(id, connection)| {
            Some((*id, connection.generation, connection.blocked_commands.take()?))
        });
        for (id, connection, blocked_commands) in blocked.collect::<Vec<_>>() {
            self.clients.send_event(id, Event::Unblocked { connection });
            for command in blocked_commands {
                self.handle_command(id, command);
                self.route_dead_letters();
            }
        }
    }

    /// Resets the connection of `client_id`, and discards the events that the client has not taken.
    pub fn reset_connection(&mut self, client_id: ClientId) {
        let client = self.clients.client(client_id);
        let Some(id) = client.connection else { return };
        client.events.retain(|event| matches!(event, Event::Connected { .. }));
        self.disconnect(id, ConnectionError::Network("connection reset by peer".into()));
        self.route_dead_letters();
    }

    /// Drops all further traffic on the connection of `client_id`. Both peers detect the failure
    /// at the 60 s heartbeat timeout.
    pub fn silence_connection(&mut self, client_id: ClientId) {
        let Some(id) = self.clients.client(client_id).connection else { return };
        if let Some(connection) =
            self.clients.connections.get_mut(&id).filter(|connection| !connection.is_silent)
        {
            connection.is_silent = true;
            self.timers.insert((self.now + HEARTBEAT_TIMEOUT, Timer::Heartbeat(id)));
        }
    }

    /// Closes a channel of `client_id` with a consumer timeout error. `channel_index` is taken
    /// modulo the number of open channels.
    pub fn close_channel(&mut self, client_id: ClientId, channel_index: usize) {
        let Some(connection) = self.clients.client(client_id).connection else { return };
        let channels = self.clients.list_channels(connection);
        if let Some(index) = channel_index.checked_rem(channels.len()) {
            self.close_with_error(channels[index], create_timeout_error(Duration::ZERO));
            self.route_dead_letters();
        }
    }

    /// Deletes queue `name` and its messages, as an operator would. Returns whether it existed.
    pub fn delete_queue(&mut self, name: &str) -> bool {
        self.queues.find_id(name).map(|id| self.remove_queue(id)).is_some()
    }
}
