//! Drives one channel's publish and settlement futures to completion.
//!
//! lapin queues a frame at a future's first poll, and completes the future once its I/O thread has
//! written the frame. Awaiting each write would cost a thread round trip, so each future is polled
//! once when it is started, which fixes the order, and is then retained. No event depends on its
//! result, so it registers no waker: the transport is polled for every confirm and delivery, and
//! at least once per `IDLE_POLL_INTERVAL`.

use futures_util::FutureExt;
use rabbitkit_core::driver::BoxFuture;
use std::collections::VecDeque;

/// The smallest number of retained confirms that triggers a scan for resolved ones.
const MIN_SCAN_THRESHOLD: usize = 4096;

/// A publish, which yields its confirm `C`, or a settlement, which yields `None`.
type WriteFuture<C> = BoxFuture<'static, lapin::Result<Option<C>>>;

pub(super) struct PendingWrites<C> {
    /// Oldest first.
    writes: VecDeque<WriteFuture<C>>,
    /// The frame filter reports the confirms. These are retained because lapin leaks a
    /// `PublisherConfirm` that is dropped unresolved, until its channel closes.
    confirms: VecDeque<C>,
    scan_threshold: usize,
}

impl<C: Future + Unpin> PendingWrites<C> {
    pub fn new() -> Self {
        Self {
            writes: VecDeque::new(),
            confirms: VecDeque::new(),
            scan_threshold: MIN_SCAN_THRESHOLD,
        }
    }

    /// Polls `write` once, and retains it if it is pending. Fails if lapin rejects it at once.
    pub fn start(&mut self, mut write: WriteFuture<C>) -> lapin::Result<()> {
        match (&mut write).now_or_never() {
            Some(result) => self.confirms.extend(result?),
            None => self.writes.push_back(write),
        }
        Ok(())
    }

    /// Polls the retained futures, and drops those that have completed.
    pub fn drop_completed(&mut self) {
        while let Some(result) = self.writes.front_mut().and_then(FutureExt::now_or_never) {
            self.writes.pop_front();
            // An error means that the channel has closed, which the frame filter reports.
            self.confirms.extend(result.ok().flatten());
        }
        while self.confirms.pop_front_if(|confirm| confirm.now_or_never().is_some()).is_some() {}
        // Confirms arrive out of order, or never, so one may hold back any number of later ones.
        if self.confirms.len() >= self.scan_threshold {
            self.confirms.retain_mut(|confirm| confirm.now_or_never().is_none());
            self.scan_threshold = MIN_SCAN_THRESHOLD.max(2 * self.confirms.len());
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.writes.len() + self.confirms.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_lite::future::yield_now;
    use std::{
        future::{pending, ready},
        sync::mpsc,
    };

    type MockConfirm = BoxFuture<'static, ()>;

    #[test]
    fn writes_that_defer_their_frame_are_completed_in_order() {
        let mut pending_writes = PendingWrites::<MockConfirm>::new();
        let (sender, written) = mpsc::channel();
        for number in 0..3 {
            let sender = sender.clone();
            let write = async move {
                yield_now().await;
                sender.send(number).unwrap();
                Ok(None)
            };
            pending_writes.start(write.boxed()).unwrap();
        }
        assert_eq!(written.try_iter().count(), 0);
        pending_writes.drop_completed();
        assert_eq!(Vec::from_iter(written.try_iter()), [0, 1, 2]);
        assert_eq!(pending_writes.len(), 0);
    }

    #[test]
    fn lost_confirm_does_not_retain_later_confirms() {
        let mut pending_writes = PendingWrites::<MockConfirm>::new();
        pending_writes.start(ready(Ok(Some(pending().boxed()))).boxed()).unwrap();
        for _ in 0..3 * MIN_SCAN_THRESHOLD {
            pending_writes.start(ready(Ok(Some(ready(()).boxed()))).boxed()).unwrap();
            pending_writes.drop_completed();
            assert!((1..MIN_SCAN_THRESHOLD).contains(&pending_writes.len()));
        }
    }
}
