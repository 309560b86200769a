//! The publish window: a semaphore that applies backpressure to callers.

use crate::status::SharedConnectionStatus;
use event_listener::Event;
use parking_lot::Mutex;
use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Bounds the unconfirmed publishes of one connection, by count and by bytes.
pub(super) struct PublishWindow {
    max_messages: usize,
    max_bytes: usize,
    usage: Mutex<WindowUsage>,
    permit_released: Event,
    connection_status: Arc<SharedConnectionStatus>,
}

#[derive(Default)]
struct WindowUsage {
    message_count: usize,
    byte_count: usize,
}

/// Capacity in the window, released on drop. A permit is held until its message has left this
/// process's buffers, which can be after the publish has timed out.
pub(super) struct Permit {
    window: Arc<PublishWindow>,
    message_count: usize,
    byte_count: usize,
}

impl PublishWindow {
    pub fn new(
        max_messages: usize,
        max_bytes: usize,
        connection_status: Arc<SharedConnectionStatus>,
    ) -> Self {
        Self {
            max_messages,
            max_bytes,
            usage: Mutex::default(),
            permit_released: Event::new(),
            connection_status,
        }
    }

    #[cfg(feature = "outbox")]
    pub fn max_messages(&self) -> usize {
        self.max_messages
    }

    /// Returns a permit unless the window is full. A message of any size is admitted, so that small
    /// messages cannot starve a large one. The usage can therefore exceed `max_bytes` by one
    /// message.
    pub fn try_acquire(self: &Arc<Self>, byte_count: usize) -> Option<Permit> {
        let mut usage = self.usage.lock();
        let has_capacity = usage.message_count < self.max_messages
            && (usage.byte_count < self.max_bytes || usage.message_count == 0);
        has_capacity.then(|| self.issue_permit(&mut usage, byte_count))
    }

    /// Acquires a permit even if the window is full. Use it for messages that another limit bounds,
    /// such as republished deliveries.
    pub fn force_acquire(self: &Arc<Self>, byte_count: usize) -> Permit {
        self.issue_permit(&mut self.usage.lock(), byte_count)
    }

    /// Waits for a permit. Returns `None` once `is_open` returns `false`.
    pub async fn acquire(
        self: &Arc<Self>,
        byte_count: usize,
        is_open: impl Fn() -> bool,
    ) -> Option<Permit> {
        loop {
            let permit_released = self.permit_released.listen();
            if !is_open() {
                return None;
            }
            if let Some(permit) = self.try_acquire(byte_count) {
                // Releasing one large message may have freed capacity for several waiters.
                self.permit_released.notify(1);
                return Some(permit);
            }
            permit_released.await;
        }
    }

    /// Wakes every waiter in `acquire`, so that it checks `is_open` again.
    pub fn wake_all(&self) {
        self.permit_released.notify(usize::MAX);
    }

    fn issue_permit(self: &Arc<Self>, usage: &mut WindowUsage, byte_count: usize) -> Permit {
        usage.message_count += 1;
        usage.byte_count += byte_count;
        self.connection_status.unconfirmed_count.store(usage.message_count, Relaxed);
        Permit { window: self.clone(), message_count: 1, byte_count }
    }
}

impl Permit {
    /// Merges `other` into `merged`, so that releasing both wakes a waiting caller once.
    pub fn merge(merged: &mut Option<Self>, mut other: Self) {
        match merged {
            Some(merged) => {
                merged.message_count += mem::take(&mut other.message_count);
                merged.byte_count += mem::take(&mut other.byte_count);
            }
            None => *merged = Some(other),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // `merge` leaves an empty permit behind.
        if self.message_count == 0 {
            return;
        }
        let mut usage = self.window.usage.lock();
        usage.message_count -= self.message_count;
        usage.byte_count -= self.byte_count;
        self.window.connection_status.unconfirmed_count.store(usage.message_count, Relaxed);
        drop(usage);
        self.window.permit_released.notify(1);
    }
}
