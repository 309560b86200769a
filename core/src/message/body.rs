//! Encoded message bodies, and the conversion of values to bodies.

use super::{InvalidMessage, ShortStr};
use bytes::Bytes;
use std::fmt;

/// An encoded body and its content type.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Body {
    /// The encoded payload.
    pub bytes: Bytes,
    /// The MIME type, if the encoding has one.
    pub content_type: Option<ShortStr>,
}

/// Omits the bytes, which may contain secrets.
impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("len", &self.bytes.len())
            .field("content_type", &self.content_type)
            .finish()
    }
}

/// A value that can be published as a message body. Implement it to add a custom serializer.
#[doc(alias("serializer", "payload"))]
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the body of a message",
    note = "wrap a serializable value as `Json(value)`, or pass text or bytes"
)]
pub trait IntoBody {
    /// Encodes the value.
    fn into_body(self) -> Result<Body, InvalidMessage>;
}

impl IntoBody for Body {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        Ok(self)
    }
}

impl IntoBody for Bytes {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        Ok(Body { bytes: self, content_type: None })
    }
}

impl IntoBody for Vec<u8> {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        Bytes::from(self).into_body()
    }
}

impl IntoBody for &[u8] {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        Bytes::copy_from_slice(self).into_body()
    }
}

impl<const N: usize> IntoBody for &[u8; N] {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        self.as_slice().into_body()
    }
}

impl IntoBody for String {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        let content_type = Some(ShortStr::from_static("text/plain; charset=utf-8"));
        Ok(Body { bytes: self.into(), content_type })
    }
}

impl IntoBody for &str {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        self.to_owned().into_body()
    }
}
