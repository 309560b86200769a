//! Timers without a timer thread. A timer is registered on the thread that polls it, and that
//! thread's executor fires it before parking.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    pin::Pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Instant,
};

thread_local! {
    static TIMERS: RefCell<BTreeMap<TimerKey, Waker>> = const { RefCell::new(BTreeMap::new()) };
}

/// Orders timers by `deadline`. `id` distinguishes timers with equal deadlines.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TimerKey {
    deadline: Instant,
    id: u64,
}

/// Wakes the calling thread's expired timers, and returns the earliest remaining deadline.
pub(super) fn fire_expired_timers() -> Option<Instant> {
    TIMERS.with_borrow_mut(|timers| {
        while let Some(earliest) = timers.first_entry() {
            let deadline = earliest.key().deadline;
            if Instant::now() < deadline {
                return Some(deadline);
            }
            earliest.remove().wake();
        }
        None
    })
}

/// A future that completes at a deadline.
pub(super) struct Sleep {
    key: TimerKey,
}

impl Sleep {
    pub fn until(deadline: Instant) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { key: TimerKey { deadline, id: NEXT_ID.fetch_add(1, Relaxed) } }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.key.deadline {
            return Poll::Ready(());
        }
        TIMERS.with_borrow_mut(|timers| timers.insert(self.key, cx.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        // `try_with` fails only during thread exit, when `TIMERS` has already been destroyed.
        let _ = TIMERS.try_with(|timers| timers.borrow_mut().remove(&self.key));
    }
}
