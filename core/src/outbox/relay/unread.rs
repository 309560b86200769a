//! The outbox ids that the relay has not read.
//!
//! Ids are drawn before their transactions commit, so a row can appear below one that was already
//! read. A cursor would pass it, and reading from the lowest id each time would visit every deleted
//! row that a long transaction keeps from being vacuumed. So each read covers the gaps between the
//! rows read so far, and the open range above them. A gap is dropped once every transaction that
//! could fill it has ended.

use crate::outbox::IdRange;
use std::collections::BTreeSet;

/// Above this count, the lowest ranges are merged.
const MAX_RANGE_COUNT: usize = 64;

/// Ascending, disjoint ranges. The last one is open.
#[derive(Debug)]
pub(super) struct UnreadIds {
    ranges: Vec<IdRange>,
    /// No open transaction has drawn an id below this.
    settled_below: i64,
    checkpoint: Option<Checkpoint>,
}

/// The only transactions that can still commit an id below `below`.
#[derive(Debug)]
struct Checkpoint {
    below: i64,
    writers: BTreeSet<String>,
}

impl UnreadIds {
    /// Returns every id except `excluded_ids`, which must be ascending.
    pub fn all_except(excluded_ids: impl IntoIterator<Item = i64>) -> Self {
        let ranges = vec![IdRange { first: 0, last: i64::MAX }];
        let mut unread = Self { ranges, settled_below: 0, checkpoint: None };
        unread.remove(excluded_ids);
        unread
    }

    pub fn ranges(&self) -> &[IdRange] {
        &self.ranges
    }

    pub fn settled_below(&self) -> i64 {
        self.settled_below
    }

    /// Returns the first id of the open range.
    pub fn get_open_start(&self) -> i64 {
        self.ranges.last().map_or(0, |range| range.first)
    }

    pub fn contains(&self, id: i64) -> bool {
        self.ranges.iter().any(|range| (range.first..=range.last).contains(&id))
    }

    /// Records the ascending `ids` of a read that started when `settled_below` had this value.
    pub fn record_read(&mut self, ids: &[i64], settled_below: i64) {
        self.remove(ids.iter().copied());
        // A read that returned rows may have stopped at its limit, after the last of them.
        let complete_below = ids.last().map_or(settled_below, |last| settled_below.min(*last));
        self.ranges.retain(|range| range.last >= complete_below);
        if let Some(range) = self.ranges.first_mut() {
            range.first = range.first.max(complete_below);
        }
    }

    /// Records the open transactions that had written to the outbox, at a time when every id below
    /// `drawn_below` had been drawn.
    pub fn record_writers(&mut self, drawn_below: i64, writers: BTreeSet<String>) {
        if let Some(ended) = self.checkpoint.take_if(|old| old.writers.is_disjoint(&writers)) {
            self.settled_below = self.settled_below.max(ended.below);
        }
        if writers.is_empty() {
            self.settled_below = self.settled_below.max(drawn_below);
        } else {
            self.checkpoint.get_or_insert(Checkpoint { below: drawn_below, writers });
        }
    }

    /// Merges neighbouring ranges, lowest first, until there are few enough. Ranges stay apart if
    /// `has_pending_row` is true for the ids between them, because that row would be read twice.
    pub fn limit_range_count(&mut self, has_pending_row: impl Fn(IdRange) -> bool) {
        let mut excess_count = self.ranges.len().saturating_sub(MAX_RANGE_COUNT);
        self.ranges.dedup_by(|upper, lower| {
            let between = IdRange { first: lower.last, last: upper.first };
            let should_merge =
                excess_count > 0 && upper.last != i64::MAX && !has_pending_row(between);
            if should_merge {
                lower.last = upper.last;
                excess_count -= 1;
            }
            should_merge
        });
    }

    fn remove(&mut self, ids: impl IntoIterator<Item = i64>) {
        let mut ids = ids.into_iter().peekable();
        for IdRange { mut first, last } in std::mem::take(&mut self.ranges) {
            while let Some(id) = ids.next_if(|id| *id <= last) {
                if id > first {
                    self.ranges.push(IdRange { first, last: id - 1 });
                }
                first = first.max(id.saturating_add(1));
            }
            if first <= last {
                self.ranges.push(IdRange { first, last });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn gap_is_dropped_only_after_its_writers_have_ended() {
        let mut unread = UnreadIds::all_except([]);
        unread.record_read(&[1, 3], 0);
        for (writers, is_kept) in [(&["a"][..], true), (&["a", "b"], true), (&["b"], false)] {
            unread.record_writers(4, writers.iter().map(ToString::to_string).collect());
            unread.record_read(&[], unread.settled_below());
            assert_eq!(unread.contains(2), is_kept, "{writers:?}");
        }
        assert_eq!(unread.ranges(), [IdRange { first: 4, last: i64::MAX }]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each step begins, commits or rolls back an insert, inspects, or reads two rows.
        #[test]
        fn every_committed_id_is_read_once(steps in prop::collection::vec((0..8_u8, any::<usize>()), 0..900)) {
            let mut unread = UnreadIds::all_except([]);
            let mut open_ids = Vec::new();
            let mut committed_ids = BTreeSet::new();
            let mut next_id = 1;
            for (kind, choice) in steps {
                match kind {
                    0..3 => {
                        open_ids.push(next_id);
                        next_id += 1;
                    }
                    3..6 if !open_ids.is_empty() => {
                        let id = open_ids.swap_remove(choice % open_ids.len());
                        committed_ids.extend((kind != 3).then_some(id));
                    }
                    6 => unread.record_writers(next_id, open_ids.iter().map(i64::to_string).collect()),
                    _ => {
                        let ids = Vec::from_iter(committed_ids.iter().copied().take(2));
                        prop_assert!(ids.iter().all(|id| unread.contains(*id)));
                        unread.record_read(&ids, unread.settled_below());
                        prop_assert!(!ids.iter().any(|id| unread.contains(*id)));
                        committed_ids.retain(|id| !ids.contains(id));
                        unread.limit_range_count(|_| false);
                        prop_assert!(unread.ranges().len() <= MAX_RANGE_COUNT);
                    }
                }
            }
            prop_assert!(committed_ids.iter().chain(&open_ids).all(|id| unread.contains(*id)));
        }
    }
}
