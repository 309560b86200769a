//! [`Config`], with its defaults, setters and validation.

use super::{ConfigError, Credentials, CredentialsSource, Tls};
use crate::{ShortStr, TopologyMode, limits::MAX_TIMEOUT, message::FRAME_MAX};
use std::{fmt, path::PathBuf, time::Duration};

/// The settings of a connection to RabbitMQ. `Debug` output never shows a password or a key.
///
/// Load it from [a URL](Self::from_url), [the environment](Self::from_env) or any serde source. The
/// setters never fail; every invalid setting is reported by name before connecting.
#[doc(alias("ConnectionProperties", "ConnectionFactory"))]
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) hosts: Vec<Host>,
    pub(crate) vhost: String,
    pub(crate) credentials_source: CredentialsSource,
    pub(crate) tls: Option<Tls>,
    pub(crate) connection_name: Option<String>,
    pub(crate) heartbeat: Duration,
    pub(crate) frame_max: usize,
    pub(crate) channel_max: Option<u16>,
    pub(crate) connect_timeout: Duration,
    pub(crate) start_timeout: Duration,
    pub(crate) io_timeout: Duration,
    pub(crate) publish_timeout: Duration,
    pub(crate) max_body_size: usize,
    pub(crate) max_unconfirmed: usize,
    pub(crate) max_unconfirmed_bytes: usize,
    pub(crate) topology: TopologyMode,
    pub(crate) allow_non_rabbitmq: bool,
    pub(crate) renew_queues: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub name: String,
    /// `None` selects 5671 with TLS and 5672 without.
    pub port: Option<u16>,
}

/// Connects to `localhost:5672` as `guest`.
impl Default for Config {
    fn default() -> Self {
        Self {
            hosts: vec![Host { name: "localhost".into(), port: None }],
            vhost: "/".into(),
            credentials_source: CredentialsSource::Fixed(Credentials::new("guest", "guest")),
            tls: None,
            connection_name: None,
            heartbeat: Duration::from_secs(30),
            frame_max: FRAME_MAX,
            channel_max: None,
            connect_timeout: Duration::from_secs(10),
            start_timeout: Duration::from_secs(15),
            io_timeout: Duration::from_secs(20),
            publish_timeout: Duration::from_secs(10),
            max_body_size: 16 << 20,
            max_unconfirmed: 1024,
            max_unconfirmed_bytes: 32 << 20,
            topology: TopologyMode::Declare,
            allow_non_rabbitmq: false,
            renew_queues: true,
        }
    }
}

impl Config {
    /// Adds a failover host, which is tried when the earlier hosts fail.
    #[doc(alias("failover", "cluster"))]
    pub fn fallback_host(mut self, name: impl Into<String>, port: u16) -> Self {
        self.hosts.push(Host { name: name.into(), port: Some(port) });
        self
    }

    /// Sets the virtual host, which is not percent-decoded.
    pub fn vhost(mut self, vhost: impl Into<String>) -> Self {
        self.vhost = vhost.into();
        self
    }

    /// Returns the virtual host, not percent-encoded.
    pub fn vhost_name(&self) -> &str {
        &self.vhost
    }

    /// Sets the user and password, overriding the URL's. They need no percent-encoding.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials_source = CredentialsSource::Fixed(credentials);
        self
    }

    /// Reads the password for the current user from the single line in the file `path`. The file is
    /// read every second, and a new password or token is sent on the open connections with
    /// `connection.update-secret`.
    #[doc(alias("secret", "rotation"))]
    pub fn password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials_source = CredentialsSource::File {
            user: self.credentials_source.user().into(),
            path: path.into(),
        };
        self
    }

    /// Calls `fetch` for credentials at every connect, before they expire (a JWT's `exp`, or
    /// [`Credentials::expires_at`]) and after a 403 `ACCESS_REFUSED`. `fetch` does not run on the
    /// broker's thread and may block; `connect_timeout` applies to it.
    #[doc(alias("oauth", "jwt", "token", "update_secret"))]
    pub fn credentials_from<E: fmt::Display>(
        mut self,
        fetch: impl Fn() -> Result<Credentials, E> + Send + Sync + 'static,
    ) -> Self {
        self.credentials_source = CredentialsSource::from_callback(fetch);
        self
    }

    /// Authenticates with the TLS client certificate (SASL EXTERNAL) instead of a password.
    #[doc(alias("mtls", "x509"))]
    pub fn external_auth(mut self) -> Self {
        self.credentials_source = CredentialsSource::External;
        self
    }

    /// Enables TLS with the settings `tls`, overriding the URL's.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Sets the connection name that the management UI shows.
    pub fn connection_name(mut self, name: impl Into<String>) -> Self {
        self.connection_name = Some(name.into());
        self
    }

    /// Sets the heartbeat interval, in whole seconds. A connection that receives nothing for two
    /// intervals is closed. Zero disables heartbeats. The default is 30 s.
    #[doc(alias = "keepalive")]
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// Sets the timeout of one connection attempt: DNS, TCP, TLS and the AMQP handshake together.
    /// The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Sets how long the first connection is retried before starting fails. The default is 15 s.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.start_timeout = timeout;
        self
    }

    /// Sets the timeout for the broker's response to an AMQP method, after which the connection is
    /// replaced. It also bounds the wait of an explicit ack. The default is 20 s.
    pub fn io_timeout(mut self, timeout: Duration) -> Self {
        self.io_timeout = timeout;
        self
    }

    /// Sets the timeout of a publish, from the call to the publisher confirm. The default is 10 s.
    #[doc(alias = "confirm_timeout")]
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.publish_timeout = timeout;
        self
    }

    /// Sets the maximum body size of a publish. Match it to the broker's `max_message_size`, which
    /// AMQP does not negotiate. The default is 16 MiB.
    #[doc(alias = "max_message_size")]
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.max_body_size = bytes;
        self
    }

    /// Sets the maximum number of publishes that await a publisher confirm. At the limit, further
    /// publishes wait, which applies backpressure. The default is 1,024.
    #[doc(alias("backpressure", "publisher_confirms", "in_flight"))]
    pub fn max_unconfirmed(mut self, message_count: usize) -> Self {
        self.max_unconfirmed = message_count;
        self
    }

    /// Sets the maximum total size of the unconfirmed publishes. One message can exceed the limit,
    /// and later ones then wait. The default is 32 MiB.
    pub fn max_unconfirmed_bytes(mut self, bytes: usize) -> Self {
        self.max_unconfirmed_bytes = bytes;
        self
    }

    /// Sets how the topology is applied. The default is [`TopologyMode::Declare`].
    pub fn topology(mut self, mode: TopologyMode) -> Self {
        self.topology = mode;
        self
    }

    /// Sets whether to connect to a server whose `product` is not RabbitMQ, such as LavinMQ. The
    /// delivery guarantees do not hold there, so the default is `false`.
    pub fn allow_non_rabbitmq(mut self, is_allowed: bool) -> Self {
        self.allow_non_rabbitmq = is_allowed;
        self
    }

    /// Sets whether a running service keeps an `expires` policy from deleting its retry, delay and
    /// dead-letter queues. The default is `true`. Up to RabbitMQ 4.2, renewal republishes dead
    /// letters to their own queue, which restarts their TTL and can rotate their order.
    pub fn renew_queues(mut self, is_enabled: bool) -> Self {
        self.renew_queues = is_enabled;
        self
    }

    /// Returns an error that lists every invalid setting. Starting a broker or a publisher calls
    /// it.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let timeouts = [
            ("connect_timeout", self.connect_timeout),
            ("start_timeout", self.start_timeout),
            ("io_timeout", self.io_timeout),
            ("publish_timeout", self.publish_timeout),
        ]
        .map(|(setting, timeout)| {
            let is_valid = !timeout.is_zero() && timeout <= MAX_TIMEOUT;
            (is_valid, setting, "must be above zero and at most a year")
        });
        let is_short_string = |text: &str| text.len() <= ShortStr::MAX_LEN && !text.contains('\0');
        let is_heartbeat_valid =
            self.heartbeat.subsec_nanos() == 0 && self.heartbeat.as_secs() < 65_536;
        let has_client_certificate = self.tls.as_ref().is_some_and(Tls::has_identity);
        let rules = [
            (is_heartbeat_valid, "heartbeat", "must be whole seconds, up to 65,535"),
            (self.frame_max >= 8192, "frame_max", "must be at least 8,192"),
            (self.max_unconfirmed > 0, "max_unconfirmed", "must be at least 1"),
            (self.max_body_size > 0, "max_body_size", "must be at least 1"),
            (is_short_string(&self.vhost), "vhost", "must be at most 255 bytes, without NUL"),
            (
                self.connection_name.as_deref().is_none_or(is_short_string),
                "connection_name",
                "must be at most 255 bytes, without NUL",
            ),
            (
                self.credentials_source != CredentialsSource::External || has_client_certificate,
                "auth_mechanism",
                "is EXTERNAL, which needs TLS with a client certificate",
            ),
        ];
        let violations = timeouts.into_iter().chain(rules).filter(|(is_valid, ..)| !is_valid);
        let violations = violations.map(|(_, setting, problem)| ConfigError::new(setting, problem));
        let tls = self.tls.as_ref().and_then(|tls| tls.validate().err());
        ConfigError::combine(violations.chain(self.credentials_source.validate().err()).chain(tls))
    }
}
