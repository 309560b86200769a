//! Groups dead letters by queue, cause and the shape of their error.

mod shape;

use crate::Summary;
use rabbitkit_sync::DeadLetter;
use shape::ErrorShape;
use std::{cmp::Reverse, collections::HashMap, time::SystemTime};

/// Beyond this many groups, errors with a new shape are grouped only by their status codes. Beyond
/// twice as many, they all share one group.
const MAX_SHAPE_COUNT: usize = 1000;
const OVERFLOW_SHAPE: &str = "(other errors)";

/// Dead letters that failed on one queue, with one cause and one shape of error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CauseGroup {
    /// The queue that the messages failed on.
    pub queue: Option<String>,
    /// The cause, as in [`Summary::cause`].
    pub cause: String,
    /// The error with `#` for each variable part, such as `HTTP 503 for order #`.
    pub shape: String,
    /// The error of the first message.
    pub example: String,
    /// The number of messages.
    pub count: u64,
    /// The position of the first message.
    pub first_position: u64,
    /// The earliest time at which one of the messages last failed.
    pub oldest_failure: Option<SystemTime>,
}

/// Counts dead letters in at most 2,001 [`CauseGroup`]s. Errors that differ only in ids, numbers
/// and addresses share a group, and errors with different status codes do not.
#[derive(Clone, Debug, Default)]
pub struct CauseGroups {
    groups: Vec<CauseGroup>,
    indices: HashMap<GroupKey, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct GroupKey {
    queue: Option<String>,
    cause: String,
    shape: String,
}

impl CauseGroups {
    /// Creates an empty list of groups.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts `dead_letter`, and returns the index of its group in [`as_slice`](Self::as_slice).
    pub fn add(&mut self, position: u64, dead_letter: &DeadLetter) -> usize {
        let summary = Summary(dead_letter);
        let shape = ErrorShape::parse(dead_letter.error.as_deref().unwrap_or_default());
        let mut key = GroupKey {
            queue: dead_letter.queue.clone(),
            cause: summary.cause().into(),
            shape: summary.prefix_error_type(&shape.text),
        };
        let is_overflow = self.exceeds_limit(&key, MAX_SHAPE_COUNT);
        if is_overflow {
            key.shape =
                [OVERFLOW_SHAPE].into_iter().chain(shape.codes).collect::<Vec<_>>().join(" ");
        }
        if self.exceeds_limit(&key, 2 * MAX_SHAPE_COUNT) {
            key = GroupKey { queue: None, cause: "unknown".into(), shape: OVERFLOW_SHAPE.into() };
        }
        let index = *self.indices.entry(key).or_insert_with_key(|key| {
            self.groups.push(CauseGroup {
                queue: key.queue.clone(),
                cause: key.cause.clone(),
                shape: key.shape.clone(),
                example: if is_overflow { key.shape.clone() } else { summary.error() },
                count: 0,
                first_position: position,
                oldest_failure: None,
            });
            self.groups.len() - 1
        });
        let group = &mut self.groups[index];
        group.count += 1;
        group.oldest_failure =
            group.oldest_failure.into_iter().chain(dead_letter.last_failed_at).min();
        index
    }

    /// Returns the groups in the order of their first messages.
    pub fn as_slice(&self) -> &[CauseGroup] {
        &self.groups
    }

    /// Returns the groups, largest first.
    pub fn into_sorted(mut self) -> Vec<CauseGroup> {
        self.groups.sort_by_key(|group| Reverse(group.count));
        self.groups
    }

    fn exceeds_limit(&self, key: &GroupKey, max_group_count: usize) -> bool {
        self.groups.len() >= max_group_count && !self.indices.contains_key(key)
    }
}
