//! A message to publish, and the errors of publishing it.

mod builder;
mod error;
mod forward_id;
mod propagation;
#[cfg(feature = "outbox")]
mod stored;

pub(crate) use builder::DELAYED_AT;
pub use builder::Outgoing;
pub use error::{PublishError, PublishFailureCause, Unroutable};
pub use propagation::Propagation;
#[cfg(feature = "outbox")]
pub(crate) use {forward_id::derive_id, stored::RelayDirectives};
