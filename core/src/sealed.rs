//! The sealed trait pattern.

/// The supertrait of public traits that only this crate may implement, so that they can change.
#[expect(unnameable_types, reason = "being unnameable is what seals the trait")]
pub trait Sealed {}
