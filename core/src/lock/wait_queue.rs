//! Orders the lock requests of one process, so that only the first request for a key polls the
//! store, and the next one starts without a polling delay.

use bytes::Bytes;
use futures_channel::oneshot;
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// The longest delay between two polls of a busy lock.
pub(super) const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A process with a backlog reacquires a lock too quickly for any other to see it free. So after
/// holding a key for this long in consecutive attempts, it leaves it free for `YIELD_DURATION`.
const MAX_CONSECUTIVE_HOLD_TIME: Duration = Duration::from_secs(2);
/// Exceeds `MAX_POLL_INTERVAL`, so that every waiting process polls at least once.
const YIELD_DURATION: Duration = Duration::from_millis(120);
const MAX_RECENT_KEYS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// A [`Context::batch_worker_id`](crate::Context::batch_worker_id).
type BatchWorkerId = (usize, usize);

/// A FIFO queue of lock requests for each key. `G` is the lock that a request is granted.
pub(super) struct WaitQueues<G>(Mutex<State<G>>);

struct State<G> {
    /// The first request of a queue holds the lock or polls for it. No queue is empty.
    queues: BTreeMap<Bytes, VecDeque<QueueEntry<G>>>,
    next_request_id: u64,
    recent_usage: LruCache<Bytes, KeyUsage>,
}

struct QueueEntry<G> {
    request_id: u64,
    request: Weak<LockRequest<G>>,
    /// The batch worker whose other messages may share the request, if any still may.
    shared_with: Option<BatchWorkerId>,
    /// Dropped when the entry becomes the first of its queue.
    front_sender: Option<oneshot::Sender<()>>,
}

#[derive(Clone, Copy)]
struct KeyUsage {
    consecutive_hold_time: Duration,
    released_at: Instant,
}

/// The request of one message, or of the messages of one batch that have the same key. Dropping it
/// removes it from its queue.
pub(super) struct LockRequest<G> {
    queues: Arc<WaitQueues<G>>,
    id: u64,
    pub key: Bytes,
    /// Locked by the message that acquires the lock on behalf of all that share the request.
    pub state: futures_util::lock::Mutex<RequestState<G>>,
}

pub(super) struct RequestState<G> {
    front_receiver: Option<oneshot::Receiver<()>>,
    pub grant: Option<G>,
}

impl<G> WaitQueues<G> {
    pub fn new() -> Self {
        let recent_usage = LruCache::new(MAX_RECENT_KEYS);
        Self(Mutex::new(State { queues: BTreeMap::new(), next_request_id: 0, recent_usage }))
    }

    /// Returns the request for `key` that the messages of `batch_worker_id` share, or enqueues one.
    pub fn enqueue_request(
        self: &Arc<Self>,
        key: Bytes,
        batch_worker_id: Option<BatchWorkerId>,
    ) -> Arc<LockRequest<G>> {
        let state = &mut *self.0.lock();
        let queue = state.queues.entry(key.clone()).or_default();
        if batch_worker_id.is_some()
            && let Some(request) = queue
                .iter()
                .filter(|entry| entry.shared_with == batch_worker_id)
                .find_map(|entry| entry.request.upgrade())
        {
            return request;
        }
        let (front_sender, front_receiver) = (!queue.is_empty()).then(oneshot::channel).unzip();
        let id = state.next_request_id;
        state.next_request_id += 1;
        let request_state = RequestState { front_receiver, grant: None };
        let request =
            Arc::new(LockRequest { queues: self.clone(), id, key, state: request_state.into() });
        queue.push_back(QueueEntry {
            request_id: id,
            request: Arc::downgrade(&request),
            shared_with: batch_worker_id,
            front_sender,
        });
        request
    }

    /// Records that this process held `key` from `acquired_at` until `released_at`.
    pub fn record_release(&self, key: &Bytes, acquired_at: Instant, released_at: Instant) {
        let recent_usage = &mut self.0.lock().recent_usage;
        let earlier_hold_time = recent_usage
            .peek(key)
            .filter(|usage| acquired_at < usage.released_at + YIELD_DURATION)
            .map_or(Duration::ZERO, |usage| usage.consecutive_hold_time);
        let consecutive_hold_time = earlier_hold_time + (released_at - acquired_at);
        recent_usage.put(key.clone(), KeyUsage { consecutive_hold_time, released_at });
    }

    /// Returns how long this process must still leave `key` free for other processes.
    pub fn get_yield_duration(&self, key: &Bytes, now: Instant) -> Duration {
        match self.0.lock().recent_usage.peek(key) {
            Some(usage) if usage.consecutive_hold_time >= MAX_CONSECUTIVE_HOLD_TIME => {
                (usage.released_at + YIELD_DURATION).saturating_duration_since(now)
            }
            _ => Duration::ZERO,
        }
    }
}

impl<G> RequestState<G> {
    /// Completes once the request is the first of its queue.
    pub async fn wait_until_first(&mut self) {
        if let Some(receiver) = &mut self.front_receiver {
            let _ = receiver.await;
            self.front_receiver = None;
        }
    }
}

impl<G> LockRequest<G> {
    /// Makes later messages enqueue a new request. Otherwise, overlapping batches could share this
    /// one indefinitely.
    pub fn stop_sharing(&self) {
        let mut state = self.queues.0.lock();
        let mut entries = state.queues.get_mut(&self.key).into_iter().flatten();
        if let Some(entry) = entries.find(|entry| entry.request_id == self.id) {
            entry.shared_with = None;
        }
    }
}

impl<G> Drop for LockRequest<G> {
    fn drop(&mut self) {
        let mut state = self.queues.0.lock();
        let Some(queue) = state.queues.get_mut(&self.key) else { return };
        queue.retain(|entry| entry.request_id != self.id);
        let Some(first) = queue.front_mut() else {
            state.queues.remove(&self.key);
            return;
        };
        let front_sender = first.front_sender.take();
        drop(state);
        drop(front_sender);
    }
}
