//! The header names of retries, delayed messages, dead letters and propagation. They are stored
//! data, and most are shared with the Python package, so they must not change.

pub(crate) const RETRY_COUNT: &str = "x-rabbitkit-retry-count";
pub(crate) const ORIGINAL_EXCHANGE: &str = "x-rabbitkit-original-exchange";
pub(crate) const ORIGINAL_ROUTING_KEY: &str = "x-rabbitkit-original-routing-key";
pub(crate) const ORIGINAL_QUEUE: &str = "x-rabbitkit-original-queue";
pub(crate) const ERROR_CATEGORY: &str = "x-rabbitkit-error-category";
pub(crate) const ERROR_TYPE: &str = "x-rabbitkit-error-type";
pub(crate) const ERROR_MESSAGE: &str = "x-rabbitkit-error-message";
pub(crate) const FIRST_FAILED_AT: &str = "x-rabbitkit-first-failed-at";
pub(crate) const LAST_FAILED_AT: &str = "x-rabbitkit-last-failed-at";

pub(crate) const ORIGINAL_EXPIRATION: &str = "x-rabbitkit-original-expiration";
pub(crate) const ORIGINAL_USER_ID: &str = "x-rabbitkit-original-user-id";
pub(crate) const ORIGINAL_CC: &str = "x-rabbitkit-original-cc";
pub(crate) const DROPPED_HEADERS: &str = "x-rabbitkit-dropped-headers";

/// Marks a delayed message, so that the bindings that lead to `X.delay.dlq` match no others.
pub(crate) const DELAYED: &str = "x-rabbitkit-delayed";

/// The `message_id` of the delivery whose handler published this message.
pub(crate) const CAUSATION_ID: &str = "x-rabbitkit-causation-id";
/// The correlation id to propagate from an RPC request, whose `correlation_id` property only
/// matches the reply to the caller.
pub(crate) const CORRELATION_ID: &str = "x-rabbitkit-correlation-id";
/// The HMAC of a signed message. The Python package uses it too.
pub(crate) const SIGNATURE: &str = "x-rabbitkit-signature";

/// The headers in which rabbitkit records a failure.
pub(crate) const FAILURE_HEADERS: [&str; 13] = [
    RETRY_COUNT,
    ORIGINAL_EXCHANGE,
    ORIGINAL_ROUTING_KEY,
    ORIGINAL_QUEUE,
    ERROR_CATEGORY,
    ERROR_TYPE,
    ERROR_MESSAGE,
    FIRST_FAILED_AT,
    LAST_FAILED_AT,
    ORIGINAL_EXPIRATION,
    ORIGINAL_USER_ID,
    ORIGINAL_CC,
    DROPPED_HEADERS,
];

/// Returns whether `name` is one of the broker's dead-lettering headers. RabbitMQ 3 would drop a
/// republished message that kept them, as a dead-letter cycle.
pub(crate) fn is_death_header(name: &[u8]) -> bool {
    name == b"x-death" || name.starts_with(b"x-first-death-") || name.starts_with(b"x-last-death-")
}

// The broker adds these headers to one delivery, and would keep them in a republished message.
pub(crate) const DELIVERY_COUNTS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];
pub(crate) const STREAM_OFFSET: &str = "x-stream-offset";
