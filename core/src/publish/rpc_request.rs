//! Recognises an RPC request by its properties and headers.

use crate::{
    FieldValue, Message,
    message::DIRECT_REPLY_TO,
    message::{PropertyIndex, Publication, peek_property},
};
use std::time::Duration;

/// Marks a request whose caller can distinguish an error reply from a result. A caller that uses
/// the Python package cannot.
pub(super) const REPLY_ERRORS_HEADER: &str = "x-rabbitkit-reply-errors";

/// Returns whether `message` expects its reply through direct reply-to.
pub(super) fn is_rpc_request(message: &Publication) -> bool {
    peek_property(&message.properties, PropertyIndex::ReplyTo) == Some(DIRECT_REPLY_TO.as_bytes())
}

/// Returns whether `message` is an RPC request whose caller accepts an error reply.
pub(crate) fn accepts_error_reply(message: &Message) -> bool {
    message.header(REPLY_ERRORS_HEADER) == Some(FieldValue::Bool(true))
}

/// Returns the `expiration` of an RPC request, which is how long its caller waits for the reply.
///
/// A request is any client's message with a `reply_to` and an `expiration`. No property is decoded.
pub(crate) fn get_request_timeout(message: &Message) -> Option<Duration> {
    let properties = message.encoded_properties();
    peek_property(properties, PropertyIndex::ReplyTo).filter(|address| !address.is_empty())?;
    let expiration = str::from_utf8(peek_property(properties, PropertyIndex::Expiration)?).ok()?;
    expiration.parse().ok().map(Duration::from_millis)
}
