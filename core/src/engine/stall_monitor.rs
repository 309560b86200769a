//! Reports a route whose failed messages cannot be settled.

use super::{pending_failures::PendingFailures, subscription::Subscription};
use crate::{PublishError, StallCause, StallImpact};
use std::time::{Duration, Instant};

/// How long a condition must last to be a stall. A deleted delay queue is redeclared sooner.
const STALL_THRESHOLD: Duration = Duration::from_secs(3);
/// A route that has this many failed republishes and settles nothing else is not making progress,
/// even if its prefetch window can still be extended.
const BLOCKING_REPUBLISH_COUNT: usize = 64;

/// The stall conditions of one subscription.
#[derive(Default)]
pub(super) struct StallMonitor {
    republish_failure: Option<RepublishFailure>,
    failed_republish_count: usize,
    window_full_since: Option<Instant>,
    last_settled_at: Option<Instant>,
    /// When a condition reaches `STALL_THRESHOLD`.
    check_at: Option<Instant>,
    /// The impact and the detail of `StallCause::CopyNotStored`.
    republish_stall: Option<(StallImpact, String)>,
    /// The impact and the detail of `StallCause::WindowFull`.
    window_stall: Option<(StallImpact, String)>,
}

/// Starts, updates and clears the stalls of one route, which has a monitor for each subscription.
/// The partition with the highest impact determines each stall.
pub(super) fn update_route_stalls(
    monitors: &mut [StallMonitor],
    subscriptions: &[Subscription],
    pending_failures: &PendingFailures,
    now: Instant,
) {
    let mut has_condition = false;
    for (monitor, subscription) in monitors.iter_mut().zip(subscriptions) {
        if monitor.has_condition(subscription) {
            has_condition = true;
            monitor.update(subscription, pending_failures, now);
        }
    }
    if !has_condition {
        return;
    }
    let consumer_status = &subscriptions[0].route.consumer_status;
    let republish_stall =
        monitors.iter().filter_map(|monitor| monitor.republish_stall.as_ref()).max();
    let window_stall = monitors.iter().filter_map(|monitor| monitor.window_stall.as_ref()).max();
    for (cause, stall) in
        [(StallCause::CopyNotStored, republish_stall), (StallCause::WindowFull, window_stall)]
    {
        match stall {
            Some((impact, detail)) => consumer_status.report_stall(cause, *impact, detail, now),
            None => consumer_status.clear_stall(cause),
        }
    }
}

/// A series of failed republishes. It ends once all are confirmed and none has failed for
/// `STALL_THRESHOLD`.
struct RepublishFailure {
    first_at: Instant,
    last_at: Instant,
    last_error: String,
}

impl StallMonitor {
    /// Returns whether this failure starts a new series.
    pub fn record_republish_failure(
        &mut self,
        target_queue: &str,
        error: &PublishError,
        now: Instant,
    ) -> bool {
        let first_at = self.republish_failure.as_ref().map(|failure| failure.first_at);
        let last_error = format!("queue {target_queue:?}: {error}");
        self.republish_failure =
            Some(RepublishFailure { first_at: first_at.unwrap_or(now), last_at: now, last_error });
        first_at.is_none()
    }

    pub fn has_failed_republishes(&self) -> bool {
        self.failed_republish_count > 0
    }

    pub fn record_settlement(&mut self, now: Instant) {
        self.last_settled_at = Some(now);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.check_at
    }

    fn has_condition(&self, subscription: &Subscription) -> bool {
        self.republish_failure.is_some()
            || self.window_full_since.is_some()
            || subscription.is_window_exhausted()
    }

    fn update(
        &mut self,
        subscription: &Subscription,
        pending_failures: &PendingFailures,
        now: Instant,
    ) {
        let is_exhausted = subscription.is_window_exhausted();
        let route_failures = pending_failures
            .iter()
            .filter(|pending| pending.delivery_id.route_index == subscription.id);
        let pending_count = route_failures.clone().count();
        let failed_republish_count =
            route_failures.filter(|pending| pending.backoff.is_some()).count();
        self.failed_republish_count = failed_republish_count;
        let exceeds_threshold = |since: Instant| now >= since + STALL_THRESHOLD;
        if self
            .republish_failure
            .take_if(|failure| failed_republish_count == 0 && exceeds_threshold(failure.last_at))
            .is_some()
        {
            self.republish_stall = None;
        }
        if is_exhausted && pending_count > 0 {
            self.window_full_since.get_or_insert(now);
        } else if self.window_full_since.take().is_some() {
            self.window_stall = None;
        }

        if let Some(RepublishFailure { first_at, last_error, .. }) = &self.republish_failure {
            if failed_republish_count > 0 && exceeds_threshold(*first_at) {
                let is_blocking = is_exhausted
                    || failed_republish_count >= BLOCKING_REPUBLISH_COUNT
                        && self.last_settled_at.is_none_or(exceeds_threshold);
                let impact =
                    if is_blocking { StallImpact::Blocking } else { StallImpact::Degrading };
                let detail =
                    format!("{failed_republish_count} failed messages are unacked; {last_error}");
                self.republish_stall = Some((impact, detail));
            }
        } else if self.window_full_since.is_some_and(exceeds_threshold) {
            let detail = format!("{pending_count} failed messages wait for a confirm or a requeue");
            self.window_stall = Some((StallImpact::Blocking, detail));
        }
        let failure = self.republish_failure.as_ref();
        let start_times = [
            failure.map(|failure| failure.first_at),
            failure.map(|failure| failure.last_at),
            self.window_full_since,
        ];
        self.check_at = start_times
            .into_iter()
            .flatten()
            .map(|started_at| started_at + STALL_THRESHOLD)
            .filter(|deadline| now < *deadline)
            .min();
    }
}
