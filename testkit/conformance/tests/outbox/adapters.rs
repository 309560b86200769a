//! What differs between the SQL libraries: pools, transactions and queries, as users write them.

use crate::instance::{Ending, PoolSettings, Session, Work};
use diesel::{
    Connection as _, PgConnection,
    connection::{CacheSize, SimpleConnection},
    r2d2::{ConnectionManager, CustomizeConnection},
};
use r2d2_postgres::PostgresConnectionManager;
use rabbitkit_async::{SqlxPostgres, SqlxSqlite, TokioPostgres};
use rabbitkit_core::{
    Async, Blocking, Database, InboxTransaction, IntoDatabase, Outbox, OutboxError, Outcome,
};
use rabbitkit_sync::{DieselPostgres, RustPostgres};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use sqlx::{AssertSqlSafe, Connection as _, pool::PoolOptions};
use std::sync::LazyLock;
use tokio::runtime::Runtime;
use tokio_postgres_rustls::MakeRustlsConnect;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

type Inbox<D> = InboxTransaction<<D as Adapter>::Mode, D>;

pub trait Adapter: Database {
    type Mode: 'static;
    type Pool: IntoDatabase<Self> + Clone + Send + Sync;

    fn create_pool(settings: &PoolSettings) -> Self::Pool;

    /// Runs `work` in one of the library's own transactions.
    fn run_transaction(
        pool: &Self::Pool,
        outbox: &Outbox<Self::Mode, Self>,
        work: Work<'_>,
    ) -> Result<(), OutboxError>;

    fn run_sql(transaction: &mut Inbox<Self>, sql: String) -> impl Future<Output = Outcome> + Send;

    /// Runs `sql` in a nested transaction, and ends that with `ending`.
    fn run_nested(
        transaction: &mut Inbox<Self>,
        sql: String,
        ending: Ending,
    ) -> impl Future<Output = Outcome> + Send {
        let end = if ending == Ending::Commit { "RELEASE" } else { "ROLLBACK TO" };
        Self::run_sql(transaction, format!("SAVEPOINT nested; {sql}; {end} nested"))
    }
}

/// Returns the URL for a library that reads the CA certificate from it.
fn format_verifying_url(settings: &PoolSettings) -> String {
    match &settings.ca_certificate {
        _ if settings.url.starts_with("sqlite") => settings.url.clone(),
        Some(path) => {
            format!("{}?sslmode=verify-full&sslrootcert={}", settings.url, path.display())
        }
        None => format!("{}?sslmode=disable", settings.url),
    }
}

/// Returns the connection string and the TLS connector for tokio-postgres and `postgres`.
fn create_connector(settings: &PoolSettings) -> (String, MakeRustlsConnect) {
    let mut roots = rustls::RootCertStore::empty();
    let mut mode = "disable";
    if let Some(path) = &settings.ca_certificate {
        roots.add(CertificateDer::from_pem_file(path).unwrap()).unwrap();
        mode = "require";
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (format!("{}?sslmode={mode}", settings.url), MakeRustlsConnect::new(config))
}

macro_rules! impl_sqlx_adapter {
    ($adapter:ty, $database:ty) => {
        impl Adapter for $adapter {
            type Mode = Async;
            type Pool = sqlx::Pool<$database>;

            fn create_pool(settings: &PoolSettings) -> Self::Pool {
                let options = PoolOptions::new()
                    .max_connections(settings.size)
                    .acquire_timeout(settings.timeout);
                options.connect_lazy(&format_verifying_url(settings)).unwrap()
            }

            fn run_transaction(
                pool: &Self::Pool,
                outbox: &Outbox<Async, Self>,
                work: Work<'_>,
            ) -> Result<(), OutboxError> {
                let mut transaction = block_on(pool.begin()).unwrap();
                let ending = work(&mut Session {
                    outbox,
                    transaction: &mut transaction,
                    run_sql: |transaction, sql| {
                        block_on(sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **transaction))
                            .is_ok()
                    },
                });
                match ending {
                    Ending::Commit => block_on(outbox.commit(transaction))?,
                    Ending::PlainCommit => block_on(transaction.commit()).unwrap(),
                    Ending::Rollback => block_on(transaction.rollback()).unwrap(),
                }
                Ok(())
            }

            async fn run_sql(transaction: &mut Inbox<Self>, sql: String) -> Outcome {
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **transaction).await?;
                Ok(())
            }

            async fn run_nested(
                transaction: &mut Inbox<Self>,
                sql: String,
                ending: Ending,
            ) -> Outcome {
                let mut nested = transaction.begin().await?;
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *nested).await?;
                if ending == Ending::Commit {
                    nested.commit().await?;
                }
                Ok(())
            }
        }
    };
}

impl_sqlx_adapter!(SqlxPostgres, sqlx::Postgres);
impl_sqlx_adapter!(SqlxSqlite, sqlx::Sqlite);

impl Adapter for TokioPostgres {
    type Mode = Async;
    type Pool = deadpool_postgres::Pool;

    fn create_pool(settings: &PoolSettings) -> Self::Pool {
        let (url, connector) = create_connector(settings);
        let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), connector);
        deadpool_postgres::Pool::builder(manager).max_size(settings.size as usize).build().unwrap()
    }

    fn run_transaction(
        pool: &Self::Pool,
        outbox: &Outbox<Async, Self>,
        work: Work<'_>,
    ) -> Result<(), OutboxError> {
        let mut client = block_on(pool.get()).unwrap();
        let mut transaction = block_on(client.transaction()).unwrap();
        let ending = work(&mut Session {
            outbox,
            transaction: &mut transaction,
            run_sql: |transaction, sql| block_on(transaction.batch_execute(sql)).is_ok(),
        });
        match ending {
            Ending::Commit => block_on(outbox.commit(transaction))?,
            Ending::PlainCommit => block_on(transaction.commit()).unwrap(),
            Ending::Rollback => block_on(transaction.rollback()).unwrap(),
        }
        Ok(())
    }

    async fn run_sql(transaction: &mut Inbox<Self>, sql: String) -> Outcome {
        Ok(transaction.batch_execute(&sql).await?)
    }
}

impl Adapter for RustPostgres {
    type Mode = Blocking;
    type Pool = r2d2::Pool<PostgresConnectionManager<MakeRustlsConnect>>;

    fn create_pool(settings: &PoolSettings) -> Self::Pool {
        let (url, connector) = create_connector(settings);
        let manager = PostgresConnectionManager::new(url.parse().unwrap(), connector);
        create_r2d2_builder(settings).build_unchecked(manager)
    }

    fn run_transaction(
        pool: &Self::Pool,
        outbox: &Outbox<Blocking, Self>,
        work: Work<'_>,
    ) -> Result<(), OutboxError> {
        let mut client = pool.get().unwrap();
        let mut transaction = client.transaction().unwrap();
        let ending = work(&mut Session {
            outbox,
            transaction: &mut transaction,
            run_sql: |transaction, sql| transaction.batch_execute(sql).is_ok(),
        });
        match ending {
            Ending::Commit => outbox.commit(transaction)?,
            Ending::PlainCommit => transaction.commit().unwrap(),
            Ending::Rollback => transaction.rollback().unwrap(),
        }
        Ok(())
    }

    async fn run_sql(transaction: &mut Inbox<Self>, sql: String) -> Outcome {
        Ok(transaction.batch_execute(&sql)?)
    }
}

fn create_r2d2_builder<M: r2d2::ManageConnection>(settings: &PoolSettings) -> r2d2::Builder<M> {
    r2d2::Pool::builder()
        .max_size(settings.size)
        .min_idle(Some(0))
        .connection_timeout(settings.timeout)
}

/// diesel's own checkout test is a named statement, which PgBouncer does not support.
#[derive(Debug)]
struct DisableStatementCache;

impl CustomizeConnection<PgConnection, diesel::r2d2::Error> for DisableStatementCache {
    fn on_acquire(&self, connection: &mut PgConnection) -> Result<(), diesel::r2d2::Error> {
        connection.set_prepared_statement_cache_size(CacheSize::Disabled);
        Ok(())
    }
}

impl Adapter for DieselPostgres {
    type Mode = Blocking;
    type Pool = r2d2::Pool<ConnectionManager<PgConnection>>;

    fn create_pool(settings: &PoolSettings) -> Self::Pool {
        create_r2d2_builder(settings)
            .connection_customizer(Box::new(DisableStatementCache))
            .build_unchecked(ConnectionManager::new(format_verifying_url(settings)))
    }

    fn run_transaction(
        pool: &Self::Pool,
        outbox: &Outbox<Blocking, Self>,
        work: Work<'_>,
    ) -> Result<(), OutboxError> {
        let result = pool.get().unwrap().transaction(|connection| {
            let mut session = Session {
                outbox,
                transaction: connection,
                run_sql: |connection, sql| connection.batch_execute(sql).is_ok(),
            };
            match work(&mut session) {
                Ending::Rollback => Err(diesel::result::Error::RollbackTransaction),
                ending => Ok(ending),
            }
        });
        match result {
            Ok(Ending::Commit) => outbox.wake_relay(),
            Ok(_) | Err(diesel::result::Error::RollbackTransaction) => {}
            Err(error) => panic!("the transaction failed: {error}"),
        }
        Ok(())
    }

    async fn run_sql(transaction: &mut Inbox<Self>, sql: String) -> Outcome {
        Ok(transaction.batch_execute(&sql)?)
    }

    async fn run_nested(transaction: &mut Inbox<Self>, sql: String, ending: Ending) -> Outcome {
        let result = transaction.transaction(|nested| {
            nested.batch_execute(&sql)?;
            (ending == Ending::Commit)
                .then_some(())
                .ok_or(diesel::result::Error::RollbackTransaction)
        });
        match result {
            Err(diesel::result::Error::RollbackTransaction) => Ok(()),
            result => Ok(result?),
        }
    }
}
