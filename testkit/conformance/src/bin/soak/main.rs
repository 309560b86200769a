//! Runs both brokers against a three-node cluster through many faults, and counts what is lost.
//!
//! ```sh
//! testkit/with-rabbitmq cargo run --release -p rabbitkit-conformance --bin soak
//! ```
//!
//! Each broker crate gets a [`Deployment`]: an unordered and an ordered queue, their publishers in
//! this process, and three consumer processes. The deployments share the cluster, and each fault
//! affects both.
//!
//! `-- --messages 8000 --faults 8` is a short run with every kind of fault.

mod consumer;
mod deployment;
mod faults;
mod ledger;
mod memory;
mod producer;
mod report;
mod service;
mod workload;

use clap::Parser;
use deployment::Deployment;
use faults::Fault;
use memory::MemorySamples;
use rabbitkit_conformance::{AsyncDriver, SyncDriver, millis, secs, soak::Broker};
use rabbitkit_testkit::live::Cluster;
use std::{
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};
use workload::{Route, select_phase};

/// RabbitMQ waits three minutes before it repeats an unconfirmed dead-lettering from a retry queue.
const COMPLETION_TIMEOUT: Duration = secs(400);

/// Publishes numbered messages through faults. Fails if a healthy message is lost, dead-lettered or
/// reordered, a poison message is not dead-lettered, or a service stays down.
#[derive(Parser)]
struct Arguments {
    /// How many messages each broker publishes to the unordered route, at least. The ordered route
    /// gets a tenth as many.
    #[arg(long, default_value_t = 200_000, value_parser = 1..=10_000_000)]
    messages: i64,
    /// How many faults to inject.
    #[arg(long, default_value_t = 50, value_parser = 1..=1000)]
    faults: i64,
    /// Run as a consumer process.
    #[arg(long, hide = true)]
    consume: Option<Broker>,
    /// As a consumer process, also consume the ordered route.
    #[arg(long, hide = true)]
    with_ordered_route: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let passed = match arguments.consume {
        Some(broker) if arguments.with_ordered_route => service::run_service(broker, &Route::ALL),
        Some(broker) => service::run_service(broker, &[Route::Unordered]),
        None => run_soak(arguments.messages as usize, arguments.faults as usize),
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_soak(message_count: usize, fault_count: usize) -> bool {
    let started_at = Instant::now();
    let cluster = Cluster::start(3);
    let mut deployments = [
        Deployment::start::<SyncDriver>(Broker::Sync, &cluster, message_count),
        Deployment::start::<AsyncDriver>(Broker::Async, &cluster, message_count),
    ];
    // A quorum queue declared less than 3 s before a `kill -9` can be empty after the restart.
    thread::sleep(secs(3));

    let mut memory = MemorySamples::default();
    let mut recoveries = Vec::new();
    for (round, fault) in Fault::create_schedule(fault_count).enumerate() {
        // Each fault happens early in its own burst. The last burst follows the last fault.
        for deployment in &deployments {
            deployment.start_burst(message_count * (round + 1) / (fault_count + 1));
        }
        thread::sleep(millis(250));
        // The normal messages have raised the prefetch by now.
        let (kind, count) = select_phase(round);
        for deployment in &deployments {
            for route in Route::ALL {
                deployment.enqueue_messages(route, kind, count);
            }
        }
        thread::sleep(millis(150));
        let times = fault.inject(round, &cluster, &mut deployments);
        let elapsed = started_at.elapsed();
        eprintln!(
            "{elapsed:4.0?} {} of {fault_count}, {fault}, {kind:?} messages: {times:.1?}",
            round + 1
        );
        recoveries.push((fault, times));
        if times.contains(&None) {
            break;
        }
        if fault != Fault::Poison(Route::Unordered) {
            memory.record_sample(&deployments);
        }
    }

    deployments.iter().for_each(Deployment::publish_remainder);
    let times = measure_until(COMPLETION_TIMEOUT, &mut deployments, |_, deployment| {
        deployment.is_complete()
    });
    eprintln!("{:4.0?} the last messages: {times:.1?}", started_at.elapsed());
    let results = deployments.map(Deployment::finish);
    report::print_report(&results, &recoveries, &memory, started_at.elapsed())
}

/// Returns how long `condition` takes to hold for each deployment, or `None` if that exceeds
/// `timeout`. Restarts the consumers that exit during the wait, as a supervisor would.
fn measure_until(
    timeout: Duration,
    deployments: &mut [Deployment; 2],
    mut condition: impl FnMut(usize, &Deployment) -> bool,
) -> [Option<Duration>; 2] {
    let started_at = Instant::now();
    let mut times = [None; 2];
    while times.contains(&None) && started_at.elapsed() < timeout {
        thread::sleep(millis(20));
        for (index, (time, deployment)) in times.iter_mut().zip(deployments.iter_mut()).enumerate()
        {
            deployment.restart_exited_consumers();
            *time = time.or_else(|| condition(index, deployment).then(|| started_at.elapsed()));
        }
    }
    times
}
