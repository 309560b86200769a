//! Scenarios that inject faults into a private node or reconfigure it.
//!
//! A node is slow to start, so each module starts one and runs all its scenarios on it
//! concurrently, with both drivers. See [`shared_node`].

#[macro_use]
mod shared_node;

mod alarm;
mod browsing;
mod certificates;
mod consumer_limit;
mod consumer_timeout;
mod oauth;
mod restart;
mod tls;
mod traffic;

/// Added to each asserted deadline, to allow for CPU contention from concurrent scenarios.
const TIMING_TOLERANCE: std::time::Duration = std::time::Duration::from_secs(3);
