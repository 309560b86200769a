//! The compression transform.

use super::{Transform, TransformMessage};
use crate::{
    Failure, Message, Outcome, ShortStr,
    serializer::{BodyEncoding, Codec, DEFAULT_MAX_INFLATED_SIZE, check_inflated_size},
};
use bytes::Bytes;
use std::io;

/// A transform that compresses published bodies of 1 KiB or more, and decompresses received
/// `gzip`, `deflate` and `zstd` bodies, regardless of the codec that it publishes with.
///
/// The content encoding, or kombu's `compression` header, identifies the codec of a received body.
/// A body with any other encoding passes through unchanged.
///
/// Decompression stops at [`max_inflated`](Self::max_inflated), 64 MiB by default, and the message
/// is dead-lettered.
///
/// ```
/// # #[cfg(feature = "gzip")] {
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// let app = Router::<Blocking>::new()
///     .route(Queue::quorum("in"), |text: String| Outgoing::new("", "out", text.repeat(1000)))
///     .declare(Queue::quorum("out"))
///     .transform(Compression::gzip());
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "in", "again ");
/// assert_eq!(broker.messages("out")[0].content_encoding(), Some("gzip"));
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Compression {
    codec: Codec,
    compress: CompressFn,
    level: i32,
    threshold: usize,
    max_inflated: usize,
}

type CompressFn = fn(body: &[u8], level: i32) -> io::Result<Vec<u8>>;

#[cfg(feature = "gzip")]
fn compress_gzip(body: &[u8], level: i32) -> io::Result<Vec<u8>> {
    use std::io::Read;
    let level = flate2::Compression::new(level.clamp(0, 9) as u32);
    let mut compressed = Vec::new();
    flate2::bufread::GzEncoder::new(body, level).read_to_end(&mut compressed)?;
    Ok(compressed)
}

impl Compression {
    /// Compresses with gzip, at level 6.
    #[cfg(feature = "gzip")]
    pub fn gzip() -> Self {
        Self::new(Codec::Gzip, compress_gzip, 6)
    }

    /// Compresses with zstd, at level 3, which is about twice as fast as gzip.
    #[cfg(feature = "zstd")]
    pub fn zstd() -> Self {
        Self::new(Codec::Zstd, zstd::bulk::compress, 3)
    }

    fn new(codec: Codec, compress: CompressFn, level: i32) -> Self {
        Self { codec, compress, level, threshold: 1 << 10, max_inflated: DEFAULT_MAX_INFLATED_SIZE }
    }

    /// Sets the compression level: up to 9 for gzip and 22 for zstd. A higher level is slower and
    /// produces smaller bodies.
    pub fn level(mut self, level: u8) -> Self {
        self.level = level.into();
        self
    }

    /// Sets the minimum body size to compress. The default is 1 KiB.
    pub fn threshold(mut self, bytes: usize) -> Self {
        self.threshold = bytes;
        self
    }

    /// Sets the maximum uncompressed body size, 64 MiB by default. A larger received body is
    /// dead-lettered, and publishing a larger body fails.
    #[doc(alias("decompression bomb", "zip bomb"))]
    pub fn max_inflated(mut self, bytes: usize) -> Self {
        self.max_inflated = bytes;
        self
    }
}

impl Message {
    /// Returns the body, decompressed if it is `gzip`, `deflate` or `zstd` data and unchanged
    /// otherwise.
    ///
    /// Use it for a message that did not pass through a router, such as a dead letter. On a router
    /// with [`Compression`], the [`Bytes`] extractor returns the same bytes.
    ///
    /// # Errors
    /// Fails if the data is malformed, decompresses to over 64 MiB, or requires a disabled Cargo
    /// feature.
    pub fn decompressed_body(&self) -> Result<Bytes, Failure> {
        let encoding = BodyEncoding::from_properties(self.encoded_properties());
        if !encoding.is_compressed() {
            return Ok(self.body().clone());
        }
        encoding.decompress(self.body().clone(), DEFAULT_MAX_INFLATED_SIZE)
    }
}

/// Returns the encoding of a body that is compressed with known codecs.
fn find_compression(message: &TransformMessage) -> Option<BodyEncoding> {
    let properties = &message.properties;
    if properties.content_encoding.is_none()
        && properties.headers.get(BodyEncoding::KOMBU_HEADER).is_none()
    {
        return None;
    }
    Some(BodyEncoding::from_properties(&properties.encode().ok()?))
        .filter(BodyEncoding::is_compressed)
}

impl Transform for Compression {
    fn apply(&self, message: &mut TransformMessage) -> Outcome {
        if message.body.len() < self.threshold || message.properties.content_encoding.is_some() {
            return Ok(());
        }
        check_inflated_size(message.body.len(), self.max_inflated)?;
        let compressed = (self.compress)(&message.body, self.level)?;
        if compressed.len() < message.body.len() {
            // Frees the spare capacity, which the publisher's byte limit would not count.
            message.body = compressed.into_boxed_slice().into();
            message.properties.content_encoding = Some(ShortStr::from_static(self.codec.as_str()));
        }
        Ok(())
    }

    fn undo(&self, message: &mut TransformMessage) -> Outcome {
        let Some(encoding) = find_compression(message) else { return Ok(()) };
        message.body = encoding.decompress(message.body.clone(), self.max_inflated)?;
        message.properties.content_encoding = None;
        message.properties.headers.remove(BodyEncoding::KOMBU_HEADER);
        Ok(())
    }

    fn input_size(&self, message: &TransformMessage) -> usize {
        find_compression(message)
            .map_or(message.body.len(), |encoding| encoding.estimate_size(&message.body))
    }
}
