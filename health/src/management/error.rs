//! The management client's error type.

/// The error from a [`ManagementClient`](super::ManagementClient). It never contains a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ManagementError {
    /// A client setting or a path segment is invalid.
    #[error("the management {setting} {problem}")]
    Setting {
        /// The name of the setting.
        setting: &'static str,
        /// Why its value is invalid.
        problem: &'static str,
    },
    /// The request failed or timed out.
    #[error("request to {url} failed: {cause}")]
    Unreachable {
        /// The request URL.
        url: String,
        /// The transport error.
        cause: String,
    },
    /// Status 401 or 403: the credentials are wrong, or the user lacks permission.
    #[error(
        "access to {url} was denied; check the password, and the user's tags and virtual hosts"
    )]
    Denied {
        /// The request URL.
        url: String,
    },
    /// Status 404: the virtual host does not exist, or the URL is not the management API.
    #[error("{url} was not found; check the virtual host and the URL")]
    NotFound {
        /// The request URL.
        url: String,
    },
    /// The response has another error status, is too large, or is malformed.
    #[error("unexpected response from {url}: {problem}")]
    Unexpected {
        /// The request URL.
        url: String,
        /// Why the response was not accepted.
        problem: String,
    },
}

/// Lets `?` work in a `main` that returns rabbitkit's error.
impl From<ManagementError> for rabbitkit_core::Error {
    fn from(error: ManagementError) -> Self {
        Self::System(error.to_string())
    }
}
