//! The task that owns the consuming connection.
//!
//! It runs the startup hooks, polls core's [`ConsumerEngine`] until the broker stops, and runs the
//! shutdown hooks. Handlers run on worker tasks, which send their dispositions to this task through
//! core's command queue.

use crate::{
    Publisher, Router,
    publisher_task::PublisherTask,
    runtime::{TokioRuntime, drive_until},
    signals::SignalGuard,
    transport::LapinTransport,
};
use rabbitkit_core::{
    Error, Handle,
    driver::{BrokerOptions, ConsumerEngine, Driver, ExecutionMode, PreparedBroker},
};
use tokio::{sync::oneshot, task::JoinHandle};

/// A handle to the owner task. Dropping it starts the drain.
#[derive(Debug)]
pub(crate) struct OwnerTask {
    handle: Handle,
    task: JoinHandle<Result<(), Error>>,
}

impl OwnerTask {
    /// Spawns the task and waits until every route is subscribed. Also returns the broker's
    /// publisher.
    pub async fn start(
        options: BrokerOptions,
        router: Router,
        stops_on_signal: bool,
    ) -> Result<(Self, Publisher), Error> {
        let config = options.config.clone();
        let runtime = TokioRuntime::current()?;
        let PreparedBroker { handle, shutdown_hooks, launcher } =
            options.prepare(router, runtime.clone())?;
        let signal_guard =
            stops_on_signal.then(|| SignalGuard::subscribe(handle.clone())).transpose()?;
        let (started_sender, started_receiver) = oneshot::channel();
        let task_handle = handle.clone();
        let task = tokio::spawn(async move {
            // Kept until the shutdown hooks have run, so that a second signal can abort them.
            let _signal_guard = signal_guard;
            let publisher_task = PublisherTask::new(runtime.clone());
            let engine = launcher.launch(publisher_task, ExecutionMode::Workers).await?;
            let mut driver = Driver::new(engine, LapinTransport::new(&config), runtime);
            if drive_until(&mut driver, ConsumerEngine::get_start_result).await.is_ok() {
                let _ = started_sender.send(driver.machine.publisher());
            }
            let exit_result = drive_until(&mut driver, ConsumerEngine::get_exit_result).await;
            drop(driver);
            exit_result.and(shutdown_hooks.run_shutdown(&task_handle).await)
        });
        // Created before the first await, so that cancelling this future stops the task.
        let mut owner = Self { handle, task };
        if let Ok(client) = started_receiver.await {
            return Ok((owner, client.into()));
        }
        owner.join().await?;
        Err(Error::System("the broker's task exited before startup completed".into()))
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Waits for the task to exit, and returns the broker's result.
    pub async fn join(&mut self) -> Result<(), Error> {
        // `JoinError` displays as "task 7 was cancelled" or "task 7 panicked".
        (&mut self.task).await.map_err(|error| Error::System(format!("the broker's {error}")))?
    }
}

impl Drop for OwnerTask {
    fn drop(&mut self) {
        self.handle.stop();
    }
}
