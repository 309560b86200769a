//! The route, the broker and the network of one run.

use super::{
    handler::{Delivery, HandlerFuture, SharedState},
    history::OrderScope,
};
use fastrand::Rng;
use rabbitkit_core::{Router, prelude::*};
use rabbitkit_testkit::{Builder, RabbitMqVersion, TestBroker};
use std::time::Duration;

pub const QUEUE: &str = "jobs";
/// A second route with nothing configured, whose messages are all healthy.
pub const OTHER_QUEUE: &str = "other";
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);
pub const MAX_LATENCY: Duration = Duration::from_millis(20);
const DEFAULT_DELIVERY_LIMIT: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessingMode {
    Sequential,
    Keyed { concurrency: usize },
    Unordered { concurrency: usize },
    Batched { size: usize, concurrency: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Instant,
    Latency(Duration),
    Chaos,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub is_blocking: bool,
    pub is_quorum: bool,
    is_single_active: bool,
    pub network: Network,
    pub retries_in_place: bool,
    pub has_other_route: bool,
    prefetch: Option<u16>,
    processing_mode: ProcessingMode,
    version: RabbitMqVersion,
    /// Whether another program has declared the queue, without a dead-letter exchange.
    is_existing: bool,
    delivery_limit: Option<u32>,
    consumer_timeout: Option<Duration>,
    attempts_per_second: Option<u32>,
}

pub fn choose<T: Copy, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    options[rng.usize(..N)]
}

impl Scenario {
    pub fn generate(rng: &mut Rng) -> Self {
        let concurrency = choose(rng, [2, 4, 8]);
        let processing_mode = match rng.u8(..8) {
            0..3 => ProcessingMode::Sequential,
            3..6 => ProcessingMode::Keyed { concurrency },
            6 => ProcessingMode::Unordered { concurrency },
            _ => ProcessingMode::Batched {
                size: choose(rng, [5, 50]),
                concurrency: choose(rng, [1, 2]),
            },
        };
        let network = match rng.u8(..8) {
            0 => Network::Instant,
            1 => Network::Chaos,
            _ => Network::Latency(MAX_LATENCY / choose(rng, [100, 10, 1])),
        };
        let is_quorum = rng.u8(..5) > 0;
        let is_existing = rng.u8(..3) == 0;
        let prefetch = (rng.u8(..8) == 0).then(|| choose(rng, [1, 4, 16]));
        // Chaos ends more connections than a small limit allows.
        let can_lower_limit = is_quorum && !is_existing && network != Network::Chaos;
        let can_lower_timeout = is_quorum && prefetch.is_none();
        Self {
            is_blocking: rng.bool(),
            is_quorum,
            is_single_active: rng.u8(..3) == 0,
            network,
            retries_in_place: !matches!(processing_mode, ProcessingMode::Batched { .. })
                && rng.u8(..6) == 0,
            prefetch,
            processing_mode,
            version: choose(
                rng,
                [RabbitMqVersion::V4_2, RabbitMqVersion::V4_2, RabbitMqVersion::V4_3],
            ),
            is_existing,
            delivery_limit: (can_lower_limit && rng.u8(..6) == 0).then(|| choose(rng, [5, 10])),
            consumer_timeout: (can_lower_timeout && rng.u8(..6) == 0)
                .then_some(Duration::from_mins(1)),
            has_other_route: rng.u8(..4) == 0,
            attempts_per_second: (rng.u8(..10) == 0).then(|| choose(rng, [5, 200])),
        }
    }

    pub fn get_delivery_limit(&self) -> u32 {
        self.delivery_limit.unwrap_or(DEFAULT_DELIVERY_LIMIT)
    }

    pub fn get_order_scope(&self) -> OrderScope {
        match self.processing_mode {
            // A silent connection keeps its deliveries until the broker's heartbeat timeout. Only a
            // single active consumer stops the next connection from receiving later messages.
            _ if self.network == Network::Chaos && !self.is_single_active => OrderScope::None,
            ProcessingMode::Sequential | ProcessingMode::Batched { concurrency: 1, .. } => {
                OrderScope::Queue
            }
            ProcessingMode::Keyed { .. } => OrderScope::Key,
            ProcessingMode::Unordered { .. } | ProcessingMode::Batched { .. } => OrderScope::None,
        }
    }

    pub fn configure_broker(&self, seed: u64) -> Builder<TestBroker> {
        let mut builder = TestBroker::builder()
            .rabbitmq_version(self.version)
            .drain_timeout(DRAIN_TIMEOUT)
            .consumer_timeout_check_interval(Duration::from_secs(5));
        if self.is_existing {
            builder = builder.existing(self.create_declaration().discard_failures());
        }
        match self.network {
            Network::Instant => builder,
            Network::Latency(max_latency) => builder.latency(seed, max_latency),
            Network::Chaos => builder.chaos(seed),
        }
    }

    pub fn create_router<M: 'static>(&self, state: &SharedState) -> Router<M> {
        let mut queue =
            if self.is_existing { Queue::existing(QUEUE) } else { self.create_declaration() };
        if let Some(prefetch) = self.prefetch {
            queue = queue.prefetch(prefetch);
        }
        if self.retries_in_place {
            queue = queue.retry(Retry::after_secs([1]).in_place());
        }
        let handle_one = |delivery: Delivery| HandlerFuture::new(vec![delivery]);
        let router = Router::new();
        let mut router = match self.processing_mode {
            ProcessingMode::Sequential => router.route(queue, handle_one),
            ProcessingMode::Keyed { concurrency } => router
                .route(queue.concurrency(concurrency).order_by(OrderBy::CorrelationId), handle_one),
            ProcessingMode::Unordered { concurrency } => {
                router.route(queue.concurrency(concurrency), handle_one)
            }
            ProcessingMode::Batched { size, concurrency } => {
                // A fixed prefetch must hold a whole batch for each worker.
                if let Some(prefetch) = self.prefetch {
                    queue = queue.prefetch(prefetch.max((size * concurrency) as u16));
                }
                let batching = Batching::new(size, Duration::from_millis(50));
                router.route_batch(queue.concurrency(concurrency), batching, HandlerFuture::new)
            }
        };
        if let Some(rate) = self.attempts_per_second {
            router = router.layer(RateLimit::per_second(rate));
        }
        if self.has_other_route {
            router = Router::new().merge(router).route(Queue::quorum(OTHER_QUEUE), handle_one);
        }
        router.state(state.clone())
    }

    pub fn get_queue_names(&self) -> &'static [&'static str] {
        if self.has_other_route { &[QUEUE, OTHER_QUEUE] } else { &[QUEUE] }
    }

    fn create_declaration(&self) -> Queue {
        let mut queue = if self.is_quorum { Queue::quorum(QUEUE) } else { Queue::classic(QUEUE) };
        if self.is_single_active {
            queue = queue.single_active_consumer();
        }
        if let Some(limit) = self.delivery_limit {
            queue = queue.delivery_limit(limit);
        }
        if let Some(timeout) = self.consumer_timeout {
            queue = queue.consumer_timeout(timeout);
        }
        queue
    }
}
