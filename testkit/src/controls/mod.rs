//! The state and methods that both test brokers share.

#[cfg(feature = "json")]
mod contracts;
mod faults;
mod inspection;
#[cfg(feature = "outbox")]
mod outbox;
mod publishing;
mod stop_condition;

#[cfg(feature = "outbox")]
pub(crate) use outbox::OutboxSettings;
pub(crate) use stop_condition::{NextStep, StopCondition};

use crate::{
    Instance,
    builder::Settings,
    model::{Model, to_wall_time},
    service::{Service, SimulationLauncher},
    settlement_log::SettlementLog,
    simulation::{Chaos, Process, Simulation},
};
use parking_lot::Mutex;
use rabbitkit_core::{
    Error, Handle, Router, Status,
    driver::{EnginePool, PublishClient},
};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, SystemTime},
};

/// The inspection and fault injection methods of a test broker. Both brokers dereference to
/// `Controls`, and none of its methods runs a handler.
///
/// A method that receives an unknown queue or exchange name panics with a [report](Self::report).
/// If a test panics for any other reason, the report is printed when the broker is dropped.
pub struct Controls {
    pub(crate) simulation: Arc<Simulation>,
    pub(crate) service: Service,
    /// The services that `start_instance` has launched, oldest first.
    instances: Vec<Service>,
    settings: Settings,
    settlement_log: Arc<Mutex<SettlementLog>>,
    has_reported: AtomicBool,
}

fn launch_service<M: 'static>(
    simulation: &Arc<Simulation>,
    settings: &Settings,
    settlement_log: Arc<Mutex<SettlementLog>>,
    router: Router<M>,
) -> Result<Service, Error> {
    let process = Process::new(simulation);
    let observed_process = process.clone();
    let router = router.observe(move |settled| {
        if !observed_process.is_killed() {
            settlement_log.lock().record(settled);
        }
    });
    Service::launch(
        simulation,
        process,
        settings.create_broker_options(),
        router,
        settings.chaos_seed.is_none(),
    )
}

impl Controls {
    pub(crate) fn launch<M: 'static>(
        simulation: Arc<Simulation>,
        settings: Settings,
        router: Router<M>,
    ) -> Result<Self, Error> {
        let settlement_log = Arc::<Mutex<SettlementLog>>::default();
        let service = launch_service(&simulation, &settings, settlement_log.clone(), router)?;
        Ok(Self {
            simulation,
            service,
            instances: Vec::new(),
            settings,
            settlement_log,
            has_reported: AtomicBool::new(false),
        })
    }

    /// Replaces the stopped service with a new one that runs `router`.
    pub(crate) fn relaunch<M: 'static>(&mut self, router: Router<M>) -> Result<(), Error> {
        self.service =
            launch_service(&self.simulation, &self.settings, self.settlement_log.clone(), router)?;
        Ok(())
    }

    /// Launches a further service that runs `router`.
    pub(crate) fn launch_instance<M: 'static>(
        &mut self,
        router: Router<M>,
    ) -> Result<Instance, Error> {
        let service =
            launch_service(&self.simulation, &self.settings, self.settlement_log.clone(), router)?;
        let instance = Instance::new(&service);
        self.instances.push(service);
        Ok(instance)
    }

    /// Returns the result of the newest instance's start, or `None` while it is starting.
    pub(crate) fn get_instance_start_result(&self) -> Option<Result<(), Error>> {
        self.instances.last()?.start_result()
    }

    /// Returns the result of the start. Call once [`StopCondition::Started`] is reached. Enables
    /// chaos only now, because a fault could make the start fail.
    pub(crate) fn complete_start(&self) -> Result<(), Error> {
        self.service.start_result().unwrap_or(Ok(()))?;
        if let Some(seed) = self.settings.chaos_seed {
            let chaos = match self.settings.max_latency {
                Some(max_latency) => Chaos::without_faults(seed, max_latency),
                None => Chaos::new(seed),
            };
            self.simulation.with_network(|network| _ = network.chaos.get_or_insert(chaos));
        }
        Ok(())
    }

    /// Returns the handle that stops, pauses and resumes the service. A request takes effect when
    /// the broker next runs.
    pub fn handle(&self) -> Handle {
        self.service.handle.clone()
    }

    /// Returns the live status of the service, which health probes also read.
    pub fn status(&self) -> Status {
        self.service.handle.status()
    }

    /// Creates a `Publisher` of either broker crate, for the code under test. The publisher applies
    /// the router's transforms, as on a real broker, and is subject to the injected faults.
    ///
    /// The publisher has a separate connection, so it outlives a `stop` or a `restart`.
    pub fn publisher<P: From<PublishClient>>(&self) -> P {
        match EnginePool::default()
            .acquire_client(&self.settings.config, SimulationLauncher(self.simulation.clone()))
        {
            Ok(client) => client.with_transforms_of(&self.service.publisher()).into(),
            Err(error) => {
                self.panic_with_report(format_args!("cannot create a publisher: {error}"))
            }
        }
    }

    /// Returns the virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.simulation.elapsed()
    }

    /// Returns the date and time on the virtual clock, which starts at 2030-01-01 00:00 UTC.
    #[doc(alias = "now")]
    pub fn wall_time(&self) -> SystemTime {
        to_wall_time(self.elapsed())
    }

    fn list_services(&self) -> impl Iterator<Item = &Service> {
        self.instances.iter().chain([&self.service])
    }

    /// Runs `operation` on the in-memory RabbitMQ node, for rabbitkit's own tests.
    #[doc(hidden)]
    pub fn with_node<T>(&self, operation: impl FnOnce(&mut Model) -> T) -> T {
        self.simulation.with_network(|network| operation(&mut network.node))
    }

    /// Returns a human-readable report: settlements, queues, bindings, the most recent events and
    /// any chaos seed. The report omits headers and bodies.
    pub fn report(&self) -> String {
        let settlement_log = self.settlement_log.lock().to_string();
        self.simulation.with_network(|network| {
            let chaos = network.chaos.as_ref().map(Chaos::to_string).unwrap_or_default();
            format!("{settlement_log}{}{chaos}", network.node)
        })
    }

    #[track_caller]
    pub(crate) fn panic_with_report(&self, message: fmt::Arguments<'_>) -> ! {
        self.has_reported.store(true, SeqCst);
        panic!("{message}\n\n{}", self.report())
    }
}

impl Drop for Controls {
    fn drop(&mut self) {
        if thread::panicking() && !*self.has_reported.get_mut() {
            eprintln!("\ntest broker report\n{}", self.report());
        }
        self.simulation.drop_tasks();
    }
}

impl fmt::Debug for Controls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report())
    }
}
