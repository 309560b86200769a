//! Marshalling between threads. Any thread sends; the thread that created a channel receives.
//!
//! No thread calls into another thread's connection. The sender appends a request to one of core's
//! queues, and then signals the receiving thread through that thread's [`WakeupChannel`]:
//!
//! | From | To | Request | Core's queue |
//! |---|---|---|---|
//! | owner | worker | a delivery | the route's `WorkQueue` |
//! | worker, `Acker` | owner | ack, nack or reject | the consumer engine's `CommandQueue` |
//! | `Handle`, signal thread | owner | stop, pause, resume or a route change | the same |
//! | any thread | publisher thread | a publish | the publish engine's `CommandQueue` |
//! | publisher thread | the caller of `publish` | a confirm | the publish's `Confirmation` |
//!
//! The queues are in core because they hold logic that all drivers share: ordering keys, batching
//! and wake thresholds. They know a thread only by its [`Waker`], which is the sending half of the
//! channel. One wakeup covers every request queued before it, so a backlog costs one channel
//! message per batch instead of one per delivery.

use crossbeam_channel::{Receiver, Sender};
use std::{
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Release},
        },
    },
    task::{Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

/// Carries wakeups to one thread. Its capacity is 1, so wakeups coalesce and sending never blocks.
///
/// A pending wakeup is a channel message, not the thread's park token, because any other blocking
/// call on the thread (in amiquip or in a handler) can consume that token.
pub(crate) struct WakeupChannel {
    sender: Arc<WakeupSender>,
    receiver: Receiver<()>,
}

struct WakeupSender {
    channel: Sender<()>,
    receiving_thread: Thread,
    wake_count: AtomicUsize,
}

impl WakeupChannel {
    pub fn for_current_thread() -> Self {
        let (channel, receiver) = crossbeam_channel::bounded(1);
        let sender = WakeupSender {
            channel,
            receiving_thread: thread::current(),
            wake_count: AtomicUsize::new(0),
        };
        Self { sender: Arc::new(sender), receiver }
    }

    /// Returns a waker that sends a wakeup on this channel.
    pub fn waker(&self) -> Waker {
        self.sender.clone().into()
    }

    /// Returns the number of wakeups sent so far, including coalesced ones.
    pub fn wake_count(&self) -> usize {
        self.sender.wake_count.load(Acquire)
    }

    /// Blocks until a wakeup arrives or `timeout` elapses. May return spuriously.
    pub fn wait(&self, timeout: Option<Duration>) {
        if self.receiver.try_recv().is_ok() {
            return;
        }
        // `Receiver::recv` would spin and yield before it sleeps, which costs CPU time whenever a
        // thread becomes idle.
        match timeout {
            Some(timeout) => thread::park_timeout(timeout),
            None => thread::park(),
        }
        let _ = self.receiver.try_recv();
    }
}

impl Wake for WakeupSender {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wake_count.fetch_add(1, Release);
        // `Full` means that a wakeup is already pending, and `Disconnected` that the thread exited.
        if self.channel.try_send(()).is_ok() {
            self.receiving_thread.unpark();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wakeups_coalesce_and_are_counted() {
        let wakeups = WakeupChannel::for_current_thread();
        for _ in 0..3 {
            wakeups.waker().wake();
        }
        assert_eq!(wakeups.wake_count(), 3);
        assert_eq!(wakeups.receiver.len(), 1);
        wakeups.wait(None);
        assert!(wakeups.receiver.is_empty());
    }

    #[test]
    fn concurrent_senders_lose_no_wakeup() {
        const SENDER_COUNT: usize = 4;
        const REQUESTS_PER_SENDER: usize = 10_000;
        let (done_sender, done_receiver) = crossbeam_channel::bounded(1);
        thread::spawn(move || {
            let wakeups = WakeupChannel::for_current_thread();
            let request_count = Arc::new(AtomicUsize::new(0));
            for _ in 0..SENDER_COUNT {
                let waker = wakeups.waker();
                let request_count = request_count.clone();
                thread::spawn(move || {
                    for _ in 0..REQUESTS_PER_SENDER {
                        request_count.fetch_add(1, Release);
                        waker.wake_by_ref();
                    }
                });
            }
            while request_count.load(Acquire) < SENDER_COUNT * REQUESTS_PER_SENDER {
                wakeups.wait(None);
            }
            done_sender.send(())
        });
        assert_eq!(done_receiver.recv_timeout(Duration::from_secs(60)), Ok(()));
    }
}
