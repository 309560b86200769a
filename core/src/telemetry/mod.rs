//! Metrics and tracing spans. Log events are emitted by the modules that they concern.

mod metrics;
#[cfg(feature = "opentelemetry")]
mod propagation;
mod spans;

pub(crate) use self::metrics::{
    PublishMetrics, RouteMetrics, count_inbox_duplicate, register_metric,
};
pub(crate) use spans::{create_process_span, create_publish_span, record_span_error};
