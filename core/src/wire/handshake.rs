//! Rewrites the connection handshake, so that the library sees no credentials and negotiates no
//! limits of its own.

use super::{
    frame::{self, METHOD, MIN_FRAME_MAX},
    method_id::{CONNECTION_START, CONNECTION_START_OK, CONNECTION_TUNE},
};
use crate::{
    AmqpError, Config, ConnectionError, Credentials, FieldValue, Headers,
    config::Endpoint,
    message::{ByteReader, table},
    protocol::{ServerInfo, ServerProduct, ServerVersion},
};
use secrecy::{ExposeSecret, SecretString};

/// RabbitMQ's default, which applies if neither side sets a limit.
const DEFAULT_CHANNEL_MAX: u16 = 2047;
const CAPABILITIES: [&str; 5] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "publisher_confirms",
];

/// The client's side of the handshake. Its methods return `None` for a malformed frame.
pub(super) struct Handshake {
    sasl_mechanism: &'static str,
    sasl_response: SecretString,
    connection_name: Option<String>,
    heartbeat: u16,
    channel_max: Option<u16>,
    allow_non_rabbitmq: bool,
    server: ServerInfo,
}

impl Handshake {
    /// Uses SASL PLAIN with `credentials`, and EXTERNAL without.
    pub fn new(config: &Config, credentials: Option<&Credentials>) -> Self {
        Self {
            sasl_mechanism: if credentials.is_some() { "PLAIN" } else { "EXTERNAL" },
            sasl_response: credentials.map(Credentials::encode_sasl_plain).unwrap_or_default(),
            connection_name: config.connection_name.clone(),
            heartbeat: Endpoint::new(config, 0).heartbeat,
            channel_max: config.channel_max,
            allow_non_rabbitmq: config.allow_non_rabbitmq,
            server: ServerInfo::rabbitmq(ServerVersion::default(), config.frame_max),
        }
    }

    /// Checks the broker's `connection.start`, and appends one that offers PLAIN, which the
    /// library's placeholder credentials need.
    pub fn rewrite_start(
        &mut self,
        mut arguments: ByteReader<'_>,
        output: &mut Vec<u8>,
    ) -> Option<Result<(), ConnectionError>> {
        let _protocol_version = arguments.read_u16()?;
        let properties = table::decode(arguments.read_long_string()?);
        let get_text = |name| properties.get(name).and_then(FieldValue::as_str).unwrap_or_default();
        self.server.product = ServerProduct::parse(get_text("product"));
        self.server.version = ServerVersion::parse(get_text("version"));
        if self.server.product != ServerProduct::RabbitMq && !self.allow_non_rabbitmq {
            let product = get_text("product").chars().take(80).collect();
            return Some(Err(ConnectionError::UnsupportedServer { product }));
        }
        let mechanism = self.sasl_mechanism;
        let offered = String::from_utf8_lossy(arguments.read_long_string()?);
        if !offered.split(' ').any(|name| name == mechanism) {
            let text =
                format!("SASL mechanism {mechanism} is not supported; the broker offers {offered}");
            let cause = AmqpError { code: AmqpError::ACCESS_REFUSED, text };
            return Some(Err(ConnectionError::Refused(cause)));
        }
        let mut payload = CONNECTION_START.to_vec();
        let protocol_version = [0, 9];
        payload.extend(protocol_version);
        table::encode(&Headers::new(), &mut payload).ok()?;
        table::put_long_string(b"PLAIN", &mut payload);
        table::put_long_string(b"en_US", &mut payload);
        frame::put(output, METHOD, 0, &[&payload]);
        Some(Ok(()))
    }

    /// Appends a `connection.start-ok` with the real credentials and the connection name.
    pub fn put_start_ok(&mut self, output: &mut Vec<u8>) -> Option<()> {
        let mut properties = Headers::new()
            .with("product", "rabbitkit")
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("platform", "Rust")
            .with("capabilities", Headers::from_iter(CAPABILITIES.map(|name| (name, true))));
        properties.extend(self.connection_name.take().map(|name| ("connection_name", name)));
        let mut payload = CONNECTION_START_OK.to_vec();
        table::encode(&properties, &mut payload).ok()?;
        table::put_short_string("mechanism", self.sasl_mechanism.as_bytes(), &mut payload).ok()?;
        let response = std::mem::take(&mut self.sasl_response);
        table::put_long_string(response.expose_secret().as_bytes(), &mut payload);
        table::put_short_string("locale", b"en_US", &mut payload).ok()?;
        frame::put(output, METHOD, 0, &[&payload]);
        Some(())
    }

    /// Negotiates the limits in the broker's `connection.tune`, and appends one with the results,
    /// because libraries negotiate them in different ways.
    pub fn rewrite_tune(
        &mut self,
        mut arguments: ByteReader<'_>,
        output: &mut Vec<u8>,
    ) -> Option<ServerInfo> {
        let offered_channel_max = arguments.read_u16()?;
        let offered_frame_max = arguments.read_u32()? as usize;
        if offered_frame_max != 0 {
            self.server.frame_max = offered_frame_max.max(MIN_FRAME_MAX).min(self.server.frame_max);
        }
        let limits = self.channel_max.into_iter().chain([offered_channel_max]);
        let channel_max = limits.filter(|limit| *limit != 0).min().unwrap_or(DEFAULT_CHANNEL_MAX);
        let parts: [&[u8]; _] = [
            &CONNECTION_TUNE,
            &channel_max.to_be_bytes(),
            &(self.server.frame_max as u32).to_be_bytes(),
            &self.heartbeat.to_be_bytes(),
        ];
        frame::put(output, METHOD, 0, &parts);
        Some(self.server)
    }
}
