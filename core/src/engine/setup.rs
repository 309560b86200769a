//! Builds a [`ConsumerEngine`] from a broker's options and its router, for every driver.

use super::{ConsumerEngine, Handle, Hooks, route_factory::RouteFactory};
#[cfg(feature = "outbox")]
use crate::outbox::{Database, Outbox, RelayAttachment, attach_relay};
use crate::{
    Config, Error, Phase, Router, Status,
    command_queue::CommandQueue,
    limits::MAX_TIMEOUT,
    pipeline::BuiltRouter,
    publish::{EnginePool, PublishLauncher, StartRelay},
    runtime::Runtime,
};
use std::{any::TypeId, sync::Arc, time::Duration};

/// The options that a broker's builder collects.
#[non_exhaustive]
pub struct BrokerOptions {
    /// The connection settings.
    pub config: Config,
    /// The timeout of a graceful shutdown. The default of 25 s is within Kubernetes' default
    /// termination grace period of 30 s.
    pub drain_timeout: Duration,
    /// Created before the broker, so that probes can respond during startup.
    pub status: Status,
    /// Run before connecting.
    pub startup_hooks: Hooks,
    /// Run after disconnecting, if the startup hooks succeeded.
    pub shutdown_hooks: Hooks,
    #[cfg(feature = "outbox")]
    relay: Option<RelayAttachment>,
}

/// Where handlers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutionMode {
    /// On workers started through [`Runtime::spawn_workers`].
    Workers,
    /// Through [`ConsumerEngine::next_inline_job`] if every route has concurrency 1 and none can
    /// wait. Otherwise, and from the first route change that requires it, on workers.
    InlineIfPossible,
}

/// A broker whose configuration and router are validated, and which has not connected yet.
pub struct PreparedBroker {
    /// Usable immediately: an early stop takes effect as soon as the engine runs.
    pub handle: Handle,
    /// Run these with [`Hooks::run_shutdown`] after the engine has stopped or failed to start.
    pub shutdown_hooks: Hooks,
    /// Runs the startup hooks and creates the engine, with [`EngineLauncher::launch`].
    pub launcher: EngineLauncher,
}

/// Runs the startup hooks and creates the [`ConsumerEngine`].
pub struct EngineLauncher {
    config: Config,
    built_router: BuiltRouter,
    startup_hooks: Hooks,
    handle: Handle,
    start_relay: Option<StartRelay>,
}

impl BrokerOptions {
    /// Returns the default options for `config`.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            drain_timeout: Duration::from_secs(25),
            status: Status::default(),
            startup_hooks: Hooks::default(),
            shutdown_hooks: Hooks::default(),
            #[cfg(feature = "outbox")]
            relay: None,
        }
    }

    /// Runs the relay of `outbox` in the broker, and adds `outbox` to the router's state.
    #[cfg(feature = "outbox")]
    pub fn set_outbox<M: 'static, D: Database>(&mut self, outbox: Outbox<M, D>) {
        self.relay = Some(attach_relay(outbox));
    }

    /// Adds the outbox, if there is one, to `router` and to the shutdown hooks.
    #[cfg(feature = "outbox")]
    fn attach_outbox<M: 'static>(&mut self, router: &mut Router<M>) -> Option<StartRelay> {
        let RelayAttachment { state, start, stop } = self.relay.take()?;
        router.add_default_state(state);
        self.shutdown_hooks.stop_relay = Some(stop);
        Some(start)
    }

    #[cfg(not(feature = "outbox"))]
    fn attach_outbox<M>(&mut self, _router: &mut Router<M>) -> Option<StartRelay> {
        None
    }

    /// Validates the configuration and builds the router. Performs no I/O and spawns nothing.
    pub fn prepare<M: 'static>(
        mut self,
        mut router: Router<M>,
        runtime: Arc<dyn Runtime>,
    ) -> Result<PreparedBroker, Error> {
        let start_relay = self.attach_outbox(&mut router);
        let Self { config, drain_timeout, status, startup_hooks, shutdown_hooks, .. } = self;
        let built_router =
            config.validate().map_err(Error::from).and_then(|()| Ok(router.build()?));
        let built_router = built_router.inspect_err(|_| status.advance_phase(Phase::Stopped))?;
        let drain_timeout = drain_timeout.min(MAX_TIMEOUT);
        let handle = Handle {
            command_queue: CommandQueue::new(),
            runtime,
            status,
            drain_timeout,
            start_timeout: config.start_timeout,
            router_mode: TypeId::of::<M>(),
            stop_state: Arc::default(),
        };
        let launcher = EngineLauncher {
            config,
            built_router,
            startup_hooks,
            handle: handle.clone(),
            start_relay,
        };
        Ok(PreparedBroker { handle, shutdown_hooks, launcher })
    }
}

impl EngineLauncher {
    /// Runs the startup hooks, starts the publishing connection through `publisher_launcher`,
    /// and returns the engine for the driver to poll.
    pub async fn launch(
        self,
        publisher_launcher: impl PublishLauncher,
        execution_mode: ExecutionMode,
    ) -> Result<ConsumerEngine, Error> {
        let Self { config, mut built_router, startup_hooks, handle, start_relay } = self;
        startup_hooks
            .run_startup(&handle)
            .await
            .inspect_err(|_| handle.status.advance_phase(Phase::Stopped))?;

        let publisher = EnginePool::default().acquire_client(&config, publisher_launcher)?;
        if let Some(start_relay) = start_relay {
            let relay_publisher = publisher.with_transforms(built_router.transforms.clone());
            start_relay(&relay_publisher, handle.status());
        }
        let route_factory = RouteFactory {
            handle,
            scope: std::mem::take(&mut built_router.scope),
            internal_publisher: publisher.create_sibling(),
            publisher,
            io_timeout: config.io_timeout,
            service_routes: Arc::default(),
            next_subscription_id: 0,
        };
        Ok(ConsumerEngine::new(&config, built_router, route_factory, execution_mode))
    }
}
