//! The measurements, with their workloads and contenders.

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Measurement {
    /// Drain a backlog of --messages, without ordering keys
    Drain,
    /// Commit to receipt, at 200 messages a second
    Latency,
    /// Apply a queue's messages to the database once
    Inbox,
    /// Drain a backlog with --keys ordering keys
    ManyKeys,
    /// Drain a twentieth of --messages, with one ordering key
    OneKey,
    /// Drain a backlog while --writers commit another tenth of it, one message per transaction
    Writers,
    /// Drain a backlog and then measure the latency, while an old snapshot prevents vacuuming
    LongTransaction,
    /// The lateness of scheduled messages, while --waiting others are not due
    Schedule,
    /// Drain ten times the backlog; the ratios need `drain` too
    Tenfold,
    /// Drain a backlog of 32-byte bodies
    SmallBodies,
    /// Drain a tenth of --messages, with 16 KiB bodies
    LargeBodies,
    /// Drain a three-hundredth of --messages, with 1 MiB bodies
    HugeBodies,
}

impl Measurement {
    pub fn default_round_count(self) -> u16 {
        if matches!(self, Self::Drain | Self::Latency | Self::Inbox) { 3 } else { 1 }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Contender {
    /// rabbitkit-async with sqlx and PostgreSQL
    Sqlx,
    /// rabbitkit-async with tokio-postgres
    TokioPostgres,
    /// rabbitkit-sync with postgres
    Postgres,
    /// rabbitkit-sync with diesel
    Diesel,
    /// rabbitkit-async with sqlx and SQLite
    Sqlite,
    /// rabbitkit-async's inbox with sqlx and a batch handler
    SqlxBatch,
    /// rabbitkit-sync's inbox with postgres and a batch handler
    PostgresBatch,
    /// rabbitkit-async's `publish_all`, without a database
    PublishAll,
    /// rabbitkit-sync's `publish_all`, without a database
    PublishAllSync,
    /// rabbitkit-async awaiting each confirm, without a database
    PublishEach,
    /// An inbox on lapin and sqlx, with a transaction for each message
    HandWritten,
    /// cf-modkit-db, tuned, with a handler that overlaps confirms
    #[value(name = "cf-modkit-db")]
    Modkit,
    /// outbox-core, with 128 workers for a backlog and otherwise one
    OutboxCore,
}

/// Returns the name of a measurement or a contender on the command line.
pub fn get_name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct Sizes {
    /// Messages in a backlog. An inbox with a transaction for each message gets a quarter of them
    #[arg(long, short, default_value_t = 25_000, value_parser = value_parser!(u64).range(300..))]
    pub messages: u64,
    /// Bytes of JSON in a body
    #[arg(long, default_value_t = 300)]
    pub body_bytes: usize,
    /// Messages whose latency or lateness is measured, at 200 a second
    #[arg(long, default_value_t = 800, value_parser = value_parser!(u64).range(2..))]
    pub latency_messages: u64,
    /// Ordering keys in `many-keys`
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    pub keys: u64,
    /// Concurrent writers in `writers`
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u64).range(1..))]
    pub writers: u64,
    /// Scheduled messages that are not due in `schedule`
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
    pub waiting: u64,
    /// Messages in a batch of the inbox's batch handler
    #[arg(long, default_value_t = 200)]
    pub inbox_batch: usize,
    /// cf-modkit-db's partitions: a power of 2, up to 64
    #[arg(long, default_value_t = 4)]
    pub modkit_partitions: u16,
    /// Messages in a batch of cf-modkit-db's processor
    #[arg(long, default_value_t = 500)]
    pub modkit_batch: u32,
    /// Seconds after which a step of a run fails
    #[arg(long, default_value_t = 60)]
    pub timeout: u64,
}

/// What one run does. Order ids count from 0 through the backlog and then the written messages.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Workload {
    /// Messages that are stored before the clock starts.
    pub backlog_count: u64,
    /// Messages that writers commit while the backlog drains.
    pub written_count: u64,
    /// Messages that are committed at a fixed rate after the backlog has drained.
    pub paced_count: u64,
    /// 0 for messages without an ordering key.
    pub key_count: u64,
    pub body_bytes: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    pub measurement: Measurement,
    pub contender: Contender,
    pub workload: Workload,
}

pub fn list_cases(sizes: &Sizes) -> Vec<Case> {
    use {Contender::*, Measurement::*};
    const ADAPTERS: &[Contender] = &[Sqlx, TokioPostgres, Postgres, Diesel, Sqlite];
    const PEERS: &[Contender] = &[Modkit, OutboxCore];

    let Sizes { messages, body_bytes, latency_messages, keys, .. } = *sizes;
    let drain =
        |backlog_count, body_bytes| Workload { backlog_count, body_bytes, ..Workload::default() };
    let backlog = drain(messages, body_bytes);
    let paced = Workload { paced_count: latency_messages, ..drain(0, body_bytes) };

    let mut cases = Vec::new();
    let mut add_cases = |measurement, workload, groups: &[&[Contender]]| {
        let contenders = groups.concat().into_iter();
        let contenders = contenders
            .filter(|contender| cfg!(feature = "outbox-peers") || !PEERS.contains(contender));
        cases.extend(contenders.map(|contender| Case { measurement, contender, workload }));
    };
    add_cases(Drain, backlog, &[&[PublishAll, PublishAllSync], ADAPTERS, PEERS]);
    // cf-modkit-db wakes its sequencer before the commit, so its latency is that of its polling.
    add_cases(Latency, paced, &[&[Sqlx, Postgres, OutboxCore]]);
    add_cases(Inbox, drain(messages / 4, body_bytes), &[&[HandWritten, Sqlx, Postgres]]);
    add_cases(Inbox, backlog, &[&[SqlxBatch, PostgresBatch]]);
    add_cases(ManyKeys, Workload { key_count: keys, ..backlog }, &[&[PublishAll], ADAPTERS]);
    let one_key = Workload { key_count: 1, ..drain(messages / 20, body_bytes) };
    add_cases(OneKey, one_key, &[&[PublishEach], ADAPTERS]);
    add_cases(Writers, Workload { written_count: messages / 10, ..backlog }, &[&[Sqlx], PEERS]);
    let drain_then_paced = Workload { paced_count: latency_messages / 2, ..backlog };
    add_cases(LongTransaction, drain_then_paced, &[&[Sqlx, OutboxCore]]);
    add_cases(LongTransaction, backlog, &[&[Modkit]]);
    add_cases(Schedule, paced, &[&[Sqlx]]);
    add_cases(Tenfold, drain(messages * 10, body_bytes), &[&[Sqlx]]);
    add_cases(SmallBodies, drain(messages, 32), &[&[PublishAll, Sqlx, Modkit]]);
    add_cases(LargeBodies, drain(messages / 10, 16 << 10), &[&[PublishAll, Sqlx, Modkit]]);
    // cf-modkit-db refuses bodies over 64 KiB.
    add_cases(HugeBodies, drain(messages / 300, 1 << 20), &[&[PublishAll, Sqlx]]);
    cases
}
