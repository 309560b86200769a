//! Compares header names that clients spell differently.

/// Returns the bytes of `name` in ASCII lower case, without `-`, `_` and spaces.
pub(crate) fn normalize_name(name: &[u8]) -> impl Iterator<Item = u8> {
    name.iter().filter(|byte| !b"-_ ".contains(byte)).map(u8::to_ascii_lowercase)
}

/// Returns whether two names are equal, ignoring ASCII case, `-`, `_` and spaces. For example,
/// `X-Tenant` matches `x_tenant`.
pub(crate) fn names_match(left: impl AsRef<[u8]>, right: impl AsRef<[u8]>) -> bool {
    normalize_name(left.as_ref()).eq(normalize_name(right.as_ref()))
}
