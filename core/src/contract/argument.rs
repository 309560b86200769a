//! Finds an extractor among the arguments of a handler, at compile time.

use crate::sealed::Sealed;

/// The arguments of a handler, if one of them has the type `E`. The compiler infers `Preceding`,
/// which is the tuple of the arguments before it. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "the handler must take one `{E}` argument",
    note = "the type of that argument selects the messages that the handler receives"
)]
pub trait HasArgument<E, Preceding>: Sealed {}

macro_rules! impl_has_argument {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl_has_argument!([] $first $($rest)*);
        impl_has_argument!($($rest)*);
    };
    ([$($preceding:ident)*]) => {};
    ([$($preceding:ident)*] $current:ident $($following:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($preceding,)* $current, $($following),*> HasArgument<$current, ($($preceding,)*)>
            for ($($preceding,)* $current, $($following,)*)
        {
        }
        impl_has_argument!([$($preceding)* $current] $($following)*);
    };
}

impl_has_argument!(A1 A2 A3 A4 A5 A6 A7 A8);
