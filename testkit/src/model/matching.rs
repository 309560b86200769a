//! Binding matching for topic and headers exchanges.

use super::{amqp_error, equivalence::is_equivalent};
use rabbitkit_core::{AmqpError, FieldValue, Headers, Message};

/// Splits `key` at dots. An empty `key` has no words, but an empty word between dots counts.
fn split_words(key: &str) -> impl Iterator<Item = &str> + Clone {
    key.split('.').filter(move |_| !key.is_empty())
}

pub(super) fn topic_matches(pattern: &str, key: &str) -> bool {
    let mut pattern = split_words(pattern);
    let mut key = split_words(key);
    // Only the most recent `#` needs backtracking, which bounds the running time.
    let mut backtrack_point = None;
    loop {
        let pattern_word = pattern.next();
        if pattern_word == Some("#") {
            backtrack_point = Some((pattern.clone(), key.clone()));
            continue;
        }
        match (pattern_word, key.next()) {
            (None, None) => return true,
            (Some(pattern_word), Some(word)) if pattern_word == "*" || pattern_word == word => {}
            _ => {
                let Some((remaining_pattern, remaining_key)) = &mut backtrack_point else {
                    return false;
                };
                if remaining_key.next().is_none() {
                    return false;
                }
                pattern = remaining_pattern.clone();
                key = remaining_key.clone();
            }
        }
    }
}

pub(super) fn check_header_criteria(criteria: &Headers) -> Result<(), AmqpError> {
    let expected = "expected all, any, all-with-x, or any-with-x";
    match criteria.get("x-match").map(FieldValue::as_str) {
        None | Some(Some("all" | "any" | "all-with-x" | "any-with-x")) => Ok(()),
        Some(Some(mode)) => Err(amqp_error::precondition_failed(format_args!(
            "Invalid x-match field value <<\"{mode}\">>; {expected}"
        ))),
        Some(None) => {
            Err(amqp_error::precondition_failed("Invalid x-match field type; expected longstr"))
        }
    }
}

pub(super) fn headers_match(criteria: &Headers, message: &Message) -> bool {
    let mode = criteria.get("x-match").and_then(FieldValue::as_str).unwrap_or("all");
    let includes_x_headers = mode.ends_with("-with-x");
    let mut results = criteria
        .iter()
        .filter(|(name, _)| {
            *name != "x-match" && (includes_x_headers || !name.as_bytes().starts_with(b"x-"))
        })
        .map(|(name, expected)| {
            let actual = message.header(name);
            actual.is_some_and(|actual| {
                *expected == FieldValue::Void || is_equivalent(expected, &actual)
            })
        });
    if mode.starts_with("any") {
        results.any(|is_match| is_match)
    } else {
        results.all(|is_match| is_match)
    }
}
