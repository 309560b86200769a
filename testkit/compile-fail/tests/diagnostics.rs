//! The compiler's messages for API misuse.

/// The compiler's wording changes between releases. After upgrading Rust, or adding an
/// extractor, run this test with `TRYBUILD=overwrite` and review the diff.
#[test]
fn api_misuse_produces_actionable_compile_errors() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
