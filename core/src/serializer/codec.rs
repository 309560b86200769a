//! The supported compression formats and their decoders.

use crate::Failure;
use bytes::Bytes;
use std::io::{self, Read};

/// The default limit on the size of a decompressed body, in bytes.
pub(crate) const DEFAULT_MAX_INFLATED_SIZE: usize = 64 << 20;

/// The highest compression ratio of the DEFLATE algorithm.
const MAX_DEFLATE_RATIO: usize = 1032;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codec {
    Gzip,
    /// The zlib format, which HTTP and Spring AMQP call `deflate`.
    Deflate,
    Zstd,
}

impl Codec {
    /// Looks up a content encoding, in any letter case and with or without `x-`.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let name = name.strip_prefix("x-").unwrap_or(&name);
        [Self::Gzip, Self::Deflate, Self::Zstd].into_iter().find(|codec| codec.as_str() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Zstd => "zstd",
        }
    }

    /// Returns the decompressed size that `body` declares, which is untrusted, or an upper bound if
    /// the format declares none.
    pub fn estimate_inflated_size(self, body: &[u8]) -> usize {
        let size = match self {
            Self::Gzip => body.last_chunk().map(|trailer| u32::from_le_bytes(*trailer) as usize),
            Self::Deflate => body.len().checked_mul(MAX_DEFLATE_RATIO),
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                let size = zstd::zstd_safe::get_frame_content_size(body).ok().flatten();
                size.and_then(|size| size.try_into().ok())
            }
            #[cfg(not(feature = "zstd"))]
            Self::Zstd => None,
        };
        size.unwrap_or(usize::MAX)
    }

    /// Inflates `body`, and fails as soon as the output exceeds `max_size`.
    pub fn inflate(self, body: &[u8], max_size: usize) -> Result<Bytes, Failure> {
        let name = self.as_str();
        let Some(decoder) = self.create_decoder(body) else {
            let feature = if self == Self::Zstd { "zstd" } else { "gzip" };
            return Err(Failure::decode(format_args!(
                "the body is {name} data, which needs rabbitkit's `{feature}` feature"
            )));
        };
        let read_limit = (max_size as u64).saturating_add(1);
        let mut inflated = Vec::new();
        decoder
            .and_then(|decoder| decoder.take(read_limit).read_to_end(&mut inflated))
            .map_err(|error| Failure::decode(format_args!("invalid {name} data: {error}")))?;
        check_inflated_size(inflated.len(), max_size)?;
        Ok(inflated.into())
    }

    /// Returns a streaming decoder for `body`, or `None` if the codec's Cargo feature is disabled.
    #[cfg_attr(not(any(feature = "gzip", feature = "zstd")), expect(unused_variables))]
    fn create_decoder(self, body: &[u8]) -> Option<io::Result<Box<dyn Read + '_>>> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => Some(Ok(Box::new(flate2::bufread::MultiGzDecoder::new(body)))),
            #[cfg(feature = "gzip")]
            Self::Deflate => Some(Ok(Box::new(flate2::bufread::ZlibDecoder::new(body)))),
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                Some(zstd::Decoder::with_buffer(body).map(|decoder| Box::new(decoder) as _))
            }
            #[cfg(not(all(feature = "gzip", feature = "zstd")))]
            _ => None,
        }
    }
}

pub(crate) fn check_inflated_size(size: usize, max_size: usize) -> Result<(), Failure> {
    if size <= max_size {
        return Ok(());
    }
    Err(Failure::decode(format_args!(
        "the uncompressed body exceeds the limit of {max_size} bytes (`Compression::max_inflated`)"
    )))
}
