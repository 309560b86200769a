//! The database, the broker and the two services.

use crate::{
    Arguments,
    instance::{Instance, InstanceSpec, Progress},
    kills::measure_recovery,
    ledger::{Ledger, Publish},
    sync_service::create_pool,
    workload::{AUDIT_QUEUE, HANDLED_QUEUES, RECURRING_NAME, SCHEMA},
};
use postgres::{Client, NoTls};
use rabbitkit_conformance::{soak::Broker, *};
use rabbitkit_sync::{Outbox, RustPostgres};
use rabbitkit_testkit::live::{Node, wait_until_with_timeout};
use std::{
    thread,
    time::{Duration, Instant},
};

/// RabbitMQ waits three minutes before it repeats an unconfirmed dead-lettering from a retry queue.
const COMPLETION_TIMEOUT: Duration = secs(400);
const COMPLETION_POLL_INTERVAL: Duration = secs(1);

pub struct Deployment {
    pub instances: [Instance; 2],
    pub postgres: PostgresServer,
    pub node: Node,
    database_url: String,
}

/// The final state of a deployment.
pub struct DeploymentResult {
    pub ledger: Ledger,
    pub rolled_back_count: usize,
    pub dead_letter_count: usize,
    /// The rows that are still in the outbox.
    pub backlog: rabbitkit_core::Backlog,
    pub service_errors: Vec<String>,
}

impl Deployment {
    pub fn start(arguments: Arguments) -> Self {
        let node = Node::start();
        let postgres = PostgresServer::start_with_options(PostgresOptions {
            fsync: true,
            ..Default::default()
        });
        let database = postgres.create_database();
        postgres.run_sql(&database, SCHEMA);
        let database_url = postgres.url(&database);
        let instances = [Broker::Sync, Broker::Async].map(|broker| {
            let database_url = database_url.clone();
            Instance::spawn(InstanceSpec { broker, amqp_url: node.url(), database_url, arguments })
        });
        let mut deployment = Self { instances, postgres, node, database_url };
        measure_recovery(&mut deployment).expect("the services did not start");
        // A quorum queue declared less than 3 s before a `kill -9` can be empty after the restart.
        thread::sleep(secs(3));
        deployment
    }

    pub fn get_progress(&self) -> [Progress; 2] {
        self.instances.each_ref().map(Instance::get_progress)
    }

    /// Returns whether `condition` holds within `timeout`. Restarts the services that exit during
    /// the wait, as a supervisor would.
    pub fn wait_until(
        &mut self,
        timeout: Duration,
        mut condition: impl FnMut(&Self) -> bool,
    ) -> bool {
        let deadline = Instant::now() + timeout;
        while !condition(self) {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(millis(20));
            self.instances.iter_mut().for_each(Instance::restart_if_exited);
        }
        true
    }

    /// Stops the writers, waits until every event is applied, and stops the services.
    pub fn finish(mut self) -> DeploymentResult {
        self.instances.iter_mut().for_each(Instance::stop_writers);
        let pool = create_pool(&self.database_url).expect("cannot connect to PostgreSQL");
        let outbox: Outbox<RustPostgres> = Outbox::new(pool);
        let mut client = Client::connect(&self.database_url, NoTls).expect("cannot connect");
        let mut transaction = client.transaction().expect("cannot begin a transaction");
        outbox.cancel_recurring(&mut transaction, RECURRING_NAME).expect("cannot cancel");
        transaction.commit().expect("cannot commit");

        let mut admin = AdminConnection::connect(&self.node.url());
        let mut count_messages =
            |queue: &str| admin.get_queue_counts(queue).expect("the queue is declared").0;
        let count_backlog = || outbox.count_backlog().expect("cannot count the backlog");
        // After a timeout, the report lists what is missing.
        self.wait_until(COMPLETION_TIMEOUT, |_| {
            thread::sleep(COMPLETION_POLL_INTERVAL);
            count_backlog().message_count == 0
                && HANDLED_QUEUES.iter().all(|queue| count_messages(queue) == 0)
                && Ledger::load(&mut client, Vec::new()).find_unapplied().is_empty()
        });

        let rolled_back_count =
            self.get_progress().iter().map(|progress| progress.rolled_back_count).sum();
        let service_errors = self.instances.into_iter().flat_map(Instance::stop).collect();
        let dead_letter_count =
            HANDLED_QUEUES.iter().map(|queue| count_messages(&format!("{queue}.dlq"))).sum();
        let publishes = read_audit_queue(&self.node, count_messages(AUDIT_QUEUE));
        DeploymentResult {
            ledger: Ledger::load(&mut client, publishes),
            rolled_back_count,
            dead_letter_count,
            backlog: count_backlog(),
            service_errors,
        }
    }
}

/// Returns the `message_count` messages of the audit queue, in queue order.
fn read_audit_queue(node: &Node, message_count: usize) -> Vec<Publish> {
    let messages = Recorder::new();
    let queue = Queue::existing(AUDIT_QUEUE).reject_failures().retry(Retry::none());
    let router = Router::new().route(queue, messages.create_handler(|message: Message| message));
    let config = Config::from_url(&node.url()).expect("the URL is well formed");
    let broker = SyncDriver::start(config, secs(25), router).expect("cannot read the audit queue");
    wait_until_with_timeout(COMPLETION_TIMEOUT, "the audit queue is read", || {
        messages.count() >= message_count
    });
    broker.handle.stop();
    (broker.join)().expect("cannot stop after reading the audit queue");
    messages.take().iter().map(Publish::decode).collect()
}
