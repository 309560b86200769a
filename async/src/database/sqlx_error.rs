//! The conversion of the sqlx errors that do not depend on the database.

use rabbitkit_core::{DatabaseError, DatabaseErrorKind};
use sqlx::Error;

/// Converts an error that is not a response of the database.
pub(super) fn convert_client_error(error: &Error) -> DatabaseError {
    let kind = match error {
        Error::Io(_)
        | Error::Tls(_)
        | Error::Protocol(_)
        | Error::PoolTimedOut
        | Error::PoolClosed
        | Error::WorkerCrashed => DatabaseErrorKind::Unavailable,
        _ => DatabaseErrorKind::Statement,
    };
    DatabaseError::new(kind, error)
}
