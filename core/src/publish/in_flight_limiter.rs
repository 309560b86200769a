//! Limits the sent and unconfirmed publishes of one channel. The other publishes that hold a
//! `PublishWindow` permit wait in the engine.
//!
//! RabbitMQ's cost per message grows with the number in flight: it is 20% higher at 1,024 than at
//! 256. A higher limit pays off only on a connection with a long round-trip time.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The in-flight limit on a connection with a short round-trip time.
pub(super) const MIN_IN_FLIGHT_LIMIT: usize = 256;
/// The approximate minimum time that a queue spends on one message.
const MIN_SERVICE_TIME: Duration = Duration::from_micros(10);
/// How long an unconfirmed publish counts toward the limit, so that a slow disk or one stalled
/// queue cannot block the channel.
const MAX_THROTTLE_TIME: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct InFlightLimiter {
    min_round_trip: Option<Duration>,
    /// The time and message count of each send within `MAX_THROTTLE_TIME`, oldest first.
    recent_sends: VecDeque<(Instant, usize)>,
    /// The sum of the counts in `recent_sends`.
    recent_count: usize,
}

impl InFlightLimiter {
    /// Records the time between an AMQP method and its response.
    pub fn record_round_trip(&mut self, round_trip: Duration) {
        self.min_round_trip =
            Some(self.min_round_trip.map_or(round_trip, |minimum| minimum.min(round_trip)));
    }

    /// Returns how many more publishes may be sent at `now`.
    pub fn compute_available(&mut self, unconfirmed_count: usize, now: Instant) -> usize {
        while self.next_release_at().is_some_and(|at| at <= now) {
            self.recent_count -= self.recent_sends.pop_front().map_or(0, |(_, count)| count);
        }
        let bandwidth_delay_product =
            self.min_round_trip.unwrap_or_default().as_micros() / MIN_SERVICE_TIME.as_micros();
        MIN_IN_FLIGHT_LIMIT
            .max(bandwidth_delay_product as usize)
            .saturating_sub(unconfirmed_count.min(self.recent_count))
    }

    pub fn record_sent(&mut self, count: usize, now: Instant) {
        self.recent_sends.push_back((now, count));
        self.recent_count += count;
    }

    /// Returns when the oldest send stops counting toward the limit.
    pub fn next_release_at(&self) -> Option<Instant> {
        self.recent_sends.front().map(|(at, _)| *at + MAX_THROTTLE_TIME)
    }
}
