//! The handle that sends methods to an [`AdminEngine`] and awaits their responses.

use super::{
    AdminEngine,
    channel::{PendingMethod, TimedResponse},
    engine::{EngineShared, Request},
    error_context::ErrorContext,
    lease::{LeaseId, LeaseShared},
};
use crate::{
    AdminError, AdminErrorKind, Config, ConnectionState, Error,
    protocol::{Method, ServerVersion, SettleMethod},
    runtime::Runtime,
};
use futures_channel::oneshot;
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// A method that the channel answers without involving a queue.
pub(super) const ROUND_TRIP_METHOD: Method = Method::Qos(1);

/// The handle behind each broker crate's `Admin`, which documents the operations. Any thread may
/// use it. Dropping the last clone closes the connection in the background.
#[derive(Clone)]
pub struct AdminClient(Arc<Inner>);

struct Inner {
    engine: Arc<EngineShared>,
    runtime: Arc<dyn Runtime>,
    io_timeout: Duration,
    vhost: String,
    next_lease_id: AtomicU64,
}

impl AdminClient {
    /// Creates an engine, passes it to `spawn_driver`, and waits for its first connection.
    pub async fn connect(
        config: &Config,
        runtime: Arc<dyn Runtime>,
        spawn_driver: impl FnOnce(AdminEngine),
    ) -> Result<Self, Error> {
        config.validate()?;
        let (result_sender, result_receiver) = oneshot::channel();
        let engine = AdminEngine::new(config, result_sender, runtime.random(), runtime.now());
        // Created before the await, so that cancelling this future closes the connection.
        let client = Self(Arc::new(Inner {
            engine: engine.shared.clone(),
            runtime,
            io_timeout: config.io_timeout,
            vhost: config.vhost.clone(),
            next_lease_id: AtomicU64::new(0),
        }));
        spawn_driver(engine);
        let stopped = |_| Error::System("the admin connection's driver stopped early".into());
        result_receiver.await.map_err(stopped)?.map(|()| client)
    }

    /// Returns the runtime to wait with.
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.0.runtime
    }

    /// Returns the version of the broker that was connected to last.
    pub fn server_version(&self) -> ServerVersion {
        *self.0.engine.server_version.lock()
    }

    /// Closes the channels and the connection. Closing continues if the future is dropped.
    pub async fn close(&self) -> Result<(), AdminError> {
        let deadline = self.runtime().now() + self.io_timeout();
        let closed = self.0.start_close();
        // The engine also stops at the deadline, by aborting the connection.
        self.runtime().timeout_at(deadline, closed).await;
        if self.runtime().now() < deadline {
            return Ok(());
        }
        let object = format!("virtual host {:?}", self.0.vhost);
        let context = ErrorContext::new("connection.close", object);
        Err(context.into_error(AdminErrorKind::TimedOut(self.io_timeout())))
    }

    pub(super) fn io_timeout(&self) -> Duration {
        self.0.io_timeout
    }

    /// Sends `method` on the shared channel, and returns its response.
    pub(super) async fn invoke(&self, method: Method) -> Result<TimedResponse, AdminErrorKind> {
        self.invoke_on(None, method).await
    }

    pub(super) fn lease_channel(&self) -> ChannelLease {
        let id = LeaseId(self.0.next_lease_id.fetch_add(1, Relaxed));
        let shared = Arc::new(LeaseShared::new(id));
        ChannelLease { client: self.clone(), shared, is_reusable: false }
    }

    async fn invoke_on(
        &self,
        lease: Option<Arc<LeaseShared>>,
        method: Method,
    ) -> Result<TimedResponse, AdminErrorKind> {
        let deadline = self.runtime().now() + self.io_timeout();
        let (result_sender, result_receiver) = oneshot::channel();
        let pending = PendingMethod { method, result_sender };
        self.0.engine.requests.push(Request::SendMethod { lease, pending });
        match self.runtime().timeout_at(deadline, result_receiver).await {
            Some(result) => result.unwrap_or(Err(AdminErrorKind::Closed)),
            None => Err(self.find_timeout_cause()),
        }
    }

    fn find_timeout_cause(&self) -> AdminErrorKind {
        let status = self.0.engine.status.snapshot();
        match (status.state, status.last_error) {
            (ConnectionState::Connecting, Some(cause)) => AdminErrorKind::NotConnected(cause),
            _ => AdminErrorKind::TimedOut(self.io_timeout()),
        }
    }
}

impl Inner {
    /// Returns a receiver that completes once the engine has stopped.
    fn start_close(&self) -> oneshot::Receiver<()> {
        let deadline = self.runtime.now() + self.io_timeout;
        let (close_notifier, closed) = oneshot::channel();
        self.runtime.shutdown_socket_at(deadline);
        self.engine.requests.push(Request::Close { deadline, close_notifier });
        closed
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        drop(self.start_close());
    }
}

impl fmt::Debug for AdminClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminClient").field("vhost", &self.0.vhost).finish_non_exhaustive()
    }
}

/// The exclusive use of one channel. Dropping it closes the channel unless `is_reusable` is set,
/// so a cancelled operation leaves no consumer and no unacked delivery behind.
pub(super) struct ChannelLease {
    pub client: AdminClient,
    pub shared: Arc<LeaseShared>,
    /// Set it only if the channel has no consumer and no unacked delivery.
    pub is_reusable: bool,
}

impl ChannelLease {
    /// Sends `method` on this channel, and returns its response.
    pub async fn invoke(&self, method: Method) -> Result<TimedResponse, AdminErrorKind> {
        self.client.invoke_on(Some(self.shared.clone()), method).await
    }

    pub fn send_settlements(&self, settlements: Vec<(u64, SettleMethod)>) {
        self.client.0.engine.requests.push(Request::Settle { lease: self.shared.id, settlements });
    }
}

impl Drop for ChannelLease {
    fn drop(&mut self) {
        let request = Request::Release { lease: self.shared.id, is_reusable: self.is_reusable };
        self.client.0.engine.requests.push(request);
    }
}
