//! The extractor that tells a handler whether it still holds its lock.

use crate::{
    Context, Failure, FromMessage, Outcome, RouteValidator, RuntimeHandle,
    dedup::renewal::LeaseExpiry,
};
use std::fmt;

/// An extractor for the state of the attempt's [`Lock`](crate::Lock). Any thread may read it, and
/// reading it does not call the store.
///
/// A handler is not interrupted when its lock is lost, so a long one should call
/// [`check`](Self::check) between steps. Take `Option<HeldLock>` if a message may have no lock key.
#[derive(Clone)]
pub struct HeldLock {
    pub(super) expiry: LeaseExpiry,
    pub(super) runtime: RuntimeHandle,
}

impl HeldLock {
    /// Returns whether another handler may hold the lock: a renewal found it missing or taken, no
    /// renewal has succeeded for a whole lease, or the attempt has released it.
    pub fn is_lost(&self) -> bool {
        self.expiry.lock().is_none_or(|expires_at| self.runtime.now() >= expires_at)
    }

    /// Returns a transient failure if the lock [is lost](Self::is_lost).
    pub fn check(&self) -> Outcome {
        if self.is_lost() {
            return Err(Failure::transient("the lock was lost before the handler finished"));
        }
        Ok(())
    }
}

impl<M> FromMessage<M> for HeldLock {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        cx.get::<Self>().cloned().ok_or_else(|| {
            Failure::permanent("`HeldLock` requires a `Lock` layer, and a message with a lock key")
        })
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        Ok(cx.get::<Self>().cloned())
    }

    fn check(validator: &mut RouteValidator<'_>) {
        if validator.is_batch_argument() {
            validator.reject_route("a `HeldLock` is the lock of one message; move it into the `Vec` argument of the batch handler");
        }
    }
}

impl fmt::Debug for HeldLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeldLock").field("is_lost", &self.is_lost()).finish()
    }
}
