//! The deduplication middleware.

use super::{
    Claim, DedupStore, Lease,
    hook::SuccessHook,
    record,
    renewal::{LeaseRenewer, LeaseStore},
};
use crate::{
    Context, Failure, FieldValue, Message, Middleware, Next, Outcome, Reply, RouteValidator,
    StoreError, backoff::Backoff, limits::MAX_TIMEOUT,
};
use bytes::Bytes;
use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

type KeyFn = Box<dyn Fn(&Context<'_>) -> Option<String> + Send + Sync>;

/// Deduplication middleware. Acks a message without calling the handler if a message with the same
/// id has already been handled on the same queue. A Celery task is identified by its task id. Any
/// other message without an id is always handled.
///
/// Each attempt holds a lease on the id, which is renewed while the attempt runs. The id is
/// recorded only after the attempt succeeds. A concurrent duplicate waits, without using a retry,
/// until the attempt ends or its lease expires after a crash. So no message is lost, but a crash
/// between the handler's return and the write of the record causes the message to be handled again.
///
/// While the store is unavailable, messages wait. After four minutes the attempt fails and is
/// retried. [`fail_open`](Self::fail_open) disables this wait.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// let app = Router::<Blocking>::new()
///     .route(Queue::quorum("orders"), || Outgoing::new("", "invoices", "due"))
///     .declare(Queue::quorum("invoices"))
///     .layer(Dedup::new(MemoryStore::new()));
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// let order = Outgoing::new("", "orders", "").message_id("order-7");
/// broker.publish_all([order.clone(), order]);
/// assert_eq!(broker.depth("invoices"), 1);
/// ```
#[doc(alias("deduplication", "idempotency", "idempotent consumer"))]
#[must_use]
pub struct Dedup<S> {
    renewer: Arc<LeaseRenewer<DedupLeases<S>>>,
    key_fn: Option<KeyFn>,
    lease_duration: Duration,
    record_ttl: Duration,
    replays_replies: bool,
    fail_open: bool,
    /// A random id that distinguishes this instance's server-named queues in a shared store.
    instance_id: OnceLock<u128>,
}

impl<S: DedupStore> Dedup<S> {
    /// Creates the middleware, with a lease duration of 60 seconds and a record TTL of 24 hours.
    pub fn new(store: S) -> Self {
        Self {
            renewer: Arc::new(LeaseRenewer::new(DedupLeases(store))),
            key_fn: None,
            lease_duration: Duration::from_secs(60),
            record_ttl: Duration::from_secs(24 * 3600),
            replays_replies: false,
            fail_open: false,
            instance_id: OnceLock::new(),
        }
    }

    /// Deduplicates by the result of `key` instead of the message id. If `key` returns `None`, the
    /// message is always handled.
    #[doc(alias = "idempotency key")]
    pub fn key(
        mut self,
        key: impl Fn(&Context<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.key_fn = Some(Box::new(key));
        self
    }

    /// Sets how long a lease lasts without renewal, which is also how long a redelivery waits after
    /// a crash. A running attempt renews its lease after each third of `duration`.
    pub fn lease(mut self, duration: Duration) -> Self {
        self.lease_duration = duration.min(MAX_TIMEOUT);
        self
    }

    /// Sets the TTL of the record of a handled message. A later duplicate is handled again.
    #[doc(alias("ttl", "retention"))]
    pub fn remember(mut self, duration: Duration) -> Self {
        self.record_ttl = duration.min(MAX_TIMEOUT);
        self
    }

    /// Stores each [`Reply`] of up to 64 KiB, unencrypted, and sends it in reply to a duplicate RPC
    /// request. Anyone who can publish with the id of a request can then read its reply.
    pub fn replay_replies(mut self) -> Self {
        self.replays_replies = true;
        self
    }

    /// Handles messages without deduplication while the store is unavailable, instead of waiting.
    pub fn fail_open(mut self) -> Self {
        self.fail_open = true;
        self
    }

    /// Returns the store key, `<queue>:<id>`, or `None` if the message has no id.
    fn build_key(&self, cx: &Context<'_>) -> Option<Bytes> {
        let message = cx.message();
        let custom_key = match &self.key_fn {
            Some(key_fn) => Some(key_fn(cx)),
            None => {
                message.properties().message_id.is_none().then(|| format_celery_task_key(message))
            }
        };
        let id = match &custom_key {
            Some(custom_key) => custom_key.as_ref()?.as_bytes(),
            None => message.properties().message_id.as_ref()?.as_bytes(),
        };
        let queue = match (cx.server_named_queue_id(), cx.queue()) {
            // Every server-named queue receives a broadcast, so each needs its own key prefix.
            (Some(queue_id), _) => {
                let instance_id = self.instance_id.get_or_init(|| cx.runtime().random());
                format!("{instance_id:x}.{queue_id:#x}")
            }
            // Without escaping, queue `a` with id `b:c` would collide with queue `a:b` with id `c`.
            (None, name) if name.contains([':', '%']) => {
                name.replace('%', "%25").replace(':', "%3A")
            }
            (None, name) => name.into(),
        };
        (!id.is_empty()).then(|| [queue.as_bytes(), b":", id].concat().into())
    }

    async fn call_store<T>(
        &self,
        cx: &Context<'_>,
        request: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        self.renewer.client.call(cx.runtime(), cx.queue(), request).await
    }

    fn store(&self) -> &S {
        &self.renewer.client.store.0
    }

    /// Waits until `lease` is granted and returns `None`, or returns the record of an attempt that
    /// has already handled the message. With `fail_open`, a store error also returns `None`.
    async fn acquire_lease(
        &self,
        cx: &Context<'_>,
        lease: &mut Lease,
    ) -> Result<Option<Bytes>, Failure> {
        let mut outage_deadline = lease.now + Context::MAX_WAIT;
        let mut backoff = None;
        loop {
            match self.call_store(cx, self.store().claim(lease)).await {
                Ok(Claim::Granted) => return Ok(None),
                Ok(Claim::Done(record)) => return Ok(Some(record)),
                // A lease is renewed only while its attempt runs, which bounds this wait.
                Ok(Claim::Held) => outage_deadline = cx.now() + Context::MAX_WAIT,
                Err(_) if self.fail_open => return Ok(None),
                Err(error) if cx.now() >= outage_deadline => return Err(error.into()),
                Err(_) => {}
            }
            let delay = backoff.get_or_insert_with(|| Backoff::new(lease.owner)).next_delay();
            cx.unless_stopping(cx.sleep(delay)).await?;
            lease.now = cx.now();
        }
    }
}

impl<S: DedupStore> Middleware for Dedup<S> {
    const WAITS: bool = true;

    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        let Some(key) = self.build_key(cx) else { return next.run(cx).await };
        let owner = cx.runtime().random();
        let mut lease = Lease::new(key, owner, self.lease_duration, cx.now());
        if let Some(record) = self.acquire_lease(cx, &mut lease).await? {
            tracing::debug!(queue = cx.queue(), "skipped a duplicate");
            count_duplicate(cx.queue());
            cx.mark_outcome_derived();
            let Some(reply) = record::decode(&record).filter(|_| self.replays_replies) else {
                return Ok(());
            };
            return Box::pin(cx.respond(Reply(reply))).await;
        }
        let renewal = self.renewer.start_renewing(cx.runtime(), cx.queue(), &lease, None);
        let mut outcome = next.run(cx).await;
        if outcome.is_ok()
            && let Some(hook) = cx.get::<Arc<dyn SuccessHook>>()
        {
            outcome = hook.run(cx).await;
        }
        drop(renewal);
        lease.now = cx.now();
        // A store error does not change the outcome. The lease then expires on its own.
        let _ = match outcome {
            Ok(()) => {
                let record = record::encode(cx.reply().filter(|_| self.replays_replies));
                self.call_store(cx, self.store().complete(&lease, record, self.record_ttl)).await
            }
            Err(_) => self.call_store(cx, self.store().release(&lease)).await,
        };
        outcome
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        if validator.has_acker() {
            validator.reject_route("the handler takes an `Acker`, so `Dedup` cannot observe its outcome; return an `Outcome` instead");
        }
        if self.lease_duration.is_zero() || self.record_ttl.is_zero() {
            validator.reject_route(format!(
                "`Dedup` requires `lease` and `remember` above zero, but they are {:?} and {:?}",
                self.lease_duration, self.record_ttl
            ));
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for Dedup<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dedup").field("store", &self.renewer.client.store.0).finish_non_exhaustive()
    }
}

/// Returns the key of a Celery task, which has no message id. Celery reuses a task id for a retry
/// and for a replacement task, so the key includes the retry count and the task name.
fn format_celery_task_key(message: &Message) -> Option<String> {
    // Other publishers may use the headers `task` and `id` for an entity, not for one message.
    message.header("lang")?;
    let name = message.header("task")?;
    let id = message.header("id")?;
    let id = id.as_str().filter(|id| !id.is_empty())?;
    let retry_count = message.header("retries").as_ref().and_then(FieldValue::as_i64).unwrap_or(0);
    Some(format!("{}:{id}:{retry_count}", name.as_str()?))
}

/// Adapts a [`DedupStore`] to [`LeaseStore`].
struct DedupLeases<S>(S);

impl<S: DedupStore> LeaseStore for DedupLeases<S> {
    const PURPOSE: &'static str = "deduplication";

    async fn renew_lease(&self, lease: &Lease) -> Result<bool, StoreError> {
        Ok(self.0.claim(lease).await? == Claim::Granted)
    }

    async fn release_lease(&self, lease: &Lease) -> Result<(), StoreError> {
        self.0.release(lease).await
    }
}

/// Increments the duplicate counter of `queue`. The handle is looked up on each call, because
/// duplicates are rare and one middleware serves many routes.
fn count_duplicate(queue: &str) {
    const NAME: &str = "rabbitkit_duplicates_total";
    let description = "Messages that deduplication acknowledged without handling";
    metrics::describe_counter!(NAME, metrics::Unit::Count, description);
    metrics::counter!(NAME, "queue" => queue.to_owned()).increment(1);
}
