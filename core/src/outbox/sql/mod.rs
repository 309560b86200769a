//! Renders each [`Operation`] as SQL, for both dialects.
//!
//! Text and bytes are always parameters. Integers are part of the SQL text, except in the two
//! statements that run for each message, whose text is constant so that a library can cache it.

mod inbox;
mod lease;
mod outbox;
mod schedule;
mod statement;

pub use statement::Statement;

use super::{Operation, SqlValue};

/// The message columns, in the order of `StoredMessage::to_columns`.
const MESSAGE_COLUMNS: &str =
    "exchange, routing_key, properties, body, flags, delayed_exchange, ordering_key";

/// The key of the advisory lock that serializes migrations: "rabbitki" in ASCII.
const MIGRATION_LOCK_KEY: i64 = 0x7261_6262_6974_6b69;

/// The SQL dialect of a [`Database`](super::Database).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL.
    Postgres,
    /// SQLite.
    Sqlite,
}

impl Dialect {
    /// Returns the SQL script that creates the tables, for a migration tool.
    #[doc(alias("migration", "DDL"))]
    pub fn schema(self) -> &'static str {
        match self {
            Self::Postgres => include_str!("postgres.sql"),
            Self::Sqlite => include_str!("sqlite.sql"),
        }
    }

    /// Returns the expression for the database's clock, in milliseconds since the Unix epoch.
    fn now(self) -> &'static str {
        match self {
            Self::Postgres => "CAST(date_part('epoch', statement_timestamp()) * 1000 AS bigint)",
            Self::Sqlite => "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
        }
    }

    fn render_migration(self) -> Vec<Statement> {
        match self {
            // `CREATE INDEX IF NOT EXISTS` locks its table even if the index exists, which would
            // block the writers of running instances. The script creates `rabbitkit_relay` last.
            Self::Postgres => vec![Statement::new(format!(
                "DO $migration$ BEGIN \
                 PERFORM pg_advisory_xact_lock({MIGRATION_LOCK_KEY}); \
                 IF NOT EXISTS (SELECT FROM pg_catalog.pg_class \
                 WHERE relname = 'rabbitkit_relay' AND relnamespace = \
                 (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = current_schema())) THEN \
                 {} END IF; END $migration$",
                self.schema()
            ))],
            Self::Sqlite => self.schema().split_terminator(";\n").map(Statement::new).collect(),
        }
    }
}

impl Operation {
    /// Returns the statements to run in order, in one transaction. The result of the operation is
    /// the rows of the last statement.
    pub fn to_statements(&self, dialect: Dialect) -> Vec<Statement> {
        // These run in a transaction of the user, whose isolation level is theirs to choose.
        let in_user_transaction = |statement| vec![statement];
        let in_own_transaction = |statements: Vec<Statement>| {
            let settings = match dialect {
                Dialect::Postgres => &POSTGRES_SETTINGS[..],
                Dialect::Sqlite => &[],
            };
            settings.iter().copied().map(Statement::new).chain(statements).collect()
        };
        match self {
            Self::Enqueue(messages) => outbox::enqueue(dialect, messages),
            Self::Schedule { message, due_at } => {
                in_user_transaction(schedule::insert(message, *due_at))
            }
            Self::ScheduleRecurring { name, cron, time_zone, message, due_at } => {
                in_user_transaction(schedule::upsert([name, cron, time_zone], message, *due_at))
            }
            Self::Cancel { id } => in_user_transaction(schedule::delete_by_id(*id)),
            Self::CancelRecurring { name } => in_user_transaction(schedule::delete_by_name(name)),
            Self::Reschedule { id, due_at } => {
                in_user_transaction(schedule::set_due_time(*id, *due_at))
            }
            Self::Claim { consumer, message_ids, retention, stream_offset } => in_user_transaction(
                inbox::claim(dialect, consumer, message_ids, *retention, *stream_offset),
            ),
            Self::StoreOffset { consumer, next_offset, fingerprint } => {
                in_user_transaction(inbox::store_offset(consumer, *next_offset, fingerprint))
            }
            Self::Migrate => in_own_transaction(dialect.render_migration()),
            Self::AcquireLease { holder, duration } => {
                in_own_transaction(lease::acquire(dialect, holder, *duration))
            }
            Self::ReleaseLease { holder } => in_own_transaction(vec![lease::release(holder)]),
            Self::Read { holder, term, ranges, max_count, max_size, .. } => {
                let read = outbox::read(dialect, holder, *term, ranges, *max_count, *max_size);
                in_own_transaction(vec![read])
            }
            Self::Delete { ids, max_enqueued_at } => {
                in_own_transaction(vec![outbox::delete(dialect, ids, *max_enqueued_at)])
            }
            Self::Park(rows) => in_own_transaction(outbox::park(dialect, rows)),
            Self::Unpark(target) => {
                in_own_transaction(vec![lease::increment_term(), outbox::unpark(dialect, *target)])
            }
            Self::DeleteParked { id } => {
                in_own_transaction(vec![lease::increment_term(), outbox::delete_parked(*id)])
            }
            Self::ListParked { after_id, limit } => {
                in_own_transaction(vec![outbox::list_parked(*after_id, *limit)])
            }
            Self::Inspect => in_own_transaction(outbox::inspect(dialect)),
            Self::ListScheduled { after_id, limit } => {
                in_own_transaction(vec![schedule::list(*after_id, *limit)])
            }
            Self::FindNextDue => in_own_transaction(vec![schedule::find_next_due(dialect)]),
            Self::FireDue { now, limit } => {
                in_own_transaction(schedule::fire_due(dialect, *now, *limit))
            }
            Self::ReadDueRecurring { now, limit } => {
                in_own_transaction(vec![schedule::read_due_recurring(*now, *limit)])
            }
            Self::FireRecurring(firings) => {
                let render = |firing| schedule::fire_recurring(dialect, firing);
                in_own_transaction(firings.iter().flat_map(render).collect())
            }
            Self::Prune { limit } => in_own_transaction(vec![inbox::prune(dialect, *limit)]),
            Self::LoadOffset { consumer } => in_own_transaction(vec![inbox::load_offset(consumer)]),
        }
    }
}

/// The first statements of each PostgreSQL transaction that rabbitkit owns.
const POSTGRES_SETTINGS: [&str; 4] = [
    // Under a stricter default, competing relays would fail with serialization errors.
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    // The statistics of a queue table are usually stale. With them the planner would read and sort
    // the whole backlog for each batch, instead of following an index.
    "SET LOCAL enable_seqscan = off",
    "SET LOCAL enable_bitmapscan = off",
    "SET LOCAL jit = off",
];

fn to_text(text: &str) -> SqlValue {
    SqlValue::Text(text.into())
}

fn join_with(separator: &str, items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}
