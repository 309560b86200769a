//! Lets an inline handler call another inline route of its own service.
//!
//! Both routes run on one thread, so the request would deadlock behind the handler that awaits its
//! reply. The caller therefore runs the target route's handlers while it waits.

use super::rpc_error::CallError;
use crate::runtime::BoxFuture;
use std::{
    cell::RefCell,
    sync::Arc,
    task::{Context, Poll},
};

thread_local! {
    static CURRENT_SERVER: RefCell<Option<Arc<dyn InlineServer>>> = const { RefCell::new(None) };
}

/// Identifies a request that awaits its reply.
pub(crate) struct RequestAddress<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a str,
    pub correlation_id: &'a [u8],
}

/// The inline routes of the service whose handler is running on this thread.
pub(crate) trait InlineServer: Send + Sync {
    /// Fails if only a handler that is waiting on this thread could reply to `request`.
    fn check_request(&self, request: &RequestAddress<'_>) -> Result<(), CallError>;

    /// Returns the next job of a route that receives `request`. The job must run to completion.
    fn poll_job(
        &self,
        request: &RequestAddress<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<BoxFuture<'static, ()>>;
}

/// Restores the previous server on drop.
pub(crate) struct InlineServerScope(Option<Arc<dyn InlineServer>>);

impl InlineServerScope {
    pub fn enter(server: Arc<dyn InlineServer>) -> Self {
        Self(CURRENT_SERVER.replace(Some(server)))
    }
}

impl Drop for InlineServerScope {
    fn drop(&mut self) {
        CURRENT_SERVER.set(self.0.take());
    }
}

/// Returns `None` unless the caller is an inline handler.
pub(super) fn get_inline_server() -> Option<Arc<dyn InlineServer>> {
    CURRENT_SERVER.with_borrow(Clone::clone)
}
