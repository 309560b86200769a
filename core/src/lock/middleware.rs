//! The lock middleware.

use super::{
    HeldLock, LockStore,
    store::LockLeases,
    wait_queue::{LockRequest, MAX_POLL_INTERVAL, WaitQueues},
};
use crate::{
    Context, Failure, Lease, Middleware, Next, Outcome, RouteValidator,
    backoff::Backoff,
    dedup::renewal::{LeaseRenewer, RenewalGuard},
    limits::MAX_TIMEOUT,
};
use bytes::Bytes;
use parking_lot::Mutex;
use std::{fmt, sync::Arc, time::Duration};

type KeyFn = Box<dyn Fn(&Context<'_>) -> Option<String> + Send + Sync>;

/// Middleware that runs one handler at a time for each key, across all the routes and processes
/// that share its store. The key is the routing key, unless [`key`](Self::key) is set.
///
/// - While the lock is busy, a message waits unacked and uses no retry.
/// - The lock is renewed while the attempt runs, and expires if the process crashes.
/// - If the lock is lost, the handler keeps running and its result is used. [`HeldLock`] tells it.
/// - While the store is unavailable, messages wait. After four minutes the attempt fails and is
///   retried. A message that has a key is never handled without acquiring its lock.
/// - The messages of one batch that have the same key share its lock.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// let lock = Lock::new(MemoryStore::new()).key(|cx| cx.message().message_id().map(String::from));
/// let app = Router::<Blocking>::new().route(Queue::quorum("reports").concurrency(8), || ());
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.layer(lock));
/// broker.publish_all([Outgoing::new("", "reports", "").message_id("report-7")]);
/// assert_eq!(broker.settlements("reports"), [Settlement::Ack]);
/// ```
#[doc(alias("distributed lock", "mutex", "LockMiddleware"))]
#[must_use]
pub struct Lock<S> {
    renewer: Arc<LeaseRenewer<LockLeases<S>>>,
    wait_queues: Arc<WaitQueues<Grant<S>>>,
    key_fn: Option<KeyFn>,
    lease_duration: Duration,
}

/// An acquired lock. Dropping it stops the renewal, so the lock of a cancelled attempt expires.
struct Grant<S> {
    lease: Lease,
    held_lock: HeldLock,
    renewal_guard: RenewalGuard<LockLeases<S>>,
}

impl<S: LockStore> Lock<S> {
    /// Creates the middleware, with a lease duration of 30 seconds.
    pub fn new(store: S) -> Self {
        Self {
            renewer: Arc::new(LeaseRenewer::new(LockLeases(store))),
            wait_queues: Arc::new(WaitQueues::new()),
            key_fn: None,
            lease_duration: Duration::from_secs(30),
        }
    }

    /// Locks the result of `key` instead of the routing key. If `key` returns `None`, the message
    /// is handled without a lock.
    pub fn key(
        mut self,
        key: impl Fn(&Context<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.key_fn = Some(Box::new(key));
        self
    }

    /// Sets how long a lock lasts without renewal, which is also how long its key stays locked
    /// after a crash. A running attempt renews its lock after each third of `duration`.
    #[doc(alias = "ttl")]
    pub fn lease(mut self, duration: Duration) -> Self {
        self.lease_duration = duration.min(MAX_TIMEOUT);
        self
    }

    fn build_key(&self, cx: &Context<'_>) -> Option<Bytes> {
        match &self.key_fn {
            Some(key_fn) => key_fn(cx).map(Bytes::from),
            None => Some(Bytes::copy_from_slice(cx.message().routing_key_bytes())),
        }
    }

    /// Waits until `request` is granted, by this call or by that of another message of the batch.
    async fn wait_for_grant(
        &self,
        cx: &Context<'_>,
        request: &LockRequest<Grant<S>>,
    ) -> Result<HeldLock, Failure> {
        let mut state = cx.unless_stopping(request.state.lock()).await?;
        if let Some(grant) = &state.grant {
            return Ok(grant.held_lock.clone());
        }
        cx.unless_stopping(state.wait_until_first()).await?;
        let lease = self.acquire_lease(cx, &request.key).await?;
        let expiry = Arc::new(Mutex::new(Some(lease.now + lease.duration)));
        let renewal_guard =
            self.renewer.start_renewing(cx.runtime(), cx.queue(), &lease, Some(expiry.clone()));
        let held_lock = HeldLock { expiry, runtime: cx.runtime().clone() };
        state.grant = Some(Grant { lease, held_lock: held_lock.clone(), renewal_guard });
        Ok(held_lock)
    }

    /// Polls the store until it grants the lock on `key`.
    async fn acquire_lease(&self, cx: &Context<'_>, key: &Bytes) -> Result<Lease, Failure> {
        let client = &self.renewer.client;
        let mut lease =
            Lease::new(key.clone(), cx.runtime().random(), self.lease_duration, cx.now());
        let mut outage_deadline = lease.now + Context::MAX_WAIT;
        let mut backoff = None;
        let mut delay = self.wait_queues.get_yield_duration(key, lease.now);
        loop {
            if !delay.is_zero() {
                cx.unless_stopping(cx.sleep(delay)).await?;
                lease.now = cx.now();
            }
            let store_request = client.store.0.acquire_lock(&lease);
            delay = match client.call(cx.runtime(), cx.queue(), store_request).await {
                Ok(true) => return Ok(lease),
                // A lock is renewed only while its attempt runs, which bounds this wait.
                Ok(false) => {
                    outage_deadline = cx.now() + Context::MAX_WAIT;
                    choose_poll_interval(cx.runtime().random())
                }
                Err(error) if cx.now() >= outage_deadline => return Err(error.into()),
                Err(_) => backoff.get_or_insert_with(|| Backoff::new(lease.owner)).next_delay(),
            };
        }
    }

    /// Releases the lock, unless another message of the batch still shares `request`.
    async fn release_request(&self, cx: &Context<'_>, request: Arc<LockRequest<Grant<S>>>) {
        request.stop_sharing();
        // The next request starts when this one is dropped, which is after the store's release.
        let Some(mut request) = Arc::into_inner(request) else { return };
        let Some(grant) = request.state.get_mut().grant.take() else { return };
        let Grant { mut lease, held_lock, renewal_guard } = grant;
        drop(renewal_guard);
        let acquired_at = std::mem::replace(&mut lease.now, cx.now());
        // The renewer has logged a loss that the store reported.
        if held_lock.expiry.lock().take().is_some_and(|expires_at| lease.now >= expires_at) {
            tracing::warn!(
                queue = cx.queue(),
                "a lock was not renewed within its `lease`; another attempt may have run concurrently"
            );
        }
        let client = &self.renewer.client;
        // A store error does not change the outcome. The lock then expires on its own.
        let _ = client.call(cx.runtime(), cx.queue(), client.store.0.release_lock(&lease)).await;
        self.wait_queues.record_release(&lease.key, acquired_at, cx.now());
    }
}

/// Returns a delay from half of [`MAX_POLL_INTERVAL`] to all of it.
fn choose_poll_interval(random: u128) -> Duration {
    MAX_POLL_INTERVAL.mul_f64(0.5 + (random % 501) as f64 / 1000.0)
}

impl<S: LockStore> Middleware for Lock<S> {
    const WAITS: bool = true;

    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        let Some(key) = self.build_key(cx) else { return next.run(cx).await };
        let request = self.wait_queues.enqueue_request(key, cx.batch_worker_id());
        let outcome = match self.wait_for_grant(cx, &request).await {
            Ok(held_lock) => {
                cx.insert(held_lock);
                next.run(cx).await
            }
            Err(failure) => Err(failure),
        };
        self.release_request(cx, request).await;
        outcome
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        if !validator.register_middleware::<Lock<()>>() {
            validator.reject_route(
                "the route has more than one `Lock`, which could deadlock; use one, with a `key` that covers both",
            );
        }
        if self.lease_duration.is_zero() {
            validator.reject_route("`Lock` requires a `lease` above zero");
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for Lock<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("store", &self.renewer.client.store.0).finish_non_exhaustive()
    }
}
