//! Compares clients on one RabbitMQ node: interleaved, and each run in a dedicated process.
//!
//! ```text
//! testkit/with-rabbitmq cargo run --release --manifest-path examples/bench/Cargo.toml -- [FILTER]...
//! ```

#![forbid(unsafe_code)]

mod baselines;
mod broker;
mod chart;
mod contenders;
mod harness;
mod matrix;
mod rabbitkit;
mod report;
mod run;
mod workload;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use contenders::{CONTENDERS, Contender};
use run::Run;
use std::{env, fs, path::PathBuf, process, thread, time::Duration};
use workload::Workload;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// Run only contenders whose name contains one of these, such as `consume` or `lapin`
    filters: Vec<String>,
    /// Compare default settings with a raw loop over many workloads; the filters select workloads
    #[arg(long, conflicts_with_all = ["Workload", "chart"])]
    wide: bool,
    /// Runs of each contender; the median is reported
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Draw the rates into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[command(flatten)]
    workload: Workload,
    /// Run this contender once, with the workload in BENCH_WORKLOAD
    #[arg(long, hide = true)]
    child: Option<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let url = env::var("AMQP_URL")
        .context("AMQP_URL is not set: run this under testkit/with-rabbitmq")?;
    if let Some(id) = &options.child {
        return run_contender(Contender::find(id)?, url);
    }
    rabbitkit_bench::warn_if_debug_build();
    if options.wide {
        matrix::compare_workloads(&options.filters, options.rounds)
    } else {
        compare_contenders(&options)
    }
}

fn compare_contenders(Options { filters, rounds, workload, chart, .. }: &Options) -> Result<()> {
    let contenders = if filters.is_empty() {
        CONTENDERS.iter().filter(|contender| contender.job.is_headline()).collect()
    } else {
        filter_by_name(CONTENDERS, Contender::id, filters)?
    };
    let results = harness::run_rounds(&contenders, workload, *rounds)?;
    println!("{workload}; medians of {rounds}");
    report::print_results(&results);
    if let Some(path) = chart {
        fs::write(path, chart::render_svg(&results)).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

/// Returns the items whose name contains one of `filters`. Fails if a filter matches no item.
fn filter_by_name<'a, T>(
    items: &'a [T],
    name: fn(&T) -> String,
    filters: &[String],
) -> Result<Vec<&'a T>> {
    let matches =
        |item, filter: &String| name(item).to_lowercase().contains(&filter.to_lowercase());
    for filter in filters {
        let known_names: Vec<_> = items.iter().map(name).collect();
        let has_match = items.iter().any(|item| matches(item, filter));
        ensure!(has_match, "{filter:?} matches none of: {}", known_names.join("; "));
    }
    let is_selected =
        |item: &&'a T| filters.is_empty() || filters.iter().any(|filter| matches(item, filter));
    Ok(items.iter().filter(is_selected).collect())
}

fn run_contender(contender: &Contender, url: String) -> Result<()> {
    let workload: Workload = serde_json::from_str(&env::var(harness::WORKLOAD_VARIABLE)?)?;
    let timeout = workload.timeout;
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(timeout));
        eprintln!("the run timed out after {timeout} s; if it is only slow, raise --timeout");
        process::exit(1);
    });
    let run = Run::initialize(url, workload, contender.job);
    (contender.run)(run)?;
    println!("{}", serde_json::to_string(&run.compute_sample()?)?);
    Ok(())
}
