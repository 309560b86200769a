//! Batch handlers, which process many messages in one call.
//!
//! Each message passes through the middleware and its extractor individually, and has its own
//! outcome. The first message of a batch is the leader: its future waits for the other messages
//! and calls the handler.

use super::{
    Async, Blocking, Context, Deadline, ErasedHandler, FromMessage, Handler, InferFailure,
    RouteValidator, Router, catch_panic_async,
    dependency::finish_dependencies,
    inbox::{BatchMember, BatchRunner, InboxLookup, MemberRequest, run_batch_in_transactions},
};
use crate::{
    Failure, Outcome, Queue, limits::MAX_TIMEOUT, protocol::Generation, runtime::BoxFuture,
    sealed::Sealed,
};
use futures_channel::oneshot;
use futures_lite::future;
use parking_lot::Mutex;
use std::{collections::BTreeMap, marker::PhantomData, pin::pin, sync::Arc, time::Duration};

/// The size and time limits of a batch, for [`Router::route_batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batching {
    size: usize,
    max_wait: Duration,
}

impl Batching {
    /// Closes a batch at `size` messages, or `max_wait` after its first message, whichever comes
    /// first.
    #[doc(alias = "linger")]
    pub fn new(size: usize, max_wait: Duration) -> Self {
        Self { size, max_wait: max_wait.min(MAX_TIMEOUT) }
    }
}

impl<M: 'static> Router<M> {
    /// Declares `queue` and passes its messages to `handler` in batches.
    ///
    /// The handler's first argument is a `Vec` of any extractor, or of a pair of extractors. Up to
    /// three more arguments, such as [`State`](super::State), are extracted once per batch.
    ///
    /// The handler returns one outcome per message, in order, or one outcome for the whole batch.
    /// A panic fails the whole batch. A message that fails to decode is dead-lettered individually.
    /// The queue's `concurrency` counts batches, not messages.
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Router, prelude::*};
    /// use std::time::Duration;
    ///
    /// fn store(readings: Vec<Json<i32>>) -> Vec<Outcome> {
    ///     let check = |Json(n)| if n < 0 { Err(Failure::permanent("negative")) } else { Ok(()) };
    ///     readings.into_iter().map(check).collect()
    /// }
    ///
    /// let batching = Batching::new(2, Duration::from_millis(50));
    /// let app = Router::<Blocking>::new().route_batch(Queue::quorum("readings"), batching, store);
    /// let mut broker = rabbitkit_testkit::TestBroker::start(app);
    /// broker.publish_all([4, -1].map(|n| Outgoing::new("", "readings", Json(n))));
    /// assert_eq!(broker.dead_letters("readings").len(), 1);
    /// ```
    #[doc(alias("bulk", "batch consumer"))]
    pub fn route_batch<H, A>(self, mut queue: Queue, batching: Batching, handler: H) -> Self
    where
        H: Handler<A>,
        A: BatchArguments<M>,
        H::Output: BatchCompletion<M>,
    {
        queue.batch_size = batching.size;
        let call_locks = Mutex::default();
        let pending_batches = Mutex::default();
        let batch_handler = BatchHandler::<H, M, A> {
            handler,
            batching,
            pending_batches,
            call_locks,
            mode: PhantomData,
        };
        self.add_route(queue, Box::new(batch_handler), Arc::new(A::check))
    }
}

/// The arguments of a batch handler: a `Vec` of extractors, followed by up to three extractors.
/// This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot take `{Self}` as its arguments",
    note = "take a `Vec` of an extractor first, such as `Vec<Json<T>>`, and then up to three extractors"
)]
pub trait BatchArguments<M>: Sealed + Sized + Send + 'static {
    /// The extractor that runs on each message.
    type Item: FromMessage<M> + 'static;

    #[doc(hidden)]
    const INBOX: Option<InboxLookup>;

    /// Extracts the remaining arguments from the first message of the batch.
    #[doc(hidden)]
    fn extract(
        items: Vec<Self::Item>,
        cx: &mut Context<'_>,
    ) -> impl Future<Output = Result<Self, Failure>> + Send;

    /// Calls [`FromMessage::check`] for each extractor.
    #[doc(hidden)]
    fn check(validator: &mut RouteValidator<'_>);
}

macro_rules! impl_batch_arguments {
    ($($extra:ident)*) => {
        #[allow(unused_variables)]
        impl<M, T: FromMessage<M> + 'static, $($extra: FromMessage<M> + 'static),*> BatchArguments<M>
            for (Vec<T>, $($extra),*)
        {
            type Item = T;

            const INBOX: Option<InboxLookup> = InboxLookup::find_first(&[$($extra::INBOX),*]);

            async fn extract(items: Vec<T>, cx: &mut Context<'_>) -> Result<Self, Failure> {
                Ok((items, $($extra::extract(cx).await?),*))
            }

            fn check(validator: &mut RouteValidator<'_>) {
                T::check(validator);
                if T::INBOX.is_some() {
                    validator.reject_route("a batch shares one `InboxTransaction`; take it after the `Vec` argument");
                }
                let item_acker_count = validator.acker_count;
                validator.is_batch_argument = true;
                $($extra::check(validator);)*
                validator.is_batch_argument = false;
                if validator.acker_count > item_acker_count {
                    validator.reject_route("an `Acker` settles one message; move it into the `Vec` argument of the batch handler");
                }
            }
        }
    };
}

impl_batch_arguments!();
impl_batch_arguments!(A);
impl_batch_arguments!(A B);
impl_batch_arguments!(A B C);

/// Runs both extractors on one message, as in `Vec<(RoutingKey, Json<T>)>`.
#[diagnostic::do_not_recommend]
impl<M, A: FromMessage<M>, B: FromMessage<M>> FromMessage<M> for (A, B) {
    const INBOX: Option<InboxLookup> = InboxLookup::find_first(&[A::INBOX, B::INBOX]);

    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok((A::extract(cx).await?, B::extract(cx).await?))
    }

    fn check(validator: &mut RouteValidator<'_>) {
        A::check(validator);
        B::check(validator);
    }
}

/// A value that a batch handler can return: `Vec<Result<(), E>>`, `()`, or a `Result` of either.
/// Each error type may be any that `?` converts to a [`Failure`].
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot finish with `{Self}`",
    note = "return `Vec<Outcome>`, `Result<Vec<Outcome>, Failure>`, `Outcome` or `()`"
)]
pub trait BatchOutcome {
    /// Returns the outcomes of `message_count` messages, or a failure that applies to all of them.
    fn into_outcomes(self, message_count: usize) -> Result<Vec<Outcome>, Failure>;
}

impl BatchOutcome for () {
    fn into_outcomes(self, message_count: usize) -> Result<Vec<Outcome>, Failure> {
        Ok(vec![Ok(()); message_count])
    }
}

impl<E: Into<Failure>> BatchOutcome for Vec<Result<(), E>>
where
    dyn InferFailure<Failure, Output = ()>: InferFailure<E, Output = ()>,
{
    fn into_outcomes(self, message_count: usize) -> Result<Vec<Outcome>, Failure> {
        if self.len() == message_count {
            return Ok(self.into_iter().map(|result| result.map_err(Into::into)).collect());
        }
        Err(Failure::permanent(format_args!(
            "the batch handler returned {} outcomes for {message_count} messages",
            self.len()
        )))
    }
}

impl<T: BatchOutcome, E: Into<Failure>> BatchOutcome for Result<T, E>
where
    dyn InferFailure<Failure, Output = ()>: InferFailure<E, Output = ()>,
{
    fn into_outcomes(self, message_count: usize) -> Result<Vec<Outcome>, Failure> {
        self.map_err(Into::<Failure>::into)?.into_outcomes(message_count)
    }
}

/// The return type of a batch handler on a router of mode `M`: a [`BatchOutcome`], or a future of
/// one. To add a return type, implement [`BatchOutcome`].
#[diagnostic::on_unimplemented(
    message = "a batch handler on a `{M}` router cannot return `{Self}`",
    note = "a `Blocking` router takes `fn`, and an `Async` router takes `async fn`",
    note = "either returns `Vec<Outcome>`, `Result<Vec<Outcome>, Failure>`, `Outcome` or `()`"
)]
pub trait BatchCompletion<M> {
    /// Waits for the outcomes of `message_count` messages.
    #[doc(hidden)]
    fn finish(
        self,
        message_count: usize,
    ) -> impl Future<Output = Result<Vec<Outcome>, Failure>> + Send;
}

#[diagnostic::do_not_recommend]
impl<R: BatchOutcome> BatchCompletion<Blocking> for R {
    fn finish(
        self,
        message_count: usize,
    ) -> impl Future<Output = Result<Vec<Outcome>, Failure>> + Send {
        std::future::ready(self.into_outcomes(message_count))
    }
}

impl<R: Future<Output: BatchOutcome> + Send> BatchCompletion<Async> for R {
    async fn finish(self, message_count: usize) -> Result<Vec<Outcome>, Failure> {
        self.await.into_outcomes(message_count)
    }
}

/// Collects messages into batches and calls `handler` once per batch.
struct BatchHandler<H, M, A: BatchArguments<M>> {
    handler: H,
    batching: Batching,
    /// The open batches, by batch index: the worker index divided by the batch size.
    pending_batches: Mutex<BTreeMap<usize, PendingBatch<A::Item>>>,
    /// One lock per batch index, held during the handler call so that batches run in order.
    call_locks: Mutex<BTreeMap<usize, Arc<futures_util::lock::Mutex<()>>>>,
    mode: PhantomData<fn(M)>,
}

struct PendingBatch<T> {
    /// Each message, with its channel generation and delivery tag.
    members: Vec<((Generation, u64), BatchMember<T>)>,
    /// Dropped when the batch is full, which wakes the leader.
    full_sender: Option<oneshot::Sender<()>>,
}

/// Removes the leader's batch on drop, so that the other messages fail instead of waiting forever
/// if a middleware cancels the leader.
struct LeaderGuard<'a, T> {
    pending_batches: &'a Mutex<BTreeMap<usize, PendingBatch<T>>>,
    /// `None` once the batch has been taken.
    batch_index: Option<usize>,
}

impl<T> LeaderGuard<'_, T> {
    fn take_batch(&mut self) -> Option<PendingBatch<T>> {
        self.pending_batches.lock().remove(&self.batch_index.take()?)
    }
}

impl<T> Drop for LeaderGuard<'_, T> {
    fn drop(&mut self) {
        self.take_batch();
    }
}

impl<H: Handler<A, Output: BatchCompletion<M>>, M, A: BatchArguments<M>> BatchHandler<H, M, A> {
    /// Adds the message to the open batch and returns the message's outcome.
    async fn join_batch(&self, cx: &mut Context<'_>) -> Outcome {
        let item = A::Item::extract(cx).await?;
        let entry =
            A::INBOX.map(|lookup| lookup.find_inbox(cx)?.identify_message(cx)).transpose()?;
        let batch_index = cx.worker_index / self.batching.size;
        let (full_sender, full_receiver) = oneshot::channel();
        let (request_sender, mut request_receiver) = oneshot::channel();
        let is_leader = {
            let mut pending_batches = self.pending_batches.lock();
            let create_batch =
                || PendingBatch { members: Vec::new(), full_sender: Some(full_sender) };
            let batch = pending_batches.entry(batch_index).or_insert_with(create_batch);
            let is_leader = batch.members.is_empty();
            let member = BatchMember {
                entry: entry.unwrap_or_default(),
                item: Some(item),
                is_leader,
                request_sender,
            };
            batch.members.push(((cx.delivery_id.channel, cx.delivery_id.tag), member));
            if batch.members.len() >= self.batching.size {
                batch.full_sender = None;
            }
            is_leader
        };
        if is_leader {
            let delivery_id = cx.delivery_id;
            self.run_batch(cx, batch_index, full_receiver).await;
            cx.delivery_id = delivery_id;
        }
        cx.is_derived_outcome = !is_leader;
        loop {
            match request_receiver.await {
                Ok(MemberRequest::Finish(outcome)) => return outcome,
                Ok(MemberRequest::Extract(response_sender)) => {
                    let (request_sender, next_receiver) = oneshot::channel();
                    request_receiver = next_receiver;
                    let _ = response_sender.send((A::Item::extract(cx).await, request_sender));
                }
                Err(_) => return Err(Failure::transient("the message's batch was cancelled")),
            }
        }
    }

    /// Waits until the batch is full, `max_wait` elapses or the consumer is cancelled. Then calls
    /// the handler and sends each message its outcome.
    async fn run_batch(
        &self,
        cx: &mut Context<'_>,
        batch_index: usize,
        full_receiver: oneshot::Receiver<()>,
    ) {
        let mut leader_guard =
            LeaderGuard { pending_batches: &self.pending_batches, batch_index: Some(batch_index) };
        let full_or_cancelled = future::or(
            async { full_receiver.await.unwrap_or(()) },
            cx.control.wait_for_cancellation(cx.delivery_id),
        );
        if !cx.control.is_isolated() {
            cx.route.runtime.timeout_at(cx.now() + self.batching.max_wait, full_or_cancelled).await;
        }
        let call_lock = self.call_locks.lock().entry(batch_index).or_default().clone();
        let _call_guard = call_lock.lock().await;
        let Some(PendingBatch { mut members, .. }) = leader_guard.take_batch() else { return };
        // Restores delivery order, which decoding or a middleware may have changed.
        members.sort_by_key(|(delivery_order, _)| *delivery_order);
        // A batch can span a reconnect, and is lost only once its newest channel has closed.
        if let Some(((channel, _), _)) = members.last() {
            cx.delivery_id.channel = *channel;
        }
        let mut members = Vec::from_iter(members.into_iter().map(|(_, member)| member));
        let _busy_guard = cx.control.suspend_batch_workers(batch_index);
        if let Some(inbox) = A::INBOX.and_then(|lookup| lookup.find_inbox(cx).ok()) {
            return Box::pin(run_batch_in_transactions(self, inbox, cx, members)).await;
        }
        let items = members.iter_mut().filter_map(|member| member.item.take()).collect();
        let outcomes = self.call_handler(cx, items).await;
        let outcomes = outcomes.unwrap_or_else(|failure| vec![Err(failure); members.len()]);
        for (member, outcome) in members.into_iter().zip(outcomes) {
            // The receiver is gone if a middleware cancelled that message.
            let _ = member.request_sender.send(MemberRequest::Finish(outcome));
        }
    }
}

impl<H: Handler<A, Output: BatchCompletion<M>>, M, A: BatchArguments<M>> BatchRunner
    for BatchHandler<H, M, A>
{
    type Item = A::Item;

    async fn extract_item(cx: &mut Context<'_>) -> Result<A::Item, Failure> {
        A::Item::extract(cx).await
    }

    async fn call_handler(
        &self,
        cx: &mut Context<'_>,
        items: Vec<A::Item>,
    ) -> Result<Vec<Outcome>, Failure> {
        let message_count = items.len();
        let deadline = Deadline::start(cx);
        cx.deadline.clone_from(&deadline);
        let message_dependencies = std::mem::take(&mut cx.dependencies);
        cx.is_batch_call = true;
        let outcomes = {
            let handler_future = pin!(catch_panic_async(async {
                let arguments = A::extract(items, cx).await?;
                let completion = self.handler.call(arguments).finish(message_count);
                completion.await
            }));
            Deadline::enforce(deadline.as_ref(), handler_future).await
        };
        // The batch's dependencies finish first, so that a failed commit fails every message.
        let batch_outcome = outcomes.as_ref().map(drop).map_err(Failure::clone);
        let outcomes = finish_dependencies(cx, batch_outcome).await.and(outcomes);
        cx.is_batch_call = false;
        cx.dependencies = message_dependencies;
        outcomes.map_err(|failure| cx.classify_failure(failure))
    }
}

impl<H: Handler<A, Output: BatchCompletion<M>>, M, A: BatchArguments<M>> ErasedHandler
    for BatchHandler<H, M, A>
{
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let outcome = catch_panic_async(self.join_batch(cx)).await;
            let outcome = outcome.map_err(|failure| cx.classify_failure(failure));
            finish_dependencies(cx, outcome.clone()).await.and(outcome)
        })
    }
}
