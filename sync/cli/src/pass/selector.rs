//! Decides which messages a pass acts on.

use crate::{Filter, Fingerprint, Replay, Selection};
use rabbitkit_sync::DeadLetter;
use std::time::SystemTime;

pub(super) struct Selector<'a> {
    filter: &'a Filter,
    /// The number of further messages that the limit allows.
    remaining_count: u64,
    /// The selected messages that have not been read yet. `None` selects by `filter` alone.
    unread: Option<Selection>,
    started_at: SystemTime,
}

/// A message that the pass acts on.
#[derive(Clone, Copy)]
pub(super) struct SelectedMessage {
    /// `None` if the pass has no [`Selection`].
    pub fingerprint: Option<Fingerprint>,
}

impl<'a> Selector<'a> {
    pub fn new(options: &'a Replay) -> Self {
        Self {
            filter: &options.filter,
            remaining_count: options.limit.unwrap_or(u64::MAX),
            unread: None,
            started_at: SystemTime::now(),
        }
    }

    pub fn restrict_to(&mut self, selection: Selection) {
        self.unread = Some(selection);
    }

    /// Counts `dead_letter` toward the selection and the limit, if the pass acts on it.
    pub fn select(&mut self, dead_letter: &DeadLetter) -> Option<SelectedMessage> {
        if self.is_finished() {
            return None;
        }
        let mut fingerprint = None;
        if let Some(unread) = &mut self.unread {
            fingerprint = Some(Fingerprint::compute(dead_letter));
            fingerprint.filter(|fingerprint| unread.remove(*fingerprint))?;
        }
        if !self.filter.matches(dead_letter, self.started_at) {
            return None;
        }
        self.remaining_count -= 1;
        Some(SelectedMessage { fingerprint })
    }

    /// Selects no further message.
    pub fn finish(&mut self) {
        self.remaining_count = 0;
    }

    pub fn is_finished(&self) -> bool {
        self.remaining_count == 0 || self.unread.as_ref().is_some_and(Selection::is_empty)
    }

    /// Returns how many of the next messages are certain to be selected, if there is no condition.
    pub fn get_unconditional_count(&self) -> Option<u64> {
        (self.unread.is_none() && *self.filter == Filter::new()).then_some(self.remaining_count)
    }

    /// Returns the selected messages that were not read.
    pub fn into_not_found(self) -> Selection {
        self.unread.unwrap_or_default()
    }
}
