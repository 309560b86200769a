//! The child process's side of a run: its input, its messages and its result.

use crate::{
    inbox,
    plan::{Case, Measurement, Sizes},
    queue::QUEUE,
    scenario, scheduler,
};
use anyhow::Result;
use clap::ValueEnum;
use rabbitkit_core::{Bytes, Config, Outgoing};
use serde::{Deserialize, Serialize};
use std::{
    env,
    hash::{DefaultHasher, Hasher},
    ops::Range,
    path::PathBuf,
    process,
    sync::LazyLock,
    thread,
    time::Duration,
};
use tokio::runtime::Runtime;

/// The environment variable that passes the [`Run`] to a child process, as JSON.
pub const RUN_VARIABLE: &str = "BENCH_RUN";
/// The number of messages that are prepared at a time when a backlog is stored.
const FILL_BATCH_SIZE: u64 = 1000;

/// Each step has its own process, so that preparing does not count as the contender's memory.
#[derive(Clone, Copy, ValueEnum)]
pub enum Step {
    Prepare,
    Measure,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub case: Case,
    pub sizes: Sizes,
    pub amqp_url: String,
    pub database_url: String,
    pub sqlite_path: PathBuf,
}

/// The result of a run. A figure that the measurement does not produce is `None`.
#[derive(Default, Serialize, Deserialize)]
pub struct Sample {
    pub per_second: Option<f64>,
    pub commits_per_second: Option<f64>,
    pub p50_millis: Option<f64>,
    pub p99_millis: Option<f64>,
    pub cpu_micros: Option<f64>,
    pub peak_megabytes: Option<f64>,
}

impl Sample {
    pub fn record_throughput(&mut self, message_count: u64, elapsed: Duration, cpu: Duration) {
        self.per_second = Some(message_count as f64 / elapsed.as_secs_f64());
        self.cpu_micros = Some(cpu.as_secs_f64() * 1e6 / message_count as f64);
    }

    pub fn record_latencies(&mut self, mut latencies: Vec<Duration>) {
        latencies.sort();
        let get_percentile = |percent: usize| {
            latencies.get(latencies.len() * percent / 100).map(|time| time.as_secs_f64() * 1e3)
        };
        self.p50_millis = get_percentile(50);
        self.p99_millis = get_percentile(99);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    note: String,
}

impl Order {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an order is valid JSON")
    }
}

impl Run {
    /// Returns an order whose JSON is `body_bytes` long. Its text is pseudorandom, because
    /// PostgreSQL would compress a repetitive one to almost nothing.
    pub fn build_order(&self, id: u64) -> Order {
        const FIXED_JSON: &str = r#"{"id":,"note":""}"#;
        let digit_count = id.checked_ilog10().unwrap_or(0) as usize + 1;
        let length = self.case.workload.body_bytes.saturating_sub(FIXED_JSON.len() + digit_count);
        let mut hasher = DefaultHasher::new();
        let mut note = String::with_capacity(length + 8);
        while note.len() < length {
            hasher.write_u64(id);
            note.extend(hasher.finish().to_le_bytes().map(|byte| char::from(b'a' + byte % 26)));
        }
        note.truncate(length);
        Order { id, note }
    }

    pub fn build_message(&self, id: u64) -> Outgoing {
        let body = Bytes::from(self.build_order(id).encode());
        let message = Outgoing::new("", QUEUE, body).content_type("application/json");
        match id.checked_rem(self.case.workload.key_count) {
            Some(key) => message.ordering_key(format!("account-{key}")),
            None => message,
        }
    }

    /// Returns the backlog's order ids, in batches.
    pub fn split_backlog(&self) -> impl Iterator<Item = Range<u64>> {
        let backlog_count = self.case.workload.backlog_count;
        let starts = (0..backlog_count).step_by(FILL_BATCH_SIZE as usize);
        starts.map(move |start| start..backlog_count.min(start + FILL_BATCH_SIZE))
    }

    pub fn build_config(&self) -> Result<Config> {
        Ok(Config::from_url(&self.amqp_url)?)
    }
}

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Runtime::new().expect("cannot start the tokio runtime"));

/// Runs `work` as a task, as a service would, and blocks until it completes.
pub fn run_task<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    RUNTIME.block_on(RUNTIME.spawn(work))?
}

/// Executes `step` of the run in [`RUN_VARIABLE`]. `Measure` prints its sample as JSON.
pub fn execute_step(step: Step) -> Result<()> {
    let run: Run = serde_json::from_str(&env::var(RUN_VARIABLE)?)?;
    let run: &'static Run = Box::leak(Box::new(run));
    thread::spawn(|| {
        let timeout = run.sizes.timeout;
        thread::sleep(Duration::from_secs(timeout));
        eprintln!("the step timed out after {timeout} s; if it is only slow, raise --timeout");
        process::exit(1);
    });
    let mut sample = match (step, run.case.measurement) {
        (Step::Prepare, Measurement::Inbox) => return inbox::prepare(run),
        (Step::Prepare, Measurement::Schedule) => return scheduler::prepare(run),
        (Step::Prepare, _) => return scenario::prepare(run),
        (Step::Measure, Measurement::Inbox) => inbox::measure(run)?,
        (Step::Measure, Measurement::Schedule) => scheduler::measure(run)?,
        (Step::Measure, _) => scenario::measure(run)?,
    };
    if sample.peak_megabytes.is_none() {
        sample.peak_megabytes = rabbitkit_bench::read_peak_rss_megabytes(process::id());
    }
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}
