//! [`InboxTransaction`], through which a handler borrows its attempt's transaction.

use super::{
    Database, DatabaseError, Executor, Operation, Outbox, OutboxError, Row, inbox::OpenTransaction,
    methods::define_methods,
};
use crate::{
    AckPolicy, Context, Failure, FromMessage, Outgoing, RouteValidator,
    pipeline::{Inbox, InboxLookup},
    runtime::Runtime,
};
use std::{
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

/// The most messages in one transaction, whose ids must fit into one statement.
const MAX_BATCH_SIZE: usize = 10_000;

/// An extractor for the database transaction in which a message is applied exactly once. It
/// dereferences to the SQL library's connection.
///
/// The message id, the handler's writes, and the messages that it returns or enqueues commit
/// together after the handler succeeds. The ack follows. A failure rolls everything back. A
/// duplicate is acked without calling the handler, and a message without an id is dead-lettered.
///
/// In a batch handler, the whole batch shares the transaction. If a message fails, the transaction
/// is rolled back and the handler is called again with smaller groups.
///
/// It may move between threads, but must be dropped before the handler returns.
#[doc(alias("inbox", "idempotent consumer", "exactly-once"))]
pub struct InboxTransaction<M, D: Database> {
    /// `None` only during `drop`.
    transaction: Option<D::Transaction>,
    owner: Arc<OpenTransaction<M, D>>,
    /// Bound at extraction, where a batch handler's arguments get no delivery's context.
    outbox: Outbox<M, D>,
}

impl<M, D: Database> InboxTransaction<M, D> {
    /// Returns the outbox, to schedule or cancel a message with `&mut self` as the transaction.
    pub fn outbox(&self) -> Outbox<M, D> {
        self.outbox.clone()
    }

    fn runtime(&self) -> Arc<dyn Runtime> {
        self.outbox.runtime()
    }

    async fn insert_messages(&mut self, messages: Vec<Outgoing>) -> Result<(), OutboxError> {
        self.outbox().insert_messages(self, messages).await
    }

    fn transaction_mut(&mut self) -> &mut D::Transaction {
        self.transaction.as_mut().expect("the transaction is present until drop")
    }
}

define_methods! {
    InboxTransaction, self.runtime();

    /// Enqueues `message` in this transaction.
    pub async fn enqueue(&mut self, message: Outgoing) -> Result<(), OutboxError> {
        self.insert_messages(vec![message]).await
    }

    /// Enqueues `messages` in this transaction, in order.
    pub async fn enqueue_all(
        &mut self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Result<(), OutboxError> {
        self.insert_messages(Vec::from_iter(messages)).await
    }
}

impl<M, D: Database> Deref for InboxTransaction<M, D> {
    type Target = <D::Transaction as Deref>::Target;

    fn deref(&self) -> &Self::Target {
        self.transaction.as_ref().expect("the transaction is present until drop")
    }
}

impl<M, D: Database> DerefMut for InboxTransaction<M, D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.transaction_mut()
    }
}

impl<M, D: Database> Executor<D> for InboxTransaction<M, D> {
    fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> impl Future<Output = Result<Vec<Row>, DatabaseError>> + Send {
        self.owner.record_write();
        self.transaction_mut().execute_operation(operation)
    }
}

impl<M, D: Database> Drop for InboxTransaction<M, D> {
    fn drop(&mut self) {
        *self.owner.transaction.lock() = self.transaction.take();
    }
}

impl<M, D: Database> fmt::Debug for InboxTransaction<M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InboxTransaction").finish_non_exhaustive()
    }
}

impl<M: 'static, D: Database> FromMessage<M> for InboxTransaction<M, D> {
    const INBOX: Option<InboxLookup> =
        Some(InboxLookup(|cx| cx.state::<Outbox<M, D>>().map(|outbox| outbox as &dyn Inbox)));

    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let open = cx.get_transaction().map(|open| open.clone() as Arc<dyn Any + Send + Sync>);
        let owner = open.and_then(|open| open.downcast::<OpenTransaction<M, D>>().ok());
        let transaction = owner.as_ref().and_then(|owner| owner.transaction.lock().take());
        match (owner, transaction) {
            (Some(owner), transaction @ Some(_)) => {
                Ok(Self { transaction, outbox: owner.outbox.bind_to_handler(cx), owner })
            }
            _ => Err(Failure::permanent(
                "`InboxTransaction` must be a direct argument of the handler, and only one",
            )),
        }
    }

    fn check(validator: &mut RouteValidator<'_>) {
        <Outbox<M, D> as FromMessage<M>>::check(validator);
        if let Some(outbox) = validator.get_state::<Outbox<M, D>>() {
            validator.set_inbox(Arc::new(outbox.clone()));
        }
        let queue = validator.queue();
        let reason = if queue.ack == AckPolicy::AckFirst {
            "an `InboxTransaction` must commit before the ack, so it cannot use `AckPolicy::AckFirst`".into()
        } else if queue.name().is_empty() {
            "the inbox records messages by queue name, so it cannot use a server-named queue".into()
        } else if queue.batch_size > MAX_BATCH_SIZE {
            format!(
                "a batch with an `InboxTransaction` has at most {MAX_BATCH_SIZE} messages, not {}",
                queue.batch_size
            )
        } else {
            return;
        };
        validator.reject_route(reason);
    }
}
