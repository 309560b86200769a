//! Implements `Display` for the enums whose `as_str` returns a lowercase name for each variant.

use crate::{
    ConnectionState, ConsumerState, DeathReason, ExchangeKind, FailureKind, Phase, Settlement,
};
use std::fmt;

macro_rules! impl_display_via_as_str {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    )*};
}

impl_display_via_as_str!(
    ConnectionState,
    ConsumerState,
    DeathReason,
    ExchangeKind,
    FailureKind,
    Phase,
    Settlement
);
