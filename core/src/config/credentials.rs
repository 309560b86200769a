//! Credentials, and the sources that supply them.

use super::{ConfigError, jwt, values};
use crate::redact::redact;
use secrecy::{ExposeSecret, SecretString};
use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

/// A user name and a password or token. `Debug` output omits the password.
#[derive(Clone, Debug)]
pub struct Credentials {
    user: String,
    password: SecretString,
    expires_at: Option<SystemTime>,
}

impl Credentials {
    /// Creates credentials from `user` and `password`, which are not percent-decoded.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: user.into(), password: password.into().into(), expires_at: None }
    }

    /// Sets when the password expires, so that it is refreshed before then. A JWT's `exp` claim is
    /// read automatically; if both are present, the earlier time applies.
    #[must_use]
    pub fn expires_at(mut self, expiry: SystemTime) -> Self {
        self.expires_at = Some(expiry);
        self
    }

    pub(crate) fn get_expiry(&self) -> Option<SystemTime> {
        self.expires_at.into_iter().chain(jwt::parse_expiry(self.password.expose_secret())).min()
    }

    pub(crate) fn has_same_user(&self, other: &Self) -> bool {
        self.user == other.user
    }

    pub(crate) fn has_same_user_and_password(&self, other: &Self) -> bool {
        self.has_same_user(other) && self.password.expose_secret() == other.password.expose_secret()
    }

    pub(crate) fn clone_password(&self) -> SecretString {
        self.password.clone()
    }

    /// Replaces each occurrence of the password in `text` with `***`.
    pub(crate) fn mask_password(&self, text: &str) -> String {
        match self.password.expose_secret() {
            "" => text.into(),
            password => text.replace(password, "***"),
        }
    }

    /// Encodes the response of SASL PLAIN.
    pub(crate) fn encode_sasl_plain(&self) -> SecretString {
        format!("\0{}\0{}", self.user, self.password.expose_secret()).into()
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.has_same_user_and_password(other) && self.expires_at == other.expires_at
    }
}

impl Eq for Credentials {}

/// The source of a connection's credentials. `External` is SASL EXTERNAL, which has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CredentialsSource {
    Fixed(Credentials),
    File { user: String, path: PathBuf },
    Callback(CredentialsCallback),
    External,
}

#[derive(Clone)]
pub(crate) struct CredentialsCallback(Arc<dyn Fn() -> Result<Credentials, String> + Send + Sync>);

impl PartialEq for CredentialsCallback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CredentialsCallback {}

impl fmt::Debug for CredentialsCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl CredentialsSource {
    pub fn from_callback<E: fmt::Display>(
        fetch: impl Fn() -> Result<Credentials, E> + Send + Sync + 'static,
    ) -> Self {
        let mask_secrets = |error: E| redact(&jwt::mask_tokens(&error.to_string()));
        Self::Callback(CredentialsCallback(Arc::new(move || fetch().map_err(mask_secrets))))
    }

    /// Returns the user name if it is known before connecting, and otherwise `guest`.
    pub fn user(&self) -> &str {
        match self {
            Self::Fixed(Credentials { user, .. }) | Self::File { user, .. } => user,
            Self::Callback(_) | Self::External => "guest",
        }
    }

    pub fn validate(&self) -> Result<(), ConfigError> {
        match self {
            Self::File { path, .. } => read_password(path).map(drop),
            _ => Ok(()),
        }
    }

    /// Returns the current credentials, or `None` for SASL EXTERNAL. It may block.
    pub fn fetch_credentials(&self) -> Result<Option<Credentials>, String> {
        match self {
            Self::External => Ok(None),
            Self::Fixed(credentials) => Ok(Some(credentials.clone())),
            Self::File { user, path } => read_password(path)
                .map(|password| Some(Credentials::new(user, password)))
                .map_err(|error| error.to_string()),
            Self::Callback(fetch) => fetch.0().map(Some),
        }
    }
}

fn read_password(path: &Path) -> Result<String, ConfigError> {
    values::read_secret_file(path).map_err(|problem| ConfigError::new("password_file", problem))
}
