//! A received message, with lazily decoded properties.

use super::{FieldValue, Headers, Properties, PropertyIndex, peek_property, table};
use bytes::Bytes;
use smol_str::SmolStr;
use std::{fmt, sync::OnceLock};

/// A received message. It is immutable and cheap to clone, and any thread may read it.
///
/// Properties are decoded on first access, so a handler that does not read them pays nothing for
/// them.
#[doc(alias = "Delivery")]
#[derive(Clone)]
pub struct Message {
    exchange: SmolStr,
    routing_key: SmolStr,
    /// Set only if the routing key is not valid UTF-8.
    binary_routing_key: Option<Box<[u8]>>,
    encoded_properties: Bytes,
    decoded_properties: OnceLock<Box<Properties>>,
    body: Bytes,
    redelivered: bool,
    /// Whether the exchange and routing key were restored from headers, which any publisher can
    /// forge, instead of being reported by the broker.
    is_restored: bool,
}

impl Message {
    /// Creates a message from the fields of a delivery. `properties` has the format of
    /// [`Properties::encode`].
    pub fn from_wire(exchange: &[u8], routing_key: &[u8], properties: Bytes, body: Bytes) -> Self {
        let decode_lossy = |bytes| match str::from_utf8(bytes) {
            Ok(text) => (SmolStr::new(text), None),
            Err(_) => (String::from_utf8_lossy(bytes).into(), Some(bytes.into())),
        };
        let (routing_key, binary_routing_key) = decode_lossy(routing_key);
        Self {
            exchange: decode_lossy(exchange).0,
            routing_key,
            binary_routing_key,
            encoded_properties: properties,
            decoded_properties: OnceLock::new(),
            body,
            redelivered: false,
            is_restored: false,
        }
    }

    /// Returns this message with its `redelivered` flag set to the given value.
    #[must_use]
    pub fn with_redelivered(mut self, redelivered: bool) -> Self {
        self.redelivered = redelivered;
        self
    }

    /// Returns the exchange that the message was published to. On a retry, a handler still sees the
    /// original exchange.
    pub fn exchange(&self) -> &str {
        &self.exchange
    }

    /// Returns the routing key that the message was published with. On a retry, a handler still
    /// sees the original key.
    pub fn routing_key(&self) -> &str {
        &self.routing_key
    }

    /// Returns the raw routing key, which differs from [`routing_key`](Self::routing_key) only if
    /// it is not valid UTF-8.
    pub fn routing_key_bytes(&self) -> &[u8] {
        self.binary_routing_key.as_deref().unwrap_or(self.routing_key.as_bytes())
    }

    /// Returns the body.
    #[doc(alias = "payload")]
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Returns whether the broker has delivered this message before, so that it may be a duplicate.
    pub fn redelivered(&self) -> bool {
        self.redelivered
    }

    /// Returns all properties, and decodes them on the first call.
    pub fn properties(&self) -> &Properties {
        self.decoded_properties
            .get_or_init(|| Box::new(Properties::decode(&self.encoded_properties)))
    }

    /// Returns the properties in the format of [`Properties::encode`].
    pub fn encoded_properties(&self) -> &Bytes {
        &self.encoded_properties
    }

    /// Returns all headers.
    pub fn headers(&self) -> &Headers {
        &self.properties().headers
    }

    /// Returns the header `name`, without decoding the other headers.
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<FieldValue> {
        table::find(peek_property(&self.encoded_properties, PropertyIndex::Headers)?, name.as_ref())
    }

    /// Returns the message id, if it is present and valid UTF-8.
    pub fn message_id(&self) -> Option<&str> {
        self.peek_text_property(PropertyIndex::MessageId)
    }

    /// Returns the content type, if it is present and valid UTF-8.
    pub fn content_type(&self) -> Option<&str> {
        self.peek_text_property(PropertyIndex::ContentType)
    }

    /// Returns the content encoding, if it is present and valid UTF-8.
    pub fn content_encoding(&self) -> Option<&str> {
        self.peek_text_property(PropertyIndex::ContentEncoding)
    }

    pub(crate) fn into_restored(mut self) -> Self {
        self.is_restored = true;
        self
    }

    pub(crate) fn is_restored(&self) -> bool {
        self.is_restored
    }

    pub(crate) fn with_body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }

    fn peek_text_property(&self, index: PropertyIndex) -> Option<&str> {
        str::from_utf8(peek_property(&self.encoded_properties, index)?).ok()
    }
}

/// Omits the headers and the body, which may contain secrets.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .field("message_id", &self.message_id())
            .field("body_len", &self.body.len())
            .field("redelivered", &self.redelivered)
            .finish_non_exhaustive()
    }
}
