//! The envelope: the body that a client library receives in place of a delivery's routing key,
//! properties and body, which it therefore never parses.
//!
//! An envelope is a sequence of records. Each begins with a kind byte and a `u64`:
//!
//! | Kind | `u64` | Then |
//! |---|---|---|
//! | `DELIVERED`, `REDELIVERED` | delivery tag | exchange, routing key, properties and body, each after its length |
//! | `DISCARDED` | delivery tag | body size |
//! | `ARRIVAL_TIME` | nanoseconds since `EPOCH` | nothing; the next record is an RPC request |

use super::frame::{self, BODY, METHOD, NO_PROPERTIES, OVERHEAD};
use crate::{
    Message,
    message::{ByteReader, table::put_long_string},
    protocol::{Event, Generation},
};
use bytes::{BufMut, Bytes};
use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

const DELIVERED: u8 = 0;
const REDELIVERED: u8 = 1;
const DISCARDED: u8 = 2;
const ARRIVAL_TIME: u8 = 3;
/// The first arrival time that this process recorded.
static EPOCH: OnceLock<Instant> = OnceLock::new();

/// Decodes the body of a `basic.get-ok` from the library into its delivery tag and message.
pub fn decode_get_ok(envelope: Vec<u8>) -> Option<(u64, Message)> {
    match decode_deliveries(Generation::default(), envelope).next()? {
        Event::Delivered { tag, message, .. } => Some((tag, message)),
        _ => None,
    }
}

/// Decodes the body of a `basic.deliver` from the library into one event on `channel` per record.
pub fn decode_deliveries(channel: Generation, envelope: Vec<u8>) -> impl Iterator<Item = Event> {
    let envelope = Bytes::from(envelope);
    let mut offset = 0;
    let mut is_first_message = true;
    std::iter::from_fn(move || {
        let mut reader = ByteReader(&envelope[offset..]);
        let kind = reader.read_u8()?;
        let value = reader.read_u64()?;
        let event = match kind {
            ARRIVAL_TIME => {
                let time = EPOCH.get()?.checked_add(Duration::from_nanos(value))?;
                Event::RequestArrived { channel, time }
            }
            DISCARDED => {
                Event::Discarded { channel, tag: value, body_size: reader.read_u32()? as usize }
            }
            _ => {
                let message = read_message(&mut reader, &envelope, is_first_message)?;
                is_first_message = false;
                let message = message.with_redelivered(kind == REDELIVERED);
                Event::Delivered { channel, tag: value, message }
            }
        };
        offset = envelope.len() - reader.0.len();
        Some(event)
    })
}

/// Reads a message without copying it if `envelope` holds no other. Merged messages are copied, so
/// that retaining one does not retain the rest.
#[inline]
fn read_message(reader: &mut ByteReader<'_>, envelope: &Bytes, is_first: bool) -> Option<Message> {
    let exchange = reader.read_short_string()?;
    let routing_key = reader.read_short_string()?;
    let content = reader.0;
    let properties = reader.read_long_string()?;
    let body = reader.read_long_string()?;
    let (properties, body) = if is_first && reader.0.is_empty() {
        (envelope.slice_ref(properties), envelope.slice_ref(body))
    } else {
        let content = &content[size_of::<u32>()..content.len() - reader.0.len()];
        let mut content = Bytes::copy_from_slice(content);
        let body = content.split_off(content.len() - body.len());
        content.truncate(properties.len());
        (content, body)
    };
    Some(Message::from_wire(exchange, routing_key, properties, body))
}

/// Begins a delivery's record. `route` is the exchange and the routing key, as two short strings.
pub(super) fn put_route(record: &mut Vec<u8>, tag: u64, is_redelivered: bool, route: &[u8]) {
    record.push(if is_redelivered { REDELIVERED } else { DELIVERED });
    record.put_u64(tag);
    record.extend_from_slice(route);
}

/// Continues a delivery's record up to its body.
pub(super) fn put_properties(record: &mut Vec<u8>, properties: &[u8], body_size: u32) {
    put_long_string(properties, record);
    record.put_u32(body_size);
}

/// Inserts the record of an arrival time at the start of `records`.
pub(super) fn prepend_arrival_time(records: &mut Vec<u8>, time: Instant) {
    let nanos = time.saturating_duration_since(*EPOCH.get_or_init(|| time)).as_nanos() as u64;
    records.splice(..0, [ARRIVAL_TIME].into_iter().chain(nanos.to_be_bytes()));
}

/// Appends the whole record of a discarded delivery.
pub(super) fn put_discarded(record: &mut Vec<u8>, tag: u64, body_size: u32) {
    record.push(DISCARDED);
    record.put_u64(tag);
    record.put_u32(body_size);
}

/// The parts of the one `basic.deliver` or `basic.get-ok` that carries an envelope to the library.
pub(super) struct Envelope<'a> {
    pub channel: u16,
    /// The payload of the method frame.
    pub method: &'a [u8],
    /// The records are the concatenation of these two.
    pub records: [&'a [u8]; 2],
    /// The size of a large body, whose frames follow unchanged.
    pub passthrough_size: u32,
}

impl Envelope<'_> {
    /// Appends the method frame, the content header and the body frames.
    pub fn put_frames(&self, frame_max: usize, output: &mut Vec<u8>) {
        let records_size = self.records[0].len() + self.records[1].len();
        let body_size = records_size as u64 + u64::from(self.passthrough_size);
        frame::put(output, METHOD, self.channel, &[self.method]);
        frame::put_header(output, self.channel, body_size, NO_PROPERTIES);
        if records_size + OVERHEAD <= frame_max {
            return frame::put(output, BODY, self.channel, &self.records);
        }
        for chunk in self.records.iter().flat_map(|part| part.chunks(frame_max - OVERHEAD)) {
            frame::put(output, BODY, self.channel, &[chunk]);
        }
    }
}
