//! Inspects the node without consuming or changing messages.

use super::{Model, arguments::QueueType, queue::Queue};
use rabbitkit_core::{AmqpError, Destination, Message};
use std::fmt;

/// The message and consumer counts of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueState {
    /// Messages ready for delivery. For a stream, all stored messages.
    pub ready: usize,
    /// Messages delivered and not yet settled.
    #[doc(alias = "unacked")]
    pub unsettled: usize,
    /// At-least-once dead letters that their target queues have not confirmed.
    pub pending_dead_letters: usize,
    /// Consumers, including inactive single active consumers.
    pub consumers: usize,
}

impl QueueState {
    fn from_queue(queue: &Queue) -> Self {
        Self {
            ready: queue.backlog.len(),
            unsettled: queue.unacked_count,
            pending_dead_letters: queue.retained_dead_letters.len(),
            consumers: queue.consumers.len(),
        }
    }
}

impl Model {
    /// Returns the counts of queue `name`, if it exists.
    pub fn queue(&self, name: &str) -> Option<QueueState> {
        self.queues.get_by_name(name).map(QueueState::from_queue)
    }

    /// Returns the name and counts of every queue, sorted by name.
    pub fn queues(&self) -> impl Iterator<Item = (&str, QueueState)> {
        self.queues
            .iter()
            .map(|(_, queue)| (queue.spec.name.as_str(), QueueState::from_queue(queue)))
    }

    /// Returns the ready messages of queue `name` in delivery order, with the headers that a
    /// consumer would receive.
    pub fn messages(&self, name: &str) -> Option<Vec<Message>> {
        let queue = self.queues.get_by_name(name)?;
        let mut backlog = queue.backlog.clone();
        Some(
            std::iter::from_fn(|| backlog.pop())
                .map(|entry| queue.create_delivery_message(&entry))
                .collect(),
        )
    }

    /// Starts recording the messages routed through `exchange`. A tap is not a binding, so an
    /// unroutable mandatory message is still returned. Returns whether `exchange` exists.
    pub fn tap(&mut self, exchange: &str) -> bool {
        self.taps.entry(exchange.into()).or_default();
        self.has_exchange(exchange)
    }

    /// Returns whether exchange `name` exists.
    pub fn has_exchange(&self, name: &str) -> bool {
        self.exchanges.get(name).is_some()
    }

    /// Returns the messages routed through `exchange` since [`tap`](Self::tap), if it was called.
    pub fn tapped(&self, exchange: &str) -> Option<&[Message]> {
        self.taps.get(exchange).map(Vec::as_slice)
    }

    /// Returns the messages that clients have published, except the nacked ones.
    pub fn published(&self) -> &[Message] {
        &self.published
    }

    /// Returns the last 1,000 AMQP errors with which the node closed a channel or a connection.
    pub fn errors(&self) -> impl Iterator<Item = &AmqpError> {
        self.journal.errors.iter()
    }

    /// Returns the queue that `queue` dead-letters to through the default exchange, if any.
    pub(crate) fn get_dead_letter_queue(&self, queue: &str) -> Option<&str> {
        let config = self.queues.get_by_name(queue)?.settings.dead_letter.as_ref()?;
        config.routing_key.as_deref().filter(|_| config.exchange.is_empty())
    }

    /// Returns each queue's count of ready and unacked messages or, for a stream, the total lag of
    /// its consumers. A queue's index in the result never changes.
    pub(crate) fn get_backlog_sizes(&self) -> Vec<usize> {
        let count_remaining = |queue: &Queue| match queue.settings.queue_type {
            QueueType::Stream => {
                queue.consumers.iter().map(|consumer| queue.backlog.len() - consumer.offset).sum()
            }
            _ => queue.backlog.len() + queue.unacked_count,
        };
        self.queues.slots().map(|queue| queue.map_or(0, count_remaining)).collect()
    }

    /// Returns whether a timer will move a message toward a consumer or detect a silent
    /// connection. Ignores expiry into a queue that has no consumers.
    pub(crate) fn has_pending_timer_work(&self) -> bool {
        let has_delayed_message = |queue: &Queue| {
            let has_consumers =
                |target| self.queue(target).is_some_and(|target| target.consumers > 0);
            queue.backlog.head().is_some_and(|head| head.expires_at.is_some())
                && queue.settings.dead_letter.is_some()
                && self.get_dead_letter_queue(&queue.spec.name).is_none_or(has_consumers)
        };
        self.queues.slots().flatten().any(|queue| {
            queue.retained_dead_letters.len() > 0
                || !queue.delayed.is_empty()
                || has_delayed_message(queue)
        }) || self.clients.connections.values().any(|connection| connection.is_silent)
    }
}

/// Formats the queues, the bindings and the most recent events. Omits headers and bodies.
impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "queues after {:?}:", self.now)?;
        for (name, QueueState { ready, unsettled, pending_dead_letters, consumers }) in
            self.queues()
        {
            write!(f, "  {name:?}: {ready} ready, {unsettled} unsettled, {consumers} consumers")?;
            if pending_dead_letters > 0 {
                write!(f, ", {pending_dead_letters} pending dead letters")?;
            }
            writeln!(f)?;
        }
        writeln!(f, "bindings:")?;
        for binding in self.exchanges.iter().flat_map(|exchange| &exchange.bindings) {
            let (kind, name) = match &binding.destination {
                Destination::Queue(name) => ("queue", name),
                Destination::Exchange(name) => ("exchange", name),
            };
            writeln!(
                f,
                "  {:?} with key {:?} to {kind} {name:?}",
                binding.source, binding.routing_key
            )?;
        }
        write!(f, "events:\n{}", self.journal)
    }
}
