//! The builder of a message to publish, and its validation and encoding.

use super::forward_id::{derive_id, derive_modified_id};
use crate::{
    Body, DeliveryMode, Exchange, FieldValue, IntoBody, InvalidMessage, Message, Properties,
    ShortStr,
    failure::{header_names::SIGNATURE, prepare_for_republish, remove_failure_headers},
    message::{FRAME_MAX, Publication},
    runtime::Runtime,
    topology::{MAX_TTL, format_delay_queue_name},
    transform::{TransformMessage, Transforms},
};
use bytes::Bytes;
use smol_str::SmolStr;
use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

/// The header that stores when a delayed message was published, in milliseconds since the Unix
/// epoch.
pub(crate) const DELAYED_AT: &str = "x-rabbitkit-delayed-at";

/// A message to publish. By default it is persistent and mandatory, and its `message_id` is a
/// random UUID.
///
/// The builder methods never fail: the publish reports an invalid value.
#[doc(alias("basic.publish", "BasicProperties", "producer"))]
#[derive(Clone)]
#[must_use]
pub struct Outgoing {
    exchange: SmolStr,
    routing_key: SmolStr,
    pub(super) properties: Properties,
    body: Result<Bytes, InvalidMessage>,
    mandatory: bool,
    pub(super) transform_mode: TransformMode,
    /// Whether the message is published to a delay queue.
    pub(super) is_delayed: bool,
    #[cfg(feature = "outbox")]
    pub(super) ordering_key: Option<Box<str>>,
    /// The properties as [`forward`](Self::forward) set them, with the current derived id.
    pub(super) forwarded_properties: Option<Box<Properties>>,
    /// Whether a derived id already covers the caller's changes, so that later ones do not alter it.
    is_forward_id_final: bool,
    /// Whether a [`Propagation`](crate::Propagation) may still change the message.
    pub(crate) accepts_propagation: bool,
    /// Called once the `message_id` is final, for a protocol that repeats it in other properties.
    pub(crate) on_message_id: Option<fn(&mut Properties)>,
}

/// Whether transforms apply, and which exchange they see.
#[derive(Clone)]
pub(super) enum TransformMode {
    /// Transforms see the exchange that the message is published to.
    Direct,
    /// Transforms see this exchange, which the message reaches after its delay.
    Delayed(SmolStr),
    Skip,
}

impl Outgoing {
    /// Returns the exchange and the routing key.
    pub(crate) fn get_destination(&self) -> (SmolStr, SmolStr) {
        (self.exchange.clone(), self.routing_key.clone())
    }

    /// Creates a message for `exchange` with the routing key `key`. With the default exchange,
    /// `""`, `key` is the name of a queue.
    pub fn new(exchange: impl AsRef<str>, key: impl AsRef<str>, body: impl IntoBody) -> Self {
        let (body, content_type) = match body.into_body() {
            Ok(Body { bytes, content_type }) => (Ok(bytes), content_type),
            Err(invalid) => (Err(invalid), None),
        };
        let delivery_mode = Some(DeliveryMode::Persistent);
        Self {
            exchange: exchange.as_ref().into(),
            routing_key: key.as_ref().into(),
            properties: Properties { content_type, delivery_mode, ..Properties::default() },
            body,
            mandatory: true,
            transform_mode: TransformMode::Direct,
            is_delayed: false,
            #[cfg(feature = "outbox")]
            ordering_key: None,
            forwarded_properties: None,
            is_forward_id_final: false,
            accepts_propagation: true,
            on_message_id: None,
        }
    }

    /// Creates a message that reaches `exchange` after `delay`, rounded up to one of the exchange's
    /// [`delay_steps`](Exchange::delay_steps). The broker confirms it once it is in the delay
    /// queue.
    ///
    /// [`expires_after`](Self::expires_after) has no effect on it, because RabbitMQ removes the
    /// expiration when the delay ends.
    #[doc(alias("schedule", "scheduled"))]
    pub fn delayed(
        exchange: &Exchange,
        key: impl AsRef<str>,
        body: impl IntoBody,
        delay: Duration,
    ) -> Self {
        let steps = exchange.delays.iter();
        match steps.clone().filter(|step| **step >= delay).min() {
            _ if delay.is_zero() => Self::new(exchange.name(), key, body),
            Some(step) => {
                let mut message =
                    Self::new(format_delay_queue_name(exchange.name(), "delay", *step), key, body);
                message.transform_mode = TransformMode::Delayed(exchange.name().into());
                message.is_delayed = true;
                exchange.mark_delayed(&message.routing_key, &mut message.properties.headers);
                message
            }
            None => {
                let longest = steps.max().copied().unwrap_or_default();
                let expected = format!("at most {longest:?}, the exchange's longest delay step");
                let body = Err(InvalidMessage::Malformed { what: "delay", expected });
                Self { body, ..Self::new(exchange.name(), key, Body::default()) }
            }
        }
    }

    /// Creates a persistent copy of `message` for another destination.
    ///
    /// The copy omits the fields that the broker would act on again: `user_id`, `expiration`, `CC`
    /// and `BCC`. Its id is derived from the id of `message`, the destination, and any property or
    /// header that you then change. So [`Dedup`](crate::Dedup) recognises the output of a retry as
    /// a duplicate, and distinguishes different outputs. [`message_id`](Self::message_id) overrides
    /// the derived id.
    #[doc(alias = "republish")]
    pub fn forward(exchange: impl AsRef<str>, key: impl AsRef<str>, message: &Message) -> Self {
        let mut properties = message.properties().clone();
        // A retry's failure headers describe the input only. A dead letter keeps its headers.
        if message.is_restored() {
            remove_failure_headers(&mut properties);
        }
        prepare_for_republish(&mut properties);
        let destination = [exchange.as_ref().as_bytes(), key.as_ref().as_bytes()];
        let input_id = properties.message_id.take().filter(|id| !id.as_bytes().is_empty());
        properties.message_id = input_id.map(|id| derive_id(&id, &destination));
        Self {
            forwarded_properties: Some(Box::new(properties.clone())),
            properties,
            ..Self::new(exchange, key, message.body().clone())
        }
    }

    /// Creates the RPC reply to `request`, with the request's `correlation_id`. Returns `None` if
    /// `request` has no `reply_to`, which is a queue name or Spring AMQP's
    /// `amq.direct/<routing key>`.
    ///
    /// The reply is not mandatory: the caller may have disconnected, and before 4.2 RabbitMQ
    /// reports a direct reply-to message as unroutable even when it delivers it.
    #[doc(alias("rpc", "response"))]
    pub fn reply(request: &Message, body: impl IntoBody) -> Option<Self> {
        let Properties { reply_to, correlation_id, .. } = request.properties();
        let address = reply_to.as_ref()?.to_str().filter(|address| !address.is_empty())?;
        let (exchange, routing_key) = parse_reply_to(address);
        let mut reply = Self::new(exchange, routing_key, body).allow_unroutable();
        reply.properties.correlation_id.clone_from(correlation_id);
        Some(reply)
    }

    /// Sets the header `name` to `value`.
    pub fn header(mut self, name: impl Into<ShortStr>, value: impl Into<FieldValue>) -> Self {
        let name = name.into();
        let mut value = value.into();
        // A delayed message has a `BCC` key of its own, which the caller's keys must not replace.
        if self.is_delayed
            && name == "BCC"
            && let FieldValue::Array(keys) = &mut value
            && let Some(FieldValue::Array(existing_keys)) = self.properties.headers.get("BCC")
        {
            keys.extend_from_slice(existing_keys);
        }
        self.properties.headers.insert(name, value);
        self
    }

    /// Sets the value by which the readers of a stream can [filter](crate::Queue::filter) the
    /// message: the header `x-stream-filter-value`.
    #[doc(alias = "x-stream-filter-value")]
    pub fn filter_value(self, value: impl AsRef<str>) -> Self {
        self.header("x-stream-filter-value", value.as_ref())
    }

    /// Sets the `message_id` property, instead of a random UUID.
    pub fn message_id(mut self, id: impl Into<ShortStr>) -> Self {
        self.properties.message_id = Some(id.into());
        self
    }

    /// Sets the `correlation_id` property.
    pub fn correlation_id(mut self, id: impl Into<ShortStr>) -> Self {
        self.properties.correlation_id = Some(id.into());
        self
    }

    /// Sets the `reply_to` property: the queue that receives the reply.
    pub fn reply_to(mut self, queue: impl Into<ShortStr>) -> Self {
        self.properties.reply_to = Some(queue.into());
        self
    }

    /// Sets the `type` property: the application's name for this kind of message.
    pub fn message_type(mut self, name: impl Into<ShortStr>) -> Self {
        self.properties.message_type = Some(name.into());
        self
    }

    /// Sets the `content_type` property, overriding the body's content type.
    pub fn content_type(mut self, mime: impl Into<ShortStr>) -> Self {
        self.properties.content_type = Some(mime.into());
        self
    }

    /// Sets the `priority` property.
    pub fn priority(mut self, priority: u8) -> Self {
        self.properties.priority = Some(priority);
        self
    }

    /// Sets the `expiration` property, a per-message TTL. A queue dead-letters the message once it
    /// has been queued for `ttl`.
    #[doc(alias("ttl", "expiration"))]
    pub fn expires_after(mut self, ttl: Duration) -> Self {
        self.properties.expiration = Some(ttl.as_millis().to_string().into());
        self
    }

    /// Sets the transient delivery mode, so that a classic queue need not write the message to
    /// disk.
    #[doc(alias("delivery_mode", "persistent"))]
    pub fn transient(mut self) -> Self {
        self.properties.delivery_mode = Some(DeliveryMode::Transient);
        self
    }

    /// Clears the `mandatory` flag, so that the publish succeeds even if the message is routed to
    /// no queue. Use it for a broadcast that may have no subscribers.
    #[doc(alias = "mandatory")]
    pub fn allow_unroutable(mut self) -> Self {
        self.mandatory = false;
        self
    }

    /// Skips the publisher's [transforms](crate::Transform). Use it for a body that is already
    /// transformed, or for a consumer that has no transforms.
    pub fn untransformed(mut self) -> Self {
        self.transform_mode = TransformMode::Skip;
        self
    }

    /// Omits the correlation id, causation id and headers that a message otherwise takes from the
    /// delivery whose handler publishes it. See [`Propagation`](crate::Propagation).
    pub fn without_propagation(mut self) -> Self {
        self.accepts_propagation = false;
        self
    }

    /// Returns the exchange that the message is published to.
    pub fn exchange(&self) -> &str {
        &self.exchange
    }

    /// Returns the routing key.
    pub fn routing_key(&self) -> &str {
        &self.routing_key
    }

    /// Returns the AMQP properties.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Returns the AMQP properties mutably, to set one that has no builder method.
    pub fn properties_mut(&mut self) -> &mut Properties {
        &mut self.properties
    }

    pub(crate) fn with_mandatory(mut self, mandatory: bool) -> Self {
        self.mandatory = mandatory;
        self
    }

    /// Applies `transforms`. Call `ensure_message_id` first.
    pub(crate) async fn apply_transforms(
        mut self,
        transforms: &Transforms,
        runtime: &dyn Runtime,
    ) -> Self {
        let (exchange, body) = match (&self.transform_mode, &self.body) {
            (TransformMode::Skip, _) | (_, Err(_)) => return self,
            (TransformMode::Direct, Ok(body)) => (&self.exchange, body.clone()),
            (TransformMode::Delayed(exchange), Ok(body)) => (exchange, body.clone()),
        };
        let properties = std::mem::take(&mut self.properties);
        let input = TransformMessage::new((exchange, &self.routing_key), properties, body, runtime);
        match transforms.apply(input, runtime).await {
            Ok(TransformMessage { body, properties, .. }) => {
                Self { body: Ok(body), properties, ..self }
            }
            Err(failure) => {
                Self { body: Err(InvalidMessage::Encoding(failure.to_string())), ..self }
            }
        }
    }

    /// Gives distinct ids to identical forwards among `outputs`, by their order of occurrence.
    pub(crate) fn disambiguate_forward_ids(outputs: &mut [Self]) {
        let mut occurrence_counts = BTreeMap::<ShortStr, u64>::new();
        for output in outputs {
            let Some(id) = output.finalize_forward_id() else { continue };
            let count = occurrence_counts.entry(id.clone()).or_default();
            if *count > 0 {
                *id = derive_id(id, &[b"occurrence", &count.to_be_bytes()]);
            }
            *count += 1;
        }
    }

    /// Makes a forwarded message's id cover the property changes made since `forward`. Returns the
    /// id, or `None` if it is not a derived id.
    fn finalize_forward_id(&mut self) -> Option<&mut ShortStr> {
        let initial = self.forwarded_properties.as_deref_mut()?;
        let was_final = std::mem::replace(&mut self.is_forward_id_final, true);
        let id = initial.message_id.as_ref()?;
        if self.properties.message_id.as_ref() != Some(id) {
            return None;
        }
        if !was_final && self.properties != *initial {
            self.properties.message_id = Some(derive_modified_id(id, initial, &self.properties));
            initial.message_id.clone_from(&self.properties.message_id);
        }
        self.properties.message_id.as_mut()
    }

    /// Returns whether a `Propagation` may change the message, which is true at most once. Finalizes
    /// a derived id first, because deduplication stores hold ids that cover no propagated value.
    pub(super) fn begin_propagation(&mut self) -> bool {
        // A new correlation id would invalidate a signature that no transform replaces.
        let is_presigned = matches!(self.transform_mode, TransformMode::Skip)
            && self.properties.headers.get(SIGNATURE).is_some();
        let is_accepted = std::mem::take(&mut self.accepts_propagation) && !is_presigned;
        if is_accepted {
            self.finalize_forward_id();
        }
        is_accepted
    }

    /// Finalizes a derived `message_id`, or sets a UUID from `random` if there is no id.
    pub(crate) fn ensure_message_id(&mut self, random: impl FnOnce() -> u128) {
        self.finalize_forward_id();
        self.properties.message_id.get_or_insert_with(|| {
            let id = uuid::Builder::from_random_bytes(random().to_le_bytes()).into_uuid();
            ShortStr::from(&*id.hyphenated().encode_lower(&mut [0; 36]))
        });
        if let Some(on_message_id) = self.on_message_id {
            on_message_id(&mut self.properties);
        }
    }

    /// Records when a delayed message is published, so that queue renewal can compute its due time.
    pub(crate) fn set_delayed_at_header(&mut self, get_wall_time: impl FnOnce() -> SystemTime) {
        if self.is_delayed {
            let since_epoch = get_wall_time().duration_since(SystemTime::UNIX_EPOCH);
            let millis = since_epoch.unwrap_or_default().as_millis() as i64;
            self.properties.headers.insert(DELAYED_AT, millis);
        }
    }

    /// Encodes the message, rejecting any value that would make the broker close the channel or the
    /// connection. `random` supplies the `message_id` if there is none.
    #[doc(hidden)]
    pub fn encode_and_validate(
        mut self,
        max_body_size: usize,
        random: impl FnOnce() -> u128,
    ) -> Result<Publication, InvalidMessage> {
        check_name("exchange name", &self.exchange, &['\0', '\r', '\n'])?;
        check_name("routing key", &self.routing_key, &['\0'])?;
        self.ensure_message_id(random);
        let body = self.body?;
        if body.len() > max_body_size {
            return Err(InvalidMessage::BodyTooLarge { size: body.len(), limit: max_body_size });
        }
        check_broker_directives(&self.properties)?;
        // An expiration below the delay queue's TTL would end the delay early.
        if self.is_delayed {
            self.properties.expiration = None;
        }
        let Self { exchange, routing_key, mandatory, .. } = self;
        let properties = self.properties.encode()?;
        let publication = Publication { exchange, routing_key, properties, body, mandatory };
        publication.check_properties_size(FRAME_MAX)?;
        Ok(publication)
    }
}

/// Returns the exchange and routing key that `reply_to` names.
///
/// Spring AMQP writes `exchange/key`, which is also a valid queue name. It is honoured for
/// `amq.direct` only: no queue can have that prefix, and a requester cannot make the service
/// publish to an application's exchange.
pub(super) fn parse_reply_to(reply_to: &str) -> (&str, &str) {
    match reply_to.split_once('/') {
        Some((exchange @ "amq.direct", routing_key)) => (exchange, routing_key),
        _ => ("", reply_to),
    }
}

fn check_name(what: &'static str, name: &str, forbidden: &[char]) -> Result<(), InvalidMessage> {
    if name.len() > ShortStr::MAX_LEN {
        return Err(InvalidMessage::TooLong { what, len: name.len() });
    }
    match name.chars().find(|character| forbidden.contains(character)) {
        Some(character) => Err(InvalidMessage::ForbiddenCharacter { what, character }),
        None => Ok(()),
    }
}

/// Validates the properties that RabbitMQ interprets: `expiration`, `CC` and `BCC`.
fn check_broker_directives(properties: &Properties) -> Result<(), InvalidMessage> {
    let create_error =
        |what, expected: &str| Err(InvalidMessage::Malformed { what, expected: expected.into() });
    let parse_ttl = |text: &ShortStr| text.to_str()?.parse().ok().map(Duration::from_millis);
    if properties
        .expiration
        .as_ref()
        .is_some_and(|text| parse_ttl(text).is_none_or(|ttl| ttl > MAX_TTL))
    {
        return create_error("expiration", "a whole number of milliseconds, up to ten years");
    }
    for (name, what) in [("CC", "CC header"), ("BCC", "BCC header")] {
        if properties.headers.get(name).is_some_and(|keys| !matches!(keys, FieldValue::Array(_))) {
            return create_error(what, "an array of routing keys");
        }
    }
    Ok(())
}

/// Omits the headers and the body, which may contain secrets.
impl fmt::Debug for Outgoing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .field("body_len", &self.body.as_ref().map(Bytes::len))
            .finish_non_exhaustive()
    }
}
