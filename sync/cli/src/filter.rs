//! Selects dead letters by error, id, body, routing key, header and age.

use crate::{Fingerprint, Summary};
use rabbitkit_sync::{DeadLetter, FieldValue, Message};
use std::time::{Duration, SystemTime};

/// Selects dead letters. A message must meet every condition, so an empty filter matches all.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Filter {
    error: Option<String>,
    message_id: Option<String>,
    body: Option<String>,
    fingerprint: Option<Fingerprint>,
    routing_key: Option<String>,
    headers: Vec<(String, Option<String>)>,
    older_than: Option<Duration>,
    newer_than: Option<Duration>,
}

impl Filter {
    /// Creates a filter that matches every message.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires that the cause, the error type or the error text contains `text`, ignoring case.
    pub fn error(mut self, text: &str) -> Self {
        self.error = Some(text.to_lowercase());
        self
    }

    /// Requires that the `message_id` property equals `id`.
    pub fn message_id(mut self, id: &str) -> Self {
        self.message_id = Some(id.into());
        self
    }

    /// Requires that the decompressed body contains `text` as UTF-8, ignoring case. A body that
    /// cannot be decompressed is searched as it is stored.
    pub fn body(mut self, text: &str) -> Self {
        self.body = Some(text.to_lowercase());
        self
    }

    /// Requires that the message has `fingerprint`.
    pub fn fingerprint(mut self, fingerprint: Fingerprint) -> Self {
        self.fingerprint = Some(fingerprint);
        self
    }

    /// Requires that the original routing key matches `pattern`, as on a topic exchange.
    pub fn routing_key(mut self, pattern: &str) -> Self {
        self.routing_key = Some(pattern.into());
        self
    }

    /// Requires the header `name`. If `value` is set, the header must equal it as a string, a number
    /// or a boolean.
    pub fn header(mut self, name: &str, value: Option<&str>) -> Self {
        self.headers.push((name.into(), value.map(Into::into)));
        self
    }

    /// Requires a last failure at least `age` ago. A message without a failure time never matches.
    pub fn older_than(mut self, age: Duration) -> Self {
        self.older_than = Some(age);
        self
    }

    /// Requires a last failure less than `age` ago. A message without a failure time never matches.
    pub fn newer_than(mut self, age: Duration) -> Self {
        self.newer_than = Some(age);
        self
    }

    /// Returns whether `dead_letter` meets every condition at the time `now`.
    pub fn matches(&self, dead_letter: &DeadLetter, now: SystemTime) -> bool {
        let summary = Summary(dead_letter);
        let has_header = |(name, expected): &(String, Option<String>)| {
            let value = dead_letter.message.headers().get(name);
            value.is_some_and(|value| {
                expected.as_ref().is_none_or(|expected| matches_header_value(value, expected))
            })
        };
        let contains_error_text = |text| {
            format!("{}: {}", summary.cause(), summary.error()).to_lowercase().contains(text)
        };
        self.headers.iter().all(has_header)
            && self
                .older_than
                .is_none_or(|min_age| summary.age(now).is_some_and(|age| age >= min_age))
            && self
                .newer_than
                .is_none_or(|max_age| summary.age(now).is_some_and(|age| age < max_age))
            && self
                .routing_key
                .as_ref()
                .is_none_or(|pattern| matches_topic_pattern(pattern, summary.routing_key()))
            && self.error.as_deref().is_none_or(contains_error_text)
            && self
                .message_id
                .as_deref()
                .is_none_or(|id| dead_letter.message.message_id() == Some(id))
            && self
                .body
                .as_deref()
                .is_none_or(|text| contains_body_text(&dead_letter.message, text))
            && self.fingerprint.is_none_or(|expected| Fingerprint::compute(dead_letter) == expected)
    }
}

/// `text` is in lowercase.
fn contains_body_text(message: &Message, text: &str) -> bool {
    let body = message.decompressed_body().unwrap_or_else(|_| message.body().clone());
    let body = String::from_utf8_lossy(&body);
    // Python and .NET write each non-ASCII character in JSON as an escape.
    let contains_escaped_text = || {
        body.contains('\\')
            && serde_json::from_str::<serde_json::Value>(&body)
                .is_ok_and(|json| json.to_string().to_lowercase().contains(text))
    };
    body.to_lowercase().contains(text) || contains_escaped_text()
}

fn matches_header_value(value: &FieldValue, text: &str) -> bool {
    match value {
        FieldValue::Bool(flag) => text.eq_ignore_ascii_case(&flag.to_string()),
        FieldValue::F32(x) => text.parse() == Ok(*x),
        FieldValue::F64(x) => text.parse() == Ok(*x),
        FieldValue::Timestamp(seconds) => text.parse() == Ok(*seconds),
        _ => match value.as_i64() {
            Some(number) => text.parse() == Ok(number),
            None => value.as_bytes() == Some(text.as_bytes()),
        },
    }
}

pub(crate) fn matches_topic_pattern(pattern: &str, key: &str) -> bool {
    fn split_words(text: &str) -> impl Iterator<Item = &str> {
        text.split('.').filter(move |_| !text.is_empty())
    }
    let key: Vec<_> = split_words(key).collect();
    // Element `n` is true if the pattern words so far match the first `n` words of the key.
    let mut is_prefix_matched = vec![false; key.len() + 1];
    is_prefix_matched[0] = true;
    for word in split_words(pattern) {
        if word == "#" {
            for n in 1..is_prefix_matched.len() {
                is_prefix_matched[n] |= is_prefix_matched[n - 1];
            }
        } else {
            for n in (0..key.len()).rev() {
                is_prefix_matched[n + 1] = is_prefix_matched[n] && (word == "*" || word == key[n]);
            }
            is_prefix_matched[0] = false;
        }
    }
    is_prefix_matched[key.len()]
}

#[cfg(test)]
mod tests {
    use super::matches_topic_pattern;

    #[test]
    fn patterns_follow_topic_exchange_rules() {
        for (pattern, matching_key, other_key) in [
            ("", "", "."),
            ("*", "a", ""),
            ("*.*", "a.", "a"),
            ("a.*", "a.b", "a..b"),
            ("a.#", "a", "ab"),
            ("a.#.b", "a.x.y.b", "a"),
            ("a.*.b", "a..b", "a.b"),
            ("#.*", "a.b.c", ""),
            ("a*", "a*", "ab"),
        ] {
            assert!(
                matches_topic_pattern(pattern, matching_key)
                    && !matches_topic_pattern(pattern, other_key),
                "{pattern}"
            );
        }
    }
}
