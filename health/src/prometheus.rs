//! The process-wide Prometheus recorder behind `/metrics`.

use crate::periodic::PeriodicThread;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use rabbitkit_core::Status;
use std::{io, time::Duration};

/// Upper bounds in seconds, from a fast handler to the default liveness timeout.
const HISTOGRAM_BUCKETS: [f64; 15] = [
    0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0,
];
/// The recorder buffers every histogram sample until `run_upkeep`, even if nothing scrapes it.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Static, because a process has one global recorder.
static RECORDER: Mutex<Option<(PrometheusHandle, PeriodicThread)>> = Mutex::new(None);

/// The error from [`record_metrics`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MetricsError {
    /// Another global recorder is installed, and already receives rabbitkit's metrics.
    #[error("another metrics recorder is installed; serve /metrics from that one")]
    OtherRecorder,
    /// The upkeep thread could not be spawned.
    #[error("cannot start the metrics thread: {0}")]
    Thread(#[from] io::Error),
}

/// Lets `?` work in a `main` that returns rabbitkit's error.
impl From<MetricsError> for rabbitkit_core::Error {
    fn from(error: MetricsError) -> Self {
        Self::System(error.to_string())
    }
}

/// Installs the process-wide Prometheus recorder that `/metrics` renders. Metrics that the
/// application records with the `metrics` crate appear there too.
///
/// Call it before starting a broker or a publisher, because they register their metrics at startup.
/// Later calls have no effect.
#[doc(alias = "Prometheus")]
pub fn record_metrics() -> Result<(), MetricsError> {
    let mut installed = RECORDER.lock();
    if installed.is_none() {
        let recorder = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Prefix("rabbitkit_".into()), &HISTOGRAM_BUCKETS)
            .expect("the buckets are constants")
            .build_recorder();
        let handle = recorder.handle();
        let upkeep_handle = recorder.handle();
        let upkeep = PeriodicThread::start("rabbitkit-metrics", UPKEEP_INTERVAL, move || {
            upkeep_handle.run_upkeep()
        })?;
        metrics::set_global_recorder(recorder).map_err(|_| MetricsError::OtherRecorder)?;
        *installed = Some((handle, upkeep));
    }
    Ok(())
}

pub(crate) fn render_metrics(status: &Status) -> Option<String> {
    let has_started = status.snapshot().publishing.is_some();
    let handle = RECORDER.lock().as_ref()?.0.clone();
    let mut text = handle.render();
    if has_started && !text.contains("rabbitkit_connections") {
        text.push_str("# rabbitkit's metrics are missing: call record_metrics before starting\n");
    }
    Some(text)
}
