//! The statements on `rabbitkit_outbox`.

use super::{
    Dialect, MESSAGE_COLUMNS, Statement, join_with,
    statement::{bind_columns, bind_message, select_message},
    to_text,
};
use crate::outbox::{IdRange, NEVER, ParkedRow, StoredMessage, UnparkTarget};
use std::collections::BTreeMap;

/// Keeps an `INSERT` below SQLite's limit of 32,766 parameters.
const MAX_ROWS_PER_INSERT: usize = 1000;

/// The condition that the row `candidate` is not parked, and does not wait for a parked row.
const IS_PUBLISHABLE: &str = "candidate.retry_at IS NULL AND (candidate.ordering_key IS NULL \
    OR NOT EXISTS (SELECT 1 FROM rabbitkit_outbox parked WHERE parked.retry_at IS NOT NULL \
    AND parked.ordering_key = candidate.ordering_key AND parked.id < candidate.id))";

pub(super) fn enqueue(dialect: Dialect, messages: &[StoredMessage]) -> Vec<Statement> {
    let now = dialect.now();
    let render_insert = |messages: &[StoredMessage]| {
        let mut parameters = Vec::new();
        let source = if let [message] = messages {
            format!("VALUES ({}, {now})", bind_message(message, &mut parameters))
        } else {
            // The expressions stand outside the list, so that they are planned once.
            let bind_row =
                |message| format!("({})", bind_columns(message, &mut parameters).join(","));
            let rows = join_with(",", messages.iter().map(bind_row));
            let columns =
                select_message(std::array::from_fn(|index| format!("column{}", index + 1)));
            format!("SELECT {columns}, {now} FROM (VALUES {rows}) AS messages")
        };
        let sql = format!("INSERT INTO rabbitkit_outbox ({MESSAGE_COLUMNS}, enqueued_at) {source}");
        Statement::with_parameters(sql, parameters)
    };
    messages.chunks(MAX_ROWS_PER_INSERT).map(render_insert).collect()
}

pub(super) fn read(
    dialect: Dialect,
    holder: &str,
    term: i64,
    ranges: &[IdRange],
    max_count: usize,
    max_size: usize,
) -> Statement {
    let bounds = join_with(", ", ranges.iter().map(|ids| format!("({}, {})", ids.first, ids.last)));
    let first_id = ranges.first().map_or(0, |ids| ids.first);
    let from_first_id = format!(
        "SELECT id, enqueued_at, attempts, {MESSAGE_COLUMNS} FROM rabbitkit_outbox candidate \
         WHERE id >= {first_id} AND {IS_PUBLISHABLE}"
    );
    let candidates = match dialect {
        // The usual case, whose planning time is part of each message's latency.
        _ if ranges.len() == 1 => from_first_id,
        Dialect::Postgres => format!(
            "SELECT in_range.* FROM (VALUES {bounds}) AS bounds, LATERAL (\
             SELECT * FROM rabbitkit_outbox candidate \
             WHERE id BETWEEN bounds.column1 AND bounds.column2 AND {IS_PUBLISHABLE} \
             ORDER BY id LIMIT {max_count}) AS in_range"
        ),
        // SQLite has no `LATERAL`, and no dead rows that would make one scan over the gaps slow.
        Dialect::Sqlite => format!(
            "{from_first_id} AND EXISTS (SELECT 1 FROM (VALUES {bounds}) \
             WHERE candidate.id BETWEEN column1 AND column2)"
        ),
    };
    let sql = format!(
        "SELECT id, enqueued_at, attempts, {MESSAGE_COLUMNS} FROM (\
         SELECT *, sum(length(properties) + length(body)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) \
         - length(properties) - length(body) AS preceding_size \
         FROM ({candidates} ORDER BY id LIMIT {max_count}) AS batch) AS sized \
         WHERE preceding_size < {max_size} \
         AND EXISTS (SELECT 1 FROM rabbitkit_relay WHERE id = 1 AND holder = $1 AND term = {term}) \
         ORDER BY id"
    );
    Statement::with_parameters(sql, [to_text(holder)])
}

pub(super) fn delete(dialect: Dialect, ids: &[i64], max_enqueued_at: i64) -> Statement {
    let has_id = render_id_condition(dialect, ids.iter().copied());
    Statement::new(format!(
        "DELETE FROM rabbitkit_outbox WHERE {has_id} AND enqueued_at <= {max_enqueued_at}"
    ))
}

/// Renders one `UPDATE` for each combination of cause and delay.
pub(super) fn park(dialect: Dialect, rows: &[ParkedRow]) -> Vec<Statement> {
    let mut groups = BTreeMap::<_, Vec<&ParkedRow>>::new();
    for row in rows {
        groups.entry((&row.cause, row.retry_delay)).or_default().push(row);
    }
    let mut statements = Vec::new();
    for ((cause, retry_delay), rows) in groups {
        let retry_at = match retry_delay {
            Some(delay) => format!("{} + {}", dialect.now(), delay.as_millis()),
            None => NEVER.to_string(),
        };
        let has_id = render_id_condition(dialect, rows.iter().map(|row| row.id));
        let max_enqueued_at = rows.iter().map(|row| row.enqueued_at).max().unwrap_or(0);
        let sql = format!(
            "UPDATE rabbitkit_outbox SET cause = $1, attempts = attempts + 1, retry_at = {retry_at} \
             WHERE {has_id} AND enqueued_at <= {max_enqueued_at}"
        );
        statements.push(Statement::with_parameters(sql, [to_text(cause)]));
    }
    statements
}

pub(super) fn unpark(dialect: Dialect, target: UnparkTarget) -> Statement {
    let (resets, condition, limit) = match target {
        UnparkTarget::Due { limit } => ("", format!("retry_at <= {}", dialect.now()), limit),
        UnparkTarget::Range { ids, limit } => {
            let condition = format!("id BETWEEN {} AND {}", ids.first, ids.last);
            (", cause = NULL, attempts = 0", condition, limit)
        }
    };
    Statement::new(format!(
        "UPDATE rabbitkit_outbox SET retry_at = NULL{resets} WHERE id IN (\
         SELECT id FROM rabbitkit_outbox WHERE cause IS NOT NULL AND {condition} \
         ORDER BY id LIMIT {limit}) RETURNING id"
    ))
}

pub(super) fn delete_parked(id: i64) -> Statement {
    Statement::new(format!(
        "DELETE FROM rabbitkit_outbox WHERE id = {id} AND cause IS NOT NULL RETURNING id"
    ))
}

pub(super) fn list_parked(after_id: i64, limit: usize) -> Statement {
    Statement::new(format!(
        "SELECT id, exchange, routing_key, properties, CAST(length(body) AS bigint), ordering_key, \
         cause, attempts, enqueued_at, retry_at FROM rabbitkit_outbox \
         WHERE cause IS NOT NULL AND id > {after_id} ORDER BY id LIMIT {limit}"
    ))
}

pub(super) fn inspect(dialect: Dialect) -> Vec<Statement> {
    let now = dialect.now();
    let writers = match dialect {
        // An `INSERT` takes this lock before it draws an id, and holds it until it is visible.
        Dialect::Postgres => {
            "(SELECT string_agg(virtualtransaction, ',') FROM pg_catalog.pg_locks \
             WHERE relation = 'rabbitkit_outbox'::regclass AND mode = 'RowExclusiveLock')"
        }
        // With a single writer, ids become visible in order.
        Dialect::Sqlite => "NULL",
    };
    let select = Statement::new(format!(
        "SELECT count(*) - count(cause), {now} - min(enqueued_at) FILTER (WHERE cause IS NULL), \
         count(cause), count(*) FILTER (WHERE retry_at <= {now}), max(id), \
         (SELECT id FROM rabbitkit_outbox candidate WHERE {IS_PUBLISHABLE} ORDER BY id LIMIT 1), \
         {writers} FROM rabbitkit_outbox"
    ));
    match dialect {
        Dialect::Postgres => vec![Statement::new("SET LOCAL enable_seqscan = on"), select],
        Dialect::Sqlite => vec![select],
    }
}

fn render_id_condition(dialect: Dialect, ids: impl Iterator<Item = i64>) -> String {
    let ids = join_with(",", ids);
    match dialect {
        // One array literal is parsed much faster than a list of expressions.
        Dialect::Postgres => format!("id = ANY ('{{{ids}}}'::bigint[])"),
        Dialect::Sqlite => format!("id IN ({ids})"),
    }
}
