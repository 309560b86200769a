//! HTTP requests to the management API, and the mapping of responses to errors.

use super::ManagementError;
use http::{Method, Request, StatusCode, header};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{sync::Arc, time::Duration};
use ureq::{
    Agent,
    tls::{RootCerts, TlsConfig},
};

const MAX_RESPONSE_BYTES: u64 = 64 << 20;
/// Limits how much of a server's text an error quotes.
const MAX_PROBLEM_CHARS: usize = 200;

/// Has no `Debug`, because `authorization` contains the password.
#[derive(Clone)]
pub(super) struct HttpClient {
    pub authorization: String,
    pub timeout: Duration,
    pub root_certificates: RootCerts,
}

impl HttpClient {
    pub fn get(&self, url: &str) -> Result<ApiResponse, ManagementError> {
        self.send(Method::GET, url, None)
    }

    /// Sends one request. An error status is returned as a response, not as an error.
    pub fn send(
        &self,
        method: Method,
        url: &str,
        body: Option<&Value>,
    ) -> Result<ApiResponse, ManagementError> {
        self.try_send(method, url, body).map_err(|error| match error {
            ureq::Error::BodyExceedsLimit(_) => {
                create_unexpected_error(url, "the body exceeds 64 MiB")
            }
            error => ManagementError::Unreachable { url: url.into(), cause: error.to_string() },
        })
    }

    fn try_send(
        &self,
        method: Method,
        url: &str,
        body: Option<&Value>,
    ) -> Result<ApiResponse, ureq::Error> {
        // An agent per request pools no connection, which would be stale after a broker restart.
        let agent = self.build_agent();
        let request = Request::builder()
            .method(method)
            .uri(url)
            .header(header::AUTHORIZATION, &self.authorization);
        let mut response = match body {
            Some(body) => {
                let request = request.header(header::CONTENT_TYPE, "application/json");
                agent.run(request.body(body.to_string())?)?
            }
            None => agent.run(request.body(())?)?,
        };
        let bytes = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec()?;
        Ok(ApiResponse {
            status: response.status(),
            json: serde_json::from_slice(&bytes).unwrap_or_default(),
            is_empty: bytes.is_empty(),
        })
    }

    fn build_agent(&self) -> Agent {
        #[allow(deprecated, reason = "ring is the provider that the AMQP connections use")]
        let ring = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(ring);
        Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(self.timeout))
            .tls_config(tls.root_certs(self.root_certificates.clone()).build())
            .build()
            .into()
    }
}

pub(super) struct ApiResponse {
    status: StatusCode,
    /// The parsed body, or `Null` if the body is not JSON.
    pub json: Value,
    is_empty: bool,
}

impl ApiResponse {
    pub fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// Returns the body of a successful response, which must be JSON.
    pub fn into_json(self, url: &str) -> Result<Value, ManagementError> {
        self.into_optional_json(url)?
            .ok_or_else(|| create_unexpected_error(url, "the body is empty"))
    }

    /// Returns the body of a successful response, which must be JSON or empty.
    pub fn into_optional_json(self, url: &str) -> Result<Option<Value>, ManagementError> {
        match self.status.as_u16() {
            200..300 if self.is_empty => Ok(None),
            200..300 if self.json.is_null() => {
                Err(create_unexpected_error(url, "the body is not JSON"))
            }
            200..300 => Ok(Some(self.json)),
            401 | 403 => Err(ManagementError::Denied { url: url.into() }),
            404 => Err(ManagementError::NotFound { url: url.into() }),
            _ => {
                let reason = self.json["reason"].as_str().unwrap_or_default();
                Err(create_unexpected_error(url, format!("{} {reason}", self.status).trim_end()))
            }
        }
    }
}

pub(super) fn decode_json<T: DeserializeOwned>(
    url: &str,
    value: Value,
) -> Result<T, ManagementError> {
    serde_json::from_value(value).map_err(|error| create_unexpected_error(url, &error.to_string()))
}

fn create_unexpected_error(url: &str, problem: &str) -> ManagementError {
    let printable = problem.chars().filter(|character| !character.is_control());
    ManagementError::Unexpected {
        url: url.into(),
        problem: printable.take(MAX_PROBLEM_CHARS).collect(),
    }
}
