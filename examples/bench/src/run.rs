//! The child process's side of a run: its messages and its measurements.

use crate::{
    contenders::Job,
    workload::{LATENCY_RUN_RATE, Order, Workload},
};
use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use rabbitkit_bench::read_peak_rss_megabytes;
use serde::{Deserialize, Serialize};
use std::{
    hint::black_box,
    process,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// The parameters and measurements of one run of one contender. Any thread may use it.
pub struct Run {
    pub url: String,
    pub workload: Workload,
    pub messages: u64,
    pub job: Job,
    started: OnceLock<ClockReading>,
    stopped: OnceLock<ClockReading>,
    handled_count: AtomicU64,
    id_sum: AtomicU64,
    /// Indexed by order ID. Empty except in a latency run.
    latencies: Vec<OnceLock<Duration>>,
}

static RUN: OnceLock<Run> = OnceLock::new();
/// How long an idle service runs before it is measured.
const IDLE_WARM_UP: Duration = Duration::from_secs(1);
const IDLE_MEASUREMENT_TIME: Duration = Duration::from_secs(5);

type ClockReading = (Instant, ProcessTime);

/// The measurements of one run.
#[derive(Deserialize, Serialize)]
pub struct Sample {
    pub per_second: f64,
    pub cpu_micros: f64,
    pub peak_megabytes: Option<f64>,
    pub p50_micros: Option<f64>,
    pub p99_micros: Option<f64>,
}

impl Run {
    /// Creates the process's only run.
    pub fn initialize(url: String, workload: Workload, job: Job) -> &'static Self {
        let messages = workload.get_message_count(job);
        let latency_count = if job == Job::Latency { messages } else { 0 };
        let latencies = (0..latency_count).map(|_| OnceLock::new()).collect();
        RUN.get_or_init(|| Self {
            url,
            workload,
            messages,
            job,
            started: OnceLock::new(),
            stopped: OnceLock::new(),
            handled_count: AtomicU64::new(0),
            id_sum: AtomicU64::new(0),
            latencies,
        })
    }

    /// Returns the process's run, for handlers that cannot capture state.
    pub fn current() -> &'static Self {
        RUN.wait()
    }

    pub fn idle(&self) {
        thread::sleep(IDLE_WARM_UP);
        self.start();
        thread::sleep(IDLE_MEASUREMENT_TIME);
        self.stop();
    }

    /// Starts the clock unless it is already running, and returns the start time.
    pub fn start(&self) -> Instant {
        self.started.get_or_init(|| (Instant::now(), ProcessTime::now())).0
    }

    pub fn stop(&self) {
        self.stopped.get_or_init(|| (Instant::now(), ProcessTime::now()));
    }

    pub fn orders(&self) -> impl Iterator<Item = Order> + Send {
        (0..self.messages).map(|id| Order::with_size(id, self.workload.body_bytes))
    }

    /// Returns the orders that caller number `caller` sends, out of `caller_count` callers.
    pub fn orders_for_caller(
        &self,
        caller: u64,
        caller_count: u64,
    ) -> impl Iterator<Item = Order> + Send {
        let id_count = (caller..self.messages).step_by(caller_count as usize);
        id_count.map(|id| Order::with_size(id, self.workload.body_bytes))
    }

    /// Yields each order after sleeping until its due time. Latency is measured from the due time,
    /// not from the publish, which avoids coordinated omission.
    pub fn paced_orders(&self) -> impl Iterator<Item = Order> + Send {
        self.orders().inspect(|order| {
            thread::sleep(self.get_due_time(order).saturating_duration_since(Instant::now()));
        })
    }

    fn get_due_time(&self, order: &Order) -> Instant {
        self.start() + Duration::from_micros(order.id * 1_000_000 / LATENCY_RUN_RATE)
    }

    /// Records and counts `order`, and returns whether it is the last. The clock runs from the
    /// first order to the last.
    pub fn handle_order(&self, order: Order) -> bool {
        self.record_order(&order);
        self.count_completion()
    }

    /// Starts the clock if necessary, and records the latency and the ID of `order`.
    pub fn record_order(&self, order: &Order) {
        self.start();
        if let Some(latency) = self.latencies.get(order.id as usize) {
            latency.get_or_init(|| self.get_due_time(order).elapsed());
        }
        self.id_sum.fetch_add(black_box(order).id, Relaxed);
    }

    /// Counts one completed order. If it is the last, stops the clock and returns `true`.
    pub fn count_completion(&self) -> bool {
        let is_last = self.handled_count.fetch_add(1, Relaxed) + 1 == self.messages;
        if is_last {
            self.stop();
        }
        is_last
    }

    pub fn compute_sample(&self) -> Result<Sample> {
        let (started, stopped) =
            self.started.get().zip(self.stopped.get()).context("the run did not reach its end")?;
        if !matches!(self.job, Job::Publish | Job::Idle) {
            let id_count = if self.workload.body_bytes == 0 { 0 } else { self.messages };
            let actual = (self.handled_count.load(Relaxed), self.id_sum.load(Relaxed));
            let expected = (self.messages, (0..id_count).sum());
            ensure!(
                actual == expected,
                "orders were duplicated or lost: (count, ID sum) is {actual:?}, not {expected:?}"
            );
        }
        let mut latencies: Vec<_> = self.latencies.iter().filter_map(OnceLock::get).collect();
        latencies.sort();
        let percentile = |percent: usize| {
            latencies.get(latencies.len() * percent / 100).map(|latency| to_micros(**latency))
        };
        Ok(Sample {
            per_second: self.messages as f64 / (stopped.0 - started.0).as_secs_f64(),
            cpu_micros: to_micros(stopped.1.duration_since(started.1)) / self.messages as f64,
            peak_megabytes: read_peak_rss_megabytes(process::id()),
            p50_micros: percentile(50),
            p99_micros: percentile(99),
        })
    }
}

fn to_micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
