//! The implementations that are compared. To add one, write its function and list it in
//! [`CONTENDERS`].

use crate::{
    baselines::{amiquip, amqprs, lapin, ruststream, shove},
    rabbitkit::{
        Prefetch::{Automatic, Window},
        async_broker, sync_broker,
    },
    run::Run,
};
use Job::{Call, Consume, Idle, Latency, Publish, Relay, Retry};
use anyhow::{Context, Result};

pub const CONTENDERS: &[Contender] = &[
    Contender::new(Consume, "lapin-ack-each", lapin::ack_each),
    Contender::new(Consume, "lapin-batched", lapin::ack_in_batches),
    Contender::new(Consume, "rabbitkit-async", |run| async_broker::consume(run, Window)),
    Contender::new(Consume, "rabbitkit-async-defaults", |run| {
        async_broker::consume(run, Automatic)
    }),
    Contender::new(Consume, "amqprs-ack-each", amqprs::ack_each),
    Contender::new(Consume, "rabbitkit-sync-defaults", |run| sync_broker::consume(run, Automatic)),
    Contender::new(Consume, "rabbitkit-sync", |run| sync_broker::consume(run, Window)),
    Contender::new(Consume, "amiquip-batched", amiquip::ack_in_batches),
    Contender::new(Consume, "amiquip-ack-each", amiquip::ack_each),
    Contender::new(Consume, "ruststream-concurrent", ruststream::consume),
    Contender::new(Consume, "shove-concurrent", shove::consume),
    Contender::new(Consume, "shove-batch-handler", shove::consume_batches),
    Contender::new(Publish, "lapin-await-each", lapin::await_each_write),
    Contender::new(Publish, "rabbitkit-async-callers", async_broker::publish_concurrently),
    Contender::new(Publish, "lapin-overlapped", lapin::overlap_writes),
    Contender::new(Publish, "rabbitkit-async-all", async_broker::publish_all),
    Contender::new(Publish, "rabbitkit-sync-all", sync_broker::publish_all),
    Contender::new(Publish, "amiquip-pipelined", amiquip::publish_pipelined),
    Contender::new(Publish, "amiquip-with-ids", amiquip::publish_pipelined_with_ids),
    Contender::new(Publish, "rabbitkit-sync-callers", sync_broker::publish_concurrently),
    Contender::new(Publish, "ruststream-concurrent", ruststream::publish),
    Contender::new(Publish, "shove-concurrent", shove::publish),
    Contender::new(Latency, "lapin", lapin::measure_latency),
    Contender::new(Latency, "rabbitkit-sync", sync_broker::measure_latency),
    Contender::new(Latency, "rabbitkit-async", async_broker::measure_latency),
    Contender::new(Idle, "rabbitkit-sync", sync_broker::idle),
    Contender::new(Idle, "rabbitkit-async", async_broker::idle),
    Contender::new(Relay, "lapin", lapin::relay),
    Contender::new(Relay, "rabbitkit-sync", sync_broker::relay),
    Contender::new(Relay, "rabbitkit-async", async_broker::relay),
    Contender::new(Retry, "lapin", lapin::retry),
    Contender::new(Retry, "rabbitkit-sync", sync_broker::retry),
    Contender::new(Retry, "rabbitkit-async", async_broker::retry),
    Contender::new(Call, "lapin", lapin::call),
    Contender::new(Call, "rabbitkit-sync", sync_broker::call),
    Contender::new(Call, "rabbitkit-async", async_broker::call),
];

/// Each contender with its baselines. A ratio is reported for each pair of which both have run.
pub const RATIOS: &[(Job, &str, &[&str])] = &[
    (Consume, "rabbitkit-sync", &["lapin-ack-each", "amiquip-batched"]),
    (Consume, "rabbitkit-async", &["lapin-ack-each", "lapin-batched"]),
    (Consume, "rabbitkit-sync-defaults", &["amqprs-ack-each", "amiquip-batched"]),
    (Consume, "rabbitkit-async-defaults", &["amqprs-ack-each", "lapin-batched"]),
    (Publish, "rabbitkit-sync-all", PUBLISH_LOOPS),
    (Publish, "rabbitkit-async-all", PUBLISH_LOOPS),
    (Publish, "rabbitkit-sync-callers", &["amiquip-pipelined", "lapin-overlapped"]),
    (Publish, "rabbitkit-async-callers", &["amiquip-pipelined", "lapin-overlapped"]),
    (Latency, "rabbitkit-sync", &["lapin"]),
    (Latency, "rabbitkit-async", &["lapin"]),
    (Relay, "rabbitkit-sync", &["lapin"]),
    (Relay, "rabbitkit-async", &["lapin"]),
    (Retry, "rabbitkit-sync", &["lapin"]),
    (Retry, "rabbitkit-async", &["lapin"]),
    (Call, "rabbitkit-sync", &["lapin"]),
    (Call, "rabbitkit-async", &["lapin"]),
];

const PUBLISH_LOOPS: &[&str] =
    &["lapin-await-each", "amiquip-pipelined", "amiquip-with-ids", "lapin-overlapped"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    /// Pass every order in the prefilled queues to [`Run::handle_order`], and ack it.
    Consume,
    /// Publish [`Run::orders`] with confirms, between [`Run::start`] and [`Run::stop`].
    Publish,
    /// Publish [`Run::paced_orders`] from a dedicated thread, and consume them concurrently.
    Latency,
    /// Stay subscribed to an empty queue during [`Run::idle`].
    Idle,
    /// Pass every order to [`Run::record_order`], publish it to another queue, and count it once
    /// that publish is confirmed.
    Relay,
    /// Like `Relay`, but republish the body to the delay queue, with the failure in headers.
    Retry,
    /// Send each order as an RPC request, echo it as the reply, and pass the reply to
    /// [`Run::handle_order`].
    Call,
}

impl Job {
    pub const ALL: [Self; 7] = [Consume, Publish, Latency, Idle, Relay, Retry, Call];

    /// Returns whether the job runs when no filter is given.
    pub fn is_headline(self) -> bool {
        matches!(self, Consume | Publish | Latency | Idle)
    }

    pub fn id(self, name: &str) -> String {
        format!("{self:?}/{name}").to_lowercase()
    }
}

pub struct Contender {
    pub job: Job,
    pub name: &'static str,
    /// Runs in a dedicated process, and closes its connections before it returns.
    pub run: RunFn,
}

type RunFn = fn(&'static Run) -> Result<()>;

impl Contender {
    const fn new(job: Job, name: &'static str, run: RunFn) -> Self {
        Self { job, name, run }
    }

    pub fn find(id: &str) -> Result<&'static Self> {
        let contender = CONTENDERS.iter().find(|contender| contender.id() == id);
        contender.with_context(|| format!("unknown contender {id:?}"))
    }

    pub fn id(&self) -> String {
        self.job.id(self.name)
    }
}
