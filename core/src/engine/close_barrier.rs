//! Delays `channel.close` until a quorum queue has applied the channel's settlements.
//!
//! The channel of a busy quorum queue buffers settlements until the queue has applied the earlier
//! ones. A close discards that buffer, so those messages are redelivered. AMQP has no method that
//! waits for the buffer. The barrier approximates one: a round trip proves that the channel has
//! read every settlement, and a delay of several round trips lets the queue apply them.

use std::time::{Duration, Instant};

/// A channel with at most this many deliveries needs no barrier. RabbitMQ starts buffering
/// settlements at 32.
const MAX_UNBUFFERED_DELIVERY_COUNT: u64 = 16;
const MIN_CLOSE_DELAY: Duration = Duration::from_millis(100);
const CLOSE_DELAY_ROUND_TRIPS: u32 = 5;

#[derive(Default)]
pub(crate) struct CloseBarrier {
    state: State,
    /// The longest round trip since the drain began.
    max_round_trip: Duration,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Ready,
    SyncRequired,
    SyncSent,
    DelayedUntil(Instant),
}

pub(crate) enum CloseAction {
    /// Send any synchronous method. Its response proves that the channel has read the earlier
    /// settlements.
    Synchronize,
    Wait,
    Close,
}

impl CloseBarrier {
    /// `delivery_count` is the number of deliveries since the channel opened.
    pub fn record_settlement(&mut self, delivery_count: u64) {
        if delivery_count > MAX_UNBUFFERED_DELIVERY_COUNT {
            self.state = State::SyncRequired;
        }
    }

    pub fn record_response(&mut self, round_trip: Duration, now: Instant) {
        self.max_round_trip = self.max_round_trip.max(round_trip);
        if self.state == State::SyncSent {
            self.state = State::DelayedUntil(
                now + MIN_CLOSE_DELAY.max(self.max_round_trip * CLOSE_DELAY_ROUND_TRIPS),
            );
        }
    }

    pub fn select_action(&mut self, now: Instant) -> CloseAction {
        match self.state {
            State::SyncRequired | State::SyncSent => {
                self.state = State::SyncSent;
                CloseAction::Synchronize
            }
            State::DelayedUntil(deadline) if now < deadline => CloseAction::Wait,
            State::DelayedUntil(_) | State::Ready => {
                self.state = State::Ready;
                CloseAction::Close
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        if let State::DelayedUntil(deadline) = self.state { Some(deadline) } else { None }
    }
}
