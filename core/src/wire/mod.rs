//! The frame filter, which sits between a socket and an AMQP client library.
//!
//! The library implements the protocol. The filter intercepts what client libraries mishandle:
//! message properties, credentials, returns and connection-level methods. It reports confirms,
//! returns and closes in wire order, and verifies the publishes and acks that the library writes.

mod byte_limit;
mod delivery_encoder;
mod delivery_merger;
mod envelope;
mod filter;
pub mod frame;
mod handle;
mod handshake;
mod hooks;
mod inbound;
pub mod method_id;
mod outbound;
mod refresh;
mod state;
#[cfg(test)]
mod tests;
mod tls;
mod write_verifier;

pub use envelope::{decode_deliveries, decode_get_ok};
pub use filter::FrameFilter;
pub use handle::FilterHandle;
pub use hooks::{FilterHooks, FilterOptions};
pub use refresh::CredentialRefresher;
pub use write_verifier::ExpectedWrites;
