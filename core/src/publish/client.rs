//! The callers' handle: validates messages, acquires window permits and enqueues the publishes.

use super::{
    confirm_tracker::PendingPublish,
    confirmation::Confirmation,
    pending_rpcs::PendingRpcs,
    pool_lease::{PoolLease, PoolState},
    renewal::QueueRenewer,
    request::{CloseRequest, EngineRequest},
    results::{ResultSender, ResultSlots},
    shared::PublisherShared,
};
use crate::{
    Error, Outgoing, Phase, Propagation, PublishError, PublishFailureCause, ShutdownReport, Status,
    connection::CLOSE_GRACE_PERIOD,
    message::Publication,
    protocol::Generation,
    runtime::Runtime,
    status::SharedConnectionStatus,
    telemetry::create_publish_span,
    transform::{Transform, Transforms},
};
use bytes::BytesMut;
use futures_channel::oneshot;
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

/// The handle behind each broker crate's `Publisher`. Any thread may use it, because it only
/// enqueues requests for a [`PublishEngine`](super::PublishEngine).
///
/// Clones are one client: closing a clone closes them all, and dropping the last clone closes the
/// client in the background.
#[derive(Clone)]
pub struct PublishClient {
    inner: Arc<ClientInner>,
    pub(crate) transforms: Transforms,
    /// The context of the delivery whose handler this clone was given to.
    pub(super) propagation: Propagation,
}

struct ClientInner {
    shared: Arc<PublisherShared>,
    id: Generation,
    is_closed: AtomicBool,
    status: Status,
    lease: PoolLease,
    /// Keeps the pool alive, so that `lease` can tell which client is the last.
    pool: Arc<PoolState>,
}

impl PublishClient {
    pub(super) fn new(
        shared: Arc<PublisherShared>,
        pool: Arc<PoolState>,
        lease: PoolLease,
    ) -> Self {
        let id = shared.client_id_counter.lock().advance();
        let status = Status::default();
        status.update(|state| {
            state.phase = Phase::Running;
            state.publishing = Some(shared.connection_status.clone());
        });
        let is_closed = AtomicBool::new(false);
        let inner = Arc::new(ClientInner { shared, id, is_closed, status, lease, pool });
        Self { inner, transforms: Transforms::default(), propagation: Propagation::default() }
    }

    /// Returns a clone that applies `transform` after this client's transforms.
    #[must_use]
    pub fn transform(&self, transform: impl Transform) -> Self {
        self.with_transforms(self.transforms.then(&Transforms::from_transform(transform)))
    }

    /// Returns a clone that applies the transforms of `other` instead of this client's.
    #[must_use]
    pub fn with_transforms_of(&self, other: &Self) -> Self {
        self.with_transforms(other.transforms.clone())
    }

    pub(crate) fn with_transforms(&self, transforms: Transforms) -> Self {
        Self { inner: self.inner.clone(), transforms, propagation: self.propagation.clone() }
    }

    /// Returns a clone that applies `propagation` to each message.
    pub(crate) fn with_propagation(&self, propagation: Propagation) -> Self {
        Self { inner: self.inner.clone(), transforms: self.transforms.clone(), propagation }
    }

    /// Returns the runtime that provides this client's clock and timers.
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.inner.shared.runtime
    }

    /// Returns a live view of the publishing connection's status.
    pub fn status(&self) -> Status {
        self.inner.status.clone()
    }

    /// Waits until the first connection is established, or connecting has failed permanently.
    pub async fn wait_until_connected(&self) -> Result<(), Error> {
        let (sender, receiver) = oneshot::channel();
        self.on_connected(move |result| drop(sender.send(result)));
        receiver.await.unwrap_or_else(|_| Err(self.get_fatal_error()))
    }

    /// Enqueues `messages` for the engine in order, waiting only for a window permit for each.
    ///
    /// A message's deadline is `publish_timeout` after it starts to acquire its permit. Once one
    /// message has timed out, the remaining ones fail immediately. If the future is dropped, the
    /// messages that are already enqueued are still sent.
    pub async fn submit(&self, messages: impl IntoIterator<Item = Outgoing>) -> Confirmation {
        let ClientInner { shared, id, is_closed, .. } = &*self.inner;
        let slots = Arc::new(ResultSlots::default());
        let runtime = &shared.runtime;
        let mut latest_deadline = None;
        let mut slab = BytesMut::new();
        for mut message in messages {
            // The context and the id are set first, so that the span and the signature include them.
            self.propagation.apply(&mut message);
            message.ensure_message_id(|| runtime.random());
            message.set_delayed_at_header(|| runtime.wall_time());
            let result_sender = slots.add_slot(create_publish_span(&mut message));
            if !self.transforms.is_empty() {
                // Boxed, so that the future of a publish without transforms stays small.
                message = Box::pin(message.apply_transforms(&self.transforms, &**runtime)).await;
            }
            let mut message =
                match message.encode_and_validate(shared.max_body_size, || runtime.random()) {
                    Ok(message) => message,
                    Err(invalid) => {
                        shared.resolve(result_sender, Err(invalid.into()));
                        continue;
                    }
                };
            // In a batch, the messages after the first share one allocation if they are small.
            if latest_deadline.is_some() {
                message.move_into_slab(&mut slab);
            }
            let is_open = || !is_closed.load(SeqCst);
            let closed_cause = (!is_open()).then_some(PublishFailureCause::Closed);
            if let Some(cause) = slots.timeout_cause().or(closed_cause) {
                shared.resolve_failed(result_sender, cause);
                continue;
            }
            let deadline = *latest_deadline.insert(runtime.now() + shared.publish_timeout);
            let permit = match shared.window.try_acquire(message.size()) {
                Some(permit) => Some(Some(permit)),
                None => {
                    runtime
                        .timeout_at(deadline, shared.window.acquire(message.size(), is_open))
                        .await
                }
            };
            // The outer `None` is a timeout, and the inner `None` a close while waiting.
            match permit {
                None => shared.resolve_timed_out(result_sender),
                Some(None) => shared.resolve_failed(result_sender, PublishFailureCause::Closed),
                Some(Some(permit)) => {
                    let pending =
                        PendingPublish { result_sender, permit, deadline, client_id: *id };
                    shared.requests.push_deferred(EngineRequest::Publish(pending, message));
                }
            }
        }
        shared.requests.wake();
        let deadline = latest_deadline.unwrap_or_else(|| runtime.now());
        Confirmation { slots, shared: shared.clone(), deadline }
    }

    /// Publishes one message and waits for its confirm.
    pub async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.submit([message]).await.await.into_iter().collect()
    }

    /// Rejects further publishes, and waits until the pending ones are resolved or
    /// `publish_timeout` has passed. The last client of a connection also closes the connection.
    ///
    /// Closing starts with this call, and continues if the future is dropped.
    pub fn close(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let shared = self.inner.shared.clone();
        let deadline = shared.runtime.now() + shared.publish_timeout;
        let (sender, receiver) = oneshot::channel();
        self.close_with_deadline(deadline, move |unconfirmed_count| {
            let _ = sender.send(unconfirmed_count);
        });
        async move {
            // This times out only if the engine is blocked in I/O for another client.
            let unconfirmed_count = match shared
                .runtime
                .timeout_at(deadline + 2 * CLOSE_GRACE_PERIOD, receiver)
                .await
            {
                Some(received) => received.unwrap_or(0),
                None => shared.connection_status.unconfirmed_count.load(SeqCst),
            };
            ShutdownReport { unconfirmed: unconfirmed_count, ..ShutdownReport::default() }
                .into_result()
        }
    }

    /// Creates another client on the same connection, which is closed separately.
    pub(crate) fn create_sibling(&self) -> Self {
        Self::new(self.inner.shared.clone(), self.inner.pool.clone(), self.inner.lease.share())
    }

    /// Closes the client by `deadline`, and calls `on_closed` with its unconfirmed publish count.
    pub(crate) fn close_with_deadline(
        &self,
        deadline: Instant,
        on_closed: impl FnOnce(usize) + Send + 'static,
    ) {
        self.inner.close(deadline, Box::new(on_closed));
    }

    /// Republishes a delivery without waiting for the window, because prefetch bounds deliveries.
    pub(crate) fn republish(
        &self,
        message: Publication,
        now: Instant,
        on_result: impl FnOnce(Result<(), PublishError>) + Send + 'static,
    ) {
        self.inner.shared.requests.push(self.create_forced_request(message, now, on_result));
    }

    pub(super) fn shared(&self) -> &PublisherShared {
        &self.inner.shared
    }

    /// Creates the request for a publish that takes a permit even if the window is full.
    pub(super) fn create_forced_request(
        &self,
        message: Publication,
        now: Instant,
        on_result: impl FnOnce(Result<(), PublishError>) + Send + 'static,
    ) -> EngineRequest {
        let shared = self.shared();
        let pending = PendingPublish {
            result_sender: ResultSender::from_callback(on_result),
            permit: shared.window.force_acquire(message.size()),
            deadline: now + shared.publish_timeout,
            client_id: self.inner.id,
        };
        EngineRequest::Publish(pending, message)
    }

    /// Runs `renewer` on this connection until it closes, unless the broker has no policies.
    pub(crate) fn start_renewer(&self, renewer: QueueRenewer) {
        if self.inner.shared.supports_policies {
            self.inner.shared.requests.push(EngineRequest::StartRenewer(Box::new(renewer)));
        }
    }

    /// Calls `on_connected` with the result of the first connection.
    pub(crate) fn on_connected(
        &self,
        on_connected: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) {
        self.inner.shared.requests.push(EngineRequest::NotifyConnected(Box::new(on_connected)));
    }

    /// Returns the error that stopped the engine.
    pub(crate) fn get_fatal_error(&self) -> Error {
        let fallback = || Error::System("the publishing connection's driver has stopped".into());
        self.inner.shared.fatal_error.get().cloned().unwrap_or_else(fallback)
    }

    pub(super) fn pending_rpcs(&self) -> &PendingRpcs {
        &self.inner.shared.pending_rpcs
    }

    pub(crate) fn connection_status(&self) -> Arc<SharedConnectionStatus> {
        self.inner.shared.connection_status.clone()
    }
}

impl ClientInner {
    fn close(&self, deadline: Instant, on_closed: Box<dyn FnOnce(usize) + Send>) {
        let is_last_client = !self.is_closed.swap(true, SeqCst) && self.lease.release();
        if is_last_client {
            self.shared.runtime.shutdown_socket_at(deadline + CLOSE_GRACE_PERIOD);
        }
        self.status.advance_phase(Phase::Draining);
        self.shared.window.wake_all();
        let status = self.status.clone();
        let close_request =
            CloseRequest::new(self.id, deadline, is_last_client, move |unconfirmed_count| {
                status.advance_phase(Phase::Stopped);
                on_closed(unconfirmed_count);
            });
        self.shared.requests.push(EngineRequest::Close(close_request));
    }
}

impl Drop for ClientInner {
    fn drop(&mut self) {
        if !*self.is_closed.get_mut() {
            self.close(self.shared.runtime.now() + self.shared.publish_timeout, Box::new(drop));
        }
    }
}

impl fmt::Debug for PublishClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishClient").field("status", &self.inner.status).finish()
    }
}
