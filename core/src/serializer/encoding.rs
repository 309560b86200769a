//! The encodings that a message declares for its body, and how extractors undo them.

use super::{
    amqp10,
    codec::{Codec, DEFAULT_MAX_INFLATED_SIZE},
    text::Charset,
};
use crate::{
    Failure,
    message::{PropertyIndex, peek_properties, table},
};
use bytes::Bytes;

/// Each layer can inflate to the size limit, so their number bounds the work for one message.
const MAX_CODEC_COUNT: usize = 4;

/// Whether a deserializer reads text, to which a charset applies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BodyKind {
    Text,
    #[cfg(any(feature = "msgpack", feature = "protobuf"))]
    Binary,
}

/// The encodings that the properties of a message declare for its body.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct BodyEncoding {
    is_amqp10_value: bool,
    /// The compression codecs, in the order that the sender applied them.
    codecs: Vec<Codec>,
    /// The first content encoding that is not supported.
    unsupported_name: Option<String>,
    /// `None` for UTF-8. The error is an unsupported label.
    charset: Option<Result<Charset, String>>,
}

impl BodyEncoding {
    /// The header in which kombu, and so Celery, names its codec.
    pub const KOMBU_HEADER: &str = "compression";

    /// Parses encoded `properties`. Does not allocate for an uncompressed UTF-8 body.
    pub fn from_properties(properties: &[u8]) -> Self {
        use PropertyIndex::{ContentEncoding, ContentType, Headers, MessageType};
        let [content_type, content_encoding, headers, message_type] =
            peek_properties(properties, [ContentType, ContentEncoding, Headers, MessageType]);
        let mut encoding =
            Self { is_amqp10_value: message_type == Some(amqp10::MESSAGE_TYPE), ..Self::default() };
        let compression =
            headers.and_then(|headers| table::find(headers, Self::KOMBU_HEADER.as_bytes()));
        if let Some(media_type) = compression.as_ref().and_then(|value| value.as_str()) {
            encoding.add_kombu_compression(media_type);
        }
        if let Some(list) = content_encoding {
            // Spring AMQP appends the charset, after a comma or a colon.
            for name in String::from_utf8_lossy(list).split([',', ':']) {
                encoding.add_content_encoding(name.trim());
            }
        }
        if let Some(label) = content_type.and_then(find_charset_parameter) {
            let label = String::from_utf8_lossy(label);
            encoding.charset = Some(Charset::from_label(&label).ok_or_else(|| label.into_owned()));
        }
        encoding.charset.take_if(|charset| *charset == Ok(Charset::Utf8));
        encoding
    }

    /// Kombu names its codec with a media type. Any other value is the application's own header.
    fn add_kombu_compression(&mut self, media_type: &str) {
        match media_type {
            // Despite the name, kombu writes the zlib format.
            "application/x-gzip" => self.add_codec(Some(Codec::Deflate), media_type),
            "application/zstd" => self.add_codec(Some(Codec::Zstd), media_type),
            _ if media_type.starts_with("application/") => self.add_codec(None, media_type),
            _ => {}
        }
    }

    fn add_content_encoding(&mut self, name: &str) {
        const IDENTITY_NAMES: [&str; 5] = ["", "identity", "binary", "8bit", "7bit"];
        if let Some(charset) = Charset::from_label(name) {
            self.charset = Some(Ok(charset));
        } else if !IDENTITY_NAMES.iter().any(|identity| name.eq_ignore_ascii_case(identity)) {
            self.add_codec(Codec::from_name(name), name);
        }
    }

    fn add_codec(&mut self, codec: Option<Codec>, name: &str) {
        if let Some(codec) = codec {
            self.codecs.push(codec);
        } else {
            self.unsupported_name.get_or_insert_with(|| name.into());
        }
    }

    /// Returns whether the body is compressed, and only with supported codecs.
    #[cfg(any(feature = "gzip", feature = "zstd"))]
    pub fn is_compressed(&self) -> bool {
        !self.codecs.is_empty() && self.unsupported_name.is_none()
    }

    /// Keeps only the charset, for a body that a transform has replaced.
    pub fn into_charset_only(self) -> Self {
        Self { charset: self.charset, ..Self::default() }
    }

    /// Estimates the size of `body` after [`decompress`](Self::decompress).
    pub fn estimate_size(&self, body: &[u8]) -> usize {
        match self.codecs[..] {
            [] => body.len(),
            [codec] => codec.estimate_inflated_size(body).max(body.len()),
            _ => usize::MAX,
        }
    }

    /// Undoes everything but the charset. `max_size` limits the output of each codec.
    pub fn decompress(&self, mut body: Bytes, max_size: usize) -> Result<Bytes, Failure> {
        if let Some(name) = &self.unsupported_name {
            return Err(Failure::decode(format_args!(
                "content encoding {name:?} is not supported"
            )));
        }
        if self.codecs.len() > MAX_CODEC_COUNT {
            return Err(Failure::decode(format_args!(
                "the body has {} content encodings, and the limit is {MAX_CODEC_COUNT}",
                self.codecs.len()
            )));
        }
        if self.is_amqp10_value {
            body = body.slice_ref(amqp10::parse_value(&body)?);
        }
        self.codecs.iter().rev().try_fold(body, |body, codec| codec.inflate(&body, max_size))
    }

    /// Undoes every declared encoding of `body`, and passes the result to `deserialize`.
    pub fn decode<T>(
        &self,
        body: Bytes,
        kind: BodyKind,
        deserialize: impl FnOnce(&[u8]) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let body = self.decompress(body, DEFAULT_MAX_INFLATED_SIZE)?;
        match self.charset.as_ref().filter(|_| kind == BodyKind::Text) {
            None => deserialize(&body),
            Some(Ok(charset)) => deserialize(&charset.transcode(&body)?),
            Some(Err(label)) => {
                Err(Failure::decode(format_args!("charset {label:?} is not supported")))
            }
        }
    }

    /// Returns whether the body needs no decoding.
    pub fn is_plain(&self) -> bool {
        !self.is_amqp10_value
            && self.codecs.is_empty()
            && self.unsupported_name.is_none()
            && self.charset.is_none()
    }
}

fn find_charset_parameter(content_type: &[u8]) -> Option<&[u8]> {
    content_type.split(|byte| *byte == b';').skip(1).find_map(|parameter| {
        let (name, value) = parameter.split_at(parameter.iter().position(|byte| *byte == b'=')?);
        let value = value[1..].trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        let label = unquoted.unwrap_or(value);
        // `file --mime` writes `charset=binary` for anything that is not text.
        let is_charset = name.trim_ascii().eq_ignore_ascii_case(b"charset")
            && !label.is_empty()
            && !label.eq_ignore_ascii_case(b"binary");
        is_charset.then_some(label)
    })
}

/// Returns whether `body` and `received` are the same buffer, by address and length.
pub(crate) fn is_received_body(body: &Bytes, received: &Bytes) -> bool {
    std::ptr::eq::<[u8]>(&**body, &**received)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Properties, seeded};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn utf16_round_trips_in_any_spelling_and_fails_when_truncated(
            text in ".{1,20}",
            content_type in "text/plain(; a=b)? ?; ?(charset|CHARSET)=(utf-16be|\"UTF-16BE\")(; c=d)?",
            content_encoding in "(identity|binary|UTF-8)?",
        ) {
            let properties = Properties {
                content_type: Some(content_type.into()),
                content_encoding: Some(content_encoding.into()),
                ..Properties::default()
            };
            let encoding = BodyEncoding::from_properties(&properties.encode().unwrap());
            let decode = |body| encoding.decode(body, BodyKind::Text, |text| Ok(text.to_vec()));
            let body: Bytes = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            prop_assert!(decode(body.slice(..body.len() - 1)).is_err());
            prop_assert_eq!(decode(body).unwrap(), text.into_bytes());
        }

        #[test]
        fn amqp10_value_round_trips_and_fails_when_truncated(
            content in prop::collection::vec(any::<u8>(), 0..400),
            truncation in any::<prop::sample::Index>(),
        ) {
            let prefix = match u8::try_from(content.len()) {
                Ok(length) => vec![0xa0, length],
                Err(_) => [&[0xb0][..], &(content.len() as u32).to_be_bytes()].concat(),
            };
            let body = [&[0x00, 0x53, 0x77], &prefix[..], &content].concat();
            prop_assert_eq!(amqp10::parse_value(&body).unwrap(), content);
            prop_assert!(amqp10::parse_value(&body[..truncation.index(body.len())]).is_err());
        }
    }
}
