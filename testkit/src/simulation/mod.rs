//! The simulated runtime of a test: a manually driven executor, virtual clock and network.

mod byte_limit;
mod chaos;
mod clock;
mod executor;
mod livelock;
mod network;
mod process;
mod relay_timers;
mod wait;

pub(crate) use chaos::Chaos;
pub(crate) use clock::{ExternalClock, Timer};
pub(crate) use executor::TaskClass;
pub(crate) use livelock::compute_jump_limit;
pub(crate) use network::{Network, SimulatedTransport};
pub(crate) use process::Process;
pub use process::abort_service;

use crate::model::Model;
use clock::{Clock, TimerKind};
use executor::Executor;
use livelock::{LivelockDetector, POLLS_PER_CHECK};
use parking_lot::{Mutex, ReentrantMutex};
use rabbitkit_core::driver::{BoxFuture, Runtime};
use relay_timers::{FindRelayWork, RELAY_TASK_NAME, is_polling_relay, mark_as_relay};
use std::{
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, ThreadId},
    time::{Duration, Instant, SystemTime},
};

pub(crate) struct Simulation {
    /// The number of publisher engines that have a pending deadline.
    pub busy_publisher_count: AtomicUsize,
    /// Set once the simulation can make no progress. No task is polled afterwards.
    pub stall_reason: OnceLock<String>,
    executor: Executor,
    clock: Arc<Clock>,
    network: Mutex<Network>,
    rng: Mutex<fastrand::Rng>,
    /// Held while an engine runs or the clock advances, because a handler may publish from other
    /// threads.
    engine_lock: ReentrantMutex<()>,
    /// The thread that created the simulation.
    test_thread: ThreadId,
    /// The number of handler polls that are nested on the stack.
    handler_depth: AtomicUsize,
    /// The number of polls since the clock advanced or the test last called the broker.
    poll_count: AtomicU64,
    livelock_detector: Mutex<LivelockDetector>,
    find_relay_work: OnceLock<FindRelayWork>,
}

impl Simulation {
    pub fn new(seed: u64, external_clock: Option<ExternalClock>, node: Model) -> Arc<Self> {
        Arc::new(Self {
            busy_publisher_count: AtomicUsize::new(0),
            stall_reason: OnceLock::new(),
            executor: Executor::default(),
            clock: Arc::new(Clock::new(external_clock)),
            network: Mutex::new(Network::new(node)),
            rng: Mutex::new(fastrand::Rng::with_seed(seed)),
            engine_lock: ReentrantMutex::new(()),
            test_thread: thread::current().id(),
            handler_depth: AtomicUsize::new(0),
            poll_count: AtomicU64::new(0),
            livelock_detector: Mutex::default(),
            find_relay_work: OnceLock::new(),
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    pub fn create_timer(&self) -> Timer {
        Timer::new(self.clock.clone())
    }

    pub fn spawn_as(&self, class: TaskClass, task: impl Future<Output = ()> + Send + 'static) {
        self.executor.spawn(class, Box::pin(task));
    }

    /// Runs `operation` on the network. The engines receive resulting events at their next poll.
    pub fn with_network<T>(&self, operation: impl FnOnce(&mut Network) -> T) -> T {
        let mut network = self.network.lock();
        network.node.advance_to(self.elapsed());
        let result = operation(&mut network);
        network.deliver_arrivals();
        drop(network);
        self.executor.wake_outer();
        result
    }

    /// Returns whether a foreground timer, an in-flight frame or a chaos recovery is pending.
    pub fn has_pending_events(&self) -> bool {
        self.clock.has_foreground_timer() || self.network.lock().next_arrival().is_some()
    }

    /// Defers the background timers of relays to the time that `find_work` returns.
    #[cfg(feature = "outbox")]
    pub fn defer_relay_timers(
        &self,
        find_work: impl Fn() -> Option<Duration> + Send + Sync + 'static,
    ) {
        let _ = self.find_relay_work.set(Box::new(find_work));
    }

    pub fn next_timer(&self) -> Option<Duration> {
        let relay_work_at = self.find_relay_work.get().map_or(Some(Duration::ZERO), |find| find());
        let network = self.network.lock();
        let timers = [
            network.node.next_timer(),
            network.next_arrival(),
            self.clock.next_deadline(relay_work_at),
        ];
        timers.into_iter().flatten().min()
    }

    /// Advances the clock to `time` in one step. `time` must not be later than `next_timer()`.
    pub fn jump_to(&self, time: Duration) {
        let _guard = self.engine_lock.lock();
        if self.clock.advance_to(time) {
            self.reset_poll_count();
        }
        let mut network = self.network.lock();
        network.node.advance_to(time);
        network.deliver_arrivals();
    }

    /// Polls tasks until none is ready, without advancing the clock. Returns whether any ran.
    pub fn run_until_blocked(&self) -> bool {
        let has_polled = self.poll_next_task(|| true);
        while self.poll_next_task(|| true) {}
        has_polled
    }

    /// Polls one task. Engines take priority, so a handler runs only once they have processed every
    /// event.
    fn poll_next_task(&self, can_run_handlers: impl FnOnce() -> bool) -> bool {
        if self.stall_reason.get().is_some() {
            return false;
        }
        let guard = self.engine_lock.lock();
        let mut has_polled = self.executor.poll_next(TaskClass::Engine);
        drop(guard);
        if !has_polled && can_run_handlers() {
            self.handler_depth.fetch_add(1, SeqCst);
            has_polled = self.executor.poll_next(TaskClass::Handler);
            self.handler_depth.fetch_sub(1, SeqCst);
        }
        if has_polled {
            self.count_poll();
        }
        has_polled
    }

    /// Resets `poll_count`, which restarts livelock detection.
    pub fn reset_poll_count(&self) {
        self.poll_count.store(0, SeqCst);
    }

    fn count_poll(&self) {
        let poll_count = self.poll_count.fetch_add(1, SeqCst) + 1;
        if !poll_count.is_multiple_of(POLLS_PER_CHECK) {
            return;
        }
        let mut livelock_detector = self.livelock_detector.lock();
        if poll_count == POLLS_PER_CHECK {
            *livelock_detector = LivelockDetector::default();
        }
        if !livelock_detector.check_progress(&self.network.lock().node) {
            let _ = self.stall_reason.set(format!(
                "tasks were polled {POLLS_PER_CHECK} times without the clock advancing or a queue \
                 shrinking; a handler probably requeues or republishes in a loop"
            ));
        }
    }

    #[cfg(feature = "tokio")]
    pub fn set_outer_waker(&self, waker: &std::task::Waker) {
        self.executor.set_outer_waker(waker);
    }

    pub fn drop_tasks(&self) {
        self.executor.clear();
    }
}

impl Runtime for Simulation {
    fn now(&self) -> Instant {
        Process::unwind_if_killed();
        self.clock.now()
    }

    fn wall_time(&self) -> SystemTime {
        crate::model::to_wall_time(self.elapsed())
    }

    fn random(&self) -> u128 {
        self.rng.lock().u128(..)
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        Box::pin(self.create_timer().wait_until(deadline))
    }

    fn sleep_in_background(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        let kind = if is_polling_relay() { TimerKind::Relay } else { TimerKind::Background };
        Box::pin(self.create_timer().with_kind(kind).wait_until(deadline))
    }

    fn spawn(&self, name: &'static str, task: BoxFuture<'static, ()>) {
        let task = if name == RELAY_TASK_NAME { mark_as_relay(task) } else { task };
        self.executor.spawn(TaskClass::Handler, task);
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn wait(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        self.run_until_ready(future);
    }
}
