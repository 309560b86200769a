//! The broker's side of stream filtering, which selects whole chunks by a Bloom filter.

use super::{amqp_error, arguments::Arguments, backlog::Entry};
use rabbitkit_core::{AmqpError, FieldValue, SmolStr};

pub(super) const FILTER: &str = "x-stream-filter";
pub(super) const MATCH_UNFILTERED: &str = "x-stream-match-unfiltered";
const FILTER_VALUE_HEADER: &str = "x-stream-filter-value";
/// The chunk at every offset that is one below a multiple of this value is a false positive, so
/// that a test notices a consumer that relies on the broker's filter alone.
const FALSE_POSITIVE_INTERVAL: u64 = 16;

pub(super) struct ChunkFilter {
    values: Vec<SmolStr>,
    matches_unfiltered: bool,
}

impl ChunkFilter {
    /// Returns `None` if the consumer's `arguments` have no filter value.
    pub fn parse(arguments: &Arguments<'_>) -> Result<Option<Self>, AmqpError> {
        let values = match arguments.table.get(FILTER) {
            None => return Ok(None),
            Some(FieldValue::Array(values)) => &values[..],
            Some(value) => std::slice::from_ref(value),
        };
        let values: Option<Vec<_>> =
            values.iter().map(|value| value.as_str().map(SmolStr::new)).collect();
        let Some(values) = values.filter(|values| !values.is_empty()) else {
            return Err(amqp_error::not_modelled(FILTER, arguments.resource));
        };
        Ok(Some(Self { values, matches_unfiltered: arguments.parse_bool(MATCH_UNFILTERED)? }))
    }

    /// Whether the chunk of `entry` is delivered. In the model each message is one chunk.
    pub fn matches(&self, entry: &Entry) -> bool {
        let header = entry.content.message.header(FILTER_VALUE_HEADER);
        let is_match = match header.as_ref().and_then(FieldValue::as_str) {
            None | Some("") => self.matches_unfiltered,
            Some(value) => self.values.iter().any(|expected| expected == value),
        };
        is_match || (entry.sequence_number + 1).is_multiple_of(FALSE_POSITIVE_INTERVAL)
    }
}
