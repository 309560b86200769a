//! Shares the owner thread's time among the routes whose handlers run inline.
//!
//! This is start-time fair queueing: the route that has used the least time runs next, and a route
//! that was idle saves no credit.

use super::subscription::Subscription;
use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// A route whose handler takes longer first waits for the next deliveries of a faster route that
/// has a backlog.
const SLOW_HANDLER_THRESHOLD: Duration = Duration::from_millis(50);
/// The timeout of that wait, measured from the faster route's last full prefetch window. Two round
/// trips are added.
const REFILL_TIMEOUT: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct InlineScheduler {
    /// In the order of the subscriptions.
    routes: Vec<RouteShare>,
    /// The `used_time` of the latest job when it started.
    virtual_time: Duration,
    /// When a slow route stops waiting for another route's deliveries.
    resume_at: Option<Instant>,
    /// The route indexes to try. It is a field so that its allocation is reused.
    candidates: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
struct RouteShare {
    used_time: Duration,
    last_run_time: Duration,
    last_finished_at: Option<Instant>,
}

impl InlineScheduler {
    pub fn add_route(&mut self) {
        self.routes.push(RouteShare::default());
    }

    pub fn remove_routes(&mut self, indexes: Range<usize>) {
        self.routes.drain(indexes);
    }

    /// Calls `try_start` for each route that has jobs, least used time first, until one returns
    /// a job.
    pub fn select<T>(
        &mut self,
        subscriptions: &[Subscription],
        now: Instant,
        mut try_start: impl FnMut(&Subscription) -> Option<T>,
    ) -> Option<T> {
        self.resume_at = None;
        self.candidates.clear();
        self.candidates
            .extend((0..subscriptions.len()).filter(|index| subscriptions[*index].job_count > 0));
        while let Some(position) = self.find_least_used() {
            let index = self.candidates.swap_remove(position);
            if let Some(deadline) =
                self.get_refill_deadline(index, subscriptions).filter(|deadline| now < *deadline)
            {
                self.resume_at =
                    Some(self.resume_at.map_or(deadline, |deadline| deadline.min(deadline)));
            } else if let Some(job) = try_start(&subscriptions[index]) {
                let share = &mut self.routes[index];
                share.used_time = share.used_time.max(self.virtual_time);
                self.virtual_time = share.used_time;
                return Some(job);
            }
        }
        None
    }

    pub fn record_run(&mut self, route_index: usize, run_time: Duration, now: Instant) {
        let share = &mut self.routes[route_index];
        // A handler that takes no time on a virtual clock must still yield to the other routes.
        share.used_time += run_time.max(Duration::from_nanos(1));
        share.last_run_time = run_time;
        share.last_finished_at = Some(now);
    }

    /// Clears `resume_at` once it has passed.
    pub fn advance(&mut self, now: Instant) {
        self.resume_at.take_if(|deadline| *deadline <= now);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resume_at
    }

    fn find_least_used(&self) -> Option<usize> {
        (0..self.candidates.len())
            .min_by_key(|position| self.routes[self.candidates[*position]].used_time)
    }

    /// Returns until when the route at `index` should wait, if its handler is slow and a route
    /// that has used less time is about to receive more of its backlog.
    fn get_refill_deadline(&self, index: usize, subscriptions: &[Subscription]) -> Option<Instant> {
        let share = self.routes[index];
        if share.last_run_time < SLOW_HANDLER_THRESHOLD {
            return None;
        }
        let refill_deadlines =
            subscriptions.iter().zip(&self.routes).filter_map(|(subscription, other_share)| {
                let has_precedence = other_share.used_time < share.used_time
                    && other_share.last_run_time < SLOW_HANDLER_THRESHOLD;
                let timeout = REFILL_TIMEOUT + subscription.prefetch_controller.round_trip * 2;
                Some(subscription.window_full_at.filter(|_| has_precedence)? + timeout)
            });
        Some(refill_deadlines.max()?.min(share.last_finished_at? + share.last_run_time))
    }
}
