//! Adapts the frame filter to amiquip, and works around amiquip's handling of channel closes.

use rabbitkit_core::driver::{
    FilterHooks, FilterOptions, ReadCoalescer,
    frame::{self, BODY, Frame, MIN_FRAME_MAX, NO_PROPERTIES, OVERHEAD},
    method_id::{BASIC_PUBLISH, BASIC_RECOVER, CHANNEL_CLOSE, CHANNEL_CLOSE_OK},
};
use std::{mem, time::Instant};

pub(super) const FILTER_OPTIONS: FilterOptions = FilterOptions {
    // amiquip can settle only a delivery that it has seen.
    merge_deliveries: false,
    // An inline handler can keep the owner from seeing a request until long after its arrival.
    timestamp_requests: true,
    // amiquip's receivers take no waker. It reads again only after it has dispatched every frame,
    // so this is one wakeup per batch of deliveries.
    wake_after_deliveries: true,
};

/// A `channel.close` with reply code 200, no reply text and no failing method.
const CHANNEL_CLOSE_PAYLOAD: &[u8] = {
    let [a, b, c, d] = CHANNEL_CLOSE;
    &[a, b, c, d, 0, 200, 0, 0, 0, 0, 0]
};

#[derive(Default)]
pub(super) struct AmiquipHooks {
    pub coalescer: ReadCoalescer,
    /// Indexed by channel number.
    missing_content: Vec<MissingContent>,
}

/// What the broker still expects of the publish in progress on a channel.
#[derive(Clone, Copy, Default)]
struct MissingContent {
    is_header_missing: bool,
    body_size: usize,
}

impl FilterHooks for AmiquipHooks {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn observe_prefetch(&mut self, channel: u16, prefetch: u16) {
        self.coalescer.set_prefetch(channel, prefetch);
    }

    fn observe_delivery(&mut self, channel: u16, size: usize, is_request: bool) {
        self.coalescer.record_delivery(channel, size, is_request);
    }

    fn rewrite_outbound<'a>(&mut self, frame: Frame<'a>, output: &mut Vec<u8>) -> Frame<'a> {
        let index = usize::from(frame.channel);
        if self.missing_content.len() <= index {
            self.missing_content.resize(index + 1, MissingContent::default());
        }
        let missing = &mut self.missing_content[index];
        if frame.kind == BODY {
            missing.body_size = missing.body_size.saturating_sub(frame.payload.len());
        } else if let Some((body_size, _)) = frame.parse_header() {
            *missing = MissingContent { is_header_missing: false, body_size: body_size as usize };
        }
        match frame.parse_method() {
            Some((BASIC_PUBLISH, _)) => missing.is_header_missing = true,
            Some((CHANNEL_CLOSE_OK, _)) => mem::take(missing).put_padding(frame.channel, output),
            // `Channel::close` sends `basic.recover`, which has no other use, in order to close a
            // channel without cancelling its consumer.
            Some((BASIC_RECOVER, _)) => return Frame { payload: CHANNEL_CLOSE_PAYLOAD, ..frame },
            _ => {}
        }
        frame
    }
}

impl MissingContent {
    /// Completes the publish with zeros, which the broker discards because it has closed `channel`.
    ///
    /// When the broker closes a channel, amiquip drops the rest of the publish that it was writing.
    /// The broker would close the connection with `UNEXPECTED_FRAME`.
    fn put_padding(self, channel: u16, output: &mut Vec<u8>) {
        if self.is_header_missing {
            frame::put_header(output, channel, 0, NO_PROPERTIES);
        }
        for chunk in vec![0; self.body_size].chunks(MIN_FRAME_MAX - OVERHEAD) {
            frame::put(output, BODY, channel, &[chunk]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rabbitkit_core::driver::frame::{HEADER, METHOD};

    /// Returns the kind and payload of each frame that results from the `frames` on channel 1.
    fn rewrite(frames: &[(u8, &[u8])]) -> Vec<(u8, Vec<u8>)> {
        let mut hooks = AmiquipHooks::default();
        let mut output = Vec::new();
        for &(kind, payload) in frames {
            let frame = hooks.rewrite_outbound(Frame { kind, channel: 1, payload }, &mut output);
            frame::put(&mut output, frame.kind, frame.channel, &[frame.payload]);
        }
        let mut input = &output[..];
        std::iter::from_fn(|| Frame::parse(&mut input).unwrap())
            .map(|frame| (frame.kind, frame.payload.to_vec()))
            .collect()
    }

    fn encode_header(body_size: u64) -> Vec<u8> {
        [&[0, 60, 0, 0][..], &body_size.to_be_bytes(), NO_PROPERTIES].concat()
    }

    #[test]
    fn basic_recover_is_rewritten_to_channel_close() {
        let recover = [&BASIC_RECOVER[..], &[1]].concat();
        let expected = b"\0\x14\0\x28\0\xc8\0\0\0\0\0".to_vec();
        assert_eq!(rewrite(&[(METHOD, &recover)]), [(METHOD, expected)]);
    }

    #[test]
    fn publish_without_a_header_is_completed_before_close_ok() {
        let frames = rewrite(&[(METHOD, &BASIC_PUBLISH), (METHOD, &CHANNEL_CLOSE_OK)]);
        assert_eq!(frames[1..], [(HEADER, encode_header(0)), (METHOD, CHANNEL_CLOSE_OK.to_vec())]);
    }

    #[test]
    fn truncated_body_is_padded_before_close_ok() {
        for (written_size, expected_sizes) in [(10_000, &[][..]), (1000, &[4088, 4088, 824])] {
            let frames = rewrite(&[
                (METHOD, &BASIC_PUBLISH),
                (HEADER, &encode_header(10_000)),
                (BODY, &vec![7; written_size]),
                (METHOD, &CHANNEL_CLOSE_OK),
            ]);
            let padding = &frames[3..frames.len() - 1];
            assert!(padding.iter().all(|(kind, _)| *kind == BODY));
            assert_eq!(Vec::from_iter(padding.iter().map(|(_, body)| body.len())), expected_sizes);
        }
    }
}
