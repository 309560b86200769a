//! The result type of handlers and middleware.

use super::{
    cancelled::CancellationReason,
    source_error::{BoxError, MAX_CHAIN_LEN, SourceError, format_chain},
};
use crate::redact::redact;
use smol_str::SmolStr;
use std::{
    any::{Any, type_name},
    borrow::Cow,
    error::Error,
    fmt, io,
    iter::successors,
    sync::Arc,
    time::Duration,
};

/// The result of a handler or a middleware. `Ok` acks the message.
pub type Outcome = Result<(), Failure>;

/// The `error_type` of a failure created from a message string. It is stored in headers, but
/// omitted from display output.
pub const UNTYPED_ERROR_TYPE: &str = "Failure";

/// The error of a handler or a middleware. `?` converts any error to a transient failure, which is
/// retried unless [`Router::classify_error`](crate::Router::classify_error) makes it permanent.
///
/// The text includes the error's sources, is truncated to about 4 KiB, and has secrets in URLs
/// redacted. `Failure` does not implement [`Error`], because that would conflict with the blanket
/// conversion from every error type.
#[doc(alias("nack", "HandlerError"))]
#[derive(Clone)]
pub struct Failure(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: FailureKind,
    /// Whether `kind` was chosen. Otherwise it is the default of `?`, which a router may change.
    is_classified: bool,
    error_type: &'static str,
    text: String,
    retry_after: Option<Duration>,
    source: Option<Arc<SourceError>>,
    origin: FailureOrigin,
}

/// Which part of the pipeline ended the attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureOrigin {
    /// The handler, an extractor or a middleware.
    Handler,
    /// A transform's `undo`, which runs before any middleware.
    Transform,
    /// A wait or a handler that was cancelled because the route stopped consuming. It uses no retry.
    Stopping,
}

/// Whether a [`Failure`] is retryable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureKind {
    /// The message is retried according to the queue's retry policy.
    Transient,
    /// The message is dead-lettered without a retry.
    Permanent,
}

impl FailureKind {
    /// Returns the name used in headers and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Permanent => "permanent",
        }
    }
}

impl Failure {
    /// Creates a retryable failure from a text or an error. An error keeps its type and its sources.
    #[doc(alias = "retryable")]
    pub fn transient<Marker: ?Sized>(source: impl FailureSource<Marker>) -> Self {
        source.into_failure().with_kind(FailureKind::Transient)
    }

    /// Creates a failure that dead-letters the message without a retry, from a text or an error. An
    /// error keeps its type and its sources.
    #[doc(alias("poison message", "non-retryable"))]
    pub fn permanent<Marker: ?Sized>(source: impl FailureSource<Marker>) -> Self {
        source.into_failure().into_permanent()
    }

    /// Creates a permanent `DecodeError` failure, for an extractor that cannot decode a message.
    pub fn decode(text: impl fmt::Display) -> Self {
        Self::new(FailureKind::Permanent, "DecodeError", &text)
    }

    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let text =
            owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("non-string panic payload");
        Self::new(FailureKind::Permanent, "Panic", &format_args!("panicked: {text}"))
    }

    pub(crate) fn new(
        kind: FailureKind,
        error_type: &'static str,
        text: &dyn fmt::Display,
    ) -> Self {
        let text = redact(text);
        Self(Arc::new(Inner {
            kind,
            is_classified: true,
            error_type,
            text,
            retry_after: None,
            source: None,
            origin: FailureOrigin::Handler,
        }))
    }

    fn from_source(source: SourceError, error_type: &'static str) -> Self {
        let error = source.as_error();
        let wrapped = iter_chain(error).find_map(|error| error.downcast_ref::<WrappedFailure>());
        let has_timed_out = iter_chain(error)
            .any(|error| error.downcast_ref() == Some(&CancellationReason::Timeout));
        let mut inner = match wrapped {
            Some(WrappedFailure(failure)) => Inner::clone(&failure.0),
            None => Inner {
                kind: FailureKind::Transient,
                is_classified: has_timed_out,
                error_type: if has_timed_out { "Timeout" } else { error_type },
                text: String::new(),
                retry_after: None,
                source: None,
                origin: FailureOrigin::Handler,
            },
        };
        inner.text = redact(&format_chain(error));
        inner.source = Some(Arc::new(source));
        Self(Arc::new(inner))
    }

    /// Makes this failure permanent, so that it is not retried.
    #[must_use]
    pub fn into_permanent(self) -> Self {
        self.with_kind(FailureKind::Permanent)
    }

    /// Requests `delay` before the next retry. The delay is rounded up to one of the route's retry
    /// delays, and capped at the longest. The retry still counts toward the route's limit.
    #[must_use]
    pub fn retry_after(mut self, delay: Duration) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        inner.retry_after = Some(delay);
        inner.is_classified = true;
        self
    }

    /// Returns whether the failure is transient or permanent.
    pub fn kind(&self) -> FailureKind {
        self.0.kind
    }

    /// Returns the type name of the source error, or a built-in name such as `DecodeError`,
    /// `Panic`, `Timeout` or `Failure`.
    pub fn error_type(&self) -> &'static str {
        self.0.error_type
    }

    /// Returns whether the failure came from [`Context::unless_stopping`](crate::Context::unless_stopping),
    /// or from a handler that gave up because of its [`Cancellation`](crate::Cancellation). The
    /// message is then requeued without using a retry.
    pub fn is_stopping(&self) -> bool {
        self.0.origin == FailureOrigin::Stopping
    }

    /// Returns the outermost error of type `E` in the source chain, also inside an `anyhow::Error`.
    pub fn downcast_ref<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        self.find_errors().next().map(|(_, error)| error)
    }

    /// Returns each error of type `E` with its depth in the source chain, outermost first. An anyhow
    /// context value has depth 0.
    pub(crate) fn find_errors<E: Error + Send + Sync + 'static>(
        &self,
    ) -> impl Iterator<Item = (usize, &E)> {
        let source = self.0.source.as_deref();
        let chain = source.into_iter().flat_map(|source| iter_chain(source.as_error()));
        let mut in_chain = (chain.enumerate())
            .filter_map(|(depth, error)| Some((depth, error.downcast_ref::<E>()?)))
            .peekable();
        let in_anyhow = source
            .and_then(SourceError::find_in_anyhow::<E>)
            .filter(|error| in_chain.peek().is_none_or(|(_, first)| !std::ptr::eq(*first, *error)));
        in_anyhow.map(|error| (0, error)).into_iter().chain(in_chain)
    }

    pub(crate) fn is_classified(&self) -> bool {
        self.0.is_classified
    }

    pub(crate) fn with_kind(mut self, kind: FailureKind) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        inner.kind = kind;
        inner.is_classified = true;
        self
    }

    pub(crate) fn with_origin(mut self, origin: FailureOrigin) -> Self {
        Arc::make_mut(&mut self.0).origin = origin;
        self
    }

    pub(crate) fn origin(&self) -> FailureOrigin {
        self.0.origin
    }

    pub(crate) fn requested_delay(&self) -> Option<Duration> {
        self.0.retry_after
    }
}

impl<E: Into<BoxError> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::from_source(SourceError::new(error), type_name::<E>())
    }
}

/// A [`Failure`] inside an `anyhow::Error`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrappedFailure(Failure);

/// Iterates over `error` and its sources, including the errors that [`Error::source`] skips.
fn iter_chain<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    let get_next = |&error: &&'a (dyn Error + 'static)| -> Option<&'a (dyn Error + 'static)> {
        if let Some(WrappedFailure(failure)) = error.downcast_ref() {
            return Some(failure.0.source.as_deref()?.as_error());
        }
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(payload) => Some(payload),
            None => error.source(),
        }
    };
    successors(Some(error), get_next).take(MAX_CHAIN_LEN)
}

/// Lets a handler that returns `anyhow::Result` use `?` on a failure, or pass one to `bail!`. The
/// failure keeps its kind, error type and requested delay.
impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        Self::new(WrappedFailure(failure))
    }
}

/// An argument of [`Failure::permanent`] and [`Failure::transient`]: an error, an `anyhow::Error`,
/// a string or `format_args!`. `Marker` only keeps the impls from overlapping, and is inferred.
#[diagnostic::on_unimplemented(
    message = "a `Failure` cannot be created from `{Self}`",
    note = "pass an error that is `Send + Sync + 'static`, a string, or `format_args!(\"{{value}}\")`"
)]
pub trait FailureSource<Marker: ?Sized> {
    /// Converts the value to a failure, whose kind the caller sets.
    #[doc(hidden)]
    fn into_failure(self) -> Failure;
}

impl<E: Error + Send + Sync + 'static> FailureSource<dyn Error> for E {
    fn into_failure(self) -> Failure {
        self.into()
    }
}

/// For error reports that do not implement [`Error`], such as `anyhow::Error`.
impl<E: AsRef<dyn Error> + Into<BoxError> + 'static> FailureSource<BoxError> for E {
    fn into_failure(self) -> Failure {
        Failure::from(self)
    }
}

impl FailureSource<()> for BoxError {
    fn into_failure(self) -> Failure {
        self.into()
    }
}

/// Keeps only the text of the source chain, because the error is not `Send`.
impl FailureSource<()> for Box<dyn Error + '_> {
    fn into_failure(self) -> Failure {
        format_chain(&*self).into_failure()
    }
}

impl FailureSource<()> for Failure {
    fn into_failure(self) -> Failure {
        self
    }
}

macro_rules! impl_failure_source_for_text {
    ($($text:ty),*) => {$(
        impl FailureSource<()> for $text {
            fn into_failure(self) -> Failure {
                Failure::new(FailureKind::Transient, UNTYPED_ERROR_TYPE, &self)
            }
        }
    )*};
}

impl_failure_source_for_text!(
    &str,
    &&str,
    String,
    &String,
    Box<str>,
    Cow<'_, str>,
    SmolStr,
    fmt::Arguments<'_>
);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { kind, error_type, text, .. } = &*self.0;
        match *error_type {
            UNTYPED_ERROR_TYPE => write!(f, "{kind}: {text:?}"),
            _ => write!(f, "{kind} {error_type}: {text:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_includes_error_type_only_when_typed() {
        assert_eq!(format!("{:?}", Failure::permanent("denied")), r#"permanent: "denied""#);
        assert_eq!(format!("{:?}", Failure::decode("EOF")), r#"permanent DecodeError: "EOF""#);
    }
}
