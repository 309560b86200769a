//! Exponential backoff with jitter.

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use std::time::Duration;

const MIN_DELAY: Duration = Duration::from_millis(50);
/// The limit before jitter, which can double a delay.
const MAX_DELAY: Duration = Duration::from_millis(2500);

/// The delays between attempts to reconnect or to repeat an operation that the broker rejected:
/// from 50 ms up to 5 s, with no limit on the number of attempts.
pub(crate) struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(seed: u128) -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(MIN_DELAY)
            .with_max_delay(MAX_DELAY)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(seed as u64);
        Self { builder, delays: builder.build() }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(MAX_DELAY)
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}
