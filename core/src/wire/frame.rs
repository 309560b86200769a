//! Parses and encodes AMQP 0-9-1 frames.

use super::method_id::{BASIC_CLASS, MethodId};
use crate::message::ByteReader;
use bytes::BufMut;
use std::io;

/// The type of a method frame.
pub const METHOD: u8 = 1;
/// The type of a content header frame.
pub const HEADER: u8 = 2;
/// The type of a content body frame.
pub const BODY: u8 = 3;
/// The type of a heartbeat frame.
pub const HEARTBEAT: u8 = 8;
/// The size of the type, channel and length before a payload, plus the end marker after it.
pub const OVERHEAD: usize = 8;
/// The smallest `frame_max` that the protocol allows.
pub const MIN_FRAME_MAX: usize = 4096;
/// The property flags of a message that has no properties.
pub const NO_PROPERTIES: &[u8] = &[0, 0];

const END_MARKER: u8 = 0xCE;
/// Far above any `frame_max` in use. It does not apply to a content header, which RabbitMQ sends as
/// one frame of any size, and which is bounded like a body: by the broker and by `ByteLimiter`.
const MAX_PAYLOAD_SIZE: usize = 4 << 20;
/// The capacity that a buffer keeps after an oversized content header has passed through it.
pub(super) const RETAINED_CAPACITY: usize = 1 << 20;

/// One complete frame.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "a payload may hold a secret")]
pub struct Frame<'a> {
    /// [`METHOD`], [`HEADER`], [`BODY`] or [`HEARTBEAT`].
    pub kind: u8,
    /// The channel number.
    pub channel: u16,
    /// The bytes between the length and the end marker.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Removes the first frame from `input`. Returns `None` if that frame is incomplete.
    pub fn parse(input: &mut &'a [u8]) -> io::Result<Option<Self>> {
        let mut reader = ByteReader(input);
        let Some((kind, channel, payload_size)) = read_prefix(&mut reader) else { return Ok(None) };
        let is_size_limited = matches!(kind, METHOD | BODY | HEARTBEAT);
        if kind != HEADER && (!is_size_limited || payload_size > MAX_PAYLOAD_SIZE) {
            return Err(create_malformed_error());
        }
        match (reader.read_bytes(payload_size), reader.read_u8()) {
            (Some(payload), Some(END_MARKER)) => {
                *input = reader.0;
                Ok(Some(Self { kind, channel, payload }))
            }
            (Some(_), Some(_)) => Err(create_malformed_error()),
            _ => Ok(None),
        }
    }

    /// Returns the method id and the arguments, if this is a method frame.
    pub fn parse_method(&self) -> Option<(MethodId, &'a [u8])> {
        let (id, arguments) = self.payload.split_first_chunk().filter(|_| self.kind == METHOD)?;
        Some((*id, arguments))
    }

    /// Returns the body size and the encoded properties, if this is a content header frame.
    pub fn parse_header(&self) -> Option<(u64, &'a [u8])> {
        let mut reader = ByteReader(self.payload);
        let _class_and_weight = reader.read_u32().filter(|_| self.kind == HEADER)?;
        Some((reader.read_u64()?, reader.0))
    }

    /// Appends this frame, unchanged, to `output`.
    pub(super) fn forward(&self, output: &mut Vec<u8>) {
        put(output, self.kind, self.channel, &[self.payload]);
    }
}

/// Reads a frame's type, channel and payload size.
fn read_prefix(reader: &mut ByteReader<'_>) -> Option<(u8, u16, usize)> {
    Some((reader.read_u8()?, reader.read_u16()?, reader.read_u32()? as usize))
}

/// If `input` is the start of a body frame, returns its channel and its missing byte count.
pub(super) fn parse_partial_body(input: &[u8]) -> Option<(u16, usize)> {
    let (kind, channel, payload_size) = read_prefix(&mut ByteReader(input))?;
    (kind == BODY).then_some((channel, (payload_size + OVERHEAD).checked_sub(input.len())?))
}

pub(super) fn create_malformed_error() -> io::Error {
    let text = "malformed frame: the peer does not speak AMQP 0-9-1; check the port, and whether \
                the scheme should be amqp:// or amqps://";
    io::Error::new(io::ErrorKind::InvalidData, text)
}

/// Appends a frame whose payload is the concatenation of `parts`.
#[inline]
pub fn put(output: &mut Vec<u8>, kind: u8, channel: u16, parts: &[&[u8]]) {
    let payload_size: usize = parts.iter().map(|part| part.len()).sum();
    output.reserve(payload_size + OVERHEAD);
    output.push(kind);
    output.put_slice(&channel.to_be_bytes());
    output.put_slice(&(payload_size as u32).to_be_bytes());
    for part in parts {
        output.extend_from_slice(part);
    }
    output.push(END_MARKER);
}

/// Appends a content header frame of the basic class.
pub fn put_header(output: &mut Vec<u8>, channel: u16, body_size: u64, properties: &[u8]) {
    let class_and_weight = [0, BASIC_CLASS, 0, 0];
    put(output, HEADER, channel, &[&class_and_weight, &body_size.to_be_bytes(), properties]);
}
