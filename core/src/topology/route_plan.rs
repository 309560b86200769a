//! The validated settings with which a route consumes its queue.

use super::{AckPolicy, OrderBy, Retry, StreamFilter, StreamStart, exchange::Binding};
use crate::{
    BindingSpec, Headers, Message, QueueSpec, failure::header_names::STREAM_OFFSET,
    transform::Transforms,
};
use smol_str::SmolStr;
use std::time::Duration;

/// The kind of queue that a route consumes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum QueueSource {
    /// A durable classic or quorum queue that the route declares.
    Durable,
    /// A queue that is declared elsewhere, so its type is unknown.
    Existing,
    /// An exclusive or auto-delete queue, which is deleted with its connection or last consumer.
    Temporary,
    /// A temporary queue that the subscription declares, because the broker generates its name.
    ServerNamed(QueueSpec, Vec<BindingSpec>),
    Stream(StreamStart),
}

/// The validated settings of one route.
#[derive(Clone, Debug)]
pub(crate) struct RoutePlan {
    /// Empty for a server-named queue.
    pub queue: SmolStr,
    /// The queues that the route consumes instead of `queue`. Empty without partitions.
    pub partition_queues: Vec<SmolStr>,
    pub source: QueueSource,
    /// The arguments that the queue is declared with.
    pub arguments: Headers,
    /// `None` if the route discards its failures, or rejects them on an existing queue.
    pub dead_letter_queue: Option<SmolStr>,
    /// Whether the queue is declared so that `basic.reject` routes to `dead_letter_queue`.
    pub has_dead_letter_exchange: bool,
    /// Whether a final failure is rejected instead of republished to `dead_letter_queue`.
    pub rejects_failures: bool,
    /// The queue that stores the offset, if the route has a consumer group.
    pub offset_queue: Option<SmolStr>,
    pub stream_filter: Option<StreamFilter>,
    pub retry: Retry,
    pub ack: AckPolicy,
    pub prefetch: Option<u16>,
    /// The initial number of messages in the pipeline at once: the handler count times `batch_size`.
    pub concurrency: usize,
    pub batch_size: usize,
    pub order_by: Option<OrderBy>,
    pub timeout: Option<Duration>,
    pub bindings: Vec<Binding>,
    pub transforms: Transforms,
    /// Whether the handler takes a `Cancellation`.
    pub is_cancellable: bool,
}

impl RoutePlan {
    /// Returns whether the known bindings route a message for `exchange` and `key` to the queue.
    pub fn is_routed_to_queue(&self, exchange: &str, key: &str) -> bool {
        exchange.is_empty() && key == self.queue
            || self.bindings.iter().any(|binding| binding.matches(exchange, key))
    }

    /// Returns whether a failure of `message` is retried in place. An existing queue can be a
    /// stream, to which a retry queue would append the republished message.
    pub fn retries_in_place(&self, message: &Message) -> bool {
        self.retry.is_in_place
            || self.source == QueueSource::Existing && message.header(STREAM_OFFSET).is_some()
    }

    pub fn is_partitioned(&self) -> bool {
        !self.partition_queues.is_empty()
    }

    /// Returns the number of queues that the route consumes.
    pub fn count_queues(&self) -> usize {
        self.partition_queues.len().max(1)
    }

    /// Returns the name of the consumed queue at `partition_index`, which is 0 without partitions.
    pub fn get_queue_name(&self, partition_index: usize) -> &SmolStr {
        self.partition_queues.get(partition_index).unwrap_or(&self.queue)
    }

    /// Returns the queue to which a retry or a replay of a message of `partition_index` returns.
    pub fn get_origin_label(&self, partition_index: usize) -> &str {
        self.partition_queues.get(partition_index).map_or_else(|| self.label(), SmolStr::as_str)
    }

    /// Returns the queue's name for logs, metrics and headers.
    pub fn label(&self) -> &str {
        if self.queue.is_empty() { "(server-named)" } else { &self.queue }
    }
}
