//! Distinguishes a long workload from a livelock.

use crate::model::Model;

/// The number of task polls between two samples of the backlog sizes.
pub(super) const POLLS_PER_CHECK: u64 = 100_000;
/// The smallest decrease that counts as progress. A few looping messages can cause a smaller one.
const MIN_BACKLOG_DECREASE: usize = 100;

/// Compares backlog sizes while the virtual clock does not advance.
#[derive(Default)]
pub(super) struct LivelockDetector {
    backlog_sizes: Option<Vec<usize>>,
}

impl LivelockDetector {
    /// Returns whether a queue has shrunk by `MIN_BACKLOG_DECREASE` since the previous call. The
    /// first call returns true.
    pub fn check_progress(&mut self, node: &Model) -> bool {
        let current_sizes = node.get_backlog_sizes();
        let previous_sizes = self.backlog_sizes.replace(current_sizes.clone());
        previous_sizes.is_none_or(|previous_sizes| {
            previous_sizes.iter().zip(current_sizes).any(|(&previous_size, current_size)| {
                current_size + MIN_BACKLOG_DECREASE <= previous_size
            })
        })
    }
}

/// Returns the maximum number of times that the clock may jump to the next timer during one wait.
pub(crate) fn compute_jump_limit(node: &Model) -> usize {
    20_000 + 100 * node.get_backlog_sizes().iter().sum::<usize>()
}
