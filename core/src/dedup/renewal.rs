//! Renews the leases of running attempts from one background task, because a blocking handler
//! never yields to its own future.

use super::{Lease, store::StoreClient};
use crate::{RuntimeHandle, StoreError};
use futures_util::future::join_all;
use parking_lot::Mutex;
use smol_str::SmolStr;
use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// A lease is renewed every `lease.duration / RENEWALS_PER_LEASE`.
const RENEWALS_PER_LEASE: u32 = 3;
/// A failed renewal is retried after `lease.duration / RETRIES_PER_LEASE`.
const RETRIES_PER_LEASE: u32 = 12;
/// Bounds how long the renewal task outlives the last attempt.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// The store operations that renewal needs.
pub(crate) trait LeaseStore: Send + Sync + 'static {
    /// What the leases are used for, such as `lock`, for the log.
    const PURPOSE: &'static str;

    /// Extends `lease`, and returns whether `lease.owner` owns it.
    fn renew_lease(&self, lease: &Lease) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes `lease` if `lease.owner` owns it.
    fn release_lease(&self, lease: &Lease) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// The time until which a lease is known to be owned, or `None` once it is lost. It is measured
/// from the start of the last successful store call, so it is never later than the store's expiry.
pub(crate) type LeaseExpiry = Arc<Mutex<Option<Instant>>>;

/// The active leases of one middleware.
pub(crate) struct LeaseRenewer<S> {
    pub client: StoreClient<S>,
    /// Brokers that share the middleware stop independently, so each runtime has its own renewal
    /// task. A runtime has an entry if and only if its task is running.
    leases: Mutex<BTreeMap<RuntimeId, LeasesByOwner>>,
}

/// A [`RuntimeHandle::id`], which stays unique because the renewal task holds the handle.
type RuntimeId = usize;
type LeasesByOwner = BTreeMap<u128, ActiveLease>;

#[derive(Clone)]
struct ActiveLease {
    lease: Lease,
    queue: SmolStr,
    renew_at: Instant,
    /// Whether the loss of the lease has been logged.
    is_lost: bool,
    expiry: Option<LeaseExpiry>,
}

/// Unregisters a lease from renewal on drop.
pub(crate) struct RenewalGuard<S> {
    renewer: Arc<LeaseRenewer<S>>,
    runtime_id: RuntimeId,
    owner: u128,
}

impl<S> Drop for RenewalGuard<S> {
    fn drop(&mut self) {
        if let Some(leases) = self.renewer.leases.lock().get_mut(&self.runtime_id) {
            leases.remove(&self.owner);
        }
    }
}

impl<S: LeaseStore> LeaseRenewer<S> {
    pub fn new(store: S) -> Self {
        Self { client: StoreClient::new(store, S::PURPOSE), leases: Mutex::default() }
    }

    /// Registers `lease`, which was claimed at `lease.now`. An attempt that ends before the first
    /// renewal causes no store call, timer or wakeup. Each renewal updates `expiry`.
    pub fn start_renewing(
        self: &Arc<Self>,
        runtime: &RuntimeHandle,
        queue: &str,
        lease: &Lease,
        expiry: Option<LeaseExpiry>,
    ) -> RenewalGuard<S> {
        let runtime_id = runtime.id();
        let renew_at = lease.now + lease.duration / RENEWALS_PER_LEASE;
        let active = ActiveLease {
            lease: lease.clone(),
            queue: queue.into(),
            renew_at,
            is_lost: false,
            expiry,
        };
        let mut leases = self.leases.lock();
        let is_task_running = leases.contains_key(&runtime_id);
        leases.entry(runtime_id).or_default().insert(lease.owner, active);
        drop(leases);
        if !is_task_running {
            let task = RenewalTask {
                renewer: Some(Arc::downgrade(self)),
                runtime: runtime.clone(),
                runtime_id,
                poll_interval: MAX_POLL_INTERVAL.min(lease.duration / RETRIES_PER_LEASE),
            };
            runtime.spawn("rabbitkit-leases", task.run());
        }
        RenewalGuard { renewer: self.clone(), runtime_id, owner: lease.owner }
    }

    /// Returns the leases that are due for renewal at `now`. If no lease is active, unregisters the
    /// task and returns `None`.
    fn collect_due_leases(&self, runtime_id: RuntimeId, now: Instant) -> Option<Vec<ActiveLease>> {
        let mut all_leases = self.leases.lock();
        let leases = all_leases.get(&runtime_id)?;
        if leases.is_empty() {
            all_leases.remove(&runtime_id);
            return None;
        }
        Some(leases.values().filter(|active| active.renew_at <= now).cloned().collect())
    }

    async fn renew(&self, runtime: &RuntimeHandle, runtime_id: RuntimeId, mut active: ActiveLease) {
        let ActiveLease { lease, queue, .. } = &mut active;
        lease.now = runtime.now();
        let result = self.client.call(runtime, queue, self.client.store.renew_lease(lease)).await;
        let is_still_running =
            self.record_renewal(runtime_id, lease, result.as_ref().ok().copied());
        // The renewal may have reached the store after the attempt's own release.
        if !is_still_running && result != Ok(false) {
            let _ = self.client.call(runtime, queue, self.client.store.release_lease(lease)).await;
        }
    }

    /// Schedules the next renewal of `lease`, and returns whether its attempt is still running.
    /// `is_owned` is `None` if the store failed.
    fn record_renewal(&self, runtime_id: RuntimeId, lease: &Lease, is_owned: Option<bool>) -> bool {
        let mut leases = self.leases.lock();
        let active = leases.get_mut(&runtime_id).and_then(|leases| leases.get_mut(&lease.owner));
        let Some(active) = active else { return false };
        let divisor = if is_owned.is_some() { RENEWALS_PER_LEASE } else { RETRIES_PER_LEASE };
        active.renew_at = lease.now + lease.duration / divisor;
        if let (Some(expiry), Some(is_owned)) = (&active.expiry, is_owned) {
            *expiry.lock() = is_owned.then(|| lease.now + lease.duration);
        }
        if is_owned == Some(false) && !active.is_lost {
            active.is_lost = true;
            tracing::warn!(
                queue = active.queue.as_str(),
                "a {} lease was lost before it was renewed; another attempt may run concurrently",
                S::PURPOSE
            );
        }
        true
    }
}

struct RenewalTask<S> {
    /// Weak, so that a sleeping task does not keep the store open. `None` once unregistered.
    renewer: Option<Weak<LeaseRenewer<S>>>,
    runtime: RuntimeHandle,
    runtime_id: RuntimeId,
    poll_interval: Duration,
}

impl<S> RenewalTask<S> {
    fn upgrade_renewer(&self) -> Option<Arc<LeaseRenewer<S>>> {
        self.renewer.as_ref()?.upgrade()
    }
}

impl<S: LeaseStore> RenewalTask<S> {
    async fn run(mut self) {
        loop {
            let wake_at = self.runtime.now() + self.poll_interval.max(Duration::from_millis(1));
            self.runtime.sleep_in_background(wake_at).await;
            let Some(renewer) = self.upgrade_renewer() else { return };
            let Some(due_leases) = renewer.collect_due_leases(self.runtime_id, self.runtime.now())
            else {
                self.renewer = None;
                return;
            };
            let renew = |active| renewer.renew(&self.runtime, self.runtime_id, active);
            join_all(due_leases.into_iter().map(renew)).await;
        }
    }
}

/// Unregisters a task that could not be spawned or was cancelled, so that the next attempt starts
/// another.
impl<S> Drop for RenewalTask<S> {
    fn drop(&mut self) {
        if let Some(renewer) = self.upgrade_renewer() {
            renewer.leases.lock().remove(&self.runtime_id);
        }
    }
}
