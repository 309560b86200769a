//! The state that a client shares with the engine for one leased channel.
//!
//! An AMQP error closes its channel and requeues the channel's unacked deliveries. Each `get` or
//! batch therefore leases a channel that no other operation uses.

use crate::{AdminErrorKind, Message};
use parking_lot::Mutex;
use std::{
    mem,
    task::{Context, Poll, Waker},
};

/// Identifies a lease. One `Admin` never reuses a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LeaseId(pub u64);

pub(super) struct LeaseShared {
    pub id: LeaseId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The consumer's deliveries with their tags, in delivery order.
    deliveries: Vec<(u64, Message)>,
    /// The length of `deliveries` at which `waker` is woken.
    wake_threshold: usize,
    waker: Option<Waker>,
    /// Why the channel closed. Every delivery tag of the lease is stale once this is set.
    close_cause: Option<AdminErrorKind>,
}

impl LeaseShared {
    pub fn new(id: LeaseId) -> Self {
        Self { id, state: Mutex::default() }
    }

    pub fn push_delivery(&self, tag: u64, message: Message) {
        let mut state = self.state.lock();
        state.deliveries.push((tag, message));
        if state.deliveries.len() >= state.wake_threshold
            && let Some(waker) = state.waker.take()
        {
            drop(state);
            waker.wake();
        }
    }

    /// Records that the channel has closed. Only the first `cause` is kept.
    pub fn mark_closed(&self, cause: AdminErrorKind) {
        let mut state = self.state.lock();
        state.close_cause.get_or_insert(cause);
        if let Some(waker) = state.waker.take() {
            drop(state);
            waker.wake();
        }
    }

    /// Returns the cause as an error if the channel has closed.
    pub fn check_open(&self) -> Result<(), AdminErrorKind> {
        self.state.lock().close_cause.clone().map_or(Ok(()), Err)
    }

    /// Completes once `count` deliveries have arrived or the channel has closed.
    pub fn poll_deliveries(&self, cx: &Context<'_>, count: usize) -> Poll<()> {
        let mut state = self.state.lock();
        if state.deliveries.len() >= count || state.close_cause.is_some() {
            return Poll::Ready(());
        }
        state.wake_threshold = count;
        state.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    pub fn delivery_count(&self) -> usize {
        self.state.lock().deliveries.len()
    }

    pub fn take_deliveries(&self) -> Vec<(u64, Message)> {
        mem::take(&mut self.state.lock().deliveries)
    }
}
