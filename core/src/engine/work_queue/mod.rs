//! The queue of jobs between a route's subscriptions and its workers.

mod job_queue;
#[cfg(test)]
mod tests;

pub(super) use job_queue::{Admission, Job};

use crate::{pipeline::Interruption, protocol::Generation};
use event_listener::Event;
use job_queue::JobQueue;
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::Range,
    task::{Poll, Waker},
    time::Instant,
};

/// A worker wakes no other worker while this many have been woken and have not polled yet. Each of
/// those wakes the next, so more would only compete for the same cores.
const MAX_PENDING_WAKEUPS: usize = 2;

/// Counts of a partition's jobs that are not inside a handler.
pub(super) struct WorkQueueStats {
    pub runnable_count: usize,
    pub key_waiter_count: usize,
    /// The total of all partitions.
    pub middleware_waiter_count: usize,
    pub oldest_received_at: Option<Instant>,
}

/// One route's unstarted jobs. Workers dequeue them directly, so a busy route needs no round trip
/// through the engine, and the engine can still remove them to requeue their deliveries.
///
/// Each subscription has a partition, and workers serve the partitions in round-robin order.
pub(super) struct WorkQueue {
    state: Mutex<State>,
    cancellation_event: Event,
}

#[derive(Default)]
struct State {
    partitions: Vec<JobQueue>,
    next_partition_index: usize,
    middleware_waiter_count: usize,
    /// Whether the service is shutting down, or the route is being removed.
    is_stopping: bool,
    /// Only a worker with a lower index starts jobs.
    worker_limit: usize,
    /// A worker that was spawned in an earlier epoch has been aborted, and starts no job.
    epoch: u64,
    /// A stack: the most recently idle worker is woken first, which keeps few threads active.
    idle_workers: Vec<usize>,
    /// Workers that have been woken and have not polled yet.
    woken_workers: Vec<usize>,
    /// Indexed by worker. `Some` while the worker waits for a job.
    wakers: Vec<Option<Waker>>,
    /// Woken when a worker at or above `worker_limit` becomes idle.
    engine_waker: Option<Waker>,
}

impl WorkQueue {
    pub fn new(partition_count: usize, worker_limit: usize) -> Self {
        let state = State {
            partitions: (0..partition_count).map(|_| JobQueue::default()).collect(),
            worker_limit,
            wakers: vec![None; worker_limit],
            ..State::default()
        };
        Self { state: Mutex::new(state), cancellation_event: Event::new() }
    }

    /// Makes `channel` the current one, and clears the effects of `interrupt_waits` and `halt`.
    pub fn open(&self, partition_index: usize, channel: Generation) {
        let partition = &mut self.state.lock().partitions[partition_index];
        partition.channel = Some(channel);
        partition.is_interrupted = false;
        partition.is_halted = false;
    }

    /// Cancels the waits of the open channel's jobs. Call when that channel has closed.
    pub fn close(&self, partition_index: usize) {
        self.state.lock().partitions[partition_index].channel = None;
        self.cancellation_event.notify(usize::MAX);
    }

    /// Cancels the waits in middleware and in-place retries, now and until the next `open`. Returns
    /// whether a job of the route was waiting in a middleware.
    pub fn interrupt_waits(&self, partition_index: usize) -> bool {
        let mut state = self.state.lock();
        state.partitions[partition_index].is_interrupted = true;
        let has_waiter = state.middleware_waiter_count > 0;
        drop(state);
        self.cancellation_event.notify(usize::MAX);
        has_waiter
    }

    /// Stops starting jobs of `channel`. Call when one of its jobs is requeued, so that later jobs
    /// do not overtake it.
    pub fn halt(&self, channel: Generation) {
        for partition in &mut self.state.lock().partitions {
            partition.is_halted |= partition.channel == Some(channel);
        }
    }

    /// Removes the jobs that no worker has started.
    pub fn take_unstarted(&self, partition_index: usize) -> VecDeque<Job> {
        self.state.lock().partitions[partition_index].take_unstarted()
    }

    /// Completes once `channel` is draining or closed.
    pub async fn wait_for_cancellation(&self, channel: Generation) {
        loop {
            let listener = self.cancellation_event.listen();
            if self.state.lock().find_partition(channel).is_none_or(|open| open.is_interrupted) {
                return;
            }
            listener.await;
        }
    }

    /// Interrupts the running handlers with [`Interruption::Stopping`].
    pub fn mark_stopping(&self) {
        if !std::mem::replace(&mut self.state.lock().is_stopping, true) {
            self.cancellation_event.notify(usize::MAX);
        }
    }

    /// Returns why a handler of a job of `channel` should return early, if it should.
    pub fn get_interruption(&self, channel: Generation) -> Option<Interruption> {
        let state = self.state.lock();
        if state.is_stopping {
            return Some(Interruption::Stopping);
        }
        state.find_partition(channel).is_none().then_some(Interruption::ChannelClosed)
    }

    /// Completes once [`get_interruption`](Self::get_interruption) returns `Some`.
    pub async fn wait_for_interruption(&self, channel: Generation) -> Interruption {
        loop {
            let listener = self.cancellation_event.listen();
            if let Some(interruption) = self.get_interruption(channel) {
                return interruption;
            }
            listener.await;
        }
    }

    /// Counts a job as waiting in a middleware until the returned guard is dropped.
    pub fn enter_middleware_wait(&self) -> MiddlewareWaitGuard<'_> {
        self.state.lock().middleware_waiter_count += 1;
        MiddlewareWaitGuard(self)
    }

    pub fn collect_stats(&self, partition_index: usize) -> WorkQueueStats {
        let state = self.state.lock();
        let partition = &state.partitions[partition_index];
        WorkQueueStats {
            runnable_count: partition.runnable_jobs.len(),
            key_waiter_count: partition.key_waiter_count,
            middleware_waiter_count: state.middleware_waiter_count,
            oldest_received_at: partition.find_oldest_received_at(),
        }
    }

    pub fn count_key_waiters(&self, partition_index: usize) -> usize {
        self.state.lock().partitions[partition_index].key_waiter_count
    }

    pub fn is_isolated(&self) -> bool {
        let state = self.state.lock();
        state.partitions.iter().any(|partition| partition.admission == Admission::Isolated)
    }

    /// Permits one job to start, if none of the partition's `job_count` jobs is running.
    pub fn admit_one_if_idle(&self, partition_index: usize, job_count: usize) {
        self.update_and_wake_worker(|state| {
            let partition = &mut state.partitions[partition_index];
            let unstarted_count = partition.runnable_jobs.len() + partition.key_waiter_count;
            partition.has_permit = unstarted_count > 0 && unstarted_count == job_count;
        });
    }

    /// Moves `jobs` into the queue, sets `admission`, and wakes up to two idle workers.
    pub fn enqueue_jobs(&self, partition_index: usize, jobs: &mut Vec<Job>, admission: Admission) {
        let mut state = self.state.lock();
        let partition = &mut state.partitions[partition_index];
        for job in jobs.drain(..) {
            partition.push(job);
        }
        partition.admission = admission;
        // Each worker wakes the next. Two start the chain, since tokio keeps the task woken last
        // on the waking thread.
        let wakers = [0, 1].map(|reserved_job_count| state.take_idle_waker(reserved_job_count));
        drop(state);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    /// Excludes `worker_indexes` from wakeups until the returned guard is dropped, because their
    /// shared thread is running a batch handler. Waking one would delay a job that another thread
    /// could start.
    pub fn suspend_workers(&self, worker_indexes: Range<usize>) -> WorkerSuspensionGuard<'_> {
        self.update_and_wake_worker(|state| {
            state.idle_workers.retain(|worker_index| !worker_indexes.contains(worker_index));
            state.woken_workers.retain(|worker_index| !worker_indexes.contains(worker_index));
        });
        WorkerSuspensionGuard { work_queue: self, worker_indexes }
    }

    /// Lets only the workers below `worker_limit` start jobs. The others finish their current job.
    pub fn set_worker_limit(&self, worker_limit: usize) {
        self.update_and_wake_worker(|state| {
            let previous_limit = std::mem::replace(&mut state.worker_limit, worker_limit);
            state.wakers.resize(state.wakers.len().max(worker_limit), None);
            state.idle_workers.retain(|worker_index| *worker_index < worker_limit);
            state.restore_idle_workers(previous_limit..worker_limit);
        });
    }

    /// Returns whether, of the first `worker_count` workers, those at or above the limit are idle.
    /// `waker` is woken when one of them becomes idle.
    pub fn poll_excess_workers_idle(&self, worker_count: usize, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        state.engine_waker = Some(waker.clone());
        (state.worker_limit..worker_count).all(|worker_index| state.wakers[worker_index].is_some())
    }

    pub fn get_epoch(&self) -> u64 {
        self.state.lock().epoch
    }

    /// Starts a new epoch if each of the first `worker_count` workers is idle, and returns whether
    /// it did. The caller then aborts those workers.
    pub fn try_start_epoch(&self, worker_count: usize) -> bool {
        let mut state = self.state.lock();
        let are_all_idle = state.wakers[..worker_count].iter().all(Option::is_some);
        if are_all_idle {
            state.epoch += 1;
            state.wakers.fill(None);
            state.idle_workers.clear();
            state.woken_workers.clear();
        }
        are_all_idle
    }

    fn update_and_wake_worker(&self, update: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        update(&mut state);
        let waker = state.take_idle_waker(0);
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub fn pop(&self) -> Option<Job> {
        self.state.lock().pop()
    }

    /// Takes the next job of an inline route if any waiting job matches `predicate`, and otherwise
    /// registers `waker` for the next enqueued job.
    pub fn pop_if_any(&self, predicate: impl Fn(&Job) -> bool, waker: &Waker) -> Option<Job> {
        let mut state = self.state.lock();
        let has_match =
            state.partitions.iter().flat_map(|partition| &partition.runnable_jobs).any(predicate);
        let job = if has_match { state.pop() } else { None };
        state.woken_workers.clear();
        if job.is_none() && state.wakers[0].replace(waker.clone()).is_none() {
            state.idle_workers.push(0);
        }
        job
    }

    /// Waits for the next runnable job. First releases `completed_key`: the partition index and the
    /// ordering key of the worker's previous job. Never completes if `epoch` has ended.
    pub async fn next_job(
        &self,
        worker_index: usize,
        epoch: u64,
        mut completed_key: Option<(usize, u64)>,
    ) -> Job {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.epoch != epoch {
                return Poll::Pending;
            }
            state.woken_workers.retain(|index| *index != worker_index);
            if let Some((partition_index, key)) = completed_key.take() {
                state.partitions[partition_index].release_key(key);
            }
            if worker_index >= state.worker_limit {
                state.wakers[worker_index] = Some(cx.waker().clone());
                let wakers = [state.take_idle_waker(0), state.engine_waker.take()];
                drop(state);
                wakers.into_iter().flatten().for_each(Waker::wake);
                return Poll::Pending;
            }
            let Some(job) = state.pop() else {
                if state.wakers[worker_index].replace(cx.waker().clone()).is_none() {
                    state.idle_workers.push(worker_index);
                }
                return Poll::Pending;
            };
            if state.wakers[worker_index].take().is_some() {
                state.idle_workers.retain(|index| *index != worker_index);
            }
            let waker = if state.woken_workers.len() < MAX_PENDING_WAKEUPS {
                state.take_idle_waker(0)
            } else {
                None
            };
            drop(state);
            if let Some(waker) = waker {
                waker.wake();
            }
            Poll::Ready(job)
        })
        .await
    }
}

pub(crate) struct WorkerSuspensionGuard<'a> {
    work_queue: &'a WorkQueue,
    worker_indexes: Range<usize>,
}

impl Drop for WorkerSuspensionGuard<'_> {
    fn drop(&mut self) {
        let worker_indexes = self.worker_indexes.clone();
        self.work_queue.update_and_wake_worker(|state| state.restore_idle_workers(worker_indexes));
    }
}

pub(crate) struct MiddlewareWaitGuard<'a>(&'a WorkQueue);

impl Drop for MiddlewareWaitGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().middleware_waiter_count -= 1;
    }
}

impl State {
    fn find_partition(&self, channel: Generation) -> Option<&JobQueue> {
        self.partitions.iter().find(|partition| partition.channel == Some(channel))
    }

    fn pop(&mut self) -> Option<Job> {
        let start = self.next_partition_index;
        let job = (start..self.partitions.len())
            .chain(0..start)
            .find_map(|index| self.partitions[index].pop())?;
        self.next_partition_index = job.partition_index + 1;
        Some(job)
    }

    /// Takes an idle worker's waker, if more than `reserved_job_count` jobs can start.
    fn take_idle_waker(&mut self, reserved_job_count: usize) -> Option<Waker> {
        let startable_count: usize = self.partitions.iter().map(JobQueue::count_startable).sum();
        if startable_count <= reserved_job_count {
            return None;
        }
        let worker_index = self.idle_workers.pop()?;
        self.woken_workers.push(worker_index);
        self.wakers[worker_index].take()
    }

    /// Makes the waiting workers among `worker_indexes` eligible for wakeups.
    fn restore_idle_workers(&mut self, worker_indexes: Range<usize>) {
        self.idle_workers.retain(|index| !worker_indexes.contains(index));
        let is_eligible =
            |index: &usize| *index < self.worker_limit && self.wakers[*index].is_some();
        self.idle_workers.extend(worker_indexes.filter(is_eligible));
    }
}
