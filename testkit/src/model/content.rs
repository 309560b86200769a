//! A message as the node stores it, and the headers that the node adds.

use super::{amqp_error, arguments::MAX_TTL_MILLIS, equivalence::get_type_name};
use rabbitkit_core::{
    AmqpError, Bytes, DeliveryMode, FieldValue, Headers, Message, Properties, ShortStr, SmolStr,
    driver::Publication,
};
use std::{fmt, time::Duration};

/// The pseudo-queue of direct reply-to.
pub(super) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
const USER: &str = "guest";

/// The flags of the properties that the node interprets: priority, reply-to, expiration, user-id.
const INTERPRETED_PROPERTY_FLAGS: u16 = 0x0800 | 0x0200 | 0x0100 | 0x0010;

/// The `reason` field of an `x-death` entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeadLetterReason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl fmt::Display for DeadLetterReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        })
    }
}

#[derive(Clone)]
struct DeathRecord {
    queue: SmolStr,
    reason: DeadLetterReason,
    count: i64,
    /// The `x-death` entry without `count`, as recorded for the first dead-lettering.
    table: Headers,
}

/// A published message. Every queue that stores the message shares one instance.
pub(super) struct Content {
    pub message: Message,
    pub priority: Option<u8>,
    pub ttl: Option<Duration>,
    /// Failed deliveries on the quorum queues that dead-lettered the message. The next quorum
    /// queue continues from this count.
    pub failure_count: u64,
    /// The routing keys of the `CC` header, followed by those of the `BCC` header.
    extra_routing_keys: Vec<SmolStr>,
    /// The routing keys of the `BCC` header, which `x-death` omits.
    bcc_keys: Vec<SmolStr>,
    /// Most recent first. An `x-death` header that a client sends is ignored.
    deaths: Vec<DeathRecord>,
}

impl Content {
    /// Validates `publication`. `reply_address` is the address suffix of the channel's direct
    /// reply-to consumer, if the channel has one.
    pub fn from_publication(
        publication: Publication,
        reply_address: Option<u64>,
    ) -> Result<Self, AmqpError> {
        let Publication { exchange, routing_key, properties, body, .. } = publication;
        let flags = properties.first_chunk().map_or(0, |flags| u16::from_be_bytes(*flags));
        let message =
            Message::from_wire(exchange.as_bytes(), routing_key.as_bytes(), properties, body);
        let mut extra_routing_keys = parse_header_keys("CC", message.header("CC"))?;
        let bcc = message.header("BCC");
        let needs_decoding = flags & INTERPRETED_PROPERTY_FLAGS != 0 || bcc.is_some();
        let bcc_keys = parse_header_keys("BCC", bcc)?;
        extra_routing_keys.extend_from_slice(&bcc_keys);
        let mut content = Self {
            message,
            priority: None,
            ttl: None,
            failure_count: 0,
            extra_routing_keys,
            bcc_keys,
            deaths: Vec::new(),
        };
        if needs_decoding {
            content.apply_properties(reply_address)?;
        }
        Ok(content)
    }

    fn apply_properties(&mut self, reply_address: Option<u64>) -> Result<(), AmqpError> {
        let mut properties = Properties::decode(self.message.encoded_properties());
        if let Some(user) = properties.user_id.as_ref().filter(|user| **user != USER) {
            return Err(amqp_error::precondition_failed(format_args!(
                "user_id property set to '{user}' but authenticated user was '{USER}'"
            )));
        }
        self.priority = properties.priority;
        self.ttl = properties.expiration.as_ref().map(parse_expiration).transpose()?;
        let mut is_modified = properties.headers.remove("BCC").is_some();
        if let Some(reply_to) = properties.reply_to.as_mut().filter(|address| **address == REPLY_TO)
        {
            let number = reply_address.ok_or_else(|| {
                amqp_error::precondition_failed("fast reply consumer does not exist")
            })?;
            *reply_to = format!("{REPLY_TO}.{number}").into();
            is_modified = true;
        }
        if is_modified {
            self.message = self.rebuild_message(
                self.message.exchange(),
                self.message.routing_key(),
                &properties,
            );
        }
        Ok(())
    }

    pub fn routing_keys(&self) -> impl Iterator<Item = &str> {
        [self.message.routing_key()]
            .into_iter()
            .chain(self.extra_routing_keys.iter().map(SmolStr::as_str))
    }

    /// Returns the size in bytes that counts toward `x-max-length-bytes`.
    pub fn body_size(&self) -> usize {
        self.message.body().len()
    }

    /// Returns the message as a quorum queue redelivers it, with a header for each nonzero count.
    pub fn redeliver_with_counts(&self, counts: &[(&'static str, u64)]) -> Message {
        let headers = counts.iter().filter(|(_, count)| *count > 0);
        let headers = headers.map(|&(name, count)| (name, count as i64));
        self.edit_properties(|properties| properties.headers.extend(headers)).with_redelivered(true)
    }

    /// Returns the message as a stream delivers it at `offset`. A stream stores AMQP 1.0, whose
    /// application properties cannot contain a table or an array.
    pub fn to_stream_delivery(&self, offset: u64) -> Message {
        self.edit_properties(|properties| {
            properties.headers.retain(|name, value| {
                name.as_bytes().starts_with(b"x-")
                    || !matches!(value, FieldValue::Table(_) | FieldValue::Array(_))
            });
            properties.headers.insert("x-stream-offset", offset as i64);
            properties.delivery_mode.get_or_insert(DeliveryMode::Transient);
        })
    }

    fn edit_properties(&self, edit: impl FnOnce(&mut Properties)) -> Message {
        let mut properties = Properties::decode(self.message.encoded_properties());
        edit(&mut properties);
        self.rebuild_message(self.message.exchange(), self.message.routing_key(), &properties)
    }

    /// Returns the dead letter that `queue` publishes to `exchange`. `timestamp_secs` is Unix time.
    pub fn to_dead_letter(
        &self,
        queue: &SmolStr,
        reason: DeadLetterReason,
        (exchange, key): (&str, Option<&str>),
        timestamp_secs: u64,
    ) -> Self {
        let name = ShortStr::from_static;
        let mut properties = Properties::decode(self.message.encoded_properties());
        let expiration = properties.expiration.take();
        let mut deaths = self.deaths.clone();
        let existing_index =
            deaths.iter().position(|death| death.queue == *queue && death.reason == reason);
        let mut death = existing_index.map(|index| deaths.remove(index)).unwrap_or_else(|| {
            let mut keys: Vec<_> = self.routing_keys().map(FieldValue::from).collect();
            for bcc_key in &self.bcc_keys {
                if let Some(index) = keys.iter().position(|key| key.as_str() == Some(bcc_key)) {
                    keys.remove(index);
                }
            }
            let mut table = Headers::new()
                .with(name("queue"), queue.as_str())
                .with(name("reason"), reason.to_string())
                .with(name("exchange"), self.message.exchange())
                .with(name("routing-keys"), keys)
                .with(name("time"), FieldValue::Timestamp(timestamp_secs));
            table.extend(
                expiration
                    .map(|value| ("original-expiration", FieldValue::string(value.as_bytes()))),
            );
            DeathRecord { queue: queue.clone(), reason, count: 0, table }
        });
        death.count += 1;
        deaths.insert(0, death);

        let headers = &mut properties.headers;
        let records =
            deaths.iter().map(|death| death.table.clone().with(name("count"), death.count).into());
        headers.insert(name("x-death"), records.collect::<Vec<FieldValue>>());
        let prefixes: &[&str] = if self.deaths.is_empty() { &["last", "first"] } else { &["last"] };
        for prefix in prefixes {
            headers.insert(format!("x-{prefix}-death-queue"), queue.as_str());
            headers.insert(format!("x-{prefix}-death-reason"), reason.to_string());
            headers.insert(format!("x-{prefix}-death-exchange"), self.message.exchange());
        }
        let extra_routing_keys =
            if key.is_some() { Vec::new() } else { self.extra_routing_keys.clone() };
        let message =
            self.rebuild_message(exchange, key.unwrap_or(self.message.routing_key()), &properties);
        Self {
            message,
            priority: self.priority,
            ttl: None,
            failure_count: self.failure_count,
            extra_routing_keys,
            bcc_keys: self.bcc_keys.clone(),
            deaths,
        }
    }

    /// Returns whether routing to `queue` would complete a dead-letter cycle that contains no
    /// rejection by a consumer.
    pub fn would_cycle(&self, queue: &str) -> bool {
        let cycle_end = self.deaths.iter().position(|death| death.queue == queue);
        cycle_end.is_some_and(|end| {
            self.deaths[..=end].iter().all(|death| death.reason != DeadLetterReason::Rejected)
        })
    }

    fn rebuild_message(&self, exchange: &str, key: &str, properties: &Properties) -> Message {
        // Encoding fails only for a value that RabbitMQ would have rejected.
        let encoded: Bytes =
            properties.encode().unwrap_or_else(|_| self.message.encoded_properties().clone());
        Message::from_wire(
            exchange.as_bytes(),
            key.as_bytes(),
            encoded,
            self.message.body().clone(),
        )
    }
}

fn parse_header_keys(name: &str, header: Option<FieldValue>) -> Result<Vec<SmolStr>, AmqpError> {
    match header {
        None => Ok(Vec::new()),
        Some(FieldValue::Array(keys)) => {
            Ok(keys.iter().filter_map(FieldValue::as_str).map(SmolStr::new).collect())
        }
        Some(value) => Err(amqp_error::precondition_failed(format_args!(
            "invalid message: {{unacceptable_type_in_header,\"{name}\",{}}}",
            get_type_name(&value)
        ))),
    }
}

fn parse_expiration(text: &ShortStr) -> Result<Duration, AmqpError> {
    let error_term = match text.to_str().and_then(|text| text.parse::<i64>().ok()) {
        Some(millis @ 0..=MAX_TTL_MILLIS) => return Ok(Duration::from_millis(millis as u64)),
        Some(millis @ ..0) => format!("{{value_negative,{millis}}}"),
        Some(millis) => format!("{{value_too_large,{millis}}}"),
        None => match text.to_string_lossy().trim_start_matches(|c: char| c.is_ascii_digit()) {
            suffix if *text == suffix => "no_integer".to_owned(),
            suffix => format!("{{leftover_string,{suffix:?}}}"),
        },
    };
    Err(amqp_error::precondition_failed(format_args!("invalid expiration '{text}': {error_term}")))
}
