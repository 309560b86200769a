//! The error of exporting or importing a topology.

/// The error of exporting a topology, or of parsing a definitions file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The argument with this name has a type that JSON cannot represent unambiguously.
    #[error("argument {0:?} cannot be written as JSON; use a string, number, boolean or array")]
    Argument(String),
    /// [`AsyncApi::payload`](super::AsyncApi::payload) names a queue that the router does not have.
    #[error("cannot document a payload: the router has no queue {0:?}")]
    NoSuchQueue(String),
    /// [`AsyncApi::sends`](super::AsyncApi::sends) names an exchange that the router does not have.
    #[error("the router has no exchange {0:?}; add it with `Router::declare`")]
    NoSuchExchange(String),
    /// [`AsyncApi::receives_event`](super::AsyncApi::receives_event) names a contract that no
    /// consumed queue is bound to.
    #[error("cannot document contract {0:?}: no named queue of the router subscribes to it")]
    NoSubscription(String),
    /// The input is not a valid definitions file.
    #[error("invalid RabbitMQ definitions: {0}")]
    Malformed(String),
}
