//! An outgoing message as the outbox and schedule tables store it.

use super::{DatabaseError, SqlValue, row::Columns};
use crate::{
    InvalidMessage, Outgoing, ShortStr, message::Publication, outgoing::RelayDirectives,
    publish::PublishClient,
};
use bytes::Bytes;
use std::fmt;

/// The largest body that the outbox stores. The relay also applies its `max_body_size`.
const MAX_BODY_SIZE: usize = 128 << 20;

const FLAG_MANDATORY: i64 = 1;
const FLAG_UNTRANSFORMED: i64 = 2;
const FLAG_DELAYED: i64 = 4;

/// The message columns of an outbox or schedule row.
#[doc(hidden)]
#[derive(Clone, PartialEq, Eq)]
pub struct StoredMessage {
    pub exchange: String,
    pub routing_key: String,
    pub properties: Bytes,
    pub body: Bytes,
    pub flags: i64,
    /// The exchange that a delayed message reaches after its delay.
    pub delayed_exchange: Option<String>,
    pub ordering_key: Option<String>,
}

impl StoredMessage {
    /// Validates and encodes `message`. `random` supplies its id if it has none.
    pub(super) fn encode(
        message: Outgoing,
        random: impl FnOnce() -> u128,
    ) -> Result<Self, InvalidMessage> {
        let directives = message.get_relay_directives();
        if let Some(key) = &directives.ordering_key
            && (!(1..=ShortStr::MAX_LEN).contains(&key.len()) || key.contains('\0'))
        {
            let expected = format!("1 to {} bytes, none of them NUL", ShortStr::MAX_LEN);
            return Err(InvalidMessage::Malformed { what: "ordering key", expected });
        }
        let publication = message.encode_and_validate(MAX_BODY_SIZE, random)?;
        let flags = [
            (FLAG_MANDATORY, publication.mandatory),
            (FLAG_UNTRANSFORMED, directives.is_untransformed),
            (FLAG_DELAYED, directives.is_delayed),
        ];
        Ok(Self {
            exchange: publication.exchange.into(),
            routing_key: publication.routing_key.into(),
            properties: publication.properties,
            body: publication.body,
            flags: flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).sum(),
            delayed_exchange: directives.delayed_exchange.map(String::from),
            ordering_key: directives.ordering_key.map(String::from),
        })
    }

    pub(super) fn decode(columns: &mut Columns) -> Result<Self, DatabaseError> {
        Ok(Self {
            exchange: columns.read()?,
            routing_key: columns.read()?,
            properties: columns.read()?,
            body: columns.read()?,
            flags: columns.read()?,
            delayed_exchange: columns.read()?,
            ordering_key: columns.read()?,
        })
    }

    /// Returns the columns in the order in which they are selected.
    pub fn to_columns(&self) -> [SqlValue; 7] {
        let encode_optional =
            |text: &Option<String>| text.clone().map_or(SqlValue::Null, SqlValue::Text);
        [
            SqlValue::Text(self.exchange.clone()),
            SqlValue::Text(self.routing_key.clone()),
            SqlValue::Bytes(self.properties.clone()),
            SqlValue::Bytes(self.body.clone()),
            SqlValue::Integer(self.flags),
            encode_optional(&self.delayed_exchange),
            encode_optional(&self.ordering_key),
        ]
    }

    /// Returns the size of the properties and the body, in bytes.
    pub fn size(&self) -> usize {
        self.properties.len() + self.body.len()
    }

    /// Applies the transforms and limits of `publisher`. The message is validated again, because
    /// other programs can write to the table.
    pub(super) async fn into_publication(
        self,
        publisher: &PublishClient,
    ) -> Result<Publication, InvalidMessage> {
        let directives = RelayDirectives {
            ordering_key: None,
            is_untransformed: self.flags & FLAG_UNTRANSFORMED != 0,
            is_delayed: self.flags & FLAG_DELAYED != 0,
            delayed_exchange: self.delayed_exchange.map(Into::into),
        };
        let publication = Publication {
            exchange: self.exchange.into(),
            routing_key: self.routing_key.into(),
            properties: self.properties,
            body: self.body,
            mandatory: self.flags & FLAG_MANDATORY != 0,
        };
        publisher.encode(Outgoing::from_stored(publication, directives)).await
    }
}

/// Omits the properties and the body, which may contain secrets.
impl fmt::Debug for StoredMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredMessage")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .finish_non_exhaustive()
    }
}
