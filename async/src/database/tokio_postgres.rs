//! The adapter for PostgreSQL through tokio-postgres and deadpool-postgres.
//!
//! `query_typed` sends an unnamed statement and its parameters before one Sync, which is safe behind
//! PgBouncer. Futures that are polled together are pipelined, in the order of their first poll.

use crate::runtime::TokioRuntime;
use deadpool_postgres::{ClientWrapper, Object, Pool, PoolError};
use futures_util::future::{join, join3};
use rabbitkit_core::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Dialect, Executor, IntoDatabase, SqlValue,
    Statement,
    driver::{Operation, Row, Runtime},
};
use std::{
    error::Error as StdError,
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};
use tokio::{runtime::Handle, time::timeout};
use tokio_postgres::{
    Client, Error, Transaction,
    types::{FromSql, ToSql, Type},
};

/// Bounds the checkout from a pool that has no timeouts, which is deadpool's default.
const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a dropped transaction may take to roll back before its connection is closed.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(5);

/// PostgreSQL through a [`deadpool_postgres::Pool`], with the feature `tokio-postgres`. Any thread
/// may use it.
///
/// The outbox accepts the transactions and clients of both tokio-postgres and deadpool-postgres.
pub struct TokioPostgres {
    pool: Pool,
}

impl IntoDatabase<TokioPostgres> for Pool {
    fn into_database(self) -> TokioPostgres {
        TokioPostgres { pool: self }
    }
}

impl fmt::Debug for TokioPostgres {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TokioPostgres").finish_non_exhaustive()
    }
}

impl TokioPostgres {
    async fn get_client(&self) -> Result<TokioPostgresClient, DatabaseError> {
        let cause = match timeout(CHECKOUT_TIMEOUT, self.pool.get()).await {
            Ok(Ok(object)) => return Ok(TokioPostgresClient(Some(object))),
            Ok(Err(PoolError::Backend(error))) => describe_error(&error),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("timed out after {CHECKOUT_TIMEOUT:?}"),
        };
        let message = format!("cannot get a connection: {cause}");
        Err(DatabaseError::new(DatabaseErrorKind::Unavailable, message))
    }
}

impl Database for TokioPostgres {
    type Transaction = TokioPostgresTransaction;

    const DIALECT: Dialect = Dialect::Postgres;

    fn runtime(&self) -> Arc<dyn Runtime> {
        Arc::new(TokioRuntime(Handle::current()))
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        let (begin_sql, last_statement) = operation.split_last_statement();
        let client = self.get_client().await?;
        let (begin_result, rows, commit_result) = join3(
            client.batch_execute(&begin_sql),
            run_statements(&client, last_statement.as_slice()),
            // After an error, this rolls back.
            client.batch_execute("COMMIT"),
        )
        .await;
        if commit_result.is_ok() {
            client.release();
        }
        begin_result.and(rows).and_then(|rows| commit_result.map(|()| rows)).map_err(convert_error)
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(TokioPostgresTransaction, Vec<Row>), DatabaseError> {
        let statements =
            first.map_or_else(Vec::new, |first| first.to_statements(Dialect::Postgres));
        let transaction = TokioPostgresTransaction { client: self.get_client().await? };
        let begin = transaction.batch_execute("BEGIN");
        let (begin_result, rows) = join(begin, run_statements(&transaction, &statements)).await;
        let rows = begin_result.and(rows).map_err(convert_error)?;
        Ok((transaction, rows))
    }
}

/// The client of a [`TokioPostgresTransaction`]. It dereferences to deadpool's [`ClientWrapper`] and
/// so to the [`Client`], which have every query method.
///
/// There is no mutable access, because [`Client::transaction`] does not nest: it would end the
/// enclosing transaction. Run `SAVEPOINT` statements instead.
pub struct TokioPostgresClient(Option<Object>);

impl TokioPostgresClient {
    /// Returns the connection to the pool. It must have no open transaction.
    fn release(mut self) {
        self.0 = None;
    }
}

/// Closes the connection unless it was released: it may have a transaction or a query in progress.
impl Drop for TokioPostgresClient {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl Deref for TokioPostgresClient {
    type Target = ClientWrapper;

    fn deref(&self) -> &ClientWrapper {
        self.0.as_ref().expect("the connection is removed only on release or drop")
    }
}

impl fmt::Debug for TokioPostgresClient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TokioPostgresClient").finish_non_exhaustive()
    }
}

/// A transaction of [`TokioPostgres`]. It dereferences to its client, and rolls back on drop.
#[derive(Debug)]
pub struct TokioPostgresTransaction {
    client: TokioPostgresClient,
}

impl TokioPostgresTransaction {
    async fn end_with(mut self, sql: &str) -> Result<(), DatabaseError> {
        self.batch_execute(sql).await.map_err(convert_error)?;
        TokioPostgresClient(self.client.0.take()).release();
        Ok(())
    }
}

impl Drop for TokioPostgresTransaction {
    fn drop(&mut self) {
        let client = TokioPostgresClient(self.client.0.take());
        if client.0.is_some()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                if let Ok(Ok(())) =
                    timeout(ROLLBACK_TIMEOUT, client.batch_execute("ROLLBACK")).await
                {
                    client.release();
                }
            });
        }
    }
}

impl Deref for TokioPostgresTransaction {
    type Target = TokioPostgresClient;

    fn deref(&self) -> &TokioPostgresClient {
        &self.client
    }
}

impl DerefMut for TokioPostgresTransaction {
    fn deref_mut(&mut self) -> &mut TokioPostgresClient {
        &mut self.client
    }
}

impl Commit<TokioPostgres> for TokioPostgresTransaction {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        self.end_with(Dialect::POSTGRES_CHECKED_COMMIT).await
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.end_with("ROLLBACK").await
    }
}

macro_rules! impl_commit {
    ($($transaction:ty),*) => {$(
        impl Commit<TokioPostgres> for $transaction {
            async fn commit_transaction(self) -> Result<(), DatabaseError> {
                self.batch_execute(Dialect::POSTGRES_CHECK_TRANSACTION).await.map_err(convert_error)?;
                self.commit().await.map_err(convert_error)
            }

            async fn rollback_transaction(self) -> Result<(), DatabaseError> {
                self.rollback().await.map_err(convert_error)
            }
        }
    )*};
}

impl_commit!(Transaction<'_>, deadpool_postgres::Transaction<'_>);

macro_rules! impl_executor {
    ($($connection:ty => $get_client:expr),* $(,)?) => {$(
        impl Executor<TokioPostgres> for $connection {
            async fn execute_operation(
                &mut self,
                operation: &Operation,
            ) -> Result<Vec<Row>, DatabaseError> {
                let statements = operation.to_statements(Dialect::Postgres);
                run_statements($get_client(&*self), &statements).await.map_err(convert_error)
            }
        }
    )*};
}

impl_executor!(
    Client => std::convert::identity::<&Client>,
    Object => std::convert::identity::<&Client>,
    TokioPostgresClient => std::convert::identity::<&Client>,
    TokioPostgresTransaction => std::convert::identity::<&Client>,
    Transaction<'_> => Transaction::client,
    deadpool_postgres::Transaction<'_> => Transaction::client,
);

/// Runs `statements`, and returns the rows of the last one.
async fn run_statements(client: &Client, statements: &[Statement]) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for statement in statements {
        rows = run_statement(client, statement).await?;
    }
    let decode_row = |row: &tokio_postgres::Row| {
        (0..row.len()).map(|index| row.try_get(index).map(|Column(value)| value)).collect()
    };
    rows.iter().map(decode_row).collect()
}

async fn run_statement(
    client: &Client,
    statement: &Statement,
) -> Result<Vec<tokio_postgres::Row>, Error> {
    let byte_slices: Vec<&[u8]> = statement
        .parameters()
        .iter()
        .map(|parameter| if let SqlValue::Bytes(bytes) = parameter { &bytes[..] } else { &[] })
        .collect();
    let mut parameters: Vec<(&(dyn ToSql + Sync), Type)> = Vec::with_capacity(byte_slices.len());
    for (parameter, bytes) in statement.parameters().iter().zip(&byte_slices) {
        parameters.push(match parameter {
            SqlValue::Null => (&None::<&str>, Type::TEXT),
            SqlValue::Integer(number) => (number, Type::INT8),
            SqlValue::Text(text) => (text, Type::TEXT),
            SqlValue::Bytes(_) => (bytes, Type::BYTEA),
        });
    }
    client.query_typed(statement.sql(), &parameters).await
}

/// A result column of any type.
struct Column(SqlValue);

impl FromSql<'_> for Column {
    fn from_sql(column_type: &Type, raw: &[u8]) -> Result<Self, Box<dyn StdError + Send + Sync>> {
        Ok(Self(SqlValue::from_postgres_binary(column_type.oid(), raw)?))
    }

    fn from_sql_null(_: &Type) -> Result<Self, Box<dyn StdError + Send + Sync>> {
        Ok(Self(SqlValue::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn convert_error(error: Error) -> DatabaseError {
    if let Some(response) = error.as_db_error() {
        return DatabaseError::from_sqlstate(response.code().code(), response.message());
    }
    let is_decode_error = error.source().is_some_and(|source| source.is::<DatabaseError>());
    let kind =
        if is_decode_error { DatabaseErrorKind::Statement } else { DatabaseErrorKind::Unavailable };
    DatabaseError::new(kind, describe_error(&error))
}

/// The library's own text omits the cause.
fn describe_error(error: &Error) -> String {
    error.source().map_or_else(|| error.to_string(), |source| format!("{error}: {source}"))
}
