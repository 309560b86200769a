//! TLS settings, and the rustls session that is created from them.

use super::ConfigError;
use std::{fmt, path::PathBuf};

pub(super) const AUTHORITY_SETTING: &str = "the TLS authority";
pub(super) const CERTIFICATE_SETTING: &str = "the TLS certificate";
pub(super) const KEY_SETTING: &str = "the TLS key";
pub(super) const SERVER_NAME_SETTING: &str = "the TLS server name";

/// TLS settings. The broker's certificate and name are always verified.
///
/// Connecting needs the `tls` feature, which is enabled by default.
#[doc(alias("ssl", "amqps"))]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Tls {
    authority: Option<Pem>,
    identity: Option<(Pem, Pem)>,
    server_name: Option<String>,
}

/// Certificates or a private key in PEM format. A file is reread at each connect, which allows
/// certificate rotation.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pem {
    /// The path of a PEM file.
    File(PathBuf),
    /// The PEM text itself.
    Text(String),
}

impl fmt::Debug for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => fmt::Debug::fmt(path, f),
            Self::Text(_) => f.write_str("the given PEM text"),
        }
    }
}

impl Tls {
    /// Creates settings that trust the system's certificate authorities.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificate authorities (CAs) in `certificates` instead of the system's.
    #[doc(alias("ca", "cacertfile", "root_certificate"))]
    pub fn authority(mut self, certificates: Pem) -> Self {
        self.authority = Some(certificates);
        self
    }

    /// Presents the client certificate chain `certificates` with its private `key`, for mutual TLS.
    #[doc(alias("mtls", "client_certificate", "certfile", "keyfile"))]
    pub fn identity(mut self, certificates: Pem, key: Pem) -> Self {
        self.identity = Some((certificates, key));
        self
    }

    /// Sets the name that is sent for SNI and verified in the broker's certificate. The default is
    /// the host name.
    #[doc(alias = "sni")]
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    pub(super) fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        #[cfg(feature = "tls")]
        return self
            .validate_each_setting()
            .and_then(|()| self.create_session("localhost").map(drop));
        #[cfg(not(feature = "tls"))]
        Err(ConfigError::new("tls", "is configured, but the `tls` feature is off"))
    }
}

#[cfg(feature = "tls")]
mod session {
    use super::{
        AUTHORITY_SETTING, CERTIFICATE_SETTING, ConfigError, KEY_SETTING, Pem, SERVER_NAME_SETTING,
        Tls,
    };
    use rustls::{
        ClientConfig, ClientConnection, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    };
    use std::{fmt::Display, sync::Arc};

    fn to_config_error<E: Display>(setting: &'static str) -> impl Fn(E) -> ConfigError {
        move |error| ConfigError::new(setting, format!("cannot be used: {error}"))
    }

    impl Tls {
        /// Validates each setting separately and reports every error, whereas `create_session`
        /// stops at the first.
        pub(super) fn validate_each_setting(&self) -> Result<(), ConfigError> {
            let check_certificates =
                |pem: &Pem, setting| pem.read::<CertificateDer<'_>>(setting).err();
            let identity = self.identity.as_ref();
            let name = self.server_name.as_deref();
            let errors = [
                self.authority.as_ref().and_then(|pem| check_certificates(pem, AUTHORITY_SETTING)),
                identity.and_then(|(pem, _)| check_certificates(pem, CERTIFICATE_SETTING)),
                identity.and_then(|(_, pem)| pem.read::<PrivateKeyDer<'_>>(KEY_SETTING).err()),
                name.and_then(|name| ServerName::try_from(name).err())
                    .map(to_config_error(SERVER_NAME_SETTING)),
            ];
            ConfigError::combine(errors.into_iter().flatten())
        }

        /// Returns the PEM text of the authority, and of the client's certificate chain and key, for
        /// the Redis client library. That library calls `ClientConfig::builder`, which panics if an
        /// application links two rustls providers, so this also sets a default one if none is set.
        #[doc(hidden)]
        #[expect(clippy::type_complexity, reason = "only the two Redis clients destructure it")]
        pub fn load_for_redis(
            &self,
        ) -> Result<(Option<String>, Option<(String, String)>), ConfigError> {
            #[allow(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but builds quickly"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let authority = self.authority.as_ref().map(|pem| pem.read_text(AUTHORITY_SETTING));
            let identity = self.identity.as_ref().map(|(chain, key)| {
                Ok((chain.read_text(CERTIFICATE_SETTING)?, key.read_text(KEY_SETTING)?))
            });
            Ok((authority.transpose()?, identity.transpose()?))
        }

        /// Validates the settings for a Redis connection.
        #[doc(hidden)]
        pub fn validate_for_redis(&self) -> Result<(), ConfigError> {
            if self.server_name.is_some() {
                let problem = "is not supported for Redis; the host name in the URL is verified";
                return Err(ConfigError::new(SERVER_NAME_SETTING, problem));
            }
            self.validate()
        }

        pub(crate) fn create_session(&self, host: &str) -> Result<ClientConnection, ConfigError> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(match &self.authority {
                Some(pem) => pem.read::<CertificateDer<'_>>(AUTHORITY_SETTING)?,
                None => rustls_native_certs::load_native_certs().certs,
            });
            // Naming the provider avoids rustls' panic when an application links two of them.
            #[allow(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but builds quickly"
            )]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let builder = ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .map_err(to_config_error("tls"))?
                .with_root_certificates(roots);
            let config = match &self.identity {
                None => builder.with_no_client_auth(),
                Some((chain, key)) => {
                    let key = key.read::<PrivateKeyDer<'_>>(KEY_SETTING)?.swap_remove(0);
                    builder
                        .with_client_auth_cert(chain.read(CERTIFICATE_SETTING)?, key)
                        .map_err(to_config_error(KEY_SETTING))?
                }
            };
            let name = self.server_name.as_deref().unwrap_or(host).to_owned();
            let name = ServerName::try_from(name).map_err(to_config_error(SERVER_NAME_SETTING))?;
            ClientConnection::new(Arc::new(config), name).map_err(to_config_error("tls"))
        }
    }

    impl Pem {
        /// Returns the text without a byte-order mark, indentation or carriage returns.
        fn read_text(&self, setting: &'static str) -> Result<String, ConfigError> {
            let text = match self {
                Self::Text(text) => text.clone(),
                Self::File(path) => std::fs::read_to_string(path).map_err(|error| {
                    ConfigError::new(setting, format!("in {self:?} cannot be read: {error}"))
                })?,
            };
            let lines = crate::byte_order_mark::trim_byte_order_mark(&text).lines().map(str::trim);
            Ok(Vec::from_iter(lines).join("\n"))
        }

        /// Returns the PEM objects of type `T`, or an error if there are none. Parse errors are
        /// omitted, because they quote the input.
        fn read<T: PemObject>(&self, setting: &'static str) -> Result<Vec<T>, ConfigError> {
            let objects: Result<Vec<T>, _> =
                T::pem_slice_iter(self.read_text(setting)?.as_bytes()).collect();
            objects.ok().filter(|objects| !objects.is_empty()).ok_or_else(|| {
                let problem = format!("in {self:?} is missing, encrypted or not valid PEM");
                ConfigError::new(setting, problem)
            })
        }
    }
}
