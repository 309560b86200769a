//! Encodes the frames of each `basic.deliver` and `basic.get-ok` as an envelope for the library.

use super::{
    byte_limit::ByteLimiter,
    delivery_merger::DeliveryMerger,
    envelope::{self, Envelope},
    frame::{Frame, RETAINED_CAPACITY},
    method_id::BASIC_DELIVER,
};
use crate::{message::ByteReader, protocol::LARGE_BODY_THRESHOLD};
use std::time::Instant;

/// An empty exchange name and an empty routing key.
const EMPTY_ROUTE: [u8; 2] = [0, 0];

/// Builds the envelopes. Its `handle_*` methods return `None` for an invalid frame.
pub(super) struct DeliveryEncoder {
    pub frame_max: usize,
    /// Indexed by channel number.
    deliveries: Vec<PartialDelivery>,
    merger: Option<DeliveryMerger>,
}

/// The delivery whose frames are arriving on one channel.
#[derive(Default)]
struct PartialDelivery {
    tag: u64,
    /// Whether it is a `basic.deliver`, as opposed to a `basic.get-ok`.
    is_basic_deliver: bool,
    /// The payload of its method frame, with an empty route.
    method: Vec<u8>,
    record: Vec<u8>,
    body_mode: BodyMode,
    /// The body bytes that have yet to be buffered or discarded.
    remaining_size: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum BodyMode {
    /// A small body is buffered, and reaches the library in the same frame as its properties.
    #[default]
    Buffer,
    /// The frames of a large body are forwarded as they arrive.
    Passthrough,
    /// The body exceeds the byte limit.
    Discard,
}

impl DeliveryEncoder {
    pub fn new(frame_max: usize, merger: Option<DeliveryMerger>) -> Self {
        Self { frame_max, deliveries: Vec::new(), merger }
    }

    /// Handles a `basic.deliver` or a `basic.get-ok`.
    pub fn handle_method(&mut self, frame: &Frame<'_>) -> Option<()> {
        let (id, arguments) = frame.parse_method()?;
        let mut reader = ByteReader(arguments);
        if id == BASIC_DELIVER {
            let _consumer_tag = reader.read_short_string()?;
        }
        let tag = reader.read_u64()?;
        let is_redelivered = reader.read_u8()? & 1 == 1;
        let (before_route, from_route) =
            frame.payload.split_at(frame.payload.len() - reader.0.len());
        let _exchange = reader.read_short_string()?;
        let _routing_key = reader.read_short_string()?;
        let (route, after_route) = from_route.split_at(from_route.len() - reader.0.len());

        let index = usize::from(frame.channel);
        if self.deliveries.len() <= index {
            self.deliveries.resize_with(index + 1, PartialDelivery::default);
        }
        let delivery = &mut self.deliveries[index];
        delivery.tag = tag;
        delivery.is_basic_deliver = id == BASIC_DELIVER;
        delivery.body_mode = BodyMode::Buffer;
        delivery.remaining_size = 0;
        before_route.clone_into(&mut delivery.method);
        delivery.method.extend_from_slice(&EMPTY_ROUTE);
        delivery.method.extend_from_slice(after_route);
        delivery.record.clear();
        envelope::put_route(&mut delivery.record, tag, is_redelivered, route);
        Some(())
    }

    /// Handles a content header. A consumer's delivery is reported with `arrival_time`, if given.
    pub fn handle_header(
        &mut self,
        channel: u16,
        properties: &[u8],
        body_size: u32,
        arrival_time: Option<Instant>,
        limiter: &mut ByteLimiter,
        output: &mut Vec<u8>,
    ) -> Option<()> {
        let delivery = self.deliveries.get_mut(usize::from(channel))?;
        if delivery.record.is_empty() || delivery.remaining_size > 0 {
            return None;
        }
        if let Some(time) = arrival_time.filter(|_| delivery.is_basic_deliver) {
            envelope::prepend_arrival_time(&mut delivery.record, time);
        }
        let large_properties_size =
            if properties.len() > LARGE_BODY_THRESHOLD { properties.len() } else { 0 };
        let counted_size = body_size.saturating_add(large_properties_size as u32);
        delivery.body_mode = if counted_size as usize <= LARGE_BODY_THRESHOLD {
            BodyMode::Buffer
        } else if !delivery.is_basic_deliver
            || limiter.admit_body(channel, delivery.tag, counted_size as usize)
        {
            BodyMode::Passthrough
        } else {
            BodyMode::Discard
        };

        if delivery.body_mode == BodyMode::Discard {
            delivery.record.clear();
            envelope::put_discarded(&mut delivery.record, delivery.tag, counted_size);
        } else {
            envelope::put_properties(&mut delivery.record, properties, body_size);
        }
        if delivery.body_mode == BodyMode::Passthrough {
            self.emit_envelope(channel, &[], body_size, output);
        } else {
            delivery.remaining_size = body_size as usize;
            if delivery.body_mode == BodyMode::Discard || body_size == 0 {
                self.emit_envelope(channel, &[], 0, output);
            }
        }
        Some(())
    }

    pub fn handle_body(&mut self, frame: &Frame<'_>, output: &mut Vec<u8>) -> Option<()> {
        let delivery = self.deliveries.get_mut(usize::from(frame.channel))?;
        if delivery.body_mode == BodyMode::Passthrough {
            frame.forward(output);
            return Some(());
        }
        delivery.remaining_size = delivery.remaining_size.checked_sub(frame.payload.len())?;
        if delivery.body_mode == BodyMode::Buffer && !frame.payload.is_empty() {
            if delivery.remaining_size == 0 {
                self.emit_envelope(frame.channel, frame.payload, 0, output);
            } else {
                delivery.record.extend_from_slice(frame.payload);
            }
        }
        Some(())
    }

    /// Returns whether the body frames on `channel` are forwarded unchanged.
    pub fn is_passthrough(&self, channel: u16) -> bool {
        let delivery = self.deliveries.get(usize::from(channel));
        delivery.is_some_and(|delivery| delivery.body_mode == BodyMode::Passthrough)
    }

    /// Appends the merged deliveries, if any. Call it before forwarding another method, and
    /// before waiting for the socket.
    pub fn flush(&mut self, output: &mut Vec<u8>) {
        if let Some(merger) = &mut self.merger {
            merger.flush(self.frame_max, output);
        }
    }

    /// Emits the record of the delivery on `channel`, followed by `body_suffix`.
    fn emit_envelope(
        &mut self,
        channel: u16,
        body_suffix: &[u8],
        passthrough_size: u32,
        output: &mut Vec<u8>,
    ) {
        let delivery = &mut self.deliveries[usize::from(channel)];
        let records = [&delivery.record, body_suffix];
        let envelope = Envelope { channel, method: &delivery.method, records, passthrough_size };
        let is_mergeable = delivery.is_basic_deliver && delivery.body_mode != BodyMode::Passthrough;
        match &mut self.merger {
            Some(merger) if is_mergeable => merger.push(&envelope, self.frame_max, output),
            Some(merger) => {
                merger.flush(self.frame_max, output);
                envelope.put_frames(self.frame_max, output);
            }
            None => envelope.put_frames(self.frame_max, output),
        }
        delivery.record.clear();
        delivery.record.shrink_to(RETAINED_CAPACITY);
    }
}
