//! The test broker that runs on tokio's clock.

use crate::{
    Builder, Controls, Instance,
    controls::{NextStep, StopCondition},
    simulation::Simulation,
};
use rabbitkit_core::{Async, Error, IntoBody, Outgoing, PublishError, Router};
use std::{future::poll_fn, ops::Deref, pin::pin, sync::Arc, task::Poll, thread, time::Duration};
use tokio::{
    runtime::Handle,
    sync::Notify,
    task::{JoinHandle, spawn_blocking, yield_now},
    time::{Instant, sleep_until, timeout},
};

/// The number of consecutive idle yields to tokio after which no task is considered ready.
const IDLE_YIELD_COUNT: usize = 16;
/// The real time to wait for a pending handler to be woken.
const HANDLER_WAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`TestBroker`](crate::TestBroker) for handlers that use tokio's timers, tasks or I/O. It has
/// async versions of the same methods, and uses tokio's clock.
///
/// Under `#[tokio::test(start_paused = true)]` the clock advances instantly. With an unpaused
/// clock, which suits handlers with real I/O, advancing takes real time. A handler that awaits I/O
/// or a timer is still running when `publish` returns;
/// [`advance_until_idle`](Self::advance_until_idle) waits for that handler.
///
/// Use the broker only on the runtime that started it. Dropping the broker terminates the service
/// without a drain.
#[derive(Debug)]
pub struct AsyncTestBroker {
    controls: Controls,
    start: Instant,
    /// Drives the simulation while the test awaits something else, such as a publisher.
    background_task: JoinHandle<()>,
    /// Notified each time `background_task` has polled a task.
    activity: Arc<Notify>,
}

impl Builder<AsyncTestBroker> {
    /// Starts `router`, and returns once it is consuming.
    ///
    /// # Panics
    /// If the router fails to start.
    pub async fn start(self, router: Router<Async>) -> AsyncTestBroker {
        let started = self.try_start(router).await;
        started.unwrap_or_else(|error| panic!("the router failed to start: {error}"))
    }

    /// Starts `router`, or returns the error that a real broker would return.
    pub async fn try_start(self, router: Router<Async>) -> Result<AsyncTestBroker, Error> {
        let start = Instant::now();
        let runtime = Handle::current();
        let clock = move || {
            let _entered = runtime.enter();
            start.elapsed()
        };
        let controls = self.launch(router, Some(Box::new(clock)))?;
        let activity = Arc::new(Notify::new());
        let background_task =
            tokio::spawn(drive_simulation(controls.simulation.clone(), start, activity.clone()));
        let broker = AsyncTestBroker { controls, start, background_task, activity };
        broker.run_until(StopCondition::Started).await;
        broker.complete_start().map(|()| broker)
    }
}

impl AsyncTestBroker {
    /// See [`TestBroker::start`](crate::TestBroker::start).
    pub async fn start(router: Router<Async>) -> Self {
        Self::builder().start(router).await
    }

    /// See [`TestBroker::builder`](crate::TestBroker::builder).
    pub fn builder() -> Builder<Self> {
        Builder::new()
    }

    /// See [`TestBroker::publish`](crate::TestBroker::publish).
    pub async fn publish(&mut self, exchange: &str, key: &str, body: impl IntoBody) {
        self.publish_all([Outgoing::new(exchange, key, body)]).await;
    }

    /// See [`TestBroker::publish_event`](crate::TestBroker::publish_event).
    #[cfg(feature = "json")]
    pub async fn publish_event<T: rabbitkit_core::Contract + serde::Serialize>(
        &mut self,
        value: &T,
    ) {
        self.publish_all([Outgoing::event(value)]).await;
    }

    /// See [`TestBroker::publish_all`](crate::TestBroker::publish_all).
    pub async fn publish_all(&mut self, messages: impl IntoIterator<Item = Outgoing>) {
        self.run().await;
        self.inject_messages(messages);
        self.run().await;
    }

    /// See [`TestBroker::try_publish`](crate::TestBroker::try_publish).
    pub async fn try_publish(&mut self, message: Outgoing) -> Result<(), PublishError> {
        self.run().await;
        let result = self.inject_message(message);
        self.run().await;
        result
    }

    /// See [`TestBroker::run`](crate::TestBroker::run).
    pub async fn run(&mut self) {
        self.run_until(StopCondition::Blocked).await;
    }

    /// Advances tokio's clock by `duration`, firing tokio's timers and the broker's in order.
    pub async fn advance(&mut self, duration: Duration) {
        self.run_until(self.create_time_condition(duration)).await;
    }

    /// See [`TestBroker::advance_until_idle`](crate::TestBroker::advance_until_idle).
    pub async fn advance_until_idle(&mut self) {
        self.run_until(StopCondition::Idle).await;
    }

    /// See [`TestBroker::stop`](crate::TestBroker::stop).
    pub async fn stop(&mut self) -> Result<(), Error> {
        self.handle().stop();
        self.run_until(StopCondition::Stopped).await;
        self.service.stop_result().unwrap_or(Ok(()))
    }

    /// See [`TestBroker::restart`](crate::TestBroker::restart).
    pub async fn restart(&mut self, router: Router<Async>) -> Result<(), Error> {
        let _ = self.stop().await;
        self.controls.relaunch(router)?;
        self.run_until(StopCondition::Started).await;
        self.complete_start()
    }

    /// See [`TestBroker::start_instance`](crate::TestBroker::start_instance).
    pub async fn start_instance(&mut self, router: Router<Async>) -> Instance {
        self.try_start_instance(router).await.unwrap_or_else(|error| {
            self.panic_with_report(format_args!("the router failed to start: {error}"))
        })
    }

    /// See [`TestBroker::try_start_instance`](crate::TestBroker::try_start_instance).
    pub async fn try_start_instance(&mut self, router: Router<Async>) -> Result<Instance, Error> {
        let instance = self.controls.launch_instance(router)?;
        self.run_until(StopCondition::InstanceStarted).await;
        self.get_instance_start_result().unwrap_or(Ok(())).map(|()| instance)
    }

    async fn run_until(&self, condition: StopCondition) {
        let mut jump_budget = None;
        self.simulation.reset_poll_count();
        loop {
            self.run_until_blocked().await;
            match self.decide_next_step(condition, &mut jump_budget) {
                NextStep::Done => return,
                // A tokio timer may wake a handler before `time`.
                NextStep::JumpTo(time) => {
                    _ = tokio::time::timeout_at(self.start + time, self.activity.notified()).await
                }
                NextStep::AwaitHandlers => self.await_handlers().await,
            }
        }
    }

    async fn run_until_blocked(&self) {
        let mut idle_yield_count = 0;
        while idle_yield_count < IDLE_YIELD_COUNT {
            let mut activity = pin!(self.activity.notified());
            let has_polled = run_due_tasks(&self.simulation);
            yield_now().await;
            idle_yield_count =
                if has_polled || activity.as_mut().enable() { 0 } else { idle_yield_count + 1 };
        }
    }

    /// Waits until a pending handler is woken. The handler awaits either a timer, which needs
    /// virtual time, or I/O, which needs real time. The two cases are indistinguishable, so the
    /// loop alternates between both clocks.
    async fn await_handlers(&self) {
        let mut activity = pin!(self.activity.notified());
        let started_at = std::time::Instant::now();
        let mut poll_interval = Duration::from_millis(1);
        // Shorter than the default 30-minute consumer timeout, which would requeue the deliveries.
        let virtual_deadline = Instant::now() + Duration::from_secs(25 * 60);
        while started_at.elapsed() < HANDLER_WAKE_TIMEOUT && Instant::now() < virtual_deadline {
            if timeout(poll_interval, activity.as_mut()).await.is_ok() {
                return;
            }
            // A paused tokio clock does not auto-advance while a blocking task runs.
            let _ = spawn_blocking(|| thread::sleep(Duration::from_millis(1))).await;
            poll_interval = (poll_interval * 2).min(Duration::from_secs(1));
        }
        self.panic_stalled("a handler or an `Acker` has an unsettled delivery and is never woken");
    }
}

/// Fires the expired timers and polls the ready tasks. Returns whether any task was polled.
fn run_due_tasks(simulation: &Simulation) -> bool {
    simulation.jump_to(simulation.elapsed());
    simulation.run_until_blocked()
}

async fn drive_simulation(simulation: Arc<Simulation>, start: Instant, activity: Arc<Notify>) {
    let mut timer = pin!(sleep_until(start));
    poll_fn(|cx| {
        simulation.set_outer_waker(cx.waker());
        if run_due_tasks(&simulation) {
            activity.notify_waiters();
        }
        if let Some(time) = simulation.next_timer() {
            timer.as_mut().reset(start + time);
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await
}

impl Deref for AsyncTestBroker {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.controls
    }
}

impl Drop for AsyncTestBroker {
    fn drop(&mut self) {
        self.background_task.abort();
    }
}
