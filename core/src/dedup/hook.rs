//! Lets an outer middleware finish its work before `Dedup` records a message as handled.

use crate::{Context, Outcome};
use futures_util::future::BoxFuture;

/// Work that is part of a successful attempt. [`Dedup`](super::Dedup) runs the
/// `Arc<dyn SuccessHook>` in the [`Context`] before it writes the record. If the work failed after
/// that write, the retry would be skipped as a duplicate.
pub(crate) trait SuccessHook: Send + Sync {
    /// Does the work, unless an earlier call has done it. An error fails the attempt.
    fn run<'a>(&'a self, cx: &'a Context<'_>) -> BoxFuture<'a, Outcome>;
}
