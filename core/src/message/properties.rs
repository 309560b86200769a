//! Message properties and their encoding in a content header frame.

use super::{ByteReader, Headers, InvalidMessage, ShortStr, table};
use bytes::{BufMut, Bytes};

/// The AMQP properties of a message, including its headers.
#[doc(alias = "BasicProperties")]
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Properties {
    /// The MIME type of the body.
    pub content_type: Option<ShortStr>,
    /// The encoding of the body, such as `gzip`.
    pub content_encoding: Option<ShortStr>,
    /// Application headers.
    pub headers: Headers,
    /// Whether the message survives a broker restart in a classic queue.
    pub delivery_mode: Option<DeliveryMode>,
    /// The message priority. On queues that support priorities, higher values are delivered first.
    pub priority: Option<u8>,
    /// Matches an RPC reply to its request.
    pub correlation_id: Option<ShortStr>,
    /// The queue to which an RPC reply is published.
    pub reply_to: Option<ShortStr>,
    /// The per-message TTL, as a decimal number of milliseconds.
    #[doc(alias = "TTL")]
    pub expiration: Option<ShortStr>,
    /// The message id. Publishing generates a UUID if it is `None`.
    pub message_id: Option<ShortStr>,
    /// By convention, seconds since the Unix epoch.
    pub timestamp: Option<u64>,
    /// The application-defined message type: the AMQP `type` property.
    pub message_type: Option<ShortStr>,
    /// The publishing user. RabbitMQ rejects a name other than the connection's user.
    pub user_id: Option<ShortStr>,
    /// The publishing application.
    pub app_id: Option<ShortStr>,
    /// Reserved by AMQP, and passed through unchanged.
    pub cluster_id: Option<ShortStr>,
}

/// Whether a message is written to disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeliveryMode {
    /// Lost from a classic queue when the broker restarts.
    Transient = 1,
    /// Survives a broker restart.
    Persistent = 2,
}

/// The index of a property in the encoded property list.
#[derive(Clone, Copy)]
pub(crate) enum PropertyIndex {
    ContentType = 0,
    ContentEncoding = 1,
    Headers = 2,
    Priority = 4,
    CorrelationId = 5,
    ReplyTo = 6,
    Expiration = 7,
    MessageId = 8,
    MessageType = 10,
    UserId = 11,
}

/// Iterates over the 14 properties in wire order. Yields each value without its length prefix, or
/// `None` if the property is absent.
fn iter_properties(encoded: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut reader = ByteReader(encoded);
    let flags = reader.read_u16().unwrap_or(0);
    (0..14).map(move |index| match index {
        _ if flags & (0x8000 >> index) == 0 => None,
        2 => reader.read_long_string(),
        3 | 4 => reader.read_bytes(1),
        9 => reader.read_bytes(8),
        _ => reader.read_short_string(),
    })
}

/// Reads one property without decoding the others.
pub(crate) fn peek_property(encoded: &[u8], index: PropertyIndex) -> Option<&[u8]> {
    if ByteReader(encoded).read_u16()? & (0x8000 >> index as usize) == 0 {
        return None;
    }
    iter_properties(encoded).nth(index as usize)?
}

/// Reads several properties in one pass, without decoding the others. `indexes` must be ascending.
pub(crate) fn peek_properties<const N: usize>(
    encoded: &[u8],
    indexes: [PropertyIndex; N],
) -> [Option<&[u8]>; N] {
    let flags = ByteReader(encoded).read_u16().unwrap_or(0);
    let mut values = iter_properties(encoded);
    let mut next_index = 0;
    indexes.map(|index| {
        let index = index as usize;
        if flags & (0x8000 >> index) == 0 {
            return None;
        }
        let skip_count = index - next_index;
        next_index = index + 1;
        values.nth(skip_count)?
    })
}

impl Properties {
    /// Decodes the property flags and property list of a content header. Never fails, even on
    /// malformed input.
    pub fn decode(encoded: &Bytes) -> Self {
        let mut values = iter_properties(encoded);
        let mut next = || values.next().flatten();
        let to_short_str =
            |value: Option<&[u8]>| value.map(|bytes| encoded.slice_ref(bytes).into());
        Self {
            content_type: to_short_str(next()),
            content_encoding: to_short_str(next()),
            headers: next().map(table::decode).unwrap_or_default(),
            delivery_mode: next().map(|mode| match mode {
                [2] => DeliveryMode::Persistent,
                _ => DeliveryMode::Transient,
            }),
            priority: next().and_then(|value| ByteReader(value).read_u8()),
            correlation_id: to_short_str(next()),
            reply_to: to_short_str(next()),
            expiration: to_short_str(next()),
            message_id: to_short_str(next()),
            timestamp: next().and_then(|value| ByteReader(value).read_u64()),
            message_type: to_short_str(next()),
            user_id: to_short_str(next()),
            app_id: to_short_str(next()),
            cluster_id: to_short_str(next()),
        }
    }

    /// Encodes the property flags and property list of a content header.
    ///
    /// # Errors
    /// Fails, naming the property or header, if AMQP cannot represent a value.
    pub fn encode(&self) -> Result<Bytes, InvalidMessage> {
        let mut encoder =
            PropertyEncoder { bytes: Vec::with_capacity(64), flags: 0, next_flag: 0x8000 };
        encoder.bytes.put_u16(0);
        encoder.put_short_string("content type", &self.content_type)?;
        encoder.put_short_string("content encoding", &self.content_encoding)?;
        if encoder.push_flag(!self.headers.is_empty()) {
            table::encode(&self.headers, &mut encoder.bytes)?;
        }
        encoder.put_fixed(self.delivery_mode.map(|mode| [mode as u8]));
        encoder.put_fixed(self.priority.map(u8::to_be_bytes));
        encoder.put_short_string("correlation id", &self.correlation_id)?;
        encoder.put_short_string("reply-to address", &self.reply_to)?;
        encoder.put_short_string("expiration", &self.expiration)?;
        encoder.put_short_string("message id", &self.message_id)?;
        encoder.put_fixed(self.timestamp.map(u64::to_be_bytes));
        encoder.put_short_string("message type", &self.message_type)?;
        encoder.put_short_string("user id", &self.user_id)?;
        encoder.put_short_string("app id", &self.app_id)?;
        encoder.put_short_string("cluster id", &self.cluster_id)?;
        encoder.bytes[..2].copy_from_slice(&encoder.flags.to_be_bytes());
        Ok(encoder.bytes.into())
    }
}

struct PropertyEncoder {
    bytes: Vec<u8>,
    flags: u16,
    next_flag: u16,
}

impl PropertyEncoder {
    /// Sets the next property flag to `is_present`, and returns `is_present`.
    fn push_flag(&mut self, is_present: bool) -> bool {
        if is_present {
            self.flags |= self.next_flag;
        }
        self.next_flag >>= 1;
        is_present
    }

    fn put_short_string(
        &mut self,
        property_name: &'static str,
        text: &Option<ShortStr>,
    ) -> Result<(), InvalidMessage> {
        self.push_flag(text.is_some());
        if let Some(text) = text {
            table::put_short_string(property_name, text.as_bytes(), &mut self.bytes)?;
        }
        Ok(())
    }

    fn put_fixed<const N: usize>(&mut self, value: Option<[u8; N]>) {
        self.push_flag(value.is_some());
        if let Some(value) = value {
            self.bytes.extend_from_slice(&value);
        }
    }
}
