//! The reference that a client or an engine holds to its slot in the pool.

use super::{pool_slots::PoolSlots, shared::PublisherShared};
use crate::{Config, protocol::Generation};
use parking_lot::Mutex;
use std::sync::{Arc, Weak};

/// The open publishing connections of a pool, by configuration.
pub(super) type PoolState = Mutex<PoolSlots<Config, Arc<PublisherShared>>>;

/// A reference to one pooled connection. It does not keep the pool alive.
#[derive(Clone)]
pub(super) struct PoolLease {
    pool: Weak<PoolState>,
    generation: Generation,
}

impl PoolLease {
    pub fn new(pool: &Arc<PoolState>, generation: Generation) -> Self {
        Self { pool: Arc::downgrade(pool), generation }
    }

    /// Returns a lease for one more user of the connection.
    pub fn share(&self) -> Self {
        if let Some(pool) = self.pool.upgrade() {
            pool.lock().add_user(self.generation);
        }
        self.clone()
    }

    /// Removes one user of the connection, and returns whether it was the last.
    pub fn release(&self) -> bool {
        self.pool.upgrade().is_some_and(|pool| pool.lock().release(self.generation))
    }

    /// Removes the connection from the pool, so that no new client uses it.
    pub fn evict(&self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.lock().evict(self.generation);
        }
    }
}
