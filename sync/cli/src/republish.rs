//! Builds the messages that replay a dead letter, or move it to the back of its queue.

use rabbitkit_sync::{Bytes, DeadLetter, FieldValue, Headers, Message, Outgoing, Properties};

const ORIGINAL_EXCHANGE_HEADER: &str = "x-rabbitkit-original-exchange";
const ORIGINAL_ROUTING_KEY_HEADER: &str = "x-rabbitkit-original-routing-key";
/// The id of the last pass that moved the message to the back.
const PASS_ID_HEADER: &str = "x-rabbitkit-pass-id";
/// Present if the message had no `message_id` before it was first moved to the back.
const GENERATED_ID_HEADER: &str = "x-rabbitkit-generated-id";

/// Builds the message that replays `dead_letter` to `queue`.
pub(crate) fn build_replay(dead_letter: &DeadLetter, queue: &str) -> Outgoing {
    let mut message = dead_letter.replay_to(queue);
    let headers = &mut message.properties_mut().headers;
    headers.remove(PASS_ID_HEADER);
    headers.remove(GENERATED_ID_HEADER);
    record_origin(dead_letter, headers);
    message
}

/// Builds the message that replaces `dead_letter` at the back of `queue`.
pub(crate) fn build_copy(dead_letter: &DeadLetter, queue: &str, pass_id: &str) -> Outgoing {
    let mut properties = dead_letter.message.properties().clone();
    record_origin(dead_letter, &mut properties.headers);
    properties.headers.insert(PASS_ID_HEADER, pass_id);
    // The publisher gives every message an id.
    if properties.message_id.is_none() {
        properties.headers.insert(GENERATED_ID_HEADER, true);
    }
    Outgoing::republish_to(queue, properties, dead_letter.message.body().clone()).untransformed()
}

/// Returns whether [`build_copy`] built `message` with `pass_id`.
pub(crate) fn is_copy_from_pass(message: &Message, pass_id: &str) -> bool {
    message.header(PASS_ID_HEADER).is_some_and(|value| value.as_str() == Some(pass_id))
}

/// Returns properties that are equal for `dead_letter` and for every copy from [`build_copy`].
pub(crate) fn normalize_properties(dead_letter: &DeadLetter) -> Properties {
    let mut properties = dead_letter.message.properties().clone();
    record_origin(dead_letter, &mut properties.headers);
    properties.headers.remove(PASS_ID_HEADER);
    if properties.headers.remove(GENERATED_ID_HEADER).is_some() {
        properties.message_id = None;
    }
    std::mem::take(Outgoing::republish_to("", properties, Bytes::new()).properties_mut())
}

/// Stores the delivery's exchange and routing key in `headers`, unless the dead letter's headers
/// already name its origin. Publishing through the default exchange replaces both.
fn record_origin(dead_letter: &DeadLetter, headers: &mut Headers) {
    let message = &dead_letter.message;
    if dead_letter.routing_key.is_some() || message.exchange().is_empty() {
        return;
    }
    headers.insert(ORIGINAL_ROUTING_KEY_HEADER, FieldValue::string(message.routing_key_bytes()));
    if dead_letter.exchange.is_none() {
        headers.insert(ORIGINAL_EXCHANGE_HEADER, message.exchange());
    }
}
