//! The measurement functions that all of rabbitkit's benchmarks share.
//!
//! | Binary | Measures | Needs |
//! |---|---|---|
//! | `rabbitkit-bench`, the default | throughput and latency, against other clients | RabbitMQ |
//! | `features` | the time per message of each pipeline feature | Redis |
//! | `outbox` | the outbox, the inbox and the scheduler, against other outboxes | RabbitMQ, PostgreSQL |
//! | `pipeline` | the pipeline's overhead per message | |
//! | `replay` | the throughput and memory of `rabbitkit dlq replay` | RabbitMQ, the built CLI |
//! | `test_broker` | the throughput of the in-memory broker | |

#![forbid(unsafe_code)]

mod connection;

pub use connection::{ConnectionParameters, connect_amiquip};

use std::{fs, time::Instant};

/// Returns the median of `values`, or `None` if there are none.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// Calls `work` once, and returns the elapsed time in seconds.
pub fn measure_seconds(work: impl FnOnce()) -> f64 {
    let started_at = Instant::now();
    work();
    started_at.elapsed().as_secs_f64()
}

/// Returns the peak resident memory of the running process `pid`, or `None` without Linux's
/// `/proc`. The peak from `getrusage` would include that of the parent process.
pub fn read_peak_rss_megabytes(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// Prints a warning if the benchmark was built without optimizations.
pub fn warn_if_debug_build() {
    if cfg!(debug_assertions) {
        eprintln!("this is a debug build: use --release for meaningful results");
    }
}
