//! Copies the context of a delivery to the messages that its handler publishes.

use super::{Outgoing, builder::parse_reply_to};
use crate::{
    FieldValue, Headers, Message, ShortStr,
    failure::header_names::{CAUSATION_ID, CORRELATION_ID},
    message::{PropertyIndex, names_match, peek_property, table},
};
use bytes::Bytes;
use std::{fmt, sync::Arc};

/// The context that flows from a delivery to the messages that its handler publishes: the
/// correlation id, the causation id, and the headers named in
/// [`Router::propagate_headers`](crate::Router::propagate_headers).
///
/// It is applied automatically to a handler's return value, to its `Publisher` argument and to
/// [`Context::publish`](crate::Context::publish). Take it as an argument to [`apply`](Self::apply)
/// it to a message for any other publisher. It is cheap to clone, may outlive the handler, and any
/// thread may use it. The default value changes no message.
#[doc(alias("context propagation", "correlation id", "causation id", "baggage"))]
#[derive(Clone, Default)]
pub struct Propagation {
    /// The delivery's encoded properties, which are read only when a message is published.
    properties: Option<Bytes>,
    header_names: Option<Arc<[ShortStr]>>,
}

impl Propagation {
    pub(crate) fn new(delivery: &Message, header_names: Option<Arc<[ShortStr]>>) -> Self {
        Self { properties: Some(delivery.encoded_properties().clone()), header_names }
    }

    /// Adds the context to `message`, keeping each value that `message` sets itself. A message
    /// takes the context of one delivery only, so a second call has no effect.
    pub fn apply(&self, message: &mut Outgoing) {
        if self.properties.is_none() || !message.begin_propagation() {
            return;
        }
        let is_reply = self.is_reply(message);
        // A Celery task's correlation id is its task id, which is set later.
        let derives_correlation_id = message.on_message_id.is_some();
        let Outgoing { properties, forwarded_properties: forwarded, .. } = message;
        // A forward starts with the values of its original, so one that it lacks was removed.
        if forwarded.as_ref().is_none_or(|initial| initial.correlation_id.is_none())
            && properties.correlation_id.is_none()
            && !derives_correlation_id
        {
            properties.correlation_id = if is_reply {
                self.get_property(PropertyIndex::CorrelationId).map(ShortStr::from)
            } else {
                self.get_correlation_id()
            };
        }
        let initial_headers = forwarded.as_ref().map(|initial| &initial.headers);
        let headers = &mut properties.headers;
        // A causation id that a forward inherited describes its original, so it is replaced.
        if headers.get(CAUSATION_ID)
            == initial_headers.and_then(|initial| initial.get(CAUSATION_ID))
        {
            match self.get_property(PropertyIndex::MessageId) {
                Some(id) => {
                    headers.insert(ShortStr::from_static(CAUSATION_ID), FieldValue::string(id))
                }
                None => headers.remove(CAUSATION_ID),
            };
        }
        self.copy_headers(headers, initial_headers);
    }

    /// Returns the delivery's correlation id, or its message id if it starts a conversation.
    pub(crate) fn get_correlation_id(&self) -> Option<ShortStr> {
        let request_header = self
            .get_property(PropertyIndex::ReplyTo)
            .and_then(|_| self.get_property(PropertyIndex::Headers))
            .and_then(|headers| table::find(headers, CORRELATION_ID.as_bytes()));
        let is_valid_id = |id: &&[u8]| (1..=ShortStr::MAX_LEN).contains(&id.len());
        (request_header.as_ref().and_then(FieldValue::as_bytes).filter(is_valid_id))
            .or_else(|| self.get_property(PropertyIndex::CorrelationId))
            .or_else(|| self.get_property(PropertyIndex::MessageId))
            .map(ShortStr::from)
    }

    /// Returns whether `message` is addressed to the delivery's `reply_to`, whose reader matches it
    /// by the delivery's own `correlation_id`.
    fn is_reply(&self, message: &Outgoing) -> bool {
        let reply_to = self.get_property(PropertyIndex::ReplyTo);
        let address = reply_to.and_then(|address| str::from_utf8(address).ok());
        address.map(parse_reply_to) == Some((message.exchange(), message.routing_key()))
    }

    /// Copies each of `header_names` that neither `headers` nor `initial_headers` contains.
    fn copy_headers(&self, headers: &mut Headers, initial_headers: Option<&Headers>) {
        let Some(names) = &self.header_names else { return };
        let Some(received) = self.get_property(PropertyIndex::Headers) else { return };
        let received = table::decode(received);
        for name in names.iter() {
            let is_match = |(header, _): &(&ShortStr, &FieldValue)| names_match(header, name);
            let mut existing = headers.iter().chain(initial_headers.into_iter().flatten());
            if !existing.any(|entry| is_match(&entry)) {
                let matches = received.iter().filter(is_match);
                headers.extend(matches.map(|(header, value)| (header.clone(), value.clone())));
            }
        }
    }

    /// Returns a property of the delivery, unless it is absent or empty.
    fn get_property(&self, index: PropertyIndex) -> Option<&[u8]> {
        peek_property(self.properties.as_ref()?, index).filter(|value| !value.is_empty())
    }
}

/// Omits the header values, which may contain secrets.
impl fmt::Debug for Propagation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Propagation")
            .field("correlation_id", &self.get_correlation_id())
            .field("header_names", &self.header_names.as_deref().unwrap_or_default())
            .finish_non_exhaustive()
    }
}

impl Message {
    /// Returns the id of the message whose handler published this one, from the header
    /// `x-rabbitkit-causation-id`.
    pub fn causation_id(&self) -> Option<&str> {
        self.headers().get(CAUSATION_ID)?.as_str()
    }
}
