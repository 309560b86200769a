//! outbox-core with outbox-postgres. A worker awaits each confirm, so a backlog gets many workers.

use super::{POOL_SIZE, Relay, lapin_publisher::LapinPublisher};
use crate::run::{Order, RUNTIME, Run, run_task};
use anyhow::Result;
use async_trait::async_trait;
use outbox_core::{
    Event, NoIdempotency, OutboxConfig, OutboxError, OutboxManagerBuilder, OutboxService, Transport,
};
use outbox_postgres::{PostgresOutbox, PostgresWriter};
use sqlx08::{PgPool, postgres::PgPoolOptions};
use std::{sync::Arc, time::Instant};
use tokio::{sync::watch, task::JoinSet};

const BACKLOG_WORKER_COUNT: usize = 128;
const EVENT_TYPE: &str = "order";

/// The table, indexes and trigger that outbox-postgres requires. It has no API that creates them.
const SCHEMA: &str = "
    CREATE TYPE status AS ENUM ('Pending', 'Processing', 'Sent');
    CREATE TABLE outbox_events (
        id uuid PRIMARY KEY,
        idempotency_token text UNIQUE,
        event_type text NOT NULL,
        payload jsonb NOT NULL,
        status status NOT NULL,
        created_at timestamptz NOT NULL,
        locked_until timestamptz NOT NULL
    );
    CREATE INDEX ON outbox_events (locked_until, status) WHERE status IN ('Pending', 'Processing');
    CREATE FUNCTION notify_workers() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_notify('outbox_event', ''); RETURN NULL; END $$;
    CREATE TRIGGER notify_workers AFTER INSERT OR UPDATE ON outbox_events
        FOR EACH ROW EXECUTE FUNCTION notify_workers();";

struct OutboxCoreRelay {
    run: &'static Run,
    pool: PgPool,
    config: Arc<OutboxConfig<Order>>,
    publisher: Arc<LapinPublisher>,
    shutdown_sender: watch::Sender<bool>,
    workers: JoinSet<Result<(), OutboxError>>,
}

pub fn open_relay(run: &'static Run) -> Result<Box<dyn Relay>> {
    let relay = run_task(async move {
        let options = PgPoolOptions::new().max_connections(POOL_SIZE).min_connections(POOL_SIZE);
        Ok(OutboxCoreRelay {
            run,
            pool: options.test_before_acquire(false).connect(&run.database_url).await?,
            config: Arc::default(),
            publisher: Arc::new(LapinPublisher::connect(run).await?),
            shutdown_sender: watch::Sender::new(false),
            workers: JoinSet::new(),
        })
    })?;
    Ok(Box::new(relay))
}

#[async_trait]
impl Transport<Order> for LapinPublisher {
    async fn publish(&self, event: Event<Order>) -> Result<(), OutboxError> {
        let body = event.payload.as_value().encode();
        let result = self.publish_body(event.id.as_uuid().simple().to_string(), &body).await;
        result.map_err(|error| OutboxError::BrokerError(error.to_string()))
    }
}

impl Relay for OutboxCoreRelay {
    fn store_backlog(&self) -> Result<()> {
        // The library has no bulk enqueue. These rows equal those of `add_event`.
        let insert = "INSERT INTO outbox_events
            SELECT gen_random_uuid(), NULL, $1, unnest($2::text[])::jsonb, 'Pending', now(), 'epoch'";
        RUNTIME.block_on(async {
            sqlx08::raw_sql(SCHEMA).execute(&self.pool).await?;
            for ids in self.run.split_backlog() {
                let bodies = ids.map(|id| serde_json::to_string(&self.run.build_order(id)));
                let bodies = bodies.collect::<Result<Vec<_>, _>>()?;
                sqlx08::query(insert).bind(EVENT_TYPE).bind(bodies).execute(&self.pool).await?;
            }
            Ok(())
        })
    }

    fn start(&mut self) -> Result<()> {
        let has_backlog = self.run.case.workload.backlog_count > 0;
        let storage = Arc::new(PostgresOutbox::new(self.pool.clone(), Arc::clone(&self.config)));
        for _ in 0..if has_backlog { BACKLOG_WORKER_COUNT } else { 1 } {
            let manager = OutboxManagerBuilder::new()
                .storage(Arc::clone(&storage))
                .publisher(Arc::clone(&self.publisher))
                .config(Arc::clone(&self.config))
                .shutdown_rx(self.shutdown_sender.subscribe())
                .build()?;
            self.workers.spawn_on(manager.run(), RUNTIME.handle());
        }
        Ok(())
    }

    fn commit_order(&self, id: u64) -> Result<Instant> {
        let service: OutboxService<_, NoIdempotency, _> =
            OutboxService::new(Arc::new(PostgresWriter), Arc::clone(&self.config));
        let pool = self.pool.clone();
        let order = self.run.build_order(id);
        run_task(async move {
            let mut transaction = pool.begin().await?;
            service.add_event(EVENT_TYPE, order, None, &mut *transaction).await?;
            let started_at = Instant::now();
            transaction.commit().await?;
            Ok(started_at)
        })
    }

    fn count_unsent(&self) -> Result<u64> {
        let query =
            sqlx08::query_scalar("SELECT count(*) FROM outbox_events WHERE status <> 'Sent'");
        let unsent_count: i64 = RUNTIME.block_on(query.fetch_one(&self.pool))?;
        Ok(unsent_count.try_into()?)
    }

    fn stop(self: Box<Self>) -> Result<()> {
        self.shutdown_sender.send(true)?;
        run_task(async move {
            let relay = *self;
            Ok(relay.workers.join_all().await.into_iter().collect::<Result<(), _>>()?)
        })
    }
}
