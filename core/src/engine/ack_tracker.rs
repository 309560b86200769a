//! Tracks a channel's unacked delivery tags, and coalesces their settlements into few frames.

use crate::protocol::SettleMethod;
use std::collections::VecDeque;

/// The deliveries of one channel that the broker counts as unacked. Each is either *unsettled* (it
/// has no disposition yet) or *unsent* (its ack or reject is buffered until the next flush).
#[derive(Default)]
pub(crate) struct AckTracker {
    /// In ascending order.
    unsettled_tags: VecDeque<u64>,
    unsent_acks: Vec<u64>,
    unsent_rejects: Vec<(u64, SettleMethod)>,
    /// How many of `unsent_acks` the last `flush_contiguous` could not send.
    out_of_order_ack_count: usize,
}

impl AckTracker {
    pub fn record_delivery(&mut self, tag: u64) {
        self.unsettled_tags.push_back(tag);
    }

    pub fn is_unsettled(&self, tag: u64) -> bool {
        self.find_index(tag).is_some()
    }

    /// Buffers the settlement of `tag`. Returns `false`, and does nothing, unless `tag` is
    /// unsettled.
    pub fn settle(&mut self, tag: u64, method: SettleMethod) -> bool {
        let Some(index) = self.find_index(tag) else { return false };
        self.unsettled_tags.remove(index);
        match method {
            SettleMethod::Ack | SettleMethod::AckMultiple => self.unsent_acks.push(tag),
            SettleMethod::RejectRequeue | SettleMethod::NackRequeue | SettleMethod::Reject => {
                self.unsent_rejects.push((tag, method))
            }
        }
        true
    }

    pub fn unsettled_count(&self) -> usize {
        self.unsettled_tags.len()
    }

    pub fn get_oldest_unsettled(&self) -> Option<u64> {
        self.unsettled_tags.front().copied()
    }

    pub fn count_unsettled_from(&self, first_tag: u64) -> usize {
        self.unsettled_tags.len() - self.unsettled_tags.partition_point(|tag| *tag < first_tag)
    }

    pub fn unsent_count(&self) -> usize {
        self.unsent_acks.len() + self.unsent_rejects.len()
    }

    /// Returns the number of settlements buffered since the last `flush` or `flush_contiguous`.
    pub fn batched_count(&self) -> usize {
        self.unsent_count() - self.out_of_order_ack_count
    }

    /// Counts the unsettled and the unsent deliveries with a tag of at least `first_tag`.
    pub fn count_unacked_from(&self, first_tag: u64) -> usize {
        let unsent_tags =
            self.unsent_acks.iter().chain(self.unsent_rejects.iter().map(|(tag, _)| tag));
        self.count_unsettled_from(first_tag) + unsent_tags.filter(|tag| **tag >= first_tag).count()
    }

    /// Sends each reject, then one multiple ack for the tags below the oldest unsettled tag, then a
    /// single ack for each tag above it. No ack covers an unsettled delivery or waits for one.
    pub fn flush(&mut self, mut send: impl FnMut(u64, SettleMethod)) {
        self.flush_contiguous(&mut send);
        for tag in self.unsent_acks.drain(..) {
            send(tag, SettleMethod::Ack);
        }
        self.out_of_order_ack_count = 0;
    }

    /// Like [`flush`](Self::flush), but keeps the acks above the oldest unsettled tag. That tag is
    /// usually settled soon, and one multiple ack then covers them all.
    pub fn flush_contiguous(&mut self, mut send: impl FnMut(u64, SettleMethod)) {
        for (tag, method) in self.unsent_rejects.drain(..) {
            send(tag, method);
        }
        let oldest_unsettled_tag = self.unsettled_tags.front().copied().unwrap_or(u64::MAX);
        if let Some(highest_tag) =
            self.unsent_acks.iter().copied().filter(|tag| *tag < oldest_unsettled_tag).max()
        {
            send(highest_tag, SettleMethod::AckMultiple);
        }
        self.unsent_acks.retain(|tag| *tag > oldest_unsettled_tag);
        self.out_of_order_ack_count = self.unsent_acks.len();
    }

    fn find_index(&self, tag: u64) -> Option<usize> {
        if self.unsettled_tags.front() == Some(&tag) {
            Some(0)
        } else {
            self.unsettled_tags.binary_search(&tag).ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;
    use std::collections::{BTreeMap, BTreeSet};

    #[test]
    fn contiguous_acks_coalesce_into_one_multiple_ack() {
        let mut tracker = AckTracker::default();
        let mut sent = Vec::new();
        for tag in 1..=5 {
            tracker.record_delivery(tag);
        }
        for tag in [2, 1, 3, 5] {
            tracker.settle(tag, SettleMethod::Ack);
        }
        tracker.flush(|tag, method| sent.push((tag, method)));
        assert_eq!(sent, [(3, SettleMethod::AckMultiple), (5, SettleMethod::Ack)]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn flush_sends_exactly_the_recorded_settlements(
            steps in prop::collection::vec((1..=12_u64, 0..4_usize, any::<Option<bool>>()), 0..40),
        ) {
            let mut tracker = AckTracker::default();
            for tag in 1..=12 {
                tracker.record_delivery(tag);
            }
            let mut unacked_tags: BTreeSet<u64> = (1..=12).collect();
            let mut recorded = BTreeMap::new();
            let mut received = BTreeMap::new();
            for (tag, method_index, flush) in steps {
                use SettleMethod::{Ack, AckMultiple, Reject, RejectRequeue};
                let method = [Ack, Ack, RejectRequeue, Reject][method_index];
                prop_assert_eq!(tracker.settle(tag, method), !recorded.contains_key(&tag));
                recorded.entry(tag).or_insert(method);
                prop_assert_eq!(tracker.count_unacked_from(4), unacked_tags.range(4..).count());
                if let Some(is_full_flush) = flush {
                    let send = |tag, method| {
                        assert!(unacked_tags.remove(&tag), "unknown delivery tag {tag}");
                        if method == AckMultiple {
                            let higher_tags = unacked_tags.split_off(&tag);
                            let lower_tags = std::mem::replace(&mut unacked_tags, higher_tags);
                            received.extend(lower_tags.into_iter().map(|tag| (tag, Ack)));
                            received.insert(tag, Ack);
                        } else {
                            received.insert(tag, method);
                        }
                    };
                    if is_full_flush { tracker.flush(send) } else { tracker.flush_contiguous(send) }
                    prop_assert!(received.iter().all(|(tag, method)| recorded.get(tag) == Some(method)));
                    prop_assert_eq!(received.len() + tracker.unsent_count(), recorded.len());
                    prop_assert!(!is_full_flush || received == recorded);
                }
            }
        }
    }
}
