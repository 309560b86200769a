//! The schedule of one kind of relay operation.

use std::time::Instant;

/// When an operation of one kind is next due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Slot {
    Idle,
    DueAt(Instant),
    Outstanding { started_at: Instant },
}

impl Slot {
    /// Starts the operation if it is due.
    pub fn try_start(&mut self, now: Instant) -> bool {
        let is_due = matches!(*self, Self::DueAt(due_at) if due_at <= now);
        if is_due {
            *self = Self::Outstanding { started_at: now };
        }
        is_due
    }

    /// Makes the operation due at `deadline` or earlier, unless it is outstanding.
    pub fn schedule(&mut self, deadline: Instant) {
        match *self {
            Self::Idle => *self = Self::DueAt(deadline),
            Self::DueAt(due_at) => *self = Self::DueAt(due_at.min(deadline)),
            Self::Outstanding { .. } => {}
        }
    }

    /// Ends the operation, and returns when it started.
    pub fn finish(&mut self, now: Instant) -> Instant {
        match std::mem::replace(self, Self::Idle) {
            Self::Outstanding { started_at } => started_at,
            Self::Idle | Self::DueAt(_) => now,
        }
    }
}
