//! The handler, which has a variable duration and records its results in the history.

use super::history::{Behavior, History};
use fastrand::Rng;
use parking_lot::Mutex;
use rabbitkit_core::{
    BatchCompletion, Completion, FromMessage, Response,
    driver::{BoxFuture, Runtime},
    prelude::*,
};
use rabbitkit_testkit::abort_service;
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

/// The Unix time at which the virtual clock starts.
const CLOCK_ORIGIN: Duration = Duration::from_secs(1_893_456_000);

pub type SharedState = Arc<Mutex<HandlerState>>;

/// State that persists across restarts of the service.
pub struct HandlerState {
    pub history: History,
    /// Each invocation takes 50% to 100% of this duration.
    pub handler_time: Duration,
    pub rng: Rng,
}

pub struct Delivery {
    index: usize,
    requeue_count: u32,
    attempt: u32,
    runtime: Arc<dyn Runtime>,
    state: SharedState,
}

/// Returns the index that `message` was published with.
pub fn get_index(message: &Message) -> usize {
    message.message_id().unwrap().parse().unwrap()
}

/// Returns how often `message` has been requeued on a quorum queue.
pub fn get_requeue_count(message: &Message) -> u32 {
    let counts =
        ["x-acquired-count", "x-delivery-count"].map(|name| message.header(name)?.as_i64());
    counts.into_iter().flatten().max().unwrap_or(0) as u32
}

impl<M> FromMessage<M> for Delivery {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self {
            index: get_index(cx.message()),
            requeue_count: get_requeue_count(cx.message()),
            attempt: cx.attempt(),
            runtime: cx.publish_client().runtime().clone(),
            state: cx.state::<SharedState>().unwrap().clone(),
        })
    }
}

/// A handler's result for both modes. A blocking sleep would advance the virtual clock itself, so
/// the schedule's next step could not run until the whole backlog was handled.
pub struct HandlerFuture(BoxFuture<'static, Outcome>);

impl HandlerFuture {
    pub fn new(batch: Vec<Delivery>) -> Self {
        Self(Box::pin(handle_batch(batch)))
    }
}

impl<M> Completion<M> for HandlerFuture {
    async fn finish(self) -> Result<Response, Failure> {
        Response::from_handler_output(self.0.await)
    }
}

impl<M> BatchCompletion<M> for HandlerFuture {
    async fn finish(self, count: usize) -> Result<Vec<Outcome>, Failure> {
        Ok(vec![self.0.await; count])
    }
}

async fn handle_batch(batch: Vec<Delivery>) -> Outcome {
    let Delivery { runtime, state, .. } = &batch[0];
    let duration = {
        let mut state = state.lock();
        let fraction = 0.5 + state.rng.f64() / 2.0;
        state.handler_time.mul_f64(fraction)
    };
    runtime.sleep_until(runtime.now() + duration).await;
    let now = runtime.wall_time().duration_since(SystemTime::UNIX_EPOCH + CLOCK_ORIGIN).unwrap();
    let mut state = state.lock();
    for delivery in &batch {
        match state.history.get_behavior(delivery.index) {
            Behavior::Abort => {
                state.history.record_abort(delivery.index, delivery.requeue_count, now);
                drop(state);
                abort_service();
            }
            Behavior::FailOnce if delivery.attempt == 1 => {
                return Err(Failure::transient("the first attempt fails"));
            }
            Behavior::FailOnce | Behavior::Succeed => {}
        }
    }
    for delivery in &batch {
        state.history.record_completion(delivery.index, delivery.requeue_count, now);
    }
    Ok(())
}
