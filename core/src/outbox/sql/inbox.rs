//! The statements on `rabbitkit_inbox` and `rabbitkit_offsets`.

use super::{Dialect, Statement, join_with, to_text};
use crate::outbox::SqlValue;
use bytes::Bytes;
use std::time::Duration;

/// If an open transaction has inserted one of the ids, this waits for that transaction's outcome.
pub(super) fn claim(
    dialect: Dialect,
    consumer: &str,
    message_ids: &[Bytes],
    retention: Duration,
    stream_offset: i64,
) -> Statement {
    let mut parameters = vec![
        to_text(consumer),
        SqlValue::Integer(retention.as_millis() as i64),
        SqlValue::Integer(stream_offset),
    ];
    let bind_id = |id: &Bytes| {
        parameters.push(SqlValue::Bytes(id.clone()));
        format!("(${})", parameters.len())
    };
    let ids = join_with(",", message_ids.iter().map(bind_id));
    let condition = match dialect {
        // A client-side timeout would leave the server's process waiting, and its connection in use.
        Dialect::Postgres => {
            "current_setting('lock_timeout') <> '0' OR set_config('lock_timeout', '15s', true) <> ''"
        }
        // SQLite needs a `WHERE` to tell `ON CONFLICT` from a join condition.
        Dialect::Sqlite => "true",
    };
    let sql = format!(
        "INSERT INTO rabbitkit_inbox (consumer, expires_at, stream_offset, message_id) \
         SELECT $1, {} + $2, $3, column1 FROM (VALUES {ids}) AS ids WHERE {condition} \
         ON CONFLICT DO NOTHING RETURNING message_id",
        dialect.now()
    );
    Statement::with_parameters(sql, parameters)
}

/// Keeps the ids of stream messages that a restart would read again.
pub(super) fn prune(dialect: Dialect, limit: usize) -> Statement {
    let expired_rows = format!(
        "FROM rabbitkit_inbox inbox WHERE expires_at <= {} AND NOT EXISTS (\
         SELECT 1 FROM rabbitkit_offsets offsets WHERE offsets.consumer = inbox.consumer \
         AND offsets.next_offset <= inbox.stream_offset) ORDER BY expires_at LIMIT {limit}",
        dialect.now()
    );
    let condition = match dialect {
        Dialect::Postgres => format!("ctid = ANY (ARRAY(SELECT ctid {expired_rows}))"),
        Dialect::Sqlite => format!("rowid IN (SELECT rowid {expired_rows})"),
    };
    Statement::new(format!("DELETE FROM rabbitkit_inbox WHERE {condition} RETURNING expires_at"))
}

pub(super) fn store_offset(consumer: &str, next_offset: i64, fingerprint: &str) -> Statement {
    Statement::with_parameters(
        "INSERT INTO rabbitkit_offsets (consumer, next_offset, fingerprint) VALUES ($1, $2, $3) \
         ON CONFLICT (consumer) DO UPDATE \
         SET next_offset = excluded.next_offset, fingerprint = excluded.fingerprint",
        [to_text(consumer), SqlValue::Integer(next_offset), to_text(fingerprint)],
    )
}

pub(super) fn load_offset(consumer: &str) -> Statement {
    let sql = "SELECT next_offset, fingerprint FROM rabbitkit_offsets WHERE consumer = $1";
    Statement::with_parameters(sql, [to_text(consumer)])
}
