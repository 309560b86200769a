//! The management client's settings and operations.

use super::{
    Alarm, BindingInfo, ExchangeInfo, ManagementError, Policy, PolicySet, PolicyWarning, QueueInfo,
    http_client::{HttpClient, decode_json},
    preflight,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rabbitkit_core::Topology;
use rabbitkit_core::driver::{strip_byte_order_mark, trim_byte_order_mark};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{fmt, time::Duration};
use ureq::tls::{PemItem, RootCerts, parse_pem};
use url::{Position, Url};

/// The largest page size that the broker allows.
const PAGE_SIZE: usize = 500;
const MAX_PAGE_COUNT: u64 = 2000;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const PATH_SEGMENT_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A client for RabbitMQ's HTTP management API. Any thread may use it. Its methods block, so call
/// them inside `spawn_blocking` from async code.
///
/// Pass names without percent-encoding. The client follows no redirect and uses no proxy, so the
/// password is sent only to the host in the URL.
///
/// Only [`put`](Self::put), [`post`](Self::post) and [`delete`](Self::delete) modify the broker.
#[doc(alias = "HTTP API", alias = "REST")]
#[derive(Clone)]
#[must_use]
pub struct ManagementClient {
    /// The URL up to and including `/api`, without credentials.
    base_url: String,
    http: HttpClient,
}

impl ManagementClient {
    /// Parses a `url` such as `https://user:password@rabbit:15671`, which may have a path prefix.
    /// The credentials default to `guest`. Sends no request.
    pub fn new(url: &str) -> Result<Self, ManagementError> {
        let invalid_url = |problem| ManagementError::Setting { setting: "URL", problem };
        let url = Url::parse(trim_byte_order_mark(url).trim()).ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(invalid_url("must look like http://user:password@host:15672"))?;
        // An unescaped password would otherwise be parsed as a path, and appear in errors.
        if url[Position::BeforePath..].contains('@') {
            return Err(invalid_url(
                "has `/`, `?` or `#` before its last `@`; percent-encode them",
            ));
        }
        let location = url[Position::BeforeHost..Position::AfterPath].trim_end_matches('/');
        let prefix = location.strip_suffix("/api").unwrap_or(location);
        let client = Self {
            base_url: format!("{}://{prefix}/api", url.scheme()),
            http: HttpClient {
                authorization: String::new(),
                timeout: Duration::from_secs(10),
                root_certificates: RootCerts::WebPki,
            },
        };
        let percent_decode = |text| percent_decode_str(text).decode_utf8_lossy();
        Ok(match (url.username(), url.password()) {
            ("", None) => client.credentials("guest", "guest"),
            (user, password) => {
                client.credentials(&percent_decode(user), &percent_decode(password.unwrap_or("")))
            }
        })
    }

    /// Replaces the URL's credentials. `user` and `password` need no percent-encoding.
    pub fn credentials(mut self, user: &str, password: &str) -> Self {
        self.http.authorization =
            format!("Basic {}", BASE64_STANDARD.encode([user, password].join(":")));
        self
    }

    /// Sets the timeout of each request, which is capped at 24 hours. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.http.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Trusts the CA certificates in `pem` instead of Mozilla's root certificates.
    pub fn authority(mut self, pem: &[u8]) -> Result<Self, ManagementError> {
        let extract_certificate = |item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        };
        let pem = strip_byte_order_mark(pem);
        let certificates: Vec<_> = parse_pem(pem).map_while(extract_certificate).collect();
        if certificates.is_empty() {
            let problem = "must be certificates in PEM form";
            return Err(ManagementError::Setting { setting: "TLS authority", problem });
        }
        self.http.root_certificates = RootCerts::new_with_certs(&certificates);
        Ok(self)
    }

    /// Lists every queue in `vhost`.
    pub fn queues(&self, vhost: &str) -> Result<Vec<QueueInfo>, ManagementError> {
        self.list_objects("queues", vhost)
    }

    /// Fetches the queue `name`, or returns `None` if the queue or `vhost` does not exist.
    pub fn queue(&self, vhost: &str, name: &str) -> Result<Option<QueueInfo>, ManagementError> {
        let result = match self.build_url(&["queues", vhost, name]) {
            Ok(url) => {
                self.http.get(&url)?.into_json(&url).and_then(|body| decode_json(&url, body))
            }
            // A name such as `..` has no URL.
            Err(_) => {
                self.queues(vhost).map(|queues| queues.into_iter().find(|queue| queue.name == name))
            }
        };
        result.or_else(|error| match error {
            ManagementError::NotFound { .. } => Ok(None),
            error => Err(error),
        })
    }

    /// Lists every exchange in `vhost`.
    pub fn exchanges(&self, vhost: &str) -> Result<Vec<ExchangeInfo>, ManagementError> {
        self.list_objects("exchanges", vhost)
    }

    /// Lists every binding in `vhost`.
    pub fn bindings(&self, vhost: &str) -> Result<Vec<BindingInfo>, ManagementError> {
        self.list_objects("bindings", vhost)
    }

    /// Lists every policy in `vhost`.
    pub fn policies(&self, vhost: &str) -> Result<Vec<Policy>, ManagementError> {
        self.list_objects("policies", vhost)
    }

    /// Lists every operator policy in `vhost`.
    pub fn operator_policies(&self, vhost: &str) -> Result<Vec<Policy>, ManagementError> {
        self.list_objects("operator-policies", vhost)
    }

    /// Lists the active resource alarms of all nodes in the cluster.
    pub fn alarms(&self) -> Result<Vec<Alarm>, ManagementError> {
        let url = format!("{}/health/checks/alarms", self.base_url);
        let mut response = self.http.get(&url)?;
        match response.json.get_mut("alarms") {
            Some(alarms) => decode_json(&url, alarms.take()),
            None => response.into_json(&url).map(|_| Vec::new()),
        }
    }

    /// Finds the policies in `vhost` that would override the safety settings of the queues in
    /// `topology`, which need not exist yet. Modifies nothing.
    pub fn preflight(
        &self,
        vhost: &str,
        topology: &Topology,
    ) -> Result<Vec<PolicyWarning>, ManagementError> {
        let [policies, operator_policies] =
            [self.policies(vhost)?, self.operator_policies(vhost)?].map(PolicySet::new);
        Ok(preflight::check_policies(topology, &policies, &operator_policies))
    }

    /// Sends a `GET` to any endpoint, and returns the JSON response, or `None` for status 404.
    ///
    /// `path` lists the segments after `/api`, such as `["queues", vhost, name]`.
    ///
    /// # Errors
    /// Returns [`ManagementError::Setting`] without sending a request if a segment is empty, `.` or
    /// `..`, because the broker would resolve the path to another object.
    pub fn get(&self, path: &[&str]) -> Result<Option<Value>, ManagementError> {
        let url = self.build_url(path)?;
        let response = self.http.get(&url)?;
        if response.is_not_found() { Ok(None) } else { response.into_json(&url).map(Some) }
    }

    /// Creates or replaces the object at `path`, which is as for [`get`](Self::get).
    pub fn put(&self, path: &[&str], body: &Value) -> Result<(), ManagementError> {
        let url = self.build_url(path)?;
        self.http.send(Method::PUT, &url, Some(body))?.into_optional_json(&url).map(drop)
    }

    /// Sends a `POST` to `path`, which is as for [`get`](Self::get). Returns the JSON response, or
    /// `None` if the response has no body.
    pub fn post(&self, path: &[&str], body: &Value) -> Result<Option<Value>, ManagementError> {
        let url = self.build_url(path)?;
        self.http.send(Method::POST, &url, Some(body))?.into_optional_json(&url)
    }

    /// Deletes the object at `path`, which is as for [`get`](Self::get). Returns whether the object
    /// existed.
    pub fn delete(&self, path: &[&str]) -> Result<bool, ManagementError> {
        let url = self.build_url(path)?;
        let response = self.http.send(Method::DELETE, &url, None)?;
        if response.is_not_found() {
            return Ok(false);
        }
        response.into_optional_json(&url).map(|_| true)
    }

    fn list_objects<T: DeserializeOwned>(
        &self,
        object_type: &str,
        vhost: &str,
    ) -> Result<Vec<T>, ManagementError> {
        let url = format!(
            "{}/{object_type}/{}",
            self.base_url,
            encode_path_segment(vhost).unwrap_or_default()
        );
        let mut objects = Vec::new();
        for page in 1..=MAX_PAGE_COUNT {
            let response = self.http.get(&format!("{url}?page={page}&page_size={PAGE_SIZE}"))?;
            // The list has shrunk since the previous page.
            if page > 1 && response.json["error"] == "page_out_of_range" {
                return Ok(objects);
            }
            // Some endpoints ignore pagination, and return the complete list as an array.
            let mut body = response.into_json(&url)?;
            let page_count = body["page_count"].as_u64().unwrap_or(1);
            let items = body.get_mut("items").map(Value::take).unwrap_or(body);
            for item in decode_json::<Vec<Value>>(&url, items)? {
                if item["vhost"] == vhost {
                    objects.push(decode_json(&url, item)?);
                }
            }
            if page >= page_count {
                return Ok(objects);
            }
        }
        Err(ManagementError::Unexpected {
            url,
            problem: format!("the list exceeds {MAX_PAGE_COUNT} pages"),
        })
    }

    /// Returns the URL of `path`, whose segments are not yet percent-encoded.
    fn build_url(&self, path: &[&str]) -> Result<String, ManagementError> {
        let mut url = self.base_url.clone();
        for segment in path {
            let encoded = encode_path_segment(segment).ok_or(ManagementError::Setting {
                setting: "path segment",
                problem: "must not be empty, `.` or `..`",
            })?;
            url.push('/');
            url.push_str(&encoded);
        }
        Ok(url)
    }
}

impl fmt::Debug for ManagementClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagementClient").field("base_url", &self.base_url).finish_non_exhaustive()
    }
}

/// Returns `None` for a name that cannot be a path segment. The broker resolves `.` and `..` even
/// when they are percent-encoded, so an object with such a name can only be found in a list.
fn encode_path_segment(name: &str) -> Option<String> {
    (!matches!(name, "" | "." | ".."))
        .then(|| utf8_percent_encode(name, PATH_SEGMENT_ESCAPES).to_string())
}
