//! The state machine of a publishing connection.

use super::{
    assignment::{WaitingPublishes, assign_channels, has_unassigned_exchange},
    channel::{ChannelState, PublishChannel},
    confirm_tracker::PendingPublish,
    isolation::AcceptedPublishes,
    pool_lease::PoolLease,
    renewal::QueueRenewer,
    request::{CloseRequest, ConnectedCallback, EngineRequest},
    shared::PublisherShared,
};
use crate::{
    Config, ConnectionState, PublishFailureCause,
    backoff::Backoff,
    connection::{CLOSE_GRACE_PERIOD, ConnectionChange, ConnectionManager},
    protocol::{Command, Event, Method},
    runtime::Runtime,
    state_machine::StateMachine,
};
use std::{collections::VecDeque, mem, sync::Arc, task::Waker, time::Instant};

/// The state machine of a publishing connection.
///
/// A channel carries one exchange's publishes at a time, because the broker closes the channel if
/// the exchange is missing or forbidden. Order is therefore preserved per exchange.
pub struct PublishEngine {
    shared: Arc<PublisherShared>,
    lease: PoolLease,
    connection: ConnectionManager,
    requests: VecDeque<EngineRequest>,
    waiting: WaitingPublishes,
    channels: Vec<PublishChannel>,
    accepted_publishes: AcceptedPublishes,
    /// A lower bound on the deadlines of all pending publishes. They are not queued in deadline
    /// order, because a caller that waited for the window can be overtaken.
    earliest_deadline: Option<Instant>,
    /// When channels may be opened again, after one failed to open.
    channel_open_retry_at: Option<Instant>,
    channel_open_backoff: Backoff,
    /// The callbacks that await the first connection. `None` once its result is known.
    connected_callbacks: Option<Vec<ConnectedCallback>>,
    renewer: Option<Box<QueueRenewer>>,
    close_requests: Vec<CloseRequest>,
    /// The last client's close request, once only the connection remains to be closed.
    final_close: Option<CloseRequest>,
}

impl PublishEngine {
    pub(super) fn new(config: &Config, shared: Arc<PublisherShared>, lease: PoolLease) -> Self {
        let runtime = &shared.runtime;
        Self {
            connection: ConnectionManager::new(
                config,
                shared.connection_status.clone(),
                runtime.random(),
                runtime.now(),
            ),
            channel_open_backoff: Backoff::new(runtime.random()),
            shared,
            lease,
            requests: VecDeque::new(),
            waiting: WaitingPublishes::new(),
            accepted_publishes: AcceptedPublishes::default(),
            earliest_deadline: None,
            channels: Vec::new(),
            channel_open_retry_at: None,
            connected_callbacks: Some(Vec::new()),
            renewer: None,
            close_requests: Vec::new(),
            final_close: None,
        }
    }

    /// Returns the runtime that the `PublishLauncher` created for this engine.
    pub fn runtime(&self) -> Arc<dyn Runtime> {
        self.shared.runtime.clone()
    }

    /// Fails the unconfirmed publishes of a lost connection, or reports the result of connecting.
    fn handle_connection_change(&mut self, change: ConnectionChange) {
        let result = match change {
            ConnectionChange::Lost(cause) => {
                // The next connection may reach a node with other limits.
                self.accepted_publishes = AcceptedPublishes::default();
                if let Some(renewer) = &mut self.renewer {
                    renewer.handle_connection_loss(&cause, self.shared.runtime.now());
                }
                let failure_cause = PublishFailureCause::Disconnected(cause);
                for channel in mem::take(&mut self.channels) {
                    self.count_as_unconfirmed(&channel);
                    channel.fail_unconfirmed(&failure_cause, &self.shared);
                }
                return;
            }
            ConnectionChange::Connected => Ok(()),
            ConnectionChange::Failed(error) => {
                self.lease.evict();
                Err(self.shared.fatal_error.get_or_init(|| error).clone())
            }
        };
        for callback in self.connected_callbacks.take().unwrap_or_default() {
            callback(result.clone());
        }
    }

    /// Adds the unconfirmed publishes of the closed `channel` to their clients' close requests,
    /// which report every publish that is lost while they wait.
    fn count_as_unconfirmed(&mut self, channel: &PublishChannel) {
        for close_request in &mut self.close_requests {
            close_request.unconfirmed_count += channel
                .tracker
                .iter()
                .filter(|pending| pending.client_id == close_request.client_id)
                .count();
        }
    }

    /// Takes the clients' requests from the shared queue. Publishes move to `waiting`.
    fn receive_requests(&mut self, waker: Option<&Waker>) {
        self.shared.requests.take_batch(waker, &mut self.requests);
        while let Some(request) = self.requests.pop_front() {
            match (request, &mut self.connected_callbacks) {
                (EngineRequest::Publish(pending, message), _) => {
                    if self.earliest_deadline.is_none_or(|earliest| pending.deadline < earliest) {
                        self.earliest_deadline = Some(pending.deadline);
                    }
                    let queue = self.waiting.entry(message.exchange.clone()).or_default();
                    queue.push_back((pending, message));
                }
                (EngineRequest::NotifyConnected(callback), Some(callbacks)) => {
                    callbacks.push(callback)
                }
                (EngineRequest::NotifyConnected(callback), None) => {
                    callback(self.shared.fatal_error.get().cloned().map_or(Ok(()), Err));
                }
                (EngineRequest::Close(close_request), _) => self.close_requests.push(close_request),
                (EngineRequest::StartRenewer(renewer), _) => match &mut self.renewer {
                    Some(current) => current.replace_targets(*renewer),
                    None => self.renewer = Some(renewer),
                },
            }
        }
    }

    /// Times out each publish whose own deadline, or whose client's close deadline, has passed.
    fn expire_overdue(&mut self, now: Instant) {
        if self.iter_deadlines().all(|deadline| now < deadline) {
            return;
        }
        let timed_out_client_ids: Vec<_> = self
            .close_requests
            .iter()
            .filter(|close_request| close_request.deadline <= now)
            .map(|close_request| close_request.client_id)
            .collect();
        let is_overdue = |pending: &PendingPublish| {
            pending.deadline <= now || timed_out_client_ids.contains(&pending.client_id)
        };
        let overdue_counts: Vec<_> = (self.close_requests.iter())
            .map(|close_request| {
                self.iter_pending()
                    .filter(|pending| {
                        pending.client_id == close_request.client_id && is_overdue(pending)
                    })
                    .count()
            })
            .collect();
        for (close_request, overdue_count) in self.close_requests.iter_mut().zip(overdue_counts) {
            close_request.unconfirmed_count += overdue_count;
        }
        for queue in self.waiting.values_mut() {
            let (expired, remaining): (VecDeque<_>, _) =
                queue.drain(..).partition(|(pending, _)| is_overdue(pending));
            *queue = remaining;
            for (pending, _) in expired {
                self.shared.resolve_timed_out(pending.result_sender);
            }
        }
        self.waiting.retain(|_, queue| !queue.is_empty());
        for channel in &mut self.channels {
            channel.expire_overdue(is_overdue, &self.shared);
        }
        self.earliest_deadline = self.iter_pending().map(|pending| pending.deadline).min();
    }

    /// Assigns channels to the exchanges in `waiting`, sends what each channel accepts, and closes
    /// the retired channels.
    fn send_waiting_publishes(&mut self, now: Instant) {
        for channel in &mut self.channels {
            channel.resume_at = None;
            channel.retire_if_confirm_lost();
        }
        let Some(server) =
            self.connection.get_unblocked_server().filter(|_| self.final_close.is_none())
        else {
            return;
        };
        self.channel_open_retry_at.take_if(|retry_at| *retry_at <= now);
        let can_open = self.channel_open_retry_at.is_none();
        let Self { waiting, channels, connection, shared, accepted_publishes, .. } = self;
        loop {
            let exchange_count = waiting.len();
            let needs_assignment = has_unassigned_exchange(waiting, channels);
            let mut unassigned_deadline = None;
            if needs_assignment {
                unassigned_deadline = assign_channels(
                    waiting,
                    channels,
                    can_open,
                    &shared.pending_rpcs,
                    connection,
                    now,
                );
            }
            for channel in
                channels.iter_mut().filter(|channel| channel.state == ChannelState::Ready)
            {
                let Some(queue) = waiting.get_mut(&channel.exchange) else { continue };
                // Let the channel become idle if an older publish is waiting for a channel.
                let next_deadline = queue.front().map(|(pending, _)| pending.deadline);
                if unassigned_deadline.is_some() && unassigned_deadline < next_deadline {
                    continue;
                }
                channel.send_waiting_publishes(
                    queue,
                    server.frame_max,
                    accepted_publishes,
                    connection,
                    shared,
                    now,
                );
                if queue.is_empty() {
                    waiting.remove(&channel.exchange);
                }
            }
            // A channel whose publishes all failed locally is idle again, and no event will follow.
            if !needs_assignment || waiting.len() == exchange_count {
                break;
            }
        }
        self.close_retired_channels(now);
    }

    /// Closes each retired channel that awaits no confirm, response or RPC reply.
    fn close_retired_channels(&mut self, now: Instant) {
        let Self { channels, connection, shared, .. } = self;
        for channel in channels {
            if channel.state == ChannelState::Retired
                && channel.tracker.is_empty()
                && !connection.is_awaiting_response(channel.id)
                && !shared.pending_rpcs.has_pending_on(channel.id)
            {
                connection.send_method(channel.id, Method::CloseChannel, now);
                channel.state = ChannelState::Closing;
            }
        }
    }

    /// Completes the close requests that have no pending publish. After the last client's, closes
    /// the connection.
    fn advance_close_requests(&mut self, now: Instant) {
        for close_request in mem::take(&mut self.close_requests) {
            // The last client also waits for the publishes of clients that closed earlier.
            let delays_close = |pending: &PendingPublish| {
                pending.client_id == close_request.client_id
                    || close_request.is_last_client && now < close_request.deadline
            };
            if self.iter_pending().any(delays_close) {
                self.close_requests.push(close_request);
            } else if close_request.is_last_client {
                self.final_close = Some(close_request);
            }
        }
        if let Some(close_request) = &self.final_close {
            // An interrupted renewal can leave a duplicate dead letter.
            if let Some(renewer) = &mut self.renewer {
                renewer.stop();
                if renewer.is_busy()
                    && self.connection.get_unblocked_server().is_some()
                    && now < close_request.deadline
                {
                    return;
                }
            }
            self.renewer = None;
            // No publish is in flight, so `channel.close` is unnecessary. After a lost confirm the
            // broker may not be reading, and `connection.close` would only time out.
            let deadline = (now + self.shared.publish_timeout)
                .min(close_request.deadline + CLOSE_GRACE_PERIOD);
            match close_request.unconfirmed_count {
                0 => self.connection.close(deadline, now),
                _ => self.connection.abort(now),
            }
        }
    }

    /// Iterates over the unsent and the unconfirmed publishes.
    fn iter_pending(&self) -> impl Iterator<Item = &PendingPublish> {
        let waiting = self.waiting.values().flatten().map(|(pending, _)| pending);
        waiting.chain(self.channels.iter().flat_map(|channel| channel.tracker.iter()))
    }

    fn iter_deadlines(&self) -> impl Iterator<Item = Instant> {
        self.close_requests
            .iter()
            .map(|close_request| close_request.deadline)
            .chain(self.earliest_deadline)
    }
}

impl StateMachine for PublishEngine {
    fn handle_event(&mut self, event: Event, now: Instant) {
        if let Some(change) = self.connection.handle_event(&event, now) {
            // A client may have requested a close while a blocking transport was stuck in I/O.
            self.receive_requests(None);
            return self.handle_connection_change(change);
        }
        let Some(index) =
            self.channels.iter().position(|channel| Some(channel.id) == event.channel())
        else {
            if let Some(renewer) = &mut self.renewer {
                let wall_time = self.shared.runtime.wall_time();
                renewer.handle_event(event, &mut self.connection, now, wall_time);
            }
            return;
        };
        let channel = &mut self.channels[index];
        match event {
            Event::Confirmed { tag, multiple, is_ack, .. } => {
                let accepted_publishes = &mut self.accepted_publishes;
                channel.handle_confirm(
                    tag,
                    multiple,
                    is_ack,
                    accepted_publishes,
                    &self.shared,
                    now,
                );
            }
            Event::Delivered { message, .. } => channel.handle_reply(message, &self.shared),
            Event::Returned { routing_key, properties, .. } => {
                channel.tracker.mark_returned(&routing_key, &properties);
            }
            Event::Responded { .. } if channel.state == ChannelState::Closing => {
                let cause = PublishFailureCause::TimedOut(self.shared.publish_timeout);
                self.channels.remove(index).fail_unconfirmed(&cause, &self.shared);
            }
            Event::Responded { .. } => {
                self.channel_open_backoff.reset();
                channel.handle_response(&mut self.connection, now);
            }
            Event::ChannelClosed { cause, .. } => {
                let channel = self.channels.remove(index);
                if matches!(channel.state, ChannelState::Opening | ChannelState::Configuring) {
                    // The usual cause is `channel_max`. Idle channels are reassigned meanwhile.
                    self.channel_open_retry_at
                        .get_or_insert_with(|| now + self.channel_open_backoff.next_delay());
                }
                self.accepted_publishes.record_channel_error(&cause);
                self.count_as_unconfirmed(&channel);
                channel.fail_unconfirmed(&PublishFailureCause::ChannelClosed(cause), &self.shared);
            }
            _ => {}
        }
    }

    fn advance(&mut self, waker: &Waker, now: Instant) {
        self.receive_requests(Some(waker));
        self.expire_overdue(now);
        self.advance_close_requests(now);
        if let Some(change) = self.connection.advance(now) {
            self.handle_connection_change(change);
        }
        self.send_waiting_publishes(now);
        if let Some(renewer) = &mut self.renewer
            && let Some(server) = self.connection.get_unblocked_server()
        {
            renewer.advance(&mut self.connection, server, now);
        }
        for channel in &mut self.channels {
            channel.release_permits(self.waiting.get(&channel.exchange).map_or(0, VecDeque::len));
        }
        if self.iter_pending().next().is_none() {
            self.earliest_deadline = None;
        }
        // A throttled channel has a timer, so new publishes need not wake the engine.
        let has_resume_timer = self.channels.iter().any(|channel| channel.resume_at.is_some());
        self.shared.requests.set_wake_threshold(if has_resume_timer { usize::MAX } else { 1 });
        self.advance_close_requests(now);
        if self.is_finished() {
            self.shared.requests.close();
            self.waiting.clear();
            self.channels.clear();
            self.shared.pending_rpcs.clear();
            self.close_requests.clear();
            self.final_close = None;
        }
    }

    fn poll_command(&mut self) -> Option<Command> {
        self.connection.commands.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        let channel_open_retry_at =
            self.channel_open_retry_at.filter(|_| self.connection.get_unblocked_server().is_some());
        let channel_open_retry_at = channel_open_retry_at.filter(|_| self.final_close.is_none());
        let timers = self.channels.iter().map(|channel| channel.resume_at);
        let timers =
            timers.chain([self.connection.poll_timeout(), channel_open_retry_at]).flatten();
        let renewer =
            self.renewer.as_ref().filter(|_| self.connection.get_unblocked_server().is_some());
        let renewal_deadline = renewer.and_then(|renewer| renewer.poll_timeout());
        let renewal_stop_deadline =
            renewer.and(self.final_close.as_ref()).map(|close_request| close_request.deadline);
        self.iter_deadlines()
            .chain(timers)
            .chain(renewal_deadline)
            .chain(renewal_stop_deadline)
            .min()
    }

    fn is_finished(&self) -> bool {
        self.connection.is_closed()
    }
}

/// Dropping the engine, as a runtime does at shutdown, fails every pending publish and request.
impl Drop for PublishEngine {
    fn drop(&mut self) {
        self.lease.evict();
        self.shared.connection_status.set_state(ConnectionState::Closed, self.shared.runtime.now());
        self.shared.requests.close();
        self.shared.pending_rpcs.clear();
    }
}
