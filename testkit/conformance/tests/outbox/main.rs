//! The outbox, the inbox and the scheduler, against PostgreSQL, PgBouncer, SQLite and RabbitMQ.
//!
//! A scenario takes a `Fixture`, and runs once for each SQL library that its macro lists.

mod adapters;
mod connections;
mod failover;
mod fixture;
mod inbox;
mod instance;
mod relay;
mod scheduler;
mod storage;

/// Runs each scenario with each of the listed libraries.
macro_rules! test_libraries {
    (@tests $scenario:ident [$($name:ident: $library:ident),*]) => {
        mod $scenario {$(
            #[test]
            #[ignore = "needs RabbitMQ and PostgreSQL"]
            fn $name() {
                let _runtime_guard = crate::adapters::RUNTIME.enter();
                super::$scenario(crate::fixture::Fixture::new(crate::instance::Library::$library));
            }
        )*}
    };
    ($libraries:tt $($scenario:ident),* $(,)?) => {
        $(crate::test_libraries!(@tests $scenario $libraries);)*
    };
}

macro_rules! test_all_libraries {
    ($($scenarios:tt)*) => {
        crate::test_libraries!(
            [sqlx: Sqlx, sqlite: Sqlite, tokio_postgres: TokioPostgres, postgres: Postgres, diesel: Diesel]
            $($scenarios)*
        );
    };
}

macro_rules! test_postgres_libraries {
    ($($scenarios:tt)*) => {
        crate::test_libraries!(
            [sqlx: Sqlx, tokio_postgres: TokioPostgres, postgres: Postgres, diesel: Diesel]
            $($scenarios)*
        );
    };
}

use {test_all_libraries, test_libraries, test_postgres_libraries};
