//! Inspection of queues, taps and settlements, for a test's assertions.

use super::Controls;
use crate::{model::QueueState, settlement_log::RouteLog};
use rabbitkit_core::{DeadLetter, Failure, Message, Settlement};

impl Controls {
    /// Returns the number of ready messages in `queue`. Unacked deliveries are not counted.
    #[doc(alias("message_count", "queue length"))]
    #[track_caller]
    pub fn depth(&self, queue: &str) -> usize {
        self.queue(queue).ready
    }

    /// Returns the name of every queue, sorted.
    pub fn queue_names(&self) -> Vec<String> {
        self.with_node(|node| node.queues().map(|(name, _)| name.into()).collect())
    }

    /// Returns the message and consumer counts of `queue`.
    #[track_caller]
    pub fn queue(&self, queue: &str) -> QueueState {
        self.expect_queue(queue, self.with_node(|node| node.queue(queue)))
    }

    /// Returns the ready messages of `queue` in delivery order, without consuming them.
    #[doc(alias = "peek")]
    #[track_caller]
    pub fn messages(&self, queue: &str) -> Vec<Message> {
        self.expect_queue(queue, self.with_node(|node| node.messages(queue)))
    }

    /// Returns the bodies of [`messages`](Self::messages), decoded from JSON.
    #[cfg(feature = "json")]
    #[track_caller]
    pub fn json<T: serde::de::DeserializeOwned>(&self, queue: &str) -> Vec<T> {
        self.decode_json(self.messages(queue))
    }

    /// Starts recording the messages routed through `exchange`. A tap is not a binding: a message
    /// that matches no queue is recorded, and is still unroutable.
    #[track_caller]
    pub fn tap(&self, exchange: &str) {
        if !self.with_node(|node| node.tap(exchange)) {
            self.panic_with_report(format_args!("exchange {exchange:?} does not exist"));
        }
    }

    /// Returns the messages routed through `exchange` since [`tap`](Self::tap).
    #[track_caller]
    pub fn tapped(&self, exchange: &str) -> Vec<Message> {
        match self.with_node(|node| node.tapped(exchange).map(<[_]>::to_vec)) {
            Some(messages) => messages,
            None => self.panic_with_report(format_args!(
                "exchange {exchange:?} is not tapped; call `tap` first"
            )),
        }
    }

    /// Returns the bodies of [`tapped`](Self::tapped), decoded from JSON.
    #[cfg(feature = "json")]
    #[track_caller]
    pub fn tapped_json<T: serde::de::DeserializeOwned>(&self, exchange: &str) -> Vec<T> {
        self.decode_json(self.tapped(exchange))
    }

    /// Returns the settlement of each delivery from `queue` so far, oldest first.
    #[track_caller]
    pub fn settlements(&self, queue: &str) -> Vec<Settlement> {
        self.read_route_log(queue, |route| route.settlements.clone())
    }

    /// Returns the failures of the deliveries from `queue`, oldest first.
    #[track_caller]
    pub fn failures(&self, queue: &str) -> Vec<Failure> {
        self.read_route_log(queue, |route| route.failures.clone())
    }

    /// Returns the messages that were dead-lettered from `queue`, with their causes.
    ///
    /// A stream or an `existing` queue does not declare its dead-letter queue to the broker, so
    /// this method reads `{queue}.dlq`. For any other name, use [`messages`](Self::messages) and
    /// [`DeadLetter::read`].
    #[doc(alias("DLQ", "DLX"))]
    #[track_caller]
    pub fn dead_letters(&self, queue: &str) -> Vec<DeadLetter> {
        let messages = self.with_node(|node| {
            node.messages(node.get_dead_letter_queue(queue).unwrap_or(&format!("{queue}.dlq")))
        });
        let Some(messages) = messages else {
            self.panic_with_report(format_args!("no dead-letter queue is known for {queue:?}"))
        };
        // Several source queues may share one dead-letter queue.
        let is_from_queue = |dead_letter: &DeadLetter| {
            dead_letter
                .queue
                .as_ref()
                .is_none_or(|source| source == queue || is_partition_of(source, queue))
        };
        messages.into_iter().map(DeadLetter::read).filter(is_from_queue).collect()
    }

    #[track_caller]
    fn read_route_log<T>(&self, queue: &str, read: impl FnOnce(&RouteLog) -> Vec<T>) -> Vec<T> {
        if let Some(route) = self.settlement_log.lock().0.get(queue) {
            return read(route);
        }
        // Panics for an unknown `queue`, so that a misspelt name does not return an empty list.
        if !self.queue_names().iter().any(|name| is_partition_of(name, queue)) {
            self.queue(queue);
        }
        Vec::new()
    }

    #[track_caller]
    pub(super) fn expect_queue<T>(&self, queue: &str, value: Option<T>) -> T {
        match value {
            Some(value) => value,
            None => self.panic_with_report(format_args!("queue {queue:?} does not exist")),
        }
    }

    #[cfg(feature = "json")]
    #[track_caller]
    fn decode_json<T: serde::de::DeserializeOwned>(&self, messages: Vec<Message>) -> Vec<T> {
        let mut values = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            match rabbitkit_core::Json::from_bytes(message.body()) {
                Ok(json) => values.push(json.0),
                Err(failure) => self.panic_with_report(format_args!(
                    "cannot decode the message at index {index} as JSON: {failure}"
                )),
            }
        }
        values
    }
}

/// Whether `queue` is a partition of the route `route`, which has no queue of its own name.
fn is_partition_of(queue: &str, route: &str) -> bool {
    queue.strip_prefix(route).is_some_and(|suffix| suffix.starts_with(".partition."))
}
