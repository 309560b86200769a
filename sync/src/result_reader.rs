//! Reads stored results.
