//! Custom deserializers, and the selection of a deserializer by content type.

use super::{BodyEncoding, BodyKind};
use crate::byte_order_mark::strip_byte_order_mark;
use crate::{Failure, Message};

/// The deserializing half of a serializer; [`IntoBody`](crate::IntoBody) is the serializing half.
/// A handler uses it through [`Decoded`].
///
/// A tuple of serializers with the same `Value` is a serializer that selects by content type.
#[doc(alias("deserializer", "codec"))]
pub trait FromBody: 'static {
    /// The type that a body decodes to.
    type Value: Send + 'static;

    /// Returns whether this serializer decodes `media_type`, which is in lower case and has no
    /// parameters.
    fn accepts(media_type: &str) -> bool;

    /// Decodes `body`. `media_type` has passed [`accepts`](Self::accepts), or is `None` if the
    /// message has no content type.
    ///
    /// `body` is already decompressed, and transcoded to UTF-8 if it declares a charset. Report a
    /// malformed body with [`Failure::decode`].
    fn from_body(media_type: Option<&str>, body: &[u8]) -> Result<Self::Value, Failure>;
}

/// An extractor that decodes the body with the serializer in `S` that accepts its content type.
///
/// The first serializer decodes a message without a content type. A message whose content type no
/// serializer accepts is dead-lettered.
///
/// ```
/// use rabbitkit_core::{Blocking, FromBody, Router, prelude::*};
///
/// struct Csv;
///
/// impl FromBody for Csv {
///     type Value = Vec<String>;
///
///     fn accepts(media_type: &str) -> bool {
///         media_type == "text/csv"
///     }
///
///     fn from_body(_: Option<&str>, body: &[u8]) -> Result<Vec<String>, Failure> {
///         let text = str::from_utf8(body).map_err(Failure::decode)?;
///         Ok(text.split(',').map(String::from).collect())
///     }
/// }
///
/// fn greet(Decoded(names): Decoded<(Json<Vec<String>>, Csv)>) {
///     assert_eq!(names, ["a", "b"]);
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("names"), greet);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "names", Json(["a", "b"]));
/// broker.publish_all([Outgoing::new("", "names", "a,b").content_type("text/csv")]);
/// assert_eq!(broker.settlements("names"), [Settlement::Ack; 2]);
/// ```
#[doc(alias = "content negotiation")]
#[derive(Debug)]
pub struct Decoded<S: FromBody>(pub S::Value);

/// Decodes an RPC reply with `S`. `is_transformed` is whether a transform has replaced its body.
pub(crate) fn decode_reply<S: FromBody>(
    reply: &Message,
    is_transformed: bool,
) -> Result<S::Value, Failure> {
    let declared = BodyEncoding::from_properties(reply.encoded_properties());
    let encoding = if is_transformed { declared.into_charset_only() } else { declared };
    let media_type = parse_media_type(reply);
    encoding.decode(reply.body().clone(), BodyKind::Text, |body| {
        deserialize_body::<S>(media_type.as_deref(), body)
    })
}

/// Calls the serializer `S`, which need not handle a byte-order mark in a textual media type.
pub(crate) fn deserialize_body<S: FromBody>(
    media_type: Option<&str>,
    body: &[u8],
) -> Result<S::Value, Failure> {
    let is_text = media_type.is_some_and(|name| {
        name.starts_with("text/")
            || ["json", "xml", "yaml"].iter().any(|suffix| name.ends_with(suffix))
    });
    S::from_body(media_type, if is_text { strip_byte_order_mark(body) } else { body })
}

/// Returns the content type in lower case, without parameters.
pub(crate) fn parse_media_type(message: &Message) -> Option<String> {
    let declared = message.content_type()?.split(';').next()?.trim();
    (!declared.is_empty()).then(|| declared.to_ascii_lowercase())
}

macro_rules! impl_from_body_for_tuples {
    ($first:ident) => {};
    ($first:ident $($rest:ident)+) => {
        impl<$first: FromBody, $($rest: FromBody<Value = $first::Value>),+> FromBody for ($first, $($rest),+) {
            type Value = $first::Value;

            fn accepts(media_type: &str) -> bool {
                $first::accepts(media_type) $(|| $rest::accepts(media_type))+
            }

            fn from_body(media_type: Option<&str>, body: &[u8]) -> Result<Self::Value, Failure> {
                if !media_type.is_none_or($first::accepts) {
                    $(if media_type.is_some_and($rest::accepts) {
                        return $rest::from_body(media_type, body);
                    })+
                }
                $first::from_body(media_type, body)
            }
        }
        impl_from_body_for_tuples!($($rest)+);
    };
}

impl_from_body_for_tuples!(S1 S2 S3 S4 S5 S6);
