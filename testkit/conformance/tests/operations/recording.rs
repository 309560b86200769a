//! The global tracing subscriber and metrics recorder. Each test filters for its own entries.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use parking_lot::Mutex;
use std::{io, sync::Once};
use tracing_subscriber::{filter::LevelFilter, prelude::*};

pub static SPANS: Mutex<Vec<SpanData>> = Mutex::new(Vec::new());
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

#[derive(Debug)]
struct MemorySink;

impl SpanExporter for MemorySink {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        SPANS.lock().extend(batch);
        Ok(())
    }
}

impl io::Write for MemorySink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let provider = SdkTracerProvider::builder().with_simple_exporter(MemorySink).build();
        tracing_subscriber::registry()
            .with(LevelFilter::INFO)
            .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("tests")))
            .with(tracing_subscriber::fmt::layer().with_writer(|| MemorySink))
            .init();
        rabbitkit_health::record_metrics().unwrap();
    });
}

/// Returns the levels of the log lines that contain `substring`.
pub fn get_log_levels(substring: &str) -> Vec<String> {
    let log = String::from_utf8_lossy(&LOG.lock()).into_owned();
    let lines = log.lines().filter(|line| line.contains(substring));
    lines.map(|line| line.split_whitespace().nth(1).unwrap().into()).collect()
}
