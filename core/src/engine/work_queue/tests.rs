use super::*;
use crate::{Message, pipeline::DeliveryId, seeded};
use bytes::Bytes;
use proptest::prelude::*;
use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake},
};

#[derive(Default)]
struct FakeWorker {
    is_woken: AtomicBool,
    is_busy: AtomicBool,
}

impl Wake for FakeWorker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
    }
}

struct WorkerPool {
    queue: WorkQueue,
    workers: Vec<Arc<FakeWorker>>,
}

impl WorkerPool {
    fn new(worker_count: usize) -> Self {
        let workers = (0..worker_count).map(|_| Arc::default()).collect();
        let pool = Self { queue: WorkQueue::new(1, worker_count), workers };
        for worker_index in 0..worker_count {
            pool.poll_worker(worker_index);
        }
        pool
    }

    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
    fn enqueue_jobs(&self, count: usize) {
        let create_job = |_| Job {
            delivery_id: DeliveryId { route_index: 0, channel: Generation::default(), tag: 0 },
            message: Message::from_wire(b"", b"", Bytes::new(), Bytes::new()),
            partition_index: 0,
            ordering_key: None,
            priority: 0,
            received_at: Instant::now(),
        };
        self.queue.enqueue_jobs(0, &mut (0..count).map(create_job).collect(), Admission::Open);
    }

    /// Completes the worker's job, if it has one, and polls for the next.
    fn poll_worker(&self, worker_index: usize) {
        let worker = &self.workers[worker_index];
        let waker = worker.clone().into();
        worker.is_woken.store(false, Relaxed);
        let next_job = pin!(self.queue.next_job(worker_index, 0, None));
        let poll = next_job.poll(&mut Context::from_waker(&waker));
        worker.is_busy.store(poll.is_ready(), Relaxed);
    }

    fn count_woken_workers(&self) -> usize {
        self.workers.iter().filter(|worker| worker.is_woken.load(Relaxed)).count()
    }
}

#[test]
fn pending_wakeups_are_bounded() {
    let pool = WorkerPool::new(100);
    pool.enqueue_jobs(100);
    for _ in 0..100 {
        pool.poll_worker(99);
    }
    assert_eq!(pool.count_woken_workers(), MAX_PENDING_WAKEUPS);
}

#[test]
fn worker_above_the_limit_takes_no_job_until_the_limit_is_raised() {
    let pool = WorkerPool::new(2);
    pool.queue.set_worker_limit(1);
    pool.enqueue_jobs(2);
    pool.poll_worker(1);
    assert!(!pool.workers[1].is_busy.load(Relaxed));
    assert!(pool.queue.poll_excess_workers_idle(2, Waker::noop()));

    pool.poll_worker(0);
    pool.queue.set_worker_limit(2);
    assert!(pool.workers[1].is_woken.load(Relaxed));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn runnable_job_always_wakes_an_idle_worker(
        steps in prop::collection::vec((0..12_usize, prop::option::weighted(0.2, 0..9_usize)), 0..60),
    ) {
        let pool = WorkerPool::new(12);
        for (worker_index, new_job_count) in steps {
            match new_job_count {
                Some(count) => pool.enqueue_jobs(count),
                None => pool.poll_worker(worker_index),
            }
            let is_queue_empty = pool.queue.state.lock().partitions[0].runnable_jobs.is_empty();
            let are_all_busy = pool.workers.iter().all(|worker| worker.is_busy.load(Relaxed));
            prop_assert!(is_queue_empty || are_all_busy || pool.count_woken_workers() > 0);
        }
    }
}
