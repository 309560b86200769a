//! An order service with a transactional outbox, an inbox and a scheduled reminder. It runs on a
//! temporary SQLite file, or on the PostgreSQL database at `DATABASE_URL`.
//!
//! `testkit/with-rabbitmq cargo run --example order_service`
//!
//! `service.rs` is the application. It is compiled once for each database here; an application with
//! one database names that database's types directly.

#![expect(clippy::duplicate_mod, reason = "`service` is compiled for two databases")]

mod contracts;

#[path = "."]
mod postgres {
    use {rabbitkit_async::SqlxPostgres as Adapter, sqlx::PgPool as Pool};
    pub mod service;
}

#[path = "."]
mod sqlite {
    use {rabbitkit_async::SqlxSqlite as Adapter, sqlx::SqlitePool as Pool};
    pub mod service;
}

use sqlx::{PgPool, SqlitePool, sqlite::SqliteConnectOptions};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if let Ok(url) = std::env::var("DATABASE_URL") {
        return postgres::service::run_service(PgPool::connect(&url).await?).await;
    }
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("orders.db");
    let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    sqlite::service::run_service(SqlitePool::connect_with(options).await?).await
}
