//! Selects a stream's messages by their filter value.

use crate::{FieldValue, Headers, Message};
use smol_str::SmolStr;
use std::collections::BTreeSet;

const FILTER_VALUE_HEADER: &str = "x-stream-filter-value";

/// The filter values that a route reads from a stream, for
/// [`Queue::filter`](crate::Queue::filter). A publisher sets a message's value with
/// [`Outgoing::filter_value`](crate::Outgoing::filter_value).
///
/// ```
/// use rabbitkit_core::{Queue, StreamFilter};
///
/// let filter = StreamFilter::values(["de", "fr"]).match_unfiltered();
/// let events = Queue::stream("events").consumer_group("europe").filter(filter);
/// # assert_eq!(events.name(), "events");
/// ```
#[doc(alias = "x-stream-filter")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct StreamFilter {
    values: BTreeSet<SmolStr>,
    matches_unfiltered: bool,
}

impl StreamFilter {
    /// Matches the messages whose filter value equals one of `values`.
    pub fn values(values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let values = values.into_iter().map(SmolStr::new).collect();
        Self { values, matches_unfiltered: false }
    }

    /// Also matches the messages that have no filter value, or an empty one.
    #[doc(alias = "x-stream-match-unfiltered")]
    pub fn match_unfiltered(mut self) -> Self {
        self.matches_unfiltered = true;
        self
    }

    /// Whether there is at least one value, and none is empty. RabbitMQ treats an empty value as
    /// no value.
    pub(super) fn is_valid(&self) -> bool {
        !self.values.is_empty() && !self.values.contains("")
    }

    /// Returns the arguments of `basic.consume`.
    pub(crate) fn to_arguments(&self) -> Headers {
        let values = Vec::from_iter(self.values.iter().map(|value| value.as_str().into()));
        Headers::new()
            .with("x-stream-filter", FieldValue::Array(values))
            .with("x-stream-match-unfiltered", self.matches_unfiltered)
    }

    /// Whether `message` goes to the handler. The broker applies a Bloom filter to whole chunks, so
    /// it also delivers messages that do not match.
    pub(crate) fn matches(&self, message: &Message) -> bool {
        match message.header(FILTER_VALUE_HEADER).as_ref().and_then(FieldValue::as_str) {
            None | Some("") => self.matches_unfiltered,
            Some(value) => self.values.contains(value),
        }
    }
}
