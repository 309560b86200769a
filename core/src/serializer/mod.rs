//! Serializers, which convert between message bodies and typed values.

mod amqp10;
mod codec;
mod decoded;
mod encoding;
#[cfg(feature = "json")]
mod json;
#[cfg(feature = "msgpack")]
mod msgpack;
#[cfg(feature = "protobuf")]
mod protobuf;
mod text;

#[cfg(feature = "json")]
pub(crate) use amqp10::MESSAGE_TYPE as AMQP10_MESSAGE_TYPE;
#[cfg(any(feature = "gzip", feature = "zstd"))]
pub(crate) use codec::{Codec, DEFAULT_MAX_INFLATED_SIZE, check_inflated_size};
pub use decoded::{Decoded, FromBody};
pub(crate) use decoded::{decode_reply, deserialize_body, parse_media_type};
pub(crate) use encoding::{BodyEncoding, BodyKind, is_received_body};
#[cfg(feature = "json")]
pub use json::Json;
#[cfg(feature = "msgpack")]
pub use msgpack::MsgPack;
#[cfg(feature = "protobuf")]
pub use protobuf::Protobuf;
pub(crate) use text::decode_utf8;
