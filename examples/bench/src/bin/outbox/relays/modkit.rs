//! cf-modkit-db, with large batches, no pacing, and a handler that overlaps a batch's confirms.

use super::{POOL_SIZE, Relay, lapin_publisher::LapinPublisher};
use crate::run::{Run, run_task};
use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use modkit_db::{
    ConnectOpts, Db, connect_db,
    migration_runner::run_migrations_for_testing,
    outbox::{
        Batch, EnqueueMessage, HandlerResult, LeasedHandler, Outbox, OutboxHandle, OutboxProfile,
        Partitions, WorkerTuning, outbox_migrations,
    },
};
use postgres::{Client, NoTls};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const OUTBOX_QUEUE: &str = "orders";
const PAYLOAD_TYPE: &str = "application/json";
/// An enqueue notifies the sequencer before the commit. If the sequencer looks too early, the row
/// waits for the next enqueue or for the reconciler, which by default runs once a minute.
const RECONCILER_INTERVAL: Duration = Duration::from_millis(100);

struct ModkitRelay {
    run: &'static Run,
    database: Db,
    publisher: LapinPublisher,
    handle: Option<OutboxHandle>,
}

pub fn open_relay(run: &'static Run) -> Result<Box<dyn Relay>> {
    let relay = run_task(async move {
        let pool_size = Some(POOL_SIZE);
        let options =
            ConnectOpts { max_conns: pool_size, min_conns: pool_size, ..ConnectOpts::default() };
        let database = connect_db(&run.database_url, options).await?;
        Ok(ModkitRelay {
            run,
            database,
            publisher: LapinPublisher::connect(run).await?,
            handle: None,
        })
    })?;
    Ok(Box::new(relay))
}

#[async_trait]
impl LeasedHandler for LapinPublisher {
    async fn handle(&self, batch: &mut Batch<'_>) -> HandlerResult {
        let message_count = batch.len();
        let mut publishes = Vec::with_capacity(message_count);
        for message in batch.next_chunk(message_count) {
            let message_id = format!("{:016x}{:016x}", message.partition_id, message.seq);
            publishes.push(self.publish_body(message_id, &message.payload));
        }
        if let Err(error) = try_join_all(publishes).await {
            return HandlerResult::Retry { reason: error.to_string() };
        }
        batch.ack_chunk(message_count as u32);
        HandlerResult::Success
    }
}

fn remove_pacing(tuning: WorkerTuning) -> WorkerTuning {
    tuning.min_interval(Duration::ZERO).active_interval(Duration::ZERO)
}

fn choose_partition(run: &Run, id: u64) -> u32 {
    (id % u64::from(run.sizes.modkit_partitions)) as u32
}

impl Relay for ModkitRelay {
    fn store_backlog(&self) -> Result<()> {
        let run = self.run;
        let database = self.database.clone();
        run_task(async move {
            run_migrations_for_testing(&database, outbox_migrations()).await?;
            // Only `start` creates an `Outbox`, and its workers must not touch the backlog yet.
            let handle = Outbox::builder(database.clone()).start().await?;
            let outbox = Arc::clone(handle.outbox());
            handle.stop().await;
            outbox.register_queue(&database, OUTBOX_QUEUE, run.sizes.modkit_partitions).await?;
            for ids in run.split_backlog() {
                let messages = Vec::from_iter(ids.map(|id| EnqueueMessage {
                    partition: choose_partition(run, id),
                    payload: run.build_order(id).encode(),
                    payload_type: PAYLOAD_TYPE,
                }));
                outbox.enqueue_batch(&database.conn()?, OUTBOX_QUEUE, &messages).await?;
            }
            Ok(())
        })
    }

    fn start(&mut self) -> Result<()> {
        let sizes = &self.run.sizes;
        let profile = OutboxProfile::high_throughput();
        let builder = Outbox::builder(self.database.clone())
            .processors(sizes.modkit_partitions.into())
            .processor_tuning(remove_pacing(profile.processor).batch_size(sizes.modkit_batch))
            .sequencer_tuning(remove_pacing(profile.sequencer))
            .reconciler_tuning(remove_pacing(profile.reconciler).idle_interval(RECONCILER_INTERVAL))
            .queue(OUTBOX_QUEUE, Partitions::of(sizes.modkit_partitions))
            .leased(self.publisher.clone());
        self.handle = Some(run_task(async { Ok(builder.start().await?) })?);
        Ok(())
    }

    fn commit_order(&self, id: u64) -> Result<Instant> {
        let outbox = Arc::clone(self.handle.as_ref().context("the relay is stopped")?.outbox());
        let database = self.database.clone();
        let partition = choose_partition(self.run, id);
        let payload = self.run.build_order(id).encode();
        run_task(async move {
            let writer = Arc::clone(&outbox);
            let committing = outbox.transaction(database, move |transaction| {
                Box::pin(async move {
                    writer
                        .enqueue(transaction, OUTBOX_QUEUE, partition, payload, PAYLOAD_TYPE)
                        .await?;
                    Ok(Instant::now())
                })
            });
            committing.await.1
        })
    }

    fn count_unsent(&self) -> Result<u64> {
        let sql = "SELECT (SELECT count(*) FROM modkit_outbox_incoming) + count(*)
            FROM modkit_outbox_outgoing JOIN modkit_outbox_processor USING (partition_id)
            WHERE seq > processed_seq";
        let row = Client::connect(&self.run.database_url, NoTls)?.query_one(sql, &[])?;
        Ok(row.get::<_, i64>(0).try_into()?)
    }

    fn stop(self: Box<Self>) -> Result<()> {
        run_task(async move {
            let relay = *self;
            relay.handle.context("the relay is stopped")?.stop().await;
            Ok(())
        })
    }
}
