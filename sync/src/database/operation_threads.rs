//! The threads that run a blocking library's operations, so that the relay never blocks.

use crate::runtime::spawn_detached;
use futures_channel::oneshot;
use parking_lot::Mutex;
use rabbitkit_core::{DatabaseError, DatabaseErrorKind, driver::Row};
use std::{collections::VecDeque, panic, sync::Arc, time::Duration};

/// How long a thread waits for a job before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

type OperationResult = Result<Vec<Row>, DatabaseError>;

/// Its argument returns whether the caller has stopped waiting for the result.
type Work = Box<dyn FnOnce(&dyn Fn() -> bool) -> OperationResult + Send>;

/// Threads that start on demand, up to a limit. Any thread may submit work.
pub(super) struct OperationThreads {
    shared: Arc<Shared>,
    max_thread_count: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    state_changed: parking_lot::Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Work, oneshot::Sender<OperationResult>)>,
    thread_count: usize,
    busy_count: usize,
    is_closed: bool,
}

impl OperationThreads {
    /// More threads than `pool_size` would only wait for a connection.
    pub fn new(pool_size: u32) -> Self {
        Self { shared: Arc::default(), max_thread_count: pool_size as usize }
    }

    /// Runs `work` on another thread. Dropping the future discards `work` unless it has started.
    pub async fn run(
        &self,
        work: impl FnOnce(&dyn Fn() -> bool) -> OperationResult + Send + 'static,
    ) -> OperationResult {
        self.submit(Box::new(work)).await.unwrap_or_else(|_| {
            let message = "the thread of the database operation panicked";
            Err(DatabaseError::new(DatabaseErrorKind::Unavailable, message))
        })
    }

    fn submit(&self, work: Work) -> oneshot::Receiver<OperationResult> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.shared.state.lock();
        // This bounds the queue by the number of waiting callers while every thread is blocked.
        state.jobs.retain(|(_, sender)| !sender.is_canceled());
        state.jobs.push_back((work, sender));
        let needs_thread =
            state.thread_count < self.max_thread_count.min(state.busy_count + state.jobs.len());
        state.thread_count += usize::from(needs_thread);
        drop(state);
        self.shared.state_changed.notify_one();
        if needs_thread {
            let slot = ThreadSlot { shared: self.shared.clone(), is_counted: true };
            spawn_detached("rabbitkit-database", move || slot.run_jobs());
        }
        receiver
    }
}

impl Drop for OperationThreads {
    fn drop(&mut self) {
        self.shared.state.lock().is_closed = true;
        self.shared.state_changed.notify_all();
    }
}

/// One unit of `thread_count`, which is also given back if the thread fails to start.
struct ThreadSlot {
    shared: Arc<Shared>,
    is_counted: bool,
}

impl ThreadSlot {
    fn run_jobs(mut self) {
        let mut state = self.shared.state.lock();
        while !state.is_closed {
            let Some((work, sender)) = state.jobs.pop_front() else {
                let wait_result = self.shared.state_changed.wait_for(&mut state, IDLE_TIMEOUT);
                if wait_result.timed_out() && state.jobs.is_empty() {
                    break;
                }
                continue;
            };
            state.busy_count += 1;
            drop(state);
            let run_work = panic::AssertUnwindSafe(|| work(&|| sender.is_canceled()));
            if let Ok(result) = panic::catch_unwind(run_work) {
                let _ = sender.send(result);
            }
            state = self.shared.state.lock();
            state.busy_count -= 1;
        }
        // Under the same lock as the last check of `jobs`, so that `submit` starts another thread.
        state.thread_count -= 1;
        self.is_counted = false;
    }
}

impl Drop for ThreadSlot {
    fn drop(&mut self) {
        if self.is_counted {
            self.shared.state.lock().thread_count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_lite::future::block_on;

    #[test]
    fn blocked_threads_bound_the_thread_count_and_the_queue() {
        let threads = OperationThreads::new(2);
        let (release_sender, release_receiver) = crossbeam_channel::bounded::<()>(0);
        for _ in 0..100 {
            let release_receiver = release_receiver.clone();
            drop(threads.submit(Box::new(move |_| {
                let _ = release_receiver.recv();
                Ok(Vec::new())
            })));
            let state = threads.shared.state.lock();
            assert!(state.thread_count <= 2 && state.jobs.len() <= 1);
        }
        drop(release_sender);
        assert!(block_on(threads.run(|_| Ok(Vec::new()))).is_ok());
    }

    #[test]
    fn panic_fails_only_its_own_operation() {
        let threads = OperationThreads::new(1);
        assert!(block_on(threads.run(|_| panic!("expected panic"))).is_err());
        assert!(block_on(threads.run(|_| Ok(Vec::new()))).is_ok());
    }
}
