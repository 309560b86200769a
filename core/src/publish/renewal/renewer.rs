//! Schedules the renewals, and runs each on a channel of its own.

use super::{
    target::RenewalTarget,
    transition::{QueueCondition, RenewalState, RenewedQueue, TransitionContext},
};
use crate::{
    AmqpError, ConnectionError,
    command_queue::CommandQueue,
    connection::ConnectionManager,
    protocol::{Event, Generation, Method, ServerInfo},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant, SystemTime},
};

/// Under half of the shortest supported `expires`, 20 s, so that one renewal may fail.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(8);
/// The maximum number of channels that await a response at once.
const MAX_CONCURRENT_RENEWALS: usize = 8;

/// The state machine that renews the derived queues of one service.
pub(crate) struct QueueRenewer {
    queues: Vec<RenewedQueue>,
    /// The due time and index of each queue that has no renewal in progress.
    schedule: BTreeSet<(Instant, usize)>,
    /// The queues that are no longer targets. Each moves to `free_indexes` when it is next due.
    removed_indexes: BTreeSet<usize>,
    /// The unused entries of `queues`.
    free_indexes: BTreeSet<usize>,
    renewals: BTreeMap<Generation, Renewal>,
    /// Receives an item when a queue is found missing.
    missing_queues: CommandQueue<()>,
    /// The broker that the channels in `renewals` are on.
    server: Option<ServerInfo>,
    is_stopping: bool,
}

/// One renewal in progress, on a dedicated channel.
struct Renewal {
    queue_index: usize,
    state: RenewalState,
}

impl QueueRenewer {
    pub fn new(
        targets: Vec<RenewalTarget>,
        missing_queues: CommandQueue<()>,
        now: Instant,
    ) -> Self {
        let to_queue = |target| RenewedQueue { target, condition: QueueCondition::Normal };
        Self {
            schedule: (0..targets.len()).map(|index| (now + RENEWAL_INTERVAL, index)).collect(),
            queues: targets.into_iter().map(to_queue).collect(),
            removed_indexes: BTreeSet::new(),
            free_indexes: BTreeSet::new(),
            renewals: BTreeMap::new(),
            missing_queues,
            server: None,
            is_stopping: false,
        }
    }

    /// Adopts the targets of `new`, which has not run yet. A queue that both have keeps its
    /// schedule, and a renewal in progress completes.
    pub fn replace_targets(&mut self, new: Self) {
        let mut unlisted_indexes: BTreeMap<_, _> = (self.queues.iter().enumerate())
            .filter(|(index, _)| !self.free_indexes.contains(index))
            .map(|(index, queue)| (queue.target.name.clone(), index))
            .collect();
        for (queue, (due, _)) in new.queues.into_iter().zip(new.schedule) {
            if unlisted_indexes.remove(&queue.target.name).is_some() {
                continue;
            }
            let index = self.free_indexes.pop_first().unwrap_or(self.queues.len());
            match self.queues.get_mut(index) {
                Some(entry) => *entry = queue,
                None => self.queues.push(queue),
            }
            self.schedule.insert((due, index));
        }
        self.removed_indexes = unlisted_indexes.into_values().collect();
    }

    /// Starts no further renewal.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Returns whether closing the connection now would interrupt a renewal.
    pub fn is_busy(&self) -> bool {
        self.count_active() > 0
    }

    pub fn handle_connection_loss(&mut self, cause: &ConnectionError, now: Instant) {
        for Renewal { queue_index, state } in std::mem::take(&mut self.renewals).into_values() {
            let queue = &mut self.queues[queue_index];
            let quoted_name = format!("'{}'", queue.target.name);
            if matches!(state, RenewalState::Fetching { .. })
                && matches!(cause, ConnectionError::Refused(error) if error.text.contains(&quoted_name))
            {
                queue.condition = QueueCondition::Unsupported;
            } else if !matches!(state, RenewalState::Idle) {
                self.schedule.insert((now, queue_index));
            }
        }
        for (index, queue) in self.queues.iter_mut().enumerate() {
            if queue.condition == QueueCondition::AccessRefused {
                queue.condition = QueueCondition::Normal;
                self.schedule.insert((now, index));
            }
        }
    }

    /// Handles `event`, or ignores it if its channel is not a renewal's.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
        wall_time: SystemTime,
    ) {
        let Some(channel) = event.channel() else { return };
        let Some(server) = self.server else { return };
        let Some(Renewal { queue_index, state }) = self.renewals.remove(&channel) else { return };
        let queue = &mut self.queues[queue_index];
        let mut transition =
            TransitionContext { queue, channel, connection, server, now, wall_time };
        let state = match (state, event) {
            (RenewalState::Idle, Event::ChannelClosed { .. }) => return,
            (state, Event::ChannelClosed { cause, .. }) => {
                return self.handle_channel_error(queue_index, &state, &cause, now);
            }
            (RenewalState::Closing, Event::Responded { .. }) => {
                return self.reschedule(queue_index, now);
            }
            (RenewalState::Idle, _) => RenewalState::Idle,
            (state, event) => {
                let next = transition.apply_event(state, event);
                if matches!(next, RenewalState::Idle) {
                    self.reschedule(queue_index, now);
                }
                next
            }
        };
        self.renewals.insert(channel, Renewal { queue_index, state });
    }

    /// Closes the channels whose deadline has passed, and starts the renewals that are due. Call it
    /// only while the connection is open and not blocked.
    pub fn advance(
        &mut self,
        connection: &mut ConnectionManager,
        server: ServerInfo,
        now: Instant,
    ) {
        self.server = Some(server);
        for (channel, renewal) in &mut self.renewals {
            if renewal.state.get_deadline().is_some_and(|deadline| deadline <= now) {
                connection.send_method(*channel, Method::CloseChannel, now);
                renewal.state = RenewalState::Closing;
            }
        }
        while self.get_next_start().is_some_and(|due| due <= now)
            && let Some((_, queue_index)) = self.schedule.pop_first()
        {
            if self.removed_indexes.remove(&queue_index) {
                self.free_indexes.insert(queue_index);
                continue;
            }
            let idle_renewal = self
                .renewals
                .iter()
                .find(|(_, renewal)| matches!(renewal.state, RenewalState::Idle));
            let (channel, state) = match idle_renewal {
                Some((channel, _)) => {
                    let name = self.queues[queue_index].target.name.clone();
                    connection.send_method(*channel, Method::DeclareQueuePassive(name), now);
                    (*channel, RenewalState::DeclaringPassively)
                }
                None => (connection.open_channel(now), RenewalState::Opening),
            };
            self.renewals.insert(channel, Renewal { queue_index, state });
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines = self.renewals.values().filter_map(|renewal| renewal.state.get_deadline());
        deadlines.chain(self.get_next_start()).min()
    }

    fn get_next_start(&self) -> Option<Instant> {
        let can_start = !self.is_stopping && self.count_active() < MAX_CONCURRENT_RENEWALS;
        self.schedule.first().map(|(due, _)| *due).filter(|_| can_start)
    }

    fn count_active(&self) -> usize {
        let states = self.renewals.values().map(|renewal| &renewal.state);
        states
            .filter(|state| {
                !matches!(state, RenewalState::Idle | RenewalState::AwaitingRequeue { .. })
            })
            .count()
    }

    fn reschedule(&mut self, queue_index: usize, now: Instant) {
        self.schedule.insert((now + RENEWAL_INTERVAL, queue_index));
    }

    fn handle_channel_error(
        &mut self,
        queue_index: usize,
        state: &RenewalState,
        cause: &AmqpError,
        now: Instant,
    ) {
        let queue = &mut self.queues[queue_index];
        tracing::debug!(queue = queue.target.name.as_str(), %cause, "cannot renew a queue");
        match (state, cause.code) {
            (_, AmqpError::NOT_FOUND) if queue.condition != QueueCondition::Missing => {
                queue.condition = QueueCondition::Missing;
                if !self.removed_indexes.contains(&queue_index) {
                    self.missing_queues.push(());
                }
            }
            (RenewalState::Confirming { .. }, _) => queue.record_republish_failure(),
            (_, AmqpError::ACCESS_REFUSED | AmqpError::RESOURCE_LOCKED) => {
                queue.condition = QueueCondition::AccessRefused;
                return;
            }
            _ => {}
        }
        self.reschedule(queue_index, now);
    }
}
