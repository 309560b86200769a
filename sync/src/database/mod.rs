//! The adapters for SQL libraries.

#[cfg(feature = "diesel")]
mod diesel_postgres;
mod operation_threads;
#[cfg(feature = "postgres")]
mod rust_postgres;

#[cfg(feature = "diesel")]
pub use diesel_postgres::{DieselPostgres, DieselPostgresTransaction};
#[cfg(feature = "postgres")]
pub use rust_postgres::{RustPostgres, RustPostgresTransaction};

use rabbitkit_core::{DatabaseError, DatabaseErrorKind};

fn convert_pool_error(error: r2d2::Error) -> DatabaseError {
    DatabaseError::new(DatabaseErrorKind::Unavailable, format!("cannot get a connection: {error}"))
}
