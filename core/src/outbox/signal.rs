//! In-process notifications from an outbox's users to its relays.

use event_listener::Event;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The notifications of one outbox. They only shorten a wait: polling finds every change.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Signals {
    /// Outbox rows were committed.
    pub(super) outbox: Signal,
    /// The schedule has changed.
    pub(super) schedule: Signal,
    /// The lease or its term has changed.
    pub(super) lease: Signal,
}

impl Signals {
    /// Reports that any table may have changed.
    pub fn notify_all(&self) {
        for signal in [&self.outbox, &self.schedule, &self.lease] {
            signal.notify();
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Signal {
    version: AtomicU64,
    changed: Event,
}

impl Signal {
    pub fn notify(&self) {
        self.version.fetch_add(1, SeqCst);
        self.changed.notify(usize::MAX);
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Waits until the version differs from `version`.
    pub async fn wait_for_change(&self, version: u64) {
        while self.version() == version {
            let changed = self.changed.listen();
            if self.version() == version {
                changed.await;
            }
        }
    }
}
