//! Encodes and decodes the messages of a contract.

use super::{
    Contract,
    message_type::{find_version, format_message_type, require_version},
};
use crate::{
    Context, Failure, FromMessage, Json, Message, Outgoing,
    offload::{exceeds_offload_threshold, offload},
    serializer::{BodyEncoding, BodyKind, decode_utf8},
};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

/// An extractor for a message of the contract `T`. An older version is converted with
/// [`Contract::upcast`].
///
/// A newer version, or a message of another contract, is dead-lettered with a `ContractError`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Event<T>(pub T);

impl<M, T: Contract + DeserializeOwned> FromMessage<M> for Event<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let version = require_version::<T>(cx.message())?;
        if version == T::VERSION {
            return <Json<T> as FromMessage<M>>::extract(cx).await.map(|Json(value)| Self(value));
        }
        let text = <String as FromMessage<M>>::extract(cx).await?;
        let is_large = exceeds_offload_threshold(text.len());
        let convert = move || upcast::<T>(version, &text).map(Self);
        if is_large { offload(cx.runtime().as_dyn(), convert).await } else { convert() }
    }
}

/// Calls [`Contract::upcast`]. Its failure is permanent, because it depends only on `json`.
fn upcast<T: Contract>(version: u32, json: &str) -> Result<T, Failure> {
    T::upcast(version, json.as_bytes()).map_err(Failure::into_permanent)
}

impl Outgoing {
    /// Creates the message of a contract: `value` as JSON, with the contract's exchange, routing
    /// key, name and version.
    pub fn event<T: Contract + Serialize>(value: &T) -> Self {
        Self::new(T::EXCHANGE, T::ROUTING_KEY, Json(value)).message_type(format_message_type::<T>())
    }

    /// Like [`event`](Self::event), for a message that is [`delayed`](Self::delayed). The
    /// contract's [`exchange`](Contract::exchange) must have a delay step of at least `delay`.
    pub fn delayed_event<T: Contract + Serialize>(value: &T, delay: Duration) -> Self {
        Self::delayed(&T::exchange(), T::ROUTING_KEY, Json(value), delay)
            .message_type(format_message_type::<T>())
    }
}

impl Message {
    /// Returns whether this message belongs to the contract `T`, in any version. A message without
    /// a `type` does if it has the contract's exchange and routing key.
    pub fn is_event<T: Contract>(&self) -> bool {
        find_version::<T>(self).is_some()
    }

    /// Decodes this message as the [`Event`] extractor does. Undoes a declared compression, but no
    /// other [transform](crate::Transform), so it verifies no signature.
    pub fn decode_event<T: Contract + DeserializeOwned>(&self) -> Result<T, Failure> {
        let version = require_version::<T>(self)?;
        let encoding = BodyEncoding::from_properties(self.encoded_properties());
        encoding.decode(self.body().clone(), BodyKind::Text, |body| {
            if version == T::VERSION {
                Json::from_bytes(body).map(|Json(value)| value)
            } else {
                upcast(version, decode_utf8(body)?)
            }
        })
    }
}
