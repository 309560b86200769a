//! Kills two services, PostgreSQL and RabbitMQ many times, and checks that the outbox, the inbox
//! and the scheduler apply every committed event exactly once.
//!
//! ```sh
//! testkit/with-rabbitmq cargo run --release -p rabbitkit-conformance --bin outbox_soak
//! ```
//!
//! The services are child processes, one on each broker crate, and share the database and the
//! queues. `-- --kills 10` is a short run with every kind of kill.

mod async_service;
mod deployment;
mod instance;
mod kills;
mod ledger;
mod report;
mod service;
mod sync_service;
mod workload;

use clap::Parser;
use deployment::Deployment;
use rabbitkit_conformance::soak::Broker;
use std::{process::ExitCode, thread, time::Instant};

/// Fails if an event is lost, applied twice, reordered or published without a commit, if a message
/// is parked or dead-lettered, or if the services do not recover from a kill.
#[derive(Clone, Copy, Parser)]
struct Arguments {
    /// How many times to send SIGKILL.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    kills: u16,
    /// The seed of the kills' order and intervals.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The most transactions that each service's writers start in a second.
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// Print the services' logs.
    #[arg(long)]
    verbose: bool,
    /// Run as a service process.
    #[arg(long, hide = true)]
    service: Option<Broker>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let has_passed = match arguments.service {
        Some(broker) => service::run_service(broker, arguments),
        None => run_soak(arguments),
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_soak(arguments: Arguments) -> bool {
    let started_at = Instant::now();
    let mut deployment = Deployment::start(arguments);
    let mut recoveries = Vec::new();
    for (target, delay) in kills::create_schedule(arguments.kills.into(), arguments.seed) {
        thread::sleep(delay);
        let recovery = kills::kill_and_recover(target, &mut deployment);
        recoveries.push(recovery);
        eprintln!(
            "{:4.0?} {} of {}, {}: {:.1?}",
            started_at.elapsed(),
            recoveries.len(),
            arguments.kills,
            recovery.category,
            recovery.duration
        );
        if recovery.duration.is_none() {
            break;
        }
    }
    let result = deployment.finish();
    println!("{} kills in {:.0?}, seed {}", recoveries.len(), started_at.elapsed(), arguments.seed);
    report::print_report(&result, &recoveries)
}
