//! A queue's state, and the node's set of queues.

use super::{
    amqp_error::{self, Resource},
    arguments::{Overflow, QueueSettings, QueueType},
    backlog::{Backlog, Entry},
    clients::{ChannelId, ConnectionId},
    dead_letter::RetainedDeadLetters,
    stream_filter::ChunkFilter,
};
use rabbitkit_core::{AmqpError, Message, QueueSpec, SmolStr};
use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

const ACQUIRED_COUNT: &str = "x-acquired-count";
const DELIVERY_COUNT: &str = "x-delivery-count";

/// Never reused, so a delivery from a deleted queue cannot affect a new queue of the same name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueId(usize);

pub(super) struct Consumer {
    pub id: u64,
    pub channel: ChannelId,
    pub auto_ack: bool,
    pub prefetch: usize,
    pub unacked_count: usize,
    pub priority: i64,
    /// Among consumers of equal priority, the lowest rank receives the next delivery.
    pub round_robin_rank: u64,
    /// Whether the consumer was removed from the round robin for lack of capacity. It rejoins at
    /// the back on its next settlement.
    pub is_blocked: bool,
    /// Whether this single active consumer is being preempted: it receives no further deliveries,
    /// and is deactivated once `unacked_count` is zero.
    pub is_quiescing: bool,
    /// The `x-consumer-timeout` consumer argument of RabbitMQ 4.3.
    pub timeout: Option<Duration>,
    /// The number of timed-out deliveries that the client has not settled.
    pub timed_out_count: usize,
    /// The offset of the next delivery from a stream.
    pub offset: usize,
    pub chunk_filter: Option<ChunkFilter>,
}

impl Consumer {
    pub fn has_capacity(&self) -> bool {
        self.unacked_count < self.prefetch && self.timed_out_count == 0
    }
}

pub(super) struct Queue {
    pub spec: QueueSpec,
    pub settings: QueueSettings,
    pub owner: Option<ConnectionId>,
    pub backlog: Backlog,
    /// Requeued messages in a native delayed retry, keyed by due time and sequence number.
    pub delayed: BTreeMap<(Duration, u64), Entry>,
    /// The enqueue time of each message of a stream, indexed by offset.
    pub arrival_times: Vec<Duration>,
    /// In subscription order.
    pub consumers: Vec<Consumer>,
    /// The id of the single active consumer.
    pub active_consumer_id: Option<u64>,
    pub unacked_count: usize,
    pub retained_dead_letters: RetainedDeadLetters,
    /// Whether a quorum queue has notified its publishers that it is over its length limit.
    pub is_rejecting_publishes: bool,
    pub last_used_at: Duration,
    pub timer_at: Option<Duration>,
}

impl Queue {
    pub fn new(spec: QueueSpec, settings: QueueSettings, owner: Option<ConnectionId>) -> Self {
        Self {
            backlog: Backlog::new(&settings),
            spec,
            settings,
            owner,
            delayed: BTreeMap::new(),
            arrival_times: Vec::new(),
            consumers: Vec::new(),
            active_consumer_id: None,
            unacked_count: 0,
            retained_dead_letters: RetainedDeadLetters::default(),
            is_rejecting_publishes: false,
            last_used_at: Duration::ZERO,
            timer_at: None,
        }
    }

    pub fn get_consumer_mut(&mut self, id: Option<u64>) -> Option<&mut Consumer> {
        self.consumers.iter_mut().find(|consumer| Some(consumer.id) == id)
    }

    pub fn resource(&self) -> Resource<'_> {
        Resource::Queue(&self.spec.name)
    }

    /// Returns whether adding `extra_count` messages, of `extra_bytes` in total, would exceed a
    /// length limit after `scale` is applied to the limit.
    fn exceeds_limit(
        &self,
        extra_count: usize,
        extra_bytes: usize,
        scale: fn(usize) -> usize,
    ) -> bool {
        let QueueSettings { max_length, max_bytes, .. } = self.settings;
        max_length.is_some_and(|max| {
            self.backlog.len() + self.retained_dead_letters.len() + extra_count > scale(max)
        }) || max_bytes.is_some_and(|max| {
            self.backlog.total_bytes() + self.retained_dead_letters.total_bytes() + extra_bytes
                > scale(max)
        })
    }

    pub fn must_drop_head(&self) -> bool {
        self.settings.overflow == Overflow::DropHead && self.exceeds_limit(0, 0, |max| max)
    }

    /// Returns whether the queue rejects a message of `body_size` bytes. A classic queue checks
    /// each message. A quorum queue notifies its publishers, which affects only those that use
    /// confirms.
    pub fn rejects_publish(&self, body_size: usize, uses_confirms: bool) -> bool {
        match self.settings.queue_type {
            QueueType::Quorum => self.is_rejecting_publishes && uses_confirms,
            _ => {
                self.settings.overflow != Overflow::DropHead
                    && self.exceeds_limit(1, body_size, |max| max)
            }
        }
    }

    /// Updates `is_rejecting_publishes`. A quorum queue starts rejecting above its length limit,
    /// and stops at 80% of the limit. `in_transit_size` is the body size of an at-least-once dead
    /// letter that is being forwarded, which still counts toward the limit.
    pub fn update_overflow_state(&mut self, in_transit_size: Option<usize>) {
        let scale = if self.is_rejecting_publishes {
            |max| (max as u128 * 4 / 5) as usize
        } else {
            |max| max
        };
        let extra_count = usize::from(in_transit_size.is_some());
        let is_over_limit = self.exceeds_limit(extra_count, in_transit_size.unwrap_or(0), scale);
        self.is_rejecting_publishes =
            is_over_limit && self.settings.overflow == Overflow::RejectPublish;
    }

    /// Returns the index of the consumer that receives the next delivery.
    pub fn select_consumer(&mut self) -> Option<usize> {
        if self.settings.is_single_active {
            return self.select_active_consumer();
        }
        // A classic queue blocks a consumer without capacity only when a message is ready.
        self.backlog.head()?;
        loop {
            let candidates =
                self.consumers.iter_mut().enumerate().filter(|(_, consumer)| !consumer.is_blocked);
            let (index, consumer) = candidates.min_by_key(|(_, consumer)| {
                (Reverse(consumer.priority), consumer.round_robin_rank)
            })?;
            if consumer.has_capacity() {
                return Some(index);
            }
            consumer.is_blocked = true;
        }
    }

    /// Updates the single active consumer, and returns its index if it has capacity.
    ///
    /// Waiting consumers are ordered by priority, then (on a quorum queue) prefetch, then age. On a
    /// quorum queue, one with a strictly higher priority makes the active consumer quiesce, even if
    /// it is cancelled again before it takes over. A classic queue never preempts.
    fn select_active_consumer(&mut self) -> Option<usize> {
        let is_quorum = self.settings.queue_type == QueueType::Quorum;
        let get_rank = |consumer: &Consumer| {
            (consumer.priority, if is_quorum { consumer.prefetch } else { 0 })
        };
        if self
            .get_consumer_mut(self.active_consumer_id)
            .is_some_and(|consumer| consumer.timed_out_count > 0)
        {
            self.active_consumer_id = None;
        }
        let candidates =
            self.consumers.iter().enumerate().filter(|(_, consumer)| consumer.timed_out_count == 0);
        let (best_index, best) =
            candidates.min_by_key(|(_, consumer)| Reverse(get_rank(consumer)))?;
        let best_priority = best.priority;
        let mut index = best_index;
        if let Some(active_index) =
            self.consumers.iter().position(|consumer| Some(consumer.id) == self.active_consumer_id)
        {
            let active = &mut self.consumers[active_index];
            active.is_quiescing |= is_quorum && best_priority > active.priority;
            if !active.is_quiescing {
                index = active_index;
            } else if active.unacked_count > 0 {
                return None;
            }
            active.is_quiescing = false;
        }
        self.active_consumer_id = Some(self.consumers[index].id);
        self.consumers[index].has_capacity().then_some(index)
    }

    /// Returns `entry` as a consumer receives it, with the redelivered flag and added headers.
    pub fn create_delivery_message(&self, entry: &Entry) -> Message {
        match self.settings.queue_type {
            QueueType::Stream => entry.content.to_stream_delivery(entry.sequence_number),
            QueueType::Quorum if entry.requeue_count > 0 || entry.failure_count > 0 => {
                let acquired_count =
                    if entry.requeue_count > 0 { entry.requeue_count } else { entry.failure_count };
                if self.settings.version.is_at_least_4_3() {
                    let counts =
                        [(ACQUIRED_COUNT, acquired_count), (DELIVERY_COUNT, entry.failure_count)];
                    entry.content.redeliver_with_counts(&counts)
                } else {
                    entry.content.redeliver_with_counts(&[(DELIVERY_COUNT, acquired_count)])
                }
            }
            _ => entry.content.message.clone().with_redelivered(entry.requeue_count > 0),
        }
    }

    /// Returns the time at which `x-expires` deletes the queue if it stays unused.
    pub fn expires_at(&self) -> Option<Duration> {
        Some(self.last_used_at + self.settings.expires.filter(|_| self.consumers.is_empty())?)
    }
}

#[derive(Default)]
pub(super) struct Queues {
    ids: BTreeMap<SmolStr, QueueId>,
    slots: Vec<Option<Box<Queue>>>,
}

impl Queues {
    pub fn find_id(&self, name: &str) -> Option<QueueId> {
        self.ids.get(name).copied()
    }

    pub fn get(&self, id: QueueId) -> Option<&Queue> {
        self.slots[id.0].as_deref()
    }

    pub fn get_mut(&mut self, id: QueueId) -> Option<&mut Queue> {
        self.slots[id.0].as_deref_mut()
    }

    pub fn get_by_name(&self, name: &str) -> Option<&Queue> {
        self.get(self.find_id(name)?)
    }

    /// Returns the queues in creation order, with `None` for each deleted queue.
    pub fn slots(&self) -> impl Iterator<Item = Option<&Queue>> {
        self.slots.iter().map(Option::as_deref)
    }

    /// Returns the queues sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (QueueId, &Queue)> {
        self.ids.values().filter_map(|&id| Some((id, self.get(id)?)))
    }

    /// Returns the id of queue `name`, or an error if the queue does not exist or is exclusive to
    /// a connection other than `connection_id`.
    pub fn resolve_for_connection(
        &self,
        connection_id: ConnectionId,
        name: &str,
    ) -> Result<QueueId, AmqpError> {
        let id = self.find_id(name).ok_or_else(|| amqp_error::not_found(Resource::Queue(name)))?;
        match self.get(id).and_then(|queue| queue.owner) {
            Some(owner) if owner != connection_id => Err(amqp_error::exclusive_access_denied(name)),
            _ => Ok(id),
        }
    }

    pub fn insert(&mut self, queue: Queue) -> QueueId {
        let id = QueueId(self.slots.len());
        self.ids.insert(queue.spec.name.clone(), id);
        self.slots.push(Some(Box::new(queue)));
        id
    }

    pub fn remove(&mut self, id: QueueId) -> Option<Box<Queue>> {
        let queue = self.slots[id.0].take()?;
        self.ids.remove(&queue.spec.name);
        Some(queue)
    }
}
