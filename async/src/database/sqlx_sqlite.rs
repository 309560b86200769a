//! The adapter for SQLite through sqlx.

use super::sqlx_error::convert_client_error;
use crate::runtime::TokioRuntime;
use rabbitkit_core::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Dialect, Executor, IntoDatabase, SqlValue,
    Statement,
    driver::{Operation, Row, Runtime},
};
use sqlx::{
    AssertSqlSafe, Row as _, Sqlite, SqliteConnection, SqlitePool, Transaction, TypeInfo, ValueRef,
    pool::PoolConnection, sqlite::SqliteRow,
};
use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};
use tokio::{
    runtime::Handle,
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};

/// SQLite through a [`sqlx::SqlitePool`], with the feature `sqlite`. Any thread may use it.
///
/// The outbox accepts a [`sqlx::Transaction`], a [`SqliteConnection`] or a [`PoolConnection`].
pub struct SqlxSqlite {
    pool: SqlitePool,
    /// Admits writers in FIFO order, before they take a connection. SQLite's busy handler polls, so
    /// a steady stream of inbox transactions would starve the relay.
    writer_lock: Arc<Mutex<()>>,
}

impl IntoDatabase<SqlxSqlite> for SqlitePool {
    fn into_database(self) -> SqlxSqlite {
        SqlxSqlite { pool: self, writer_lock: Arc::default() }
    }
}

impl fmt::Debug for SqlxSqlite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SqlxSqlite").finish_non_exhaustive()
    }
}

impl SqlxSqlite {
    async fn begin_immediate(&self) -> Result<SqlxSqliteTransaction, DatabaseError> {
        let acquire_timeout = self.pool.options().get_acquire_timeout();
        let Ok(writer_guard) =
            timeout(acquire_timeout, self.writer_lock.clone().lock_owned()).await
        else {
            return Err(DatabaseError::new(
                DatabaseErrorKind::Unavailable,
                format!(
                    "timed out after {acquire_timeout:?} (`acquire_timeout`) waiting for another \
                     write transaction to end"
                ),
            ));
        };
        let pool = self.pool.clone();
        let inner =
            run_uncancellable(async move { pool.begin_with("BEGIN IMMEDIATE").await }).await?;
        Ok(SqlxSqliteTransaction { inner, _writer_guard: writer_guard })
    }
}

/// Runs `checkout` in a task. sqlx closes a connection whose checkout is cancelled, and closing the
/// last connection deletes an in-memory database.
async fn run_uncancellable<T: Send + 'static>(
    checkout: impl Future<Output = sqlx::Result<T>> + Send + 'static,
) -> Result<T, DatabaseError> {
    tokio::spawn(checkout).await.unwrap_or(Err(sqlx::Error::WorkerCrashed)).map_err(convert_error)
}

impl Database for SqlxSqlite {
    type Transaction = SqlxSqliteTransaction;

    const DIALECT: Dialect = Dialect::Sqlite;

    fn runtime(&self) -> Arc<dyn Runtime> {
        Arc::new(TokioRuntime(Handle::current()))
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        let statements = operation.to_statements(Dialect::Sqlite);
        if let [statement] = &statements[..]
            && statement.sql().trim_start().starts_with("SELECT")
        {
            let mut connection = run_uncancellable(self.pool.acquire()).await?;
            return run_statements(&mut connection, &statements).await;
        }
        let mut transaction = self.begin_immediate().await?;
        let rows = run_statements(&mut transaction, &statements).await?;
        transaction.commit_transaction().await?;
        Ok(rows)
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(SqlxSqliteTransaction, Vec<Row>), DatabaseError> {
        let mut transaction = self.begin_immediate().await?;
        let rows = match first {
            Some(operation) => transaction.execute_operation(operation).await?,
            None => Vec::new(),
        };
        Ok((transaction, rows))
    }
}

/// An `IMMEDIATE` transaction of [`SqlxSqlite`]. It dereferences to the [`SqliteConnection`], on
/// which `begin` creates a savepoint, and rolls back on drop.
pub struct SqlxSqliteTransaction {
    inner: Transaction<'static, Sqlite>,
    _writer_guard: OwnedMutexGuard<()>,
}

impl Deref for SqlxSqliteTransaction {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.inner
    }
}

impl DerefMut for SqlxSqliteTransaction {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.inner
    }
}

impl fmt::Debug for SqlxSqliteTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SqlxSqliteTransaction").finish_non_exhaustive()
    }
}

impl Commit<SqlxSqlite> for SqlxSqliteTransaction {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        self.inner.commit().await.map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.inner.rollback().await.map_err(convert_error)
    }
}

impl Commit<SqlxSqlite> for Transaction<'_, Sqlite> {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        self.commit().await.map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.rollback().await.map_err(convert_error)
    }
}

macro_rules! impl_executor {
    ($($connection:ty),*) => {$(
        impl Executor<SqlxSqlite> for $connection {
            async fn execute_operation(
                &mut self,
                operation: &Operation,
            ) -> Result<Vec<Row>, DatabaseError> {
                run_statements(self, &operation.to_statements(Dialect::Sqlite)).await
            }
        }
    )*};
}

impl_executor!(
    SqliteConnection,
    PoolConnection<Sqlite>,
    Transaction<'_, Sqlite>,
    SqlxSqliteTransaction
);

async fn run_statements(
    connection: &mut SqliteConnection,
    statements: &[Statement],
) -> Result<Vec<Row>, DatabaseError> {
    let mut rows = Vec::new();
    for statement in statements {
        let mut query = sqlx::query(AssertSqlSafe(statement.sql()));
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
    rows.iter().map(decode_row).collect::<sqlx::Result<_>>().map_err(convert_error)
}

fn decode_row(row: &SqliteRow) -> sqlx::Result<Row> {
    let decode_column = |index| {
        let value = row.try_get_raw(index)?;
        if value.is_null() {
            return Ok(SqlValue::Null);
        }
        match value.type_info().name() {
            "INTEGER" => row.try_get(index).map(SqlValue::Integer),
            "TEXT" => row.try_get(index).map(SqlValue::Text),
            _ => row.try_get(index).map(|bytes: Vec<u8>| SqlValue::Bytes(bytes.into())),
        }
    };
    (0..row.len()).map(decode_column).collect()
}

fn convert_error(error: sqlx::Error) -> DatabaseError {
    let Some(response) = error.as_database_error() else { return convert_client_error(&error) };
    let extended_code: u32 = response.code().and_then(|code| code.parse().ok()).unwrap_or(0);
    let kind = match extended_code & 0xff {
        // SQLITE_BUSY, LOCKED, NOMEM, READONLY, INTERRUPT and IOERR; FULL, CANTOPEN and PROTOCOL.
        5..=10 | 13..=15 => DatabaseErrorKind::Unavailable,
        _ => DatabaseErrorKind::Statement,
    };
    DatabaseError::new(kind, format!("{} (SQLite error {extended_code})", response.message()))
}
