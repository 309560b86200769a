//! A SQL statement with its parameters.

use crate::outbox::{SqlValue, StoredMessage};
use std::fmt::Write;

/// A SQL statement and its parameters, for a library that has no adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    sql: String,
    parameters: Vec<SqlValue>,
}

impl Statement {
    pub(super) fn new(sql: impl Into<String>) -> Self {
        Self::with_parameters(sql, [])
    }

    pub(super) fn with_parameters(
        sql: impl Into<String>,
        parameters: impl Into<Vec<SqlValue>>,
    ) -> Self {
        Self { sql: sql.into(), parameters: parameters.into() }
    }

    /// Returns the SQL text. Its placeholders are `$1`, `$2` and so on, in both dialects.
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// Returns the value of each placeholder, in order.
    pub fn parameters(&self) -> &[SqlValue] {
        &self.parameters
    }

    /// Returns the statement with a PostgreSQL literal in place of each placeholder, for the simple
    /// query protocol. No setting of the session changes how a literal is parsed.
    #[doc(hidden)]
    pub fn to_inline_sql(&self) -> String {
        let mut parts = self.sql.split('$');
        let mut sql = String::from(parts.next().unwrap_or_default());
        for part in parts {
            let rest = part.trim_start_matches(|character: char| character.is_ascii_digit());
            let number = part[..part.len() - rest.len()].parse::<usize>().ok();
            match number.and_then(|number| self.parameters.get(number.checked_sub(1)?)) {
                Some(value) => {
                    append_literal(&mut sql, value);
                    sql.push_str(rest);
                }
                None => sql.extend(["$", part]),
            }
        }
        sql
    }
}

fn append_literal(sql: &mut String, value: &SqlValue) {
    // Writing to a `String` cannot fail.
    let _ = match value {
        SqlValue::Null => sql.write_str("NULL"),
        SqlValue::Integer(integer) => write!(sql, "'{integer}'::bigint"),
        SqlValue::Bytes(bytes) => write!(sql, r"E'\\x{}'::bytea", hex::encode(bytes)),
        SqlValue::Text(text) => {
            sql.push_str("E'");
            for character in text.chars() {
                if character.is_ascii_alphanumeric() || " ._-:/".contains(character) {
                    sql.push(character);
                } else {
                    let _ = write!(sql, r"\U{:08x}", u32::from(character));
                }
            }
            sql.write_str("'::text")
        }
    };
}

/// Appends the columns of `message` to `parameters`, and returns the expressions that select them.
pub(super) fn bind_message(message: &StoredMessage, parameters: &mut Vec<SqlValue>) -> String {
    select_message(bind_columns(message, parameters))
}

/// Appends the columns of `message` to `parameters`, and returns their placeholders. An absent text
/// is passed as an empty one, so that no parameter is null.
pub(super) fn bind_columns(message: &StoredMessage, parameters: &mut Vec<SqlValue>) -> [String; 7] {
    message.to_columns().map(|value| {
        let is_null = value == SqlValue::Null;
        parameters.push(if is_null { SqlValue::Text(String::new()) } else { value });
        format!("${}", parameters.len())
    })
}

/// Returns the expressions that turn the values of `bind_columns` into the message columns.
pub(super) fn select_message(values: [String; 7]) -> String {
    let [required @ .., delayed_exchange, ordering_key] = values;
    format!("{}, NULLIF({delayed_exchange}, ''), NULLIF({ordering_key}, '')", required.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn inline_sql_replaces_only_placeholders() {
        let parameters = [SqlValue::Text("a'$2".into()), SqlValue::Bytes(vec![0, 255].into())];
        let statement = Statement::with_parameters("$tag$ $2, $1", parameters);
        assert_eq!(
            statement.to_inline_sql(),
            r"$tag$ E'\\x00ff'::bytea, E'a\U00000027\U000000242'::text"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn inline_text_cannot_end_its_literal(text in r"['\\;$a-c\n\x00é😀]{0,12}") {
            let sql = Statement::with_parameters("$1", [SqlValue::Text(text)]).to_inline_sql();
            let pattern = regex_lite::Regex::new(r"^E'([a-c]|\\U[0-9a-f]{8})*'::text$").unwrap();
            prop_assert!(pattern.is_match(&sql), "{sql}");
        }
    }
}
