//! The parts of a service process that do not depend on the broker crate.

use crate::{
    Arguments, async_service, sync_service,
    workload::{DomainEvent, EventKind},
};
use rabbitkit_conformance::{
    soak::{Broker, write_event},
    *,
};
use rabbitkit_core::ScheduleId;
use serde::{Deserialize, Serialize};
use std::{
    env, io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, SystemTime},
};
use tracing_subscriber::{filter::Targets, prelude::*};

const WRITER_COUNT: u32 = 2;
pub const HANDLER_CONCURRENCY: usize = 2;

static ARE_WRITERS_STOPPED: AtomicBool = AtomicBool::new(false);

pub type ServiceResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The id and token of the last event that a writer has scheduled and committed.
pub type LastScheduled = Option<(ScheduleId, String)>;

/// One line of a service's standard output.
#[derive(Serialize, Deserialize)]
pub enum ServiceEvent {
    Started,
    RelayChanged {
        is_active: bool,
    },
    /// The probe queue's handler has received an ordered event that was created at this time.
    Received(SystemTime),
    RolledBack {
        event_count: usize,
    },
    WritersStopped,
}

/// Runs until the end of standard input, and returns whether the stop was clean.
pub fn run_service(broker: Broker, arguments: Arguments) -> bool {
    if arguments.verbose {
        let filter = Targets::new().with_target("rabbitkit", tracing::Level::INFO);
        let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr);
        tracing_subscriber::registry().with(filter).with(layer).init();
    }
    let database_url = env::var("DATABASE_URL").expect("the parent process sets DATABASE_URL");
    let write_interval = secs(WRITER_COUNT.into()) / arguments.rate;
    let result = match broker {
        Broker::Sync => sync_service::run_service(&database_url, write_interval),
        Broker::Async => {
            AsyncDriver::block_on(async_service::run_service(&database_url, write_interval))
        }
    };
    result.inspect_err(|error| eprintln!("{} service: {error}", broker.name())).is_ok()
}

/// Starts the writer threads, which call `run_transaction` until a line arrives on standard input.
/// The end of standard input stops the broker.
pub fn start_writers(
    handle: Handle,
    write_interval: Duration,
    run_transaction: impl Fn(&mut LastScheduled) -> ServiceResult + Clone + Send + 'static,
) {
    let writers = Vec::from_iter((0..WRITER_COUNT).map(|_| {
        let run_transaction = run_transaction.clone();
        thread::spawn(move || run_writer(write_interval, run_transaction))
    }));
    let status = handle.status();
    thread::spawn(move || report_relay_changes(&status));
    thread::spawn(move || {
        let _ = write_event(&ServiceEvent::Started);
        let mut lines = io::stdin().lines();
        lines.next();
        ARE_WRITERS_STOPPED.store(true, Relaxed);
        if writers.into_iter().all(|writer| writer.join().is_ok()) {
            let _ = write_event(&ServiceEvent::WritersStopped);
        }
        lines.next();
        handle.stop();
    });
}

fn run_writer(interval: Duration, run_transaction: impl Fn(&mut LastScheduled) -> ServiceResult) {
    let mut last_scheduled = None;
    while !ARE_WRITERS_STOPPED.load(Relaxed) {
        // The `events` table shows whether a transaction that returned an error has committed.
        if let Err(error) = run_transaction(&mut last_scheduled) {
            tracing::info!(target: "rabbitkit_soak", "a writer's transaction failed: {error}");
        }
        thread::sleep(interval);
    }
}

fn report_relay_changes(status: &Status) {
    let mut was_active = false;
    loop {
        let is_active = status.snapshot().outbox.is_some_and(|outbox| outbox.is_active);
        if is_active != was_active {
            let _ = write_event(&ServiceEvent::RelayChanged { is_active });
            was_active = is_active;
        }
        thread::sleep(millis(20));
    }
}

pub fn report_receipt(Json(event): Json<DomainEvent>) -> HandlerFuture {
    let result = match event.kind {
        EventKind::Ordered { .. } => write_event(&ServiceEvent::Received(event.created_at)),
        _ => Ok(()),
    };
    finish_now(result.map_err(Failure::from))
}
