//! A consumer engine that runs five middleware and three extractors, with no decoding and no I/O.
//!
//! The `pipeline` benchmark in `examples/fixture` includes this file too, so that it times the
//! pipeline whose allocations are tested here.

use futures_util::FutureExt;
use rabbitkit_core::driver::{
    BoxFuture, BrokerOptions, Command, ConsumerEngine, Event, ExecutionMode, Generation, InlineJob,
    MethodResponse, PublishEngine, PublishLauncher, Runtime, ServerInfo, ServerVersion,
    StateMachine,
};
use rabbitkit_sync::prelude::*;
use std::{
    hint::black_box,
    pin::Pin,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant, SystemTime},
};

/// The prefetch, and the number of messages that one `run_window` handles.
pub const WINDOW_SIZE: u64 = 256;

struct PassThrough;

impl Middleware for PassThrough {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        black_box(cx.attempt());
        next.run(cx).await
    }
}

/// Provides a real clock, and stubs for what the handler does not use.
struct StubRuntime;

impl Runtime for StubRuntime {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u128 {
        0
    }

    fn sleep_until(&self, _: Instant) -> BoxFuture<'static, ()> {
        Box::pin(std::future::pending())
    }

    fn spawn(&self, _: &'static str, _: BoxFuture<'static, ()>) {}

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn wait(&self, _: Pin<&mut dyn Future<Output = ()>>) {
        unreachable!("the handler never waits");
    }
}

/// Stores the publish engine, which is never polled.
struct StubLauncher<'a>(&'a mut Option<PublishEngine>);

impl PublishLauncher for StubLauncher<'_> {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        Arc::new(StubRuntime)
    }

    fn launch(self, engine: PublishEngine, _: &Config) {
        *self.0 = Some(engine);
    }
}

/// A consumer engine whose connections and AMQP methods all succeed immediately.
pub struct PipelineFixture {
    engine: ConsumerEngine,
    channel: Generation,
    delivery_tag: u64,
    _publish_engine: Option<PublishEngine>,
}

impl PipelineFixture {
    pub fn new() -> Self {
        let handler = |body: Bytes, State::<u64>(state), Attempt(attempt)| {
            black_box((body, state, attempt));
        };
        let router = Router::new().route(Queue::quorum("q").prefetch(WINDOW_SIZE as u16), handler);
        let router = router.state(7_u64).layer((
            PassThrough,
            PassThrough,
            PassThrough,
            PassThrough,
            PassThrough,
        ));
        let prepared =
            BrokerOptions::new(Config::default()).prepare(router, Arc::new(StubRuntime)).unwrap();
        let mut publish_engine = None;
        let launch = prepared
            .launcher
            .launch(StubLauncher(&mut publish_engine), ExecutionMode::InlineIfPossible);
        let engine = launch.now_or_never().unwrap().unwrap();
        let mut fixture = Self {
            engine,
            channel: Generation::default(),
            delivery_tag: 0,
            _publish_engine: publish_engine,
        };
        fixture.execute_commands();
        fixture
    }

    fn execute_commands(&mut self) {
        let now = Instant::now();
        self.engine.advance(Waker::noop(), now);
        while let Some(command) = self.engine.poll_command() {
            let event = match command {
                Command::Connect { connection, .. } => {
                    let server = ServerInfo::rabbitmq(ServerVersion::new(4, 2, 5), 131_072);
                    Event::Connected { connection, server }
                }
                Command::SendMethod { channel, .. } => {
                    self.channel = self.channel.max(channel);
                    Event::Responded { channel, response: MethodResponse::Done }
                }
                _ => continue,
            };
            self.engine.handle_event(event, now);
            self.engine.advance(Waker::noop(), now);
        }
    }

    /// Delivers `WINDOW_SIZE` messages, and passes `measure` a function that runs their handlers.
    pub fn run_window(&mut self, measure: impl FnOnce(&mut dyn FnMut())) {
        let now = Instant::now();
        for _ in 0..WINDOW_SIZE {
            self.delivery_tag += 1;
            let message = Message::from_wire(
                b"shop",
                b"order.created",
                Bytes::new(),
                Bytes::from_static(&[0; 300]),
            );
            self.engine.handle_event(
                Event::Delivered { channel: self.channel, tag: self.delivery_tag, message },
                now,
            );
        }
        self.execute_commands();
        let mut jobs: Vec<InlineJob> =
            std::iter::from_fn(|| self.engine.next_inline_job(now)).collect();
        assert_eq!(jobs.len() as u64, WINDOW_SIZE);
        let mut results = Vec::with_capacity(jobs.len());
        measure(&mut || {
            results.extend(jobs.drain(..).map(|mut job| job.run().now_or_never().unwrap()))
        });
        for result in results {
            self.engine.complete_inline_job(result, Duration::ZERO, now);
        }
    }
}
