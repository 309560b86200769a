//! Measures the outbox, the inbox and the scheduler, interleaved with other implementations.
//!
//! ```text
//! testkit/with-rabbitmq testkit/conformance/postgres with --fsync \
//!     cargo run --release --manifest-path examples/bench/Cargo.toml \
//!     --no-default-features --features outbox-peers --bin outbox -- [MEASUREMENT]...
//! ```
//!
//! Without the feature `outbox-peers`, cf-modkit-db and outbox-core are omitted.

#![forbid(unsafe_code)]

mod harness;
mod inbox;
mod plan;
mod queue;
mod relays;
mod report;
mod run;
mod scenario;
mod scheduler;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use plan::{Contender, Measurement, Sizes};
use std::time::Instant;

/// Measures the outbox, the inbox and the scheduler. Needs AMQP_URL and DATABASE_URL.
#[derive(Parser)]
struct Options {
    /// Run only these measurements
    measurements: Vec<Measurement>,
    /// Run only these contenders, separated by commas
    #[arg(long, short, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Runs of each contender [default: 3 for drain, latency and inbox, otherwise 1]
    #[arg(long, short, value_parser = value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    #[command(flatten)]
    sizes: Sizes,
    /// Execute this step of the run in BENCH_RUN
    #[arg(long, hide = true)]
    child: Option<run::Step>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(step) = options.child {
        return run::execute_step(step);
    }
    rabbitkit_bench::warn_if_debug_build();
    if !cfg!(feature = "outbox-peers") {
        eprintln!("cf-modkit-db and outbox-core are omitted: they need --features outbox-peers");
    }
    let mut cases = plan::list_cases(&options.sizes);
    cases.retain(|case| {
        is_selected(&options.measurements, &case.measurement)
            && is_selected(&options.contenders, &case.contender)
    });
    ensure!(!cases.is_empty(), "none of these contenders takes part in these measurements");

    let started_at = Instant::now();
    let results = harness::run_rounds(cases, &options.sizes, options.rounds)?;
    report::print_results(&results);
    eprintln!("finished in {:.0?}", started_at.elapsed());
    let failure_count: usize = results.iter().map(|result| result.count_failures()).sum();
    ensure!(failure_count == 0, "{failure_count} runs failed, and are not in the medians");
    Ok(())
}

/// An empty `selection` selects everything.
fn is_selected<T: PartialEq>(selection: &[T], item: &T) -> bool {
    selection.is_empty() || selection.contains(item)
}
