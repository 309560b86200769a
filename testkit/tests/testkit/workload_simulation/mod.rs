//! Runs a service under random deployments and workloads.
//!
//! A schedule mixes backlogs, low-rate traffic, clean restarts, pauses, changes of handler speed
//! and message size, poison messages, kills and connection losses. No message may be lost, no
//! healthy message may be dead-lettered, and an ordered route must keep its order.
//!
//! `SIMULATION_SEEDS=0..50` runs other seeds. A range of one seed prints that run's history.

mod handler;
mod history;
mod scenario;

use crate::{seeds::get_seed_range, shop::SECOND};
use fastrand::Rng;
use handler::{HandlerState, SharedState, get_index, get_requeue_count};
use history::{Behavior, History};
use parking_lot::Mutex;
use rabbitkit_core::{Async, Blocking, prelude::*};
use rabbitkit_testkit::TestBroker;
use scenario::{DRAIN_TIMEOUT, MAX_LATENCY, Network, OTHER_QUEUE, QUEUE, Scenario, choose};
use std::{
    collections::BTreeSet,
    marker::PhantomData,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

const THREAD_COUNT: usize = 2;
/// More restarts than the default delivery limit.
const RESTART_BURST_LENGTH: usize = 25;
const MAX_POISON_COUNT: u32 = 2;
/// Enough for every poison message to reach the delivery limit, and for chaos to fail some starts.
const MAX_RESTART_COUNT: usize = 100;

/// Every body is a slice of this buffer.
static PAYLOAD: LazyLock<Bytes> = LazyLock::new(|| vec![0; 2 << 20].into());

#[test]
fn no_healthy_message_is_lost_dead_lettered_or_reordered() {
    check_seeds(get_seed_range(0..400));
}

#[test]
fn pause_keeps_order_while_requeued_message_is_in_flight() {
    run_seed(946, false).unwrap();
}

#[test]
fn existing_queue_keeps_poison_message_when_republish_is_interrupted() {
    run_seed(1254, false).unwrap();
}

#[test]
fn poison_message_that_aborts_drain_loses_no_acks() {
    run_seed(400, false).unwrap();
}

fn check_seeds(seeds: Range<u64>) {
    let is_traced = seeds.end - seeds.start == 1;
    let failures = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for offset in 0..THREAD_COUNT {
            let thread_seeds = seeds.clone().skip(offset).step_by(THREAD_COUNT);
            scope.spawn(|| {
                let errors: Vec<_> =
                    thread_seeds.filter_map(|seed| run_seed(seed, is_traced).err()).collect();
                failures.lock().extend(errors);
            });
        }
    });
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures.join("\n"));
}

fn run_seed(seed: u64, is_traced: bool) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario::generate(&mut rng);
    let simulate = || {
        if scenario.is_blocking {
            Simulation::<Blocking>::start(&scenario, rng, seed, is_traced).run()
        } else {
            Simulation::<Async>::start(&scenario, rng, seed, is_traced).run()
        }
    };
    // The test broker panics if the service is in a busy loop or never becomes idle.
    let result = catch_unwind(AssertUnwindSafe(simulate)).unwrap_or(Err("panicked".into()));
    result.map_err(|error| format!("seed {seed}: {error}; {scenario:?}"))
}

#[derive(Clone, Copy, Debug)]
enum Step {
    PublishBacklog { message_count: usize },
    PublishAtInterval { message_count: usize, interval: Duration },
    PublishPoison,
    SetHandlerTime(Duration),
    SetBodySize(usize),
    Restart { restart_count: usize, max_uptime: Duration },
    Pause(Duration),
    Kill,
    CutConnections,
}

struct Simulation<'a, M> {
    scenario: &'a Scenario,
    broker: TestBroker,
    state: SharedState,
    rng: Rng,
    key_count: u32,
    body_size: usize,
    remaining_poison_count: u32,
    /// Kills and connection losses. Each counts toward the delivery limit of the message that is
    /// being handled, whatever the client does, so a run has fewer than half of that limit.
    remaining_fault_count: u32,
    mode: PhantomData<M>,
}

impl<'a, M: 'static> Simulation<'a, M> {
    fn start(scenario: &'a Scenario, mut rng: Rng, seed: u64, is_traced: bool) -> Self {
        let state = Arc::new(Mutex::new(HandlerState {
            history: History::new(scenario.network == Network::Chaos, is_traced),
            handler_time: choose_handler_time(&mut rng),
            rng: rng.fork(),
        }));
        let broker = scenario.configure_broker(seed).start(scenario.create_router::<M>(&state));
        // A classic queue has no delivery limit, so it would redeliver a poison message for ever.
        let has_poison = scenario.is_quorum && rng.u8(..3) == 0;
        let has_faults = rng.u8(..3) == 0;
        Self {
            scenario,
            broker,
            state,
            key_count: choose(&mut rng, [1, 3, 16, 200]),
            body_size: 100,
            remaining_poison_count: if has_poison { MAX_POISON_COUNT } else { 0 },
            remaining_fault_count: if has_faults {
                (scenario.get_delivery_limit() - 1) / 2
            } else {
                0
            },
            rng,
            mode: PhantomData,
        }
    }

    fn run(mut self) -> Result<(), String> {
        let result = self.run_schedule().and_then(|()| self.finish());
        if let Some(trace) = &self.state.lock().history.trace {
            println!("{trace}\n{}", self.broker.report());
        }
        result
    }

    fn run_schedule(&mut self) -> Result<(), String> {
        // Latency begins after the first start, whose round trips therefore took no time.
        self.restart_service()?;
        for _ in 0..self.rng.u8(4..14) {
            let step = self.generate_step();
            self.trace_event(format_args!("{step:?}"));
            self.execute_step(step)?;
            let max_delay =
                Duration::from_millis(choose(&mut self.rng, [0, 5, 100, 2_000, 10_000]));
            self.advance_randomly(max_delay)?;
        }
        Ok(())
    }

    fn generate_step(&mut self) -> Step {
        let rng = &mut self.rng;
        let delay = Duration::from_millis(choose(rng, [2, 50, 500, 3_000]));
        match rng.u8(..16) {
            0 | 1 => Step::SetHandlerTime(choose_handler_time(rng)),
            2 => Step::SetBodySize(choose(rng, [100, 100 << 10, PAYLOAD.len()])),
            3 => Step::PublishAtInterval { message_count: rng.usize(1..30), interval: delay },
            4 | 5 => Step::Restart { restart_count: rng.usize(1..4), max_uptime: delay },
            6 => Step::Restart { restart_count: RESTART_BURST_LENGTH, max_uptime: delay },
            7 => Step::Pause(delay),
            8 | 9 if self.remaining_poison_count > 0 => Step::PublishPoison,
            10 if self.remaining_fault_count > 0 => Step::Kill,
            11 if self.remaining_fault_count > 0 => Step::CutConnections,
            _ => Step::PublishBacklog { message_count: choose(rng, [3, 20, 100, 300]) },
        }
    }

    fn execute_step(&mut self, step: Step) -> Result<(), String> {
        match step {
            Step::PublishBacklog { message_count } => self.publish_messages(message_count, None),
            Step::PublishAtInterval { message_count, interval } => {
                for _ in 0..message_count {
                    self.publish_messages(1, None);
                    self.advance_randomly(interval)?;
                }
            }
            Step::PublishPoison => {
                self.remaining_poison_count -= 1;
                let message_count = choose(&mut self.rng, [1, 10, 100]);
                let poison_offset = self.rng.usize(..message_count);
                self.publish_messages(message_count, Some(poison_offset));
            }
            Step::SetHandlerTime(handler_time) => self.state.lock().handler_time = handler_time,
            Step::SetBodySize(body_size) => self.body_size = body_size,
            Step::Restart { restart_count, max_uptime } => {
                for _ in 0..restart_count {
                    self.restart_service()?;
                    self.advance_randomly(max_uptime)?;
                }
            }
            Step::Pause(max_duration) => {
                self.broker.handle().pause();
                self.advance_randomly(max_duration)?;
                self.broker.handle().resume();
            }
            Step::Kill | Step::CutConnections => {
                self.remaining_fault_count -= 1;
                self.state.lock().history.record_unclean_disconnect();
                match step {
                    Step::Kill => self.broker.crash(),
                    _ => {
                        self.broker.cut_connections();
                        // Lets the reset arrive, because a stop that detects it returns an error.
                        self.broker.advance(MAX_LATENCY);
                    }
                }
            }
        }
        Ok(())
    }

    fn publish_messages(&mut self, message_count: usize, poison_offset: Option<usize>) {
        let create_message = |offset| {
            let behavior = if poison_offset == Some(offset) {
                Behavior::Abort
            } else if self.scenario.retries_in_place && self.rng.u8(..20) == 0 {
                Behavior::FailOnce
            } else {
                Behavior::Succeed
            };
            let key = self.rng.u32(..self.key_count);
            let index = self.state.lock().history.record_publish(Some(key), behavior);
            Outgoing::new("", QUEUE, PAYLOAD.slice(..self.body_size))
                .message_id(index.to_string())
                .correlation_id(key.to_string())
        };
        let mut messages: Vec<_> = (0..message_count).map(create_message).collect();
        if self.scenario.has_other_route {
            for _ in 0..message_count.min(10) {
                let index = self.state.lock().history.record_publish(None, Behavior::Succeed);
                messages.push(Outgoing::new("", OTHER_QUEUE, "").message_id(index.to_string()));
            }
        }
        self.broker.publish_all(messages);
    }

    /// Advances the clock by up to `max_duration`, then restarts the service if it has crashed.
    fn advance_randomly(&mut self, max_duration: Duration) -> Result<(), String> {
        self.broker.advance(max_duration.mul_f64(self.rng.f64()));
        if self.broker.has_crashed() { self.restart_service() } else { Ok(()) }
    }

    fn stop_service(&mut self) -> Result<(), String> {
        self.trace_event(format_args!("stopping"));
        let requested_at = self.broker.elapsed();
        let result = self.broker.stop();
        let stop_time = self.broker.elapsed() - requested_at;
        if stop_time > DRAIN_TIMEOUT + SECOND {
            return Err(format!("a stop took {stop_time:?}"));
        }
        let is_clean = !self.broker.has_crashed() && self.scenario.network != Network::Chaos;
        match result {
            Err(error) if is_clean => Err(format!("a clean stop failed: {error}")),
            _ => Ok(()),
        }
    }

    fn restart_service(&mut self) -> Result<(), String> {
        self.stop_service()?;
        for _ in 0..MAX_RESTART_COUNT {
            // Simulates the startup time of a process.
            self.broker.advance(Duration::from_millis(50));
            self.trace_event(format_args!("starting"));
            match self.broker.restart(self.scenario.create_router::<M>(&self.state)) {
                Ok(()) => return Ok(()),
                Err(_) if self.scenario.network == Network::Chaos => {}
                Err(error) => return Err(format!("a start failed: {error}")),
            }
        }
        Err(format!("{MAX_RESTART_COUNT} starts failed"))
    }

    /// Runs the service until the queues are empty, and checks the invariants.
    fn finish(&mut self) -> Result<(), String> {
        for _ in 0..MAX_RESTART_COUNT {
            self.broker.advance_until_idle();
            if !self.broker.has_crashed() {
                break;
            }
            self.restart_service()?;
        }
        let mut dead_letters = BTreeSet::new();
        for queue in self.scenario.get_queue_names() {
            let queue_state = self.broker.queue(queue);
            if queue_state.ready + queue_state.unsettled > 0 {
                return Err(format!("the service is idle, and {queue} has {queue_state:?}"));
            }
            dead_letters
                .extend(self.broker.messages(&format!("{queue}.dlq")).iter().map(get_index));
        }
        self.stop_service()?;
        let history = &self.state.lock().history;
        history.check_outcomes(&dead_letters)?;
        history.check_order(self.scenario.get_order_scope())
    }

    /// Adds `event` to the history, with the index and requeue count of the first ready messages.
    fn trace_event(&self, event: std::fmt::Arguments<'_>) {
        let history = &mut self.state.lock().history;
        if history.trace.is_none() {
            return;
        }
        let describe = |message: &Message| (get_index(message), get_requeue_count(message));
        let ready: Vec<_> = self.broker.messages(QUEUE).iter().take(12).map(describe).collect();
        let prefetch = self.broker.status().snapshot().consumers[0].prefetch;
        let unacked_count = self.broker.queue(QUEUE).unsettled;
        history.trace_event(
            self.broker.elapsed(),
            format_args!("{event}: prefetch {prefetch}, {unacked_count} unacked, ready {ready:?}"),
        );
    }
}

fn choose_handler_time(rng: &mut Rng) -> Duration {
    Duration::from_micros(choose(rng, [0, 100, 100, 5_000, 100_000, 1_000_000, 3_000_000]))
}
