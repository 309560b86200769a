//! The future with which a caller awaits publisher confirms.

use super::{
    results::{PublishResult, ResultSlots},
    shared::PublisherShared,
};
use crate::PublishError;
use std::{
    fmt, future,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

/// The future results of submitted messages: one per message, in submission order.
///
/// Dropping it does not cancel the publishes.
#[must_use = "a publish can still fail after it has been submitted"]
pub struct Confirmation {
    pub(super) slots: Arc<ResultSlots>,
    pub(super) shared: Arc<PublisherShared>,
    /// The deadline of the last message.
    pub(super) deadline: Instant,
}

impl Confirmation {
    /// Blocks until the results arrive. The calling thread enforces the deadline itself, because a
    /// blocking engine can be stuck in I/O on a dead connection.
    pub fn wait(mut self) -> Vec<PublishResult> {
        let runtime = self.shared.runtime.clone();
        let deadline = self.deadline;
        let results = runtime.block_on(runtime.timeout_at(deadline, &mut self));
        results.unwrap_or_else(|| self.slots.take_results(|| self.shared.find_timeout_cause()))
    }

    /// Completes only if a publish fails, so that an ack does not wake an RPC caller that is still
    /// waiting for its reply.
    pub(super) async fn wait_for_error(self) -> PublishError {
        self.slots.wake_on_error_only();
        match self.await.into_iter().find_map(Result::err) {
            Some(error) => error,
            None => future::pending().await,
        }
    }
}

impl Future for Confirmation {
    type Output = Vec<PublishResult>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.slots.poll_results(cx)
    }
}

impl fmt::Debug for Confirmation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pending_count = self.slots.pending_count();
        f.debug_struct("Confirmation").field("pending_count", &pending_count).finish()
    }
}
