//! The middleware that stores results.

use super::ResultStore;
use crate::{
    Context, Middleware, Next, Outcome, RouteValidator,
    backoff::Backoff,
    dedup::{hook::SuccessHook, store::StoreClient},
    limits::MAX_TIMEOUT,
};
use futures_util::future::BoxFuture;
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// Middleware that stores the body of each [`Reply`](crate::Reply) under the message's correlation
/// id, before the message is acked. A broker crate's `ResultReader` reads it.
///
/// Nothing is stored for a failed attempt, a handler that returns no reply, or a message without a
/// correlation id. The body is stored as the handler returned it: unencrypted and untransformed.
///
/// While the store is unavailable, the message waits with its result. After four minutes the
/// attempt fails and is retried.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, ResultStore, prelude::*};
/// use std::sync::Arc;
///
/// let store = Arc::new(MemoryStore::new());
/// let app = Router::<Blocking>::new()
///     .route(Queue::quorum("jobs"), |text: String| Reply(text.to_uppercase()))
///     .layer(StoreResults::new(store.clone()));
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish_all([Outgoing::new("", "jobs", "hey").correlation_id("job-7")]);
///
/// let result = broker.block_on(store.fetch_result(b"job-7", std::time::Instant::now()));
/// assert_eq!(result, Ok(Some(Bytes::from("HEY"))));
/// ```
#[doc(alias("result backend", "ResultMiddleware"))]
#[must_use]
pub struct StoreResults<S> {
    client: Arc<StoreClient<S>>,
    ttl: Duration,
}

impl<S: ResultStore> StoreResults<S> {
    /// Creates the middleware, with a result TTL of one hour.
    pub fn new(store: S) -> Self {
        Self { client: Arc::new(StoreClient::new(store, "result")), ttl: Duration::from_hours(1) }
    }

    /// Sets how long a result is kept.
    #[doc(alias("remember", "retention"))]
    pub fn ttl(mut self, duration: Duration) -> Self {
        self.ttl = duration.min(MAX_TIMEOUT);
        self
    }
}

/// Stores the result of one attempt.
struct ResultWriter<S> {
    client: Arc<StoreClient<S>>,
    ttl: Duration,
    is_stored: AtomicBool,
}

impl<S: ResultStore> ResultWriter<S> {
    async fn store_reply(&self, cx: &Context<'_>) -> Outcome {
        let (Some(correlation_id), Some(reply)) = (get_correlation_id(cx), cx.reply()) else {
            return Ok(());
        };
        let outage_deadline = cx.now() + Context::MAX_WAIT;
        let mut backoff = None;
        while !self.is_stored.load(Relaxed) {
            let request =
                self.client.store.store_result(correlation_id, &reply.bytes, self.ttl, cx.now());
            match self.client.call(cx.runtime(), cx.queue(), request).await {
                Ok(()) => self.is_stored.store(true, Relaxed),
                Err(error) if cx.now() >= outage_deadline => return Err(error.into()),
                Err(_) => {
                    let backoff =
                        backoff.get_or_insert_with(|| Backoff::new(cx.runtime().random()));
                    cx.unless_stopping(cx.sleep(backoff.next_delay())).await?;
                }
            }
        }
        Ok(())
    }
}

impl<S: ResultStore> SuccessHook for ResultWriter<S> {
    fn run<'a>(&'a self, cx: &'a Context<'_>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.store_reply(cx))
    }
}

/// Returns the message's correlation id, unless it is absent or empty.
fn get_correlation_id<'a>(cx: &Context<'a>) -> Option<&'a [u8]> {
    let correlation_id = cx.message().properties().correlation_id.as_ref()?.as_bytes();
    (!correlation_id.is_empty()).then_some(correlation_id)
}

impl<S: ResultStore> Middleware for StoreResults<S> {
    const WAITS: bool = true;

    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        if get_correlation_id(cx).is_none() {
            return next.run(cx).await;
        }
        let writer = Arc::new(ResultWriter {
            client: self.client.clone(),
            ttl: self.ttl,
            is_stored: AtomicBool::new(false),
        });
        cx.insert::<Arc<dyn SuccessHook>>(writer.clone());
        next.run(cx).await?;
        writer.store_reply(cx).await
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        if validator.has_batches() {
            validator.reject_route("a batch handler returns no `Reply`, so `StoreResults` has nothing to store; add the layer to a router without batch routes, and `merge` the routers");
        }
        if validator.has_acker() {
            validator.reject_route("the handler takes an `Acker`, so it could ack before `StoreResults` has stored its result; return a `Reply` without taking an `Acker`");
        }
        if validator.has_inbox() {
            validator.reject_route("an `InboxTransaction` commits before `StoreResults` stores the result, so a redelivery would be skipped without one; write the result in the transaction");
        }
        if !validator.register_middleware::<StoreResults<()>>() {
            validator.reject_route("the route has more than one `StoreResults`; remove one");
        }
        if self.ttl.is_zero() {
            validator.reject_route("`StoreResults` requires a `ttl` above zero");
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for StoreResults<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreResults").field("store", &self.client.store).finish_non_exhaustive()
    }
}
