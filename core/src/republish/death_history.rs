//! Reads the broker's `x-death` header, which has one entry for each queue and reason.

use crate::failure::header_names as name;
use crate::{FieldValue, Headers};

/// Returns the `x-death` entry of the queue that the message first failed on.
///
/// Returns `None` if there is no entry, or if rabbitkit's own headers record an earlier failure.
pub(super) fn find_first_failure(headers: &Headers) -> Option<&Headers> {
    let entries = list_entries(headers);
    let oldest = *entries.first()?;
    if is_evicted_dead_letter(headers, oldest) {
        return None;
    }
    // An expiry that precedes a rejection is a delay on the way to the consumer, not a failure.
    let rejection = entries.iter().find(|entry| get_text(entry, "reason") == Some("rejected"));
    let other_failure = || entries.iter().find(|entry| !is_delay(entry));
    Some(rejection.or_else(other_failure).copied().unwrap_or(oldest))
}

/// Returns the exchange that could not route the message, if the message went directly from one of
/// that exchange's delay queues to the dead-letter queue.
pub(super) fn find_unroutable_exchange(headers: &Headers) -> Option<&str> {
    let entry = find_first_failure(headers).filter(|entry| is_delay(entry))?;
    let delay_queue =
        get_text(entry, "queue").filter(|queue| get_text(entry, "exchange") == Some(queue))?;
    Some(delay_queue.rsplit_once(".delay.")?.0)
}

/// Returns the entries, oldest first.
fn list_entries(headers: &Headers) -> Vec<&Headers> {
    let values = match headers.get("x-death") {
        Some(FieldValue::Array(values)) => values.as_slice(),
        Some(value) => std::slice::from_ref(value),
        None => &[],
    };
    let tables = values.iter().rev().filter_map(|value| match value {
        FieldValue::Table(entry) => Some(entry),
        _ => None,
    });
    let mut entries: Vec<_> = tables.collect();
    // The broker moves a repeated entry to the front, so the position alone is not enough.
    entries.sort_by_key(|entry| {
        entry.get("queue") != headers.get("x-first-death-queue")
            || entry.get("reason") != headers.get("x-first-death-reason")
    });
    entries
}

/// Returns whether `entry` records that a TTL or a length limit removed one of rabbitkit's dead
/// letters from its dead-letter queue.
fn is_evicted_dead_letter(headers: &Headers, entry: &Headers) -> bool {
    headers.get(name::ERROR_CATEGORY).is_some()
        && get_text(headers, name::ORIGINAL_QUEUE)
            .is_some_and(|queue| get_text(entry, "queue") != Some(queue))
        && get_text(entry, "exchange") == Some("")
        && matches!(get_text(entry, "reason"), Some("expired" | "maxlen"))
        && !is_delay(entry)
}

fn is_delay(entry: &Headers) -> bool {
    get_text(entry, "reason") == Some("expired")
        && get_text(entry, "queue").is_some_and(is_delay_queue)
}

/// Returns whether `name` has the form of a delay queue's name, such as `orders.retry.10s` or
/// `shop.delay.5s`.
fn is_delay_queue(name: &str) -> bool {
    let mut segments = name.rsplit('.');
    segments.next().is_some_and(|delay| delay.starts_with(|first: char| first.is_ascii_digit()))
        && matches!(segments.next(), Some("retry" | "delay"))
}

fn get_text<'a>(table: &'a Headers, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str()
}
