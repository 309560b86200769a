//! A wrapper around [`ManagementClient`] that panics on errors, as the other fixtures do.

use super::credentials::get_credentials;
use rabbitkit_health::{ManagementClient, ManagementError};
use serde_json::Value;
use std::time::Duration;
use url::Url;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// A broker's management API. Each method panics if its request fails. Any thread may use it.
///
/// A `path` lists the segments after `/api` without percent-encoding: `["queues", vhost, name]`.
/// Counts in the responses lag behind the broker by up to five seconds.
#[derive(Clone, Debug)]
pub struct Management {
    client: ManagementClient,
}

impl Management {
    pub(super) fn new(url: &Url) -> Self {
        let (user, password) = get_credentials(url);
        let client = unwrap_or_panic("setup", ManagementClient::new(url.as_str()));
        Self { client: client.credentials(&user, &password).timeout(REQUEST_TIMEOUT) }
    }

    /// Returns the underlying client, which has typed queries and returns its errors.
    pub fn client(&self) -> &ManagementClient {
        &self.client
    }

    /// Reads an object or a list, or returns `None` if it does not exist.
    #[track_caller]
    pub fn get(&self, path: &[&str]) -> Option<Value> {
        unwrap_or_panic("GET", self.client.get(path))
    }

    /// Creates or replaces an object.
    #[track_caller]
    pub fn put(&self, path: &[&str], body: Value) {
        unwrap_or_panic("PUT", self.client.put(path, &body));
    }

    /// Performs an action, and returns the response body, or `null` if there is none.
    #[track_caller]
    pub fn post(&self, path: &[&str], body: Value) -> Value {
        unwrap_or_panic("POST", self.client.post(path, &body)).unwrap_or_default()
    }

    /// Deletes an object, and returns whether it existed.
    #[track_caller]
    pub fn delete(&self, path: &[&str]) -> bool {
        unwrap_or_panic("DELETE", self.client.delete(path))
    }
}

#[track_caller]
fn unwrap_or_panic<T>(operation: &str, result: Result<T, ManagementError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("management API {operation} failed: {error}"),
    }
}
