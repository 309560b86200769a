//! The storage interface of locks.

use crate::{Lease, StoreError, dedup::renewal::LeaseStore};
use std::sync::Arc;

/// The storage backend of [`Lock`](crate::Lock).
///
/// Each method must be atomic. Calls are concurrent, and any call may be cancelled or repeated.
pub trait LockStore: Send + Sync + 'static {
    /// Locks `lease.key` for `lease.duration` and returns `true`, unless an owner other than
    /// `lease.owner` has an unexpired lock on it.
    fn acquire_lock(&self, lease: &Lease) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Extends the lock to `lease.duration` from now and returns `true`, if `lease.owner` still
    /// owns it. Must not acquire an expired lock, because another owner may have held it since.
    fn renew_lock(&self, lease: &Lease) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes the lock if `lease.owner` still owns it.
    fn release_lock(&self, lease: &Lease) -> impl Future<Output = Result<(), StoreError>> + Send;
}

impl<S: LockStore> LockStore for Arc<S> {
    async fn acquire_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        S::acquire_lock(self, lease).await
    }

    async fn renew_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        S::renew_lock(self, lease).await
    }

    async fn release_lock(&self, lease: &Lease) -> Result<(), StoreError> {
        S::release_lock(self, lease).await
    }
}

/// Adapts a [`LockStore`] to [`LeaseStore`].
pub(super) struct LockLeases<S>(pub S);

impl<S: LockStore> LeaseStore for LockLeases<S> {
    const PURPOSE: &'static str = "lock";

    async fn renew_lease(&self, lease: &Lease) -> Result<bool, StoreError> {
        self.0.renew_lock(lease).await
    }

    async fn release_lease(&self, lease: &Lease) -> Result<(), StoreError> {
        self.0.release_lock(lease).await
    }
}
