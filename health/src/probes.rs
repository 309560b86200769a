//! The probe endpoints, independent of any HTTP server.

use crate::{Report, checks::LivenessTimeouts};
use http::{HeaderValue, Response, StatusCode, header};
use rabbitkit_core::Status;
use serde_json::Value;
use std::time::{Duration, Instant};

/// Runs the health checks on a [`Status`], and formats the result as HTTP responses. Any thread may
/// use it, and no method waits for the broker.
///
/// Every function that accepts `Probes` also accepts a `Status`. An axum handler can return the
/// responses unchanged.
#[doc(alias = "liveness", alias = "readiness", alias = "health check", alias = "Kubernetes")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Probes {
    status: Status,
    timeouts: LivenessTimeouts,
}

impl Probes {
    /// The paths that [`answer`](Self::answer) serves.
    pub const PATHS: [&str; 4] = ["/livez", "/readyz", "/healthz", "/metrics"];

    /// Creates probes with the default liveness timeouts.
    pub fn new(status: Status) -> Self {
        Self { status, timeouts: LivenessTimeouts::default() }
    }

    /// Sets how long one handler may run before it counts as wedged (hung). The default is
    /// 5 minutes.
    pub fn handler_wedged_after(mut self, timeout: Duration) -> Self {
        self.timeouts.handler = timeout;
        self
    }

    /// Sets how long a connection's event loop may go unpolled before it counts as wedged (hung).
    /// The default is 5 minutes. Keep it well above `io_timeout`, which a blocking call may take.
    pub fn loop_wedged_after(mut self, timeout: Duration) -> Self {
        self.timeouts.event_loop = timeout;
        self
    }

    /// Runs the health checks on the current status.
    pub fn report(&self) -> Report {
        Report::new(self.status.snapshot(), self.timeouts, Instant::now())
    }

    /// Returns the response to a `GET` of `path`, which is 404 unless it is in
    /// [`PATHS`](Self::PATHS).
    pub fn answer(&self, path: &str) -> Response<String> {
        match path.trim_end_matches('/') {
            "/livez" => build_json_response(self.report().serialize_liveness()),
            "/readyz" => build_json_response(self.report().serialize_readiness()),
            "/healthz" => build_json_response(self.report().serialize_details()),
            "/metrics" => {
                #[cfg(feature = "prometheus")]
                if let Some(text) = crate::prometheus::render_metrics(&self.status) {
                    return build_response(
                        StatusCode::OK,
                        "text/plain; version=0.0.4; charset=utf-8",
                        text,
                    );
                }
                let message =
                    "metrics need the `prometheus` feature and a call to `record_metrics`";
                build_error_response(StatusCode::NOT_FOUND, message)
            }
            _ => build_error_response(
                StatusCode::NOT_FOUND,
                "try /livez, /readyz, /healthz or /metrics",
            ),
        }
    }
}

impl From<Status> for Probes {
    fn from(status: Status) -> Self {
        Self::new(status)
    }
}

pub(crate) fn build_error_response(code: StatusCode, message: &str) -> Response<String> {
    build_response(code, "text/plain; charset=utf-8", format!("{message}\n"))
}

fn build_json_response((is_passing, body): (bool, Value)) -> Response<String> {
    let code = if is_passing { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    build_response(code, "application/json", format!("{body}\n"))
}

fn build_response(code: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static(content_type)),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}
