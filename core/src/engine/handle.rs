//! [`Handle`]: stops, pauses and resumes a running broker.

use super::command::EngineCommand;
use crate::{
    Phase, Status, command_queue::CommandQueue, connection::CLOSE_GRACE_PERIOD, runtime::Runtime,
};
use event_listener::Event;
use parking_lot::Mutex;
use std::{
    any::TypeId,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// Stops, pauses and resumes a broker, and changes its routes. Any thread may use it, and a handler
/// can take one as an argument. Its methods only enqueue a command and return immediately.
#[derive(Clone)]
pub struct Handle {
    pub(super) command_queue: CommandQueue<EngineCommand>,
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) status: Status,
    pub(super) drain_timeout: Duration,
    pub(super) start_timeout: Duration,
    /// The type parameter of the broker's `Router`.
    pub(super) router_mode: TypeId,
    pub(super) stop_state: Arc<StopState>,
}

/// The stop requests so far. Hooks read it, because they run before and after the engine.
#[derive(Default)]
pub(super) struct StopState {
    deadline: Mutex<Option<Instant>>,
    is_immediate: AtomicBool,
    changed: Event,
}

impl Handle {
    /// Starts a graceful shutdown: the broker becomes unready, requeues its unstarted deliveries,
    /// and waits up to the drain timeout for running handlers. A second call has no effect.
    #[doc(alias("shutdown", "graceful shutdown", "drain"))]
    pub fn stop(&self) {
        self.request_stop(self.drain_timeout);
    }

    /// Stops without waiting for handlers. Their messages are requeued, which uses no retry
    /// attempt. The remaining shutdown hooks share a timeout of one second.
    pub fn stop_now(&self) {
        self.stop_state.is_immediate.store(true, SeqCst);
        self.request_stop(Duration::ZERO);
    }

    /// Stops starting handlers, and requeues the unstarted deliveries. The broker is unready until
    /// [`resume`](Self::resume).
    pub fn pause(&self) {
        self.command_queue.push(EngineCommand::Pause);
    }

    /// Consumes again after [`pause`](Self::pause).
    pub fn resume(&self) {
        self.command_queue.push(EngineCommand::Resume);
    }

    /// Returns a live view of the broker's status.
    pub fn status(&self) -> Status {
        self.status.clone()
    }

    /// Completes once a stop has been requested and its deadline has passed.
    pub(super) async fn wait_for_drain_deadline(&self) {
        loop {
            let changed = self.stop_state.changed.listen();
            let deadline = *self.stop_state.deadline.lock();
            let Some(deadline) = deadline else {
                changed.await;
                continue;
            };
            if self.runtime.timeout_at(deadline, changed).await.is_none() {
                return;
            }
        }
    }

    /// Completes once [`stop_now`](Self::stop_now) has been called.
    pub(super) async fn wait_for_immediate_stop(&self) {
        loop {
            let changed = self.stop_state.changed.listen();
            if self.stop_state.is_immediate.load(SeqCst) {
                return;
            }
            changed.await;
        }
    }

    fn request_stop(&self, timeout: Duration) {
        let deadline = self.runtime.now() + timeout;
        // The command comes first, so that any poll after the phase change processes it.
        self.command_queue.push(EngineCommand::Stop { deadline });
        self.status.advance_phase(Phase::Draining);
        let mut earliest_deadline = self.stop_state.deadline.lock();
        *earliest_deadline =
            Some(earliest_deadline.map_or(deadline, |previous| previous.min(deadline)));
        drop(earliest_deadline);
        self.stop_state.changed.notify(usize::MAX);
        self.runtime.shutdown_socket_at(deadline + CLOSE_GRACE_PERIOD);
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("phase", &self.status.phase()).finish_non_exhaustive()
    }
}
