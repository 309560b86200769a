//! Publishes one record at a time to the offset queue, and publishes it again every
//! `RETRY_INTERVAL` until the queue delivers it to this instance.
//!
//! It uses the publishing connection, because a resource alarm blocks a connection that publishes,
//! and with it the acks of every route.

use super::record::Record;
use crate::{
    DeliveryMode, Properties, PublishError, StallCause, StallImpact, engine::route::Route,
    message::Publication,
};
use futures_channel::oneshot;
use smol_str::SmolStr;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A write that is pending for this long is reported as a stall.
const STALL_THRESHOLD: Duration = Duration::from_secs(3);

pub(super) struct RecordWriter {
    route: Arc<Route>,
    queue: SmolStr,
    pending: Option<PendingWrite>,
}

struct PendingWrite {
    record: Record,
    started_at: Instant,
    attempt: PublishAttempt,
    last_error: Option<PublishError>,
    is_confirmed: bool,
    is_stalled: bool,
}

enum PublishAttempt {
    /// Needs no deadline, because the publisher applies its own timeout.
    AwaitingConfirm(oneshot::Receiver<Result<(), PublishError>>),
    AwaitingRetry {
        retry_at: Instant,
    },
}

impl RecordWriter {
    pub fn new(route: Arc<Route>, queue: SmolStr) -> Self {
        Self { route, queue, pending: None }
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_none()
    }

    /// Whether the broker has confirmed the pending record.
    pub fn is_confirmed(&self) -> bool {
        self.pending.as_ref().is_some_and(|write| write.is_confirmed)
    }

    /// Publishes `record`, and stops retrying any earlier record.
    pub fn write(&mut self, record: Record, now: Instant) {
        self.pending = Some(PendingWrite {
            record,
            started_at: now,
            attempt: publish_record(&self.route, &self.queue, record, now),
            last_error: None,
            is_confirmed: false,
            is_stalled: false,
        });
    }

    /// Completes the pending write if its record equals `record`.
    pub fn handle_delivery(&mut self, record: Record) {
        if self.pending.as_ref().is_some_and(|write| write.record == record) {
            self.clear();
        }
    }

    /// Discards the pending write. A publish that is in flight is not cancelled.
    pub fn clear(&mut self) {
        self.pending = None;
        self.route.consumer_status.clear_stall(StallCause::StreamOffsetNotStored);
    }

    /// Reads the result of the publish, retries it when due, and reports a stall with `impact`.
    pub fn advance(&mut self, impact: StallImpact, now: Instant) {
        let Some(write) = &mut self.pending else { return };
        let mut has_new_result = false;
        match &mut write.attempt {
            PublishAttempt::AwaitingConfirm(receiver) => {
                if let Some(result) = receiver.try_recv().transpose() {
                    has_new_result = true;
                    write.is_confirmed = matches!(result, Ok(Ok(())));
                    write.last_error = result.ok().and_then(Result::err);
                    write.attempt =
                        PublishAttempt::AwaitingRetry { retry_at: now + RETRY_INTERVAL };
                }
            }
            PublishAttempt::AwaitingRetry { retry_at } if *retry_at <= now => {
                write.attempt = publish_record(&self.route, &self.queue, write.record, now);
            }
            PublishAttempt::AwaitingRetry { .. } => {}
        }
        if now >= write.started_at + STALL_THRESHOLD && (has_new_result || !write.is_stalled) {
            write.is_stalled = true;
            let queue = &self.queue;
            let detail = match &write.last_error {
                Some(error) => format!("queue {queue:?}: {error}"),
                None if write.is_confirmed => {
                    format!("queue {queue:?} has confirmed the record and not delivered it")
                }
                None => format!("queue {queue:?} has not confirmed the record"),
            };
            self.route.consumer_status.report_stall(
                StallCause::StreamOffsetNotStored,
                impact,
                &detail,
                now,
            );
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let write = self.pending.as_ref()?;
        let retry_at = match write.attempt {
            PublishAttempt::AwaitingRetry { retry_at } => Some(retry_at),
            PublishAttempt::AwaitingConfirm(_) => None,
        };
        let stall_at = (!write.is_stalled).then(|| write.started_at + STALL_THRESHOLD);
        retry_at.into_iter().chain(stall_at).min()
    }
}

fn publish_record(route: &Route, queue: &SmolStr, record: Record, now: Instant) -> PublishAttempt {
    let properties =
        Properties { delivery_mode: Some(DeliveryMode::Persistent), ..Properties::default() };
    let publication = Publication {
        exchange: SmolStr::default(),
        routing_key: queue.clone(),
        properties: properties.encode().expect("a delivery mode alone is always encodable"),
        body: record.to_string().into(),
        mandatory: true,
    };
    let (sender, receiver) = oneshot::channel();
    let command_queue = route.command_queue.clone();
    route.internal_publisher.republish(publication, now, move |result| {
        if sender.send(result).is_ok() {
            command_queue.wake();
        }
    });
    PublishAttempt::AwaitingConfirm(receiver)
}
