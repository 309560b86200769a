//! The position of a stream's consumer group, as its inbox transactions store it.

use super::Inbox;
use parking_lot::Mutex;
use std::{collections::BTreeSet, sync::Arc};

/// Where a consumer group resumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoredOffset {
    pub next_offset: u64,
    /// Identifies the stream, so that a recreated one is read from its start. Empty if unknown.
    pub fingerprint: String,
}

/// The route state through which the engine tells transactions which offset is safe to store.
#[derive(Clone)]
pub(crate) struct StreamProgress {
    pub inbox: Arc<dyn Inbox>,
    state: Arc<Mutex<ProgressState>>,
}

#[derive(Default)]
struct ProgressState {
    /// The delivered offsets that are neither committed nor settled.
    incomplete_offsets: BTreeSet<u64>,
    /// The position after the last delivery of this subscription.
    end: Option<StoredOffset>,
}

impl StreamProgress {
    pub fn new(inbox: Arc<dyn Inbox>) -> Self {
        Self { inbox, state: Arc::default() }
    }

    /// Call when a subscription ends. Until the next delivery, no offset is stored.
    pub fn reset(&self) {
        *self.state.lock() = ProgressState::default();
    }

    /// Records a delivery. `get_fingerprint` is called for the first one of a subscription.
    pub fn record_delivery(&self, offset: u64, get_fingerprint: impl FnOnce() -> String) {
        let mut state = self.state.lock();
        state.incomplete_offsets.insert(offset);
        let create_end = || StoredOffset { next_offset: 0, fingerprint: get_fingerprint() };
        state.end.get_or_insert_with(create_end).next_offset = offset.saturating_add(1);
    }

    /// Records that `offsets` are committed, or settled in another way.
    pub fn record_completion(&self, offsets: &[u64]) {
        let mut state = self.state.lock();
        for offset in offsets {
            state.incomplete_offsets.remove(offset);
        }
    }

    /// Returns the position that skips no message once the ascending `offsets` are committed.
    pub fn get_offset_after(&self, offsets: &[u64]) -> Option<StoredOffset> {
        let state = self.state.lock();
        let end = state.end.clone()?;
        let mut remaining = state.incomplete_offsets.iter().copied();
        let first_remaining = remaining.find(|offset| offsets.binary_search(offset).is_err());
        Some(StoredOffset { next_offset: first_remaining.unwrap_or(end.next_offset), ..end })
    }
}
