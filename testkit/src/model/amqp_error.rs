//! Creates AMQP errors with RabbitMQ's reply codes and reply texts.

use rabbitkit_core::{AmqpError, ShortStr};
use std::fmt::{self, Display};

/// A queue or exchange, formatted as in RabbitMQ's reply texts.
#[derive(Clone, Copy)]
pub(super) enum Resource<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

impl Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => write!(f, "queue '{name}' in vhost '/'"),
            Self::Exchange(name) => write!(f, "exchange '{name}' in vhost '/'"),
        }
    }
}

fn create_error(code: u16, name: &str, explanation: impl Display) -> AmqpError {
    let mut text = format!("{name} - {explanation}");
    if text.len() > ShortStr::MAX_LEN {
        text.truncate(text.floor_char_boundary(ShortStr::MAX_LEN - 3));
        text.push_str("...");
    }
    AmqpError { code, text }
}

pub(super) fn is_connection_error(error: &AmqpError) -> bool {
    error.code >= 500
}

pub(super) fn access_refused(explanation: impl Display) -> AmqpError {
    create_error(AmqpError::ACCESS_REFUSED, "ACCESS_REFUSED", explanation)
}

pub(super) fn not_found(resource: Resource<'_>) -> AmqpError {
    create_error(AmqpError::NOT_FOUND, "NOT_FOUND", format_args!("no {resource}"))
}

pub(super) fn resource_locked(explanation: impl Display) -> AmqpError {
    create_error(AmqpError::RESOURCE_LOCKED, "RESOURCE_LOCKED", explanation)
}

pub(super) fn exclusive_access_denied(queue: &str) -> AmqpError {
    resource_locked(format_args!(
        "cannot obtain exclusive access to locked {}. It could be originally declared on another \
         connection or the exclusive property value does not match that of the original \
         declaration.",
        Resource::Queue(queue)
    ))
}

pub(super) fn precondition_failed(explanation: impl Display) -> AmqpError {
    create_error(AmqpError::PRECONDITION_FAILED, "PRECONDITION_FAILED", explanation)
}

pub(super) fn invalid_argument(
    name: &str,
    resource: Resource<'_>,
    reason: impl Display,
) -> AmqpError {
    precondition_failed(format_args!("invalid arg '{name}' for {resource}: {reason}"))
}

/// Rejects argument `name`, which the model does not implement. RabbitMQ might ignore or apply the
/// argument, so accepting it could let a test pass incorrectly.
pub(super) fn not_modelled(name: impl Display, resource: Resource<'_>) -> AmqpError {
    precondition_failed(format_args!(
        "the test broker does not model the argument '{name}' of {resource}"
    ))
}

pub(super) fn frame_error(explanation: impl Display) -> AmqpError {
    create_error(501, "FRAME_ERROR", explanation)
}

pub(super) fn not_allowed(explanation: impl Display) -> AmqpError {
    create_error(AmqpError::NOT_ALLOWED, "NOT_ALLOWED", explanation)
}

pub(super) fn not_implemented(explanation: impl Display) -> AmqpError {
    create_error(540, "NOT_IMPLEMENTED", explanation)
}

pub(super) fn internal_error(explanation: impl Display) -> AmqpError {
    create_error(541, "INTERNAL_ERROR", explanation)
}
