//! A test broker with a blocking outbox.

use rabbitkit_core::{Blocking, Json, Outgoing, Queue, Router, StallCause, Status};
use rabbitkit_testkit::{MemoryDatabase, MemoryTransaction, TestBroker};
use std::time::Duration;

pub type Outbox = rabbitkit_core::Outbox<Blocking, MemoryDatabase>;
pub type InboxTransaction = rabbitkit_core::InboxTransaction<Blocking, MemoryDatabase>;

pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);

pub fn create_outbox() -> Outbox {
    Outbox::new(MemoryDatabase::new())
}

/// Returns a router that declares the queue `out`, and consumes nothing.
pub fn create_router() -> Router<Blocking> {
    Router::new().declare(Queue::quorum("out"))
}

pub fn start_broker(router: Router<Blocking>) -> (TestBroker, Outbox) {
    let outbox = create_outbox();
    (TestBroker::builder().outbox(outbox.clone()).start(router), outbox)
}

/// Returns a message for the queue `out`.
pub fn create_output(number: u32) -> Outgoing {
    Outgoing::new("", "out", Json(number))
}

/// Returns a message for the queue `in`, whose id is `number`.
pub fn create_input(number: u32) -> Outgoing {
    Outgoing::new("", "in", Json(number)).message_id(number.to_string())
}

pub fn run_transaction<T>(outbox: &Outbox, write: impl FnOnce(&mut MemoryTransaction) -> T) -> T {
    let mut transaction = outbox.begin().unwrap();
    let result = write(&mut transaction);
    outbox.commit(transaction).unwrap();
    result
}

pub fn commit_messages(outbox: &Outbox, messages: impl IntoIterator<Item = Outgoing>) {
    run_transaction(outbox, |transaction| outbox.enqueue_all(transaction, messages).unwrap());
}

pub fn list_stall_causes(status: &Status) -> Vec<StallCause> {
    status.snapshot().stalls().map(|stall| stall.cause).collect()
}
