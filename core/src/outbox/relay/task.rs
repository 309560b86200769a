//! The relay's task, which executes the actions of [`RelayState`].

use super::{
    Monitor, Subsystem,
    state::{RelayState, Request},
};
use crate::{
    PublishError, Status,
    command_queue::CommandQueue,
    outbox::{
        Database, DatabaseError, Operation, Row, client::OutboxShared,
        database::execute_with_timeout, inbox::prune_periodically, scheduler::run_scheduler,
    },
    publish::PublishClient,
    runtime::{BoxFuture, Runtime},
};
use futures_lite::{FutureExt, future};
use futures_util::{StreamExt, stream::FuturesUnordered};
use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

/// How long a stopping relay keeps publishing, then waits for confirms and deletes, and then tries
/// to release its lease. Whatever remains stays in the table for the next relay.
const STOP_STAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// Slow transforms are interrupted after this long, so that the lease is renewed in time.
const MAX_TRANSFORM_TIME: Duration = Duration::from_millis(100);
const MAX_UNCONFIRMED: usize = 1024;

type Response = (Request, Result<Vec<Row>, DatabaseError>);
type PublishResult = (i64, Result<(), PublishError>);

struct RelayTask<'a, D> {
    outbox: &'a OutboxShared<D>,
    publisher: &'a PublishClient,
    runtime: &'a dyn Runtime,
    monitor: &'a Monitor,
    state: RelayState,
    operations: FuturesUnordered<BoxFuture<'a, Response>>,
    publish_results: CommandQueue<PublishResult>,
    /// The versions of the outbox and lease signals that `state` has seen.
    signal_versions: (u64, u64),
    /// When `state` was last polled for actions.
    polled_at: Instant,
}

/// Runs the relay, the scheduler and the inbox's pruning until `stop` completes.
pub(super) async fn run_relay<D: Database>(
    outbox: &OutboxShared<D>,
    publisher: &PublishClient,
    status: Status,
    stop: impl Future<Output = ()>,
) {
    let runtime = &**publisher.runtime();
    let monitor = &Monitor::new(status);
    // Half of the publish window stays free for the application's own publishes.
    let max_unconfirmed = publisher.max_unconfirmed().div_ceil(2).min(MAX_UNCONFIRMED);
    let timing = outbox.database.timing();
    let mut task = RelayTask {
        outbox,
        publisher,
        runtime,
        monitor,
        state: RelayState::new(runtime.random(), timing, max_unconfirmed, runtime.now()),
        operations: FuturesUnordered::new(),
        publish_results: CommandQueue::new(),
        signal_versions: (0, 0),
        polled_at: runtime.now(),
    };
    // The scheduler and the pruning are dropped first, because they may hold SQLite's write lock.
    task.run_until(
        stop.or(run_scheduler(outbox, runtime, monitor))
            .or(prune_periodically(outbox, runtime, monitor)),
    )
    .await;
    task.shut_down().await;
}

impl<D: Database> RelayTask<'_, D> {
    async fn run_until(&mut self, stop: impl Future<Output = ()>) {
        let mut stop = pin!(stop);
        loop {
            self.start_actions().await;
            let is_stopped = async {
                stop.as_mut().await;
                true
            };
            let has_event = async {
                self.wait_for_event(None).await;
                false
            };
            if is_stopped.or(has_event).await {
                break;
            }
        }
    }

    async fn shut_down(&mut self) {
        self.state.handle_commit();
        self.finish_work().await;
        self.state.stop_accepting();
        self.finish_work().await;
        if self.state.may_hold_lease() {
            let release = Operation::ReleaseLease { holder: self.state.holder().into() };
            let deadline = self.runtime.now() + STOP_STAGE_TIMEOUT;
            // If this fails, the lease expires.
            self.runtime.timeout_at(deadline, self.outbox.database.execute(release)).await;
            self.outbox.signals.lease.notify();
        }
    }

    async fn finish_work(&mut self) {
        let deadline = self.runtime.now() + STOP_STAGE_TIMEOUT;
        loop {
            self.start_actions().await;
            let now = self.runtime.now();
            if now >= deadline || !self.state.has_work(now) && !self.state.is_lease_outstanding() {
                return;
            }
            self.wait_for_event(Some(deadline)).await;
        }
    }

    /// Starts every operation and publish that is due.
    async fn start_actions(&mut self) {
        let Self { outbox, publisher, runtime, .. } = *self;
        let now = runtime.now();
        self.polled_at = now;
        let versions = (outbox.signals.outbox.version(), outbox.signals.lease.version());
        let previous_versions = std::mem::replace(&mut self.signal_versions, versions);
        if versions.0 != previous_versions.0 {
            self.state.handle_commit();
        }
        if versions.1 != previous_versions.1 {
            self.state.handle_lease_change(now);
        }
        self.state.set_connected(publisher.is_connected());
        if self.monitor.set_active(self.state.is_active(now)) {
            outbox.signals.schedule.notify();
        }
        while let Some((request, operation)) = self.state.poll_operation(now) {
            let response = execute_with_timeout(&outbox.database, runtime, operation);
            self.operations.push(Box::pin(async { (request, response.await) }));
        }
        let mut publications = Vec::new();
        while let Some((id, message)) = self.state.poll_publish(now) {
            match message.into_publication(publisher).await {
                Ok(publication) => publications.push((id, publication)),
                Err(invalid) => self.publish_results.push((id, Err(invalid.into()))),
            }
            if !publisher.transforms.is_empty() && runtime.now() - now > MAX_TRANSFORM_TIME {
                // Makes the next wait return at once, to publish the remaining rows.
                outbox.signals.outbox.notify();
                break;
            }
        }
        if !publications.is_empty() {
            publisher.republish_all(publications.into_iter().map(|(id, publication)| {
                let results = self.publish_results.clone();
                (publication, move |result| results.push((id, result)))
            }));
        }
    }

    /// Waits for results, a signal or a timer, and passes the results to the state machine.
    async fn wait_for_event(&mut self, stop_deadline: Option<Instant>) {
        let Self { outbox, runtime, signal_versions, .. } = *self;
        let now = runtime.now();
        let deadline =
            self.state.poll_timeout(self.polled_at).into_iter().chain(stop_deadline).min();
        // The test broker is idle while the relay only polls, or waits for an outage to end.
        let is_available = self.publisher.is_connected() && !self.monitor.has_error();
        let is_foreground = stop_deadline.is_some() || is_available && self.state.has_work(now);
        let timer = async {
            match deadline {
                Some(deadline) if is_foreground => runtime.sleep_until(deadline).await,
                Some(deadline) => runtime.sleep_in_background(deadline).await,
                None => future::pending().await,
            }
        };
        let mut responses = Vec::new();
        let mut publish_results = VecDeque::new();
        let results = poll_fn(|cx| {
            while let Poll::Ready(Some(response)) = self.operations.poll_next_unpin(cx) {
                responses.push(response);
            }
            self.publish_results.take_batch(Some(cx.waker()), &mut publish_results);
            if responses.is_empty() && publish_results.is_empty() {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        });
        results
            .or(outbox.signals.outbox.wait_for_change(signal_versions.0))
            .or(outbox.signals.lease.wait_for_change(signal_versions.1))
            .or(timer)
            .await;
        let now = runtime.now();
        for (id, result) in publish_results {
            self.state.handle_publish_result(id, result, now);
        }
        for (request, result) in responses {
            self.handle_response(request, result, now);
        }
    }

    fn handle_response(
        &mut self,
        request: Request,
        result: Result<Vec<Row>, DatabaseError>,
        now: Instant,
    ) {
        let subsystem = match &request {
            Request::Lease => Subsystem::Lease,
            Request::Read { .. } => Subsystem::Read,
            Request::Delete(_) => Subsystem::Delete,
            Request::Park(_) => Subsystem::Park,
            Request::Inspect { .. } => Subsystem::Inspect,
            Request::Unpark => Subsystem::Unpark,
        };
        if let (Request::Park(rows), Ok(_)) = (&request, &result)
            && let Some(row) = rows.first()
        {
            tracing::warn!(
                row_count = rows.len(),
                first_id = row.id,
                cause = row.cause,
                "parked outbox rows"
            );
        }
        let result = self.state.handle_response(request, result, now);
        // A standby does not repeat these requests, so nothing would clear their errors.
        let is_stale =
            matches!(subsystem, Subsystem::Read | Subsystem::Unpark) && !self.monitor.is_active();
        self.monitor.record_result(subsystem, result.as_ref().err().filter(|_| !is_stale), now);
        if let Ok(Some(inspection)) = result {
            if !inspection.has_due_retries {
                self.monitor.record_result(Subsystem::Unpark, None, now);
            }
            self.monitor.record_backlog(inspection.backlog, now);
        }
    }
}
