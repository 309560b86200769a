//! The virtual clock and its timers.

use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// Returns the time since the start on an external clock, which the virtual clock follows.
pub(crate) type ExternalClock = Box<dyn Fn() -> Duration + Send + Sync>;

pub(super) struct Clock {
    /// An arbitrary origin. Only offsets from `start` are meaningful.
    start: Instant,
    elapsed_nanos: AtomicU64,
    external_clock: Option<ExternalClock>,
    /// Keyed by deadline and timer id.
    timers: Mutex<BTreeMap<(Duration, u64), TimerEntry>>,
    next_timer_id: AtomicU64,
}

struct TimerEntry {
    waker: Waker,
    kind: TimerKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TimerKind {
    Foreground,
    /// Fires normally, but `advance_until_idle` does not wait for it.
    Background,
    /// A background timer of an outbox relay, which can be deferred.
    Relay,
}

impl Clock {
    pub fn new(external_clock: Option<ExternalClock>) -> Self {
        Self {
            start: Instant::now(),
            elapsed_nanos: AtomicU64::new(0),
            external_clock,
            timers: Mutex::default(),
            next_timer_id: AtomicU64::new(0),
        }
    }

    pub fn elapsed(&self) -> Duration {
        let virtual_elapsed = Duration::from_nanos(self.elapsed_nanos.load(SeqCst));
        self.external_clock
            .as_ref()
            .map_or(virtual_elapsed, |external_clock| external_clock().max(virtual_elapsed))
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    /// Returns the earliest deadline. That of a relay's timer is deferred to `relay_work_at`, and
    /// ignored if that is `None`.
    pub fn next_deadline(&self, relay_work_at: Option<Duration>) -> Option<Duration> {
        let timers = self.timers.lock();
        let mut deadlines = timers.iter().map(|(&(at, _), entry)| (at, entry.kind));
        let (first_at, _) = deadlines.clone().next()?;
        let other_at = deadlines.find(|(_, kind)| *kind != TimerKind::Relay).map(|(at, _)| at);
        other_at.into_iter().chain(relay_work_at.map(|at| at.max(first_at))).min()
    }

    pub fn has_foreground_timer(&self) -> bool {
        self.timers.lock().values().any(|entry| entry.kind == TimerKind::Foreground)
    }

    /// Advances to `time` and wakes the expired timers. Returns whether the clock moved.
    pub fn advance_to(&self, time: Duration) -> bool {
        let elapsed_nanos = time.as_nanos().try_into().unwrap_or(u64::MAX);
        let has_advanced = self.elapsed_nanos.fetch_max(elapsed_nanos, SeqCst) < elapsed_nanos;
        let mut timers = self.timers.lock();
        while let Some(first) = timers.first_entry().filter(|first| first.key().0 <= time) {
            first.remove().waker.wake();
        }
        has_advanced
    }
}

/// A resettable timer on the virtual clock. Dropping the timer cancels it.
pub(crate) struct Timer {
    clock: Arc<Clock>,
    id: u64,
    expires_at: Option<Duration>,
    kind: TimerKind,
}

impl Timer {
    pub(super) fn new(clock: Arc<Clock>) -> Self {
        Self {
            id: clock.next_timer_id.fetch_add(1, SeqCst),
            clock,
            expires_at: None,
            kind: TimerKind::Foreground,
        }
    }

    pub(super) fn with_kind(mut self, kind: TimerKind) -> Self {
        self.kind = kind;
        self
    }

    pub(super) fn wait_until(mut self, deadline: Instant) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            if self.set_deadline(Some(deadline), cx.waker()) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
    }

    /// Schedules `waker` for `deadline`, or cancels the timer if `deadline` is `None`. Returns
    /// true, and schedules nothing, if `deadline` has already passed.
    pub fn set_deadline(&mut self, deadline: Option<Instant>, waker: &Waker) -> bool {
        if let Some(at) = self.expires_at.take() {
            self.clock.timers.lock().remove(&(at, self.id));
        }
        let Some(deadline) = deadline else { return false };
        let at = deadline.saturating_duration_since(self.clock.start);
        let mut timers = self.clock.timers.lock();
        if at <= self.clock.elapsed() {
            return true;
        }
        timers.insert((at, self.id), TimerEntry { waker: waker.clone(), kind: self.kind });
        self.expires_at = Some(at);
        false
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.set_deadline(None, Waker::noop());
    }
}
