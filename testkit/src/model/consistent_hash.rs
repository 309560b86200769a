//! The exchange type of the plugin `rabbitmq_consistent_hash_exchange`.
//!
//! The hash function is not RabbitMQ's, so a key can select a different destination than on a real
//! broker. Which keys are equal, the weights, and the keys that move with a new binding all match.

use super::{amqp_error, arguments::Arguments};
use rabbitkit_core::{
    AmqpError, BindingSpec, ExchangeKind, FieldValue, Headers, Message, ShortStr,
};
use std::hash::{DefaultHasher, Hash, Hasher};

pub(super) const CONSISTENT_HASH: ExchangeKind = ExchangeKind::Plugin("x-consistent-hash");
pub(super) const HASH_HEADER: &str = "hash-header";
pub(super) const HASH_PROPERTY: &str = "hash-property";

pub(super) fn check_hash_arguments(arguments: &Arguments<'_>) -> Result<(), AmqpError> {
    match (arguments.parse_string(HASH_HEADER)?, arguments.parse_string(HASH_PROPERTY)?) {
        (_, None) | (None, Some("correlation_id" | "message_id" | "timestamp")) => Ok(()),
        (None, Some(name)) => {
            Err(amqp_error::precondition_failed(format_args!("Unsupported property: {name}")))
        }
        (Some(_), Some(_)) => Err(amqp_error::precondition_failed(
            "hash-header and hash-property are mutually exclusive",
        )),
    }
}

/// Returns the number of buckets that `binding_key` assigns to its destination.
pub(super) fn parse_weight(binding_key: &str) -> Result<u64, AmqpError> {
    match binding_key.parse::<i64>() {
        Ok(weight @ 1..) => Ok(weight.cast_unsigned()),
        Ok(_) => Err(amqp_error::precondition_failed("The binding key must be greater than 0")),
        Err(_) if binding_key.is_empty() => {
            Err(amqp_error::precondition_failed("The binding key must be an integer: <<>>"))
        }
        Err(_) => Err(amqp_error::precondition_failed(format_args!(
            "The binding key must be an integer: <<{binding_key:?}>>"
        ))),
    }
}

/// Returns the one binding that receives `message`, or `None` if there is no binding. Buckets are
/// numbered in the order of `bindings`, which has one binding for each destination.
pub(super) fn select_binding<'a>(
    exchange_arguments: &Headers,
    bindings: &'a [BindingSpec],
    message: &Message,
) -> Option<&'a BindingSpec> {
    let get_weight = |binding: &BindingSpec| parse_weight(&binding.routing_key).unwrap_or(0);
    let bucket_count = bindings.iter().map(get_weight).fold(0, u64::saturating_add);
    let bucket = select_bucket(hash_message(exchange_arguments, message), bucket_count);
    let mut bucket_end = 0_u64;
    bindings.iter().find(|binding| {
        bucket_end = bucket_end.saturating_add(get_weight(binding));
        bucket < bucket_end
    })
}

/// All messages that lack the header or the property have the same hash.
fn hash_message(exchange_arguments: &Headers, message: &Message) -> u64 {
    let get_argument = |name| exchange_arguments.get(name).and_then(FieldValue::as_str);
    let mut hasher = DefaultHasher::new();
    let mut hash_text =
        |text: &Option<ShortStr>| text.as_ref().map(ShortStr::as_bytes).hash(&mut hasher);
    match (get_argument(HASH_HEADER), get_argument(HASH_PROPERTY)) {
        (Some(name), _) => hash_header(message.header(name), &mut hasher),
        (_, Some("correlation_id")) => hash_text(&message.properties().correlation_id),
        (_, Some("message_id")) => hash_text(&message.properties().message_id),
        (_, Some(_)) => message.properties().timestamp.hash(&mut hasher),
        (None, None) => message.routing_key_bytes().hash(&mut hasher),
    }
    hasher.finish()
}

/// RabbitMQ ignores the width of an integer, but distinguishes `7` from `"7"`.
fn hash_header(value: Option<FieldValue>, hasher: &mut DefaultHasher) {
    let Some(value) = value.filter(|value| *value != FieldValue::Void) else { return };
    match (value.as_i64(), value.as_bytes()) {
        (Some(number), _) => number.hash(hasher),
        (_, Some(bytes)) => bytes.hash(hasher),
        _ => format!("{value:?}").hash(hasher),
    }
}

/// Computes the jump consistent hash of Lamping and Veach: adding a bucket moves keys only to that
/// bucket.
fn select_bucket(hash: u64, bucket_count: u64) -> u64 {
    let mut rng = fastrand::Rng::with_seed(hash);
    let mut bucket = 0;
    loop {
        let next_bucket = ((bucket + 1) as f64 / (1.0 - rng.f64())) as u64;
        if next_bucket >= bucket_count {
            return bucket;
        }
        bucket = next_bucket.max(bucket + 1);
    }
}
