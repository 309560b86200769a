//! The pipeline's overhead per message: five middleware and three extractors, with no decoding and
//! no I/O.
//!
//! ```text
//! cargo run --release --manifest-path examples/bench/Cargo.toml --bin pipeline
//! ```

#![forbid(unsafe_code)]

#[path = "../../../../testkit/conformance/tests/allocations/pipeline_fixture.rs"]
mod pipeline_fixture;

use clap::{Parser, value_parser};
use pipeline_fixture::{PipelineFixture, WINDOW_SIZE};
use rabbitkit_bench::{measure_seconds, median, warn_if_debug_build};

/// Measures the pipeline's overhead per message
#[derive(Parser)]
struct Options {
    /// Windows of 256 messages to time; the median is reported
    #[arg(long, default_value_t = 4000, value_parser = value_parser!(u32).range(1..))]
    windows: u32,
}

fn main() {
    let window_count = Options::parse().windows;
    warn_if_debug_build();
    let mut fixture = PipelineFixture::new();
    let mut window_seconds = Vec::new();
    for _ in 0..window_count {
        fixture.run_window(|run_handlers| window_seconds.push(measure_seconds(run_handlers)));
    }
    let nanos = median(window_seconds).expect("--windows is at least 1") * 1e9 / WINDOW_SIZE as f64;
    println!("{nanos:.0} ns per message, the median of {window_count} windows");
}
