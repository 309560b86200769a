//! The extractors that read the message body.

use super::{Context, FromMessage};
use crate::{
    Decoded, Failure, FromBody,
    offload::{exceeds_offload_threshold, offload},
    serializer::{
        BodyEncoding, BodyKind, decode_utf8, deserialize_body, is_received_body, parse_media_type,
    },
};
use bytes::Bytes;

/// Runs `deserialize` on the attempt's body, with its declared encodings undone. Work on 256 KiB or
/// more is moved off the async runtime.
async fn decode_body<T: Send + 'static>(
    cx: &Context<'_>,
    kind: BodyKind,
    deserialize: impl FnOnce(&[u8]) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let encoding = get_remaining_encoding(cx);
    if encoding.is_plain() && !exceeds_offload_threshold(cx.body().len()) {
        return deserialize(cx.body());
    }
    let size = encoding.estimate_size(cx.body());
    let body = cx.body().clone();
    let decode = move || encoding.decode(body, kind, deserialize);
    if exceeds_offload_threshold(size) {
        offload(cx.route.runtime.as_dyn(), decode).await
    } else {
        decode()
    }
}

/// Returns the encodings that still apply to `cx.body()`. The properties describe the received
/// body: a transform that replaces it has undone its content encoding, and a body that a
/// middleware sets is treated as unencoded.
fn get_remaining_encoding(cx: &Context<'_>) -> BodyEncoding {
    let message = cx.message();
    let declared = BodyEncoding::from_properties(message.encoded_properties());
    if is_received_body(cx.body(), message.body()) {
        declared
    } else if cx.route.plan.transforms.is_empty() {
        BodyEncoding::default()
    } else {
        declared.into_charset_only()
    }
}

/// Implements `extract_optional` for a body extractor: returns `None` if the body is empty.
async fn extract_optional_body<M, E: FromMessage<M>>(
    cx: &mut Context<'_>,
) -> Result<Option<E>, Failure> {
    if cx.body().is_empty() { Ok(None) } else { E::extract(cx).await.map(Some) }
}

/// Extracts the body without copying it.
impl<M> FromMessage<M> for Bytes {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(cx.body().clone())
    }
}

/// Extracts a copy of the body.
impl<M> FromMessage<M> for Vec<u8> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(cx.body().to_vec())
    }
}

/// Extracts the body as text, decoded according to its content encoding and charset, without a
/// byte-order mark.
impl<M> FromMessage<M> for String {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        decode_body(cx, BodyKind::Text, |body| decode_utf8(body).map(String::from)).await
    }
}

impl<M, S: FromBody> FromMessage<M> for Decoded<S> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        match parse_media_type(cx.message()) {
            Some(unsupported) if !S::accepts(&unsupported) => Err(Failure::decode(format_args!(
                "the handler has no serializer for content type {unsupported:?}"
            ))),
            media_type => {
                let deserialize =
                    move |body: &[u8]| deserialize_body::<S>(media_type.as_deref(), body);
                decode_body(cx, BodyKind::Text, deserialize).await.map(Self)
            }
        }
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        extract_optional_body::<M, _>(cx).await
    }
}

#[cfg(feature = "json")]
impl<M, T: serde::de::DeserializeOwned + Send + 'static> FromMessage<M> for crate::Json<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        decode_body(cx, BodyKind::Text, Self::from_bytes).await
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        extract_optional_body::<M, _>(cx).await
    }
}

#[cfg(feature = "msgpack")]
impl<M, T: serde::de::DeserializeOwned + Send + 'static> FromMessage<M> for crate::MsgPack<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        decode_body(cx, BodyKind::Binary, |body| Self::from_body(None, body)).await.map(Self)
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        extract_optional_body::<M, _>(cx).await
    }
}

#[cfg(feature = "protobuf")]
impl<M, T: prost::Message + Default + 'static> FromMessage<M> for crate::Protobuf<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        decode_body(cx, BodyKind::Binary, |body| Self::from_body(None, body)).await.map(Self)
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        extract_optional_body::<M, _>(cx).await
    }
}
