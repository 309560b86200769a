//! Runs a handler inside a database transaction that also records its message's id. The `outbox`
//! module implements the traits here, so the pipeline knows no database.

#![cfg_attr(
    not(feature = "outbox"),
    allow(dead_code, reason = "only the outbox implements `Inbox`")
)]

mod batch;
mod stream_progress;

pub(super) use batch::{BatchMember, BatchRunner, MemberRequest, run_batch_in_transactions};
pub(crate) use stream_progress::{StoredOffset, StreamProgress};

use super::{Context, ErasedHandler, Interruption, RouteValidator};
use crate::{
    Failure, Outcome, Outgoing, runtime::BoxFuture, telemetry::count_inbox_duplicate,
    topology::QueueSource, transform::Transforms,
};
use bytes::Bytes;
use std::{any::Any, fmt, sync::Arc};

/// How often a handler runs again after losing its database connection, without using a retry.
/// There is a limit because the handler itself can cause the loss.
const MAX_RERUN_COUNT: usize = 5;

/// Finds the inbox of an extractor in the route's state.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct InboxLookup(pub(crate) for<'a> fn(&Context<'a>) -> Option<&'a dyn Inbox>);

pub(crate) trait Inbox: Send + Sync {
    /// Returns the key that identifies the message of `cx`, or a permanent failure.
    fn identify_message(&self, cx: &Context<'_>) -> Result<InboxEntry, Failure>;

    /// Begins a transaction that records `entries`. Fails only if the route stops first.
    fn begin<'a>(
        &'a self,
        cx: &'a Context<'_>,
        entries: &'a [InboxEntry],
    ) -> BoxFuture<'a, Result<InboxClaim, Failure>>;

    /// Reads the stored position of a stream's consumer group. The error is a stall's detail.
    fn load_offset(&self, consumer: String) -> BoxFuture<'_, Result<Option<StoredOffset>, String>>;
}

pub(crate) trait Transaction: Any + Send + Sync {
    /// Enqueues the messages in `result` and commits, or rolls back if `result` is a failure.
    fn finish<'a>(
        &'a self,
        cx: &'a Context<'_>,
        result: Result<Vec<Outgoing>, Failure>,
    ) -> BoxFuture<'a, Result<(), TransactionFailure>>;
}

#[derive(Clone, Default)]
pub(crate) struct InboxEntry {
    pub key: Bytes,
    pub stream_offset: Option<u64>,
}

pub(crate) struct InboxClaim {
    pub transaction: Arc<dyn Transaction>,
    /// For each entry, whether it is not a duplicate.
    pub is_new: Vec<bool>,
}

pub(crate) struct TransactionFailure {
    pub failure: Failure,
    /// Whether the connection was lost, so that the failure is probably not the message's fault.
    pub is_database_unavailable: bool,
}

/// The transaction of a running handler, and the messages that the handler has returned.
pub(super) struct ActiveTransaction {
    transaction: Arc<dyn Transaction>,
    pub outputs: Vec<Outgoing>,
}

/// The route state that holds the transforms of the nested routers around a route.
pub(crate) struct NestedTransforms(pub Transforms);

impl InboxLookup {
    /// Returns the first of `lookups` that is present.
    pub(super) const fn find_first(lookups: &[Option<Self>]) -> Option<Self> {
        match lookups {
            [] => None,
            [None, rest @ ..] => Self::find_first(rest),
            [lookup, ..] => *lookup,
        }
    }

    pub(super) fn find_inbox<'a>(self, cx: &Context<'a>) -> Result<&'a dyn Inbox, Failure> {
        self.0(cx).ok_or_else(|| Failure::permanent("the router has no `Outbox`"))
    }
}

impl fmt::Debug for InboxLookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InboxLookup").finish_non_exhaustive()
    }
}

/// Calls `handler` in a transaction, unless the message is a duplicate.
pub(super) async fn run_in_transaction(
    handler: &dyn ErasedHandler,
    lookup: InboxLookup,
    cx: &mut Context<'_>,
) -> Outcome {
    let inbox = lookup.find_inbox(cx)?;
    let entries = [inbox.identify_message(cx)?];
    let mut rerun_count = 0;
    loop {
        let InboxClaim { transaction, is_new } = inbox.begin(cx, &entries).await?;
        let is_duplicate = is_new == [false];
        let guard = TransactionGuard::enter(cx, &transaction);
        let outcome = if is_duplicate { Ok(()) } else { handler.call(guard.0).await };
        let outputs = guard.exit();
        match transaction.finish(cx, outcome.map(|()| outputs)).await {
            Ok(()) => {
                if is_duplicate {
                    record_duplicate(cx);
                    cx.mark_outcome_derived();
                }
                return Ok(());
            }
            Err(failed) if failed.should_rerun(&mut rerun_count) => {}
            Err(failed) => return Err(failed.failure),
        }
    }
}

fn record_duplicate(cx: &Context<'_>) {
    tracing::debug!(queue = cx.queue(), "skipped a duplicate");
    count_inbox_duplicate(cx.queue());
}

/// Makes a transaction visible to a handler. Dropping it, as when a middleware cancels the handler,
/// removes the transaction, so that a second call of the handler begins its own.
struct TransactionGuard<'a, 'b>(&'a mut Context<'b>);

impl<'a, 'b> TransactionGuard<'a, 'b> {
    fn enter(cx: &'a mut Context<'b>, transaction: &Arc<dyn Transaction>) -> Self {
        let active = ActiveTransaction { transaction: transaction.clone(), outputs: Vec::new() };
        cx.transaction = Some(Box::new(active));
        Self(cx)
    }

    /// Returns the messages that the handler has returned.
    fn exit(self) -> Vec<Outgoing> {
        self.0.transaction.take().map(|active| active.outputs).unwrap_or_default()
    }
}

impl Drop for TransactionGuard<'_, '_> {
    fn drop(&mut self) {
        self.0.transaction = None;
    }
}

impl TransactionFailure {
    /// Returns whether to run the handler again, and counts that in `rerun_count`.
    fn should_rerun(&self, rerun_count: &mut usize) -> bool {
        let is_outage = self.is_database_unavailable && !self.failure.is_stopping();
        *rerun_count += usize::from(is_outage);
        is_outage && *rerun_count <= MAX_RERUN_COUNT
    }
}

impl<'a> Context<'a> {
    pub(crate) fn get_transaction(&self) -> Option<&Arc<dyn Transaction>> {
        self.transaction.as_ref().map(|active| &active.transaction)
    }

    /// Returns the name under which the inbox records this route's messages. Each consumer group
    /// of a stream has its own, which is that of its offset queue.
    pub(crate) fn get_consumer_name(&self) -> &'a str {
        self.route.plan.offset_queue.as_deref().unwrap_or(self.queue())
    }

    /// Returns whether the broker, and not a publisher, sets the `x-stream-offset` header.
    pub(crate) fn may_read_stream(&self) -> bool {
        matches!(self.route.plan.source, QueueSource::Stream(_))
            || self.route.plan.offset_queue.is_some()
    }

    /// Returns whether the broker has requeued the delivery, and the route is not stopping.
    pub(crate) fn is_delivery_lost(&self) -> bool {
        self.control.get_interruption(self.delivery_id) == Some(Interruption::ChannelClosed)
    }

    /// Starts or ends the route's `DatabaseUnavailable` stall.
    pub(crate) fn report_database_error(&self, detail: Option<&str>) {
        self.control.report_database_error(detail);
    }
}

impl<'a> RouteValidator<'a> {
    pub(crate) fn get_state<T: Any>(&self) -> Option<&'a T> {
        self.states.get()
    }

    /// Records that a handler of the route runs in a transaction of `inbox`.
    pub(crate) fn set_inbox(&mut self, inbox: Arc<dyn Inbox>) {
        self.inbox = Some(inbox);
    }
}
