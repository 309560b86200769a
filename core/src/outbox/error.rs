//! The errors of the outbox and of its database.

use crate::{InvalidMessage, redact::redact};
use std::fmt;

/// The error of an [`Outbox`](super::Outbox) method.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OutboxError {
    /// The message is invalid. Nothing was written, so the transaction is still usable.
    #[error("invalid message: {0}")]
    InvalidMessage(#[from] InvalidMessage),
    /// A cron expression, time zone, name or due time is invalid. Nothing was written.
    #[error("invalid schedule: {0}")]
    InvalidSchedule(String),
    /// The database request failed.
    #[error(transparent)]
    Database(#[from] DatabaseError),
}

/// A failed database request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind}: {message}")]
pub struct DatabaseError {
    kind: DatabaseErrorKind,
    message: String,
}

/// Whether a [`DatabaseError`] concerns the connection or one statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DatabaseErrorKind {
    /// No connection was available, it was lost, or the server cannot accept writes. If this is
    /// the error of a commit, the transaction may have committed.
    Unavailable,
    /// The server rejected the statement.
    Statement,
}

impl DatabaseError {
    /// Creates an error. Passwords in URLs in `message` are redacted.
    pub fn new(kind: DatabaseErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: redact(&message) }
    }

    /// Returns whether the error concerns the connection or one statement.
    pub fn kind(&self) -> DatabaseErrorKind {
        self.kind
    }

    /// Returns the text for a stall, which names the usual remedy for a rejected statement.
    pub(super) fn describe_stall(&self) -> String {
        match self.kind {
            DatabaseErrorKind::Unavailable => self.to_string(),
            DatabaseErrorKind::Statement => {
                format!("{self}; if a table is missing, call `Outbox::migrate`")
            }
        }
    }
}

impl fmt::Display for DatabaseErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unavailable => "the database is unavailable",
            Self::Statement => "the database rejected a statement",
        })
    }
}
