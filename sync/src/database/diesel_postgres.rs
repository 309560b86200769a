//! The adapter for PostgreSQL through diesel and r2d2.
//!
//! diesel never caches an `sql_query`. It sends an unnamed statement and its parameters before one
//! Sync, which is safe behind PgBouncer.

use super::{convert_pool_error, operation_threads::OperationThreads};
use crate::runtime::ThreadRuntime;
use diesel::{
    PgConnection, QueryResult, RunQueryDsl,
    connection::{AnsiTransactionManager, SimpleConnection},
    deserialize::{self, QueryableByName},
    pg::Pg,
    r2d2::ConnectionManager,
    result::{DatabaseErrorKind as DieselErrorKind, Error},
    row::{Field, NamedRow},
    sql_types::{BigInt, Binary, Nullable, Text},
};
use r2d2::Pool;
use rabbitkit_core::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Dialect, Executor, IntoDatabase, SqlValue,
    Statement,
    driver::{Operation, Row, Runtime},
};
use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

type PooledConnection = r2d2::PooledConnection<ConnectionManager<PgConnection>>;

/// PostgreSQL through diesel's r2d2 pool of [`PgConnection`]s, with the feature `diesel`. Any thread
/// may use it.
///
/// The outbox accepts the connection that diesel passes to a `transaction` closure.
pub struct DieselPostgres {
    pool: Pool<ConnectionManager<PgConnection>>,
    threads: OperationThreads,
    runtime: Arc<ThreadRuntime>,
}

impl IntoDatabase<DieselPostgres> for Pool<ConnectionManager<PgConnection>> {
    fn into_database(self) -> DieselPostgres {
        DieselPostgres {
            threads: OperationThreads::new(self.max_size()),
            runtime: Arc::default(),
            pool: self,
        }
    }
}

impl fmt::Debug for DieselPostgres {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DieselPostgres").finish_non_exhaustive()
    }
}

impl Database for DieselPostgres {
    type Transaction = DieselPostgresTransaction;

    const DIALECT: Dialect = Dialect::Postgres;

    fn runtime(&self) -> Arc<dyn Runtime> {
        self.runtime.clone()
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        let pool = self.pool.clone();
        let work = move |is_cancelled: &dyn Fn() -> bool| {
            let connection = pool.get().map_err(convert_pool_error)?;
            if is_cancelled() {
                return Ok(Vec::new());
            }
            run_atomically(connection, &operation).map_err(convert_error)
        };
        self.threads.run(work).await
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(DieselPostgresTransaction, Vec<Row>), DatabaseError> {
        let connection = self.pool.get().map_err(convert_pool_error)?;
        let mut transaction = DieselPostgresTransaction { connection, is_open: true };
        let rows = begin_with(&mut transaction, first).map_err(convert_error)?;
        Ok((transaction, rows))
    }
}

/// Begins through diesel's transaction manager, so that nested transactions are savepoints.
fn begin_with(connection: &mut PgConnection, first: Option<&Operation>) -> QueryResult<Vec<Row>> {
    if let Some((sql, rows)) = first.and_then(Operation::to_optimistic_begin) {
        match AnsiTransactionManager::begin_transaction_sql(connection, &sql) {
            Err(Error::DatabaseError(DieselErrorKind::UniqueViolation, _)) => {
                connection.batch_execute("ROLLBACK")?;
            }
            result => return result.map(|()| rows),
        }
    }
    AnsiTransactionManager::begin_transaction_sql(connection, "BEGIN")?;
    run_statements(
        connection,
        &first.map_or_else(Vec::new, |first| first.to_statements(Dialect::Postgres)),
    )
}

fn run_atomically(connection: PooledConnection, operation: &Operation) -> QueryResult<Vec<Row>> {
    let (begin_sql, last_statement) = operation.split_last_statement();
    let mut transaction = DieselPostgresTransaction { connection, is_open: true };
    AnsiTransactionManager::begin_transaction_sql(&mut *transaction, &begin_sql)?;
    let rows = run_statements(&mut transaction, last_statement.as_slice())?;
    transaction.end_with("COMMIT")?;
    Ok(rows)
}

/// A transaction of [`DieselPostgres`]. It dereferences to the [`PgConnection`], on which
/// `transaction` creates a savepoint, and rolls back on drop.
pub struct DieselPostgresTransaction {
    connection: PooledConnection,
    is_open: bool,
}

impl DieselPostgresTransaction {
    /// diesel resets its transaction depth when the server reports that no transaction is open.
    fn end_with(mut self, sql: &str) -> QueryResult<()> {
        self.connection.batch_execute(sql)?;
        self.is_open = false;
        Ok(())
    }
}

impl Drop for DieselPostgresTransaction {
    fn drop(&mut self) {
        if self.is_open {
            // `ROLLBACK` fails only on a broken connection, which the pool discards.
            let _ = self.connection.batch_execute("ROLLBACK");
        }
    }
}

impl Deref for DieselPostgresTransaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for DieselPostgresTransaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }
}

impl fmt::Debug for DieselPostgresTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DieselPostgresTransaction").finish_non_exhaustive()
    }
}

impl Commit<DieselPostgres> for DieselPostgresTransaction {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        self.end_with(Dialect::POSTGRES_CHECKED_COMMIT).map_err(convert_error)
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.end_with("ROLLBACK").map_err(convert_error)
    }
}

macro_rules! impl_executor {
    ($($connection:ty),*) => {$(
        impl Executor<DieselPostgres> for $connection {
            async fn execute_operation(
                &mut self,
                operation: &Operation,
            ) -> Result<Vec<Row>, DatabaseError> {
                run_statements(self, &operation.to_statements(Dialect::Postgres)).map_err(convert_error)
            }
        }
    )*};
}

impl_executor!(PgConnection, PooledConnection, DieselPostgresTransaction);

/// Runs `statements`, and returns the rows of the last one.
fn run_statements(
    connection: &mut PgConnection,
    statements: &[Statement],
) -> QueryResult<Vec<Row>> {
    let mut rows = Vec::new();
    for (index, statement) in statements.iter().enumerate() {
        let mut query = diesel::sql_query(statement.sql()).into_boxed::<Pg>();
        for parameter in statement.parameters() {
            query = match parameter {
                SqlValue::Null => query.bind::<Nullable<Text>, _>(None::<&str>),
                SqlValue::Integer(number) => query.bind::<BigInt, _>(number),
                SqlValue::Text(text) => query.bind::<Text, _>(text),
                SqlValue::Bytes(bytes) => query.bind::<Binary, _>(&bytes[..]),
            };
        }
        if index + 1 < statements.len() {
            query.execute(connection)?;
        } else {
            rows = query.load(connection)?;
        }
    }
    Ok(rows.into_iter().map(|DecodedRow(row)| row).collect())
}

/// A result row with any columns.
struct DecodedRow(Row);

impl QueryableByName<Pg> for DecodedRow {
    fn build<'a>(row: &impl NamedRow<'a, Pg>) -> deserialize::Result<Self> {
        let mut values = Vec::with_capacity(row.field_count());
        for index in 0..row.field_count() {
            let field = diesel::row::Row::get(row, index);
            values.push(match field.as_ref().and_then(|field| field.value()) {
                Some(raw) => SqlValue::from_postgres_binary(raw.get_oid().get(), raw.as_bytes())?,
                None => SqlValue::Null,
            });
        }
        Ok(Self(values))
    }
}

fn convert_error(error: Error) -> DatabaseError {
    let kind = match &error {
        Error::DatabaseError(_, response) => match response.sqlstate() {
            Some(sqlstate) => {
                return DatabaseError::from_sqlstate(sqlstate.as_str(), response.message());
            }
            // Only libpq's own errors, such as a lost connection, have no SQLSTATE.
            None => DatabaseErrorKind::Unavailable,
        },
        Error::BrokenTransactionManager => DatabaseErrorKind::Unavailable,
        _ => DatabaseErrorKind::Statement,
    };
    DatabaseError::new(kind, error.to_string())
}
