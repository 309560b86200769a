//! Runs core's consumer and publisher engines as tasks of a simulation.

use crate::simulation::{Process, SimulatedTransport, Simulation, TaskClass, Timer};
use futures_lite::future::yield_now;
use parking_lot::Mutex;
use rabbitkit_core::{
    Blocking, Config, Error, Handle, Router,
    driver::{
        BrokerOptions, ConsumerEngine, Driver, ExecutionMode, PublishClient, PublishEngine,
        PublishLauncher, Runtime, StateMachine,
    },
};
use std::{
    any::TypeId,
    future::poll_fn,
    mem,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::Instant,
};

/// A router that has been started.
pub(crate) struct Service {
    pub handle: Handle,
    pub process: Arc<Process>,
    consumer: Arc<Mutex<ConsumerTask>>,
    /// Set once the consumer engine and then the outbox relay have exited.
    has_exited: Arc<AtomicBool>,
}

struct ConsumerTask {
    driver: Driver<ConsumerEngine, SimulatedTransport>,
    /// Wakes the task that polls the consumer engine.
    engine_waker: Waker,
    /// Wakes the task that runs inline handlers.
    inline_waker: Waker,
    /// Whether inline handlers have work. Acks are coalesced until they have none.
    is_inline_busy: bool,
}

impl Service {
    /// Spawns the tasks for `router`. If `flushes_acks` is set, acks skip the coalescing delay, so
    /// a test observes them without advancing the clock.
    pub fn launch<M: 'static>(
        simulation: &Arc<Simulation>,
        process: Arc<Process>,
        options: BrokerOptions,
        router: Router<M>,
        flushes_acks: bool,
    ) -> Result<Self, Error> {
        let _scope = Process::enter(Some(process.clone()));
        let runtime: Arc<dyn Runtime> = simulation.clone();
        let prepared = options.prepare(router, runtime.clone())?;
        // Uses the execution mode of the real broker for `M`.
        let is_blocking = TypeId::of::<M>() == TypeId::of::<Blocking>();
        let execution =
            if is_blocking { ExecutionMode::InlineIfPossible } else { ExecutionMode::Workers };
        let mut launch =
            pin!(prepared.launcher.launch(SimulationLauncher(simulation.clone()), execution));
        // `block_on` would run the relay before the consumer engine exists, and the relay would
        // then need the clock to advance before it noticed the start.
        let engine = match launch.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result,
            Poll::Pending => runtime.block_on(launch),
        }?;
        let driver = Driver::new(engine, SimulatedTransport::new(simulation.clone()), runtime);
        let noop = || Waker::noop().clone();
        let consumer = Arc::new(Mutex::new(ConsumerTask {
            driver,
            engine_waker: noop(),
            inline_waker: noop(),
            is_inline_busy: false,
        }));
        let task_consumer = consumer.clone();
        let mut timer = simulation.create_timer();
        let has_exited = Arc::new(AtomicBool::new(false));
        let exit_flag = has_exited.clone();
        let handle = prepared.handle.clone();
        let shutdown_hooks = prepared.shutdown_hooks;
        simulation.spawn_as(TaskClass::Engine, async move {
            poll_fn(move |cx| task_consumer.lock().poll_engine(flushes_acks, &mut timer, cx)).await;
            // The only hook stops the relay, which cannot fail.
            let _ = shutdown_hooks.run_shutdown(&handle).await;
            exit_flag.store(true, SeqCst);
        });
        if is_blocking {
            simulation
                .spawn_as(TaskClass::Handler, run_inline(simulation.clone(), consumer.clone()));
        }
        Ok(Self { handle: prepared.handle, process, consumer, has_exited })
    }

    pub fn publisher(&self) -> PublishClient {
        self.consumer.lock().driver.machine.publisher()
    }

    pub fn start_result(&self) -> Option<Result<(), Error>> {
        let result = self.consumer.lock().driver.machine.get_start_result();
        // A handler runs as soon as its route is subscribed, so it can abort the service mid-start.
        result.or_else(|| self.process.is_killed().then_some(Ok(())))
    }

    pub fn stop_result(&self) -> Option<Result<(), Error>> {
        let result = self.consumer.lock().driver.machine.get_exit_result();
        let result = result.filter(|_| self.has_exited.load(SeqCst));
        let create_error = || Err(Error::System("the service has crashed".into()));
        result.or_else(|| self.process.is_killed().then(create_error))
    }
}

impl ConsumerTask {
    fn poll_engine(
        &mut self,
        flushes_acks: bool,
        timer: &mut Timer,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        self.engine_waker.clone_from(cx.waker());
        let should_flush = flushes_acks && !self.is_inline_busy;
        if should_flush {
            self.driver.machine.flush_settlements();
        }
        let mut deadline = self.driver.poll_once(cx);
        // That poll may have received acks from workers and started the coalescing timer.
        if should_flush && deadline.is_some() {
            self.driver.machine.flush_settlements();
            deadline = self.driver.poll_once(cx);
        }
        self.inline_waker.wake_by_ref();
        schedule_next_poll(&self.driver.machine, deadline, timer, cx)
    }
}

fn schedule_next_poll(
    machine: &impl StateMachine,
    deadline: Option<Instant>,
    timer: &mut Timer,
    cx: &Context<'_>,
) -> Poll<()> {
    if machine.is_finished() {
        return Poll::Ready(());
    }
    if timer.set_deadline(deadline, cx.waker()) {
        cx.waker().wake_by_ref();
    }
    Poll::Pending
}

async fn run_inline(simulation: Arc<Simulation>, consumer: Arc<Mutex<ConsumerTask>>) {
    let poll_next_job = |cx: &mut Context<'_>| {
        let consumer = &mut *consumer.lock();
        consumer.inline_waker.clone_from(cx.waker());
        if consumer.driver.machine.is_finished() {
            return Poll::Ready(None);
        }
        let Some(job) = consumer.driver.machine.next_inline_job(simulation.now()) else {
            if mem::take(&mut consumer.is_inline_busy) {
                consumer.engine_waker.wake_by_ref();
            }
            return Poll::Pending;
        };
        consumer.is_inline_busy = true;
        consumer.driver.execute_commands();
        Poll::Ready(Some(job))
    };
    while let Some(mut job) = poll_fn(poll_next_job).await {
        let started_at = simulation.now();
        let job_result = job.run().await;
        {
            let now = simulation.now();
            let mut consumer = consumer.lock();
            consumer.driver.machine.complete_inline_job(job_result, now - started_at, now);
            consumer.engine_waker.wake_by_ref();
        }
        yield_now().await;
    }
}

/// Counts one engine in [`Simulation::busy_publisher_count`] while set. Cleared on drop.
struct PublisherBusyFlag {
    simulation: Arc<Simulation>,
    is_set: bool,
}

impl PublisherBusyFlag {
    fn set(&mut self, is_set: bool) {
        let was_set = mem::replace(&mut self.is_set, is_set);
        if is_set && !was_set {
            self.simulation.busy_publisher_count.fetch_add(1, SeqCst);
        } else if was_set && !is_set {
            self.simulation.busy_publisher_count.fetch_sub(1, SeqCst);
        }
    }
}

impl Drop for PublisherBusyFlag {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// Spawns a publisher engine, with its own connection, in the simulation.
pub(crate) struct SimulationLauncher(pub Arc<Simulation>);

impl PublishLauncher for SimulationLauncher {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        self.0.clone()
    }

    fn supports_policies(&self) -> bool {
        false
    }

    fn launch(self, engine: PublishEngine, _config: &Config) {
        let simulation = self.0.clone();
        let mut driver =
            Driver::new(engine, SimulatedTransport::new(simulation.clone()), simulation.clone());
        let mut timer = simulation.create_timer();
        let mut busy_flag = PublisherBusyFlag { simulation, is_set: false };
        let task = poll_fn(move |cx| {
            let deadline = driver.poll_once(cx);
            busy_flag.set(deadline.is_some() && !driver.machine.is_finished());
            schedule_next_poll(&driver.machine, deadline, &mut timer, cx)
        });
        self.0.spawn_as(TaskClass::Engine, task);
    }
}
