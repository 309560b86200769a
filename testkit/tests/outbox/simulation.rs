//! Runs two instances through late commits, rollbacks, crashes and outages, on a broker and a
//! database that both inject faults.
//!
//! Every committed event must be applied exactly once by each consumer, and must first reach the
//! broker in the order of its key. No other event may be published.

use crate::{fixture::SECOND, seeds::get_seed_range};
use rabbitkit_core::{Async, Headers, Router, prelude::*};
use rabbitkit_testkit::{Instance, MemoryDatabase, MemoryTransaction, TestBroker};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

type Outbox = rabbitkit_core::Outbox<Async, MemoryDatabase>;
type InboxTransaction = rabbitkit_core::InboxTransaction<Async, MemoryDatabase>;

const STEP_COUNT: usize = 150;
const KEY_COUNT: usize = 4;

/// `key` is `None` for a scheduled event. `number` is unique, and increases within a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
struct Event {
    key: Option<usize>,
    number: usize,
}

/// What a transaction did with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Produced,
    Cancelled,
    Applied,
    Audited,
    Archived,
}

/// The due time of a recurring message that has been handled.
#[derive(Clone)]
struct Firing(i64);

async fn apply_event(
    Json(event): Json<Event>,
    Attempt(attempt): Attempt,
    mut transaction: InboxTransaction,
) -> Result<Outgoing, Failure> {
    transaction.insert((Effect::Applied, event));
    if attempt == 1 && event.number.is_multiple_of(7) {
        return Err(Failure::transient("first attempt"));
    }
    Ok(Outgoing::new("", "audit", Json(event)))
}

async fn audit_events(events: Vec<Json<Event>>, mut transaction: InboxTransaction) {
    for Json(event) in events {
        transaction.insert((Effect::Audited, event));
    }
}

async fn archive_event(Json(event): Json<Event>, mut transaction: InboxTransaction) {
    transaction.insert((Effect::Archived, event));
}

async fn record_firing(headers: Headers, mut transaction: InboxTransaction) {
    transaction.insert(Firing(headers.get("x-rabbitkit-due-at").unwrap().as_i64().unwrap()));
}

fn create_router() -> Router<Async> {
    let exchange = Exchange::fanout("events");
    // A quorum queue can reorder the messages that two channels requeue in succession.
    let ordered = Queue::classic("ordered")
        .bind(exchange.clone(), "")
        .single_active_consumer()
        .retry(Retry::after_secs([1, 1, 1]).in_place());
    let archive = Queue::stream("archive").bind(exchange.clone(), "").consumer_group("g");
    Router::new()
        .route(ordered, apply_event)
        .route_batch(Queue::quorum("audit").concurrency(2), Batching::new(4, SECOND), audit_events)
        .route(archive.concurrency(3), archive_event)
        .route(Queue::quorum("firings"), record_firing)
        .declare(Queue::quorum("log").bind(exchange, ""))
}

struct Workload {
    rng: fastrand::Rng,
    broker: TestBroker,
    /// The writer's own outbox, whose commits the relays find by polling.
    outbox: Outbox,
    instances: [Option<Instance>; 2],
    /// At most one for each key, as under an application's row lock.
    transactions: [Option<MemoryTransaction>; KEY_COUNT],
    scheduled: Vec<(ScheduleId, Event)>,
    event_count: usize,
}

impl Workload {
    fn start(seed: u64) -> Self {
        let database = MemoryDatabase::with_chaos(seed);
        let builder = TestBroker::builder().outbox(Outbox::new(database.clone()));
        let builder = if seed.is_multiple_of(2) {
            builder.chaos(seed)
        } else {
            builder.latency(seed, Duration::from_millis(20))
        };
        let mut workload = Self {
            rng: fastrand::Rng::with_seed(!seed),
            broker: builder.start(create_router()),
            outbox: Outbox::new(database),
            instances: Default::default(),
            transactions: Default::default(),
            scheduled: Vec::new(),
            event_count: 0,
        };
        workload.start_instances();
        workload.broker.crash();
        workload.set_recurrence(Some("*/3 * * * * *"));
        workload
    }

    /// A start fails if it meets a fault.
    fn start_instances(&mut self) {
        self.outbox.database().end_outage();
        for instance in self.instances.iter_mut().filter(|instance| instance.is_none()) {
            *instance = self.broker.try_start_instance(create_router()).ok();
        }
    }

    fn set_recurrence(&mut self, expression: Option<&str>) {
        let outbox = &self.outbox;
        let update = async || {
            let mut transaction = outbox.begin().await?;
            if let Some(expression) = expression {
                let recurrence = Recurrence::new(expression, "UTC")?;
                let message = Outgoing::new("", "firings", "");
                outbox.schedule_recurring(&mut transaction, "job", recurrence, message).await?;
            } else {
                outbox.cancel_recurring(&mut transaction, "job").await?;
            }
            outbox.commit(transaction).await
        };
        assert!((0..20).any(|_| self.broker.block_on(update()).is_ok()));
    }

    /// Enqueues, schedules or cancels an event in the transaction of `key`.
    fn write_event(&mut self, key: usize) -> Result<(), OutboxError> {
        let Self { rng, broker, outbox, scheduled, .. } = self;
        let mut transaction = match self.transactions[key].take() {
            Some(transaction) => transaction,
            None => broker.block_on(outbox.begin())?,
        };
        self.event_count += 1;
        let kind = rng.u8(..8);
        let event = Event { key: (kind > 1).then_some(key), number: self.event_count };
        let message = Outgoing::new("events", "", Json(event));
        if kind == 0
            && let Some((id, event)) = scheduled.pop()
        {
            if broker.block_on(outbox.cancel(&mut transaction, id))? {
                transaction.insert((Effect::Cancelled, event));
            }
        } else if event.key.is_none() {
            let due_at = broker.wall_time() + Duration::from_millis(rng.u64(..5000));
            let id = broker.block_on(outbox.schedule(&mut transaction, message, due_at))?;
            scheduled.push((id, event));
            transaction.insert((Effect::Produced, event));
        } else {
            broker.block_on(
                outbox.enqueue(&mut transaction, message.ordering_key(key.to_string())),
            )?;
            transaction.insert((Effect::Produced, event));
        }
        self.transactions[key] = Some(transaction);
        Ok(())
    }

    /// A failed write or commit needs no handling, because the rows of `Effect` show its outcome.
    fn run_step(&mut self) {
        let key = self.rng.usize(..KEY_COUNT);
        match self.rng.u8(..100) {
            0..45 => _ = self.write_event(key),
            45..70 => {
                if let Some(transaction) = self.transactions[key].take() {
                    let _ = self.broker.block_on(self.outbox.commit(transaction));
                }
            }
            70..74 => self.transactions[key] = None,
            74..77 => {
                if let Some(instance) = self.instances[key % 2].take() {
                    if self.rng.u8(..3) == 0 { instance.handle().stop() } else { instance.crash() }
                }
            }
            77..83 => self.start_instances(),
            83 => self.outbox.database().begin_outage(),
            84 => self.broker.cut_connections(),
            85..87 => self.broker.nack_next_publish_to("events"),
            _ => {
                self.broker.advance(Duration::from_millis(self.rng.u64(..3000)));
                self.outbox.database().end_outage();
            }
        }
    }

    fn finish(&mut self) {
        self.transactions = Default::default();
        self.outbox.database().end_outage();
        self.set_recurrence(None);
        while self.instances.iter().any(Option::is_none) {
            self.start_instances();
        }
        self.broker.advance(6 * SECOND);
        self.broker.advance_until_idle();
    }

    /// Returns the events with `effect`, in commit order.
    fn list_events(&self, effect: Effect) -> Vec<Event> {
        let rows = self.outbox.database().rows::<(Effect, Event)>();
        rows.into_iter().filter(|row| row.0 == effect).map(|row| row.1).collect()
    }
}

#[track_caller]
fn assert_exactly_once(mut events: Vec<Event>, expected: &[Event], description: &str) {
    events.sort_unstable();
    assert_eq!(events, expected, "{description}");
}

#[track_caller]
fn assert_key_order(events: &[Event], description: &str) {
    for key in 0..KEY_COUNT {
        let numbers =
            events.iter().filter(|event| event.key == Some(key)).map(|event| event.number);
        let numbers = Vec::from_iter(numbers);
        assert!(numbers.is_sorted(), "{description}, key {key}: {numbers:?}");
    }
}

#[test]
fn simulation_applies_each_committed_event_once_and_in_key_order() {
    let mut committed_count = 0;
    let mut firing_count = 0;
    for seed in get_seed_range(0..8) {
        let mut workload = Workload::start(seed);
        for _ in 0..STEP_COUNT {
            workload.run_step();
        }
        workload.finish();

        let cancelled = workload.list_events(Effect::Cancelled);
        let mut expected = workload.list_events(Effect::Produced);
        expected.retain(|event| !cancelled.contains(event));
        expected.sort_unstable();
        committed_count += expected.len();

        let mut first_arrivals = workload.broker.json::<Event>("log");
        let mut seen = BTreeSet::new();
        first_arrivals.retain(|event| seen.insert(*event));
        assert_key_order(&first_arrivals, "published");
        assert_exactly_once(first_arrivals, &expected, "published");
        for effect in [Effect::Applied, Effect::Audited, Effect::Archived] {
            assert_exactly_once(workload.list_events(effect), &expected, &format!("{effect:?}"));
        }
        assert_key_order(&workload.list_events(Effect::Applied), "applied");

        let firings = workload.outbox.database().rows::<Firing>();
        let due_times = BTreeSet::from_iter(firings.iter().map(|firing| firing.0));
        assert_eq!(due_times.len(), firings.len());
        firing_count += firings.len();
    }
    assert!(committed_count > 0 && firing_count > 0);
}
