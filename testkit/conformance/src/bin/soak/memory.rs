//! Resident memory over time.

use crate::deployment::Deployment;
use std::process::{self, Command};

/// RSS in KiB after each fault: each deployment's long-lived consumer, then this process, which
/// runs the publishers.
#[derive(Default)]
pub struct MemorySamples(pub Vec<[Option<u64>; 3]>);

impl MemorySamples {
    pub fn record_sample(&mut self, [first, second]: &[Deployment; 2]) {
        self.0.push(
            [first.long_lived_consumer.id(), second.long_lived_consumer.id(), process::id()]
                .map(read_rss_kib),
        );
    }
}

fn read_rss_kib(pid: u32) -> Option<u64> {
    let output = Command::new("ps").args(["-o", "rss=", "-p", &pid.to_string()]).output();
    str::from_utf8(&output.ok()?.stdout).ok()?.trim().parse().ok()
}
