//! The client's side of a transaction.

use super::{MemoryDatabase, server::TransactionId};
use rabbitkit_core::{
    Commit, DatabaseError, Executor,
    driver::{Operation, Row},
};
use std::{
    fmt,
    ops::{Deref, DerefMut},
    task::Poll,
};

/// A transaction of a [`MemoryDatabase`], from `Outbox::begin`. It rolls back on drop, and may move
/// between threads.
#[derive(Debug)]
pub struct MemoryTransaction(MemoryConnection);

/// What a [`MemoryTransaction`] or an `InboxTransaction<MemoryDatabase>` dereferences to. It stores
/// a test's own values in the transaction. Any thread may use it.
pub struct MemoryConnection {
    database: MemoryDatabase,
    id: TransactionId,
}

impl MemoryTransaction {
    pub(super) fn begin(database: MemoryDatabase) -> Self {
        let id = database.0.server.lock().begin();
        Self(MemoryConnection { database, id })
    }
}

impl MemoryConnection {
    /// Appends `row` to the table of type `T`. [`MemoryDatabase::rows`] returns it once this
    /// transaction has committed.
    pub fn insert<T: Send + 'static>(&mut self, row: T) {
        self.database.0.server.lock().insert_user_row(self.id, Box::new(row));
    }

    /// Returns the committed values of type `T`, followed by those of this transaction.
    pub fn rows<T: Clone + 'static>(&self) -> Vec<T> {
        self.database.0.server.lock().list_user_rows(Some(self.id))
    }

    pub(super) async fn execute(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        let result =
            self.database.send_request(|server, now| server.execute(self.id, operation, now)).await;
        // Every error is a lost connection, which ends the transaction.
        result.inspect_err(|_| self.roll_back())
    }

    fn roll_back(&self) {
        // The test's values are dropped after the lock is released.
        drop(self.database.update_server(|server| server.end_transaction(self.id)));
    }
}

impl Executor<MemoryDatabase> for MemoryConnection {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        self.execute(operation).await
    }
}

impl Executor<MemoryDatabase> for MemoryTransaction {
    async fn execute_operation(
        &mut self,
        operation: &Operation,
    ) -> Result<Vec<Row>, DatabaseError> {
        self.execute(operation).await
    }
}

impl Commit<MemoryDatabase> for MemoryTransaction {
    async fn commit_transaction(self) -> Result<(), DatabaseError> {
        let MemoryConnection { database, id } = &self.0;
        let result = database.send_request(|server, _| Poll::Ready(server.commit(*id))).await;
        database.notify_relays();
        result
    }

    async fn rollback_transaction(self) -> Result<(), DatabaseError> {
        self.database.send_request(|server, _| Poll::Ready(server.check_open(self.id))).await
    }
}

impl Deref for MemoryTransaction {
    type Target = MemoryConnection;

    fn deref(&self) -> &MemoryConnection {
        &self.0
    }
}

impl DerefMut for MemoryTransaction {
    fn deref_mut(&mut self) -> &mut MemoryConnection {
        &mut self.0
    }
}

/// Does nothing after a commit, except wake the requests that wait for this transaction's locks.
impl Drop for MemoryConnection {
    fn drop(&mut self) {
        self.roll_back();
    }
}

impl fmt::Debug for MemoryConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryConnection").field("transaction_id", &self.id).finish_non_exhaustive()
    }
}
