//! Defines each public method once, for both modes.

/// Defines the methods as `async fn`s on `$type<Async, D>`, and on `$type<Blocking, D>` as
/// functions that block on `$runtime`.
macro_rules! define_methods {
    (
        $type:ident, $runtime:expr;
        $($(#[$attribute:meta])* pub async fn $name:ident $parameters:tt -> $output:ty $body:block)*
    ) => {
        impl<D: Database> $type<$crate::Async, D> {$(
            $(#[$attribute])*
            pub async fn $name $parameters -> $output $body
        )*}

        impl<D: Database> $type<$crate::Blocking, D> {$(
            $(#[$attribute])*
            pub fn $name $parameters -> $output {
                $runtime.block_on(async $body)
            }
        )*}
    };
}

pub(super) use define_methods;
