//! Publishing with publisher confirms, and RPC over direct reply-to.
//!
//! # The path of one publish
//!
//! 1. `PublishClient::submit` adds a slot to `ResultSlots` for each `Outgoing`, encodes it,
//!    and acquires a `Permit` from the `PublishWindow`, waiting if the window is full.
//! 2. The client pushes `EngineRequest::Publish` to `PublisherShared::requests`, and returns a
//!    `Confirmation`.
//! 3. `PublishEngine::receive_requests` moves the publish to its exchange's queue in `waiting`, and
//!    `assign_channels` assigns a channel to that exchange.
//! 4. `PublishChannel::send_waiting_publishes` records the publish in the `ConfirmTracker` and emits
//!    `Command::Publish`, as far as the `InFlightLimiter` allows. The transport sends
//!    `basic.publish`.
//! 5. The broker's `basic.ack` or `basic.nack` arrives as `Event::Confirmed`.
//!    `PublishChannel::handle_confirm` resolves the `ResultSender`, which wakes the `Confirmation`,
//!    and `release_permits` frees the window.
//!
//! # Import order
//!
//! Each file imports only from the files before it:
//!
//! | Layer | Files, in order |
//! |---|---|
//! | Values | `rpc_error`, `rpc_request` |
//! | Flow control | `window`, `in_flight_limiter`, `isolation` |
//! | Results | `results`, `confirm_tracker`, `pending_rpcs`, `dropped_reply` |
//! | Independent parts | `inline_server`, `pool_slots`, `renewal` |
//! | Shared by client and engine | `request`, `shared`, `pool_lease` |
//! | Engine | `channel`, `assignment`, `engine` |
//! | Client | `confirmation`, `client`, `rpc_client`, `rpc_server` |
//! | Entry point | `pool` |

mod assignment;
mod channel;
mod client;
mod confirm_tracker;
mod confirmation;
mod dropped_reply;
mod engine;
mod in_flight_limiter;
mod inline_server;
mod isolation;
mod pending_rpcs;
mod pool;
mod pool_lease;
mod pool_slots;
#[cfg(feature = "outbox")]
mod relay_client;
mod renewal;
mod request;
mod results;
mod rpc_client;
mod rpc_error;
mod rpc_request;
mod rpc_server;
mod shared;
#[cfg(test)]
mod tests;
mod window;

pub use client::PublishClient;
pub use confirmation::Confirmation;
pub use engine::PublishEngine;
pub(crate) use inline_server::{InlineServer, InlineServerScope, RequestAddress};
pub use pool::{EnginePool, PublishLauncher};
pub(crate) use renewal::{QueueRenewer, RenewalTarget};
pub use rpc_error::CallError;
pub(crate) use rpc_request::{accepts_error_reply, get_request_timeout};

/// Starts an outbox relay on the connection of a client, with the status that it reports to.
pub(crate) type StartRelay = Box<dyn FnOnce(&PublishClient, crate::Status) + Send>;
