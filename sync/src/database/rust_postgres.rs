//! The adapter for PostgreSQL through the `postgres` crate and r2d2.
//!
//! `query_typed` sends an unnamed statement and its parameters before one Sync, which is safe behind
//! PgBouncer.

use super::{convert_pool_error, operation_threads::OperationThreads};
use crate::runtime::ThreadRuntime;
use postgres::{
    Client, Error, GenericClient, Transaction,
    error::SqlState,
    types::{FromSql, ToSql, Type},
};
use r2d2::{ManageConnection, Pool, PooledConnection};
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
};

/// A pooled connection, without the type of its pool's TLS connector.
type PooledClient = Box<dyn DerefMut<Target = Client> + Send>;

/// PostgreSQL through an [`r2d2::Pool`] of [`postgres::Client`]s, with the feature `postgres`. Any
/// thread may use it, except one that runs a tokio runtime.
///
/// The outbox accepts a [`postgres::Transaction`], a [`Client`] or a [`PooledConnection`].
pub struct RustPostgres {
    get_client: Arc<dyn Fn() -> Result<PooledClient, DatabaseError> + Send + Sync>,
    threads: OperationThreads,
    runtime: Arc<ThreadRuntime>,
}

impl<M: ManageConnection<Connection = Client>> IntoDatabase<RustPostgres> for Pool<M> {
    fn into_database(self) -> RustPostgres {
        RustPostgres {
            threads: OperationThreads::new(self.max_size()),
            runtime: Arc::default(),
            get_client: Arc::new(move || Ok(Box::new(self.get().map_err(convert_pool_error)?))),
        }
    }
}

impl fmt::Debug for RustPostgres {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RustPostgres").finish_non_exhaustive()
    }
}

impl Database for RustPostgres {
    type Transaction = RustPostgresTransaction;

    const DIALECT: Dialect = Dialect::Postgres;

    fn runtime(&self) -> Arc<dyn Runtime> {
        self.runtime.clone()
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        let get_client = self.get_client.clone();
        let work = move |is_cancelled: &dyn Fn() -> bool| {
            let client = get_client()?;
            if is_cancelled() {
                return Ok(Vec::new());
            }
            run_atomically(client, &operation).map_err(convert_error)
        };
        self.threads.run(work).await
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(RustPostgresTransaction, Vec<Row>), DatabaseError> {
        let mut transaction =
            RustPostgresTransaction { client: (self.get_client)()?, is_open: true };
        let rows = begin_with(&mut transaction, first).map_err(convert_error)?;
        Ok((transaction, rows))
    }
}

fn begin_with(client: &mut Client, first: Option<&Operation>) -> Result<Vec<Row>, Error> {
    match first.and_then(Operation::to_optimistic_begin) {
        Some((sql, rows)) => match client.batch_execute(&sql) {
            Err(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {
                client.batch_execute("ROLLBACK; BEGIN")?;
            }
            result => return result.map(|()| rows),
        },
        None => client.batch_execute("BEGIN")?,
    }
    run_statements(
        client,
        &first.map_or_else(Vec::new, |first| first.to_statements(Dialect::Postgres)),
    )
}

fn run_atomically(client: PooledClient, operation: &Operation) -> Result<Vec<Row>, Error> {
    let (begin_sql, last_statement) = operation.split_last_statement();
    let mut transaction = RustPostgresTransaction { client, is_open: true };
    transaction.batch_execute(&begin_sql)?;
    let rows = run_statements(&mut *transaction, last_statement.as_slice())?;
    transaction.end_with("COMMIT")?;
    Ok(rows)
}

/// A transaction of [`RustPostgres`]. It dereferences to the [`Client`], and rolls back on drop.
///
/// [`Client::transaction`] does not nest: it ends this transaction, whose commit then fails. Run
/// `SAVEPOINT` statements instead.
pub struct RustPostgresTransaction {
    client: PooledClient,
    is_open: bool,
}

impl RustPostgresTransaction {
    fn end_with(mut self, sql: &str) -> Result<(), Error> {
        self.batch_execute(sql)?;
        self.is_open = false;
        Ok(())
    }
}

impl Drop for RustPostgresTransaction {
    fn drop(&mut self) {
        if self.is_open {
            // `ROLLBACK` fails only on a broken connection, which the pool discards.
            let _ = self.batch_execute("ROLLBACK");
        }
    }
}

impl Deref for RustPostgresTransaction {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for RustPostgresTransaction {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl fmt::Debug for RustPostgresTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RustPostgresTransaction").finish_non_exhaustive()
    }
}

impl Commit<RustPostgres> for RustPostgresTransaction {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        self.end_with(Dialect::POSTGRES_CHECKED_COMMIT).map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.end_with("ROLLBACK").map_err(convert_error)
    }
}

impl Commit<RustPostgres> for Transaction<'_> {
    async fn commit_transaction(mut self) -> Result<(), DatabaseError> {
        self.batch_execute(Dialect::POSTGRES_CHECK_TRANSACTION).map_err(convert_error)?;
        self.commit().map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.rollback().map_err(convert_error)
    }
}

impl Executor<RustPostgres> for Client {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        run_operation(self, operation)
    }
}

impl Executor<RustPostgres> for Transaction<'_> {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        run_operation(self, operation)
    }
}

impl Executor<RustPostgres> for RustPostgresTransaction {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        // `Client::transaction` does not nest. If it has ended this one, `operation` would autocommit.
        self.batch_execute("SAVEPOINT rabbitkit_check; RELEASE rabbitkit_check")
            .map_err(convert_error)?;
        run_operation(&mut **self, operation)
    }
}

impl<M: ManageConnection<Connection = Client>> Executor<RustPostgres> for PooledConnection<M> {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        run_operation(&mut **self, operation)
    }
}

fn run_operation(
    client: &mut impl GenericClient,
    operation: &Operation,
) -> Result<Vec<Row>, DatabaseError> {
    run_statements(client, &operation.to_statements(Dialect::Postgres)).map_err(convert_error)
}

/// Runs `statements`, and returns the rows of the last one.
fn run_statements<C: GenericClient>(
    client: &mut C,
    statements: &[Statement],
) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for statement in statements {
        let byte_slices: Vec<&[u8]> = statement
            .parameters()
            .iter()
            .map(|parameter| if let SqlValue::Bytes(bytes) = parameter { &bytes[..] } else { &[] })
            .collect();
        let mut parameters: Vec<(&(dyn ToSql + Sync), Type)> =
            Vec::with_capacity(byte_slices.len());
        for (parameter, bytes) in statement.parameters().iter().zip(&byte_slices) {
            parameters.push(match parameter {
                SqlValue::Null => (&None::<&str>, Type::TEXT),
                SqlValue::Integer(number) => (number, Type::INT8),
                SqlValue::Text(text) => (text, Type::TEXT),
                SqlValue::Bytes(_) => (bytes, Type::BYTEA),
            });
        }
        rows = client.query_typed(statement.sql(), &parameters)?;
    }
    let decode_row = |row: &postgres::Row| {
        (0..row.len()).map(|index| row.try_get(index).map(|Column(value)| value)).collect()
    };
    rows.iter().map(decode_row).collect()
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
