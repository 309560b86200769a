//! The test broker that runs on the calling thread and a virtual clock.

use crate::{
    Builder, Controls, Instance,
    controls::{NextStep, StopCondition},
};
use rabbitkit_core::{Error, IntoBody, Outgoing, PublishError, Router, driver::Runtime};
use std::{ops::Deref, time::Duration};

/// Runs a blocking or an async router on an in-memory RabbitMQ, on the calling thread and a
/// virtual clock. Every run is deterministic.
///
/// Each method returns once no task can run without the clock advancing. The clock advances only
/// in [`advance`](Self::advance), [`advance_until_idle`](Self::advance_until_idle) and
/// [`stop`](Self::stop), and while a blocking call waits for a deadline. [`Controls`] has the
/// inspection and fault injection methods.
///
/// Use the broker only on the thread that started it. Dropping the broker terminates the service
/// without a drain.
#[doc(alias("mock", "fake", "in-memory"))]
#[derive(Debug)]
pub struct TestBroker(Controls);

impl Builder<TestBroker> {
    /// Starts `router`, and returns once it is consuming.
    ///
    /// # Panics
    /// If the router fails to start.
    #[track_caller]
    pub fn start<M: 'static>(self, router: Router<M>) -> TestBroker {
        match self.try_start(router) {
            Ok(broker) => broker,
            Err(error) => panic!("the router failed to start: {error}"),
        }
    }

    /// Starts `router`, or returns the error that a real broker would return.
    #[track_caller]
    pub fn try_start<M: 'static>(self, router: Router<M>) -> Result<TestBroker, Error> {
        let broker = TestBroker(self.launch(router, None)?);
        broker.run_until(StopCondition::Started);
        broker.complete_start().map(|()| broker)
    }
}

impl TestBroker {
    /// Starts `router` on an empty broker, and returns once it is consuming.
    ///
    /// # Panics
    /// If the router fails to start.
    #[track_caller]
    pub fn start<M: 'static>(router: Router<M>) -> Self {
        Self::builder().start(router)
    }

    /// Returns a builder that sets the configuration, pre-existing queues or chaos mode.
    pub fn builder() -> Builder<Self> {
        Builder::new()
    }

    /// Publishes `body` as an external client would, and runs the handlers that it triggers.
    ///
    /// # Panics
    /// If the message is unroutable, nacked or invalid.
    #[track_caller]
    pub fn publish(&mut self, exchange: &str, key: &str, body: impl IntoBody) {
        self.publish_all([Outgoing::new(exchange, key, body)]);
    }

    /// Like [`publish`](Self::publish), for the message of a contract.
    #[cfg(feature = "json")]
    #[track_caller]
    pub fn publish_event<T: rabbitkit_core::Contract + serde::Serialize>(&mut self, value: &T) {
        self.publish_all([Outgoing::event(value)]);
    }

    /// Like [`publish`](Self::publish), for messages with properties or for a backlog. Enqueues
    /// all of `messages` before any handler runs.
    #[track_caller]
    pub fn publish_all(&mut self, messages: impl IntoIterator<Item = Outgoing>) {
        self.run();
        self.inject_messages(messages);
        self.run();
    }

    /// Like [`publish`](Self::publish), but returns the error instead of panicking.
    #[track_caller]
    pub fn try_publish(&mut self, message: Outgoing) -> Result<(), PublishError> {
        self.run();
        let result = self.inject_message(message);
        self.run();
        result
    }

    /// Runs the service until no task is ready, without advancing the clock. Call this after
    /// injecting a fault or using the [`handle`](Controls::handle).
    #[track_caller]
    pub fn run(&mut self) {
        self.run_until(StopCondition::Blocked);
    }

    /// Advances the clock by `duration`, running the tasks that each timer wakes in order.
    #[track_caller]
    pub fn advance(&mut self, duration: Duration) {
        self.run_until(self.create_time_condition(duration));
    }

    /// Advances the clock until no handler is running, no retry or delayed message is pending, and
    /// lost connections have recovered. With an outbox, it also waits for the committed rows, but not
    /// for messages that are scheduled for later.
    ///
    /// # Panics
    /// If the service never becomes idle.
    #[track_caller]
    pub fn advance_until_idle(&mut self) {
        self.run_until(StopCondition::Idle);
    }

    /// Drains and stops the service, advancing the clock as needed. The queues are kept.
    #[doc(alias = "graceful shutdown")]
    #[track_caller]
    pub fn stop(&mut self) -> Result<(), Error> {
        self.handle().stop();
        self.run_until(StopCondition::Stopped);
        self.service.stop_result().unwrap_or(Ok(()))
    }

    /// Stops the service and starts `router` on the same queues, as a deployment does. Returns the
    /// result of the start; to check the result of the stop, call [`stop`](Self::stop) first.
    #[track_caller]
    pub fn restart<M: 'static>(&mut self, router: Router<M>) -> Result<(), Error> {
        let _ = self.stop();
        self.0.relaunch(router)?;
        self.run_until(StopCondition::Started);
        self.complete_start()
    }

    /// Starts a further instance of a service on the same queues, and returns once it is consuming.
    /// [`settlements`](Controls::settlements) covers all instances, whereas `stop`, `restart`,
    /// `crash`, `handle` and `status` apply to the first.
    ///
    /// # Panics
    /// If the router fails to start.
    #[track_caller]
    pub fn start_instance<M: 'static>(&mut self, router: Router<M>) -> Instance {
        match self.try_start_instance(router) {
            Ok(instance) => instance,
            Err(error) => {
                self.panic_with_report(format_args!("the router failed to start: {error}"))
            }
        }
    }

    /// Like [`start_instance`](Self::start_instance), but returns the error instead of panicking.
    #[track_caller]
    pub fn try_start_instance<M: 'static>(&mut self, router: Router<M>) -> Result<Instance, Error> {
        let instance = self.0.launch_instance(router)?;
        self.run_until(StopCondition::InstanceStarted);
        self.get_instance_start_result().unwrap_or(Ok(())).map(|()| instance)
    }

    /// Runs `future` to completion while driving the broker. Use this with an async
    /// [`publisher`](Controls::publisher).
    pub fn block_on<T>(&mut self, future: impl Future<Output = T>) -> T {
        <dyn Runtime>::block_on(&*self.simulation, future)
    }

    #[track_caller]
    fn run_until(&self, condition: StopCondition) {
        let mut jump_budget = None;
        self.simulation.reset_poll_count();
        loop {
            self.simulation.run_until_blocked();
            match self.decide_next_step(condition, &mut jump_budget) {
                NextStep::Done => return,
                NextStep::JumpTo(time) => self.simulation.jump_to(time),
                NextStep::AwaitHandlers => self.panic_stalled(
                    "a delivery waits for something other than the broker or its clock; settle its \
                     `Acker` first or, for tokio's timers and I/O, use `AsyncTestBroker`",
                ),
            }
        }
    }
}

impl Deref for TestBroker {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.0
    }
}
