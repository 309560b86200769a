//! The inbox measurement. For each message, every contender records its id, decodes its JSON and
//! inserts a payment in one transaction, and acks after the commit.

use crate::{
    plan::{Contender, get_name},
    queue::{QUEUE, QueueObserver},
    relays::rabbitkit::{connect_postgres, connect_sqlx},
    run::{Order, RUNTIME, Run, Sample, run_task},
};
use anyhow::{Context, Result, bail, ensure};
use cpu_time::ProcessTime;
use futures_util::StreamExt;
use lapin::{Connection, ConnectionProperties, message::Delivery};
use postgres::{Client, NoTls, types::Type};
use rabbitkit_async::{AsyncBroker, SqlxPostgres};
use rabbitkit_core::{Batching, Handle, Json, Outcome, Queue, Router};
use rabbitkit_sync::{RustPostgres, SyncBroker};
use sqlx::PgPool;
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};
use tokio::{sync::Semaphore, task::JoinSet};

/// The number of transactions that every contender may have open at once.
const CONCURRENCY: usize = 8;
const HAND_WRITTEN_PREFETCH: u16 = 256;
const BATCH_WAIT: Duration = Duration::from_millis(5);

const SCHEMA: &str = "
    CREATE TABLE payments (order_id bigint NOT NULL);
    CREATE TABLE hand_written_inbox (
        queue text,
        message_id text,
        received_at timestamptz NOT NULL DEFAULT now(),
        PRIMARY KEY (queue, message_id)
    )";
const INSERT_PAYMENT: &str = "INSERT INTO payments VALUES ($1)";
const INSERT_PAYMENTS: &str = "INSERT INTO payments SELECT unnest($1::bigint[])";

/// Times a run from the subscription until the last message's transaction has committed.
struct Progress {
    message_count: u64,
    completed_count: AtomicU64,
    started_at: OnceLock<(Instant, ProcessTime)>,
    elapsed: OnceLock<(Duration, Duration)>,
    broker: OnceLock<Handle>,
}

impl Progress {
    fn start_clock(&self) -> &(Instant, ProcessTime) {
        self.started_at.get_or_init(|| (Instant::now(), ProcessTime::now()))
    }

    /// Returns whether this was the last message.
    fn record_completion(&self) -> bool {
        let (started_at, cpu_started_at) = self.start_clock();
        let is_last =
            self.completed_count.fetch_add(1, Ordering::Relaxed) + 1 == self.message_count;
        if is_last {
            self.elapsed.get_or_init(|| (started_at.elapsed(), cpu_started_at.elapsed()));
        }
        is_last
    }

    /// Returns a router that stops `self.broker` after the last message.
    fn build_router<M: 'static>(&'static self) -> Router<M> {
        Router::new().observe(|_| {
            if self.record_completion() {
                self.broker.wait().stop();
            }
        })
    }
}

pub fn prepare(run: &'static Run) -> Result<()> {
    rabbitkit_sync::Outbox::new(connect_postgres(run)?).migrate()?;
    Client::connect(&run.database_url, NoTls)?.batch_execute(SCHEMA)?;
    let publisher = rabbitkit_sync::Publisher::connect(run.build_config()?)?;
    let messages = (0..run.case.workload.backlog_count).map(|id| run.build_message(id));
    publisher.publish_all(messages).into_iter().collect::<Result<(), _>>()?;
    Ok(publisher.close()?)
}

pub fn measure(run: &'static Run) -> Result<Sample> {
    let message_count = run.case.workload.backlog_count;
    let progress: &Progress = Box::leak(Box::new(Progress {
        message_count,
        completed_count: AtomicU64::new(0),
        started_at: OnceLock::new(),
        elapsed: OnceLock::new(),
        broker: OnceLock::new(),
    }));
    let queue = Queue::quorum(QUEUE).concurrency(CONCURRENCY);
    let batching = Batching::new(run.sizes.inbox_batch, BATCH_WAIT);
    match run.case.contender {
        Contender::HandWritten => run_task(consume_by_hand(run, progress)),
        Contender::Sqlx => {
            run_async_broker(run, progress, progress.build_router().route(queue, pay_with_sqlx))
        }
        Contender::SqlxBatch => {
            let router = progress.build_router().route_batch(queue, batching, pay_batch_with_sqlx);
            run_async_broker(run, progress, router)
        }
        Contender::Postgres => {
            run_sync_broker(run, progress, progress.build_router().route(queue, pay_with_postgres))
        }
        Contender::PostgresBatch => {
            let router =
                progress.build_router().route_batch(queue, batching, pay_batch_with_postgres);
            run_sync_broker(run, progress, router)
        }
        contender => bail!("{} has no inbox", get_name(&contender)),
    }?;
    verify_effects(run)?;
    let (elapsed, cpu) = *progress.elapsed.get().context("the consumer stopped early")?;
    let mut sample = Sample::default();
    sample.record_throughput(message_count, elapsed, cpu);
    Ok(sample)
}

/// Fails unless each message has one payment and one inbox row, and the queue is empty.
fn verify_effects(run: &Run) -> Result<()> {
    let sql = "SELECT count(*), count(DISTINCT order_id),
        (SELECT count(*) FROM rabbitkit_inbox) + (SELECT count(*) FROM hand_written_inbox)
        FROM payments";
    let row = Client::connect(&run.database_url, NoTls)?.query_one(sql, &[])?;
    let row_counts = [0, 1, 2].map(|index| row.get::<_, i64>(index) as u64);
    let expected_count = run.case.workload.backlog_count;
    ensure!(
        row_counts == [expected_count; 3],
        "payments, paid orders and inbox rows number {row_counts:?}, expected {expected_count} each"
    );
    let observer = QueueObserver::connect(run)?;
    observer.verify_depth(0)?;
    observer.close()
}

fn run_async_broker(
    run: &'static Run,
    progress: &'static Progress,
    router: rabbitkit_async::Router,
) -> Result<()> {
    RUNTIME.block_on(async {
        let outbox = rabbitkit_async::Outbox::new(connect_sqlx(run).await?);
        let broker = AsyncBroker::builder(run.build_config()?).outbox(outbox).start(router).await?;
        progress.start_clock();
        progress.broker.get_or_init(|| broker.handle());
        Ok(broker.run().await?)
    })
}

fn run_sync_broker(run: &Run, progress: &Progress, router: rabbitkit_sync::Router) -> Result<()> {
    let outbox = rabbitkit_sync::Outbox::new(connect_postgres(run)?);
    let broker = SyncBroker::builder(run.build_config()?).outbox(outbox).start(router)?;
    progress.start_clock();
    progress.broker.get_or_init(|| broker.handle());
    Ok(broker.run()?)
}

fn collect_ids(orders: &[Json<Order>]) -> Vec<i64> {
    orders.iter().map(|Json(order)| order.id as i64).collect()
}

async fn pay_with_sqlx(
    Json(order): Json<Order>,
    mut transaction: rabbitkit_async::InboxTransaction<SqlxPostgres>,
) -> Outcome {
    sqlx::query(INSERT_PAYMENT).bind(order.id as i64).execute(&mut *transaction).await?;
    Ok(())
}

async fn pay_batch_with_sqlx(
    orders: Vec<Json<Order>>,
    mut transaction: rabbitkit_async::InboxTransaction<SqlxPostgres>,
) -> Outcome {
    sqlx::query(INSERT_PAYMENTS).bind(collect_ids(&orders)).execute(&mut *transaction).await?;
    Ok(())
}

fn pay_with_postgres(
    Json(order): Json<Order>,
    mut transaction: rabbitkit_sync::InboxTransaction<RustPostgres>,
) -> Outcome {
    // With the parameter types stated, a statement takes one round trip, as sqlx's cached one does.
    transaction.query_typed(INSERT_PAYMENT, &[(&(order.id as i64), Type::INT8)])?;
    Ok(())
}

fn pay_batch_with_postgres(
    orders: Vec<Json<Order>>,
    mut transaction: rabbitkit_sync::InboxTransaction<RustPostgres>,
) -> Outcome {
    transaction.query_typed(INSERT_PAYMENTS, &[(&collect_ids(&orders), Type::INT8_ARRAY)])?;
    Ok(())
}

/// Handles each delivery on its own task. An ack does not delay the next transaction.
async fn consume_by_hand(run: &'static Run, progress: &'static Progress) -> Result<()> {
    let pool = connect_sqlx(run).await?;
    let connection = Connection::connect(&run.amqp_url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(HAND_WRITTEN_PREFETCH, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default())
        .await?;
    progress.start_clock();

    let permits = Arc::new(Semaphore::new(CONCURRENCY));
    let mut tasks = JoinSet::new();
    for _ in 0..progress.message_count {
        let delivery = deliveries.next().await.context("the consumer ended")??;
        let permit = Arc::clone(&permits).acquire_owned().await?;
        let pool = pool.clone();
        tasks.spawn(async move {
            apply_once(&pool, &delivery).await?;
            drop(permit);
            progress.record_completion();
            delivery.ack(Default::default()).await?;
            anyhow::Ok(())
        });
        while let Some(result) = tasks.try_join_next() {
            result??;
        }
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    // Closing without a cancel loses acks that the quorum queue has not yet applied.
    channel.basic_cancel(deliveries.tag(), Default::default()).await?;
    Ok(connection.close(200, "done".into()).await?)
}

async fn apply_once(pool: &PgPool, delivery: &Delivery) -> Result<()> {
    let message_id = delivery.properties.message_id().as_ref().context("no message id")?;
    let order: Order = serde_json::from_slice(&delivery.data)?;
    let mut transaction = pool.begin().await?;
    let record_id =
        sqlx::query("INSERT INTO hand_written_inbox VALUES ($1, $2) ON CONFLICT DO NOTHING");
    let recorded =
        record_id.bind(QUEUE).bind(message_id.as_str()).execute(&mut *transaction).await?;
    if recorded.rows_affected() == 1 {
        sqlx::query(INSERT_PAYMENT).bind(order.id as i64).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}
