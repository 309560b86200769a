//! Parses and validates queue arguments for each queue type.

use super::{
    RabbitMqVersion,
    amqp_error::{self, Resource},
    equivalence::get_type_name,
};
use rabbitkit_core::{AmqpError, FieldValue, Headers, QueueSpec, ShortStr, SmolStr};
use std::{ops::RangeInclusive, time::Duration};

/// The largest TTL that RabbitMQ accepts: ten years.
pub(super) const MAX_TTL_MILLIS: i64 = 315_360_000_000;
pub(super) const QUEUE_TYPE: &str = "x-queue-type";
pub(super) const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";

/// The arguments that RabbitMQ 4.3 accepts only on quorum queues, and compares on redeclaration.
/// `x-consumer-disconnected-timeout` has no effect on a single node.
const QUORUM_ARGUMENTS_4_3: [&str; 5] = [
    "x-consumer-disconnected-timeout",
    CONSUMER_TIMEOUT,
    "x-delayed-retry-type",
    "x-delayed-retry-min",
    "x-delayed-retry-max",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum QueueType {
    Classic,
    Quorum,
    Stream,
}

impl QueueType {
    /// Returns the arguments that this queue type accepts on every version, in the order in which
    /// a redeclaration compares them. Placement and storage arguments have no effect that a client
    /// of one node can observe, and a stream's retention drops only whole 500 MB segments.
    #[rustfmt::skip]
    fn get_base_arguments(self) -> &'static [&'static str] {
        match self {
            Self::Classic => &[
                "x-expires", "x-message-ttl", "x-dead-letter-exchange", "x-dead-letter-routing-key",
                "x-max-length", "x-max-length-bytes", "x-max-priority", "x-overflow",
                "x-queue-mode", "x-queue-version", "x-single-active-consumer", QUEUE_TYPE,
                "x-queue-leader-locator",
            ],
            Self::Quorum => &[
                "x-dead-letter-exchange", "x-dead-letter-routing-key", "x-dead-letter-strategy",
                "x-expires", "x-max-length", "x-max-length-bytes", "x-overflow",
                "x-single-active-consumer", QUEUE_TYPE, "x-quorum-initial-group-size",
                "x-delivery-limit", "x-message-ttl", "x-queue-leader-locator",
            ],
            Self::Stream => &[
                "x-max-length-bytes", QUEUE_TYPE, "x-max-age", "x-initial-cluster-size",
                "x-queue-leader-locator",
            ],
        }
    }

    /// Returns the arguments that this queue type accepts on `version`, in comparison order.
    pub fn get_arguments(self, version: RabbitMqVersion) -> Vec<&'static str> {
        let mut names = self.get_base_arguments().to_vec();
        if self == Self::Quorum && version.is_at_least_4_3() {
            names.extend(QUORUM_ARGUMENTS_4_3);
        }
        names
    }

    pub fn erlang_module(self) -> &'static str {
        match self {
            Self::Classic => "rabbit_classic_queue",
            Self::Quorum => "rabbit_quorum_queue",
            Self::Stream => "rabbit_stream_queue",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overflow {
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

#[derive(Clone)]
pub(super) struct DeadLetterConfig {
    pub exchange: SmolStr,
    pub routing_key: Option<SmolStr>,
    pub is_at_least_once: bool,
}

/// The native delayed retry of a RabbitMQ 4.3 quorum queue.
#[derive(Clone, Copy)]
pub(super) struct DelayedRetry {
    kind: DelayedRetryKind,
    min: Duration,
    max: Duration,
}

#[derive(Clone, Copy)]
enum DelayedRetryKind {
    Disabled,
    All,
    Failed,
    Returned,
}

impl DelayedRetry {
    /// Returns the delay before a requeued message is ready again, if one applies. `is_failure` is
    /// whether this requeue incremented `delivery_count`.
    pub fn get_delay(self, is_failure: bool, delivery_count: u64) -> Option<Duration> {
        let is_applicable = match self.kind {
            DelayedRetryKind::Disabled => false,
            DelayedRetryKind::All => true,
            DelayedRetryKind::Failed => is_failure,
            DelayedRetryKind::Returned => !is_failure,
        };
        let factor = delivery_count.max(1).try_into().unwrap_or(u32::MAX);
        is_applicable.then(|| self.min.saturating_mul(factor).min(self.max))
    }
}

pub(super) struct QueueSettings {
    pub version: RabbitMqVersion,
    pub queue_type: QueueType,
    pub message_ttl: Option<Duration>,
    pub expires: Option<Duration>,
    pub max_length: Option<usize>,
    pub max_bytes: Option<usize>,
    pub overflow: Overflow,
    pub dead_letter: Option<DeadLetterConfig>,
    pub delivery_limit: Option<u64>,
    pub max_priority: u8,
    pub is_single_active: bool,
    pub consumer_timeout: Option<Duration>,
    pub delayed_retry: Option<DelayedRetry>,
}

impl QueueSettings {
    /// Parses and validates each value in `spec.arguments`.
    pub fn parse(spec: &QueueSpec, version: RabbitMqVersion) -> Result<Self, AmqpError> {
        let args = Arguments { table: &spec.arguments, resource: Resource::Queue(&spec.name) };
        let queue_types = [
            ("classic", QueueType::Classic),
            ("quorum", QueueType::Quorum),
            ("stream", QueueType::Stream),
        ];
        let queue_type = args
            .parse_enum(QUEUE_TYPE, &queue_types, "invalid_queue_type")?
            .unwrap_or(QueueType::Classic);
        let overflows = [
            ("drop-head", Overflow::DropHead),
            ("reject-publish", Overflow::RejectPublish),
            ("reject-publish-dlx", Overflow::RejectPublishDlx),
        ];
        let overflow = match args.parse_enum("x-overflow", &overflows, "invalid_overflow")? {
            // A quorum queue accepts `reject-publish-dlx` but falls back to `drop-head`.
            Some(Overflow::RejectPublishDlx) if queue_type == QueueType::Quorum => {
                Overflow::DropHead
            }
            overflow => overflow.unwrap_or(Overflow::DropHead),
        };
        let parse_size =
            |name| Ok(args.parse_integer(name, 0..=i64::MAX)?.map(|number| number as usize));
        let delivery_limit =
            args.parse_integer("x-delivery-limit", i64::MIN..=i64::MAX)?.unwrap_or(20);
        Ok(Self {
            version,
            queue_type,
            expires: args.parse_millis("x-expires", 1)?,
            message_ttl: args.parse_millis("x-message-ttl", 0)?,
            dead_letter: args.parse_dead_letter_config(overflow)?,
            max_length: parse_size("x-max-length")?,
            max_bytes: parse_size("x-max-length-bytes")?
                .filter(|_| queue_type != QueueType::Stream),
            overflow,
            delivery_limit: delivery_limit
                .try_into()
                .ok()
                .filter(|_| queue_type == QueueType::Quorum),
            max_priority: args.parse_integer("x-max-priority", 0..=255)?.unwrap_or(0) as u8,
            is_single_active: args.parse_bool("x-single-active-consumer")?,
            consumer_timeout: args.parse_millis(CONSUMER_TIMEOUT, 0)?,
            delayed_retry: args.parse_delayed_retry()?,
        })
    }

    /// Rejects an argument or a property of `spec` that this queue type does not support.
    pub fn check_new_queue(&self, spec: &QueueSpec) -> Result<(), AmqpError> {
        Self::check_arguments_modelled(spec, self.version)?;
        let queue = Resource::Queue(&spec.name);
        let mut names = spec.arguments.iter().map(|(name, _)| name);
        let mut accepted = self.queue_type.get_arguments(self.version);
        if !self.version.is_at_least_4_3() {
            accepted.push(CONSUMER_TIMEOUT);
        }
        let is_accepted = |name: &ShortStr| accepted.iter().any(|known_name| name == known_name);
        if let Some(name) = names.find(|name| !is_accepted(name)) {
            let module_name = self.queue_type.erlang_module();
            let text = format!("invalid arg '{name}' for {queue} of queue type {module_name}");
            return Err(amqp_error::precondition_failed(text));
        }
        let forbidden = [
            ("auto-delete", spec.auto_delete),
            ("exclusive-owner", spec.exclusive),
            ("non-durable", !spec.durable),
        ];
        if self.queue_type != QueueType::Classic
            && let Some((property, _)) = forbidden.iter().find(|(_, is_set)| *is_set)
        {
            return Err(amqp_error::precondition_failed(format!(
                "invalid property '{property}' for {queue}"
            )));
        }
        if self.version.is_at_least_4_3() && !spec.durable && !spec.exclusive {
            return Err(amqp_error::internal_error(
                "Feature `transient_nonexcl_queues` is deprecated.",
            ));
        }
        Ok(())
    }

    pub fn check_arguments_modelled(
        spec: &QueueSpec,
        version: RabbitMqVersion,
    ) -> Result<(), AmqpError> {
        let arguments_by_type = [QueueType::Classic, QueueType::Quorum, QueueType::Stream]
            .map(|queue_type| queue_type.get_arguments(version));
        let modelled_names = [&arguments_by_type.concat()[..], &[CONSUMER_TIMEOUT]].concat();
        Arguments { table: &spec.arguments, resource: Resource::Queue(&spec.name) }
            .check_allowed(&modelled_names)
    }
}

/// Typed access to the arguments of a declaration or a consumer.
pub(super) struct Arguments<'a> {
    pub table: &'a Headers,
    pub resource: Resource<'a>,
}

impl<'a> Arguments<'a> {
    pub fn check_allowed(&self, modelled_names: &[&str]) -> Result<(), AmqpError> {
        match self
            .table
            .iter()
            .find(|(name, _)| !modelled_names.iter().any(|known_name| *name == known_name))
        {
            Some((name, _)) => Err(amqp_error::not_modelled(name, self.resource)),
            None => Ok(()),
        }
    }

    fn parse_typed<T>(
        &self,
        name: &str,
        convert: impl FnOnce(&'a FieldValue) -> Option<T>,
        describe_type_error: impl FnOnce(&str) -> String,
    ) -> Result<Option<T>, AmqpError> {
        let Some(value) = self.table.get(name) else { return Ok(None) };
        let create_error = || {
            amqp_error::invalid_argument(
                name,
                self.resource,
                describe_type_error(get_type_name(value)),
            )
        };
        convert(value).map(Some).ok_or_else(create_error)
    }

    pub fn parse_integer(
        &self,
        name: &str,
        range: RangeInclusive<i64>,
    ) -> Result<Option<i64>, AmqpError> {
        let describe_type_error =
            |actual_type: &str| format!("\"expected integer, got {actual_type}\"");
        let (error_tag, number) =
            match self.parse_typed(name, FieldValue::as_i64, describe_type_error)? {
                Some(number) if number > *range.end() && name == "x-max-priority" => {
                    ("max_value_exceeded", number)
                }
                Some(number) if number > *range.end() => ("value_too_large", number),
                Some(0) if *range.start() > 0 => ("value_zero", 0),
                Some(number) if number < *range.start() => ("value_negative", number),
                valid_value => return Ok(valid_value),
            };
        Err(amqp_error::invalid_argument(
            name,
            self.resource,
            format_args!("{{{error_tag},{number}}}"),
        ))
    }

    pub fn parse_millis(&self, name: &str, min_millis: i64) -> Result<Option<Duration>, AmqpError> {
        Ok(self
            .parse_integer(name, min_millis..=MAX_TTL_MILLIS)?
            .map(|number| Duration::from_millis(number as u64)))
    }

    pub fn parse_string(&self, name: &str) -> Result<Option<&'a str>, AmqpError> {
        self.parse_typed(name, FieldValue::as_str, format_type_error)
    }

    pub fn parse_bool(&self, name: &str) -> Result<bool, AmqpError> {
        let convert = |value: &FieldValue| match value {
            FieldValue::Bool(flag) => Some(*flag),
            _ => None,
        };
        Ok(self.parse_typed(name, convert, format_type_error)?.unwrap_or(false))
    }

    fn parse_enum<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
        error_tag: &str,
    ) -> Result<Option<T>, AmqpError> {
        let Some(text) = self.parse_string(name)? else { return Ok(None) };
        let choice =
            choices.iter().find(|(known_name, _)| *known_name == text).map(|&(_, choice)| choice);
        choice.map(Some).ok_or_else(|| amqp_error::invalid_argument(name, self.resource, error_tag))
    }

    fn parse_delayed_retry(&self) -> Result<Option<DelayedRetry>, AmqpError> {
        let kinds = [
            ("disabled", DelayedRetryKind::Disabled),
            ("all", DelayedRetryKind::All),
            ("failed", DelayedRetryKind::Failed),
            ("returned", DelayedRetryKind::Returned),
        ];
        let kind = self.parse_enum("x-delayed-retry-type", &kinds, "invalid_delayed_retry_type")?;
        let min = self.parse_millis("x-delayed-retry-min", 0)?.filter(|min| !min.is_zero());
        let max = self.parse_millis("x-delayed-retry-max", 0)?.filter(|max| !max.is_zero());
        Ok(kind.zip(min).map(|(kind, min)| DelayedRetry { kind, min, max: max.unwrap_or(min) }))
    }

    fn parse_dead_letter_config(
        &self,
        overflow: Overflow,
    ) -> Result<Option<DeadLetterConfig>, AmqpError> {
        const ROUTING_KEY_ARGUMENT: &str = "x-dead-letter-routing-key";
        let strategies = [("at-most-once", false), ("at-least-once", true)];
        let is_at_least_once_requested =
            self.parse_enum("x-dead-letter-strategy", &strategies, "invalid_dlx_strategy")?;
        match (
            self.parse_string("x-dead-letter-exchange")?,
            self.parse_string(ROUTING_KEY_ARGUMENT)?,
        ) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(amqp_error::invalid_argument(
                ROUTING_KEY_ARGUMENT,
                self.resource,
                "routing_key_but_no_dlx_defined",
            )),
            (Some(exchange), key) => Ok(Some(DeadLetterConfig {
                exchange: exchange.into(),
                routing_key: key.map(SmolStr::new),
                // With any other `x-overflow`, RabbitMQ accepts the strategy but ignores it.
                is_at_least_once: is_at_least_once_requested == Some(true)
                    && overflow == Overflow::RejectPublish,
            })),
        }
    }
}

fn format_type_error(actual_type: &str) -> String {
    format!("{{unacceptable_type,{actual_type}}}")
}
