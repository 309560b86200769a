//! [`Outbox`]: its settings, and the methods that enqueue and commit.

use super::{
    Commit, Database, DatabaseError, Executor, IntoDatabase, Operation, OutboxError, Row, Signals,
    Statement, StoredMessage,
    database::{enforce_timeout, execute_with_timeout},
    methods::define_methods,
    relay::Inspection,
};
use crate::{
    Backlog, Context, Failure, FromMessage, Outgoing, Propagation, RouteValidator,
    limits::MAX_TIMEOUT, pipeline::NestedTransforms, runtime::Runtime,
    telemetry::create_publish_span, transform::Transforms,
};
use std::{
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

type KeyFn = Arc<dyn Fn(&Context<'_>) -> Option<String> + Send + Sync>;

/// A transactional outbox, inbox and scheduler on the database `D`. Each broker crate has a type
/// alias for its mode `M`, whose methods are `async` or blocking.
///
/// A message that is enqueued in a transaction is published if and only if that transaction
/// commits. Pass the outbox to the broker's builder, which runs the relay that publishes it. A
/// handler can then take the `Outbox`, or an [`InboxTransaction`](super::InboxTransaction), as an
/// argument.
///
/// Any thread may use it, and clones share the pool. A method that takes a transaction has that
/// connection's own timeouts. The others time out after 20 s.
#[doc(alias("transactional outbox", "exactly-once", "scheduler"))]
#[must_use]
pub struct Outbox<M, D> {
    pub(super) shared: Arc<OutboxShared<D>>,
    pub(super) inbox_retention: Duration,
    pub(super) inbox_key: Option<KeyFn>,
    /// The transforms of the nested routers around the handler that received this clone. The relay
    /// applies the outermost router's.
    nested_transforms: Transforms,
    /// The context of the delivery whose handler received this clone.
    propagation: Propagation,
    mode: PhantomData<fn(M)>,
}

pub(super) struct OutboxShared<D> {
    pub database: D,
    pub signals: Arc<Signals>,
    /// Whether the next commit also wakes the scheduler.
    pub is_schedule_changed: AtomicBool,
}

impl<M, D: Database> Outbox<M, D> {
    /// Creates an outbox that takes its connections from `pool`, with that pool's TLS settings.
    pub fn new(pool: impl IntoDatabase<D>) -> Self {
        let database = pool.into_database();
        let signals = database.create_signals();
        Self {
            shared: Arc::new(OutboxShared { database, signals, is_schedule_changed: false.into() }),
            inbox_retention: Duration::from_hours(7 * 24),
            inbox_key: None,
            nested_transforms: Transforms::default(),
            propagation: Propagation::default(),
            mode: PhantomData,
        }
    }

    /// Sets how long the inbox keeps the id of a handled message. A later duplicate is handled
    /// again. The default is 7 days.
    #[doc(alias("ttl", "prune"))]
    pub fn inbox_retention(mut self, retention: Duration) -> Self {
        self.inbox_retention = retention.min(MAX_TIMEOUT);
        self
    }

    /// Identifies messages in the inbox by the result of `key`, of up to 1,024 bytes. If that is
    /// `None`, the message id is used.
    #[doc(alias = "idempotency key")]
    pub fn inbox_key(
        mut self,
        key: impl Fn(&Context<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.inbox_key = Some(Arc::new(key));
        self
    }

    /// Wakes this process's relay. Call it after a commit that did not go through `commit`, to
    /// avoid the delay of polling.
    pub fn wake_relay(&self) {
        self.shared.signals.outbox.notify();
        if self.shared.is_schedule_changed.swap(false, Relaxed) {
            self.shared.signals.schedule.notify();
        }
    }

    /// Returns the database adapter.
    pub fn database(&self) -> &D {
        &self.shared.database
    }

    pub(super) fn runtime(&self) -> Arc<dyn Runtime> {
        self.shared.database.runtime()
    }

    /// Returns a clone whose messages are prepared as the handler of `cx` would publish them.
    pub(super) fn bind_to_handler(&self, cx: &Context<'_>) -> Self {
        let nested_transforms = cx.state::<NestedTransforms>().map(|nested| nested.0.clone());
        Self {
            nested_transforms: nested_transforms.unwrap_or_default(),
            propagation: cx.propagation(),
            ..self.clone()
        }
    }

    pub(super) async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        execute_with_timeout(&self.shared.database, &*self.runtime(), operation).await
    }

    /// Gives `message` its id, the delivery's context and the trace context, and encodes it.
    pub(super) async fn encode(&self, mut message: Outgoing) -> Result<StoredMessage, OutboxError> {
        let runtime = self.runtime();
        self.propagation.apply(&mut message);
        message.ensure_message_id(|| runtime.random());
        let _span = create_publish_span(&mut message);
        self.encode_untraced(message).await
    }

    pub(super) async fn encode_untraced(
        &self,
        mut message: Outgoing,
    ) -> Result<StoredMessage, OutboxError> {
        let runtime = self.runtime();
        if !self.nested_transforms.is_empty() {
            message.ensure_message_id(|| runtime.random());
            message = Box::pin(message.apply_transforms(&self.nested_transforms, &*runtime)).await;
        }
        Ok(StoredMessage::encode(message, || runtime.random())?)
    }

    /// Inserts all of `messages`, or none if one is invalid.
    pub(super) async fn insert_messages(
        &self,
        transaction: &mut impl Executor<D>,
        mut messages: Vec<Outgoing>,
    ) -> Result<(), OutboxError> {
        Outgoing::disambiguate_forward_ids(&mut messages);
        let mut stored_messages = Vec::with_capacity(messages.len());
        for message in messages {
            stored_messages.push(self.encode(message).await?);
        }
        if !stored_messages.is_empty() {
            transaction.execute_operation(&Operation::Enqueue(stored_messages)).await?;
        }
        Ok(())
    }
}

define_methods! {
    Outbox, self.runtime();

    /// Creates the tables unless they exist. Any number of instances may call it at once.
    /// [`Dialect::schema`](super::Dialect::schema) has the SQL, for a migration tool.
    pub async fn migrate(&self) -> Result<(), OutboxError> {
        self.execute(Operation::Migrate).await?;
        Ok(())
    }

    /// Begins a transaction on a connection from the pool. The library's own transactions work
    /// as well.
    pub async fn begin(&self) -> Result<D::Transaction, OutboxError> {
        let begin = self.shared.database.begin(None);
        Ok(enforce_timeout(&*self.runtime(), "beginning a transaction", begin).await?.0)
    }

    /// Inserts `message` in `transaction`. The relay publishes it once that has committed.
    pub async fn enqueue(
        &self,
        transaction: &mut impl Executor<D>,
        message: Outgoing,
    ) -> Result<(), OutboxError> {
        self.insert_messages(transaction, vec![message]).await
    }

    /// Inserts `messages` in `transaction`, in order. If one is invalid, none is inserted.
    pub async fn enqueue_all(
        &self,
        transaction: &mut impl Executor<D>,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Result<(), OutboxError> {
        self.insert_messages(transaction, Vec::from_iter(messages)).await
    }

    /// Returns the `INSERT` that enqueues `message`, to run in a transaction of any SQL library.
    pub async fn prepare_enqueue(&self, message: Outgoing) -> Result<Statement, OutboxError> {
        let operation = Operation::Enqueue(vec![self.encode(message).await?]);
        Ok(operation.to_statements(D::DIALECT).swap_remove(0))
    }

    /// Commits `transaction`, and wakes this process's relay. After a plain commit, the relay
    /// finds the messages by polling.
    pub async fn commit(&self, transaction: impl Commit<D>) -> Result<(), OutboxError> {
        transaction.commit_transaction().await?;
        self.wake_relay();
        Ok(())
    }

    /// Counts the rows that wait to be published, and the parked ones.
    pub async fn count_backlog(&self) -> Result<Backlog, OutboxError> {
        Ok(Inspection::decode(self.execute(Operation::Inspect).await?)?.backlog)
    }
}

impl<M, D> Clone for Outbox<M, D> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            inbox_retention: self.inbox_retention,
            inbox_key: self.inbox_key.clone(),
            nested_transforms: self.nested_transforms.clone(),
            propagation: self.propagation.clone(),
            mode: PhantomData,
        }
    }
}

/// Omits the pool, whose options may contain a password.
impl<M, D: Database> fmt::Debug for Outbox<M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("dialect", &D::DIALECT).finish_non_exhaustive()
    }
}

impl<M: 'static, D: Database> FromMessage<M> for Outbox<M, D> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let outbox =
            cx.state::<Self>().ok_or_else(|| Failure::permanent(describe_missing_outbox::<D>()))?;
        Ok(outbox.bind_to_handler(cx))
    }

    fn check(validator: &mut RouteValidator<'_>) {
        if validator.get_state::<Self>().is_none() {
            validator.reject_route(describe_missing_outbox::<D>());
        }
    }
}

pub(super) fn describe_missing_outbox<D>() -> String {
    format!(
        "the handler requires an `Outbox` on `{}`; pass it to the builder's `outbox`, or to \
         `Router::state` if the relay runs elsewhere",
        std::any::type_name::<D>()
    )
}
