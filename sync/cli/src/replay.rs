//! Republishes dead letters to the queues that they failed on.

use crate::{
    Filter, Tool, ToolError,
    pass::{Action, Pass},
};
use rabbitkit_sync::{DeadLetter, ShortStr};
use std::{collections::BTreeMap, mem, num::NonZeroU32, ops::ControlFlow};

/// The options of a replay: which messages, to which queue and at what rate.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias("redrive", "shovel"))]
pub struct Replay {
    pub(crate) filter: Filter,
    pub(crate) limit: Option<u64>,
    pub(crate) rate: Option<NonZeroU32>,
    target_queue: Option<String>,
}

impl Replay {
    /// Creates options that replay every message to the queue that it failed on, with no rate limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replays only the messages that match `filter`.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.filter = filter;
        self
    }

    /// Replays only the first `message_count` matching messages.
    pub fn limit(mut self, message_count: u64) -> Self {
        self.limit = Some(message_count);
        self
    }

    /// Replays at most `messages_per_second`.
    pub fn rate(mut self, messages_per_second: NonZeroU32) -> Self {
        self.rate = Some(messages_per_second);
        self
    }

    /// Replays to `queue` instead of the queue in each message's headers, as after a rename.
    pub fn to(mut self, queue: &str) -> Self {
        self.target_queue = Some(queue.into());
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ToolError> {
        match &self.target_queue {
            Some(queue) if !is_valid_queue_name(queue) => Err(ToolError::Invalid(format!(
                "the target queue name {queue:?} must be 1 to 255 bytes, without NUL or line breaks"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns the queue to replay `dead_letter` to, or the key of [`ReplayReport::failures`].
    pub(crate) fn resolve_target(
        &self,
        dead_letter: &DeadLetter,
        source_queue: &str,
    ) -> Result<String, &'static str> {
        match self.target_queue.as_ref().or(dead_letter.queue.as_ref()) {
            Some(queue) if queue == source_queue => {
                Err("the target queue is the dead-letter queue itself")
            }
            Some(queue) if is_valid_queue_name(queue) => Ok(queue.clone()),
            _ => Err("the headers name no source queue; set a target queue (--to)"),
        }
    }
}

/// The result of a replay or a dry run.
#[derive(Debug, Default)]
#[non_exhaustive]
#[must_use = "some messages may have failed"]
pub struct ReplayReport {
    /// The number of ready messages at the start.
    pub depth: u64,
    /// The number of replayed messages for each target queue.
    pub targets: BTreeMap<String, u64>,
    /// The number of selected messages that remain in the dead-letter queue, for each reason.
    pub failures: BTreeMap<String, u64>,
    /// The number of messages that were republished to the back of the dead-letter queue instead of
    /// requeued, because it has a delivery limit or consumers, or too many were unacked.
    pub moved_to_back: u64,
    /// The error that ended the replay early.
    pub stopped: Option<ToolError>,
}

impl ReplayReport {
    /// Returns the number of replayed messages.
    pub fn replayed(&self) -> u64 {
        self.targets.values().sum()
    }

    /// Returns the number of selected messages that could not be replayed.
    pub fn failed(&self) -> u64 {
        self.failures.values().sum()
    }

    pub(crate) fn record_failure(&mut self, reason: impl ToString, count: u64) {
        *self.failures.entry(reason.to_string()).or_default() += count;
    }

    pub(crate) fn record_missing_queue(&mut self, queue: &str, count: u64) {
        let reason =
            format!("the queue {queue:?} does not exist; create it, or set another target (--to)");
        self.record_failure(reason, count);
    }
}

impl Tool {
    /// Republishes each dead letter in `queue` to the queue that it failed on, and to no other.
    ///
    /// A message is acked only after its publish is routed and confirmed, so a crash can duplicate
    /// it but not lose it. Messages that arrive after the start are not replayed.
    pub fn replay(&self, queue: &str, options: &Replay) -> Result<ReplayReport, ToolError> {
        options.validate()?;
        Ok(Pass::open(self, queue, options, Action::Replay(None))?.run())
    }

    /// Reports what [`replay`](Self::replay) would do. Like [`inspect`](Self::inspect), it removes
    /// nothing, and fails with [`ToolError::Unsafe`] if reading `queue` is unsafe.
    pub fn dry_run(&self, queue: &str, options: &Replay) -> Result<ReplayReport, ToolError> {
        options.validate()?;
        let mut report = ReplayReport::default();
        let mut remaining_count = options.limit.unwrap_or(u64::MAX);
        report.depth = self.inspect(queue, &options.filter, |_, dead_letter| {
            if remaining_count == 0 {
                return Ok(ControlFlow::Break(()));
            }
            remaining_count -= 1;
            match options.resolve_target(&dead_letter, queue) {
                Ok(target) => *report.targets.entry(target).or_default() += 1,
                Err(reason) => report.record_failure(reason, 1),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let admin = self.connect_admin()?;
        for (target, count) in mem::take(&mut report.targets) {
            match admin.require_queue(&target) {
                Err(ToolError::NoSuchQueue { .. }) => report.record_missing_queue(&target, count),
                Err(error) if !error.is_rejection() => return Err(error),
                // A user who may not declare the queue passively can still publish to it.
                _ => drop(report.targets.insert(target, count)),
            }
        }
        Ok(report)
    }
}

/// A target is used as a routing key, so the publisher does not validate it as a queue name.
fn is_valid_queue_name(name: &str) -> bool {
    (1..=ShortStr::MAX_LEN).contains(&name.len()) && !name.contains(['\0', '\r', '\n'])
}
