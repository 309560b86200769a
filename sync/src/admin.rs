//! The blocking admin API, and the thread that drives its connection.

use crate::{
    runtime::{ThreadRuntime, current_thread_waker, park_until, spawn_detached},
    transport::AmiquipTransport,
};
use rabbitkit_core::{
    AdminError, BatchedDelivery, BindingSpec, Config, DeliveryTag, Error, ExchangeSpec, Message,
    QueueDepth, QueueSpec, ServerVersion, SmolStr, Topology,
    driver::{
        AdminClient, AdminEngine, Driver, Runtime, SettleMethod, StateMachine, UnackedBatch,
        UnackedDelivery,
    },
};
use std::{sync::Arc, task::Context};

/// Declares, binds, inspects, purges and deletes queues and exchanges, and fetches messages, over
/// AMQP. Any number of threads may use it at once. Clones share one connection.
///
/// A method that the broker rejects affects no other call and no unacked delivery. Each response is
/// awaited for at most [`Config::io_timeout`]. A connection loss fails the calls in progress or,
/// if there are none, the next call. Later calls use a new connection.
///
/// ```no_run
/// use rabbitkit_sync::prelude::*;
///
/// let admin = Admin::connect(Config::from_env()?)?;
/// println!("{} ready", admin.get_depth("orders.dlq")?.ready_count);
/// if let Some(delivery) = admin.get("orders.dlq")? {
///     println!("{:?}", delivery.message().headers());
///     delivery.requeue()?;
/// }
/// admin.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias("Channel", "management"))]
pub struct Admin(AdminClient);

impl Admin {
    /// Opens a dedicated connection. Every host is tried at least once, and attempts continue until
    /// [`Config::start_timeout`] has elapsed.
    ///
    /// # Errors
    /// [`Error::Config`], or [`Error::Connect`] if no host accepts the connection.
    pub fn connect(config: Config) -> Result<Self, Error> {
        let thread_runtime = Arc::new(ThreadRuntime::default());
        let runtime: Arc<dyn Runtime> = thread_runtime.clone();
        let spawn_driver = |engine| {
            let config = config.clone();
            spawn_detached("rabbitkit-admin", move || run_driver(engine, &config, thread_runtime));
        };
        runtime.block_on(AdminClient::connect(&config, runtime.clone(), spawn_driver)).map(Self)
    }

    /// Returns the version of the broker that was connected to last.
    pub fn server_version(&self) -> ServerVersion {
        self.0.server_version()
    }

    /// Declares `topology` in order, as a service does at startup, and stops at the first error.
    /// Exclusive queues and their bindings are skipped, because they belong to the connection of
    /// their consumer. An existing dead-letter queue is accepted with any arguments.
    pub fn declare_topology(&self, topology: &Topology) -> Result<(), AdminError> {
        self.block_on(self.0.declare_topology(topology))
    }

    /// Declares a queue and returns its name, which the broker generates if `spec.name` is empty.
    /// The broker rejects a `spec` that differs from the existing queue with reply code 406.
    #[doc(alias = "queue_declare")]
    pub fn declare_queue(&self, spec: QueueSpec) -> Result<SmolStr, AdminError> {
        self.block_on(self.0.declare_queue(spec))
    }

    /// Declares an exchange. The broker rejects a `spec` that differs from the existing exchange
    /// with reply code 406.
    #[doc(alias = "exchange_declare")]
    pub fn declare_exchange(&self, spec: ExchangeSpec) -> Result<(), AdminError> {
        self.block_on(self.0.declare_exchange(spec))
    }

    /// Binds a queue or an exchange to the exchange `spec.source`.
    #[doc(alias("queue_bind", "exchange_bind"))]
    pub fn bind(&self, spec: BindingSpec) -> Result<(), AdminError> {
        self.block_on(self.0.bind(spec))
    }

    /// Checks with a passive declare that `queue` exists. If it does not, the error's
    /// [`is_not_found`](AdminError::is_not_found) is true.
    #[doc(alias("queue_exists", "passive"))]
    pub fn check_queue(&self, queue: &str) -> Result<(), AdminError> {
        self.block_on(self.0.check_queue(queue))
    }

    /// Checks with a passive declare that `exchange` exists. If it does not, the error's
    /// [`is_not_found`](AdminError::is_not_found) is true.
    #[doc(alias = "exchange_exists")]
    pub fn check_exchange(&self, exchange: &str) -> Result<(), AdminError> {
        self.block_on(self.0.check_exchange(exchange))
    }

    /// Returns the number of ready messages and of consumers of `queue`.
    ///
    /// The broker reports zeros for a quorum queue that is slow to respond, so such a query is
    /// repeated for up to `io_timeout`. A quorum queue without a leader still reports zeros.
    #[doc(alias("message_count", "queue_length"))]
    pub fn get_depth(&self, queue: &str) -> Result<QueueDepth, AdminError> {
        self.block_on(self.0.get_depth(queue))
    }

    /// Deletes the ready messages of `queue`, and returns their number.
    #[doc(alias = "queue_purge")]
    pub fn purge_queue(&self, queue: &str) -> Result<u32, AdminError> {
        self.block_on(self.0.purge_queue(queue))
    }

    /// Deletes `queue` with its messages, and returns their number. A missing queue is no error.
    #[doc(alias = "queue_delete")]
    pub fn delete_queue(&self, queue: &str) -> Result<u32, AdminError> {
        self.block_on(self.0.delete_queue(queue))
    }

    /// Deletes `exchange` with its bindings. A missing exchange is no error.
    #[doc(alias = "exchange_delete")]
    pub fn delete_exchange(&self, exchange: &str) -> Result<(), AdminError> {
        self.block_on(self.0.delete_exchange(exchange))
    }

    /// Fetches the first ready message of `queue` with `basic.get`, or returns `None` if there is
    /// none. Each unsettled [`Delivery`] occupies one channel.
    #[doc(alias("basic_get", "peek"))]
    pub fn get(&self, queue: &str) -> Result<Option<Delivery>, AdminError> {
        Ok(self.block_on(self.0.get(queue))?.map(Delivery))
    }

    /// Fetches up to `max_count` messages with one `basic.get` each. This is slower than
    /// [`consume_batch`](Self::consume_batch), but returns as soon as `queue` is empty and does not
    /// delete an auto-delete queue.
    pub fn get_batch(&self, queue: &str, max_count: u16) -> Result<DeliveryBatch, AdminError> {
        self.block_on(self.0.get_batch(queue, max_count)).map(DeliveryBatch)
    }

    /// Fetches up to `max_count` messages with a temporary consumer, whose prefetch is `max_count`.
    /// Cancelling that consumer deletes an auto-delete queue that has no other.
    ///
    /// Returns fewer once `queue` is empty and nothing has arrived for 0.6 s. If nothing arrives
    /// for `io_timeout` although `queue` has ready messages, it returns the messages that it has,
    /// or fails if it has none.
    pub fn consume_batch(&self, queue: &str, max_count: u16) -> Result<DeliveryBatch, AdminError> {
        self.block_on(self.0.consume_batch(queue, max_count)).map(DeliveryBatch)
    }

    /// Closes the connection, which requeues every unacked delivery. Later calls fail on every
    /// clone.
    ///
    /// Dropping the last clone, [`Delivery`] and [`DeliveryBatch`] closes it in the background.
    pub fn close(&self) -> Result<(), AdminError> {
        self.block_on(self.0.close())
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.0.runtime().block_on(future)
    }
}

/// An unacked message from [`Admin::get`]. Any thread may settle it. Dropping it requeues the
/// message by closing its channel.
///
/// Each settlement returns once the broker's channel has processed it. If that channel has closed,
/// the broker has requeued the message, and a settlement sends nothing and fails.
#[derive(Debug)]
#[must_use = "dropping a delivery requeues its message"]
pub struct Delivery(UnackedDelivery);

impl Delivery {
    /// Returns the message.
    pub fn message(&self) -> &Message {
        self.0.message()
    }

    /// Removes the message from its queue with `basic.ack`.
    pub fn ack(self) -> Result<(), AdminError> {
        self.settle(SettleMethod::Ack)
    }

    /// Dead-letters the message with `basic.reject`. A queue without a dead-letter exchange
    /// discards it.
    pub fn reject(self) -> Result<(), AdminError> {
        self.settle(SettleMethod::Reject)
    }

    /// Requeues the message with `basic.nack`.
    #[doc(alias = "nack")]
    pub fn requeue(self) -> Result<(), AdminError> {
        self.settle(SettleMethod::NackRequeue)
    }

    fn settle(self, method: SettleMethod) -> Result<(), AdminError> {
        self.0.runtime().block_on(self.0.settle(method))
    }
}

/// Unacked messages from [`Admin::consume_batch`] or [`Admin::get_batch`], on one channel. Any
/// thread may use it.
///
/// Settlements are buffered until [`flush`](Self::flush), [`close`](Self::close) or drop, and
/// consecutive acks are sent as one frame. Only the first settlement of a tag counts. Dropping the
/// batch closes it in the background.
#[derive(Debug)]
#[must_use = "dropping a batch requeues its messages"]
pub struct DeliveryBatch(UnackedBatch);

impl DeliveryBatch {
    /// Moves the messages out in delivery order, and leaves them unacked. A second call returns
    /// none.
    pub fn take_deliveries(&mut self) -> Vec<BatchedDelivery> {
        self.0.take_deliveries()
    }

    /// Returns whether the fetch ended because the queue had no more ready messages.
    pub fn is_queue_drained(&self) -> bool {
        self.0.is_queue_drained()
    }

    /// Returns the error that ended [`Admin::consume_batch`] after some messages had arrived, such
    /// as a timeout. The broker may then have requeued further messages that were in transit.
    pub fn fetch_error(&self) -> Option<&AdminError> {
        self.0.fetch_error()
    }

    /// Returns the number of deliveries that have not been acked, rejected or requeued.
    pub fn unsettled_count(&self) -> usize {
        self.0.unsettled_count()
    }

    /// Buffers a `basic.ack`, which removes the message from its queue.
    pub fn ack(&mut self, tag: DeliveryTag) {
        self.0.settle(tag, SettleMethod::Ack);
    }

    /// Buffers a `basic.reject`, which dead-letters the message. A queue without a dead-letter
    /// exchange discards it.
    pub fn reject(&mut self, tag: DeliveryTag) {
        self.0.settle(tag, SettleMethod::Reject);
    }

    /// Buffers a `basic.nack`, which requeues the message.
    pub fn requeue(&mut self, tag: DeliveryTag) {
        self.0.settle(tag, SettleMethod::NackRequeue);
    }

    /// Buffers a `basic.nack` for each unsettled delivery, in delivery order.
    pub fn requeue_unsettled(&mut self) {
        self.0.requeue_unsettled();
    }

    /// Starts sending the buffered settlements, without waiting.
    ///
    /// # Errors
    /// If the channel has closed, in which case the broker has requeued the unacked messages.
    pub fn flush(&mut self) -> Result<(), AdminError> {
        self.0.flush()
    }

    /// Sends the buffered settlements, and requeues the unsettled deliveries in order by closing
    /// the channel. Returns once the broker's channel has processed both.
    ///
    /// A closing channel discards the acks that a quorum queue has not accepted yet, and their
    /// messages are redelivered. After a burst of acks this method therefore waits for at least
    /// 100 ms first. Dropping the batch does not wait.
    pub fn close(self) -> Result<(), AdminError> {
        self.0.runtime().block_on(self.0.close())
    }
}

/// Drives `engine` on the current thread until its connection has closed.
fn run_driver(engine: AdminEngine, config: &Config, runtime: Arc<ThreadRuntime>) {
    let transport = AmiquipTransport::with_watchdog(config, runtime.watchdog.clone());
    let mut driver = Driver::new(engine, transport, runtime);
    let waker = current_thread_waker();
    loop {
        let deadline = driver.poll_once(&mut Context::from_waker(&waker));
        if driver.machine.is_finished() {
            break;
        }
        park_until(deadline);
    }
}
