//! The stored record of a handled message. The Python package reads and writes the plain and JSON
//! formats, and treats any other record as a handled message without a result.

use crate::{Body, ShortStr};
use bytes::Bytes;

const COMPLETED_RECORD: &[u8] = b"completed";
const JSON_REPLY_PREFIX: &[u8] = br#"{"s":"completed","v":1,"r":"#;
const JSON_CONTENT_TYPE: &str = "application/json";
/// Followed by a one-byte content type length, the content type and the body.
const BINARY_REPLY_PREFIX: &[u8] = b"reply:";

const MAX_REPLY_SIZE: usize = 64 << 10;

pub(super) fn encode(reply: Option<&Body>) -> Bytes {
    let Some(Body { bytes, content_type }) = reply else {
        return Bytes::from_static(COMPLETED_RECORD);
    };
    let content_type = content_type.as_ref().map_or(&[][..], ShortStr::as_bytes);
    match u8::try_from(content_type.len()) {
        Ok(_) if bytes.len() > MAX_REPLY_SIZE => {
            tracing::warn!(
                size = bytes.len(),
                "the reply exceeds 64 KiB and is not stored for `Dedup::replay_replies`"
            );
            encode(None)
        }
        Ok(_) if content_type == JSON_CONTENT_TYPE.as_bytes() => {
            [JSON_REPLY_PREFIX, bytes, b"}"].concat().into()
        }
        Ok(len) => [BINARY_REPLY_PREFIX, &[len], content_type, bytes].concat().into(),
        Err(_) => encode(None),
    }
}

/// Returns the reply in `record`, if it has one.
pub(super) fn decode(record: &Bytes) -> Option<Body> {
    let (content_type, body) = match record.strip_prefix(JSON_REPLY_PREFIX) {
        Some(rest) => (JSON_CONTENT_TYPE.as_bytes(), rest.strip_suffix(b"}")?),
        None => {
            let (len, rest) = record.strip_prefix(BINARY_REPLY_PREFIX)?.split_first()?;
            rest.split_at_checked((*len).into())?
        }
    };
    let content_type = (!content_type.is_empty()).then(|| content_type.into());
    Some(Body { bytes: record.slice_ref(body), content_type })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{option, prelude::*, sample::select};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn reply_round_trips(
            bytes in any::<Vec<u8>>(),
            content_type in option::of(select(&[JSON_CONTENT_TYPE, "text/plain"][..])),
        ) {
            let reply = Body { bytes: bytes.into(), content_type: content_type.map(Into::into) };
            prop_assert_eq!(decode(&encode(Some(&reply))), Some(reply));
            prop_assert_eq!(decode(&encode(None)), None);
        }
    }
}
