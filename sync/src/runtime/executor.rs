//! The executor that runs one future on the calling thread. Every thread that blocks in this crate
//! uses it: the owner, workers, hooks, and application threads that wait for a confirm.

use super::timers;
use crate::marshal::WakeupChannel;
use rabbitkit_core::driver::IDLE_POLL_INTERVAL;
use std::{
    cell::{Cell, RefCell},
    pin::pin,
    rc::{Rc, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

thread_local! {
    static WAKEUPS: WakeupChannel = WakeupChannel::for_current_thread();
    static BACKGROUND_POLLER: RefCell<Option<Rc<dyn BackgroundPoller>>> =
        const { RefCell::new(None) };
    /// The engines that this thread owns, each with the address of its runtime.
    static OWNED_ENGINES: RefCell<Vec<(usize, Weak<dyn BackgroundPoller>)>> =
        const { RefCell::new(Vec::new()) };
    static BACKGROUND_POLL_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// A state machine that [`block_on`] polls while its future is pending.
pub(crate) trait BackgroundPoller {
    /// Processes pending work and returns the next deadline.
    fn poll_once(&self, cx: &mut Context<'_>) -> Option<Instant>;
}

/// Returns a waker that interrupts [`park_until`] on the calling thread.
pub fn current_thread_waker() -> Waker {
    WAKEUPS.with(WakeupChannel::waker)
}

/// Blocks until [`current_thread_waker`] is woken or `deadline` passes, for at most
/// `IDLE_POLL_INTERVAL` (1 s). May return spuriously.
pub fn park_until(deadline: Option<Instant>) {
    let timeout = deadline.map_or(IDLE_POLL_INTERVAL, |deadline| {
        deadline.saturating_duration_since(Instant::now()).min(IDLE_POLL_INTERVAL)
    });
    WAKEUPS.with(|wakeups| wakeups.wait(Some(timeout)));
}

/// Runs `work`, and polls `poller` during every [`block_on`] inside it. The owner uses this to keep
/// settling and draining while an inline handler waits for a confirm.
pub(crate) fn with_background_poller<T>(
    poller: Rc<dyn BackgroundPoller>,
    work: impl FnOnce() -> T,
) -> T {
    let previous_poller = BACKGROUND_POLLER.replace(Some(poller));
    let output = work();
    BACKGROUND_POLLER.set(previous_poller);
    output
}

/// Records that the calling thread owns `engine`, whose runtime is at `runtime_address`.
pub(super) fn register_owned_engine(runtime_address: usize, engine: Weak<dyn BackgroundPoller>) {
    OWNED_ENGINES.with_borrow_mut(|engines| {
        engines.retain(|(_, engine)| engine.strong_count() > 0);
        engines.push((runtime_address, engine));
    });
}

/// Returns the engine of the runtime at `runtime_address`, if the calling thread owns it.
pub(super) fn find_owned_engine(runtime_address: usize) -> Option<Rc<dyn BackgroundPoller>> {
    OWNED_ENGINES.with_borrow(|engines| {
        let mut candidates = engines.iter().filter(|(address, _)| *address == runtime_address);
        candidates.find_map(|(_, engine)| engine.upgrade())
    })
}

/// Returns how long this thread has waited with a background poller since the previous call.
pub(crate) fn take_background_poll_time() -> Duration {
    BACKGROUND_POLL_TIME.take()
}

/// Runs `future` to completion. `waker` must be the calling thread's [`current_thread_waker`].
pub(crate) fn block_on<T>(future: impl Future<Output = T>, waker: &Waker) -> T {
    let mut future = pin!(future);
    let mut cx = Context::from_waker(waker);
    loop {
        // A nested `block_on` inside the poll may receive a wakeup that was meant for `future`, so
        // the channel alone cannot tell whether to poll again.
        let wake_count = WAKEUPS.with(WakeupChannel::wake_count);
        let was_woken = || WAKEUPS.with(WakeupChannel::wake_count) != wake_count;
        if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
            return output;
        }
        let timer_deadline = timers::fire_expired_timers();
        if let Some(poller) = BACKGROUND_POLLER.with_borrow(Clone::clone) {
            let started_at = Instant::now();
            let poller_deadline = poller.poll_once(&mut cx);
            if !was_woken() {
                park_until(poller_deadline.into_iter().chain(timer_deadline).min());
            }
            BACKGROUND_POLL_TIME.set(BACKGROUND_POLL_TIME.get() + started_at.elapsed());
        } else if !was_woken() {
            match timer_deadline {
                Some(deadline) => park_until(Some(deadline)),
                None => WAKEUPS.with(|wakeups| wakeups.wait(None)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_lite::future::{yield_now, zip};
    use std::thread;

    /// Runs `scenario` on a new thread, and panics unless it returns within 60 s.
    fn assert_terminates(scenario: fn()) {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        thread::spawn(move || {
            scenario();
            sender.send(())
        });
        assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok(()));
    }

    #[test]
    fn wakeup_survives_foreign_park_before_park_until() {
        assert_terminates(|| {
            // Each lost wakeup would block for `IDLE_POLL_INTERVAL`, 100 s in total.
            for _ in 0..100 {
                current_thread_waker().wake();
                thread::park_timeout(Duration::ZERO);
                park_until(None);
            }
        });
    }

    #[test]
    fn wakeup_survives_blocking_call_inside_poll() {
        assert_terminates(|| {
            let blocking_call = async { thread::park_timeout(Duration::from_millis(1)) };
            block_on(zip(yield_now(), blocking_call), &current_thread_waker());
        });
    }

    #[test]
    fn wakeup_survives_nested_wait_inside_poll() {
        assert_terminates(|| {
            let nested_wait = async { park_until(None) };
            block_on(zip(yield_now(), nested_wait), &current_thread_waker());
        });
    }
}
