//! The worker threads, which run handlers unless every route runs inline. The owner thread calls
//! [`start`] when a route has more jobs than threads; each `rabbitkit-worker` thread runs one [`Worker`].
//!
//! A worker task is core's loop for one route: take a delivery from the route's work queue, run the
//! handler, and send the disposition to the owner (see [`marshal`](crate::marshal)). A route has up to
//! `concurrency` threads, or one per concurrent batch, so a busy route cannot starve another.
//! Workers never touch the connection.
//!
//! The engine aborts a route's tasks when the route is idle, removed or stopped. The threads are
//! never joined, so a hung handler cannot block process exit.

use crate::runtime::{block_on, current_thread_waker};
use crossbeam_channel::Receiver;
use rabbitkit_core::driver::BoxFuture;
use std::{io, thread};

type WorkerTask = BoxFuture<'static, ()>;

/// Runs each task on a dedicated thread. If a thread cannot be spawned, drops all tasks unpolled,
/// which makes the engine shut down with `Error::System`.
pub(crate) fn start(tasks: Vec<WorkerTask>) {
    let worker_count = tasks.len();
    let spawn_thread = |worker: Worker| {
        thread::Builder::new().name("rabbitkit-worker".into()).spawn(|| worker.run()).map(drop)
    };
    if let Err(error) = start_with(tasks, spawn_thread) {
        tracing::error!(worker_count, %error, "cannot spawn the worker threads; lower `concurrency`");
    }
}

/// Spawns every thread before it sends any task, so that either all tasks start or none.
fn start_with(
    tasks: Vec<WorkerTask>,
    mut spawn_thread: impl FnMut(Worker) -> io::Result<()>,
) -> io::Result<()> {
    let (task_sender, task_receiver) = crossbeam_channel::bounded(tasks.len());
    for _ in 0..tasks.len() {
        // An early return disconnects the channel, which ends the threads spawned so far.
        spawn_thread(Worker { task_receiver: task_receiver.clone() })?;
    }
    for task in tasks {
        task_sender.try_send(task).expect("the channel has capacity for every task");
    }
    Ok(())
}

/// One thread of the pool.
struct Worker {
    task_receiver: Receiver<WorkerTask>,
}

impl Worker {
    /// Receives one task and runs it until the engine aborts it.
    fn run(self) {
        if let Ok(task) = self.task_receiver.recv() {
            block_on(task, &current_thread_waker());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crossbeam_channel::{RecvTimeoutError, Sender};
    use std::{collections::HashSet, thread::Thread, time::Duration};

    const TIMEOUT: Duration = Duration::from_secs(60);
    const WORKER_COUNT: usize = 4;

    /// Returns tasks that each send the thread that polls them.
    fn create_tasks(sender: Sender<Thread>) -> Vec<WorkerTask> {
        let create_task = |_| -> WorkerTask {
            let sender = sender.clone();
            Box::pin(async move { sender.send(thread::current()).unwrap() })
        };
        (0..WORKER_COUNT).map(create_task).collect()
    }

    #[test]
    fn each_task_runs_on_a_dedicated_worker_thread() {
        let (sender, receiver) = crossbeam_channel::bounded(WORKER_COUNT);
        start(create_tasks(sender));
        let mut thread_ids = HashSet::new();
        for _ in 0..WORKER_COUNT {
            let thread = receiver.recv_timeout(TIMEOUT).unwrap();
            assert_eq!(thread.name(), Some("rabbitkit-worker"));
            assert!(thread_ids.insert(thread.id()));
        }
    }

    #[test]
    fn spawn_failure_drops_all_tasks_and_ends_spawned_threads() {
        const THREAD_LIMIT: usize = 2;
        let (sender, receiver) = crossbeam_channel::bounded(WORKER_COUNT);
        let (exit_sender, exit_receiver) = crossbeam_channel::bounded(WORKER_COUNT);
        let mut attempt_count = 0;
        let result = start_with(create_tasks(sender), |worker| {
            attempt_count += 1;
            if attempt_count > THREAD_LIMIT {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let exit_sender = exit_sender.clone();
            thread::spawn(move || {
                worker.run();
                exit_sender.send(())
            });
            Ok(())
        });
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::WouldBlock);
        assert_eq!(attempt_count, THREAD_LIMIT + 1);
        assert_eq!(receiver.recv_timeout(TIMEOUT).unwrap_err(), RecvTimeoutError::Disconnected);
        for _ in 0..THREAD_LIMIT {
            assert_eq!(exit_receiver.recv_timeout(TIMEOUT), Ok(()));
        }
    }
}
