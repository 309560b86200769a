//! The unstarted jobs of one subscription, in the order in which they may start.

use crate::{Message, pipeline::DeliveryId, protocol::Generation};
use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    time::Instant,
};

/// A delivery that is ready for its handler.
pub(in crate::engine) struct Job {
    pub delivery_id: DeliveryId,
    /// 0 on a route without partitions.
    pub partition_index: usize,
    pub message: Message,
    /// Jobs of one partition with the same key run one at a time.
    pub ordering_key: Option<u64>,
    /// A job starts before every waiting job with a lower `priority`.
    pub priority: u8,
    pub received_at: Instant,
}

/// Which jobs workers may start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine) enum Admission {
    #[default]
    Open,
    /// One job for each call of `WorkQueue::admit_one_if_idle`, to isolate a poison message.
    Isolated,
    Paused,
}

#[derive(Default)]
pub(super) struct JobQueue {
    pub runnable_jobs: VecDeque<Job>,
    /// For each ordering key that has a runnable or running job, the jobs that wait for that job.
    key_waiters: BTreeMap<u64, VecDeque<Job>>,
    /// The total number of jobs in `key_waiters`.
    pub key_waiter_count: usize,
    /// The subscription's open channel. Jobs of any other channel are stale.
    pub channel: Option<Generation>,
    /// Whether `channel` is draining, which cancels the waits in middleware and in-place retries.
    pub is_interrupted: bool,
    /// Whether an interrupted job has been requeued, so that no later job may start.
    pub is_halted: bool,
    pub admission: Admission,
    /// Whether one job may start although `admission` is `Isolated`.
    pub has_permit: bool,
}

impl JobQueue {
    pub fn push(&mut self, job: Job) {
        match job.ordering_key.map(|key| self.key_waiters.entry(key)) {
            Some(Entry::Occupied(entry)) => {
                self.key_waiter_count += 1;
                entry.into_mut().push_back(job);
                return;
            }
            Some(Entry::Vacant(entry)) => {
                entry.insert(VecDeque::new());
            }
            None => {}
        }
        self.push_runnable(job);
    }

    pub fn pop(&mut self) -> Option<Job> {
        if !self.may_start() {
            return None;
        }
        let job = self.runnable_jobs.pop_front()?;
        self.has_permit = false;
        Some(job)
    }

    /// Makes the next job with `key` runnable. Call when a job with that key has completed.
    pub fn release_key(&mut self, key: u64) {
        match self.key_waiters.get_mut(&key).and_then(VecDeque::pop_front) {
            Some(next_job) => {
                self.key_waiter_count -= 1;
                self.push_runnable(next_job);
            }
            None => {
                self.key_waiters.remove(&key);
            }
        }
    }

    pub fn take_unstarted(&mut self) -> VecDeque<Job> {
        let mut jobs = std::mem::take(&mut self.runnable_jobs);
        let unstarted_keys: Vec<_> = jobs.iter().filter_map(|job| job.ordering_key).collect();
        for waiters in self.key_waiters.values_mut() {
            jobs.append(waiters);
        }
        self.key_waiter_count = 0;
        // A running job keeps its key, so that its own redelivery waits for it.
        for key in unstarted_keys {
            self.key_waiters.remove(&key);
        }
        jobs
    }

    pub fn count_startable(&self) -> usize {
        if self.may_start() { self.runnable_jobs.len() } else { 0 }
    }

    pub fn find_oldest_received_at(&self) -> Option<Instant> {
        let first_waiters = self.key_waiters.values().filter_map(VecDeque::front);
        self.runnable_jobs.iter().chain(first_waiters).map(|job| job.received_at).min()
    }

    fn push_runnable(&mut self, job: Job) {
        if self.runnable_jobs.back().is_none_or(|last| last.priority >= job.priority) {
            self.runnable_jobs.push_back(job);
        } else {
            let index =
                self.runnable_jobs.partition_point(|queued| queued.priority >= job.priority);
            self.runnable_jobs.insert(index, job);
        }
    }

    fn may_start(&self) -> bool {
        !self.is_halted
            && (self.admission == Admission::Open
                || self.admission == Admission::Isolated && self.has_permit)
    }
}
