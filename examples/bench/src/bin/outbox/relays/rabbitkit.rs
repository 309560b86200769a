//! rabbitkit's outbox with default settings, on each database library.

use super::{POOL_SIZE, Relay};
use crate::run::{RUNTIME, Run, run_task};
use anyhow::{Context, Result};
use diesel::{PgConnection, r2d2::ConnectionManager};
use postgres::NoTls;
use r2d2_postgres::PostgresConnectionManager;
use rabbitkit_core::Database;
use sqlx::{
    PgPool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use std::time::Instant;

pub async fn connect_sqlx(run: &Run) -> Result<PgPool> {
    let options = PgPoolOptions::new().max_connections(POOL_SIZE).min_connections(POOL_SIZE);
    Ok(options.test_before_acquire(false).connect(&run.database_url).await?)
}

pub fn connect_postgres(run: &Run) -> Result<r2d2::Pool<PostgresConnectionManager<NoTls>>> {
    build_r2d2_pool(PostgresConnectionManager::new(run.database_url.parse()?, NoTls))
}

fn build_r2d2_pool<M: r2d2::ManageConnection>(manager: M) -> Result<r2d2::Pool<M>> {
    Ok(r2d2::Pool::builder().max_size(POOL_SIZE).test_on_check_out(false).build(manager)?)
}

pub fn open_sqlx(run: &'static Run) -> Result<Box<dyn Relay>> {
    AsyncRelay::open(run, async { Ok(rabbitkit_async::Outbox::new(connect_sqlx(run).await?)) })
}

pub fn open_tokio_postgres(run: &'static Run) -> Result<Box<dyn Relay>> {
    AsyncRelay::open(run, async {
        let manager = deadpool_postgres::Manager::new(run.database_url.parse()?, NoTls);
        let pool =
            deadpool_postgres::Pool::builder(manager).max_size(POOL_SIZE as usize).build()?;
        // Opens the connections in advance, as the other pools do.
        futures_util::future::try_join_all((0..POOL_SIZE).map(|_| pool.get())).await?;
        Ok(rabbitkit_async::Outbox::new(pool))
    })
}

pub fn open_sqlite(run: &'static Run) -> Result<Box<dyn Relay>> {
    AsyncRelay::open(run, async {
        let options = SqliteConnectOptions::new()
            .filename(&run.sqlite_path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let pool = SqlitePoolOptions::new().max_connections(POOL_SIZE).test_before_acquire(false);
        Ok(rabbitkit_async::Outbox::new(pool.connect_with(options).await?))
    })
}

pub fn open_postgres(run: &'static Run) -> Result<Box<dyn Relay>> {
    SyncRelay::open(run, rabbitkit_sync::Outbox::new(connect_postgres(run)?))
}

pub fn open_diesel(run: &'static Run) -> Result<Box<dyn Relay>> {
    let pool = build_r2d2_pool(ConnectionManager::<PgConnection>::new(&run.database_url))?;
    SyncRelay::open(run, rabbitkit_sync::Outbox::new(pool))
}

struct AsyncRelay<D: Database> {
    run: &'static Run,
    outbox: rabbitkit_async::Outbox<D>,
    publisher: rabbitkit_async::Publisher,
    relay: Option<rabbitkit_async::Relay>,
}

impl<D: Database> AsyncRelay<D> {
    fn open(
        run: &'static Run,
        open_outbox: impl Future<Output = Result<rabbitkit_async::Outbox<D>>>,
    ) -> Result<Box<dyn Relay>> {
        let outbox = RUNTIME.block_on(open_outbox)?;
        let publisher =
            RUNTIME.block_on(rabbitkit_async::Publisher::connect(run.build_config()?))?;
        Ok(Box::new(Self { run, outbox, publisher, relay: None }))
    }
}

impl<D: Database> Relay for AsyncRelay<D> {
    fn store_backlog(&self) -> Result<()> {
        let Self { run, outbox, .. } = self;
        RUNTIME.block_on(async {
            outbox.migrate().await?;
            for ids in run.split_backlog() {
                let mut transaction = outbox.begin().await?;
                outbox.enqueue_all(&mut transaction, ids.map(|id| run.build_message(id))).await?;
                outbox.commit(transaction).await?;
            }
            Ok(())
        })
    }

    fn start(&mut self) -> Result<()> {
        let _context = RUNTIME.enter();
        self.relay = Some(self.publisher.start_relay(&self.outbox));
        Ok(())
    }

    fn commit_order(&self, id: u64) -> Result<Instant> {
        let outbox = self.outbox.clone();
        let message = self.run.build_message(id);
        run_task(async move {
            let mut transaction = outbox.begin().await?;
            outbox.enqueue(&mut transaction, message).await?;
            let started_at = Instant::now();
            outbox.commit(transaction).await?;
            Ok(started_at)
        })
    }

    fn count_unsent(&self) -> Result<u64> {
        Ok(RUNTIME.block_on(self.outbox.count_backlog())?.message_count)
    }

    fn stop(self: Box<Self>) -> Result<()> {
        RUNTIME.block_on(async move {
            let this = *self;
            this.relay.context("the relay is stopped")?.stop().await;
            Ok(this.publisher.close().await?)
        })
    }
}

struct SyncRelay<D: Database> {
    run: &'static Run,
    outbox: rabbitkit_sync::Outbox<D>,
    publisher: rabbitkit_sync::Publisher,
    relay: Option<rabbitkit_sync::Relay>,
}

impl<D: Database> SyncRelay<D> {
    fn open(run: &'static Run, outbox: rabbitkit_sync::Outbox<D>) -> Result<Box<dyn Relay>> {
        let publisher = rabbitkit_sync::Publisher::connect(run.build_config()?)?;
        Ok(Box::new(Self { run, outbox, publisher, relay: None }))
    }
}

impl<D: Database> Relay for SyncRelay<D> {
    fn store_backlog(&self) -> Result<()> {
        let Self { run, outbox, .. } = self;
        outbox.migrate()?;
        for ids in run.split_backlog() {
            let mut transaction = outbox.begin()?;
            outbox.enqueue_all(&mut transaction, ids.map(|id| run.build_message(id)))?;
            outbox.commit(transaction)?;
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        self.relay = Some(self.publisher.start_relay(&self.outbox));
        Ok(())
    }

    fn commit_order(&self, id: u64) -> Result<Instant> {
        let mut transaction = self.outbox.begin()?;
        self.outbox.enqueue(&mut transaction, self.run.build_message(id))?;
        let started_at = Instant::now();
        self.outbox.commit(transaction)?;
        Ok(started_at)
    }

    fn count_unsent(&self) -> Result<u64> {
        Ok(self.outbox.count_backlog()?.message_count)
    }

    fn stop(self: Box<Self>) -> Result<()> {
        self.relay.context("the relay is stopped")?.stop();
        Ok(self.publisher.close()?)
    }
}
