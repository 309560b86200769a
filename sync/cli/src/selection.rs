//! Deletes exactly the messages that an earlier inspection saw.

use crate::{
    Fingerprint, Replay, Tool, ToolError,
    pass::{Action, Pass},
};
use std::collections::{BTreeMap, btree_map::Entry};

/// A multiset of [`Fingerprint`]s. An action on it affects at most the selected number of copies of
/// each message, and no other message, however the queue has changed.
///
/// ```no_run
/// use rabbitkit_cli::{Filter, Fingerprint, Selection, Tool};
/// use std::ops::ControlFlow;
///
/// let tool = Tool::new(rabbitkit_sync::Config::from_env()?);
/// let mut selection = Selection::new();
/// tool.inspect("orders.dlq", &Filter::new().error("HTTP 401"), |_, dead_letter| {
///     selection.insert(Fingerprint::compute(&dead_letter));
///     Ok(ControlFlow::Continue(()))
/// })?;
/// let report = tool.delete_selection("orders.dlq", &selection)?;
/// println!("{} deleted, {} not found", report.completed.len(), report.not_found.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    copy_counts: BTreeMap<Fingerprint, u64>,
    message_count: u64,
}

impl Selection {
    /// Creates an empty selection.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects one more copy of the message with `fingerprint`.
    pub fn insert(&mut self, fingerprint: Fingerprint) {
        *self.copy_counts.entry(fingerprint).or_default() += 1;
        self.message_count += 1;
    }

    /// Removes one copy. Returns `false` if none is selected.
    pub fn remove(&mut self, fingerprint: Fingerprint) -> bool {
        let Entry::Occupied(mut entry) = self.copy_counts.entry(fingerprint) else { return false };
        *entry.get_mut() -= 1;
        if *entry.get() == 0 {
            entry.remove();
        }
        self.message_count -= 1;
        true
    }

    /// Returns the number of selected messages, including identical copies.
    pub fn len(&self) -> u64 {
        self.message_count
    }

    /// Returns whether no message is selected.
    pub fn is_empty(&self) -> bool {
        self.message_count == 0
    }

    /// Returns each fingerprint with its number of copies.
    pub fn iter(&self) -> impl Iterator<Item = (Fingerprint, u64)> {
        self.copy_counts.iter().map(|(fingerprint, count)| (*fingerprint, *count))
    }
}

impl Extend<Fingerprint> for Selection {
    fn extend<I: IntoIterator<Item = Fingerprint>>(&mut self, fingerprints: I) {
        for fingerprint in fingerprints {
            self.insert(fingerprint);
        }
    }
}

impl FromIterator<Fingerprint> for Selection {
    fn from_iter<I: IntoIterator<Item = Fingerprint>>(fingerprints: I) -> Self {
        let mut selection = Self::new();
        selection.extend(fingerprints);
        selection
    }
}

/// The result of an action on a [`Selection`].
#[derive(Debug, Default)]
#[non_exhaustive]
#[must_use = "some messages may have failed, or may no longer be in the queue"]
pub struct SelectionReport {
    /// The messages that were deleted, or edited and replayed. After a connection loss, the last of
    /// them may still be in the queue.
    pub completed: Selection,
    /// The selected messages that are no longer ready in the queue. Empty if the action ended early.
    pub not_found: Selection,
    /// The number of selected messages that remain in the queue, for each reason.
    pub failures: BTreeMap<String, u64>,
    /// The number of replayed messages for each target queue.
    pub targets: BTreeMap<String, u64>,
    /// As [`ReplayReport::moved_to_back`](crate::ReplayReport::moved_to_back).
    pub moved_to_back: u64,
    /// The error that ended the action early.
    pub stopped: Option<ToolError>,
}

impl Tool {
    /// Permanently deletes the messages in `selection` from `queue`. The others stay, as in a
    /// filtered [`replay`](Self::replay), so a crash loses none of them.
    pub fn delete_selection(
        &self,
        queue: &str,
        selection: &Selection,
    ) -> Result<SelectionReport, ToolError> {
        Ok(Pass::open(self, queue, &Replay::new(), Action::Delete)?.run_on_selection(selection))
    }
}
