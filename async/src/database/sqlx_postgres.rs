//! The adapter for PostgreSQL through sqlx.
//!
//! sqlx sends a Sync between Parse and Bind, where PgBouncer may switch the server connection unless
//! a transaction is open. So statements use the simple query protocol, which also takes one round
//! trip for any number of them. Only those that carry a message bind their parameters.

use super::sqlx_error::convert_client_error;
use crate::runtime::TokioRuntime;
use futures_util::TryStreamExt;
use rabbitkit_core::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Dialect, Executor, IntoDatabase, SqlValue,
    Statement,
    driver::{Operation, Row, Runtime},
};
use sqlx::{
    AssertSqlSafe, Connection, Either, PgConnection, PgPool, Postgres, Row as _, Transaction,
    ValueRef,
    pool::PoolConnection,
    postgres::{PgRow, PgValueFormat},
};
use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::runtime::Handle;

/// How long a connection waits for the next inbox transaction before it returns to the pool.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);
/// How long after its checkout a connection may be reused. This bounds the delay that reuse adds
/// for the pool's other users.
const MAX_REUSE_TIME: Duration = Duration::from_millis(10);

/// PostgreSQL through a [`sqlx::PgPool`], with the feature `sqlx`. Any thread may use it.
///
/// The outbox accepts a [`sqlx::Transaction`], a [`PgConnection`] or a [`PoolConnection`].
pub struct SqlxPostgres {
    pool: PgPool,
    idle_connections: Arc<IdleConnections>,
}

impl IntoDatabase<SqlxPostgres> for PgPool {
    fn into_database(self) -> SqlxPostgres {
        SqlxPostgres { pool: self, idle_connections: Arc::default() }
    }
}

impl fmt::Debug for SqlxPostgres {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SqlxPostgres").finish_non_exhaustive()
    }
}

impl Database for SqlxPostgres {
    type Transaction = SqlxPostgresTransaction;

    const DIALECT: Dialect = Dialect::Postgres;

    fn runtime(&self) -> Arc<dyn Runtime> {
        Arc::new(TokioRuntime(Handle::current()))
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        let statements = operation.to_statements(Dialect::Postgres);
        let connection = self.pool.acquire().await.map_err(convert_connect_error)?;
        let mut checkout = Checkout { connection, is_busy: true };
        let result = match operation {
            Operation::Read { is_bulk: true, .. } => {
                run_in_binary_format(&mut checkout.connection, &operation).await
            }
            // The statements of one simple query form an implicit transaction.
            _ => run_inline(&mut checkout.connection, "", &statements).await,
        };
        checkout.is_busy = false;
        result
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(SqlxPostgresTransaction, Vec<Row>), DatabaseError> {
        // The empty transaction of an idle connection is replaced, so that `now()` is current.
        let (mut connection, prefix) = match first.and_then(|_| self.idle_connections.take_newest())
        {
            Some(connection) => (connection, "COMMIT;BEGIN;"),
            None => {
                let inner = self.pool.begin().await.map_err(convert_connect_error)?;
                (OpenConnection { inner, checked_out_at: Instant::now() }, "")
            }
        };
        let mut rows = Vec::new();
        if let Some(operation) = first {
            let statements = operation.to_statements(Dialect::Postgres);
            rows = run_inline(&mut connection.inner, prefix, &statements).await?;
        }
        let idle_connections = first.map(|_| self.idle_connections.clone());
        Ok((SqlxPostgresTransaction { connection, idle_connections }, rows))
    }
}

/// Closes a connection whose operation was cancelled. The pool would wait for the response without
/// a timeout, and lose the connection's slot while the server is unreachable.
struct Checkout {
    connection: PoolConnection<Postgres>,
    is_busy: bool,
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if self.is_busy {
            self.connection.close_on_drop();
        }
    }
}

/// A pooled connection with an open transaction.
struct OpenConnection {
    inner: Transaction<'static, Postgres>,
    checked_out_at: Instant,
}

impl OpenConnection {
    /// Ends the empty transaction. A rollback would count in the server's `xact_rollback`.
    async fn release(self) {
        let _ = self.inner.commit().await;
    }
}

/// The connections of committed inbox transactions, each with an empty transaction and the time of
/// its commit. Reusing one saves three round trips: `BEGIN`, and the pool's two pings.
#[derive(Default)]
struct IdleConnections(Mutex<Vec<(OpenConnection, Instant)>>);

impl IdleConnections {
    fn lock(&self) -> MutexGuard<'_, Vec<(OpenConnection, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_newest(&self) -> Option<OpenConnection> {
        self.lock().pop().map(|(connection, _)| connection)
    }

    /// Caches `connection` for `IDLE_TIMEOUT`, and then releases it unless it has been taken.
    fn cache_connection(self: Arc<Self>, connection: OpenConnection) {
        let cached_at = Instant::now();
        self.lock().push((connection, cached_at));
        let entry_guard = IdleEntryGuard { idle_connections: self, cached_at };
        tokio::spawn(async move {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            if let Some(connection) = entry_guard.remove_connection() {
                connection.release().await;
            }
        });
    }
}

/// An entry of [`IdleConnections`]. It is also removed if the runtime shuts down.
struct IdleEntryGuard {
    idle_connections: Arc<IdleConnections>,
    cached_at: Instant,
}

impl IdleEntryGuard {
    fn remove_connection(&self) -> Option<OpenConnection> {
        let mut entries = self.idle_connections.lock();
        let index = entries.iter().position(|(_, time)| *time == self.cached_at)?;
        Some(entries.remove(index).0)
    }
}

impl Drop for IdleEntryGuard {
    fn drop(&mut self) {
        self.remove_connection();
    }
}

/// A transaction of [`SqlxPostgres`]. It dereferences to the [`PgConnection`], on which `begin`
/// creates a savepoint, and rolls back on drop.
pub struct SqlxPostgresTransaction {
    connection: OpenConnection,
    /// `Some` for an inbox transaction.
    idle_connections: Option<Arc<IdleConnections>>,
}

impl Deref for SqlxPostgresTransaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection.inner
    }
}

impl DerefMut for SqlxPostgresTransaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection.inner
    }
}

impl fmt::Debug for SqlxPostgresTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SqlxPostgresTransaction").finish_non_exhaustive()
    }
}

impl Commit<SqlxPostgres> for SqlxPostgresTransaction {
    async fn commit_transaction(mut self) -> Result<(), DatabaseError> {
        // sqlx's `commit` cannot share a round trip with the check. `BEGIN` keeps the transaction
        // depth that sqlx tracks correct.
        let sql = format!("{};BEGIN", Dialect::POSTGRES_CHECKED_COMMIT);
        fetch_last_result(&mut self, sql).await?;
        match self.idle_connections {
            Some(idle_connections) if self.connection.checked_out_at.elapsed() < MAX_REUSE_TIME => {
                idle_connections.cache_connection(self.connection);
            }
            _ => drop(tokio::spawn(self.connection.release())),
        }
        Ok(())
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.connection.inner.rollback().await.map_err(convert_error)
    }
}

impl Commit<SqlxPostgres> for Transaction<'_, Postgres> {
    async fn commit_transaction(mut self) -> Result<(), DatabaseError> {
        fetch_last_result(&mut self, Dialect::POSTGRES_CHECK_TRANSACTION.into()).await?;
        self.commit().await.map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.rollback().await.map_err(convert_error)
    }
}

macro_rules! impl_executor {
    ($($connection:ty),*) => {$(
        impl Executor<SqlxPostgres> for $connection {
            async fn execute_operation(
                &mut self,
                operation: &Operation,
            ) -> Result<Vec<Row>, DatabaseError> {
                run_operation(self, operation).await
            }
        }
    )*};
}

impl_executor!(
    PgConnection,
    PoolConnection<Postgres>,
    Transaction<'_, Postgres>,
    SqlxPostgresTransaction
);

async fn run_operation(
    connection: &mut PgConnection,
    operation: &Operation,
) -> Result<Vec<Row>, DatabaseError> {
    let statements = operation.to_statements(Dialect::Postgres);
    let has_message = statements
        .iter()
        .flat_map(Statement::parameters)
        .any(|parameter| matches!(parameter, SqlValue::Bytes(_)));
    if !(has_message && connection.is_in_transaction()) {
        return run_inline(connection, "", &statements).await;
    }
    // sqlx logs the text of a slow statement as a warning, so a message must not be a literal.
    let mut rows = Vec::new();
    for statement in &statements {
        let mut query = sqlx::query(AssertSqlSafe(statement.sql())).persistent(false);
        for parameter in statement.parameters() {
            query = match parameter {
                SqlValue::Null => query.bind(None::<&str>),
                SqlValue::Integer(number) => query.bind(number),
                SqlValue::Text(text) => query.bind(text),
                SqlValue::Bytes(bytes) => query.bind(&bytes[..]),
            };
        }
        rows = query.fetch_all(&mut *connection).await.map_err(convert_error)?;
    }
    rows.iter().map(decode_row).collect()
}

/// Runs `operation` in a transaction of its own. That takes three more round trips than a simple
/// query, whose results have each body in hexadecimal.
async fn run_in_binary_format(
    connection: &mut PgConnection,
    operation: &Operation,
) -> Result<Vec<Row>, DatabaseError> {
    let (prologue, last_statement) = operation.split_last_statement();
    let mut transaction =
        connection.begin_with(AssertSqlSafe(prologue)).await.map_err(convert_error)?;
    let mut rows = Vec::new();
    if let Some(statement) = last_statement {
        let query = sqlx::query(AssertSqlSafe(statement.to_inline_sql())).persistent(false);
        let mut responses = query.fetch(&mut *transaction);
        while let Some(row) = responses.try_next().await.map_err(convert_error)? {
            rows.push(decode_row(&row)?);
        }
    }
    transaction.commit().await.map_err(convert_error)?;
    Ok(rows)
}

/// Runs `prefix` and `statements` as one simple query.
async fn run_inline(
    connection: &mut PgConnection,
    prefix: &str,
    statements: &[Statement],
) -> Result<Vec<Row>, DatabaseError> {
    let mut sql = String::from(prefix);
    for statement in statements {
        sql.push_str(&statement.to_inline_sql());
        sql.push(';');
    }
    fetch_last_result(connection, sql).await?.iter().map(decode_row).collect()
}

/// Runs the simple query `sql`, and returns the rows of its last statement.
async fn fetch_last_result(
    connection: &mut PgConnection,
    sql: String,
) -> Result<Vec<PgRow>, DatabaseError> {
    let mut responses = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_many(connection);
    let mut current_rows = Vec::new();
    let mut last_rows = Vec::new();
    while let Some(response) = responses.try_next().await.map_err(convert_error)? {
        match response {
            Either::Left(_command_complete) => last_rows = std::mem::take(&mut current_rows),
            Either::Right(row) => current_rows.push(row),
        }
    }
    Ok(last_rows)
}

fn decode_row(row: &PgRow) -> Result<Row, DatabaseError> {
    let decode_column = |index| {
        let value = row.try_get_raw(index).map_err(convert_error)?;
        // `as_bytes` fails only for NULL.
        let Ok(raw) = value.as_bytes() else { return Ok(SqlValue::Null) };
        let type_oid = value.type_info().oid().map_or(0, |oid| oid.0);
        match value.format() {
            PgValueFormat::Text => SqlValue::from_postgres_text(type_oid, raw),
            PgValueFormat::Binary => SqlValue::from_postgres_binary(type_oid, raw),
        }
    };
    (0..row.len()).map(decode_column).collect()
}

fn convert_error(error: sqlx::Error) -> DatabaseError {
    match error.as_database_error() {
        Some(response) => {
            DatabaseError::from_sqlstate(&response.code().unwrap_or_default(), response.message())
        }
        None => convert_client_error(&error),
    }
}

fn convert_connect_error(error: sqlx::Error) -> DatabaseError {
    DatabaseError::new(DatabaseErrorKind::Unavailable, format!("cannot get a connection: {error}"))
}
