//! Runs the engines under random fault schedules.
//!
//! Chaos injects latency, reset and silent connections, outages, closed channels, memory alarms,
//! nacks, and lost confirms and acks. The schedule adds queue deletions, pauses and stops.
//! `SIMULATION_SEEDS=0..50` runs other seeds.

use crate::{
    seeds::get_seed_range,
    shop::{Publisher, SECOND},
};
use fastrand::Rng;
use parking_lot::Mutex;
use rabbitkit_core::{
    Acker, AmqpError, Async, Blocking, FromMessage, Router, StreamStart, driver::PublishClient,
    prelude::*,
};
use rabbitkit_testkit::{RabbitMqVersion, TestBroker};
use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Duration};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const OUTPUT_QUEUE: &str = "out";

#[test]
fn no_confirmed_message_is_lost_or_settled_twice_and_stop_meets_deadline() {
    let Range { start, end } = get_seed_range(0..5000);
    std::thread::scope(|scope| {
        for first_seed in [start, start + 1] {
            scope.spawn(move || (first_seed..end).step_by(2).for_each(run_seed));
        }
    });
}

/// The handlers' results, by message number.
#[derive(Default)]
struct History {
    handled: BTreeSet<u32>,
    /// The messages for which the handler's own publish was confirmed.
    forwarded: BTreeSet<u32>,
    /// The total duration of the blocking handlers, which no deadline can interrupt.
    blocked_time: Duration,
}

struct HandlerState {
    rng: Rng,
    history: History,
}

type SharedState = Arc<Mutex<HandlerState>>;

/// One handler invocation, which has a random duration and outcome.
struct Invocation {
    number: u32,
    client: PublishClient,
    shared: SharedState,
}

impl<M> FromMessage<M> for Invocation {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let shared = cx.state::<SharedState>().unwrap().clone();
        Ok(Self { number: parse_number(cx.message()), client: cx.publish_client().clone(), shared })
    }
}

impl Invocation {
    fn random_below(&self, upper_bound: u64) -> u64 {
        self.shared.lock().rng.u64(..upper_bound)
    }

    async fn run(&self) -> Outcome {
        let runtime = self.client.runtime();
        let max_millis = [1, 1, 3, 100, 8000][self.random_below(5) as usize];
        runtime
            .sleep_until(runtime.now() + Duration::from_millis(self.random_below(max_millis)))
            .await;
        match self.random_below(10) {
            0 | 1 => return Err(Failure::transient("injected transient failure")),
            2 => return Err(Failure::permanent("injected permanent failure")),
            3 | 4 => {
                self.client.publish(create_message(OUTPUT_QUEUE, self.number)).await?;
                self.shared.lock().history.forwarded.insert(self.number);
            }
            _ => {}
        }
        self.shared.lock().history.handled.insert(self.number);
        Ok(())
    }

    fn run_blocking(&self) -> Outcome {
        let runtime = self.client.runtime();
        let started_at = runtime.now();
        let outcome = runtime.block_on(self.run());
        self.shared.lock().history.blocked_time += runtime.now() - started_at;
        outcome
    }
}

fn create_message(queue: &str, number: u32) -> Outgoing {
    Outgoing::new("", queue, &number.to_be_bytes()).message_id("m")
}

fn parse_number(message: &Message) -> u32 {
    u32::from_be_bytes(message.body()[..].try_into().unwrap())
}

struct Route {
    queue: Queue,
    /// The declaration by another service, if the route uses `Queue::existing`.
    existing: Option<Queue>,
    ack: AckPolicy,
    is_stream: bool,
    /// Whether the queue outlives its connection and `ack` guarantees at-least-once delivery.
    is_lossless: bool,
}

impl Route {
    fn generate(name: &str, rng: &mut Rng) -> Self {
        use AckPolicy::{AckFirst, Auto, Manual, RequeueOnError};
        let kind = rng.u8(..10);
        let (queue, is_stream) = match kind {
            0 => (Queue::stream(name).start_at(StreamStart::First), true),
            1 => (Queue::quorum(name).single_active_consumer(), false),
            2 | 3 => (Queue::classic(name), false),
            4 => (Queue::quorum(name).delivery_limit(2), false),
            5 => (Queue::classic(name).exclusive(), false),
            _ => (Queue::quorum(name), false),
        };
        let existing = (matches!(kind, 1 | 2 | 6) && rng.bool()).then(|| queue.clone());
        let queue = if existing.is_some() { Queue::existing(name) } else { queue };
        let ack = if is_stream {
            Auto
        } else {
            [Auto, Auto, Manual, RequeueOnError, AckFirst][rng.usize(..5)]
        };
        let retry = [Retry::none(), Retry::after_secs([1]), Retry::after_secs([1, 1]).in_place()];
        let mut queue = queue.ack(ack).concurrency([1, 1, 2, 4][rng.usize(..4)]);
        queue = queue.retry(rng.choice(retry).unwrap());
        if rng.bool() {
            queue = queue.prefetch(rng.u16(1..=8));
        }
        Self { queue, existing, ack, is_stream, is_lossless: kind != 5 && ack != AckFirst }
    }
}

fn create_blocking_router(routes: &[Route]) -> Router<Blocking> {
    let settle_manually = |invocation: Invocation, acker: Acker<Blocking>| {
        let choice = invocation.random_below(8);
        match (choice, invocation.run_blocking()) {
            (0, _) => drop(acker),
            (1, _) => _ = acker.requeue(),
            (_, Ok(())) => _ = acker.ack(),
            (_, Err(failure)) => _ = acker.fail(failure),
        }
    };
    routes.iter().fold(Router::new(), |router, route| match route.ack {
        AckPolicy::Manual => router.route(route.queue.clone(), settle_manually),
        _ => router.route(route.queue.clone(), |invocation: Invocation| invocation.run_blocking()),
    })
}

fn create_async_router(routes: &[Route]) -> Router<Async> {
    // The acker outlives its handler.
    let settle_manually = async |invocation: Invocation, acker: Acker<Async>| {
        let runtime = invocation.client.runtime().clone();
        let settle_task = async move {
            match (invocation.random_below(8), invocation.run().await) {
                (0, _) => drop(acker),
                (1, _) => _ = acker.requeue().await,
                (_, Ok(())) => _ = acker.ack().await,
                (_, Err(failure)) => _ = acker.fail(failure).await,
            }
        };
        runtime.spawn("settle", Box::pin(settle_task));
    };
    routes.iter().fold(Router::new(), |router, route| match route.ack {
        AckPolicy::Manual => router.route(route.queue.clone(), settle_manually),
        _ => {
            router.route(route.queue.clone(), async |invocation: Invocation| invocation.run().await)
        }
    })
}

fn run_seed(seed: u64) {
    let mut rng = Rng::with_seed(!seed);
    let names = &["a", "b", "c"][..[1, 1, 2, 3][rng.usize(..4)]];
    let routes: Vec<_> = names.iter().map(|name| Route::generate(name, &mut rng)).collect();
    let shared =
        Arc::new(Mutex::new(HandlerState { rng: rng.fork(), history: History::default() }));
    let create_output_queue = || Queue::classic(OUTPUT_QUEUE).discard_failures();
    let version =
        if seed.is_multiple_of(3) { RabbitMqVersion::V4_3 } else { RabbitMqVersion::V4_2 };
    let builder =
        TestBroker::builder().rabbitmq_version(version).chaos(seed).drain_timeout(DRAIN_TIMEOUT);
    let existing = routes.iter().filter_map(|route| route.existing.clone());
    let builder = existing.fold(builder, |builder, queue| builder.existing(queue));
    let mut broker = match rng.u8(..3) {
        0 => builder.start(
            create_blocking_router(&routes).declare(create_output_queue()).state(shared.clone()),
        ),
        _ => builder.start(
            create_async_router(&routes).declare(create_output_queue()).state(shared.clone()),
        ),
    };

    let mut confirmed = Vec::new();
    for _ in 0..rng.u8(3..12) {
        run_random_step(&mut broker, &routes, &mut rng, &mut confirmed);
        let max_micros = [1, 2_000, 200_000, 12_000_000][rng.usize(..4)];
        broker.advance(Duration::from_micros(rng.u64(..max_micros)));
    }
    let runs_until_idle = rng.bool();
    if runs_until_idle {
        // The service is not notified when the broker retains a dead letter for a deleted queue, so
        // only a reconnect redeclares that queue.
        let to_dead_letter_queue = |route: &Route| format!("{}.dlq", route.queue.name());
        if broker.with_node(|node| {
            routes.iter().any(|route| node.queue(&to_dead_letter_queue(route)).is_none())
        }) {
            broker.cut_connections();
        }
        broker.handle().resume();
        broker.advance_until_idle();
        assert!(broker.status().is_ready(), "the service is idle but not ready");
        for route in routes.iter().filter(|route| !route.is_stream) {
            let queue_state = broker.queue(route.queue.name());
            assert_eq!(
                (queue_state.ready, queue_state.unsettled, queue_state.consumers),
                (0, 0, 1)
            );
        }
    }
    let stop_requested_at = broker.elapsed();
    let mut stop_timeout = DRAIN_TIMEOUT;
    if rng.u8(..4) == 0 {
        broker.handle().stop_now();
        stop_timeout = Duration::ZERO;
    }
    shared.lock().history.blocked_time = Duration::ZERO;
    let _ = broker.stop();
    // A drain handles a redelivered message instead of requeueing it again.
    let blocked_time = shared.lock().history.blocked_time;
    let stop_time = broker.elapsed() - stop_requested_at;
    let max_stop_time = stop_timeout + blocked_time + SECOND;
    assert!(stop_time <= max_stop_time, "the stop took {stop_time:?}, limit {max_stop_time:?}");
    // At the heartbeat timeout, the broker closes a silent connection and requeues its deliveries.
    broker.advance(SECOND * 61);
    check_invariants(&broker, &routes, &confirmed, &shared, runs_until_idle);
}

/// Runs one random step. Appends the route index and number of each confirmed message to
/// `confirmed`.
fn run_random_step(
    broker: &mut TestBroker,
    routes: &[Route],
    rng: &mut Rng,
    confirmed: &mut Vec<(usize, u32)>,
) {
    let route_index = rng.usize(..routes.len());
    let name = routes[route_index].queue.name();
    match rng.u8(..12) {
        0 => broker.handle().pause(),
        1 => broker.handle().resume(),
        2 if routes[route_index].existing.is_none() => {
            let queue = format!("{name}{}", ["", "", ".retry.1s", ".dlq"][rng.usize(..4)]);
            broker.with_node(|node| {
                if node.queue(&queue).is_some_and(|state| {
                    state.ready + state.unsettled + state.pending_dead_letters == 0
                }) {
                    node.delete_queue(&queue);
                }
            });
        }
        3 => {
            let Publisher(client) = broker.publisher();
            let number = rng.u32(..);
            if broker.block_on(client.publish(create_message(name, number))).is_ok() {
                confirmed.push((route_index, number));
            }
        }
        _ => {
            // Occasionally publishes a backlog that is long enough to change the prefetch.
            let backlog_period = if routes[route_index].existing.is_some() { 40 } else { 200 };
            let count = if rng.u8(..backlog_period) == 0 { 150 } else { rng.u8(1..=4) };
            for number in (0..count).map(|_| rng.u32(..)) {
                if broker.try_publish(create_message(name, number)).is_ok() {
                    confirmed.push((route_index, number));
                }
            }
        }
    }
}

fn check_invariants(
    broker: &TestBroker,
    routes: &[Route],
    confirmed: &[(usize, u32)],
    shared: &SharedState,
    ran_until_idle: bool,
) {
    let read_messages =
        |queue: &str| broker.with_node(|node| node.messages(queue)).unwrap_or_default();
    let history = &shared.lock().history;
    for (index, route) in routes.iter().enumerate().filter(|(_, route)| route.is_lossless) {
        let name = route.queue.name();
        let mut queue_names = vec![format!("{name}.dlq"), format!("{name}.retry.1s")];
        if !ran_until_idle {
            queue_names.push(name.to_owned());
        }
        let stored_numbers: BTreeSet<_> = queue_names
            .iter()
            .flat_map(|queue| read_messages(queue))
            .map(|message| parse_number(&message))
            .collect();
        let confirmed_numbers = confirmed
            .iter()
            .filter(|(route_index, _)| *route_index == index)
            .map(|(_, number)| number);
        let missing_count = confirmed_numbers
            .filter(|number| !history.handled.contains(number) && !stored_numbers.contains(number))
            .count();
        // A dead letter that is retained for a deleted queue is not lost, but cannot be read.
        let pending_count: usize = broker.with_node(|node| {
            node.queues()
                .filter(|(queue, _)| queue.starts_with(name))
                .map(|(_, state)| state.pending_dead_letters)
                .sum()
        });
        assert!(
            missing_count <= pending_count,
            "{missing_count} messages of {:?} were lost",
            route.queue
        );
    }
    let output_numbers: BTreeSet<_> =
        read_messages(OUTPUT_QUEUE).iter().map(parse_number).collect();
    assert!(history.forwarded.is_subset(&output_numbers), "a handler's confirmed publish was lost");
    // A second settlement would cause an "unknown delivery tag" error.
    let is_expected = |error: &&AmqpError| {
        [404, 405].contains(&error.code)
            || ["timed out", "x-stream-offset"].iter().any(|text| error.text.contains(text))
    };
    assert_eq!(
        broker.with_node(|node| node.errors().find(|error| !is_expected(error)).cloned()),
        None
    );
}
