//! The outbox on tokio's clock.

use crate::fixture::{DAY, SECOND, create_input, create_output};
use rabbitkit_core::{Async, InboxTransaction, Json, Outbox, Outgoing, Queue, Router};
use rabbitkit_testkit::{AsyncTestBroker, MemoryDatabase};

async fn apply_slowly(
    Json(number): Json<u32>,
    mut transaction: InboxTransaction<Async, MemoryDatabase>,
) -> Outgoing {
    transaction.insert(number);
    tokio::time::sleep(SECOND).await;
    create_output(number)
}

fn create_router() -> Router<Async> {
    Router::new().route(Queue::quorum("in"), apply_slowly).declare(Queue::quorum("out"))
}

#[tokio::test(start_paused = true)]
async fn inbox_and_scheduler_survive_a_crash() {
    let outbox = Outbox::<Async, MemoryDatabase>::new(MemoryDatabase::new());
    let mut broker = AsyncTestBroker::builder().outbox(outbox.clone()).start(create_router()).await;
    let mut transaction = outbox.begin().await.unwrap();
    let due_at = broker.wall_time() + 30 * DAY;
    outbox.schedule(&mut transaction, create_input(2), due_at).await.unwrap();
    outbox.commit(transaction).await.unwrap();

    broker.publish_all([1, 1].map(create_input)).await;
    broker.crash();
    broker.restart(create_router()).await.unwrap();
    broker.advance_until_idle().await;
    assert_eq!(broker.json::<u32>("out"), [1]);
    broker.advance(30 * DAY).await;
    broker.advance_until_idle().await;
    assert_eq!(broker.json::<u32>("out"), [1, 2]);
    assert_eq!(outbox.database().rows::<u32>(), [1, 2]);
    broker.stop().await.unwrap();
}
