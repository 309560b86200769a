use crate::{
    AsyncBroker, Router,
    pool::PublisherTask,
    runtime::{TokioRuntime, drive_until},
    signals::SignalGuard,
    transport::LapinTransport,
};
use rabbitkit_core::{
    Config, Error, IntoOutcome, Status,
    driver::{BrokerOptions, ConsumerEngine, Driver, ExecutionMode, PreparedBroker},
};
use std::{fmt, time::Duration};
use tokio::sync::oneshot;

/// Sets up an [`AsyncBroker`].
#[must_use]
pub struct Builder {
    setup: BrokerOptions,
    stops_on_signal: bool,
}

impl Builder {
    pub(crate) fn new(config: Config) -> Self {
        Self { setup: BrokerOptions::new(config), stops_on_signal: false }
    }

    /// How long a stop waits for started handlers and their confirms. The default is 25 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.setup.drain_timeout = timeout;
        self
    }

    /// Drains on SIGTERM or Ctrl-C, and stops at once on a second signal.
    ///
    /// Once no broker is watching, either signal terminates the process, as it does by default; PID 1
    /// exits with 128 plus the signal number. A signal for which the application has a handler of
    /// its own never terminates the process.
    pub fn stop_on_signal(mut self) -> Self {
        self.stops_on_signal = true;
        self
    }

    /// Runs `hook` on a task of its own before connecting. If it fails, panics or takes longer
    /// than `timeout`, starting fails.
    pub fn on_startup<F: Future<Output: IntoOutcome> + Send>(
        mut self,
        timeout: Duration,
        hook: impl FnOnce() -> F + Send + 'static,
    ) -> Self {
        self.setup.startup_hooks.add(timeout, async { hook().await.into_outcome() });
        self
    }

    /// Runs `hook` on a task of its own after the connections have closed. A failure is reported,
    /// and the later hooks still run.
    pub fn on_shutdown<F: Future<Output: IntoOutcome> + Send>(
        mut self,
        timeout: Duration,
        hook: impl FnOnce() -> F + Send + 'static,
    ) -> Self {
        self.setup.shutdown_hooks.add(timeout, async { hook().await.into_outcome() });
        self
    }

    /// The broker's status, available already so that probes can answer during start.
    pub fn status(&self) -> Status {
        self.setup.status.clone()
    }

    /// Connects, declares and subscribes. From then on the broker works on tasks of its own.
    ///
    /// Cancelling this stops, in the background, whatever it had started.
    ///
    /// # Errors
    /// [`Error::Config`] or [`Error::Topology`] for a mistake or a conflict, at once;
    /// [`Error::Hook`]; or [`Error::Connect`] when the start timeout has passed or the login fails.
    pub async fn start(self, router: Router) -> Result<AsyncBroker, Error> {
        let (config, runtime) = (self.setup.config.clone(), TokioRuntime::current()?);
        let PreparedBroker { handle, shutdown_hooks: shutdown, launcher } =
            self.setup.prepare(router, runtime.clone())?;
        let signals =
            self.stops_on_signal.then(|| SignalGuard::subscribe(handle.clone())).transpose()?;
        let (started, has_started) = oneshot::channel();
        let stopped = handle.clone();
        let task = tokio::spawn(async move {
            let _signals = signals;
            let engine =
                launcher.launch(PublisherTask(runtime.clone()), ExecutionMode::Workers).await?;
            let mut driver = Driver::new(engine, LapinTransport::new(&config), runtime);
            if drive_until(&mut driver, ConsumerEngine::get_start_result).await.is_ok() {
                let _ = started.send(driver.machine.publisher());
            }
            let result = drive_until(&mut driver, ConsumerEngine::get_exit_result).await;
            drop(driver);
            result.and(shutdown.run_shutdown(&stopped).await)
        });
        AsyncBroker::start(handle, task, has_started).await
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.setup.config).finish_non_exhaustive()
    }
}
