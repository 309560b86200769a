//! Runs a route's job through the middleware and the handler to a `Disposition`.

use super::{
    JobResult,
    command::EngineCommand,
    inline_job::InlineState,
    work_queue::{Job, WorkQueue},
    workers::Worker,
};
use crate::{
    AckPolicy, Context, Failure, FailureKind, Message, Outcome, RuntimeHandle, Settled, Settlement,
    command_queue::CommandQueue,
    pipeline::{
        DeliveryId, Disposition, ErasedGuard, ErasedHandler, Interruption, Observer, RouteControl,
        RouteResources, SettleResultSender, StateMap, catch_panic_async,
    },
    publish::{PublishClient, get_request_timeout},
    republish::{FailedMessage, NOT_DUE_ERROR_TYPE, restore_retried_message},
    runtime::{BoxFuture, Runtime},
    status::SharedConsumerStatus,
    telemetry::{RouteMetrics, create_process_span, record_span_error},
    topology::RoutePlan,
};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};
use tracing::Instrument;

/// The state of one route that the engine and the workers share.
pub(crate) struct Route {
    pub plan: RoutePlan,
    pub states: StateMap,
    pub runtime: Arc<dyn Runtime>,
    /// The same runtime, as middleware sees it.
    pub(super) runtime_handle: RuntimeHandle,
    pub publisher: PublishClient,
    /// The engine's own client, which applies no transform and which a handler cannot close.
    pub(super) internal_publisher: PublishClient,
    pub(super) handler_chain: Box<dyn ErasedHandler>,
    pub(super) observers: Vec<Observer>,
    pub(super) work_queue: WorkQueue,
    pub(super) inline_state: InlineState,
    pub(super) command_queue: CommandQueue<EngineCommand>,
    pub(super) consumer_status: Arc<SharedConsumerStatus>,
    pub(super) metrics: RouteMetrics,
    pub(super) io_timeout: Duration,
}

impl Route {
    /// Runs the handler for `job`, including its in-place retries.
    pub(super) async fn process_job(self: &Arc<Self>, worker: &Worker, job: &mut Job) -> JobResult {
        let control: &dyn RouteControl = self;
        let delivery_id = job.delivery_id;
        let message = &mut job.message;
        let mut job_result =
            JobResult { delivery_id, disposition: None, handler_duration: Duration::ZERO };
        let is_ack_first = self.plan.ack == AckPolicy::AckFirst;
        if is_ack_first && control.request_settlement(delivery_id, Disposition::Ack).await.is_err()
        {
            return job_result;
        }
        let mut attempt =
            restore_retried_message(message, self.plan.get_origin_label(job.partition_index));
        job_result.disposition = loop {
            let outcome = match self.check_request_timeout(message, job.received_at) {
                Ok(()) => {
                    self.run_attempt(delivery_id, message, attempt, worker, &mut job_result).await
                }
                Err(failure) => Some(Err(failure)),
            };
            let failure = match outcome {
                None => break None,
                Some(Ok(())) => break (!is_ack_first).then_some(Disposition::Ack),
                Some(Err(failure)) if failure.is_stopping() => {
                    break Some(Disposition::Requeue);
                }
                Some(Err(failure)) => failure,
            };
            let Some(delay) = self.get_in_place_retry_delay(message, &failure, attempt) else {
                // Boxed, so that the future of a message that succeeds stays small.
                let failure = Box::pin(self.publisher.publish_error_reply(message, failure)).await;
                let failed = FailedMessage { message: message.clone(), failure, attempt };
                let disposition = Disposition::Failed(Box::new(failed));
                if is_ack_first {
                    // The prefetch does not bound acked messages, so the worker waits for each
                    // republish.
                    let _ = control.request_settlement(delivery_id, disposition).await;
                    break None;
                }
                break Some(disposition);
            };
            let failed = FailedMessage { message: message.clone(), failure, attempt };
            self.report_settlement(Settlement::Retry, Some(&failed));
            let retry_at = self.runtime.now() + delay;
            let cancellation = self.work_queue.wait_for_cancellation(delivery_id.channel);
            if self.runtime.timeout_at(retry_at, cancellation).await.is_some() {
                break Some(Disposition::Requeue);
            }
            attempt += 1;
        };
        if matches!(job_result.disposition, Some(Disposition::Requeue)) {
            self.work_queue.halt(delivery_id.channel);
        }
        job_result
    }

    /// Fails for an RPC request whose caller has stopped waiting. RabbitMQ expires a request only
    /// while it is in the queue.
    fn check_request_timeout(&self, message: &Message, received_at: Instant) -> Outcome {
        // An expiration of 0 asks only for immediate delivery.
        match get_request_timeout(message).filter(|timeout| !timeout.is_zero()) {
            Some(timeout) if self.runtime.now() - received_at >= timeout => {
                let text = format_args!(
                    "the request expired after {timeout:?}, before its handler started"
                );
                Err(Failure::new(FailureKind::Permanent, "Expired", &text))
            }
            _ => Ok(()),
        }
    }

    /// Runs the middleware and the handler once. Returns `None` if an `Acker` settles the delivery.
    async fn run_attempt(
        self: &Arc<Self>,
        delivery_id: DeliveryId,
        message: &Message,
        attempt: u32,
        worker: &Worker,
        job_result: &mut JobResult,
    ) -> Option<Outcome> {
        let mut cx = Context::new(self, delivery_id, worker.index, message, attempt);
        let handler_start_time = &worker.handler_start_time;
        let span = create_process_span(self.plan.label(), message, attempt);
        let started_at = self.runtime.now();
        handler_start_time.store(Some(started_at));
        let outcome =
            catch_panic_async(self.handler_chain.call(&mut cx)).instrument(span.clone()).await;
        if let Err(failure) = &outcome {
            record_span_error(&span, failure.error_type());
        }
        handler_start_time.store(None);
        job_result.handler_duration = self.runtime.now() - started_at;
        self.metrics.handler_seconds.record(job_result.handler_duration);
        cx.resolve_outcome(outcome)
    }

    /// Returns the delay before the next in-place retry, or `None` if there is no such retry.
    fn get_in_place_retry_delay(
        &self,
        message: &Message,
        failure: &Failure,
        attempt: u32,
    ) -> Option<Duration> {
        let retry = &self.plan.retry;
        if !self.plan.retries_in_place(message) || !retry.fits_in_place(attempt as usize) {
            return None;
        }
        let delay = retry.choose_delay(attempt, failure.requested_delay(), self.runtime.random());
        delay.filter(|_| failure.kind() == FailureKind::Transient)
    }

    /// Logs a settlement, counts it in the metrics and calls the observers. Every settlement is
    /// reported here.
    pub(super) fn report_settlement(&self, settlement: Settlement, failed: Option<&FailedMessage>) {
        let queue = self.plan.label();
        if let Some(FailedMessage { message, failure, attempt }) = failed {
            let id = message.message_id();
            match settlement {
                Settlement::DeadLetter | Settlement::Discard => {
                    tracing::error!(
                        queue,
                        id,
                        attempt,
                        %settlement,
                        ?failure,
                        "a message failed and will not be retried"
                    );
                }
                _ if failure.error_type() == NOT_DUE_ERROR_TYPE => {
                    tracing::debug!(queue, id, ?failure, "deferred a message");
                }
                _ => tracing::warn!(queue, id, attempt, %settlement, ?failure, "a handler failed"),
            }
        }
        self.metrics.record_settlement(settlement);
        let settled = Settled { queue, settlement, failure: failed.map(|failed| &failed.failure) };
        for observer in &self.observers {
            // The panic hook has reported an observer's panic, which must not stop the broker.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(settled)));
        }
    }
}

impl RouteControl for Arc<Route> {
    fn resources(&self) -> RouteResources<'_> {
        RouteResources {
            plan: &self.plan,
            states: &self.states,
            runtime: &self.runtime_handle,
            publisher: &self.publisher,
            io_timeout: self.io_timeout,
        }
    }

    fn clone_box(&self) -> Box<dyn RouteControl> {
        Box::new(self.clone())
    }

    fn wait_for_cancellation(&self, delivery_id: DeliveryId) -> BoxFuture<'_, ()> {
        Box::pin(self.work_queue.wait_for_cancellation(delivery_id.channel))
    }

    fn get_interruption(&self, delivery_id: DeliveryId) -> Option<Interruption> {
        self.work_queue.get_interruption(delivery_id.channel)
    }

    fn wait_for_interruption(&self, delivery_id: DeliveryId) -> BoxFuture<'_, Interruption> {
        Box::pin(self.work_queue.wait_for_interruption(delivery_id.channel))
    }

    fn enter_middleware_wait(&self) -> ErasedGuard<'_> {
        Box::new(self.work_queue.enter_middleware_wait())
    }

    fn suspend_batch_workers(&self, batch_index: usize) -> ErasedGuard<'_> {
        let first_index = batch_index * self.plan.batch_size;
        Box::new(self.work_queue.suspend_workers(first_index..first_index + self.plan.batch_size))
    }

    fn report_database_error(&self, detail: Option<&str>) {
        self.consumer_status.report_database_error(detail, || self.runtime.now());
    }

    fn is_isolated(&self) -> bool {
        self.work_queue.is_isolated()
    }

    fn send_settlement(
        &self,
        delivery_id: DeliveryId,
        disposition: Disposition,
        result_sender: Option<SettleResultSender>,
    ) {
        self.command_queue.push(EngineCommand::Settle(delivery_id, disposition, result_sender));
    }
}
