//! The address and timeouts of one broker host.

use super::Config;
use std::{fmt, time::Duration};

/// The settings that a transport needs to connect to one host. The credentials stay in the frame
/// filter, so the client library never sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The host name or IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
    /// The virtual host.
    pub vhost: String,
    /// The heartbeat interval in seconds. 0 disables heartbeats.
    pub heartbeat: u16,
    /// The timeout for DNS, TCP, TLS and the AMQP handshake together.
    pub connect_timeout: Duration,
    /// The timeout for the response to each AMQP method.
    pub io_timeout: Duration,
}

impl Endpoint {
    /// Returns the endpoint of the host at `host_index`, which wraps around the configured hosts.
    pub fn new(config: &Config, host_index: usize) -> Self {
        let host = &config.hosts[host_index % config.hosts.len()];
        Self {
            host: host.name.clone(),
            port: host.port.unwrap_or(if config.tls.is_some() { 5671 } else { 5672 }),
            vhost: config.vhost.clone(),
            heartbeat: config.heartbeat.as_secs().try_into().unwrap_or(u16::MAX),
            connect_timeout: config.connect_timeout,
            io_timeout: config.io_timeout,
        }
    }

    /// Divides `connect_timeout` among `address_count` addresses, so that an unreachable address
    /// leaves time to try the next.
    pub fn timeout_per_address(&self, address_count: usize) -> Duration {
        self.connect_timeout.div_f64(address_count.max(1) as f64)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}
