//! The commands that the state machines send to a transport, and the events that it reports.

use crate::{
    Headers, Message,
    message::Publication,
    spec::{BindingSpec, Destination, ExchangeSpec, QueueSpec},
};
use bytes::Bytes;
use smol_str::SmolStr;
use std::{
    collections::VecDeque,
    fmt,
    task::Context,
    time::{Duration, Instant},
};

/// Executes [`Command`]s on one connection at a time, and reports [`Event`]s.
///
/// A transport only translates, and makes no decisions. It ignores a command for a connection or
/// channel that is closed, and may report the end of either more than once. The caller enforces
/// deadlines, by sending [`Command::Abort`] when a response is overdue.
pub trait Transport {
    /// Starts `command`. Its success or failure is reported as an event.
    fn execute(&mut self, command: Command);

    /// Appends the events that are ready, and wakes `cx` when there are more.
    fn poll_events(&mut self, cx: &mut Context<'_>, events: &mut VecDeque<Event>);
}

/// The identity of one connection or one channel. A replacement gets a new generation, so a
/// stale delivery, settlement or event is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(u64);

impl Generation {
    /// Increments this value, used as a counter, and returns the new generation.
    #[must_use]
    pub fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// A request to a [`Transport`].
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Command {
    /// Connects to the configured host at `host_index`. The result is [`Event::Connected`] or
    /// [`Event::Disconnected`].
    Connect { connection: Generation, host_index: usize },
    /// Sends `connection.close`. The result is [`Event::Disconnected`].
    Close,
    /// Shuts down the socket, or cancels the connection attempt. No event follows.
    Abort,
    /// Sends `method`. The result is [`Event::Responded`] or [`Event::ChannelClosed`]. A channel
    /// has at most one method outstanding.
    SendMethod { channel: Generation, method: Method },
    /// Acks, nacks or rejects the delivery `tag`. No event follows.
    Settle { channel: Generation, tag: u64, method: SettleMethod },
    /// Bounds the channel's unsettled large bodies (over [`LARGE_BODY_THRESHOLD`] bytes) that are
    /// delivered from now on, and replaces any earlier limit. No event follows.
    ///
    /// A large body that would take their sum past `max_bytes` while at least `min_messages` of
    /// them are unsettled is reported as [`Event::Discarded`]. So is every later large body, until
    /// the next `LimitBytes`. It does not apply to [`Method::Get`] or to an `auto_ack` consumer.
    ///
    /// Encoded properties that are over the threshold themselves count as part of the body.
    LimitBytes { channel: Generation, max_bytes: usize, min_messages: usize },
    /// Publishes `messages` in order. After [`Method::ConfirmSelect`] the result is
    /// [`Event::Confirmed`], with the channel's publishes numbered from 1.
    Publish { channel: Generation, messages: Vec<Publication> },
}

/// [`Command::LimitBytes`] applies to bodies of more than this many bytes.
pub const LARGE_BODY_THRESHOLD: usize = 16 << 10;

/// The AMQP method that settles a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettleMethod {
    /// `basic.ack` for this tag.
    Ack,
    /// `basic.ack` for this tag and every outstanding one below it.
    AckMultiple,
    /// `basic.reject` with requeue. Unlike a nack, it always counts toward a delivery limit.
    RejectRequeue,
    /// `basic.nack` with requeue. From RabbitMQ 4.3 it does not count toward a delivery limit.
    NackRequeue,
    /// `basic.reject` without requeue: dead-letters the message, or drops it if there is no DLX.
    Reject,
}

/// A synchronous AMQP method on a channel. The response is [`MethodResponse::Done`] unless stated.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Method {
    /// Opens the channel.
    OpenChannel,
    /// Closes the channel, which requeues its unsettled deliveries.
    CloseChannel,
    /// `confirm.select`.
    ConfirmSelect,
    /// `basic.qos` for the consumers started afterwards.
    Qos(u16),
    /// Starts a consumer. A channel has two only during a handover between consumers of one queue.
    Consume { queue: SmolStr, arguments: Headers, auto_ack: bool },
    /// Cancels the channel's oldest consumer. Its last deliveries are reported before the response.
    CancelOldest,
    /// Cancels the channel's newest consumer. Its last deliveries are reported before the response.
    CancelNewest,
    /// Declares an exchange.
    DeclareExchange(ExchangeSpec),
    /// Declares an exchange passively.
    DeclareExchangePassive(SmolStr),
    /// Deletes an exchange.
    DeleteExchange(SmolStr),
    /// Declares a queue. The response is [`MethodResponse::QueueDeclared`].
    DeclareQueue(QueueSpec),
    /// Declares a queue passively. The response is [`MethodResponse::QueueDeclared`].
    DeclareQueuePassive(SmolStr),
    /// Purges a queue's ready messages. The response is [`MethodResponse::MessageCount`].
    PurgeQueue(SmolStr),
    /// Deletes a queue. The response is [`MethodResponse::MessageCount`].
    DeleteQueue(SmolStr),
    /// Binds a queue or an exchange.
    Bind(BindingSpec),
    /// `basic.get` with manual acknowledgement. The response is [`MethodResponse::GetOk`].
    Get(SmolStr),
}

impl Method {
    /// Returns the method's name in the AMQP specification.
    pub fn name(&self) -> &'static str {
        match self {
            Self::OpenChannel => "channel.open",
            Self::CloseChannel => "channel.close",
            Self::ConfirmSelect => "confirm.select",
            Self::Qos(_) => "basic.qos",
            Self::Consume { .. } => "basic.consume",
            Self::CancelOldest | Self::CancelNewest => "basic.cancel",
            Self::DeclareExchange(_) | Self::DeclareExchangePassive(_) => "exchange.declare",
            Self::DeleteExchange(_) => "exchange.delete",
            Self::DeclareQueue(_) | Self::DeclareQueuePassive(_) => "queue.declare",
            Self::PurgeQueue(_) => "queue.purge",
            Self::DeleteQueue(_) => "queue.delete",
            Self::Bind(BindingSpec { destination: Destination::Queue(_), .. }) => "queue.bind",
            Self::Bind(_) => "exchange.bind",
            Self::Get(_) => "basic.get",
        }
    }
}

/// The response to a [`Method`].
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum MethodResponse {
    /// The method succeeded, and its response has no data.
    Done,
    /// The queue's name, its ready message count and its consumer count.
    QueueDeclared { name: SmolStr, message_count: u32, consumer_count: u32 },
    /// The number of messages that were purged or deleted.
    MessageCount(u32),
    /// A delivery tag and its message, unless the queue was empty.
    GetOk(Option<(u64, Message)>),
}

/// An event that a [`Transport`] reports.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Event {
    /// The handshake is complete.
    Connected { connection: Generation, server: ServerInfo },
    /// The connection has ended, with all its channels, or could not be established.
    Disconnected { connection: Generation, cause: ConnectionError },
    /// The broker has stopped reading from this connection because of a resource alarm.
    Blocked { connection: Generation, reason: String },
    /// The resource alarm has cleared.
    Unblocked { connection: Generation },
    /// The status of the connection's credentials has changed. Credentials that can neither change
    /// nor expire have no status.
    Credentials { connection: Generation, status: CredentialsStatus },
    /// The outstanding [`Method`] succeeded.
    Responded { channel: Generation, response: MethodResponse },
    /// The broker has closed the channel, or a library call on it has failed.
    ChannelClosed { channel: Generation, cause: AmqpError },
    /// A message for the channel's consumer.
    Delivered { channel: Generation, tag: u64, message: Message },
    /// The channel's next delivery is an RPC request that was read from the socket at `time`. An
    /// inline handler can keep the owner from seeing it until much later.
    RequestArrived { channel: Generation, time: Instant },
    /// A delivery whose body [`Command::LimitBytes`] dropped, in tag order among the others. It is
    /// unacked on the broker, and `tag` is settled as usual.
    Discarded { channel: Generation, tag: u64, body_size: usize },
    /// The broker has cancelled the channel's consumer. The channel stays open.
    Cancelled { channel: Generation },
    /// `basic.return` of an unroutable mandatory publish. It precedes the confirm.
    Returned { channel: Generation, routing_key: Bytes, properties: Bytes },
    /// An ack (`is_ack`) or nack of publish `tag` and, if `multiple`, of every earlier one.
    Confirmed { channel: Generation, tag: u64, multiple: bool, is_ack: bool },
}

impl Event {
    /// Returns the event's channel, or `None` if it concerns the whole connection.
    pub fn channel(&self) -> Option<Generation> {
        match self {
            Self::Connected { .. }
            | Self::Disconnected { .. }
            | Self::Credentials { .. }
            | Self::Blocked { .. }
            | Self::Unblocked { .. } => None,
            Self::Responded { channel, .. }
            | Self::ChannelClosed { channel, .. }
            | Self::Delivered { channel, .. }
            | Self::Discarded { channel, .. }
            | Self::RequestArrived { channel, .. }
            | Self::Cancelled { channel }
            | Self::Returned { channel, .. }
            | Self::Confirmed { channel, .. } => Some(*channel),
        }
    }
}

/// The outcome of refreshing an open connection's credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum CredentialsStatus {
    /// The credentials have not expired, and no refresh is failing.
    Valid,
    /// A refresh is failing for the reason in `detail`, which holds no secret.
    RefreshFailed { detail: String, is_expired: bool },
    /// New credentials need a new connection: they name another user, or were fetched after a 403.
    Changed { is_after_access_refused: bool },
}

/// The server properties and limits from the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerInfo {
    /// The `product` server property.
    pub product: ServerProduct,
    /// The `version` server property, or 0.0.0 if it has no number.
    pub version: ServerVersion,
    /// The negotiated frame size.
    pub frame_max: usize,
}

impl ServerInfo {
    /// Describes a RabbitMQ server of `version`.
    pub const fn rabbitmq(version: ServerVersion, frame_max: usize) -> Self {
        Self { product: ServerProduct::RabbitMq, version, frame_max }
    }
}

/// Which AMQP 0-9-1 implementation a server is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerProduct {
    /// RabbitMQ, or a commercial build of it.
    RabbitMq,
    /// Any other, which [`Config::allow_non_rabbitmq`](crate::Config::allow_non_rabbitmq) admits.
    Other,
}

impl ServerProduct {
    /// Parses the `product` server property. Commercial builds add a vendor's name to it.
    pub fn parse(product: &str) -> Self {
        if product.to_ascii_lowercase().contains("rabbitmq") { Self::RabbitMq } else { Self::Other }
    }
}

/// A server's version. A pre-release compares equal to its release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the fields are those of semantic versioning")]
pub struct ServerVersion {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl ServerVersion {
    /// Returns the version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// Parses the `version` server property, such as `4.2.5`, `4.3.0-rc.1` or
    /// `tanzu+rabbitmq.v4.0.0.dev`. A missing component is 0.
    pub fn parse(version: &str) -> Self {
        let from_first_digit = version.trim_start_matches(|c: char| !c.is_ascii_digit());
        let mut parts = from_first_digit.split(|c: char| !c.is_ascii_digit() && c != '.');
        let components = parts.next().unwrap_or_default().split('.');
        let mut numbers = components.map_while(|component| component.parse().ok()).fuse();
        let mut next_number = || numbers.next().unwrap_or(0);
        Self { major: next_number(), minor: next_number(), patch: next_number() }
    }
}

impl fmt::Display for ServerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// The reply code and text with which the broker closed a channel or a connection.
#[doc(alias("channel exception", "connection exception", "reply code"))]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} ({code})", text.escape_debug().to_string().replace("\\'", "'"))]
pub struct AmqpError {
    /// The AMQP reply code, or 0 if the client library failed instead.
    pub code: u16,
    /// The reply text.
    pub text: String,
}

impl AmqpError {
    /// The user lacks a permission, or the name is reserved.
    pub const ACCESS_REFUSED: u16 = 403;
    /// There is no such queue or exchange.
    pub const NOT_FOUND: u16 = 404;
    /// The queue is exclusive to another connection.
    pub const RESOURCE_LOCKED: u16 = 405;
    /// An argument is invalid or conflicts with what exists.
    pub const PRECONDITION_FAILED: u16 = 406;
    /// The virtual host is missing or closed to this user.
    pub const NOT_ALLOWED: u16 = 530;
}

/// The reason that a connection ended or could not be established. It never contains a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectionError {
    /// The host name did not resolve, or the socket failed or was closed.
    #[error("{0}")]
    Network(String),
    /// The broker did not respond before a configured timeout.
    #[error("{operation} timed out after {timeout:?} (`{setting}`)")]
    TimedOut {
        /// What timed out: `connect`, or an AMQP method such as `queue.declare`.
        operation: &'static str,
        /// The value of `setting`.
        timeout: Duration,
        /// The name of the [`Config`](crate::Config) setting.
        setting: &'static str,
    },
    /// The broker sent `connection.close`, or does not support the SASL mechanism.
    #[error("the broker closed the connection: {0}")]
    Refused(AmqpError),
    /// TLS could not be set up, or the peer was not trusted.
    #[error("TLS failed: {0}")]
    Tls(String),
    /// The credentials callback, or the read of `password_file`, failed.
    #[error("cannot fetch credentials: {0}")]
    Credentials(String),
    /// The client replaced the connection in order to log in with new credentials.
    #[error("the connection was replaced because its credentials changed")]
    CredentialsChanged,
    /// The server is not RabbitMQ, and the configuration does not allow that.
    #[error(
        "the server's product is {product:?}, not RabbitMQ, so the delivery guarantees do not \
         hold; set allow_non_rabbitmq to connect anyway"
    )]
    UnsupportedServer {
        /// The `product` server property.
        product: String,
    },
    /// The client closed the connection.
    #[error("the connection was closed")]
    Closed,
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn missing_version_components_are_zero() {
        for (text, expected) in
            [("", "0.0.0"), ("dev", "0.0.0"), ("4", "4.0.0"), ("4.3-rc.1", "4.3.0")]
        {
            assert_eq!(ServerVersion::parse(text).to_string(), expected, "{text}");
        }
    }

    #[test]
    fn commercial_builds_are_rabbitmq_and_other_servers_are_not() {
        for product in ["RabbitMQ", "Tanzu RabbitMQ"] {
            assert_eq!(ServerProduct::parse(product), ServerProduct::RabbitMq);
        }
        for product in ["LavinMQ", "qpid", ""] {
            assert_eq!(ServerProduct::parse(product), ServerProduct::Other);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn version_parsing_ignores_vendor_prefix_and_prerelease_suffix(
            (major, minor, patch) in any::<(u32, u32, u32)>(),
            prefix in "|v|tanzu\\+rabbitmq\\.v",
            suffix in "([-+~.][a-z0-9.+]{0,12})?",
        ) {
            let parsed = ServerVersion::parse(&format!("{prefix}{major}.{minor}.{patch}{suffix}"));
            prop_assert_eq!(parsed, ServerVersion::new(major, minor, patch));
        }

        #[test]
        fn any_version_text_parses_to_a_version_that_round_trips(text in "[0-9.\\PC]{0,24}") {
            let parsed = ServerVersion::parse(&text);
            prop_assert_eq!(ServerVersion::parse(&parsed.to_string()), parsed);
        }
    }
}
