//! Configures and launches a test broker.

use crate::{
    Controls,
    model::{Model, RabbitMqVersion},
    simulation::{ExternalClock, Simulation},
};
use rabbitkit_core::{
    Blocking, Config, Declaration, Declare, Error, QueueSpec, Router, Topology,
    driver::{BrokerOptions, Command, Generation, Method},
};
use std::{fmt, marker::PhantomData, time::Duration};

/// Configures a test broker of type `B`. Created by
/// [`TestBroker::builder`](crate::TestBroker::builder).
#[must_use]
pub struct Builder<B> {
    pub(crate) settings: Settings,
    version: RabbitMqVersion,
    consumer_timeout: Option<Duration>,
    consumer_timeout_check_interval: Option<Duration>,
    missing_exchange_types: Vec<String>,
    existing: Router<Blocking>,
    broker: PhantomData<fn() -> B>,
}

pub(crate) struct Settings {
    pub config: Config,
    pub drain_timeout: Option<Duration>,
    pub chaos_seed: Option<u64>,
    /// If set, chaos injects latency up to this value and no faults.
    pub max_latency: Option<Duration>,
    #[cfg(feature = "outbox")]
    pub outbox: Option<crate::controls::OutboxSettings>,
}

impl Settings {
    pub fn create_broker_options(&self) -> BrokerOptions {
        let mut options = BrokerOptions::new(self.config.clone());
        options.drain_timeout = self.drain_timeout.unwrap_or(options.drain_timeout);
        #[cfg(feature = "outbox")]
        if let Some(outbox) = &self.outbox {
            (outbox.attach_relay)(&mut options);
        }
        options
    }
}

impl<B> Builder<B> {
    pub(crate) fn new() -> Self {
        let config = Config::from_url("amqp://in-memory").expect("the URL is valid");
        let settings = Settings {
            config,
            drain_timeout: None,
            chaos_seed: None,
            max_latency: None,
            #[cfg(feature = "outbox")]
            outbox: None,
        };
        Self {
            settings,
            version: RabbitMqVersion::default(),
            consumer_timeout: None,
            consumer_timeout_check_interval: None,
            missing_exchange_types: Vec::new(),
            existing: Router::new(),
            broker: PhantomData,
        }
    }

    /// Applies `configure` to the configuration, to set timeouts, limits or the topology mode. The
    /// test broker never connects to the configured hosts.
    pub fn config(mut self, configure: impl FnOnce(Config) -> Config) -> Self {
        self.settings.config = configure(self.settings.config);
        self
    }

    /// Sets the maximum duration of a graceful shutdown. The default matches the real brokers.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = Some(timeout);
        self
    }

    /// Selects the RabbitMQ release to model. The default is 4.2.
    pub fn rabbitmq_version(mut self, version: RabbitMqVersion) -> Self {
        self.version = version;
        self
    }

    /// Sets the server's `consumer_timeout`, which applies to queues without their own. The default
    /// is 30 minutes.
    pub fn consumer_timeout(mut self, timeout: Duration) -> Self {
        self.consumer_timeout = Some(timeout);
        self
    }

    /// Sets how often RabbitMQ 4.2 checks the consumer timeout (`channel_tick_interval`). The
    /// default is one minute. RabbitMQ 4.3 enforces each timeout at its deadline.
    pub fn consumer_timeout_check_interval(mut self, interval: Duration) -> Self {
        self.consumer_timeout_check_interval = Some(interval);
        self
    }

    /// Models a broker without the plugin that provides `exchange_type`, such as
    /// `x-consistent-hash`: declaring an exchange of that type fails.
    pub fn without_exchange_type(mut self, exchange_type: impl Into<String>) -> Self {
        self.missing_exchange_types.push(exchange_type.into());
        self
    }

    /// Declares `item`, a queue or an exchange, before the router starts, as another service would.
    pub fn existing(mut self, item: impl Declare) -> Self {
        self.existing = self.existing.declare(item);
        self
    }

    /// Injects latency and random faults once the router has started: reset and silent connections,
    /// outages, closed channels, memory alarms, nacks, lost confirms and lost acks. A run is
    /// deterministic for a given `seed`, and a failing test prints the seed.
    ///
    /// With chaos, operations take virtual time, so call `advance_until_idle` before asserting.
    /// The interval between faults grows during the run, so every workload completes.
    #[doc(alias = "fault injection")]
    pub fn chaos(mut self, seed: u64) -> Self {
        self.settings.chaos_seed = Some(seed);
        self
    }

    /// Like [`chaos`](Self::chaos) without the faults: once the router has started, each frame is
    /// delayed by 25% to 100% of `max_latency`.
    pub fn latency(mut self, seed: u64, max_latency: Duration) -> Self {
        self.settings.max_latency = Some(max_latency);
        self.chaos(seed)
    }

    /// Creates the simulation and spawns the service for `router`, which has not connected yet.
    pub(crate) fn launch<M: 'static>(
        self,
        router: Router<M>,
        external_clock: Option<ExternalClock>,
    ) -> Result<Controls, Error> {
        let mut node = Model::with_version(self.version);
        if let Some(timeout) = self.consumer_timeout {
            node.set_consumer_timeout(timeout);
        }
        if let Some(interval) = self.consumer_timeout_check_interval {
            node.set_consumer_timeout_check_interval(interval);
        }
        for exchange_type in &self.missing_exchange_types {
            node.remove_exchange_type(exchange_type);
        }
        let simulation =
            Simulation::new(self.settings.chaos_seed.unwrap_or(0), external_clock, node);
        #[cfg(feature = "outbox")]
        if let Some(outbox) = &self.settings.outbox {
            outbox.database.attach(&simulation)?;
        }
        let existing = self.existing.topology()?;
        simulation.with_network(|network| declare_topology(&mut network.node, existing))?;
        Controls::launch(simulation, self.settings, router)
    }
}

fn declare_topology(node: &mut Model, topology: Topology) -> Result<(), Error> {
    if topology.declarations.is_empty() {
        return Ok(());
    }
    let client_id = node.add_client();
    let mut generations = Generation::default();
    node.execute(client_id, Command::Connect { connection: generations.advance(), host_index: 0 });
    let channel = generations.advance();
    let methods = topology.declarations.into_iter().map(|declaration| match declaration {
        Declaration::Exchange(spec) => Method::DeclareExchange(spec),
        Declaration::ExistingExchange(name) => Method::DeclareExchangePassive(name),
        Declaration::Queue(spec) => Method::DeclareQueue(spec),
        Declaration::ExistingQueue(name) => Method::DeclareQueuePassive(name),
        Declaration::DeadLetterQueue(name) => {
            Method::DeclareQueue(QueueSpec::for_dead_letters(name, 4))
        }
        Declaration::Binding(spec) => Method::Bind(spec),
    });
    for method in [Method::OpenChannel].into_iter().chain(methods) {
        node.execute(client_id, Command::SendMethod { channel, method });
    }
    node.execute(client_id, Command::Close);
    match node.errors().next() {
        Some(cause) => {
            Err(Error::System(format!("cannot declare an item passed to `existing`: {cause}")))
        }
        None => Ok(()),
    }
}

impl<B> fmt::Debug for Builder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("chaos", &self.settings.chaos_seed).finish_non_exhaustive()
    }
}
