//! The JSON serializer.

use super::{FromBody, text::decode_utf8};
use crate::{Body, Failure, IntoBody, InvalidMessage, ShortStr};
use serde::{Serialize, de::DeserializeOwned};
use serde_path_to_error::Segment;

/// A JSON body. Extracts any `Deserialize` type, and publishes any `Serialize` type.
///
/// The extractor applies a declared charset and content encoding. It ignores the media type, which
/// senders spell inconsistently or omit. A body that fails to decode is dead-lettered, with an
/// error that names the field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> Json<T> {
    /// Decodes the UTF-8 `body` as the extractor does.
    pub fn from_bytes(body: &[u8]) -> Result<Self, Failure> {
        let text = decode_utf8(body)?;
        serde_json::from_str(text).map(Self).map_err(|error| {
            // Path tracking is slow, so it runs only in this second pass over an invalid body.
            let mut deserializer = serde_json::Deserializer::from_str(text);
            let is_named = |segment: &Segment| !matches!(segment, Segment::Unknown);
            let path_error = serde_path_to_error::deserialize::<_, T>(&mut deserializer).err();
            match path_error.filter(|path_error| path_error.path().iter().any(is_named)) {
                Some(path_error) => {
                    let path = path_error.path();
                    Failure::decode(format_args!("invalid JSON at `{path}`: {error}"))
                }
                None => Failure::decode(format_args!("invalid JSON: {error}")),
            }
        })
    }
}

impl<T: DeserializeOwned + Send + 'static> FromBody for Json<T> {
    type Value = T;

    fn accepts(media_type: &str) -> bool {
        matches!(media_type, "application/json" | "text/json") || media_type.ends_with("+json")
    }

    fn from_body(_: Option<&str>, body: &[u8]) -> Result<T, Failure> {
        Self::from_bytes(body).map(|json| json.0)
    }
}

impl<T: Serialize> IntoBody for Json<T> {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        // Large enough that most messages need no reallocation.
        let mut bytes = Vec::with_capacity(512);
        serde_json::to_writer(&mut bytes, &self.0)
            .map_err(|error| InvalidMessage::Encoding(error.to_string()))?;
        let content_type = Some(ShortStr::from_static("application/json"));
        Ok(Body { bytes: bytes.into(), content_type })
    }
}
