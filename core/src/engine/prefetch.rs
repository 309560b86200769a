//! Computes a route's prefetch from its handler's speed and its messages' size.
//!
//! A fast handler needs a deep buffer to keep the broker busy. For a slow one the same buffer
//! withholds work from other instances, and uses memory, delivery counts and the consumer timeout.

use std::time::{Duration, Instant};

/// How much handler time to keep prefetched, in addition to `BUFFERED_ROUND_TRIPS`.
const TARGET_BUFFER_TIME: Duration = Duration::from_millis(50);
const BUFFERED_ROUND_TRIPS: u32 = 8;
/// A faster handler always has one message waiting, so that it does not idle for a round trip.
const SLOW_HANDLER_THRESHOLD: Duration = Duration::from_millis(250);
pub(super) const MAX_PREFETCH: usize = 1024;
/// The target for the total size of a route's unsettled messages.
pub(super) const BYTE_BUDGET: usize = 32 << 20;
/// RabbitMQ slows down when the properties of a consumer's unacked messages add up to more.
const PROPERTY_BUDGET: usize = 512 << 10;
/// `PROPERTY_BUDGET` never lowers the prefetch below this value.
const MIN_PROPERTY_CAP: usize = 256;
/// This many busy routes each get `MAX_PREFETCH` and `BYTE_BUDGET`. More of them share that total.
const FULL_SHARE_COUNT: usize = 4;
/// A route is busy while its jobs reach `MAX_PREFETCH` or `BYTE_BUDGET` divided by this value, and
/// for `BUSY_DURATION` afterwards.
const BUSY_DIVISOR: usize = 32;
const BUSY_DURATION: Duration = Duration::from_secs(2);
/// The minimum prefetch for a queue whose consumer should rarely or never be replaced.
const FIXED_PREFETCH: usize = 64;
const MAX_GROWTH_FACTOR: usize = 64;
/// If a full prefetch window is handled within this time, the prefetch limits the throughput.
/// Otherwise the publish rate does.
const PREFETCH_LIMITED_WINDOW_TIME: Duration = Duration::from_millis(250);
/// The prefetch shrinks once it has been twice its target for this long.
const SHRINK_DELAY: Duration = Duration::from_secs(1);
/// How long growth is suspended after a first shrink, or after a window that the broker did not
/// fill.
const SHORT_GROWTH_COOLDOWN: Duration = Duration::from_secs(1);
/// How long growth is suspended after a shrink that follows another within `OSCILLATION_PERIOD`.
const LONG_GROWTH_COOLDOWN: Duration = Duration::from_secs(20);
const OSCILLATION_PERIOD: Duration = Duration::from_mins(1);

pub(super) struct PrefetchController {
    pub round_trip: Duration,
    /// How many of the service's routes are busy.
    pub busy_route_count: usize,
    pub concurrency: usize,
    /// The duration of one attempt, as a moving average.
    handler_time: Option<Duration>,
    /// The size of a message, as a slowly decaying maximum.
    message_size: usize,
    /// The encoded size of a message's properties, as a moving average.
    property_size: usize,
    sample_started_at: Instant,
    sample_count: usize,
    /// Whether a whole window has been handled quickly since the last growth decision.
    is_prefetch_limited: bool,
    busy_until: Option<Instant>,
    oversized_since: Option<Instant>,
    last_shrink_at: Option<Instant>,
    growth_allowed_at: Instant,
}

impl PrefetchController {
    pub fn new(concurrency: usize, now: Instant) -> Self {
        Self {
            round_trip: Duration::ZERO,
            busy_route_count: 0,
            concurrency,
            handler_time: None,
            message_size: 0,
            property_size: 0,
            sample_started_at: now,
            sample_count: 0,
            is_prefetch_limited: false,
            busy_until: None,
            oversized_since: None,
            last_shrink_at: None,
            growth_allowed_at: now,
        }
    }

    pub fn record_delivery(&mut self, property_size: usize, body_size: usize) {
        let decayed = self.message_size - self.message_size / 256;
        self.message_size = decayed.max(property_size + body_size);
        self.property_size = (self.property_size * 15 + property_size) / 16;
    }

    pub fn record_completion(&mut self, handler_time: Duration, prefetch: u16, now: Instant) {
        self.handler_time = Some(update_ewma(self.handler_time, handler_time));
        self.sample_count += 1;
        if self.sample_count >= prefetch.into() {
            let window_time = now - self.sample_started_at;
            self.is_prefetch_limited = window_time < PREFETCH_LIMITED_WINDOW_TIME + self.round_trip;
            self.restart_sample(now);
        }
    }

    /// Call when a consumer starts.
    pub fn restart_sample(&mut self, now: Instant) {
        self.sample_started_at = now;
        self.sample_count = 0;
    }

    /// Returns the start of the current sample. Before the first completion, this is when the
    /// consumer started.
    pub fn get_sample_start(&self) -> Instant {
        self.sample_started_at
    }

    /// Call when deliveries have waited for `wait_time`. The handlers that caused it may still be
    /// running, so the average does not show them yet.
    pub fn record_slowdown(&mut self, wait_time: Duration, now: Instant) {
        self.handler_time = self.handler_time.max(Some(wait_time));
        self.record_shrink(now);
    }

    pub fn record_shrink(&mut self, now: Instant) {
        let previous = self.last_shrink_at.replace(now);
        let is_oscillating = previous.is_some_and(|shrunk_at| now < shrunk_at + OSCILLATION_PERIOD);
        let cooldown = if is_oscillating { LONG_GROWTH_COOLDOWN } else { SHORT_GROWTH_COOLDOWN };
        self.growth_allowed_at = now + cooldown;
        self.oversized_since = None;
    }

    /// Call when the broker had no backlog to fill the window with.
    pub fn postpone_growth(&mut self, now: Instant) {
        self.growth_allowed_at = self.growth_allowed_at.max(now + SHORT_GROWTH_COOLDOWN);
    }

    /// Returns the average duration of an attempt, or zero before the first has ended.
    pub fn get_handler_time(&self) -> Duration {
        self.handler_time.unwrap_or_default()
    }

    /// Returns whether the route shares the prefetch limits with other routes: it has recently had
    /// many or large jobs, or its prefetch is about to grow.
    pub fn update_busy_state(&mut self, job_count: usize, can_grow: bool, now: Instant) -> bool {
        let busy_job_count = MAX_PREFETCH / BUSY_DIVISOR;
        let will_grow =
            can_grow && self.get_handler_time() < TARGET_BUFFER_TIME / busy_job_count as u32;
        let exceeds_busy_bytes = job_count * self.message_size >= BYTE_BUDGET / BUSY_DIVISOR;
        if will_grow || job_count >= busy_job_count || exceeds_busy_bytes {
            self.busy_until = Some(now + BUSY_DURATION);
        }
        self.busy_until.is_some_and(|until| now < until)
    }

    /// Returns the prefetch that keeps the handlers busy with the fewest unstarted deliveries.
    pub fn get_target(&self) -> usize {
        let Some(handler_time) = self.handler_time else { return self.concurrency };
        let buffer_time = TARGET_BUFFER_TIME + self.round_trip * BUFFERED_ROUND_TRIPS;
        let buffered = buffer_time.as_nanos() * self.concurrency as u128;
        let spare_count = (buffered / handler_time.as_nanos().max(1)).min(u16::MAX.into()) as usize;
        let spare_count = spare_count.max((handler_time < SLOW_HANDLER_THRESHOLD).into());
        (self.concurrency + spare_count).min(self.get_count_cap()).min(self.get_byte_cap())
    }

    /// Returns the prefetch for a queue whose consumer is never replaced.
    pub fn get_fixed_prefetch(&self) -> usize {
        FIXED_PREFETCH.max(2 * self.concurrency)
    }

    /// Returns the fixed prefetch, or the adaptive target if the fixed prefetch would keep a
    /// delivery waiting for over `max_wait` or exceed twice the byte budget.
    pub fn get_stable_target(&self, max_wait: Duration) -> usize {
        let fixed = self.get_fixed_prefetch();
        let wait_time = self.get_handler_time().saturating_mul((fixed / self.concurrency) as u32);
        let is_safe = wait_time <= max_wait && !self.exceeds_byte_budget(fixed);
        if is_safe { fixed } else { self.get_target() }
    }

    /// Returns how many deliveries may wait for their ordering key or for a republish, if each may
    /// stay unacked for `max_wait`.
    pub fn get_blocked_cap(&self, max_wait: Duration) -> usize {
        let handled_count = max_wait.as_nanos() / self.get_handler_time().as_nanos().max(1);
        self.get_count_cap()
            .min(self.get_byte_cap())
            .min(handled_count.min(u16::MAX.into()) as usize)
    }

    /// Returns a larger prefetch, up to `target`, if it is worth replacing the consumer.
    pub fn propose_growth(
        &mut self,
        prefetch: usize,
        target: usize,
        is_window_full: impl FnOnce() -> bool,
        now: Instant,
    ) -> Option<usize> {
        let is_prefetch_limited = std::mem::take(&mut self.is_prefetch_limited);
        let reaches_cap = || target == self.get_count_cap() && 4 * target >= 5 * prefetch;
        let is_worthwhile = target >= 2 * prefetch || reaches_cap();
        // The first handler calls after a start are the slowest, so a whole window is sampled.
        let is_sampled = self.sample_count == 0;
        (is_worthwhile
            && now >= self.growth_allowed_at
            && (is_prefetch_limited || is_sampled && is_window_full()))
        .then(|| target.min(prefetch * MAX_GROWTH_FACTOR))
    }

    /// Whether `prefetch` has been twice `target` for `SHRINK_DELAY`.
    pub fn should_shrink(&mut self, prefetch: usize, target: usize, now: Instant) -> bool {
        if 2 * target > prefetch {
            self.oversized_since = None;
            return false;
        }
        now >= *self.oversized_since.get_or_insert(now) + SHRINK_DELAY
    }

    /// Whether a full window of `prefetch` messages would be twice the byte budget.
    pub fn exceeds_byte_budget(&self, prefetch: usize) -> bool {
        2 * self.get_byte_cap() <= prefetch
    }

    fn get_share_divisor(&self) -> usize {
        self.busy_route_count.div_ceil(FULL_SHARE_COUNT).max(1)
    }

    fn get_count_cap(&self) -> usize {
        let property_cap = (PROPERTY_BUDGET / self.property_size.max(1)).max(MIN_PROPERTY_CAP);
        (MAX_PREFETCH / self.get_share_divisor()).min(property_cap).max(self.get_fixed_prefetch())
    }

    fn get_byte_cap(&self) -> usize {
        let byte_share = BYTE_BUDGET / self.get_share_divisor();
        (byte_share / self.message_size.max(1)).max(self.concurrency + 1)
    }
}

/// Returns the exponentially weighted moving average after `sample`.
pub(super) fn update_ewma(average: Option<Duration>, sample: Duration) -> Duration {
    average.map_or(sample, |average| (average * 7 + sample) / 8)
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;
    use std::iter::repeat_n;

    const FAST: Duration = Duration::from_micros(5);
    const SLOW: Duration = Duration::from_millis(300);

    /// Handles a backlog of (handler time, body size), and returns each change's time and prefetch.
    fn simulate_backlog(
        concurrency: usize,
        busy_route_count: usize,
        messages: impl IntoIterator<Item = (Duration, usize)>,
    ) -> Vec<(Duration, usize)> {
        let start = Instant::now();
        let mut now = start;
        let mut controller = PrefetchController::new(concurrency, start);
        controller.busy_route_count = busy_route_count;
        let mut prefetch = concurrency;
        let mut changes = vec![(Duration::ZERO, prefetch)];
        for (handler_time, body_size) in messages {
            now += handler_time / concurrency as u32;
            controller.record_delivery(0, body_size);
            controller.record_completion(handler_time, prefetch as u16, now);
            let target = controller.get_target();
            if controller.should_shrink(prefetch, target, now) {
                controller.record_shrink(now);
                prefetch = target;
            } else if let Some(larger_prefetch) =
                controller.propose_growth(prefetch, target, || true, now)
            {
                prefetch = larger_prefetch;
            } else {
                continue;
            }
            controller.restart_sample(now);
            changes.push((now - start, prefetch));
        }
        changes
    }

    fn get_final_prefetch(busy_route_count: usize, handler_time: Duration, size: usize) -> usize {
        simulate_backlog(1, busy_route_count, repeat_n((handler_time, size), 2000))
            .last()
            .unwrap()
            .1
    }

    #[test]
    fn prefetch_is_high_only_for_fast_handlers_and_small_bodies() {
        assert_eq!(get_final_prefetch(1, FAST, 300), 1024);
        assert_eq!(get_final_prefetch(1, Duration::from_millis(200), 300), 2);
        assert_eq!(get_final_prefetch(1, SLOW, 300), 1);
        assert_eq!(get_final_prefetch(1, FAST, 1 << 20), 32);
    }

    #[test]
    fn more_than_four_busy_routes_share_the_count_and_byte_limits() {
        assert_eq!([4, 16, 200].map(|count| get_final_prefetch(count, FAST, 300)), [1024, 256, 64]);
        assert_eq!([4, 16, 200].map(|count| get_final_prefetch(count, FAST, 1 << 20)), [32, 8, 2]);
    }

    #[test]
    fn route_is_busy_only_with_many_or_large_unacked_messages() {
        let now = Instant::now();
        let mut controller = PrefetchController::new(1, now);
        controller.record_delivery(0, 300);
        controller.record_completion(SLOW, 4, now);
        assert!(!controller.update_busy_state(4, true, now));
        assert!(controller.update_busy_state(64, true, now));
        assert!(controller.update_busy_state(0, false, now));
        assert!(!controller.update_busy_state(4, true, now + BUSY_DURATION));
        controller.record_delivery(0, 1 << 20);
        assert!(controller.update_busy_state(4, true, now + BUSY_DURATION));
    }

    #[test]
    fn fast_route_is_busy_before_prefetch_grows() {
        let now = Instant::now();
        let mut controller = PrefetchController::new(1, now);
        controller.record_completion(FAST, 4, now);
        assert!(!controller.update_busy_state(3, false, now));
        assert!(controller.update_busy_state(4, true, now));
    }

    #[test]
    fn property_budget_ignores_body_size() {
        let caps = [(0, 4000), (1024, 0), (4000, 0), (100_000, 0)].map(|(properties, body)| {
            let now = Instant::now();
            let mut controller = PrefetchController::new(1, now);
            for _ in 0..200 {
                controller.record_delivery(properties, body);
            }
            controller.record_completion(FAST, 1, now);
            controller.get_target() / 64
        });
        assert_eq!(caps, [16, 8, 4, 4]);
    }

    #[test]
    fn prefetch_shrinks_when_handler_slows_down() {
        let messages = repeat_n((FAST, 300), 2000).chain(repeat_n((SLOW, 300), 50));
        assert_eq!(simulate_backlog(1, 1, messages).last().unwrap().1, 1);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn prefetch_stays_in_bounds_and_shrinks_at_most_once_per_second(
            concurrency in 1..600_usize,
            phases in prop::collection::vec((0..20_u32, 1..100_usize), 1..20),
        ) {
            let messages = phases.into_iter().flat_map(|(exponent, count)| {
                repeat_n((Duration::from_micros(1 << exponent), 300), count)
            });
            for &[(previous_at, previous), (at, prefetch)] in simulate_backlog(concurrency, 1, messages).array_windows() {
                prop_assert!((concurrency..=MAX_PREFETCH.max(2 * concurrency)).contains(&prefetch));
                prop_assert!(prefetch > previous || at - previous_at >= SHRINK_DELAY);
            }
        }
    }
}
