//! Connection settings: hosts, credentials, TLS, timeouts and limits.
//!
//! Each file imports only from those before it: `error`, `values`, `jwt`, `tls`, `credentials`,
//! `options`, `endpoint`, `url`, `settings`, `env`, `deserialize`.

mod credentials;
mod deserialize;
pub(crate) mod endpoint;
mod env;
mod error;
mod jwt;
mod options;
mod settings;
mod tls;
mod url;
mod values;

pub use credentials::Credentials;
pub(crate) use credentials::CredentialsSource;
pub(crate) use endpoint::Endpoint;
pub use error::ConfigError;
pub use options::Config;
pub use tls::{Pem, Tls};
