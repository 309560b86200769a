//! Handlers, extractors and synchronization that work in both blocking and async routers.

use futures_channel::oneshot;
use futures_util::{FutureExt, future::Shared};
use parking_lot::Mutex;
use rabbitkit_core::{
    AckError, Acker, Async, Blocking, Completion, FromMessage, IntoResponse, Response, Settled,
    driver::{BoxFuture, PublishClient},
    prelude::*,
};
use std::{future::ready, sync::Arc, time::Duration};

/// A handler's return value that a router of either mode accepts.
pub struct HandlerFuture(BoxFuture<'static, Result<Response, Failure>>);

impl<M> Completion<M> for HandlerFuture {
    fn finish(self) -> impl Future<Output = Result<Response, Failure>> + Send {
        self.0
    }
}

/// Returns a handler result that completes immediately with `outcome`.
pub fn finish_now(outcome: Outcome) -> HandlerFuture {
    finish_after(ready(outcome))
}

/// Returns a handler result that completes with the output of `work`. `work` may await only a
/// [`HandlerIo`], a [`Gate`] or a [`HandlerMode`] method.
pub fn finish_after(work: impl Future<Output = Outcome> + Send + 'static) -> HandlerFuture {
    HandlerFuture(Box::pin(work.map(Response::from_handler_output)))
}

/// The equivalent of [`HandlerFuture`] for a batch handler.
pub struct BatchOutcomes(pub Vec<Outcome>);

impl<M> rabbitkit_core::BatchCompletion<M> for BatchOutcomes {
    async fn finish(self, count: usize) -> Result<Vec<Outcome>, Failure> {
        rabbitkit_core::BatchOutcome::into_outcomes(self.0, count)
    }
}

/// Returns a handler result that completes immediately with a `value` to publish.
pub fn finish_with_value(value: impl IntoResponse) -> HandlerFuture {
    HandlerFuture(Box::pin(ready(Response::from_handler_output(value))))
}

/// An extractor for publishing and sleeping in either mode.
#[derive(Clone)]
pub struct HandlerIo(pub PublishClient);

impl HandlerIo {
    /// Sleeps for `duration` on the broker's clock, which is virtual on the test broker.
    pub async fn sleep(&self, duration: Duration) {
        let runtime = self.0.runtime();
        runtime.sleep_until(runtime.now() + duration).await;
    }
}

impl<M> FromMessage<M> for HandlerIo {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.publish_client()))
    }
}

type AckFuture = BoxFuture<'static, Result<(), AckError>>;

/// The methods of `Acker`, with one signature for both modes.
pub trait HandlerMode: Sized + Send + 'static {
    /// `Acker::ack`.
    fn ack(acker: Acker<Self>) -> AckFuture;
    /// `Acker::fail`.
    fn fail(acker: Acker<Self>, failure: Failure) -> AckFuture;
    /// `Acker::requeue`.
    fn requeue(acker: Acker<Self>) -> AckFuture;
    /// `Acker::reject`.
    fn reject(acker: Acker<Self>) -> AckFuture;
}

macro_rules! impl_handler_mode {
    ($mode:ty, $wrap:path) => {
        impl HandlerMode for $mode {
            fn ack(acker: Acker<Self>) -> AckFuture {
                Box::pin($wrap(acker.ack()))
            }

            fn fail(acker: Acker<Self>, failure: Failure) -> AckFuture {
                Box::pin($wrap(acker.fail(failure)))
            }

            fn requeue(acker: Acker<Self>) -> AckFuture {
                Box::pin($wrap(acker.requeue()))
            }

            fn reject(acker: Acker<Self>) -> AckFuture {
                Box::pin($wrap(acker.reject()))
            }
        }
    };
}

impl_handler_mode!(Blocking, ready);
impl_handler_mode!(Async, std::convert::identity);

/// Records values from handlers for a scenario to assert on. Clones share the entries.
pub struct Recorder<T>(Arc<Mutex<Vec<T>>>);

impl<T> Clone for Recorder<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Recorder<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Recorder<T> {
    /// Creates an empty recorder.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns two clones of an empty recorder: one to read, and one to move into a handler.
    pub fn pair() -> (Self, Self) {
        let recorder = Self::new();
        (recorder.clone(), recorder)
    }

    /// Appends `entry` and returns the new entry count.
    pub fn push(&self, entry: T) -> usize {
        let mut entries = self.0.lock();
        entries.push(entry);
        entries.len()
    }

    /// Returns the entry count.
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Returns a clone of the entries.
    pub fn entries(&self) -> Vec<T>
    where
        T: Clone,
    {
        self.0.lock().clone()
    }

    /// Removes and returns the entries.
    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock())
    }

    /// Returns a handler that records `to_entry(argument)` and succeeds.
    pub fn create_handler<A, F: Fn(A) -> T>(
        &self,
        to_entry: F,
    ) -> impl Fn(A) -> HandlerFuture + use<A, F, T> {
        let recorder = self.clone();
        move |argument| {
            recorder.push(to_entry(argument));
            finish_now(Ok(()))
        }
    }
}

impl Recorder<u32> {
    /// Returns a handler that records the numbers sent by
    /// [`TestHarness::publish_numbers`](crate::TestHarness::publish_numbers).
    pub fn create_number_handler(&self) -> impl Fn(Json<u32>) -> HandlerFuture + use<> {
        self.create_handler(|Json(number)| number)
    }
}

impl Recorder<Settlement> {
    /// Returns an observer for `Router::observe` that records each settlement.
    pub fn create_observer(&self) -> impl Fn(Settled<'_>) + use<> {
        let recorder = self.clone();
        move |settled| {
            recorder.push(settled.settlement);
        }
    }
}

/// A latch that suspends handlers until the scenario opens it. Clones share the state.
#[derive(Clone)]
pub struct Gate {
    sender: Arc<Mutex<Option<oneshot::Sender<()>>>>,
    receiver: Shared<oneshot::Receiver<()>>,
}

impl Default for Gate {
    fn default() -> Self {
        let (sender, receiver) = oneshot::channel();
        Self { sender: Arc::new(Mutex::new(Some(sender))), receiver: receiver.shared() }
    }
}

impl Gate {
    /// Releases all current and future waiters.
    pub fn open(&self) {
        self.sender.lock().take();
    }

    /// Completes once [`open`](Self::open) has been called.
    pub async fn wait_until_open(&self) {
        let _ = self.receiver.clone().await;
    }
}

/// Returns a handler that records each number in `started` and then waits for `gate`.
pub fn create_gated_handler(
    started: &Recorder<u32>,
    gate: &Gate,
) -> impl Fn(Json<u32>) -> HandlerFuture + use<> {
    let started = started.clone();
    let gate = gate.clone();
    move |Json(number)| {
        started.push(number);
        let gate = gate.clone();
        finish_after(async move {
            gate.wait_until_open().await;
            Ok(())
        })
    }
}
