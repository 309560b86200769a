//! A channel in confirm mode, which carries the publishes to one exchange.

use super::{
    confirm_tracker::{ConfirmTracker, PendingPublish},
    dropped_reply::{DropReason, report_dropped_reply},
    in_flight_limiter::{InFlightLimiter, MIN_IN_FLIGHT_LIMIT},
    isolation::{AcceptedPublishes, is_credentials_error, parse_max_message_size},
    rpc_request::is_rpc_request,
    shared::PublisherShared,
    window::Permit,
};
use crate::{
    AmqpError, Headers, InvalidMessage, Message, PublishError, PublishFailureCause, Unroutable,
    connection::ConnectionManager,
    message::DIRECT_REPLY_TO,
    message::{PropertyIndex, Publication, peek_property},
    protocol::{Command, Generation, Method},
};
use smol_str::SmolStr;
use std::{collections::VecDeque, time::Instant};

pub(super) struct PublishChannel {
    pub id: Generation,
    pub exchange: SmolStr,
    pub state: ChannelState,
    pub tracker: ConfirmTracker<PendingPublish>,
    /// When to call `send_waiting_publishes` again if no confirm arrives first. Set while `limiter`
    /// throttles.
    pub resume_at: Option<Instant>,
    limiter: InFlightLimiter,
    /// The merged permits of confirmed publishes, until `release_permits` drops them.
    confirmed_permits: Option<Permit>,
    /// When `channel.open` was sent or the last response arrived. It starts a round-trip sample.
    last_method_at: Instant,
    /// Whether the channel consumes direct reply-to, which RabbitMQ requires before an RPC request.
    is_consuming_replies: bool,
    /// The permits of timed-out publishes, whose bytes can stay buffered until the channel closes.
    expired_permits: Vec<Permit>,
    /// Whether the broker has confirmed a publish to `exchange` on this channel.
    is_exchange_verified: bool,
    /// Whether the last publish sent must stay the only unconfirmed one.
    is_isolating: bool,
    /// The number of RPC requests sent on the channel that have had no correlated reply.
    unreplied_request_count: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChannelState {
    /// Awaits `channel.open-ok`.
    Opening,
    /// Awaits `confirm.select-ok`, or the `basic.consume-ok` of direct reply-to.
    Configuring,
    /// Accepts publishes.
    Ready,
    /// Accepts no publishes, and closes once no confirm or RPC reply is outstanding.
    Retired,
    /// Awaits `channel.close-ok`.
    Closing,
}

impl PublishChannel {
    pub fn open(exchange: SmolStr, connection: &mut ConnectionManager, now: Instant) -> Self {
        Self {
            id: connection.open_channel(now),
            exchange,
            state: ChannelState::Opening,
            tracker: ConfirmTracker::new(),
            resume_at: None,
            confirmed_permits: None,
            limiter: InFlightLimiter::default(),
            last_method_at: now,
            expired_permits: Vec::new(),
            is_exchange_verified: false,
            is_isolating: false,
            unreplied_request_count: 0,
            is_consuming_replies: false,
        }
    }

    /// Returns whether publishes to `exchange` must use this channel, or wait for its confirms.
    pub fn is_assigned(&self) -> bool {
        !(matches!(self.state, ChannelState::Retired | ChannelState::Closing)
            && self.tracker.is_empty())
    }

    /// Returns whether the channel is ready and no confirm is outstanding.
    pub fn is_idle(&self) -> bool {
        self.state == ChannelState::Ready
            && self.tracker.is_empty()
            && self.expired_permits.is_empty()
    }

    /// Dedicates an idle channel to `exchange`.
    pub fn reassign(&mut self, exchange: SmolStr) {
        self.exchange = exchange;
        self.is_exchange_verified = false;
    }

    /// Handles the response to `channel.open`, `confirm.select` or `basic.consume`.
    pub fn handle_response(&mut self, connection: &mut ConnectionManager, now: Instant) {
        self.limiter.record_round_trip(now - std::mem::replace(&mut self.last_method_at, now));
        if self.state == ChannelState::Opening {
            connection.send_method(self.id, Method::ConfirmSelect, now);
            self.state = ChannelState::Configuring;
        } else if self.state == ChannelState::Configuring {
            self.state = ChannelState::Ready;
        }
    }

    /// Sends publishes from the front of `queue`, until it is empty or the next one must wait for
    /// the in-flight limit, for isolation or for the direct reply-to consumer.
    pub fn send_waiting_publishes(
        &mut self,
        queue: &mut VecDeque<(PendingPublish, Publication)>,
        frame_max: usize,
        accepted_publishes: &AcceptedPublishes,
        connection: &mut ConnectionManager,
        shared: &PublisherShared,
        now: Instant,
    ) {
        let mut messages = Vec::new();
        let mut must_consume_replies = false;
        let available_count = self.limiter.compute_available(self.tracker.len(), now);
        let mut must_await_confirms = false;
        while messages.len() < available_count
            && let Some((mut pending, message)) = queue.pop_front()
        {
            let requires_isolation = accepted_publishes.requires_isolation(&message);
            let is_request = is_rpc_request(&message);
            must_await_confirms =
                (requires_isolation || self.is_isolating) && !self.tracker.is_empty();
            must_consume_replies = is_request && !self.is_consuming_replies;
            if must_await_confirms || must_consume_replies {
                queue.push_front((pending, message));
                break;
            }
            if let Err(invalid) = message.check_properties_size(frame_max) {
                shared.resolve(pending.result_sender, Err(invalid.into()));
            } else if pending.result_sender.try_mark_sent() {
                if is_request {
                    shared.pending_rpcs.record_sent(&message, self.id);
                    self.unreplied_request_count += 1;
                }
                self.is_isolating = requires_isolation;
                self.tracker.record(pending, &message);
                messages.push(message);
            }
        }
        if !messages.is_empty() {
            self.limiter.record_sent(messages.len(), now);
            connection.commands.push_back(Command::Publish { channel: self.id, messages });
        }
        if must_consume_replies {
            let queue = DIRECT_REPLY_TO.into();
            let arguments = Headers::new();
            connection.send_method(
                self.id,
                Method::Consume { queue, arguments, auto_ack: true },
                now,
            );
            self.state = ChannelState::Configuring;
            self.is_consuming_replies = true;
        } else if !queue.is_empty() && !must_await_confirms {
            self.resume_at = self.limiter.next_release_at();
        }
    }

    /// Resolves the publishes that a `basic.ack` or `basic.nack` covers.
    pub fn handle_confirm(
        &mut self,
        tag: u64,
        multiple: bool,
        is_ack: bool,
        accepted_publishes: &mut AcceptedPublishes,
        shared: &PublisherShared,
        now: Instant,
    ) {
        self.is_exchange_verified = true;
        for sent in self.tracker.confirm(tag, multiple) {
            if self.is_isolating {
                accepted_publishes.record_confirm(sent.body_size, &sent.properties);
            }
            Permit::merge(&mut self.confirmed_permits, sent.pending.permit);
            let result = match (is_ack, sent.is_returned) {
                (false, _) => Err(PublishError::Nacked),
                (true, false) => Ok(()),
                (true, true) => Err(PublishError::Unroutable(Unroutable::NoBinding {
                    exchange: self.exchange.to_string(),
                    routing_key: sent.routing_key.into(),
                })),
            };
            let latency = now + shared.publish_timeout - sent.pending.deadline;
            shared.metrics.confirm_seconds.record(latency);
            shared.resolve(sent.pending.result_sender, result);
        }
    }

    /// Passes an RPC reply to its caller, or reports it as dropped.
    pub fn handle_reply(&mut self, reply: Message, shared: &PublisherShared) {
        let correlation_id =
            peek_property(reply.encoded_properties(), PropertyIndex::CorrelationId);
        if let Some(correlation_id) = correlation_id.filter(|id| !id.is_empty()) {
            match shared.pending_rpcs.take_by_id(correlation_id) {
                Some(reply_sender) => {
                    self.unreplied_request_count = self.unreplied_request_count.saturating_sub(1);
                    let _ = reply_sender.send(Ok(reply));
                }
                None => report_dropped_reply(DropReason::UnknownCorrelationId, &reply),
            }
            return;
        }
        // A duplicate of this reply must not reach a later request, so later requests use a new
        // channel, which has a new reply-to address.
        if self.state == ChannelState::Ready {
            self.state = ChannelState::Retired;
        }
        // The count includes requests that have timed out, whose replies can still arrive.
        let is_unambiguous = self.unreplied_request_count == 1;
        if is_unambiguous && let Some(reply_sender) = shared.pending_rpcs.take_by_channel(self.id) {
            let _ = reply_sender.send(Ok(reply));
        } else {
            report_dropped_reply(DropReason::NoCorrelationId, &reply);
        }
    }

    /// Releases the permits of confirmed publishes, unless the channel is throttled with a
    /// `waiting_count` of at least `MIN_IN_FLIGHT_LIMIT`. A caller that is blocked on the window is
    /// then woken once for many confirms.
    pub fn release_permits(&mut self, waiting_count: usize) {
        if self.resume_at.is_none() || waiting_count < MIN_IN_FLIGHT_LIMIT {
            self.confirmed_permits = None;
        }
    }

    /// Times out the unconfirmed publishes for which `is_overdue` returns `true`.
    pub fn expire_overdue(
        &mut self,
        is_overdue: impl Fn(&PendingPublish) -> bool,
        shared: &PublisherShared,
    ) {
        for sent in self.tracker.extract_if(is_overdue) {
            self.expired_permits.push(sent.pending.permit);
            shared.resolve_timed_out(sent.pending.result_sender);
        }
    }

    /// Retires the channel if a confirm has timed out, so that closing it releases
    /// `expired_permits`. Waits until no publish is in flight, because a publish on the replacement
    /// channel could overtake one.
    pub fn retire_if_confirm_lost(&mut self) {
        if self.state == ChannelState::Ready
            && !self.expired_permits.is_empty()
            && self.tracker.is_empty()
        {
            self.state = ChannelState::Retired;
        }
    }

    /// Fails the unconfirmed publishes and pending RPC requests of a channel that has closed.
    pub fn fail_unconfirmed(mut self, cause: &PublishFailureCause, shared: &PublisherShared) {
        let in_flight = self.tracker.extract_if(|_| true);
        // The broker drops every publish after the one that it rejects, but earlier ones may have
        // been enqueued. None was enqueued if the exchange itself does not exist.
        let is_only_unconfirmed = in_flight.len() == 1 && self.expired_permits.is_empty();
        let definite_error = match cause {
            PublishFailureCause::ChannelClosed(amqp_error) => match amqp_error.code {
                AmqpError::NOT_FOUND if is_only_unconfirmed || !self.is_exchange_verified => {
                    let exchange = self.exchange.to_string();
                    Some(PublishError::Unroutable(Unroutable::NoExchange { exchange }))
                }
                AmqpError::ACCESS_REFUSED
                    if is_only_unconfirmed && is_credentials_error(amqp_error) =>
                {
                    Some(PublishError::NotSent(cause.clone()))
                }
                AmqpError::ACCESS_REFUSED | AmqpError::PRECONDITION_FAILED
                    if is_only_unconfirmed =>
                {
                    Some(InvalidMessage::Refused(amqp_error.to_string()).into())
                }
                _ => None,
            },
            _ => None,
        };
        let mut remaining_error =
            definite_error.unwrap_or_else(|| PublishError::Unknown(cause.clone()));
        for sent in in_flight {
            let error = match cause {
                // The limit identifies an oversized body even if it was not isolated.
                PublishFailureCause::ChannelClosed(amqp_error)
                    if parse_max_message_size(amqp_error)
                        .is_some_and(|max| sent.body_size > max) =>
                {
                    remaining_error = PublishError::NotSent(cause.clone());
                    InvalidMessage::Refused(amqp_error.to_string()).into()
                }
                _ => remaining_error.clone(),
            };
            shared.resolve(sent.pending.result_sender, Err(error));
        }
        shared.pending_rpcs.fail_channel(self.id, cause);
    }
}
