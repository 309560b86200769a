//! Opens and closes connections and channels, and dispatches their commands.

use super::{
    ClientId, Model, Reachability, Timer, amqp_error,
    clients::{ChannelId, Connection, ConnectionId},
    journal::JournalEvent,
};
use rabbitkit_core::{
    AmqpError, ConnectionError,
    driver::{Command, Event, FRAME_MAX, Generation, ServerInfo},
};

impl Model {
    /// Executes `command` for `client_id`. Ignores a command for a closed connection or channel.
    pub fn execute(&mut self, client_id: ClientId, command: Command) {
        match command {
            Command::Connect { connection, .. } => self.connect(client_id, connection),
            Command::Abort => self.abort(client_id),
            command => {
                if let Some(connection) = self.clients.client(client_id).connection {
                    self.handle_command(connection, command);
                }
            }
        }
        self.route_dead_letters();
    }

    fn connect(&mut self, client_id: ClientId, generation: Generation) {
        self.abort(client_id);
        let event = match self.faults.reachability {
            Reachability::Silent => return,
            Reachability::Refusing => {
                let cause = ConnectionError::Network("connection refused".into());
                Event::Disconnected { connection: generation, cause }
            }
            Reachability::Reachable => {
                let id = ConnectionId(self.serial.next());
                let connection =
                    Connection { client_id, generation, blocked_commands: None, is_silent: false };
                self.clients.connections.insert(id, connection);
                self.clients.client(client_id).connection = Some(id);
                let server = ServerInfo::rabbitmq(self.version.to_server_version(), FRAME_MAX);
                Event::Connected { connection: generation, server }
            }
        };
        self.clients.client(client_id).events.push_back(event);
    }

    fn abort(&mut self, client_id: ClientId) {
        let Some(id) = self.clients.client(client_id).connection.take() else { return };
        // On a silent connection, the node detects the abort only at the heartbeat timeout.
        if self.clients.connections.get(&id).is_some_and(|connection| !connection.is_silent) {
            self.disconnect(id, ConnectionError::Closed);
        }
    }

    pub(super) fn handle_command(&mut self, id: ConnectionId, command: Command) {
        let Some(connection) =
            self.clients.connections.get_mut(&id).filter(|connection| !connection.is_silent)
        else {
            return;
        };
        if let Some(blocked_commands) = &mut connection.blocked_commands {
            return blocked_commands.push_back(command);
        }
        if self.faults.has_alarm && matches!(command, Command::Publish { .. }) {
            connection.blocked_commands = Some([command].into());
            let event = Event::Blocked {
                connection: connection.generation,
                reason: "low on memory".into(),
            };
            return self.clients.send_event(id, event);
        }
        let to_channel_id = |generation| ChannelId { connection: id, generation };
        let (channel, result) = match command {
            Command::SendMethod { channel, method } => {
                (channel, self.handle_method(to_channel_id(channel), method))
            }
            Command::Settle { channel, tag, method } => {
                (channel, self.settle(to_channel_id(channel), tag, method))
            }
            Command::Publish { channel, messages } => (
                channel,
                messages
                    .into_iter()
                    .try_for_each(|message| self.publish(to_channel_id(channel), message)),
            ),
            // The transport applies this limit locally and sends no frame.
            Command::LimitBytes { .. } => return,
            Command::Close | Command::Connect { .. } | Command::Abort => {
                return self.disconnect(id, ConnectionError::Closed);
            }
        };
        if let Err(cause) = result {
            self.close_with_error(to_channel_id(channel), cause);
        }
    }

    /// Closes `channel` with `cause`, or its whole connection if `cause` is a connection error.
    pub(super) fn close_with_error(&mut self, channel: ChannelId, cause: AmqpError) {
        self.journal.record_error(self.now, &cause);
        if amqp_error::is_connection_error(&cause) {
            return self.disconnect(channel.connection, ConnectionError::Refused(cause));
        }
        let event = Event::ChannelClosed { channel: channel.generation, cause };
        self.clients.send_event(channel.connection, event);
        self.close_channels(&[channel]);
    }

    pub(super) fn handle_heartbeat_timeout(&mut self, connection: ConnectionId) {
        self.disconnect(connection, ConnectionError::Network("missed heartbeats".into()));
    }

    pub(super) fn disconnect(&mut self, id: ConnectionId, cause: ConnectionError) {
        let Some(connection) = self.clients.connections.remove(&id) else { return };
        if cause != ConnectionError::Closed {
            self.journal.record_event(self.now, JournalEvent::Disconnected(cause.clone()));
        }
        let client = self.clients.client(connection.client_id);
        if client.connection.take_if(|current| *current == id).is_some() {
            client
                .events
                .push_back(Event::Disconnected { connection: connection.generation, cause });
        }
        let exclusive_queues = self.queues.iter().filter(|(_, queue)| queue.owner == Some(id));
        for queue in exclusive_queues.map(|(queue, _)| queue).collect::<Vec<_>>() {
            self.remove_queue(queue);
        }
        self.close_channels(&self.clients.list_channels(id));
    }

    /// Closes `channels`. Cancels every consumer before requeueing, so that no closing channel
    /// receives a redelivery.
    pub(super) fn close_channels(&mut self, channels: &[ChannelId]) {
        let mut affected_queues: Vec<_> =
            channels.iter().filter_map(|&id| self.unsubscribe(id)).collect();
        for &id in channels {
            let Some(channel) = self.clients.channels.remove(&id) else { continue };
            if let Some(check_at) = channel.timeout_check_at {
                self.timers.remove(&(check_at, Timer::ConsumerTimeout(id)));
            }
            for delivery in channel.unacked.into_values() {
                affected_queues.push(delivery.queue);
                self.requeue_unacked(delivery);
            }
        }
        affected_queues.dedup();
        for queue in affected_queues {
            self.dispatch_queue(queue);
        }
    }
}
