//! The in-memory store, and its deduplication operations.

use super::{Claim, DedupStore, Lease};
use crate::StoreError;
use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

/// The approximate size of an entry in bytes, excluding its key and record.
const ENTRY_OVERHEAD: usize = 160;

/// An in-memory [`DedupStore`], [`LockStore`](crate::LockStore) and
/// [`ResultStore`](crate::ResultStore). It is not shared with other processes and does not survive
/// a restart. When full, it evicts the least recently used record or result, but never a lock. Any
/// thread may use it.
pub struct MemoryStore {
    capacity: usize,
    entries: Mutex<Entries>,
    /// Separate from `entries`, so that large results evict no deduplication records.
    results: Mutex<Entries>,
    /// Each lock's owner and expiry time.
    pub(crate) locks: Mutex<BTreeMap<Bytes, (u128, Instant)>>,
}

struct Entries {
    /// Each entry's state and expiry time.
    by_key: LruCache<Bytes, (EntryState, Instant)>,
    /// The estimated size of all entries, in bytes.
    size: usize,
}

enum EntryState {
    Leased(u128),
    Done(Bytes),
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::with_capacity(32 << 20)
    }
}

impl MemoryStore {
    /// Creates a store with a capacity of 32 MiB, which is about 140,000 UUID message ids.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a store with a capacity of about `bytes`, including stored replies. Stored results
    /// have a separate capacity of the same size.
    pub fn with_capacity(bytes: usize) -> Self {
        let create_entries = || Mutex::new(Entries { by_key: LruCache::unbounded(), size: 0 });
        Self {
            capacity: bytes,
            entries: create_entries(),
            results: create_entries(),
            locks: Mutex::default(),
        }
    }

    pub(crate) fn insert_result(
        &self,
        key: &[u8],
        result: &[u8],
        expires_at: Instant,
    ) -> Result<(), StoreError> {
        let state = EntryState::Done(Bytes::copy_from_slice(result));
        if estimate_entry_size(key, &state) > self.capacity {
            return Err(StoreError::new(format_args!(
                "a result of {} bytes does not fit in a `MemoryStore` with a capacity of {} bytes",
                result.len(),
                self.capacity
            )));
        }
        self.results.lock().insert(&Bytes::copy_from_slice(key), state, expires_at, self.capacity);
        Ok(())
    }

    pub(crate) fn find_result(&self, key: &[u8], now: Instant) -> Option<Bytes> {
        match self.results.lock().by_key.get(key) {
            Some((EntryState::Done(result), expires_at)) if *expires_at > now => {
                Some(result.clone())
            }
            _ => None,
        }
    }
}

fn estimate_entry_size(key: &[u8], state: &EntryState) -> usize {
    let record_size = if let EntryState::Done(record) = state { record.len() } else { 0 };
    ENTRY_OVERHEAD + key.len() + record_size
}

impl Entries {
    fn insert(&mut self, key: &Bytes, state: EntryState, expires_at: Instant, capacity: usize) {
        self.size += estimate_entry_size(key, &state);
        if let Some((replaced, _)) = self.by_key.put(key.clone(), (state, expires_at)) {
            self.size -= estimate_entry_size(key, &replaced);
        }
        while self.size > capacity
            && let Some((key, (state, _))) = self.by_key.pop_lru()
        {
            self.size -= estimate_entry_size(&key, &state);
        }
    }
}

impl DedupStore for MemoryStore {
    async fn claim(&self, lease: &Lease) -> Result<Claim, StoreError> {
        let mut entries = self.entries.lock();
        Ok(match entries.by_key.get(&lease.key).filter(|(_, expires_at)| *expires_at > lease.now) {
            Some((EntryState::Done(record), _)) => Claim::Done(record.clone()),
            Some((EntryState::Leased(owner), _)) if *owner != lease.owner => Claim::Held,
            _ => {
                let expires_at = lease.now + lease.duration;
                entries.insert(
                    &lease.key,
                    EntryState::Leased(lease.owner),
                    expires_at,
                    self.capacity,
                );
                Claim::Granted
            }
        })
    }

    async fn complete(
        &self,
        lease: &Lease,
        record: Bytes,
        ttl: Duration,
    ) -> Result<(), StoreError> {
        self.entries.lock().insert(
            &lease.key,
            EntryState::Done(record),
            lease.now + ttl,
            self.capacity,
        );
        Ok(())
    }

    async fn release(&self, lease: &Lease) -> Result<(), StoreError> {
        let mut entries = self.entries.lock();
        if matches!(entries.by_key.peek(&lease.key), Some((EntryState::Leased(owner), _)) if *owner == lease.owner)
            && let Some((state, _)) = entries.by_key.pop(&lease.key)
        {
            entries.size -= estimate_entry_size(&lease.key, &state);
        }
        Ok(())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
