//! The HTTP client of `rabbitkit health`.

use crate::ToolError;
use serde::Deserialize;
use std::{sync::Arc, time::Duration};
use ureq::{Agent, http::Uri, tls::TlsConfig};

/// The response of a probe server.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// Whether the probe passed.
    #[serde(skip)]
    pub passed: bool,
    /// The service's status, such as `healthy`.
    pub status: String,
    /// The reasons that the service is not healthy.
    #[serde(default)]
    pub reasons: Vec<String>,
}

/// Requests `url`, such as `http://localhost:8080/livez`, from a service's probe server. The path
/// defaults to `/readyz`, and the scheme to `http`.
pub fn probe(url: &str, timeout: Duration) -> Result<Health, ToolError> {
    let url = url.trim();
    let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
    let invalid_url_error = || {
        ToolError::Invalid(
            "the probe URL is invalid; expected one such as http://localhost:8080/readyz".into(),
        )
    };
    let parsed: Uri = url.parse().map_err(|_| invalid_url_error())?;
    if !matches!(parsed.scheme_str(), Some("http" | "https")) {
        return Err(invalid_url_error());
    }
    let has_no_path = parsed.path() == "/" && parsed.query().is_none();
    let url = if has_no_path { format!("{}/readyz", url.trim_end_matches('/')) } else { url };
    #[allow(deprecated, reason = "ring is the provider that the AMQP connections use")]
    let crypto_provider = Arc::new(rustls::crypto::ring::default_provider());
    let agent: Agent = Agent::config_builder()
        // A proxy meant for outbound traffic cannot reach a pod's own port.
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        .tls_config(
            TlsConfig::builder().unversioned_rustls_crypto_provider(crypto_provider).build(),
        )
        .build()
        .into();
    let to_probe_error = |error: ureq::Error| ToolError::Probe(error.to_string());
    let mut response = agent.get(url).call().map_err(to_probe_error)?;
    let status_code = response.status().as_u16();
    let body =
        response.body_mut().with_config().limit(1 << 20).read_to_vec().map_err(to_probe_error)?;
    match serde_json::from_slice(&body) {
        Ok(health) if matches!(status_code, 200 | 503) => {
            Ok(Health { passed: status_code == 200, ..health })
        }
        _ => Err(ToolError::Probe(format!(
            "HTTP {status_code} without a status; check the port, and request /livez, /readyz or /healthz"
        ))),
    }
}
