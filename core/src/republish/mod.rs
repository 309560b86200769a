//! Builds the retry or dead letter of a failed message, and reads dead letters for a replay.

mod dead_letter;
mod death_history;
mod failed_message;

pub use dead_letter::{DeadLetter, DeathCause, DeathReason};
pub(crate) use failed_message::{
    FailedMessage, FailureAction, NOT_DUE_ERROR_TYPE, restore_retried_message,
};
