//! Converts a body to UTF-8 text.

use crate::{Failure, byte_order_mark::strip_byte_order_mark};
use encoding_rs::{Encoding, UTF_8, UTF_16LE};
use std::borrow::Cow;

/// A supported character set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Charset {
    Utf8,
    Latin1,
    /// UTF-16 in the byte order that its byte-order mark states.
    Utf16,
    Other(&'static Encoding),
}

impl Charset {
    /// Looks `label` up in the WHATWG Encoding Standard.
    pub fn from_label(label: &str) -> Option<Self> {
        let is_one_of = |names: &[&str]| names.iter().any(|name| label.eq_ignore_ascii_case(name));
        // WHATWG maps the first two groups to windows-1252, and the third to UTF-16LE.
        if is_one_of(&["us-ascii", "ascii"]) {
            Some(Self::Utf8)
        } else if is_one_of(&["iso-8859-1", "iso8859-1", "iso_8859-1", "latin1", "latin-1"]) {
            Some(Self::Latin1)
        } else if is_one_of(&["utf-16"]) {
            Some(Self::Utf16)
        } else {
            let encoding = Encoding::for_label_no_replacement(label.as_bytes())?;
            Some(if encoding == UTF_8 { Self::Utf8 } else { Self::Other(encoding) })
        }
    }

    /// Transcodes `body` to UTF-8. A byte-order mark is transcoded too.
    pub fn transcode(self, body: &[u8]) -> Result<Cow<'_, [u8]>, Failure> {
        let text = match self {
            Self::Utf8 => return Ok(Cow::Borrowed(body)),
            Self::Latin1 => encoding_rs::mem::decode_latin1(body),
            Self::Utf16 => decode_strictly(get_utf16_encoding(body)?, body)?,
            Self::Other(encoding) => decode_strictly(encoding, body)?,
        };
        Ok(Cow::Owned(text.into_owned().into_bytes()))
    }
}

fn get_utf16_encoding(body: &[u8]) -> Result<&'static Encoding, Failure> {
    match Encoding::for_bom(body) {
        Some((encoding, _)) if encoding != UTF_8 => Ok(encoding),
        _ if body.is_empty() => Ok(UTF_16LE),
        _ => Err(Failure::decode(
            "charset \"utf-16\" requires a byte-order mark; declare utf-16le or utf-16be instead",
        )),
    }
}

fn decode_strictly<'a>(
    encoding: &'static Encoding,
    body: &'a [u8],
) -> Result<Cow<'a, str>, Failure> {
    encoding.decode_without_bom_handling_and_without_replacement(body).ok_or_else(|| {
        Failure::decode(format_args!(
            "the body is not valid {}, its declared charset",
            encoding.name()
        ))
    })
}

/// Validates `body` as UTF-8, and returns it without a byte-order mark.
pub(crate) fn decode_utf8(body: &[u8]) -> Result<&str, Failure> {
    str::from_utf8(strip_byte_order_mark(body))
        .map_err(|error| Failure::decode(format_args!("the body is not UTF-8: {error}")))
}
