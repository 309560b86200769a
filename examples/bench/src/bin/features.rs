//! The cost of each feature per message: the median time spent in the pipeline. It runs on the test
//! broker, so the results include no network or RabbitMQ. Redis is a real server on loopback.
//!
//! ```text
//! cargo run --release --manifest-path examples/bench/Cargo.toml --bin features
//! ```

#![forbid(unsafe_code)]

use clap::Parser;
use parking_lot::Mutex;
use rabbitkit_bench::{median, warn_if_debug_build};
use rabbitkit_conformance::RedisServer;
use rabbitkit_core::{Blocking, Body, IntoBody, Router, Transform, TransformMessage, prelude::*};
use rabbitkit_sync::{Publisher, Redis};
use rabbitkit_testkit::TestBroker;
use serde::{Deserialize, Serialize};
use std::{
    hint::black_box,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Measures the time per message of each pipeline feature
#[derive(Parser)]
struct Options {
    /// Messages of 300 bytes to time for each feature
    #[arg(long, default_value = "2001")]
    small_messages: NonZeroUsize,
    /// Messages of 1 MiB to time for each feature
    #[arg(long, default_value = "21")]
    large_messages: NonZeroUsize,
}

type App = Router<Blocking>;

#[derive(Clone, Serialize, Deserialize, prost::Message)]
struct Order {
    #[prost(message, repeated, tag = "1")]
    lines: Vec<Line>,
}

#[derive(Clone, Serialize, Deserialize, prost::Message)]
struct Line {
    #[prost(string, tag = "1")]
    sku: String,
    #[prost(uint32, tag = "2")]
    cents: u32,
}

/// Returns an order whose JSON is about `size` bytes long.
fn build_order(size: usize) -> Order {
    let line = |index: u32| {
        let hash = index.wrapping_mul(2_654_435_761);
        Line { sku: format!("{hash:08x}"), cents: 1000 + hash % 9000 }
    };
    Order { lines: (0..size as u32 / 32).map(line).collect() }
}

static TIMER_STARTED_AT: Mutex<Option<Instant>> = Mutex::new(None);
static SAMPLE_MICROS: Mutex<Vec<f64>> = Mutex::new(Vec::new());

fn start_timer() -> Outcome {
    *TIMER_STARTED_AT.lock() = Some(Instant::now());
    Ok(())
}

fn stop_timer() -> Outcome {
    if let Some(started_at) = TIMER_STARTED_AT.lock().take() {
        let micros = started_at.elapsed().as_secs_f64() * 1e6;
        SAMPLE_MICROS.lock().push(micros);
    }
    Ok(())
}

/// Removes the recorded samples, of which there must be `expected_count`, and returns their median.
fn take_median_micros(expected_count: usize) -> f64 {
    let samples = std::mem::take(&mut *SAMPLE_MICROS.lock());
    assert_eq!(samples.len(), expected_count);
    median(samples).expect("the message counts are nonzero")
}

/// A transform that only calls its hooks. Two of them time the transform between them.
struct TransformHooks {
    on_apply: fn() -> Outcome,
    on_undo: fn() -> Outcome,
}

const OUTER_HOOKS: TransformHooks = TransformHooks { on_apply: start_timer, on_undo: stop_timer };
const INNER_HOOKS: TransformHooks = TransformHooks { on_apply: stop_timer, on_undo: start_timer };

impl Transform for TransformHooks {
    fn apply(&self, _: &mut TransformMessage) -> Outcome {
        (self.on_apply)()
    }

    fn undo(&self, _: &mut TransformMessage) -> Outcome {
        (self.on_undo)()
    }

    fn input_size(&self, _: &TransformMessage) -> usize {
        0
    }
}

/// Times the inner middleware and the handler.
struct TimingLayer;

impl Middleware for TimingLayer {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        start_timer()?;
        next.run(cx).await?;
        stop_timer()
    }
}

struct NoOp;

impl Middleware for NoOp {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        next.run(cx).await
    }
}

impl Dependency for NoOp {
    async fn build(_: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self)
    }
}

#[derive(Deserialize)]
struct Tenant(String);

fn build_queue() -> Queue {
    Queue::classic("q").bind(Exchange::topic("shop"), "order.{region}")
}

fn build_message(body: Body, index: usize) -> Outgoing {
    let id = format!("{}-{index}", body.bytes.len());
    Outgoing::new("shop", "order.eu", body).message_id(id).header("tenant", "acme").reply_to("gone")
}

fn encode_json(order: Order) -> Body {
    Json(order).into_body().unwrap()
}

fn print_row(name: &str, [small, large]: [f64; 2]) {
    println!("| {name} | {small:.2} | {large:.2} |");
}

struct Benchmark {
    /// The body size and the message count of each column.
    workloads: [(usize, usize); 2],
}

impl Benchmark {
    /// Prints the time that the router's middleware, extractors and handler take.
    fn measure_handler(
        &self,
        name: &str,
        encode: fn(Order) -> Body,
        build_router: impl Fn() -> App,
    ) {
        let measure = |(body_size, message_count)| {
            let mut broker = TestBroker::start(App::new().merge(build_router()).layer(TimingLayer));
            let body = encode(build_order(body_size));
            broker.publish_all((0..message_count).map(|index| build_message(body.clone(), index)));
            broker.advance_until_idle();
            take_median_micros(message_count)
        };
        print_row(name, self.workloads.map(measure));
    }

    /// Prints the time that `transform` takes on publishing, and on receiving.
    fn measure_transform(&self, name: &str, transform: impl Transform + Clone) {
        let measure = |(body_size, message_count)| {
            let mut broker = TestBroker::start(App::new().declare(build_queue()));
            let body = encode_json(build_order(body_size));
            let publisher: Publisher = broker.publisher();
            let publisher = publisher
                .transform(OUTER_HOOKS)
                .transform(transform.clone())
                .transform(INNER_HOOKS);
            let messages = (0..message_count).map(|index| build_message(body.clone(), index));
            publisher.publish_all(messages).into_iter().for_each(Result::unwrap);
            let apply_micros = take_median_micros(message_count);

            let router = App::new()
                .transform(OUTER_HOOKS)
                .transform(transform.clone())
                .transform(INNER_HOOKS);
            broker.restart(router.route(build_queue(), || ())).unwrap();
            broker.advance_until_idle();
            (apply_micros, take_median_micros(message_count))
        };
        let micros = self.workloads.map(measure);
        print_row(&format!("{name}, publishing"), micros.map(|(apply, _)| apply));
        print_row(&format!("{name}, receiving"), micros.map(|(_, undo)| undo));
    }
}

fn main() {
    let options = Options::parse();
    warn_if_debug_build();
    let benchmark = Benchmark {
        workloads: [(300, options.small_messages.get()), (1 << 20, options.large_messages.get())],
    };
    let build_empty_router = || App::new().route(build_queue(), || ());
    println!("| µs per message | 300 B | 1 MiB |\n|---|---:|---:|");
    benchmark.measure_handler("An empty handler", encode_json, build_empty_router);
    benchmark.measure_handler("One middleware", encode_json, || build_empty_router().layer(NoOp));
    benchmark.measure_handler("`Json`", encode_json, || {
        App::new().route(build_queue(), |order: Json<Order>| drop(black_box(order)))
    });
    benchmark.measure_handler(
        "`MsgPack`",
        |order| MsgPack(order).into_body().unwrap(),
        || App::new().route(build_queue(), |order: MsgPack<Order>| drop(black_box(order))),
    );
    benchmark.measure_handler(
        "`Protobuf`",
        |order| Protobuf(order).into_body().unwrap(),
        || App::new().route(build_queue(), |order: Protobuf<Order>| drop(black_box(order))),
    );
    benchmark.measure_handler("`Decoded`, to JSON", encode_json, || {
        App::new().route(build_queue(), |order: Decoded<(MsgPack<Order>, Json<Order>)>| {
            drop(black_box(order))
        })
    });
    benchmark.measure_handler("`Header`", encode_json, || {
        App::new().route(build_queue(), |header: Header<Tenant>| drop(black_box(header.0.0)))
    });
    benchmark.measure_handler("`Path`", encode_json, || {
        App::new().route(build_queue(), |path: Path<String>| drop(black_box(path)))
    });
    benchmark.measure_handler("`Depends`", encode_json, || {
        App::new().route(build_queue(), |_: Depends<NoOp>| ())
    });
    benchmark.measure_handler("Third of three handlers", encode_json, || {
        let handlers = Handlers::new().key("a.*", || ()).key("b.#", || ()).key("order.*", || ());
        App::new().dispatch(build_queue(), handlers)
    });
    benchmark.measure_handler("`Reply`, confirmed in memory", encode_json, || {
        App::new().route(build_queue(), |body: Bytes| Reply(body))
    });
    benchmark.measure_handler("Timeout", encode_json, || {
        App::new().route(build_queue().timeout(TIMEOUT), || ())
    });
    benchmark.measure_handler("`RateLimit`", encode_json, || {
        build_empty_router().layer(RateLimit::per_second(u32::MAX))
    });
    benchmark.measure_handler("`CircuitBreaker`", encode_json, || {
        build_empty_router().layer(CircuitBreaker::new(5, TIMEOUT))
    });
    benchmark.measure_handler("`Dedup`, in memory", encode_json, || {
        build_empty_router().layer(Dedup::new(MemoryStore::new()))
    });
    let redis = RedisServer::start();
    benchmark.measure_handler("`Dedup`, on Redis", encode_json, || {
        build_empty_router().layer(Dedup::new(Redis::store(&redis.url()).unwrap()))
    });
    benchmark.measure_transform("gzip", Compression::gzip().threshold(0));
    benchmark.measure_transform("zstd", Compression::zstd().threshold(0));
    benchmark.measure_transform("`Signing`", Signing::new([1; 32]).unwrap());
}
