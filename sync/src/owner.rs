//! The event loop of the consuming connection. It runs on the owner thread: the thread that called
//! [`Builder::start`](crate::Builder::start).
//!
//! Each iteration polls core's [`ConsumerEngine`], which declares, dispatches deliveries, settles and
//! reconnects. It then runs inline handlers for one time slice, or parks if there are none. Only the
//! owner uses the connection; other threads reach it as [`marshal`](crate::marshal) describes.

use crate::{
    Publisher, Router,
    publisher_thread::PublisherThread,
    runtime::{
        BackgroundPoller, ThreadRuntime, block_on, current_thread_waker, park_until,
        take_background_poll_time, with_background_poller,
    },
    signals::SignalGuard,
    transport::AmiquipTransport,
};
use rabbitkit_core::{
    Error, Handle, Phase, Status,
    driver::{
        BrokerOptions, ConsumerEngine, Driver, ExecutionMode, Hooks, PreparedBroker, StateMachine,
    },
};
use std::{
    cell::{Cell, Ref, RefCell},
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

/// How long the owner keeps starting inline handlers before it polls the connection again.
const INLINE_TIME_SLICE: Duration = Duration::from_micros(250);

/// The state of the owner thread's event loop. The `Rc` makes it `!Send`.
pub(crate) struct Owner {
    driver: Rc<StartTheBrokerOnTheThreadThatRunsIt>,
    waker: Waker,
    handle: Handle,
    status: Status,
    /// `None` once the shutdown hooks have run.
    pending_shutdown: Cell<Option<PendingShutdown>>,
}

/// The driver, shared with the executor. The compiler prints this name when a program moves a
/// `SyncBroker` to another thread, so the name states the remedy.
struct StartTheBrokerOnTheThreadThatRunsIt(RefCell<Driver<ConsumerEngine, AmiquipTransport>>);

impl BackgroundPoller for StartTheBrokerOnTheThreadThatRunsIt {
    fn poll_once(&self, cx: &mut Context<'_>) -> Option<Instant> {
        // The borrow fails when an observer blocks: observers run inside `Driver::poll_once`, which
        // is not reentrant.
        self.0.try_borrow_mut().ok()?.poll_once(cx)
    }
}

struct PendingShutdown {
    hooks: Hooks,
    /// Kept until `hooks` have run, so that a second signal can abort them.
    signal_guard: Option<SignalGuard>,
}

/// What [`Owner::run_event_loop`] does when no inline handler is ready to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnIdle {
    Wait,
    Return,
}

impl Owner {
    /// Makes the calling thread the owner. Runs the startup hooks, spawns the publisher thread, and
    /// polls until every route is subscribed.
    pub fn start(
        options: BrokerOptions,
        router: Router,
        stops_on_signal: bool,
    ) -> Result<Self, Error> {
        let config = options.config.clone();
        let runtime = Arc::new(ThreadRuntime::default());
        let waker = current_thread_waker();
        let PreparedBroker { handle, shutdown_hooks, launcher } =
            options.prepare(router, runtime.clone())?;
        let signal_guard =
            stops_on_signal.then(|| SignalGuard::subscribe(handle.clone())).transpose()?;
        let launch = launcher.launch(PublisherThread::default(), ExecutionMode::InlineIfPossible);
        let engine = block_on(launch, &waker)?;
        let transport = AmiquipTransport::with_watchdog(&config, runtime.watchdog.clone());
        let driver = RefCell::new(Driver::new(engine, transport, runtime.clone()));
        let pending_shutdown = PendingShutdown { hooks: shutdown_hooks, signal_guard };
        let owner = Self {
            driver: Rc::new(StartTheBrokerOnTheThreadThatRunsIt(driver)),
            waker,
            status: handle.status(),
            handle,
            pending_shutdown: Cell::new(Some(pending_shutdown)),
        };
        runtime.register_engine(owner.driver.clone());
        owner.wait_until_started()?;
        Ok(owner)
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn publisher(&self) -> Publisher {
        self.engine().publisher().into()
    }

    /// Runs until the engine finishes, `deadline` passes, or `on_idle` says to return.
    pub fn run_event_loop(&self, deadline: Option<Instant>, on_idle: OnIdle) {
        loop {
            let phase = self.status.phase();
            self.poll_once();
            if self.engine().is_finished() {
                return;
            }
            let is_idle =
                !with_background_poller(self.driver.clone(), || self.run_inline_handlers(phase));
            if is_idle && on_idle == OnIdle::Return {
                return;
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return;
            }
            if is_idle {
                let engine_deadline = self.engine().poll_timeout();
                park_until(engine_deadline.into_iter().chain(deadline).min());
            }
        }
    }

    /// Sends every settlement that the engine is withholding or batching. Call before returning to
    /// the application, which may not pump again for a long time.
    pub fn flush_settlements(&self) {
        let mut deadline = Some(Instant::now());
        while self.engine().is_withholding_settlements() {
            park_until(deadline);
            deadline = self.poll_once();
        }
        self.driver.0.borrow_mut().machine.flush_settlements();
        self.poll_once();
    }

    /// If the engine has finished, runs the shutdown hooks once and returns the first error of the
    /// engine and the hooks. Returns `Ok` while the engine is running.
    pub fn finish_shutdown(&self) -> Result<(), Error> {
        let Some(exit_result) = self.engine().get_exit_result() else { return Ok(()) };
        let Some(shutdown) = self.pending_shutdown.take() else { return exit_result };
        let hook_result = block_on(shutdown.hooks.run_shutdown(&self.handle), &self.waker);
        drop(shutdown.signal_guard);
        exit_result.and(hook_result)
    }

    fn wait_until_started(&self) -> Result<(), Error> {
        loop {
            let deadline = self.poll_once();
            let start_result = self.engine().get_start_result();
            match start_result {
                None => park_until(deadline),
                Some(Ok(())) => return Ok(()),
                Some(Err(_)) => return self.finish_shutdown(),
            }
        }
    }

    /// Runs inline handlers for one `INLINE_TIME_SLICE`, and returns whether any ran. `phase` must
    /// have been read before the last [`poll_once`](Self::poll_once).
    fn run_inline_handlers(&self, phase: Phase) -> bool {
        let mut now = Instant::now();
        let slice_end = now + INLINE_TIME_SLICE;
        let mut has_run_handler = false;
        // A wait for a route change outside a handler must not count toward the next handler.
        take_background_poll_time();
        // The engine receives a stop request only at its next poll. The phase changes immediately,
        // so comparing it prevents a handler from starting in between.
        while now < slice_end && self.status.phase() == phase {
            let mut driver = self.driver.0.borrow_mut();
            let Some(mut job) = driver.machine.next_inline_job(now) else { break };
            driver.execute_commands();
            drop(driver);
            let job_result = block_on(pin!(job.run()), &self.waker);
            let started_at = now;
            now = Instant::now();
            has_run_handler = true;
            let blocked_time = (now - started_at).saturating_sub(take_background_poll_time());
            self.driver.0.borrow_mut().machine.complete_inline_job(job_result, blocked_time, now);
        }
        has_run_handler
    }

    fn poll_once(&self) -> Option<Instant> {
        self.driver.poll_once(&mut Context::from_waker(&self.waker))
    }

    fn engine(&self) -> Ref<'_, ConsumerEngine> {
        Ref::map(self.driver.0.borrow(), |driver| &driver.machine)
    }
}
