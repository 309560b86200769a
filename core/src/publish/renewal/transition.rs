//! The states of one renewal, and the transitions between them.

use super::{
    action::{RenewalAction, choose_action},
    target::{RenewalTarget, TargetKind},
};
use crate::{
    Message,
    connection::ConnectionManager,
    message::Publication,
    protocol::{
        Command, Event, Generation, Method, MethodResponse, ServerInfo, ServerVersion, SettleMethod,
    },
};
use std::{
    collections::BTreeSet,
    time::{Duration, Instant, SystemTime},
};

const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);
/// A dead-letter queue with up to this many messages is republished whole, to preserve its order.
pub(super) const MAX_BATCH_COUNT: u32 = 10;
/// A batch ends early once its bodies reach this size.
const MAX_BATCH_BYTES: usize = 1 << 20;

pub(super) struct RenewedQueue {
    pub target: RenewalTarget,
    pub condition: QueueCondition,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum QueueCondition {
    Normal,
    /// Reported through `missing_queues` already.
    Missing,
    /// A republish failed, so each further fetch would increment a delivery count. Lasts until the
    /// queue is empty.
    RepublishFailed,
    /// The broker denied access. Unscheduled until the next connection.
    AccessRefused,
    /// The queue is a stream, where `basic.get` closes the connection. Never scheduled again.
    Unsupported,
}

pub(super) enum RenewalState {
    /// Awaits `channel.open-ok`.
    Opening,
    /// Awaits the passive `queue.declare-ok`.
    DeclaringPassively,
    /// Awaits the response to `basic.get`, which is repeated until `batch` has `batch_count`
    /// messages.
    Fetching { batch_count: usize, batch: RepublishBatch },
    /// Leaves a delayed or retried message unacked.
    AwaitingRequeue { until: Instant },
    /// Awaits `confirm.select-ok`.
    EnablingConfirms { batch: RepublishBatch },
    /// Awaits the confirms of the publishes in `unconfirmed`.
    Confirming { last_tag: u64, unconfirmed: BTreeSet<u64>, deadline: Instant },
    /// Awaits `channel.close-ok`. Closing requeues unacked messages at the head of the queue.
    Closing,
    /// Finished with no unacked message, so the next renewal can reuse the channel.
    Idle,
}

#[derive(Default)]
pub(super) struct RepublishBatch {
    publications: Vec<Publication>,
    last_tag: u64,
}

impl RenewalState {
    pub fn get_deadline(&self) -> Option<Instant> {
        match self {
            Self::AwaitingRequeue { until: deadline } | Self::Confirming { deadline, .. } => {
                Some(*deadline)
            }
            _ => None,
        }
    }
}

impl RenewedQueue {
    pub fn record_republish_failure(&mut self) {
        self.condition = QueueCondition::RepublishFailed;
        tracing::warn!(
            queue = self.target.name.as_str(),
            "cannot republish a message to its queue; the queue is not renewed against an \
             `expires` policy until it is empty"
        );
    }
}

/// The context of one state transition.
pub(super) struct TransitionContext<'a> {
    pub queue: &'a mut RenewedQueue,
    pub channel: Generation,
    pub connection: &'a mut ConnectionManager,
    pub server: ServerInfo,
    pub now: Instant,
    pub wall_time: SystemTime,
}

impl TransitionContext<'_> {
    pub fn apply_event(&mut self, state: RenewalState, event: Event) -> RenewalState {
        match (state, event) {
            (RenewalState::Opening, Event::Responded { .. }) => {
                self.send_method(Method::DeclareQueuePassive(self.queue.target.name.clone()));
                RenewalState::DeclaringPassively
            }
            (
                RenewalState::DeclaringPassively,
                Event::Responded {
                    response: MethodResponse::QueueDeclared { message_count, consumer_count, .. },
                    ..
                },
            ) => self.handle_queue_counts(message_count, consumer_count),
            (
                RenewalState::Fetching { batch_count, batch },
                Event::Responded { response: MethodResponse::GetOk(delivery), .. },
            ) => match delivery {
                Some((tag, message)) => self.handle_message(tag, &message, batch_count, batch),
                None if batch.publications.is_empty() => RenewalState::Idle,
                None => self.enable_confirms(batch),
            },
            (RenewalState::EnablingConfirms { batch }, Event::Responded { .. }) => {
                let RepublishBatch { publications, last_tag } = batch;
                let unconfirmed = (1..=publications.len() as u64).collect();
                let publish = Command::Publish { channel: self.channel, messages: publications };
                self.connection.commands.push_back(publish);
                RenewalState::Confirming {
                    last_tag,
                    unconfirmed,
                    deadline: self.now + CONFIRM_TIMEOUT,
                }
            }
            (
                RenewalState::Confirming { .. },
                Event::Returned { .. } | Event::Confirmed { is_ack: false, .. },
            ) => {
                self.queue.record_republish_failure();
                self.close_channel()
            }
            (
                RenewalState::Confirming { last_tag, mut unconfirmed, deadline },
                Event::Confirmed { tag, multiple, .. },
            ) => {
                unconfirmed.retain(|&unconfirmed_tag| {
                    if multiple { unconfirmed_tag > tag } else { unconfirmed_tag != tag }
                });
                if !unconfirmed.is_empty() {
                    return RenewalState::Confirming { last_tag, unconfirmed, deadline };
                }
                self.connection.create_settlement_sink(self.channel)(
                    last_tag,
                    SettleMethod::AckMultiple,
                );
                self.close_channel()
            }
            (state, _) => state,
        }
    }

    fn handle_queue_counts(&mut self, message_count: u32, consumer_count: u32) -> RenewalState {
        if self.queue.condition == QueueCondition::RepublishFailed && message_count > 0 {
            return RenewalState::Idle;
        }
        self.queue.condition = QueueCondition::Normal;
        // Another instance that has an unacked message counts as a consumer.
        let batch_count = match self.queue.target.kind {
            _ if consumer_count > 0 => return RenewalState::Idle,
            TargetKind::Classic => return RenewalState::Idle,
            TargetKind::DeadLetterQueue if message_count <= MAX_BATCH_COUNT => message_count.max(1),
            _ => 1,
        };
        self.fetch_message(batch_count as usize, RepublishBatch::default())
    }

    fn handle_message(
        &mut self,
        tag: u64,
        message: &Message,
        batch_count: usize,
        mut batch: RepublishBatch,
    ) -> RenewalState {
        if self.server.version >= ServerVersion::new(4, 3, 0) {
            self.connection.create_settlement_sink(self.channel)(tag, SettleMethod::NackRequeue);
            return RenewalState::Idle;
        }
        let target = &self.queue.target;
        match choose_action(target, message, self.server.frame_max, self.wall_time) {
            Some(RenewalAction::RequeueAfter(duration)) => {
                RenewalState::AwaitingRequeue { until: self.now + duration }
            }
            Some(RenewalAction::Republish(publication)) => {
                batch.publications.push(publication);
                batch.last_tag = tag;
                let byte_count: usize =
                    batch.publications.iter().map(|publication| publication.body.len()).sum();
                if batch.publications.len() < batch_count && byte_count < MAX_BATCH_BYTES {
                    return self.fetch_message(batch_count, batch);
                }
                self.enable_confirms(batch)
            }
            None => {
                self.queue.record_republish_failure();
                self.close_channel()
            }
        }
    }

    fn fetch_message(&mut self, batch_count: usize, batch: RepublishBatch) -> RenewalState {
        self.send_method(Method::Get(self.queue.target.name.clone()));
        RenewalState::Fetching { batch_count, batch }
    }

    fn enable_confirms(&mut self, batch: RepublishBatch) -> RenewalState {
        self.send_method(Method::ConfirmSelect);
        RenewalState::EnablingConfirms { batch }
    }

    fn close_channel(&mut self) -> RenewalState {
        self.send_method(Method::CloseChannel);
        RenewalState::Closing
    }

    fn send_method(&mut self, method: Method) {
        self.connection.send_method(self.channel, method, self.now);
    }
}
