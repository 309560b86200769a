//! How a driver adapts the frame filter to its client library.

use super::frame::Frame;
use std::time::Instant;

/// Selects how deliveries pass through a [`FrameFilter`](super::FrameFilter).
#[derive(Clone, Copy, Debug, Default)]
pub struct FilterOptions {
    /// Passes consecutive small deliveries to the library as one. The library must be able to
    /// settle a delivery tag that it has not seen.
    pub merge_deliveries: bool,
    /// Reports [`Event::RequestArrived`](crate::protocol::Event::RequestArrived) before each RPC
    /// request.
    pub timestamp_requests: bool,
    /// Wakes the task that polls the [`FilterHandle`](super::FilterHandle) when the library has
    /// read all buffered deliveries and reads again.
    pub wake_after_deliveries: bool,
}

/// The callbacks of a [`FrameFilter`](super::FrameFilter), which run on the library's I/O thread.
pub trait FilterHooks {
    /// Returns the current time.
    fn now(&self) -> Instant;

    /// Observes a `basic.qos` that the library sends.
    fn observe_prefetch(&mut self, _channel: u16, _prefetch: u16) {}

    /// Observes a delivery whose properties and body total `size` bytes.
    fn observe_delivery(&mut self, _channel: u16, _size: usize, _is_request: bool) {}

    /// Returns the frame to filter in place of `frame`, which the library has written. Frames that
    /// the hook appends to `output` reach the broker first, unfiltered.
    fn rewrite_outbound<'a>(&mut self, frame: Frame<'a>, _output: &mut Vec<u8>) -> Frame<'a> {
        frame
    }
}
