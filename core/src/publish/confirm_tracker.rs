//! Matches publisher confirms and `basic.return` to the publishes of one channel.

use super::{results::ResultSender, window::Permit};
use crate::{
    message::{PropertyIndex, Publication, peek_property},
    protocol::Generation,
};
use bytes::Bytes;
use smol_str::SmolStr;
use std::{collections::VecDeque, time::Instant};

/// A publish that awaits its result.
pub(super) struct PendingPublish {
    pub result_sender: ResultSender,
    pub permit: Permit,
    pub deadline: Instant,
    /// The client that submitted the publish.
    pub client_id: Generation,
}

/// An unconfirmed publish, with the fields that match a `basic.return` to it.
pub(super) struct SentPublish<T> {
    pub pending: T,
    pub routing_key: SmolStr,
    pub is_returned: bool,
    pub properties: Bytes,
    pub body_size: usize,
    tag: u64,
}

/// The unconfirmed publishes of one channel, oldest first.
pub(super) struct ConfirmTracker<T> {
    sent: VecDeque<SentPublish<T>>,
    last_tag: u64,
}

impl<T> ConfirmTracker<T> {
    pub fn new() -> Self {
        Self { sent: VecDeque::new(), last_tag: 0 }
    }

    /// Records `message` under the channel's next delivery tag.
    pub fn record(&mut self, pending: T, message: &Publication) {
        self.last_tag += 1;
        self.sent.push_back(SentPublish {
            pending,
            routing_key: message.routing_key.clone(),
            is_returned: false,
            properties: message.properties.clone(),
            body_size: message.body.len(),
            tag: self.last_tag,
        });
    }

    /// Marks the publish that a `basic.return` belongs to.
    ///
    /// A return has no delivery tag, so it is matched by routing key and properties. Publishes that
    /// are equal in both are all marked: a false failure causes a duplicate, whereas a false
    /// success would lose the message.
    pub fn mark_returned(&mut self, routing_key: &[u8], properties: &[u8]) {
        let id = peek_property(properties, PropertyIndex::MessageId);
        let has_same_properties = |sent: &SentPublish<T>| sent.properties == properties;
        // The broker may have re-encoded the headers, or removed `BCC`.
        let has_same_id =
            |sent: &SentPublish<T>| peek_property(&sent.properties, PropertyIndex::MessageId) == id;
        for matches in [&has_same_properties as &dyn Fn(&SentPublish<T>) -> bool, &has_same_id] {
            let mut is_found = false;
            for sent in &mut self.sent {
                if sent.routing_key.as_bytes() == routing_key && matches(sent) {
                    sent.is_returned = true;
                    is_found = true;
                }
            }
            if is_found {
                return;
            }
        }
    }

    /// Removes and returns the publishes that a `basic.ack` or `basic.nack` covers.
    pub fn confirm(&mut self, tag: u64, multiple: bool) -> impl Iterator<Item = SentPublish<T>> {
        let end = self.sent.partition_point(|sent| sent.tag <= tag);
        let start = if multiple { 0 } else { self.sent.partition_point(|sent| sent.tag < tag) };
        self.sent.drain(start..end)
    }

    /// Removes and returns the publishes for which `predicate` returns `true`.
    pub fn extract_if(&mut self, predicate: impl Fn(&T) -> bool) -> VecDeque<SentPublish<T>> {
        let (extracted, remaining) = self.sent.drain(..).partition(|sent| predicate(&sent.pending));
        self.sent = remaining;
        extracted
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.sent.iter().map(|sent| &sent.pending)
    }

    pub fn len(&self) -> usize {
        self.sent.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sent.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Properties, seeded};
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    fn encode_properties(id: &str, priority: Option<u8>) -> Bytes {
        Properties { message_id: Some(id.into()), priority, ..Properties::default() }
            .encode()
            .unwrap()
    }

    fn build_publication(id: &str, priority: Option<u8>) -> Publication {
        Publication {
            exchange: SmolStr::default(),
            routing_key: "key".into(),
            properties: encode_properties(id, priority),
            body: Bytes::new(),
            mandatory: true,
        }
    }

    #[test]
    fn return_with_rewritten_properties_matches_by_message_id() {
        let mut tracker = ConfirmTracker::new();
        tracker.record("a", &build_publication("a", Some(1)));
        tracker.record("b", &build_publication("b", Some(1)));
        tracker.mark_returned(b"key", &encode_properties("b", None));
        let results: Vec<_> =
            tracker.confirm(2, true).map(|sent| (sent.pending, sent.is_returned)).collect();
        assert_eq!(results, [("a", false), ("b", true)]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn publish_gets_first_covering_confirm_and_own_return(
            returned in prop::collection::vec(any::<bool>(), 1..40),
            confirms in prop::collection::vec((1..45_u64, any::<bool>(), any::<bool>()), 0..60),
        ) {
            let mut tracker = ConfirmTracker::new();
            for tag in 1..=returned.len() as u64 {
                tracker.record(tag, &build_publication(&tag.to_string(), None));
            }
            for (index, _) in returned.iter().enumerate().filter(|(_, returned)| **returned) {
                tracker.mark_returned(b"key", &encode_properties(&(index + 1).to_string(), None));
            }
            let mut results = BTreeMap::new();
            for &(tag, multiple, is_ack) in &confirms {
                for sent in tracker.confirm(tag, multiple) {
                    prop_assert!(results.insert(sent.pending, (is_ack, sent.is_returned)).is_none());
                }
            }
            for (tag, returned) in (1..).zip(returned) {
                let first = confirms.iter().find(|(confirm_tag, multiple, _)| *confirm_tag == tag || *multiple && *confirm_tag > tag);
                prop_assert_eq!(results.get(&tag).copied(), first.map(|confirm| (confirm.2, returned)));
            }
        }
    }
}
