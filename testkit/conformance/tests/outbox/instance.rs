//! One blocking interface over every library's outbox, so that a scenario is compiled once.

use crate::adapters::{Adapter, block_on};
use rabbitkit_async::{AsyncBroker, SqlxPostgres, SqlxSqlite, TokioPostgres};
use rabbitkit_conformance::{Recorder, millis};
use rabbitkit_core::{
    Async, Backlog, Blocking, Database, Executor, InboxTransaction, Outbox, OutboxError, OutboxId,
    ParkedMessage, Recurrence, Router, ScheduleId, ScheduledMessage, Statement, prelude::*,
};
use rabbitkit_sync::{DieselPostgres, RustPostgres, SyncBroker};
use serde::{Deserialize, Serialize};
use std::{
    convert::identity,
    path::PathBuf,
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Sqlx,
    Sqlite,
    TokioPostgres,
    Postgres,
    Diesel,
}

#[derive(Clone)]
pub struct PoolSettings {
    pub url: String,
    pub size: u32,
    pub ca_certificate: Option<PathBuf>,
    /// The checkout timeout of an sqlx or r2d2 pool.
    pub timeout: Duration,
}

impl Library {
    /// Creates a pool and an outbox on it.
    pub fn connect(self, settings: &PoolSettings) -> Box<dyn Instance> {
        fn create<D: Adapter>(settings: &PoolSettings) -> Box<TypedInstance<D::Mode, D>> {
            let pool = D::create_pool(settings);
            Box::new(TypedInstance { outbox: Outbox::new(pool.clone()), pool })
        }
        match self {
            Self::Sqlx => create::<SqlxPostgres>(settings),
            Self::Sqlite => create::<SqlxSqlite>(settings),
            Self::TokioPostgres => create::<TokioPostgres>(settings),
            Self::Postgres => create::<RustPostgres>(settings),
            Self::Diesel => create::<DieselPostgres>(settings),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Commits and wakes the relay.
    Commit,
    PlainCommit,
    Rollback,
}

pub type Work<'a> = &'a mut dyn FnMut(&mut dyn Transaction) -> Ending;

/// An open transaction. Each method but the first calls the outbox's method of the same name.
pub trait Transaction {
    /// Returns whether `sql` succeeded.
    fn run_sql(&mut self, sql: &str) -> bool;
    fn enqueue(&mut self, message: Outgoing) -> Result<(), OutboxError>;
    fn enqueue_all(&mut self, messages: Vec<Outgoing>);
    fn schedule(&mut self, message: Outgoing, due_at: SystemTime) -> ScheduleId;
    fn cancel(&mut self, id: ScheduleId) -> bool;
    fn reschedule(&mut self, id: ScheduleId, due_at: SystemTime) -> bool;
    fn schedule_recurring(&mut self, name: &str, cron: &str, message: Outgoing) -> ScheduleId;
    fn cancel_recurring(&mut self, name: &str) -> bool;
}

pub struct Session<'a, M, D, T> {
    pub outbox: &'a Outbox<M, D>,
    pub transaction: &'a mut T,
    pub run_sql: fn(&mut T, &str) -> bool,
}

/// One instance of a service: a pool and its outbox.
pub trait Instance: Send + Sync {
    fn migrate(&self) -> Result<(), OutboxError>;
    fn run_transaction(&self, work: Work<'_>) -> Result<(), OutboxError>;
    /// Enqueues `message` in a transaction from `Outbox::begin`, and commits or drops that.
    fn enqueue_in_own_transaction(&self, message: Outgoing, ending: Ending);
    fn prepare_enqueue(&self, message: Outgoing) -> Statement;
    fn count_backlog(&self) -> Backlog;
    fn list_parked(&self) -> Vec<ParkedMessage>;
    fn retry_parked(&self, id: OutboxId) -> bool;
    fn retry_all_parked(&self) -> u64;
    fn delete_parked(&self, id: OutboxId) -> bool;
    fn list_scheduled(&self) -> Vec<ScheduledMessage>;
    fn start_relay(&self, config: Config) -> Running;
    fn start_broker(&self, config: Config, routes: Routes) -> Running;
}

impl dyn Instance {
    /// Runs `work` in a transaction, commits it, and returns the output of `work`.
    pub fn commit<T>(&self, work: impl FnOnce(&mut dyn Transaction) -> T) -> T {
        let mut work = Some(work);
        let mut output = None;
        let result = self.run_transaction(&mut |transaction| {
            output = work.take().map(|work| work(transaction));
            Ending::Commit
        });
        result.unwrap();
        output.unwrap()
    }

    pub fn commit_messages(&self, messages: impl IntoIterator<Item = Outgoing>) {
        self.commit(|transaction| transaction.enqueue_all(Vec::from_iter(messages)));
    }
}

/// A broker or a standalone relay, which stops on drop.
pub struct Running {
    pub status: Status,
    stop: Option<Box<dyn FnOnce()>>,
}

impl Running {
    pub fn is_active(&self) -> bool {
        self.status.snapshot().outbox.is_some_and(|outbox| outbox.is_active)
    }

    pub fn has_stall(&self) -> bool {
        self.status.snapshot().stalls().next().is_some()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.take().unwrap()();
    }
}

/// The routes of a broker. Their handlers insert each number into `effects`, and publish it to the
/// queue `output`.
#[derive(Default)]
pub struct Routes {
    pub queues: Vec<Queue>,
    pub batch_queue: Option<Queue>,
    pub compression: Option<Compression>,
    pub inbox_retention: Option<Duration>,
    /// Records the number of each message that reaches a handler.
    pub calls: Recorder<u32>,
}

/// What a handler does after it has inserted the number.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Behavior {
    Succeed,
    FailPermanently,
    FailOnce,
    Panic,
    IgnoreSqlErrorOnce,
    RollBackOnce,
    /// Commits a nested insert of `number + 100`, and rolls back one of `number + 200`. The first
    /// attempt then fails.
    NestAndFailOnce,
}

type Input = Json<(u32, Behavior)>;

async fn apply_input<D: Adapter>(
    transaction: &mut InboxTransaction<D::Mode, D>,
    Json((number, behavior)): Input,
    calls: &Recorder<u32>,
) -> Result<Vec<Outgoing>, Failure> {
    let is_first_call = !calls.entries().contains(&number);
    calls.push(number);
    let format_insert = |number| format!("INSERT INTO effects VALUES ({number})");
    D::run_sql(transaction, format_insert(number)).await?;
    match behavior {
        Behavior::FailPermanently => return Err(Failure::permanent("expected failure")),
        Behavior::FailOnce if is_first_call => {
            return Err(std::io::Error::other("expected failure").into());
        }
        Behavior::Panic => panic!("expected panic"),
        Behavior::IgnoreSqlErrorOnce if is_first_call => {
            assert!(D::run_sql(transaction, "SELECT * FROM missing".into()).await.is_err());
            // Without an output, the commit is the first statement after the error.
            return Ok(Vec::new());
        }
        Behavior::RollBackOnce if is_first_call => {
            D::run_sql(transaction, "ROLLBACK".into()).await?;
            return Ok(Vec::new());
        }
        Behavior::NestAndFailOnce => {
            D::run_nested(transaction, format_insert(number + 100), Ending::Commit).await?;
            D::run_nested(transaction, format_insert(number + 200), Ending::Rollback).await?;
            if is_first_call {
                return Err(std::io::Error::other("expected failure").into());
            }
        }
        _ => {}
    }
    Ok(vec![Outgoing::new("", "output", Json(number))])
}

struct TypedInstance<M, D: Adapter> {
    pool: D::Pool,
    outbox: Outbox<M, D>,
}

fn start_async_broker<D: Database>(
    config: Config,
    outbox: Outbox<Async, D>,
    router: Router<Async>,
) -> Running {
    let broker = block_on(AsyncBroker::builder(config).outbox(outbox).start(router)).unwrap();
    let handle = broker.handle();
    let status = handle.status();
    let stop = move || {
        handle.stop();
        block_on(broker.run()).unwrap();
    };
    Running { status, stop: Some(Box::new(stop)) }
}

fn start_sync_broker<D: Database>(
    config: Config,
    outbox: Outbox<Blocking, D>,
    router: Router<Blocking>,
) -> Running {
    let (handle_sender, handle_receiver) = mpsc::channel();
    let owner = thread::spawn(move || {
        let broker = SyncBroker::builder(config).outbox(outbox).start(router).unwrap();
        handle_sender.send(broker.handle()).unwrap();
        broker.run()
    });
    let handle = handle_receiver.recv().unwrap();
    let status = handle.status();
    let stop = move || {
        handle.stop();
        owner.join().unwrap().unwrap();
    };
    Running { status, stop: Some(Box::new(stop)) }
}

/// `$wait` blocks on a method's return value, and `$finish` turns a future into a handler's.
macro_rules! impl_mode {
    ($mode:ty, $broker_crate:ident, $wait:path, $finish:path, $start_broker:path $(, $await:tt)?) => {
        impl<D: Database, T: Executor<D>> Transaction for Session<'_, $mode, D, T> {
            fn run_sql(&mut self, sql: &str) -> bool {
                (self.run_sql)(self.transaction, sql)
            }

            fn enqueue(&mut self, message: Outgoing) -> Result<(), OutboxError> {
                $wait(self.outbox.enqueue(self.transaction, message))
            }

            fn enqueue_all(&mut self, messages: Vec<Outgoing>) {
                $wait(self.outbox.enqueue_all(self.transaction, messages)).unwrap();
            }

            fn schedule(&mut self, message: Outgoing, due_at: SystemTime) -> ScheduleId {
                $wait(self.outbox.schedule(self.transaction, message, due_at)).unwrap()
            }

            fn cancel(&mut self, id: ScheduleId) -> bool {
                $wait(self.outbox.cancel(self.transaction, id)).unwrap()
            }

            fn reschedule(&mut self, id: ScheduleId, due_at: SystemTime) -> bool {
                $wait(self.outbox.reschedule(self.transaction, id, due_at)).unwrap()
            }

            fn schedule_recurring(&mut self, name: &str, cron: &str, message: Outgoing) -> ScheduleId {
                let recurrence = Recurrence::new(cron, "Europe/Berlin").unwrap();
                $wait(self.outbox.schedule_recurring(self.transaction, name, recurrence, message)).unwrap()
            }

            fn cancel_recurring(&mut self, name: &str) -> bool {
                $wait(self.outbox.cancel_recurring(self.transaction, name)).unwrap()
            }
        }

        impl<D: Adapter<Mode = $mode>> Instance for TypedInstance<$mode, D> {
            fn migrate(&self) -> Result<(), OutboxError> {
                $wait(self.outbox.migrate())
            }

            fn run_transaction(&self, work: Work<'_>) -> Result<(), OutboxError> {
                D::run_transaction(&self.pool, &self.outbox, work)
            }

            fn enqueue_in_own_transaction(&self, message: Outgoing, ending: Ending) {
                let mut transaction = $wait(self.outbox.begin()).unwrap();
                $wait(self.outbox.enqueue(&mut transaction, message)).unwrap();
                if ending == Ending::Commit {
                    $wait(self.outbox.commit(transaction)).unwrap();
                }
            }

            fn prepare_enqueue(&self, message: Outgoing) -> Statement {
                $wait(self.outbox.prepare_enqueue(message)).unwrap()
            }

            fn count_backlog(&self) -> Backlog {
                $wait(self.outbox.count_backlog()).unwrap()
            }

            fn list_parked(&self) -> Vec<ParkedMessage> {
                $wait(self.outbox.list_parked(None, 100)).unwrap()
            }

            fn retry_parked(&self, id: OutboxId) -> bool {
                $wait(self.outbox.retry_parked(id)).unwrap()
            }

            fn retry_all_parked(&self) -> u64 {
                $wait(self.outbox.retry_all_parked()).unwrap()
            }

            fn delete_parked(&self, id: OutboxId) -> bool {
                $wait(self.outbox.delete_parked(id)).unwrap()
            }

            fn list_scheduled(&self) -> Vec<ScheduledMessage> {
                $wait(self.outbox.list_scheduled(None, 100)).unwrap()
            }

            fn start_relay(&self, config: Config) -> Running {
                let publisher = $wait($broker_crate::Publisher::connect(config)).unwrap();
                let relay = publisher.start_relay(&self.outbox);
                Running { status: relay.status(), stop: Some(Box::new(|| $wait(relay.stop()))) }
            }

            fn start_broker(&self, config: Config, routes: Routes) -> Running {
                let mut router = Router::<$mode>::new();
                for queue in routes.queues {
                    let calls = routes.calls.clone();
                    router = router.route(queue, move |input: Input, mut transaction: InboxTransaction<$mode, D>| {
                        let calls = calls.clone();
                        $finish(async move { apply_input(&mut transaction, input, &calls).await })
                    });
                }
                if let Some(queue) = routes.batch_queue {
                    let handler = move |inputs: Vec<Input>, mut transaction: InboxTransaction<$mode, D>| {
                        let calls = routes.calls.clone();
                        $finish(async move {
                            for input in inputs {
                                let outputs = apply_input(&mut transaction, input, &calls).await?;
                                transaction.enqueue_all(outputs)$(.$await)??;
                            }
                            Outcome::Ok(())
                        })
                    };
                    router = router.route_batch(queue, Batching::new(10, millis(20)), handler);
                }
                if let Some(compression) = routes.compression {
                    router = router.transform(compression);
                }
                let mut outbox = self.outbox.clone();
                if let Some(retention) = routes.inbox_retention {
                    outbox = outbox.inbox_retention(retention);
                }
                $start_broker(config, outbox, router)
            }
        }
    };
}

impl_mode!(Async, rabbitkit_async, block_on, identity, start_async_broker, await);
impl_mode!(Blocking, rabbitkit_sync, identity, futures_lite::future::block_on, start_sync_broker);
