//! A fresh database and virtual host for one scenario.

use crate::{
    adapters::block_on,
    instance::{Behavior, Instance, Library, PoolSettings, Routes, Running},
};
use rabbitkit_conformance::{
    AdminConnection, AsyncDriver, Driver, PostgresOptions, PostgresServer, millis, secs,
};
use rabbitkit_core::{Router, prelude::*};
use rabbitkit_sync::Publisher;
use rabbitkit_testkit::live::{FaultProxy, Namespace, wait_until};
use sqlx::{AssertSqlSafe, SqlitePool};
use std::{
    cell::{OnceCell, RefCell},
    sync::LazyLock,
};
use tempfile::TempDir;

/// The server of every scenario. It exits with this process.
pub static SERVER: LazyLock<PostgresServer> = LazyLock::new(|| {
    PostgresServer::start_with_options(PostgresOptions { tls: true, ..Default::default() })
});

enum Storage {
    Postgres { database: String },
    Sqlite { pool: SqlitePool, _directory: TempDir },
}

/// The database has the table `effects`, and the virtual host has the queue `output`.
pub struct Fixture {
    pub library: Library,
    /// The settings of the next pool.
    pub settings: PoolSettings,
    storage: Storage,
    broker: OnceCell<(RefCell<AdminConnection>, Namespace)>,
}

pub const CREATE_EFFECTS: &str = "CREATE TABLE effects (number bigint NOT NULL)";

impl Fixture {
    pub fn new(library: Library) -> Self {
        let (url, storage) = if library == Library::Sqlite {
            let directory = TempDir::new().unwrap();
            let url = format!("sqlite://{}/test.db?mode=rwc", directory.path().display());
            let pool = SqlitePool::connect_lazy(&url).unwrap();
            (url, Storage::Sqlite { pool, _directory: directory })
        } else {
            let database = SERVER.create_database();
            (SERVER.url(&database), Storage::Postgres { database })
        };
        let settings = PoolSettings { url, size: 4, ca_certificate: None, timeout: secs(30) };
        let fixture = Self { library, settings, storage, broker: OnceCell::new() };
        fixture.run_sql(CREATE_EFFECTS);
        fixture
    }

    /// Returns the name of the PostgreSQL database.
    pub fn database(&self) -> &str {
        let Storage::Postgres { database } = &self.storage else {
            panic!("not a PostgreSQL fixture")
        };
        database
    }

    /// Sets a default for the sessions that connect afterwards.
    pub fn set_database_default(&self, setting: &str) {
        self.run_sql(&format!("ALTER DATABASE {} SET {setting}", self.database()));
    }

    /// Runs `sql` on a separate connection, and returns the first column of its rows.
    pub fn run_sql(&self, sql: &str) -> Vec<i64> {
        match &self.storage {
            Storage::Postgres { database } => {
                SERVER.run_sql(database, sql).iter().map(|row| row[0].parse().unwrap()).collect()
            }
            Storage::Sqlite { pool, .. } => {
                block_on(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(pool)).unwrap()
            }
        }
    }

    pub fn count_rows(&self, source: &str) -> i64 {
        self.run_sql(&format!("SELECT count(*) FROM {source}"))[0]
    }

    pub fn list_effects(&self) -> Vec<i64> {
        self.run_sql("SELECT number FROM effects ORDER BY number")
    }

    /// Creates an instance with a pool of its own, and migrates.
    pub fn connect(&self) -> Box<dyn Instance> {
        let instance = self.library.connect(&self.settings);
        instance.migrate().unwrap();
        instance
    }

    /// Creates an instance whose database connections pass through a proxy.
    pub fn connect_through_proxy(&self) -> (Box<dyn Instance>, FaultProxy) {
        let address = format!("127.0.0.1:{}", SERVER.port());
        let proxy = FaultProxy::to_address(address.parse().unwrap());
        let url = self.settings.url.replace(&address, &proxy.address().to_string());
        let instance = self.library.connect(&PoolSettings { url, ..self.settings.clone() });
        instance.migrate().unwrap();
        (instance, proxy)
    }

    fn get_broker(&self) -> &(RefCell<AdminConnection>, Namespace) {
        self.broker.get_or_init(|| {
            let namespace = Namespace::new();
            declare_queue(&namespace, Queue::classic("output"));
            (RefCell::new(AdminConnection::connect(&namespace.url())), namespace)
        })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.get_broker().1
    }

    pub fn config(&self) -> Config {
        Config::from_url(&self.namespace().url()).unwrap()
    }

    /// Starts a standalone relay, and waits until it holds the lease.
    pub fn start_active_relay(&self, instance: &dyn Instance) -> Running {
        let relay = instance.start_relay(self.config());
        wait_until("the relay is active", || relay.is_active());
        relay
    }

    /// Starts a broker whose only route is the queue `input`.
    pub fn start_inbox(&self, instance: &dyn Instance, routes: Routes) -> Running {
        let queues = vec![create_input_queue("input")];
        instance.start_broker(self.config(), Routes { queues, ..routes })
    }

    pub fn publish(&self, messages: impl IntoIterator<Item = Outgoing>) {
        let publisher = Publisher::connect(self.config()).unwrap();
        publisher.publish_all(messages).into_iter().for_each(Result::unwrap);
    }

    pub fn get_depth(&self, queue: &str) -> usize {
        self.get_broker().0.borrow_mut().get_queue_counts(queue).map_or(0, |(depth, _)| depth)
    }

    /// Waits until `queue` has at least `count` messages, and takes all of its messages.
    #[track_caller]
    pub fn take_messages(&self, queue: &str, count: usize) -> Vec<Message> {
        wait_until(&format!("{queue} has {count} messages"), || {
            let depth = self.get_depth(queue);
            if depth >= count { Ok(()) } else { Err(depth) }
        });
        self.get_broker().0.borrow_mut().take_all(queue)
    }

    /// Like [`take_messages`](Self::take_messages), for the numbers in the queue `output`.
    #[track_caller]
    pub fn take_outputs(&self, count: usize) -> Vec<u32> {
        let messages = self.take_messages("output", count);
        messages.iter().map(|message| serde_json::from_slice(message.body()).unwrap()).collect()
    }

    /// Waits until the outbox is empty, and returns the remaining outputs in ascending order.
    #[track_caller]
    pub fn drain_outputs(&self, count: usize) -> Vec<u32> {
        let mut outputs = self.take_outputs(count);
        wait_until("the outbox is empty", || self.count_rows("rabbitkit_outbox") == 0);
        outputs.extend(self.take_outputs(0));
        outputs.sort_unstable();
        outputs
    }

    /// Waits for `count` renewals of the lease. The relay also inspects the outbox at that rate.
    pub fn wait_for_renewals(&self, count: usize) {
        let get_expiry = || self.run_sql("SELECT expires_at FROM rabbitkit_relay");
        for _ in 0..count {
            let previous_expiry = get_expiry();
            wait_until("the lease is renewed", || get_expiry() != previous_expiry);
        }
    }
}

pub fn declare_queue(namespace: &Namespace, queue: Queue) {
    let config = Config::from_url(&namespace.url()).unwrap();
    let running = AsyncDriver::start(config, secs(5), Router::new().declare(queue)).unwrap();
    running.handle.stop();
    (running.join)().unwrap();
}

pub fn create_input_queue(name: &str) -> Queue {
    Queue::classic(name).retry(Retry::after([millis(1); 3]).in_place())
}

pub fn create_output(number: u32) -> Outgoing {
    Outgoing::new("", "output", Json(number))
}

pub fn create_input(number: u32, behavior: Behavior) -> Outgoing {
    Outgoing::new("", "input", Json((number, behavior))).message_id(format!("id-{number}"))
}
