//! Tests the frame filter between a mock library and a mock socket.

mod byte_limit;
mod connection;
pub(super) mod fixture;
mod framing;
mod write_verifier;
