//! Stores the error that caused a failure, so that every type in its chain can be recognised.

use std::{any::Any, error::Error, iter::successors};

pub(super) type BoxError = Box<dyn Error + Send + Sync>;

/// Bounds the traversal of a source chain, which may contain a cycle.
pub(super) const MAX_CHAIN_LEN: usize = 33;

pub(super) enum SourceError {
    Boxed(BoxError),
    /// Converting an `anyhow::Error` to a box would hide the type of its outermost error.
    Anyhow(anyhow::Error),
}

impl SourceError {
    pub fn new<E: Into<BoxError> + 'static>(error: E) -> Self {
        let error: Box<dyn Any> = Box::new(error);
        match error.downcast::<anyhow::Error>() {
            Ok(error) => Self::Anyhow(*error),
            Err(error) => {
                Self::Boxed((*error.downcast::<E>().expect("the box holds an `E`")).into())
            }
        }
    }

    pub fn as_error(&self) -> &(dyn Error + 'static) {
        match self {
            Self::Boxed(error) => &**error,
            Self::Anyhow(error) => &**error,
        }
    }

    /// Returns an `E` that anyhow stores outside of the source chain: a context value, or an error
    /// that was already boxed.
    pub fn find_in_anyhow<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let Self::Anyhow(error) = self else { return None };
        error.downcast_ref().or_else(|| error.downcast_ref::<BoxError>()?.downcast_ref())
    }
}

/// Returns the messages of `error` and its sources, separated by colons.
pub(super) fn format_chain(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in successors(error.source(), |&cause| cause.source()).take(MAX_CHAIN_LEN - 1) {
        // Many errors already include their source in their message.
        let cause = cause.to_string();
        if !text.ends_with(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
