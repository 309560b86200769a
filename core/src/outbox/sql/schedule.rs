//! The statements on `rabbitkit_schedule`. A recurring message has a `name`, and no other does.

use super::{Dialect, MESSAGE_COLUMNS, Statement, join_with, statement::bind_message, to_text};
use crate::outbox::{RecurringFiring, SqlValue, StoredMessage};

pub(super) fn insert(message: &StoredMessage, due_at: i64) -> Statement {
    let mut parameters = vec![SqlValue::Integer(due_at)];
    let values = bind_message(message, &mut parameters);
    let sql = format!(
        "INSERT INTO rabbitkit_schedule (due_at, {MESSAGE_COLUMNS}) VALUES ($1, {values}) RETURNING id"
    );
    Statement::with_parameters(sql, parameters)
}

/// `recurrence` is the name, the cron expression and the time zone.
pub(super) fn upsert(recurrence: [&str; 3], message: &StoredMessage, due_at: i64) -> Statement {
    let mut parameters = Vec::from(recurrence.map(to_text));
    parameters.push(SqlValue::Integer(due_at));
    let values = bind_message(message, &mut parameters);
    let replaced_columns = MESSAGE_COLUMNS.split(", ").chain(["cron", "time_zone"]);
    let assignments =
        join_with(", ", replaced_columns.map(|column| format!("{column} = excluded.{column}")));
    let sql = format!(
        "INSERT INTO rabbitkit_schedule AS stored (name, cron, time_zone, due_at, {MESSAGE_COLUMNS}) \
         VALUES ($1, $2, $3, $4, {values}) \
         ON CONFLICT (name) WHERE name IS NOT NULL DO UPDATE SET {assignments}, \
         due_at = CASE WHEN stored.cron = excluded.cron AND stored.time_zone = excluded.time_zone \
         THEN stored.due_at ELSE excluded.due_at END RETURNING id"
    );
    Statement::with_parameters(sql, parameters)
}

pub(super) fn delete_by_id(id: i64) -> Statement {
    let sql = "DELETE FROM rabbitkit_schedule WHERE id = $1 RETURNING id";
    Statement::with_parameters(sql, [SqlValue::Integer(id)])
}

pub(super) fn delete_by_name(name: &str) -> Statement {
    let sql = "DELETE FROM rabbitkit_schedule WHERE name = $1 RETURNING id";
    Statement::with_parameters(sql, [to_text(name)])
}

pub(super) fn set_due_time(id: i64, due_at: i64) -> Statement {
    let sql = "UPDATE rabbitkit_schedule SET due_at = $1 WHERE id = $2 RETURNING id";
    Statement::with_parameters(sql, [due_at, id].map(SqlValue::Integer))
}

pub(super) fn list(after_id: i64, limit: usize) -> Statement {
    Statement::new(format!(
        "SELECT id, exchange, routing_key, due_at, name, cron, time_zone FROM rabbitkit_schedule \
         WHERE id > {after_id} ORDER BY id LIMIT {limit}"
    ))
}

pub(super) fn find_next_due(dialect: Dialect) -> Statement {
    Statement::new(format!(
        "SELECT {}, \
         (SELECT due_at FROM rabbitkit_schedule WHERE name IS NULL ORDER BY due_at LIMIT 1), \
         (SELECT due_at FROM rabbitkit_schedule WHERE name IS NOT NULL ORDER BY due_at LIMIT 1)",
        dialect.now()
    ))
}

/// A row that a user's open transaction has cancelled or moved is skipped, not waited for.
pub(super) fn fire_due(dialect: Dialect, now: i64, limit: usize) -> Vec<Statement> {
    let due_rows = format!(
        "FROM rabbitkit_schedule WHERE name IS NULL AND due_at <= {now} ORDER BY due_at, id LIMIT {limit}"
    );
    let insert = format!(
        "INSERT INTO rabbitkit_outbox ({MESSAGE_COLUMNS}, enqueued_at) SELECT {MESSAGE_COLUMNS}, {}",
        dialect.now()
    );
    match dialect {
        Dialect::Postgres => vec![Statement::new(format!(
            "WITH fired AS (DELETE FROM rabbitkit_schedule \
             WHERE id = ANY (ARRAY(SELECT id {due_rows} FOR UPDATE SKIP LOCKED)) RETURNING *) \
             {insert} FROM fired ORDER BY due_at, id RETURNING id"
        ))],
        Dialect::Sqlite => vec![
            Statement::new(format!("{insert} {due_rows}")),
            Statement::new(format!(
                "DELETE FROM rabbitkit_schedule WHERE id IN (SELECT id {due_rows}) RETURNING id"
            )),
        ],
    }
}

pub(super) fn read_due_recurring(now: i64, limit: usize) -> Statement {
    Statement::new(format!(
        "SELECT id, due_at, cron, time_zone, properties FROM rabbitkit_schedule \
         WHERE name IS NOT NULL AND due_at <= {now} ORDER BY due_at LIMIT {limit}"
    ))
}

pub(super) fn fire_recurring(dialect: Dialect, firing: &RecurringFiring) -> Vec<Statement> {
    let RecurringFiring { id, due_at, next_due_at, properties } = firing;
    let parameters = [SqlValue::Bytes(properties.clone())];
    let is_unchanged = format!("id = {id} AND due_at = {due_at}");
    let update = format!("UPDATE rabbitkit_schedule SET due_at = {next_due_at}");
    let insert = format!(
        "INSERT INTO rabbitkit_outbox ({MESSAGE_COLUMNS}, enqueued_at) SELECT {}, {}",
        MESSAGE_COLUMNS.replace("properties", "$1"),
        dialect.now()
    );
    match dialect {
        Dialect::Postgres => {
            let sql = format!(
                "WITH fired AS ({update} WHERE id = (SELECT id FROM rabbitkit_schedule \
                 WHERE {is_unchanged} FOR UPDATE SKIP LOCKED) RETURNING *) {insert} FROM fired"
            );
            vec![Statement::with_parameters(sql, parameters)]
        }
        Dialect::Sqlite => {
            let insert = format!("{insert} FROM rabbitkit_schedule WHERE {is_unchanged}");
            let update = format!("{update} WHERE {is_unchanged}");
            vec![Statement::with_parameters(insert, parameters), Statement::new(update)]
        }
    }
}
