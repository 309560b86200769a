//! The engine's API for a driver that runs handlers inline, on the owner thread.

use super::ConsumerEngine;
use crate::engine::{InlineJob, JobResult, subscription::Subscription};
use std::time::{Duration, Instant};

impl ConsumerEngine {
    /// Returns the next job to run on this thread, if handlers run inline. Execute the pending
    /// transport commands before running it.
    pub fn next_inline_job(&mut self, now: Instant) -> Option<InlineJob> {
        if !self.is_inline || self.requires_workers {
            return None;
        }
        let subscriptions = &self.subscriptions;
        let job = self.inline_scheduler.select(subscriptions, now, |subscription| {
            let would_delay_resize = !subscription.ack_batcher.is_inline_handler_fast()
                && subscriptions.iter().any(Subscription::is_resizing);
            if would_delay_resize { None } else { subscription.route.work_queue.pop() }
        })?;
        let index = self.find_subscription(job.delivery_id.route_index)?;
        self.is_inline_job_running = true;
        let subscription = &mut self.subscriptions[index];
        let route = subscription.route.clone();
        // Nothing can be sent while the handler runs.
        if subscription.ack_batcher.is_inline_handler_fast() {
            subscription.flush_if_due(&mut self.connection, now);
        } else {
            self.flush_settlements();
        }
        Some(InlineJob(route, job))
    }

    /// Applies the result of an inline job, which blocked the owner thread for `blocking_time`.
    pub fn complete_inline_job(
        &mut self,
        job_result: JobResult,
        blocking_time: Duration,
        now: Instant,
    ) {
        self.is_inline_job_running = false;
        let Some(index) = self.find_subscription(job_result.delivery_id.route_index) else {
            return;
        };
        self.subscriptions[index].ack_batcher.record_inline_handler(blocking_time);
        self.inline_scheduler.record_run(index, job_result.handler_duration, now);
        self.complete_job(job_result, now);
    }

    /// Moves every route to workers if one requires them, once no inline job is running.
    pub(super) fn update_execution_mode(&mut self) {
        if self.is_inline && self.requires_workers && !self.is_inline_job_running {
            self.is_inline = false;
            for route in &self.routes {
                route.route.consumer_status.update(|status| status.inline = false);
            }
        }
    }

    /// Emits every buffered settlement. Call it before a period in which the engine is not polled.
    pub fn flush_settlements(&mut self) {
        for subscription in &mut self.subscriptions {
            subscription.flush_settlements(&mut self.connection);
        }
    }

    /// Whether a route is changing its prefetch, which takes a few round trips. Until then
    /// [`flush_settlements`](Self::flush_settlements) skips that route.
    pub fn is_withholding_settlements(&self) -> bool {
        self.subscriptions.iter().any(Subscription::is_resizing)
    }
}
