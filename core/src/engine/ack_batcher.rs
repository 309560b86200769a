//! Computes the ack batch size, and the maximum delay before a partial batch is flushed.
//!
//! A quorum queue writes to disk for each ack frame, so single acks halve its throughput.

use super::prefetch::update_ewma;
use std::time::{Duration, Instant};

/// Buffered acks are flushed before an inline handler that blocks the owner thread for longer.
const FAST_HANDLER_THRESHOLD: Duration = Duration::from_micros(100);
const MIN_ACK_DELAY: Duration = Duration::from_millis(1);
const MAX_ACK_DELAY: Duration = Duration::from_millis(10);

pub(super) struct AckBatcher {
    pub concurrency: usize,
    /// The mean time between completed jobs, over the last complete sample of `prefetch` jobs.
    message_interval: Duration,
    sample_started_at: Instant,
    sample_count: u32,
    /// How long an inline handler blocks the owner thread, as a moving average.
    average_blocking_time: Option<Duration>,
    last_blocking_time: Duration,
}

impl AckBatcher {
    pub fn new(concurrency: usize, now: Instant) -> Self {
        Self {
            concurrency,
            message_interval: Duration::ZERO,
            sample_started_at: now,
            sample_count: 0,
            average_blocking_time: None,
            last_blocking_time: Duration::ZERO,
        }
    }

    pub fn record_completion(&mut self, prefetch: u16, now: Instant) {
        self.sample_count += 1;
        if self.sample_count >= prefetch.into() {
            self.message_interval = (now - self.sample_started_at) / self.sample_count;
            self.sample_started_at = now;
            self.sample_count = 0;
        }
    }

    pub fn record_inline_handler(&mut self, blocking_time: Duration) {
        self.average_blocking_time = Some(update_ewma(self.average_blocking_time, blocking_time));
        self.last_blocking_time = blocking_time;
    }

    /// Whether acks can stay pending while the route's next inline handler runs.
    pub fn is_inline_handler_fast(&self) -> bool {
        self.average_blocking_time
            .is_some_and(|average| average.max(self.last_blocking_time) < FAST_HANDLER_THRESHOLD)
    }

    /// Returns how long a settlement may stay unsent: a quarter of the time that the handlers need
    /// for the prefetched messages, within `MIN_ACK_DELAY..=MAX_ACK_DELAY`.
    pub fn get_ack_delay(&self, prefetch: u16) -> Duration {
        let spare_count = usize::from(prefetch).saturating_sub(self.concurrency);
        let buffered_work_time = self.message_interval.saturating_mul(spare_count as u32);
        (buffered_work_time / 4).clamp(MIN_ACK_DELAY, MAX_ACK_DELAY)
    }
}

/// Returns how many settlements are sent together: `prefetch / 4`, or `unacked_count` (at least
/// `prefetch / 8`) if that is below 3/8 of `prefetch`. A small remainder would otherwise occupy the
/// prefetch window until more deliveries arrived.
pub(super) fn get_batch_size(prefetch: u16, unacked_count: usize) -> usize {
    let quarter = usize::from(prefetch) / 4;
    let eighth = usize::from(prefetch) / 8;
    if unacked_count < quarter + eighth { unacked_count.max(eighth) } else { quarter }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
    fn ack_delay_scales_with_buffered_work() {
        let get_delay_millis = |prefetch: u16, concurrency, interval_micros| {
            let now = Instant::now();
            let mut batcher = AckBatcher::new(concurrency, now);
            for count in 1..=u32::from(prefetch) {
                batcher.record_completion(
                    prefetch,
                    now + Duration::from_micros(interval_micros) * count,
                );
            }
            batcher.get_ack_delay(prefetch).as_millis()
        };
        assert_eq!(get_delay_millis(256, 1, 5), 1);
        assert_eq!(get_delay_millis(41, 1, 500), 5);
        assert_eq!(get_delay_millis(256, 1, 200_000), 10);
        assert_eq!(get_delay_millis(64, 64, 200_000), 1);
    }

    #[test]
    fn batch_size_matches_unacked_count_near_quarter_prefetch() {
        let sizes =
            [1, 40, 71, 95, 96, 256].map(|unacked_count| get_batch_size(256, unacked_count));
        assert_eq!(sizes, [32, 40, 71, 95, 64, 64]);
    }
}
