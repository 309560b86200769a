//! Merges consecutive small deliveries on a channel into one envelope, for a library that spends
//! more on each delivery than the whole pipeline does.

use super::envelope::Envelope;
use crate::protocol::LARGE_BODY_THRESHOLD;

/// An envelope takes no more records once it has this many bytes.
const FLUSH_THRESHOLD_BYTES: usize = LARGE_BODY_THRESHOLD;

#[derive(Default)]
pub(super) struct DeliveryMerger {
    channel: u16,
    /// The payload of the last delivery's method frame.
    method: Vec<u8>,
    records: Vec<u8>,
}

impl DeliveryMerger {
    /// Buffers the complete delivery in `envelope`.
    pub fn push(&mut self, envelope: &Envelope<'_>, frame_max: usize, output: &mut Vec<u8>) {
        if self.channel != envelope.channel || self.records.len() >= FLUSH_THRESHOLD_BYTES {
            self.flush(frame_max, output);
        }
        self.channel = envelope.channel;
        envelope.method.clone_into(&mut self.method);
        for part in envelope.records {
            self.records.extend_from_slice(part);
        }
    }

    /// Appends the buffered deliveries to `output` as one.
    pub fn flush(&mut self, frame_max: usize, output: &mut Vec<u8>) {
        if !self.records.is_empty() {
            let Self { channel, method, records } = &*self;
            Envelope { channel: *channel, method, records: [records, &[]], passthrough_size: 0 }
                .put_frames(frame_max, output);
            self.records.clear();
        }
    }
}
