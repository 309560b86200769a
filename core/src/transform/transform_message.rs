//! The `Transform` trait and the message that it operates on.

use crate::{Headers, Message, Outcome, Properties, runtime::Runtime};
use bytes::Bytes;
use smol_str::SmolStr;
use std::{fmt, time::SystemTime};

/// A reversible change to messages, such as compression, signing or encryption. Add one with
/// [`Router::transform`](crate::Router::transform) or a publisher's `transform`.
///
/// Transforms are applied in the order they were added, and undone in reverse order before any
/// middleware runs. A retry or a dead letter contains the body as it was received, so the
/// transforms are undone again on each attempt.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, Transform, TransformMessage, prelude::*};
///
/// struct Reverse;
///
/// impl Transform for Reverse {
///     fn apply(&self, message: &mut TransformMessage) -> Outcome {
///         message.body = message.body.iter().rev().copied().collect();
///         Ok(())
///     }
///
///     fn undo(&self, message: &mut TransformMessage) -> Outcome {
///         self.apply(message)
///     }
/// }
///
/// let handler = |text: String| Outgoing::new("", "out", text + "?");
/// let app = Router::<Blocking>::new().route(Queue::quorum("in"), handler).transform(Reverse);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.declare(Queue::quorum("out")));
/// broker.publish("", "in", "cba");
/// assert_eq!(broker.messages("out")[0].body(), "?cba");
/// ```
#[doc(alias = "encryption")]
pub trait Transform: Send + Sync + 'static {
    /// Transforms `message` before it is published. A failure makes the publish fail as invalid.
    fn apply(&self, message: &mut TransformMessage) -> Outcome;

    /// Restores the body of a received `message`. Any failure is treated as permanent.
    fn undo(&self, message: &mut TransformMessage) -> Outcome;

    /// Returns the number of bytes that transforming `message` processes. At 256 KiB or more, the
    /// transform runs off the async runtime.
    fn input_size(&self, message: &TransformMessage) -> usize {
        message.body.len()
    }

    /// Adds to the `headers` of a retry or dead letter of `message`. `is_accepted` is `false` if
    /// any transform's `undo` failed.
    #[doc(hidden)]
    fn annotate_republished(
        &self,
        _message: &Message,
        _queue: &str,
        _is_accepted: bool,
        _headers: &mut Headers,
    ) {
    }
}

/// The mutable message that a [`Transform`] operates on.
pub struct TransformMessage {
    /// The body, as the previous transform left it.
    pub body: Bytes,
    /// The properties. Changes made in [`Transform::undo`] are visible only to other transforms.
    pub properties: Properties,
    exchange: SmolStr,
    routing_key: SmolStr,
    time: SystemTime,
    #[cfg(feature = "signing")]
    pub(super) nonce: u128,
    #[cfg(feature = "signing")]
    pub(super) delivery_info: DeliveryInfo,
}

/// How a received message reached its queue, for signature verification.
#[cfg(feature = "signing")]
#[derive(Default)]
pub(crate) struct DeliveryInfo {
    pub queue: SmolStr,
    /// Whether the exchange and routing key were restored from headers, and match no known binding
    /// of the queue.
    pub is_route_unverified: bool,
    /// Whether this delivery has already passed the transforms, and is being retried in place.
    pub is_in_place_retry: bool,
}

impl TransformMessage {
    pub(crate) fn new(
        (exchange, routing_key): (&str, &str),
        properties: Properties,
        body: Bytes,
        runtime: &dyn Runtime,
    ) -> Self {
        Self {
            body,
            properties,
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            time: runtime.wall_time(),
            #[cfg(feature = "signing")]
            nonce: runtime.random(),
            #[cfg(feature = "signing")]
            delivery_info: DeliveryInfo::default(),
        }
    }

    pub(crate) fn from_received(message: &Message, runtime: &dyn Runtime) -> Self {
        let properties = Properties::decode(message.encoded_properties());
        let route = (message.exchange(), message.routing_key());
        Self::new(route, properties, message.body().clone(), runtime)
    }

    #[cfg(feature = "signing")]
    pub(crate) fn with_delivery_info(self, delivery_info: DeliveryInfo) -> Self {
        Self { delivery_info, ..self }
    }

    /// Returns the exchange that a handler sees, which a delay or a retry does not change.
    pub fn exchange(&self) -> &str {
        &self.exchange
    }

    /// Returns the routing key that a handler sees.
    pub fn routing_key(&self) -> &str {
        &self.routing_key
    }

    /// Returns the runtime's wall-clock time at the start of the transforms.
    pub fn time(&self) -> SystemTime {
        self.time
    }
}

/// Omits the headers and the body, which may contain secrets.
impl fmt::Debug for TransformMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "TransformMessage({:?}, {:?}, {} bytes)",
            self.exchange,
            self.routing_key,
            self.body.len()
        )
    }
}
