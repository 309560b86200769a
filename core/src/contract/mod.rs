//! Typed contracts: a type states its exchange, routing key, name and version once.

mod argument;
mod definition;
mod event;
mod message_type;
mod rpc;
mod subscription;

pub use argument::HasArgument;
pub use definition::Contract;
pub use event::Event;
#[cfg(feature = "export")]
pub(crate) use message_type::format_message_type;
pub use rpc::{RepliesWith, RpcContract};
