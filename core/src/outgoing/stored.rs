//! The parts of an [`Outgoing`] that the outbox stores beside its AMQP fields.

use super::{Outgoing, builder::TransformMode};
use crate::{Properties, message::Publication};
use smol_str::SmolStr;

/// How the relay publishes a stored message.
pub(crate) struct RelayDirectives {
    pub ordering_key: Option<Box<str>>,
    pub is_untransformed: bool,
    pub is_delayed: bool,
    /// The exchange that transforms see for a delayed message.
    pub delayed_exchange: Option<SmolStr>,
}

impl Outgoing {
    /// Has the [outbox](crate::Outbox) publish this message only after the broker has confirmed
    /// the earlier ones with the same `key`, of 1 to 255 bytes. The key is not sent, and a direct
    /// publish ignores it.
    #[doc(alias("partition key", "FIFO"))]
    pub fn ordering_key(mut self, key: impl AsRef<str>) -> Self {
        self.ordering_key = Some(key.as_ref().into());
        self
    }

    pub(crate) fn get_relay_directives(&self) -> RelayDirectives {
        RelayDirectives {
            ordering_key: self.ordering_key.clone(),
            is_untransformed: matches!(self.transform_mode, TransformMode::Skip),
            is_delayed: self.is_delayed,
            delayed_exchange: match &self.transform_mode {
                TransformMode::Delayed(exchange) => Some(exchange.clone()),
                TransformMode::Direct | TransformMode::Skip => None,
            },
        }
    }

    pub(crate) fn from_stored(publication: Publication, directives: RelayDirectives) -> Self {
        let Publication { exchange, routing_key, properties, body, mandatory } = publication;
        let mut message = Self::new(exchange, routing_key, body).with_mandatory(mandatory);
        *message.properties_mut() = Properties::decode(&properties);
        message.ordering_key = directives.ordering_key;
        message.is_delayed = directives.is_delayed;
        message.transform_mode = match directives.delayed_exchange {
            _ if directives.is_untransformed => TransformMode::Skip,
            Some(exchange) => TransformMode::Delayed(exchange),
            None => TransformMode::Direct,
        };
        message
    }
}
