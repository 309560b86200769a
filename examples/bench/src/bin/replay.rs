//! Replays dead letters with the `rabbitkit` executable, and compares that with publishing them. It
//! reads the executable's memory from `/proc`.
//!
//! ```text
//! cargo build --release -p rabbitkit-cli
//! testkit/with-rabbitmq cargo run --release --manifest-path examples/bench/Cargo.toml \
//!     --bin replay -- target/release/rabbitkit
//! ```

#![forbid(unsafe_code)]

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use rabbitkit_bench::{read_peak_rss_megabytes, warn_if_debug_build};
use rabbitkit_cli::{Filter, Tool, ToolError};
use rabbitkit_sync::{Bytes, Config, Outgoing, Publisher, Queue, Router};
use rabbitkit_testkit::live::Namespace;
use std::{
    mem,
    ops::ControlFlow,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

/// The benchmark fails if the replay rate divided by the publish rate is below this.
const MIN_RATE_RATIO: f64 = 0.5;
/// The benchmark fails if the peak resident memory of a replay reaches this.
const MAX_MEGABYTES: f64 = 100.0;

/// Measures the throughput and the memory of `rabbitkit dlq replay`
#[derive(Parser)]
struct Options {
    /// The path of the `rabbitkit` executable
    executable: PathBuf,
    /// Dead letters in the queue before each replay
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u32).range(100..))]
    messages: u32,
}

fn main() -> Result<()> {
    let Options { executable, messages: message_count } = Options::parse();
    warn_if_debug_build();
    println!("| Filter | Replayed | Publish, msg/s | Replay, msg/s | Ratio | Peak memory, MB |");
    println!("|---|---:|---:|---:|---:|---:|");
    let mut meets_targets = true;
    for (name, filter, match_count) in [
        ("none", &[][..], message_count),
        ("every second", &["--error", "timed out"], message_count.div_ceil(2)),
        ("one in 100", &["--header", "tenant=7"], (message_count - 7).div_ceil(100)),
    ] {
        let namespace = Namespace::new();
        let config = Config::from_url(&namespace.url())?;
        let tool = Tool::new(config.clone());
        tool.apply(&Router::new().declare(Queue::quorum("orders")).topology()?, |_, _| {})?;

        let publisher = Publisher::connect(config)?;
        let started_at = Instant::now();
        let results = publisher.publish_all((0..message_count).map(build_dead_letter));
        let publish_rate = f64::from(message_count) / started_at.elapsed().as_secs_f64();
        results.into_iter().collect::<Result<(), _>>()?;

        let (elapsed, megabytes) = run_replay(&executable, &namespace.url(), filter)?;
        assert_eq!(tool.depth("orders")?, match_count);
        assert_eq!(tool.depth("orders.dlq")?, message_count - match_count);
        assert_eq!(find_first_out_of_order(&tool)?, None);
        // This is the rate of scanning the queue, so it includes skipped messages.
        let replay_rate = f64::from(message_count) / elapsed.as_secs_f64();
        let ratio = replay_rate / publish_rate;
        print!("| {name} | {match_count} | {publish_rate:.0} | {replay_rate:.0} ");
        println!("| {ratio:.2} | {megabytes:.0} |");
        meets_targets &= ratio >= MIN_RATE_RATIO && megabytes < MAX_MEGABYTES;
    }
    ensure!(
        meets_targets,
        "expected a ratio of at least {MIN_RATE_RATIO} and peak memory below {MAX_MEGABYTES} MB"
    );
    Ok(())
}

/// Returns the position of the first dead letter whose body does not sort after its predecessor's.
fn find_first_out_of_order(tool: &Tool) -> Result<Option<u64>, ToolError> {
    let mut last_body = Bytes::new();
    let mut first_position = None;
    tool.inspect("orders.dlq", &Filter::new(), |position, dead_letter| {
        let previous_body = mem::replace(&mut last_body, dead_letter.message.body().clone());
        if previous_body >= last_body {
            first_position.get_or_insert(position);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(first_position)
}

fn build_dead_letter(index: u32) -> Outgoing {
    let error =
        if index.is_multiple_of(2) { "the bank timed out" } else { "the card was declined" };
    Outgoing::new("", "orders.dlq", format!("{index:0300}"))
        .header("tenant", index % 100)
        .header("x-rabbitkit-retry-count", 3_i64)
        .header("x-rabbitkit-original-exchange", "shop")
        .header("x-rabbitkit-original-routing-key", "order.created")
        .header("x-rabbitkit-original-queue", "orders")
        .header("x-rabbitkit-error-category", "transient")
        .header("x-rabbitkit-error-type", "Error")
        .header("x-rabbitkit-error-message", error)
        .header("x-rabbitkit-first-failed-at", "2026-01-01T00:00:00.000000+00:00")
        .header("x-rabbitkit-last-failed-at", "2026-01-01T00:01:11.000000+00:00")
}

/// Runs `rabbitkit dlq replay`, and returns its run time and its peak resident memory in megabytes.
fn run_replay(executable: &Path, url: &str, filter: &[&str]) -> Result<(Duration, f64)> {
    let mut command = Command::new(executable);
    command.args(["dlq", "replay", "orders.dlq"]).args(filter).env("AMQP_URL", url);
    command.env_remove("RABBITMQ_MANAGEMENT_URL").stdout(Stdio::null()).stderr(Stdio::piped());
    let started_at = Instant::now();
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}", executable.display()))?;
    let mut peak_megabytes = None;
    while child.try_wait()?.is_none() {
        peak_megabytes = read_peak_rss_megabytes(child.id()).or(peak_megabytes);
        thread::sleep(Duration::from_millis(10));
    }
    let elapsed = started_at.elapsed();
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok((elapsed, peak_megabytes.context("cannot read the peak memory from /proc")?))
}
