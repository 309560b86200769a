//! Selects the one delivery of the offset queue that stays unacked, and so remains in the queue.

use super::record::Record;
use crate::engine::stream_position::Checkpoint;
use std::time::Instant;

#[derive(Clone, Copy)]
struct RecordDelivery {
    tag: u64,
    /// `None` if the body cannot be parsed.
    record: Option<Record>,
    received_at: Instant,
}

/// The delivery with the highest rank is retained, and among equals the latest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Marker,
    Unreadable,
    Commit { sequence: u64 },
}

impl RecordDelivery {
    fn get_rank(&self) -> Rank {
        match self.record {
            Some(Record::Marker { .. }) => Rank::Marker,
            None => Rank::Unreadable,
            Some(Record::Commit { sequence, .. }) => Rank::Commit { sequence },
        }
    }
}

#[derive(Default)]
pub(super) struct RetainedRecord(Option<RecordDelivery>);

impl RetainedRecord {
    /// Returns the tag to ack: that of the new delivery, or of the one that it supersedes.
    pub fn insert(&mut self, tag: u64, record: Option<Record>, now: Instant) -> Option<u64> {
        let delivery = RecordDelivery { tag, record, received_at: now };
        if self.0.is_some_and(|retained| retained.get_rank() > delivery.get_rank()) {
            return Some(tag);
        }
        self.0.replace(delivery).map(|superseded| superseded.tag)
    }

    /// Returns `None` until the first delivery.
    pub fn get_received_at(&self) -> Option<Instant> {
        self.0.map(|delivery| delivery.received_at)
    }

    pub fn is_unreadable(&self) -> bool {
        self.0.is_some_and(|delivery| delivery.record.is_none())
    }

    pub fn get_checkpoint(&self) -> Option<Checkpoint> {
        match self.0?.record? {
            Record::Commit { checkpoint, .. } => Some(checkpoint),
            Record::Marker { .. } => None,
        }
    }

    /// Returns 0 if no commit is retained.
    pub fn get_sequence(&self) -> u64 {
        match self.0.and_then(|delivery| delivery.record) {
            Some(Record::Commit { sequence, .. }) => sequence,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::stream_position::ResumePoint;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
        fn only_the_highest_commit_stays_unacked(kinds in prop::collection::vec(0..8_u64, 1..20)) {
            let checkpoint = Checkpoint { resume_at: ResumePoint::First, fingerprint: None };
            let mut retained = RetainedRecord::default();
            let mut unacked_tags = BTreeSet::new();
            for (tag, kind) in (0..).zip(&kinds) {
                let record = match *kind {
                    0 => Some(Record::Marker { token: 0 }),
                    1 => None,
                    sequence => Some(Record::Commit { sequence, checkpoint }),
                };
                unacked_tags.insert(tag);
                if let Some(acked_tag) = retained.insert(tag, record, Instant::now()) {
                    prop_assert!(unacked_tags.remove(&acked_tag));
                }
                let unacked_kinds = unacked_tags.iter().map(|tag| &kinds[*tag as usize]);
                let expected = Vec::from_iter(kinds[..=tag as usize].iter().max());
                prop_assert_eq!(Vec::from_iter(unacked_kinds), expected);
            }
        }
    }
}
