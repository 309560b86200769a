//! Locks in the in-memory store.

use super::LockStore;
use crate::{Lease, MemoryStore, StoreError};

impl LockStore for MemoryStore {
    async fn acquire_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        let mut locks = self.locks.lock();
        let is_busy = locks
            .get(&lease.key)
            .is_some_and(|(owner, expires_at)| *owner != lease.owner && *expires_at > lease.now);
        if is_busy {
            return Ok(false);
        }
        // A cancelled attempt does not release its lock. This bounds how many of those are kept.
        if locks.len().is_power_of_two() {
            locks.retain(|_, (_, expires_at)| *expires_at > lease.now);
        }
        locks.insert(lease.key.clone(), (lease.owner, lease.now + lease.duration));
        Ok(true)
    }

    async fn renew_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        match self.locks.lock().get_mut(&lease.key) {
            Some((owner, expires_at)) if *owner == lease.owner && *expires_at > lease.now => {
                *expires_at = lease.now + lease.duration;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    async fn release_lock(&self, lease: &Lease) -> Result<(), StoreError> {
        let mut locks = self.locks.lock();
        if locks.get(&lease.key).is_some_and(|(owner, _)| *owner == lease.owner) {
            locks.remove(&lease.key);
        }
        Ok(())
    }
}
