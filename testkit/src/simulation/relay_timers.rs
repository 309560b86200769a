//! Skips an outbox relay's polling while its database has no work, so that advancing the clock by a
//! year does not run a year of lease renewals.
//!
//! A deferred timer still fires whenever the clock moves past it, as if the relay had been
//! suspended until then.

use rabbitkit_core::driver::BoxFuture;
use std::{cell::Cell, future::poll_fn, time::Duration};

/// The name with which core spawns a relay's task.
pub(super) const RELAY_TASK_NAME: &str = "rabbitkit-relay";

/// Returns the virtual time from which a relay has work, or `None` if it has none.
pub(super) type FindRelayWork = Box<dyn Fn() -> Option<Duration> + Send + Sync>;

thread_local! {
    static IS_POLLING_RELAY: Cell<bool> = const { Cell::new(false) };
}

/// Restores the previous value of `IS_POLLING_RELAY` on drop.
struct RelayScope(bool);

impl Drop for RelayScope {
    fn drop(&mut self) {
        IS_POLLING_RELAY.set(self.0);
    }
}

pub(super) fn is_polling_relay() -> bool {
    IS_POLLING_RELAY.get()
}

/// Returns a task that runs `task` with [`is_polling_relay`] set.
pub(super) fn mark_as_relay(mut task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
    Box::pin(poll_fn(move |cx| {
        let _scope = RelayScope(IS_POLLING_RELAY.replace(true));
        task.as_mut().poll(cx)
    }))
}
