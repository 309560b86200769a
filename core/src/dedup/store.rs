//! The storage interface of deduplication.

use crate::{RuntimeHandle, StoreError};
use bytes::Bytes;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// The timeout of each store call, in case the store has no timeout of its own.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// The storage backend of [`Dedup`](crate::Dedup), for leases and records of handled messages.
///
/// Each method must be atomic. Calls are concurrent, and any call may be cancelled.
pub trait DedupStore: Send + Sync + 'static {
    /// Acquires `lease`, unless `lease.key` has a record or an unexpired lease of another owner.
    ///
    /// A claim by the current owner must extend the lease to `lease.duration` from now. `Dedup`
    /// renews the lease of a running attempt with such claims.
    fn claim(&self, lease: &Lease) -> impl Future<Output = Result<Claim, StoreError>> + Send;

    /// Stores `record` under `lease.key` for `ttl`, even if the lease has expired.
    fn complete(
        &self,
        lease: &Lease,
        record: Bytes,
        ttl: Duration,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Deletes the lease if `lease.owner` still owns it.
    fn release(&self, lease: &Lease) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// An expiring lock that lets one attempt handle a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lease {
    /// Identifies the queue and the message, or is the key of a [`Lock`](crate::Lock).
    pub key: Bytes,
    /// A random id, unique to the attempt.
    pub owner: u128,
    /// The time from a claim to the expiry of the lease.
    pub duration: Duration,
    /// The time of this call on the runtime's clock, for a store without a clock of its own.
    pub now: Instant,
}

impl Lease {
    /// Creates a lease, for testing a store implementation.
    pub fn new(key: impl Into<Bytes>, owner: u128, duration: Duration, now: Instant) -> Self {
        Self { key: key.into(), owner, duration, now }
    }
}

/// The result of [`DedupStore::claim`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// The caller now owns the lease.
    Granted,
    /// Another attempt owns the lease. That attempt is running, or has crashed.
    Held,
    /// The message has already been handled. Contains the stored record.
    Done(Bytes),
}

impl<S: DedupStore> DedupStore for Arc<S> {
    async fn claim(&self, lease: &Lease) -> Result<Claim, StoreError> {
        S::claim(self, lease).await
    }

    async fn complete(
        &self,
        lease: &Lease,
        record: Bytes,
        ttl: Duration,
    ) -> Result<(), StoreError> {
        S::complete(self, lease, record, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<(), StoreError> {
        S::release(self, lease).await
    }
}

/// Awaits `request`, and fails if it takes longer than [`STORE_TIMEOUT`].
pub(crate) async fn call_with_timeout<T>(
    runtime: &RuntimeHandle,
    request: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let response = runtime.timeout_at(runtime.now() + STORE_TIMEOUT, request).await;
    response
        .unwrap_or_else(|| Err(StoreError::new(format_args!("timed out after {STORE_TIMEOUT:?}"))))
}

/// Adds a timeout and outage logging to the calls of a store.
pub(crate) struct StoreClient<S> {
    pub store: S,
    /// What the store is used for, such as `lock`, for the log.
    purpose: &'static str,
    /// Whether the last call failed, so that an outage is logged once.
    is_down: AtomicBool,
}

impl<S> StoreClient<S> {
    pub fn new(store: S, purpose: &'static str) -> Self {
        Self { store, purpose, is_down: AtomicBool::new(false) }
    }

    pub async fn call<T>(
        &self,
        runtime: &RuntimeHandle,
        queue: &str,
        request: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let result = call_with_timeout(runtime, request).await;
        match (self.is_down.swap(result.is_err(), Relaxed), &result) {
            (false, Err(error)) => {
                tracing::warn!(queue, %error, "the {} store is unavailable", self.purpose)
            }
            (true, Ok(_)) => tracing::info!(queue, "the {} store has recovered", self.purpose),
            _ => {}
        }
        result
    }
}
