//! Starts and stops a relay, on its own or inside a broker.

use super::task::run_relay;
use crate::{
    Async, Blocking, Phase, Status,
    outbox::{Database, Outbox, client::OutboxShared},
    publish::{PublishClient, StartRelay},
    runtime::{BoxFuture, Runtime},
};
use futures_channel::oneshot;
use std::{any::Any, fmt, marker::PhantomData, sync::Arc, time::Duration};

const START_POLL_INTERVAL: Duration = Duration::from_millis(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// An outbox relay that runs without a broker, from `Publisher::start_relay`. Any thread may use
/// it. Dropping it stops the relay in the background.
#[must_use = "dropping a relay stops it"]
pub struct Relay<M> {
    control: RelayControl,
    status: Status,
    runtime: Arc<dyn Runtime>,
    mode: PhantomData<fn(M)>,
}

/// The owner's ends of the two channels to a relay's task. Each signals by being dropped.
struct RelayControl {
    stop_sender: oneshot::Sender<()>,
    exit_receiver: oneshot::Receiver<()>,
}

/// The task's ends of the channels of a [`RelayControl`].
struct TaskControl {
    stop_receiver: oneshot::Receiver<()>,
    _exit_sender: oneshot::Sender<()>,
}

/// An outbox, as the broker that runs its relay sees it.
pub(crate) struct RelayAttachment {
    /// The `Outbox`, for the router's state.
    pub state: Arc<dyn Any + Send + Sync>,
    /// Starts the relay on a connection of the broker, and reports to the broker's status.
    pub start: StartRelay,
    /// Stops the relay when it is polled, and completes once the relay has exited.
    pub stop: BoxFuture<'static, ()>,
}

pub(crate) fn attach_relay<M: 'static, D: Database>(outbox: Outbox<M, D>) -> RelayAttachment {
    let (control, task_control) = create_controls();
    let shared = outbox.shared.clone();
    RelayAttachment {
        state: Arc::new(outbox),
        start: Box::new(|publisher, status| {
            spawn_relay(shared, create_relay_client(publisher), status, task_control);
        }),
        stop: Box::pin(control.stop()),
    }
}

impl<M> Relay<M> {
    #[doc(hidden)]
    pub fn start<D: Database>(outbox: &Outbox<M, D>, publisher: &PublishClient) -> Self {
        let (control, task_control) = create_controls();
        let publisher = create_relay_client(publisher);
        let status = publisher.status();
        let runtime = publisher.runtime().clone();
        spawn_relay(outbox.shared.clone(), publisher, status.clone(), task_control);
        Self { control, status, runtime, mode: PhantomData }
    }

    /// Returns a live view of the relay's connection and backlog, for health probes.
    pub fn status(&self) -> Status {
        self.status.clone()
    }
}

impl Relay<Async> {
    /// Publishes what remains for up to a second, and releases the lease so that a standby takes
    /// over. Returns within about 5 s. Unpublished rows stay in the table.
    pub async fn stop(self) {
        self.control.stop().await;
    }
}

impl Relay<Blocking> {
    /// Publishes what remains for up to a second, and releases the lease so that a standby takes
    /// over. Returns within about 5 s. Unpublished rows stay in the table.
    pub fn stop(self) {
        self.runtime.block_on(self.control.stop());
    }
}

impl<M> fmt::Debug for Relay<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("status", &self.status).finish_non_exhaustive()
    }
}

impl RelayControl {
    async fn stop(self) {
        drop(self.stop_sender);
        // Every stage of the task's shutdown has a timeout.
        let _ = self.exit_receiver.await;
    }
}

fn create_controls() -> (RelayControl, TaskControl) {
    let (stop_sender, stop_receiver) = oneshot::channel();
    let (exit_sender, exit_receiver) = oneshot::channel();
    let task_control = TaskControl { stop_receiver, _exit_sender: exit_sender };
    (RelayControl { stop_sender, exit_receiver }, task_control)
}

/// Returns a client with the same connection and transforms, which outlives `publisher`.
fn create_relay_client(publisher: &PublishClient) -> PublishClient {
    publisher.create_sibling().with_transforms_of(publisher)
}

fn spawn_relay<D: Database>(
    outbox: Arc<OutboxShared<D>>,
    publisher: PublishClient,
    status: Status,
    control: TaskControl,
) {
    let runtime = publisher.runtime().clone();
    let task = async move {
        // Moves the whole value into the task, so that its exit sender is dropped last.
        let mut control = control;
        let runtime = publisher.runtime();
        // A row would be unroutable before the broker has declared its topology.
        while status.phase() == Phase::Starting && control.stop_receiver.try_recv().is_ok() {
            runtime.sleep_until(runtime.now() + START_POLL_INTERVAL).await;
        }
        if status.has_run() {
            let stop = async { (&mut control.stop_receiver).await.unwrap_or(()) };
            run_relay(&outbox, &publisher, status, stop).await;
        }
        let deadline = runtime.now() + CLOSE_TIMEOUT;
        let (closed_sender, closed_receiver) = oneshot::channel::<()>();
        publisher.close_with_deadline(deadline, |_| drop(closed_sender));
        runtime.timeout_at(deadline + CLOSE_TIMEOUT, closed_receiver).await;
    };
    runtime.spawn("rabbitkit-relay", Box::pin(task));
}
