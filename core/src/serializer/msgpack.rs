//! The MessagePack serializer.

use super::FromBody;
use crate::{Body, Failure, IntoBody, InvalidMessage, ShortStr};
use serde::{Serialize, de::DeserializeOwned};

/// The nesting limit. It equals serde_json's, and is far too low to overflow a worker's stack.
const MAX_DEPTH: usize = 128;

/// A MessagePack body. Extracts any `Deserialize` type, and publishes any `Serialize` type.
///
/// Structs are serialized as maps, so that other languages see the field names. The extractor
/// ignores the content type; use [`Decoded`](crate::Decoded) to check it.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// fn plot(MsgPack(point): MsgPack<(i32, i32)>) {
///     assert_eq!(point, (3, 4));
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("points"), plot);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "points", MsgPack((3, 4)));
/// assert_eq!(broker.settlements("points"), [Settlement::Ack]);
/// ```
#[doc(alias = "MessagePack")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MsgPack<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromBody for MsgPack<T> {
    type Value = T;

    fn accepts(media_type: &str) -> bool {
        let subtype = media_type.strip_prefix("application/");
        matches!(subtype, Some("msgpack" | "x-msgpack" | "vnd.msgpack"))
            || media_type.ends_with("+msgpack")
    }

    fn from_body(_: Option<&str>, mut body: &[u8]) -> Result<T, Failure> {
        let mut deserializer = rmp_serde::Deserializer::new(&mut body);
        deserializer.set_max_depth(MAX_DEPTH);
        let value = T::deserialize(&mut deserializer)
            .map_err(|error| Failure::decode(format_args!("invalid MessagePack: {error}")))?;
        // Any ASCII byte is a valid positive fixint, so text would decode without this check.
        if !body.is_empty() {
            let trailing_size = body.len();
            return Err(Failure::decode(format_args!(
                "invalid MessagePack: {trailing_size} bytes follow the value"
            )));
        }
        Ok(value)
    }
}

impl<T: Serialize> IntoBody for MsgPack<T> {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        let bytes = rmp_serde::to_vec_named(&self.0)
            .map_err(|error| InvalidMessage::Encoding(error.to_string()))?;
        let content_type = Some(ShortStr::from_static("application/msgpack"));
        Ok(Body { bytes: bytes.into(), content_type })
    }
}
