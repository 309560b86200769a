//! The run-time check that only the owner thread uses a connection.

use std::thread::{self, ThreadId};

/// The only thread that may use a transport, which is why reconnecting needs no lock.
///
/// The transport is already `!Send`; this check catches code that circumvents the compiler.
pub(super) struct OwnerThread(ThreadId);

impl OwnerThread {
    pub fn current() -> Self {
        Self(thread::current().id())
    }

    /// Panics unless the current thread is the owner.
    #[track_caller]
    pub fn assert_current(&self) {
        let current = thread::current().id();
        assert_eq!(current, self.0, "the connection was used outside its owner thread");
    }
}
