//! The rate limiting middleware, which uses the generic cell rate algorithm (GCRA).

use crate::{Context, Middleware, Next, Outcome, RouteValidator};
use parking_lot::Mutex;
use std::time::{Duration, Instant};

const MAX_WAIT: Duration = Context::MAX_WAIT;

/// Middleware that limits the rate of attempts, including retries. A message over the limit waits
/// unacked; it is not dropped or requeued.
///
/// One limit covers all the routes that it wraps, in this process only. Put it in an `Arc` to share
/// it between routers, on any threads.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
/// use std::time::Duration;
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("mail"), || ());
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.layer(RateLimit::per_second(2)));
/// broker.publish_all((0..10).map(|_| Outgoing::new("", "mail", "hello")));
/// broker.advance(Duration::from_millis(1200));
/// assert_eq!(broker.settlements("mail").len(), 3);
/// ```
#[doc(alias("throttle", "token bucket", "backpressure"))]
#[derive(Debug)]
#[must_use]
pub struct RateLimit {
    /// The time between attempts. `None` for a rate of zero.
    interval: Option<Duration>,
    burst: Option<u32>,
    /// The earliest start of the next attempt, ignoring the burst allowance.
    next_start: Mutex<Option<Instant>>,
}

/// The typical lateness of a timer. The default burst covers it, or a high rate could not be
/// reached.
const TIMER_SLACK: Duration = Duration::from_millis(5);

impl RateLimit {
    /// Allows `attempts` per `period`, evenly spaced.
    pub fn new(attempts: u32, period: Duration) -> Self {
        Self { interval: period.checked_div(attempts), burst: None, next_start: Mutex::new(None) }
    }

    /// Allows `attempts` per second, evenly spaced.
    pub fn per_second(attempts: u32) -> Self {
        Self::new(attempts, Duration::from_secs(1))
    }

    /// Allows `attempts` to start at once after an idle period. The default is 1, plus the number
    /// that the rate allows in 5 ms.
    pub fn burst(mut self, attempts: u32) -> Self {
        self.burst = Some(attempts);
        self
    }

    /// Reserves the next permit and returns the delay until it is valid.
    fn reserve_permit(&self, now: Instant) -> Duration {
        let interval = self.interval.unwrap_or(MAX_WAIT);
        let burst_allowance = match self.burst {
            Some(burst) => interval.saturating_mul(burst.saturating_sub(1)),
            None if interval <= TIMER_SLACK => TIMER_SLACK,
            None => Duration::ZERO,
        };
        let mut next_start = self.next_start.lock();
        let start = next_start.map_or(now, |next_start| next_start.max(now));
        *next_start = Some(start + interval);
        (start - now).saturating_sub(burst_allowance)
    }

    /// Releases an unused permit, so that attempts cancelled by a reconnect delay no others.
    fn release_permit(&self) {
        let mut next_start = self.next_start.lock();
        *next_start = next_start.and_then(|next_start| next_start.checked_sub(self.interval?));
    }
}

impl Middleware for RateLimit {
    const WAITS: bool = true;

    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        let delay = self.reserve_permit(cx.now());
        if !delay.is_zero() {
            cx.unless_stopping(cx.sleep(delay)).await.inspect_err(|_| self.release_permit())?;
        }
        next.run(cx).await
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        let worker_count = u32::try_from(validator.max_concurrent_messages()).unwrap_or(u32::MAX);
        match self.interval {
            _ if self.burst == Some(0) => {
                validator.reject_route("the rate limit's `burst` is zero; it must be at least 1")
            }
            None => {
                validator.reject_route("the rate limit's `attempts` is zero; it must be at least 1")
            }
            Some(interval) if interval.saturating_mul(worker_count) > MAX_WAIT => {
                validator.reject_route(format!(
                    "a rate limit of one attempt per {interval:?} with {worker_count} concurrent messages would delay a message for over {MAX_WAIT:?}; raise the rate or lower `concurrency`"
                ));
            }
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        #[expect(clippy::disallowed_methods, reason = "the test needs an arbitrary start instant")]
        fn starts_in_any_interval_never_exceed_rate_plus_burst(
            burst in 1_u32..5,
            gaps in vec(0_u64..250, 1..40),
        ) {
            let limit = RateLimit::per_second(10).burst(burst);
            let mut now = Instant::now();
            let starts: Vec<_> = gaps.iter().map(|gap| {
                now += Duration::from_millis(*gap);
                now + limit.reserve_permit(now)
            }).collect();
            for (first_index, first_start) in starts.iter().enumerate() {
                for (later_count, last_start) in starts[first_index..].iter().enumerate() {
                    prop_assert!((later_count as u128) < (*last_start - *first_start).as_millis() / 100 + u128::from(burst));
                }
            }
        }
    }
}
