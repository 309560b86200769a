//! Changes the concurrency and the consumer priority of a running subscription.

use super::{Subscription, drain::DrainReason};
use crate::engine::work_queue::Admission;
use std::time::Instant;

/// Whether jobs wait for their ordering key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OrderingKeys {
    /// The route has no `order_by`, or has only ever had one worker.
    Unused,
    /// The route is about to get more workers. No job starts until the running one, which holds no
    /// key, has completed.
    Pending,
    Used,
}

impl Subscription {
    /// Call before the work queue's worker limit changes to `concurrency`.
    pub fn set_concurrency(&mut self, concurrency: usize) {
        self.concurrency = concurrency;
        self.prefetch_controller.concurrency = concurrency;
        self.ack_batcher.concurrency = concurrency;
        if concurrency > 1
            && self.route.plan.order_by.is_some()
            && self.ordering_keys == OrderingKeys::Unused
        {
            self.ordering_keys = OrderingKeys::Pending;
            self.admission = Admission::Paused;
            self.route.work_queue.enqueue_jobs(
                self.partition_index,
                &mut Vec::new(),
                self.admission,
            );
        }
    }

    /// Sets a partition's `x-priority`. A consumer with another priority is replaced by reopening
    /// its channel, because a cancel would let a standby overtake its unacked deliveries.
    pub fn set_consumer_priority(&mut self, priority: i32, now: Instant) {
        self.consumer_priority = priority;
        if self.channel.is_consuming
            && self.channel.consumer.priority != priority
            && self.drain.is_none()
        {
            self.begin_drain(DrainReason::Reopen, now);
        }
    }

    /// Ends `OrderingKeys::Pending` once no job is running.
    pub(super) fn assign_pending_keys(&mut self) {
        if self.ordering_keys != OrderingKeys::Pending {
            return;
        }
        let work_queue = &self.route.work_queue;
        let queued_count = work_queue.collect_stats(self.partition_index).runnable_count;
        if self.job_count > queued_count + self.new_jobs.len() {
            return;
        }
        self.ordering_keys = OrderingKeys::Used;
        let mut queued_jobs = Vec::from(work_queue.take_unstarted(self.partition_index));
        let mut new_jobs = std::mem::take(&mut self.new_jobs);
        for job in queued_jobs.iter_mut().chain(&mut new_jobs) {
            job.ordering_key = self.get_ordering_key(&job.message);
        }
        work_queue.enqueue_jobs(self.partition_index, &mut queued_jobs, self.admission);
        self.new_jobs = new_jobs;
    }
}
