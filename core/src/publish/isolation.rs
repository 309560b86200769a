//! Decides which publishes must be the only unconfirmed one on their channel.
//!
//! RabbitMQ rejects a publish by closing the channel, which discards the confirms of earlier
//! publishes and drops later ones. Its limits are not negotiated, so a publish with a larger body
//! or another `user_id` than any confirmed so far is sent in isolation, where a channel error fails
//! no other publish.

use crate::{
    AmqpError,
    message::{PropertyIndex, Publication, peek_property},
};

/// The smallest `max_message_size` that is assumed before any confirm.
const INITIAL_BODY_SIZE: usize = 1024;

/// What the broker is known to accept on the current connection.
pub(super) struct AcceptedPublishes {
    body_size: usize,
    user_ids: AcceptedUserIds,
    /// Set from a credentials error until the next confirm.
    are_credentials_rejected: bool,
}

enum AcceptedUserIds {
    None,
    One(Box<[u8]>),
    /// Two different ids were accepted, so the user has the `impersonator` tag.
    Any,
}

impl Default for AcceptedPublishes {
    fn default() -> Self {
        Self {
            body_size: INITIAL_BODY_SIZE,
            user_ids: AcceptedUserIds::None,
            are_credentials_rejected: false,
        }
    }
}

impl AcceptedPublishes {
    pub fn requires_isolation(&self, message: &Publication) -> bool {
        message.body.len() > self.body_size
            || self.are_credentials_rejected
            || peek_property(&message.properties, PropertyIndex::UserId)
                .is_some_and(|id| !self.accepts_user_id(id))
    }

    /// Records the ack or nack of an isolated publish. Either shows that it passed every check.
    pub fn record_confirm(&mut self, body_size: usize, properties: &[u8]) {
        // Limits are configured in whole kB or KiB. Without rounding, every body of a slowly
        // growing sequence would be isolated.
        let rounded_size = body_size.next_multiple_of(1000).min(body_size.next_multiple_of(1024));
        self.body_size = self.body_size.max(rounded_size);
        self.are_credentials_rejected = false;
        if let Some(id) =
            peek_property(properties, PropertyIndex::UserId).filter(|id| !self.accepts_user_id(id))
        {
            self.user_ids = match self.user_ids {
                AcceptedUserIds::None => AcceptedUserIds::One(id.into()),
                _ => AcceptedUserIds::Any,
            };
        }
    }

    /// Records the size limit or the credentials error that `error` reports.
    pub fn record_channel_error(&mut self, error: &AmqpError) {
        if let Some(limit) = parse_max_message_size(error) {
            self.body_size = limit;
        }
        self.are_credentials_rejected |= is_credentials_error(error);
    }

    fn accepts_user_id(&self, id: &[u8]) -> bool {
        match &self.user_ids {
            AcceptedUserIds::None => false,
            AcceptedUserIds::One(accepted_id) => **accepted_id == *id,
            AcceptedUserIds::Any => true,
        }
    }
}

/// Returns the limit from "message size 2097152 is larger than configured max size 1048576".
pub(super) fn parse_max_message_size(error: &AmqpError) -> Option<usize> {
    let sizes = error.text.strip_prefix("PRECONDITION_FAILED - message size ")?;
    sizes.rsplit_once(" max size ")?.1.parse().ok()
}

/// Returns whether the authorization backend reported an error, such as an expired OAuth 2 token,
/// as opposed to a missing permission.
pub(super) fn is_credentials_error(error: &AmqpError) -> bool {
    // The broker truncates the text to 255 bytes, which can remove the backend's error.
    error.code == AmqpError::ACCESS_REFUSED
        && (error.text.contains("', backend ") || error.text.ends_with("..."))
}
