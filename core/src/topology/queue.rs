//! The builder of a queue and its consumer settings.

use super::{
    Exchange, HeaderMatch, OrderBy, Retry, StreamFilter, exchange::Binding,
    millis::to_millis_argument,
};
use crate::{FieldValue, Headers};
use smol_str::{SmolStr, format_smolstr};
use std::time::{Duration, SystemTime};

/// A queue definition: its type, arguments and bindings, and how a route consumes it.
///
/// The builder methods never fail. An invalid setting, such as one that the queue type does not
/// support, is reported at start.
#[doc(alias = "queue.declare")]
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    pub(crate) name: SmolStr,
    pub(super) kind: QueueKind,
    pub(super) exclusive: bool,
    pub(super) auto_delete: bool,
    pub(super) arguments: Headers,
    pub(crate) bindings: Vec<Binding>,
    pub(super) dead_letter_target: DeadLetterTarget,
    /// `None` for the default, which depends on `partition_count`.
    pub(super) retry: Option<Retry>,
    pub(crate) ack: AckPolicy,
    pub(super) prefetch: Option<u16>,
    pub(crate) concurrency: usize,
    pub(super) order_by: Option<OrderBy>,
    pub(super) partition_count: Option<usize>,
    /// The maximum number of messages per handler invocation.
    pub(crate) batch_size: usize,
    pub(crate) timeout: Option<Duration>,
    pub(super) is_python_compatible: bool,
    pub(super) start: Option<StreamStart>,
    pub(super) consumer_group: Option<SmolStr>,
    pub(super) stream_filter: Option<StreamFilter>,
    pub(super) rejects_failures: bool,
    /// Whether the declaration has no dead-letter or overflow argument that the user did not set.
    pub(crate) omits_default_arguments: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QueueKind {
    Quorum,
    Classic,
    Stream,
    ServerNamed,
    Existing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum DeadLetterTarget {
    Derived,
    Named(SmolStr),
    Discarded,
}

/// When a delivery is acknowledged, and how a handler failure is settled.
#[doc(alias("acknowledgement", "ack_mode"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AckPolicy {
    /// Acks after the handler succeeds. A failure is retried, then dead-lettered. This is not
    /// AMQP's `no-ack` mode.
    #[default]
    Auto,
    /// The handler settles through its [`Acker`](crate::Acker). Taking one as an argument selects
    /// this policy.
    Manual,
    /// Requeues a transient failure after a growing backoff, up to the queue's delivery limit. A
    /// permanent failure is dead-lettered.
    RequeueOnError,
    /// Acks just before the handler runs, so a crash loses the message instead of redelivering it.
    /// A failure is dead-lettered without a retry.
    #[doc(alias = "at-most-once")]
    AckFirst,
}

/// What a queue at its length limit does with a new message: the `x-overflow` argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Nacks the publish. This is the default.
    RejectPublish,
    /// Dead-letters the oldest message. A quorum queue then dead-letters at most once.
    DropHead,
}

/// The position at which a route starts to read a stream.
#[doc(alias = "x-stream-offset")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StreamStart {
    /// The oldest retained message.
    First,
    /// The newest chunk of messages.
    Last,
    /// The next message that is published.
    #[default]
    Next,
    /// The message with this offset.
    Offset(u64),
    /// The chunk that contains this timestamp, with a precision of one second.
    Time(SystemTime),
}

impl Queue {
    /// Creates a quorum queue, which is durable and replicated. This is the recommended type.
    pub fn quorum(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), QueueKind::Quorum)
    }

    /// Creates a classic queue, which is durable and stored on one node.
    pub fn classic(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), QueueKind::Classic)
    }

    /// Creates a stream, an append-only log. Consuming removes no message, and failures are retried
    /// in place. A route needs [`consumer_group`](Self::consumer_group) or
    /// [`start_at`](Self::start_at).
    pub fn stream(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), QueueKind::Stream)
    }

    /// Refers to a queue that is declared elsewhere. The queue itself is not redeclared, but its
    /// bindings, retry queues and dead-letter queue are still declared.
    #[doc(alias = "passive")]
    pub fn existing(name: impl AsRef<str>) -> Self {
        Self::new(name.as_ref(), QueueKind::Existing)
    }

    /// Creates an exclusive queue that the broker names, so that each instance receives every
    /// message of a broadcast. It is deleted with its connection, and a new one is declared after a
    /// reconnect.
    #[doc(alias("anonymous", "temporary"))]
    pub fn server_named() -> Self {
        Self::new("", QueueKind::ServerNamed).exclusive()
    }

    fn new(name: &str, kind: QueueKind) -> Self {
        Self {
            name: name.into(),
            kind,
            exclusive: false,
            auto_delete: false,
            arguments: Headers::new(),
            bindings: Vec::new(),
            dead_letter_target: DeadLetterTarget::Derived,
            retry: None,
            ack: AckPolicy::Auto,
            prefetch: None,
            concurrency: 1,
            order_by: None,
            partition_count: None,
            batch_size: 1,
            timeout: None,
            is_python_compatible: false,
            start: None,
            consumer_group: None,
            stream_filter: None,
            rejects_failures: false,
            omits_default_arguments: false,
        }
    }

    /// Returns the queue's name, which is empty for a server-named queue.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Binds the queue to `exchange` with the binding key `key`. On a topic exchange, a word in
    /// braces, as in `order.{region}.*`, is a named `*` wildcard.
    #[doc(alias = "queue.bind")]
    pub fn bind(mut self, exchange: Exchange, key: impl AsRef<str>) -> Self {
        self.bindings.push(Binding::from_key(exchange, key.as_ref()));
        self
    }

    /// Binds the queue to the headers exchange `exchange`, matching `rule`.
    pub fn bind_headers(mut self, exchange: Exchange, rule: HeaderMatch) -> Self {
        self.bindings.push(Binding::from_headers(exchange, rule));
        self
    }

    /// Sets the retry policy. The default retries after 1, 10 and 60 seconds.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = Some(retry);
        self
    }

    /// Sets the acknowledgement policy. The default is [`AckPolicy::Auto`].
    pub fn ack(mut self, policy: AckPolicy) -> Self {
        self.ack = policy;
        self
    }

    /// Sets a fixed prefetch count (QoS): the maximum number of unacked deliveries. By default the
    /// prefetch adapts to the handler's throughput.
    #[doc(alias("qos", "basic.qos", "prefetch_count"))]
    pub fn prefetch(mut self, count: u16) -> Self {
        self.prefetch = Some(count);
        self
    }

    /// Sets the number of handlers that run concurrently. The default of 1 preserves message order.
    #[doc(alias("workers", "parallelism"))]
    pub fn concurrency(mut self, handler_count: usize) -> Self {
        self.concurrency = handler_count;
        self
    }

    /// Sets the timeout of each handler attempt, excluding middleware.
    ///
    /// An async handler is cancelled at the timeout, which is a transient failure. A blocking
    /// handler cannot be cancelled: it can check the [`Deadline`](crate::Deadline) extractor, and a
    /// result that it returns late still applies.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Declares the queue and its dead-letter queue as the Python package `rabbitkit` does, so
    /// that a service in either language can start first.
    ///
    /// This disables two defaults: broker-side dead-lettering becomes at-most-once, and a full
    /// queue dead-letters its oldest message instead of rejecting the newest.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Declaration, Queue, Router};
    ///
    /// let shared = Router::<Blocking>::new().declare(Queue::quorum("orders").python_compatible());
    /// let Declaration::Queue(orders) = &shared.topology()?.declarations[0] else { panic!() };
    /// assert_eq!(orders.arguments.get("x-overflow"), None);
    /// # Ok::<(), rabbitkit_core::TopologyError>(())
    /// ```
    pub fn python_compatible(mut self) -> Self {
        self.is_python_compatible = true;
        self
    }

    /// Handles messages with the same key one at a time and in order, and the others concurrently.
    ///
    /// A message that is retried through a retry queue re-enters at the tail of the queue, behind
    /// later messages with its key. With [`Retry::in_place`], those messages wait for the retry.
    ///
    /// ```
    /// use rabbitkit_core::{OrderBy, Queue, Retry};
    ///
    /// let ledger = Queue::quorum("ledger")
    ///     .concurrency(16)
    ///     .order_by(OrderBy::Header("account".into()))
    ///     .retry(Retry::after_secs([1, 5]).in_place());
    /// # assert_eq!(ledger.name(), "ledger");
    /// ```
    pub fn order_by(mut self, key: OrderBy) -> Self {
        self.order_by = Some(key);
        self
    }

    /// Splits a quorum queue into `partition_count` queues by the hash of its
    /// [`order_by`](Self::order_by) key, and spreads them over the running instances. Each key stays
    /// in order across all instances. The count and the key cannot change while the queues exist.
    ///
    /// It needs a binding, and RabbitMQ's `rabbitmq_consistent_hash_exchange` plugin.
    /// [`concurrency`](Self::concurrency) bounds all partitions of one instance together. Unless
    /// [`retry`](Self::retry) is set, retries happen in place. A `retry` without
    /// [`Retry::in_place`] lets later messages overtake the failed one.
    ///
    /// ```
    /// use rabbitkit_core::{Exchange, OrderBy, Queue};
    ///
    /// let orders = Queue::quorum("orders")
    ///     .bind(Exchange::topic("shop"), "order.#")
    ///     .order_by(OrderBy::Header("account".into()))
    ///     .partitions(16);
    /// # assert_eq!(orders.name(), "orders");
    /// ```
    #[doc(alias("sharding", "x-consistent-hash"))]
    pub fn partitions(mut self, partition_count: usize) -> Self {
        self.partition_count = Some(partition_count);
        self
    }

    /// Sets the name of the dead-letter queue (DLQ). The default is `<queue>.dlq`.
    #[doc(alias("dlq", "dlx"))]
    pub fn dead_letter_queue(mut self, name: impl AsRef<str>) -> Self {
        self.dead_letter_target = DeadLetterTarget::Named(name.as_ref().into());
        self
    }

    /// Discards messages instead of dead-lettering them, and declares no dead-letter queue.
    pub fn discard_failures(mut self) -> Self {
        self.dead_letter_target = DeadLetterTarget::Discarded;
        self
    }

    /// Sends a message that has failed for the last time to the queue's own dead-letter exchange
    /// (DLX), with `basic.reject`. The dead letter does not carry the error, and **a queue without
    /// a DLX drops the message**.
    ///
    /// On an existing queue with in-place retries, the route declares nothing and needs only read
    /// permission.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Declaration, Queue, Retry, Router};
    ///
    /// let retry = Retry::after_secs([1]).in_place();
    /// let orders = Queue::existing("legacy.orders").retry(retry).reject_failures();
    /// let topology = Router::<Blocking>::new().route(orders, || ()).topology()?;
    /// assert_eq!(topology.declarations, [Declaration::ExistingQueue("legacy.orders".into())]);
    /// # Ok::<(), rabbitkit_core::TopologyError>(())
    /// ```
    #[doc(alias = "dlx")]
    pub fn reject_failures(mut self) -> Self {
        self.rejects_failures = true;
        self
    }

    /// Makes a classic queue exclusive: only this connection can use it, and it is deleted when the
    /// connection closes.
    pub fn exclusive(mut self) -> Self {
        self.exclusive = true;
        self
    }

    /// Makes the broker delete a classic queue when its last consumer is cancelled.
    pub fn auto_delete(mut self) -> Self {
        self.auto_delete = true;
        self
    }

    /// Stores the stream offset on the broker under `name`, and resumes there after a restart. A
    /// new group starts at the first message, unless [`start_at`](Self::start_at) says otherwise.
    ///
    /// One instance of a group reads at a time, and the others are on standby.
    pub fn consumer_group(mut self, name: impl AsRef<str>) -> Self {
        self.consumer_group = Some(name.as_ref().into());
        self
    }

    /// Sets the position at which to start reading a stream. With a
    /// [`consumer_group`](Self::consumer_group) it applies only to a new group, and otherwise at
    /// every start.
    pub fn start_at(mut self, start: StreamStart) -> Self {
        self.start = Some(start);
        self
    }

    /// Handles only the messages of a stream that match `filter`, and skips the others.
    #[doc(alias = "x-stream-filter")]
    pub fn filter(mut self, filter: StreamFilter) -> Self {
        self.stream_filter = Some(filter);
        self
    }

    /// Sets `x-single-active-consumer`: the broker delivers to one consumer, and fails over to
    /// another when that one is cancelled or disconnects.
    #[doc(alias("x-single-active-consumer", "sac"))]
    pub fn single_active_consumer(self) -> Self {
        self.argument("x-single-active-consumer", true)
    }

    /// Sets `x-message-ttl`: the broker dead-letters a message that has been queued for `ttl`.
    #[doc(alias = "x-message-ttl")]
    pub fn message_ttl(self, ttl: Duration) -> Self {
        self.argument("x-message-ttl", to_millis_argument(ttl))
    }

    /// Sets `x-expires`: the broker deletes the queue and its messages once it has been unused for
    /// `idle_time`.
    #[doc(alias = "x-expires")]
    pub fn expires(self, idle_time: Duration) -> Self {
        self.argument("x-expires", to_millis_argument(idle_time))
    }

    /// Sets `x-max-length`, the maximum number of ready messages.
    #[doc(alias = "x-max-length")]
    pub fn max_length(self, message_count: u32) -> Self {
        self.argument("x-max-length", i64::from(message_count))
    }

    /// Sets `x-max-length-bytes`, the maximum total body size of the ready messages.
    #[doc(alias = "x-max-length-bytes")]
    pub fn max_bytes(self, bytes: u64) -> Self {
        self.argument("x-max-length-bytes", i64::try_from(bytes).unwrap_or(i64::MAX))
    }

    /// Sets `x-overflow`, the behaviour at [`max_length`](Self::max_length) or
    /// [`max_bytes`](Self::max_bytes).
    #[doc(alias = "x-overflow")]
    pub fn overflow(self, overflow: Overflow) -> Self {
        let value = match overflow {
            Overflow::RejectPublish => "reject-publish",
            Overflow::DropHead => "drop-head",
        };
        self.argument("x-overflow", value)
    }

    /// Sets `x-max-priority`, which gives a classic queue the priorities 0 to `max_priority`.
    #[doc(alias = "x-max-priority")]
    pub fn max_priority(self, max_priority: u8) -> Self {
        self.argument("x-max-priority", i64::from(max_priority))
    }

    /// Sets `x-delivery-limit`: a quorum queue dead-letters a poison message that has been requeued
    /// more than `requeue_count` times, for example by consumer crashes. RabbitMQ 4 defaults to 20.
    #[doc(alias("x-delivery-limit", "poison"))]
    pub fn delivery_limit(self, requeue_count: u32) -> Self {
        self.argument("x-delivery-limit", i64::from(requeue_count))
    }

    /// Sets `x-consumer-timeout`, the time for which the broker lets a delivery stay unacked.
    #[doc(alias = "x-consumer-timeout")]
    pub fn consumer_timeout(self, timeout: Duration) -> Self {
        self.argument("x-consumer-timeout", to_millis_argument(timeout))
    }

    /// Sets `x-max-age`, a stream's retention time, with a precision of one second.
    #[doc(alias("x-max-age", "retention"))]
    pub fn max_age(self, age: Duration) -> Self {
        self.argument("x-max-age", format!("{}s", age.as_secs()))
    }

    /// Sets a declaration argument that has no dedicated method.
    pub fn argument(mut self, name: &str, value: impl Into<FieldValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }

    /// Returns the retry policy. The default of a partitioned queue keeps each key in order.
    pub(crate) fn get_retry(&self) -> Retry {
        match &self.retry {
            Some(retry) => retry.clone(),
            None if self.partition_count.is_some() => Retry::default().in_place(),
            None => Retry::default(),
        }
    }

    /// Returns whether the queue is declared as a stream, or is an existing queue with a stream
    /// setting.
    pub(super) fn is_stream(&self) -> bool {
        let has_stream_setting =
            self.start.is_some() || self.consumer_group.is_some() || self.stream_filter.is_some();
        self.kind == QueueKind::Stream || self.kind == QueueKind::Existing && has_stream_setting
    }

    /// Returns the queue's description for error messages, such as `queue "orders"`.
    pub(crate) fn describe(&self) -> String {
        match self.kind {
            QueueKind::ServerNamed => "a server-named queue".into(),
            _ => format!("queue {:?}", self.name),
        }
    }

    /// Prepends `prefix` and a dot to the name, unless the queue is existing or server-named.
    pub(crate) fn add_name_prefix(&mut self, prefix: &str) {
        if !matches!(self.kind, QueueKind::Existing | QueueKind::ServerNamed) {
            self.name = format_smolstr!("{prefix}.{}", self.name);
        }
    }
}
