//! The multi-producer, single-consumer queue through which other threads reach a state machine.

use parking_lot::Mutex;
use std::{collections::VecDeque, mem, sync::Arc, task::Waker};

/// Carries commands from any thread to one state machine, which receives them in batches.
///
/// The queue has no capacity limit of its own: prefetch and `max_unconfirmed` bound its length.
pub(crate) struct CommandQueue<T>(Arc<Mutex<State<T>>>);

struct State<T> {
    items: VecDeque<T>,
    waker: Option<Waker>,
    /// The queue length at which `push_deferred` wakes the receiver.
    wake_threshold: usize,
    is_closed: bool,
}

impl<T> Clone for CommandQueue<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> CommandQueue<T> {
    pub fn new() -> Self {
        let state =
            State { items: VecDeque::new(), waker: None, wake_threshold: 1, is_closed: false };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Enqueues `item` and wakes the receiver. Drops `item` if the queue is closed.
    pub fn push(&self, item: T) {
        self.enqueue(item, true);
    }

    /// Enqueues `item`. Wakes the receiver only once `wake_threshold` items are queued.
    pub fn push_deferred(&self, item: T) {
        self.enqueue(item, false);
    }

    fn enqueue(&self, item: T, is_urgent: bool) {
        let mut state = self.0.lock();
        if state.is_closed {
            return;
        }
        state.items.push_back(item);
        let waker =
            if is_urgent { state.waker.take() } else { state.take_waker_if_threshold_reached() };
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Wakes the receiver without enqueuing an item.
    pub fn wake(&self) {
        let waker = self.0.lock().waker.take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Lets up to `wake_threshold - 1` deferred items accumulate without a wakeup. A receiver that
    /// sets a value above 1 must have a timer running, or those items are never received.
    pub fn set_wake_threshold(&self, wake_threshold: usize) {
        let mut state = self.0.lock();
        state.wake_threshold = wake_threshold.max(1);
        let waker = state.take_waker_if_threshold_reached();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Swaps the queued items into `batch`, which must be empty, and registers `waker` for the
    /// next item. `None` keeps the registered waker.
    pub fn take_batch(&self, waker: Option<&Waker>, batch: &mut VecDeque<T>) {
        let mut state = self.0.lock();
        mem::swap(&mut state.items, batch);
        match (&mut state.waker, waker) {
            (Some(registered), Some(waker)) => registered.clone_from(waker),
            (registered, waker) => *registered = registered.take().or(waker.cloned()),
        }
    }

    /// Drops the queued items, and makes every later push drop its item.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        // An item's destructor may push to this queue, so items are dropped after the unlock.
        let discarded = (mem::take(&mut state.items), state.waker.take());
        drop(state);
        drop(discarded);
    }
}

impl<T> State<T> {
    fn take_waker_if_threshold_reached(&mut self) -> Option<Waker> {
        if self.items.len() >= self.wake_threshold { self.waker.take() } else { None }
    }
}
