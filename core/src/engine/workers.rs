//! A route's worker threads or tasks, which are spawned when there are jobs for them.

use super::{command::EngineCommand, route::Route};
use crate::{runtime::BoxFuture, status::AtomicInstant};
use futures_lite::future::yield_now;
use futures_util::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use std::{
    cell::Cell,
    future::poll_fn,
    ops::Range,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

/// A worker whose handlers never suspend yields to the async runtime after this much handler time.
const WORKER_TIME_SLICE: Duration = Duration::from_micros(500);
/// A service with at most this many tasks keeps them, and so their thread-local values.
const RETAINED_TASK_COUNT: usize = 32;
/// In a service with more, a route's tasks exit once it has had no job for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    static CURRENT_ROUTE: Cell<Option<RouteAddress>> = const { Cell::new(None) };
}

/// Identifies a route among those of all brokers in the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RouteAddress(usize);

impl RouteAddress {
    pub fn new(route: &Route) -> Self {
        Self(std::ptr::from_ref(route).addr())
    }

    /// Returns the route whose middleware or handler is the caller.
    pub fn get_current() -> Option<Self> {
        CURRENT_ROUTE.get()
    }
}

/// Makes a route current on this thread, and restores the previous one on drop.
pub(super) struct RouteScope(Option<RouteAddress>);

impl RouteScope {
    pub fn enter(route: &Route) -> Self {
        Self(CURRENT_ROUTE.replace(Some(RouteAddress::new(route))))
    }
}

impl Drop for RouteScope {
    fn drop(&mut self) {
        CURRENT_ROUTE.set(self.0);
    }
}

/// Runs one job at a time.
pub(super) struct Worker {
    pub index: usize,
    pub handler_start_time: Arc<AtomicInstant>,
}

/// The threads or tasks of one route. Each runs one worker, or one for each message of a batch.
pub(super) struct WorkerTasks {
    abort_handles: Vec<AbortHandle>,
    /// `None` while the route has jobs.
    idle_since: Option<Instant>,
    is_aborted: bool,
}

impl WorkerTasks {
    pub fn new() -> Self {
        Self { abort_handles: Vec::new(), idle_since: None, is_aborted: false }
    }

    pub fn len(&self) -> usize {
        self.abort_handles.len()
    }

    /// Spawns a task for each of the route's `job_count` jobs, up to `max_task_count`. Ends the tasks
    /// of an idle route if `service_task_count` exceeds `RETAINED_TASK_COUNT`.
    pub fn scale(
        &mut self,
        route: &Arc<Route>,
        job_count: usize,
        max_task_count: usize,
        service_task_count: usize,
        now: Instant,
    ) {
        if job_count > 0 {
            self.idle_since = None;
            return self.spawn_up_to(route, job_count.min(max_task_count));
        }
        if service_task_count > RETAINED_TASK_COUNT
            && !self.abort_handles.is_empty()
            && *self.idle_since.get_or_insert(now) + IDLE_TIMEOUT <= now
            && route.work_queue.try_start_epoch(self.len() * route.plan.batch_size)
        {
            self.abort_handles.drain(..).for_each(|abort_handle| abort_handle.abort());
        }
    }

    /// Ends every task permanently. An async handler is dropped, and a blocking one runs to its end.
    pub fn abort(&mut self, route: &Route) {
        self.is_aborted = true;
        // With a worker count of 0, no worker has to be idle.
        route.work_queue.try_start_epoch(0);
        self.abort_handles.drain(..).for_each(|abort_handle| abort_handle.abort());
    }

    fn spawn_up_to(&mut self, route: &Arc<Route>, task_count: usize) {
        if self.len() >= task_count || self.is_aborted {
            return;
        }
        let batch_size = route.plan.batch_size;
        let mut tasks: Vec<BoxFuture<'static, ()>> = Vec::new();
        for task_index in self.len()..task_count {
            let first_index = task_index * batch_size;
            let (task, abort_handle) =
                abortable(create_task(route, first_index..first_index + batch_size));
            tasks.push(Box::pin(async { task.await.unwrap_or(()) }));
            self.abort_handles.push(abort_handle);
        }
        route.runtime.spawn_workers(tasks);
    }
}

/// Notifies the engine when a task that it has not aborted is dropped, as when its thread fails to
/// spawn.
struct WorkerExitGuard {
    route: Arc<Route>,
    epoch: u64,
}

impl Drop for WorkerExitGuard {
    fn drop(&mut self) {
        if self.route.work_queue.get_epoch() == self.epoch {
            self.route.command_queue.push(EngineCommand::WorkerExited);
        }
    }
}

/// Returns the future of one thread or task, which runs until it is dropped.
fn create_task(
    route: &Arc<Route>,
    worker_indexes: Range<usize>,
) -> impl Future<Output = ()> + Send + use<> {
    let exit_guard = WorkerExitGuard { route: route.clone(), epoch: route.work_queue.get_epoch() };
    async move {
        // Moves the whole guard into the future, so that they are dropped together.
        let exit_guard = exit_guard;
        let WorkerExitGuard { route, epoch } = &exit_guard;
        let mut workers = pin!(async {
            if worker_indexes.len() == 1 {
                run_worker_loop(route, worker_indexes.start, *epoch).await;
            } else {
                let workers = worker_indexes.map(|index| run_worker_loop(route, index, *epoch));
                FuturesUnordered::from_iter(workers).next().await;
            }
        });
        poll_fn(|cx| {
            let _scope = RouteScope::enter(route);
            workers.as_mut().poll(cx)
        })
        .await;
    }
}

async fn run_worker_loop(route: &Arc<Route>, index: usize, epoch: u64) {
    let worker =
        Worker { index, handler_start_time: route.consumer_status.get_handler_start_time(index) };
    let mut busy_time = Duration::ZERO;
    let mut completed_key = None;
    loop {
        let mut job = route.work_queue.next_job(index, epoch, completed_key).await;
        completed_key = job.ordering_key.map(|key| (job.partition_index, key));
        let job_result = route.process_job(&worker, &mut job).await;
        busy_time += job_result.handler_duration;
        route.command_queue.push_deferred(EngineCommand::JobCompleted(job_result));
        if busy_time >= WORKER_TIME_SLICE {
            busy_time = Duration::ZERO;
            yield_now().await;
        }
    }
}
