//! Adapts the frame filter to lapin.

use rabbitkit_core::driver::{FilterHooks, FilterOptions, ReadCoalescer};
use std::time::Instant;

pub(super) const FILTER_OPTIONS: FilterOptions = FilterOptions {
    // lapin spends more on each delivery than the whole pipeline does, and can settle by tag.
    merge_deliveries: true,
    // No handler runs on the task that polls the transport, so it sees each request promptly.
    timestamp_requests: false,
    // lapin's consumers take a waker.
    wake_after_deliveries: false,
};

#[derive(Default)]
pub(super) struct LapinHooks {
    pub coalescer: ReadCoalescer,
}

impl FilterHooks for LapinHooks {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn observe_prefetch(&mut self, channel: u16, prefetch: u16) {
        self.coalescer.set_prefetch(channel, prefetch);
    }

    fn observe_delivery(&mut self, channel: u16, size: usize, is_request: bool) {
        self.coalescer.record_delivery(channel, size, is_request);
    }
}
