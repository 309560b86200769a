//! The retry policy of a route.

use super::millis::round_up_to_millis;
use std::time::Duration;

/// The maximum sum of in-place delays, well below RabbitMQ's default consumer timeout (30 minutes).
const MAX_IN_PLACE_TIME: Duration = Duration::from_mins(20);

/// A retry policy: the delays after which a transient failure is retried before it is
/// dead-lettered.
///
/// Each delay is a queue on the broker, so a waiting message survives restarts and blocks no other
/// message. The default delays are 1, 10 and 60 seconds.
#[doc(alias("backoff", "redelivery"))]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Retry {
    pub(crate) delays: Vec<Duration>,
    pub(crate) has_jitter: bool,
    pub(crate) is_in_place: bool,
}

impl Default for Retry {
    fn default() -> Self {
        Self::after_secs([1, 10, 60])
    }
}

impl Retry {
    /// The maximum number of retries of a route.
    pub const MAX_RETRIES: usize = 1000;

    /// Disables retries, so that the first failure is dead-lettered.
    pub fn none() -> Self {
        Self::after([])
    }

    /// Retries once after each of `delays`, in order. Delays are rounded up to whole milliseconds.
    pub fn after(delays: impl IntoIterator<Item = Duration>) -> Self {
        // One more than the limit is kept, so that an endless iterator is reported at start.
        let delays =
            delays.into_iter().take(Self::MAX_RETRIES + 1).map(round_up_to_millis).collect();
        Self { delays, has_jitter: false, is_in_place: false }
    }

    /// Retries once after each of `delays`, in seconds. See [`after`](Self::after).
    pub fn after_secs(delays: impl IntoIterator<Item = u64>) -> Self {
        Self::after(delays.into_iter().map(Duration::from_secs))
    }

    /// Retries `retries` times with exponential backoff: the delay starts at `first` and doubles up
    /// to `cap`.
    pub fn exponential(first: Duration, cap: Duration, retries: usize) -> Self {
        let doubling = std::iter::successors(Some(first), |delay| Some(delay.saturating_mul(2)));
        Self::after(doubling.map(|delay| delay.min(cap)).take(retries))
    }

    /// Randomizes each delay to 80%, 100% or 120% of its value, so that messages that failed
    /// together are not retried together. This declares three queues per delay.
    pub fn jitter(mut self) -> Self {
        self.has_jitter = true;
        self
    }

    /// Waits in the consumer, occupying a worker, instead of in a retry queue. This preserves
    /// order and declares no queues, but the message stays unacked, so the delays may total at most
    /// 20 minutes.
    pub fn in_place(mut self) -> Self {
        self.is_in_place = true;
        self
    }

    /// Returns the delay after the one-based `attempt` fails, or `None` if no retry remains.
    /// `requested_delay` selects the shortest delay that is at least as long, or else the longest.
    pub(crate) fn choose_delay(
        &self,
        attempt: u32,
        requested_delay: Option<Duration>,
        random: u128,
    ) -> Option<Duration> {
        let step = *self.delays.get((attempt as usize).checked_sub(1)?)?;
        if let Some(requested_delay) = requested_delay {
            let steps = self.delays.iter().copied();
            return steps.clone().filter(|step| *step >= requested_delay).min().or(steps.max());
        }
        let candidates = self.iter_jittered(step);
        candidates.clone().nth((random % candidates.count() as u128) as usize)
    }

    /// Returns the longest delay of at most `remaining`, or else the shortest delay.
    pub(crate) fn choose_deferral(&self, remaining: Duration) -> Option<Duration> {
        let steps = self.delays.iter().copied();
        let step = steps.clone().filter(|step| *step <= remaining).max();
        step.or(steps.min())
    }

    /// Returns whether a delivery may stay unacked through the first `retry_count` delays.
    pub(crate) fn fits_in_place(&self, retry_count: usize) -> bool {
        let delays = self.delays.iter().take(retry_count);
        delays.fold(Duration::ZERO, |sum, delay| sum.saturating_add(*delay)) <= MAX_IN_PLACE_TIME
    }

    /// Iterates over every delay that [`choose_delay`](Self::choose_delay) can return.
    pub(crate) fn iter_possible_delays(&self) -> impl Iterator<Item = Duration> {
        self.delays.iter().flat_map(|step| self.iter_jittered(*step))
    }

    fn iter_jittered(&self, step: Duration) -> impl Iterator<Item = Duration> + Clone {
        // Each delay is a multiple of a fifth of `step`: 80%, 100% or 120%.
        let fifths: &[u32] = if self.has_jitter { &[4, 5, 6] } else { &[5] };
        fifths.iter().map(move |fifths| round_up_to_millis((step / 5).saturating_mul(*fifths)))
    }
}
