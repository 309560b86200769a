//! The statements on `rabbitkit_relay`, whose single row elects the active relay.

use super::{Dialect, Statement, to_text};
use std::time::Duration;

pub(super) fn acquire(dialect: Dialect, holder: &str, duration: Duration) -> Vec<Statement> {
    let now = dialect.now();
    let millis = duration.as_millis();
    // An upsert would lock the row, and so write to the log, at every attempt of a standby.
    let insert = "INSERT INTO rabbitkit_relay (id, holder, term, expires_at) SELECT 1, '', 0, 0 \
                  WHERE NOT EXISTS (SELECT 1 FROM rabbitkit_relay WHERE id = 1) ON CONFLICT DO NOTHING";
    // A lease that expires too far in the future shows that the clock was set back.
    let update = format!(
        "UPDATE rabbitkit_relay SET term = term + CASE WHEN holder = $1 THEN 0 ELSE 1 END, \
         holder = $1, expires_at = {now} + {millis} \
         WHERE id = 1 AND (holder = $1 OR expires_at - {now} NOT BETWEEN 1 AND 2 * {millis}) \
         RETURNING term"
    );
    vec![Statement::new(insert), Statement::with_parameters(update, [to_text(holder)])]
}

pub(super) fn release(holder: &str) -> Statement {
    let sql = "UPDATE rabbitkit_relay SET expires_at = 0 WHERE id = 1 AND holder = $1";
    Statement::with_parameters(sql, [to_text(holder)])
}

/// Makes the active relay read the whole outbox again before it publishes any newer row.
pub(super) fn increment_term() -> Statement {
    Statement::new("UPDATE rabbitkit_relay SET term = term + 1 WHERE id = 1")
}
