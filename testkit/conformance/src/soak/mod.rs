//! The child processes and report formats that the `soak` and `outbox_soak` programs share.

mod process;

pub use process::{ServiceProcess, write_event};

use std::time::Duration;

/// The broker crate that a service process runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Broker {
    /// `rabbitkit-sync`.
    Sync,
    /// `rabbitkit-async`.
    Async,
}

impl Broker {
    /// Returns the name that is used on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sync => "sync",
            Self::Async => "async",
        }
    }
}

/// Formats recovery times as a table cell. `None` means that a recovery timed out.
pub fn format_median_and_max(times: Option<Vec<Duration>>) -> String {
    let Some(mut times) = times else { return "never".into() };
    times.sort();
    let median_and_max = times.get(times.len() / 2).zip(times.last());
    median_and_max.map_or("".into(), |(median, longest)| {
        format!("{:.1} / {:.1} s", median.as_secs_f64(), longest.as_secs_f64())
    })
}
