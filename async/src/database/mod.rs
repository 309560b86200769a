//! The adapters for SQL libraries.

#[cfg(any(feature = "sqlite", feature = "sqlx"))]
mod sqlx_error;
#[cfg(feature = "sqlx")]
mod sqlx_postgres;
#[cfg(feature = "sqlite")]
mod sqlx_sqlite;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

#[cfg(feature = "tokio-postgres")]
pub use self::tokio_postgres::{TokioPostgres, TokioPostgresClient, TokioPostgresTransaction};
#[cfg(feature = "sqlx")]
pub use sqlx_postgres::{SqlxPostgres, SqlxPostgresTransaction};
#[cfg(feature = "sqlite")]
pub use sqlx_sqlite::{SqlxSqlite, SqlxSqliteTransaction};
