//! Carries each publish's result from the engine to the caller.

use crate::{PublishError, PublishFailureCause, telemetry::record_span_error};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};
use tracing::Span;

pub(super) type PublishResult = Result<(), PublishError>;

/// The results of one `submit` call, with one slot per message. The caller is woken once, when the
/// last slot is resolved.
#[derive(Default)]
pub(super) struct ResultSlots(Mutex<SlotsState>);

#[derive(Default)]
struct SlotsState {
    slots: Vec<Slot>,
    pending_count: usize,
    /// Set once a message has timed out. The messages not yet submitted then fail immediately.
    timeout_cause: Option<PublishFailureCause>,
    waker: Option<Waker>,
    /// Whether the caller is woken only if a publish fails.
    wakes_on_error_only: bool,
}

enum Slot {
    Queued,
    Sent,
    Resolved(PublishResult),
}

impl ResultSlots {
    /// Appends a slot, and returns the sender that resolves it.
    pub fn add_slot(self: &Arc<Self>, span: Span) -> ResultSender {
        let mut state = self.0.lock();
        state.slots.push(Slot::Queued);
        state.pending_count += 1;
        let target = ResultTarget::Slot(self.clone(), state.slots.len() - 1);
        ResultSender { target: Some(target), is_sent: false, span }
    }

    pub fn timeout_cause(&self) -> Option<PublishFailureCause> {
        self.0.lock().timeout_cause.clone()
    }

    /// Returns the number of unresolved slots.
    pub fn pending_count(&self) -> usize {
        self.0.lock().pending_count
    }

    /// Stops a successful result from waking the caller.
    pub fn wake_on_error_only(&self) {
        self.0.lock().wakes_on_error_only = true;
    }

    /// Takes the results once every slot is resolved.
    pub fn poll_results(&self, cx: &mut Context<'_>) -> Poll<Vec<PublishResult>> {
        let mut state = self.0.lock();
        if state.pending_count > 0 {
            state.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        drop(state);
        Poll::Ready(self.take_results(|| PublishFailureCause::Closed))
    }

    fn resolve(
        &self,
        index: usize,
        result: PublishResult,
        timeout_cause: Option<PublishFailureCause>,
    ) {
        let mut state = self.0.lock();
        state.timeout_cause = state.timeout_cause.take().or(timeout_cause);
        state.wakes_on_error_only &= result.is_ok();
        if let Some(slot @ (Slot::Queued | Slot::Sent)) = state.slots.get_mut(index) {
            *slot = Slot::Resolved(result);
            state.pending_count -= 1;
        }
        let should_wake = state.pending_count == 0 && !state.wakes_on_error_only;
        let waker = state.waker.take_if(|_| should_wake);
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Takes the results, and fails each unresolved slot with the cause from `get_cause`. A message
    /// that is still queued is never sent after this call.
    pub fn take_results(&self, get_cause: impl Fn() -> PublishFailureCause) -> Vec<PublishResult> {
        let slots = std::mem::take(&mut self.0.lock().slots);
        let into_result = |slot| match slot {
            Slot::Queued => Err(PublishError::NotSent(get_cause())),
            Slot::Sent => Err(PublishError::Unknown(get_cause())),
            Slot::Resolved(result) => result,
        };
        slots.into_iter().map(into_result).collect()
    }
}

/// Delivers the result of one publish. Dropping it delivers [`PublishFailureCause::Closed`].
pub(super) struct ResultSender {
    target: Option<ResultTarget>,
    is_sent: bool,
    span: Span,
}

enum ResultTarget {
    Slot(Arc<ResultSlots>, usize),
    Callback(Box<dyn FnOnce(PublishResult) + Send>),
}

impl ResultSender {
    pub fn from_callback(callback: impl FnOnce(PublishResult) + Send + 'static) -> Self {
        Self {
            target: Some(ResultTarget::Callback(Box::new(callback))),
            is_sent: false,
            span: Span::none(),
        }
    }

    /// Marks the message as sent. Returns `false` if the caller has already received
    /// [`PublishError::NotSent`], in which case the message must not be sent.
    pub fn try_mark_sent(&mut self) -> bool {
        self.is_sent = match &self.target {
            Some(ResultTarget::Slot(slots, index)) => match slots.0.lock().slots.get_mut(*index) {
                Some(slot) => {
                    *slot = Slot::Sent;
                    true
                }
                None => false,
            },
            Some(ResultTarget::Callback(_)) | None => true,
        };
        self.is_sent
    }

    pub fn resolve(mut self, result: PublishResult) {
        self.complete(result, None);
    }

    /// Returns [`PublishError::Unknown`] if the message was sent, and otherwise
    /// [`PublishError::NotSent`].
    pub fn build_error(&self, cause: PublishFailureCause) -> PublishError {
        if self.is_sent { PublishError::Unknown(cause) } else { PublishError::NotSent(cause) }
    }

    /// Fails the publish because its deadline has passed, and records `cause` as the timeout cause.
    pub fn resolve_timed_out(mut self, cause: PublishFailureCause) {
        self.complete(Err(self.build_error(cause.clone())), Some(cause));
    }

    fn complete(&mut self, result: PublishResult, timeout_cause: Option<PublishFailureCause>) {
        if let Err(error) = &result {
            record_span_error(&self.span, "PublishError");
            tracing::debug!(parent: &self.span, %error, "publish failed");
        }
        match self.target.take() {
            Some(ResultTarget::Slot(slots, index)) => slots.resolve(index, result, timeout_cause),
            Some(ResultTarget::Callback(callback)) => callback(result),
            None => {}
        }
    }
}

impl Drop for ResultSender {
    fn drop(&mut self) {
        if self.target.is_some() {
            self.complete(Err(self.build_error(PublishFailureCause::Closed)), None);
        }
    }
}
