//! Each outbox behind one blocking interface.

#[cfg(feature = "outbox-peers")]
mod lapin_publisher;
#[cfg(feature = "outbox-peers")]
mod modkit;
#[cfg(feature = "outbox-peers")]
mod outbox_core;
pub mod rabbitkit;

use crate::{
    plan::{Contender, get_name},
    run::Run,
};
use anyhow::{Result, bail};
use std::time::Instant;

/// The size of every contender's connection pool. No pool tests a connection on checkout.
pub const POOL_SIZE: u32 = 16;

/// An outbox that is connected to the database and to the broker.
pub trait Relay: Sync {
    /// Creates the tables, and commits the workload's backlog without publishing it.
    fn store_backlog(&self) -> Result<()>;

    /// Starts publishing.
    fn start(&mut self) -> Result<()>;

    /// Enqueues order `id` in a new transaction, and returns the time at which the commit started.
    fn commit_order(&self, id: u64) -> Result<Instant>;

    /// Returns the number of messages that the database does not yet record as sent.
    fn count_unsent(&self) -> Result<u64>;

    fn stop(self: Box<Self>) -> Result<()>;
}

pub fn open_relay(run: &'static Run) -> Result<Box<dyn Relay>> {
    match run.case.contender {
        Contender::Sqlx => rabbitkit::open_sqlx(run),
        Contender::TokioPostgres => rabbitkit::open_tokio_postgres(run),
        Contender::Sqlite => rabbitkit::open_sqlite(run),
        Contender::Postgres => rabbitkit::open_postgres(run),
        Contender::Diesel => rabbitkit::open_diesel(run),
        #[cfg(feature = "outbox-peers")]
        Contender::Modkit => modkit::open_relay(run),
        #[cfg(feature = "outbox-peers")]
        Contender::OutboxCore => outbox_core::open_relay(run),
        contender => bail!("{} has no relay", get_name(&contender)),
    }
}
