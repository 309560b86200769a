//! Makes `Failure` the error type of a closure that does not state one.

/// Guides type inference. It has no effect at run time, and holds for every type.
///
/// A closure that uses `?` and ends in `Ok(())` leaves its error type `E` unconstrained, and Rust
/// has no default for a type variable. The bound
/// `dyn InferFailure<Failure, Output = ()>: InferFailure<E, Output = ()>` supplies one. To resolve
/// `Output`, the compiler prefers the trait object's built-in impl, which sets an unknown `E` to
/// `Failure`. Any other `E` is known by then, and uses the blanket impl.
///
/// The bound must be written on the impl for `Result`, because an impl for a bare `E` is not
/// selected until `E` is known. `-Znext-solver` lacks the preference, so with that solver such a
/// closure needs `-> Outcome`.
#[doc(hidden)]
pub trait InferFailure<E> {
    /// Always `()`.
    type Output;
}

impl<T: ?Sized, E> InferFailure<E> for T {
    type Output = ();
}
