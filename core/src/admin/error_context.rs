//! Adds the operation and its object to the errors of an admin method.

use crate::{AdminError, AdminErrorKind};
use std::fmt;

/// The operation and the object that an [`AdminError`] names.
pub(super) struct ErrorContext {
    operation: &'static str,
    object: String,
}

impl ErrorContext {
    pub fn new(operation: &'static str, object: impl fmt::Display) -> Self {
        Self { operation, object: object.to_string() }
    }

    pub fn for_queue(operation: &'static str, queue: &str) -> Self {
        Self::new(operation, format_args!("queue {queue:?}"))
    }

    pub fn for_exchange(operation: &'static str, exchange: &str) -> Self {
        Self::new(operation, format_args!("exchange {exchange:?}"))
    }

    pub fn into_error(self, kind: AdminErrorKind) -> AdminError {
        AdminError { operation: self.operation, object: self.object, kind }
    }

    /// Awaits `operation`, and adds this context to its error.
    pub async fn wrap<T>(
        self,
        operation: impl Future<Output = Result<T, AdminErrorKind>>,
    ) -> Result<T, AdminError> {
        operation.await.map_err(|kind| self.into_error(kind))
    }
}
