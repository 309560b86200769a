//! An in-memory database for the outbox, the inbox and the scheduler.
//!
//! `server` has the transactions and their locks. It applies each operation to `outbox_table`,
//! `schedule_table`, `inbox_table` or `lease`. `transaction` is the client's side.

mod inbox_table;
mod lease;
mod outbox_table;
mod schedule_table;
mod server;
mod transaction;

pub use transaction::{MemoryConnection, MemoryTransaction};

use crate::{
    model::{Model, to_wall_time},
    simulation::Simulation,
};
use parking_lot::Mutex;
use rabbitkit_core::{
    Database, DatabaseError, DatabaseErrorKind, Dialect, Error, IntoDatabase,
    driver::{Operation, RelayTiming, Row, Runtime, Signals},
};
use server::{CommitFault, Server};
use std::{
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, SystemTime},
};

const LEASE_DURATION: Duration = Duration::from_secs(3);
/// The poll interval of a real database, which applies in chaos mode.
const CHAOS_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// In chaos mode, the longest delay of a request or a response, in microseconds.
const MAX_LATENCY_MICROS: u64 = 10_000;
/// In chaos mode, one in this many requests, and one in this many responses, is lost.
const LOSS_INTERVAL: u32 = 200;
/// Exceeds the longest backoff of a relay or a handler that waits for the database.
const MAX_BACKOFF: Duration = Duration::from_secs(6);

/// An in-memory database for an `Outbox`, on the virtual clock of the test broker that receives
/// that outbox through [`Builder::outbox`](crate::Builder::outbox). It needs no `migrate`.
///
/// Transactions behave as under PostgreSQL's read committed: an insert takes its id at once, a
/// write is visible from the commit, and a second writer of a row waits for the first.
///
/// Any thread may use it, and clones share the data.
#[doc(alias("mock", "fake"))]
#[derive(Clone)]
pub struct MemoryDatabase(Arc<Shared>);

struct Shared {
    /// Until a test broker starts, a private simulation whose clock is at the same start time.
    simulation: Mutex<Arc<Simulation>>,
    server: Mutex<Server>,
    signals: Arc<Signals>,
    chaos: Option<Mutex<fastrand::Rng>>,
}

impl MemoryDatabase {
    /// Creates an empty database. Requests take no time, and every commit wakes the relay.
    pub fn new() -> Self {
        Self::create(None)
    }

    /// Creates an empty database that injects faults, deterministically for a given `seed`. Each
    /// request takes up to 20 ms, 1% of them fail before or after they take effect, and the relay
    /// finds a plain commit by polling.
    pub fn with_chaos(seed: u64) -> Self {
        Self::create(Some(Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    fn create(chaos: Option<Mutex<fastrand::Rng>>) -> Self {
        // The seed differs from a test broker's, so that the two generate different message ids.
        let simulation = Mutex::new(Simulation::new(u64::MAX, None, Model::new()));
        Self(Arc::new(Shared {
            simulation,
            server: Mutex::default(),
            signals: Arc::default(),
            chaos,
        }))
    }

    /// Returns the committed values of type `T` from [`MemoryConnection::insert`], in commit order.
    pub fn rows<T: Clone + 'static>(&self) -> Vec<T> {
        self.0.server.lock().list_user_rows(None)
    }

    /// Rolls back every open transaction, and fails every request until
    /// [`end_outage`](Self::end_outage).
    pub fn begin_outage(&self) {
        self.update_server(Server::begin_outage);
    }

    /// Accepts requests again.
    pub fn end_outage(&self) {
        let now = self.get_simulation().elapsed();
        self.update_server(|server| {
            if std::mem::take(&mut server.is_unavailable) {
                server.recovered_at = Some(now);
            }
        });
        self.notify_relays();
    }

    /// Makes the next commit fail and roll back, as a deferred constraint would.
    pub fn reject_next_commit(&self) {
        self.0.server.lock().commit_faults.push_back(CommitFault::Reject);
    }

    /// Makes the next commit take effect and return an error, as a lost connection would.
    pub fn lose_next_commit_response(&self) {
        self.0.server.lock().commit_faults.push_back(CommitFault::LoseResponse);
    }

    /// Moves the database to the clock of `simulation`.
    pub(crate) fn attach(&self, simulation: &Arc<Simulation>) -> Result<(), Error> {
        if std::mem::replace(&mut self.0.server.lock().is_attached, true) {
            let text =
                "a `MemoryDatabase` serves one test broker; use `restart` or `start_instance`";
            return Err(Error::System(text.into()));
        }
        *self.0.simulation.lock() = simulation.clone();
        if self.0.chaos.is_none() {
            let shared = Arc::downgrade(&self.0);
            simulation.defer_relay_timers(move || Self(shared.upgrade()?).find_next_work());
        }
        Ok(())
    }

    /// Returns the virtual time from which a relay has something to do.
    fn find_next_work(&self) -> Option<Duration> {
        if self.is_recovering() {
            return Some(Duration::ZERO);
        }
        let due_at = self.0.server.lock().find_next_work()?;
        let millis = due_at.saturating_sub(to_millis(to_wall_time(Duration::ZERO)));
        Some(Duration::from_millis(millis.try_into().unwrap_or(0)))
    }

    /// Whether a running relay has rows to publish or to retry, or has yet to notice the end of an
    /// outage.
    pub(crate) fn has_relay_work(&self) -> bool {
        let is_recovering = self.is_recovering();
        let now = to_millis(self.get_simulation().wall_time());
        let server = self.0.server.lock();
        !server.is_unavailable && (is_recovering || server.has_due_messages(now))
    }

    /// Whether a backoff that began during the last outage may still be running.
    fn is_recovering(&self) -> bool {
        let elapsed = self.get_simulation().elapsed();
        self.0.server.lock().recovered_at.is_some_and(|at| elapsed < at + MAX_BACKOFF)
    }

    /// Whether a handler may be in a backoff after a failed request.
    pub(crate) fn has_failed_recently(&self) -> bool {
        let elapsed = self.get_simulation().elapsed();
        self.0.server.lock().failed_at.is_some_and(|at| elapsed < at + MAX_BACKOFF)
    }

    fn get_simulation(&self) -> Arc<Simulation> {
        self.0.simulation.lock().clone()
    }

    fn notify_relays(&self) {
        self.0.signals.notify_all();
    }

    /// Runs `update`, and wakes the requests that wait for a lock.
    fn update_server<T>(&self, update: impl FnOnce(&mut Server) -> T) -> T {
        let mut server = self.0.server.lock();
        let result = update(&mut server);
        let waiters = std::mem::take(&mut server.lock_waiters);
        drop(server);
        waiters.into_iter().for_each(Waker::wake);
        result
    }

    /// Sends a request. `handle` receives the time in milliseconds since the Unix epoch, and returns
    /// `Pending` while it waits for a lock.
    async fn send_request<T>(
        &self,
        mut handle: impl FnMut(&mut Server, i64) -> Poll<Result<T, DatabaseError>>,
    ) -> Result<T, DatabaseError> {
        let simulation = self.get_simulation();
        let exchange = async {
            self.inject_network_faults(&simulation).await?;
            let response = poll_fn(|cx| {
                // Reading the clock unwinds a killed process, which must not write.
                simulation.now();
                let mut server = self.0.server.lock();
                if server.is_unavailable {
                    return Poll::Ready(Err(create_unavailable_error("connection refused")));
                }
                let response = handle(&mut server, to_millis(simulation.wall_time()));
                if response.is_pending() {
                    server.lock_waiters.push(cx.waker().clone());
                }
                response
            });
            let response = response.await;
            self.inject_network_faults(&simulation).await.and(response)
        };
        exchange.await.inspect_err(|_| self.0.server.lock().failed_at = Some(simulation.elapsed()))
    }

    /// In chaos mode, delays or loses a request or a response.
    async fn inject_network_faults(&self, simulation: &Simulation) -> Result<(), DatabaseError> {
        let Some(chaos) = &self.0.chaos else { return Ok(()) };
        let latency = Duration::from_micros(chaos.lock().u64(..=MAX_LATENCY_MICROS));
        simulation.sleep_until(simulation.now() + latency).await;
        let is_lost = chaos.lock().u32(..LOSS_INTERVAL) == 0;
        if is_lost { Err(create_unavailable_error("connection reset")) } else { Ok(()) }
    }
}

fn create_unavailable_error(cause: &str) -> DatabaseError {
    DatabaseError::new(DatabaseErrorKind::Unavailable, cause)
}

fn to_millis(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

impl Database for MemoryDatabase {
    type Transaction = MemoryTransaction;

    const DIALECT: Dialect = Dialect::Postgres;

    fn runtime(&self) -> Arc<dyn Runtime> {
        self.get_simulation()
    }

    async fn execute(&self, operation: Operation) -> Result<Vec<Row>, DatabaseError> {
        self.send_request(|server, now| server.execute_autocommit(&operation, now)).await
    }

    async fn begin(
        &self,
        first: Option<&Operation>,
    ) -> Result<(MemoryTransaction, Vec<Row>), DatabaseError> {
        let mut transaction = MemoryTransaction::begin(self.clone());
        let rows = match first {
            Some(operation) => transaction.execute(operation).await?,
            None => self.send_request(|_, _| Poll::Ready(Ok(Vec::new()))).await?,
        };
        Ok((transaction, rows))
    }

    fn timing(&self) -> RelayTiming {
        let poll_interval =
            if self.0.chaos.is_some() { CHAOS_POLL_INTERVAL } else { LEASE_DURATION };
        RelayTiming { lease_duration: LEASE_DURATION, poll_interval }
    }

    fn create_signals(&self) -> Arc<Signals> {
        if self.0.chaos.is_some() { Arc::default() } else { self.0.signals.clone() }
    }
}

impl IntoDatabase<Self> for MemoryDatabase {
    fn into_database(self) -> Self {
        self
    }
}

impl Default for MemoryDatabase {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryDatabase").finish_non_exhaustive()
    }
}
