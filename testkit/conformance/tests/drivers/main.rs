//! Tests of the two broker crates' threads, tasks and signals, and of interoperability with pika.

mod backlog;
mod cancellation;
mod dropping;
mod hooks;
mod interop;
mod owner;
mod pika;
mod processes;
mod runtimes;
mod signatures;
mod subprocess;

use rabbitkit_conformance::secs;
use std::time::Duration;

/// Longer than any test waits, so a timeout with this value never expires.
const LONG_TIMEOUT: Duration = secs(3600);
