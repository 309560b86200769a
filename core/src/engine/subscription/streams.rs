//! Connects a subscription to its stream position, its filter and its consumer group.

use super::{Subscription, TargetState, drain::DrainReason, state::State};
use crate::{
    Message,
    connection::ConnectionManager,
    engine::{consumer_group::StreamSubscription, stream_position::DeliveryAction},
    protocol::SettleMethod,
};
use std::time::{Duration, Instant};

impl Subscription {
    /// Advances the consumer group, if there is one. Returns whether the subscription may open its
    /// channel.
    pub(super) fn advance_consumer_group(
        &mut self,
        target_state: TargetState,
        may_open: bool,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> bool {
        let (Some(group), Some(position)) = (&mut self.consumer_group, &mut self.stream_position)
        else {
            return may_open;
        };
        let is_open = !matches!(self.state, State::Closed { .. });
        group.advance(
            StreamSubscription { position, target_state, is_open, may_open },
            connection,
            now,
        );
        let may_subscribe = group.may_subscribe(position);
        // A standby is ready, and stays so while it takes over.
        self.is_reopening = group.is_ready_standby() || self.is_reopening && group.is_member();
        if is_open && !group.is_active() {
            self.begin_drain(DrainReason::Pause, now);
        }
        may_open && may_subscribe
    }

    /// Returns whether the delivery goes to a handler.
    pub(super) fn track_offset(&mut self, tag: u64, message: &Message, now: Instant) -> bool {
        let Some(position) = &mut self.stream_position else { return true };
        match position.record_delivery(tag, message, self.route.plan.label()) {
            DeliveryAction::Handle => {
                let filter = self.route.plan.stream_filter.as_ref();
                let is_match = filter.is_none_or(|filter| filter.matches(message));
                if !is_match {
                    self.skip_delivery(tag, now);
                }
                is_match
            }
            DeliveryAction::Resubscribe => {
                self.channel.tags_to_requeue.push(tag);
                self.channel.requeues_new_deliveries = true;
                self.resubscribe_to_stream(now);
                false
            }
        }
    }

    /// Acks a delivery that the filter excludes. It counts as a job of zero duration, so that the
    /// prefetch also grows while no delivery matches.
    fn skip_delivery(&mut self, tag: u64, now: Instant) {
        let prefetch = self.channel.consumer.prefetch;
        self.prefetch_controller.record_completion(Duration::ZERO, prefetch, now);
        self.settle(tag, SettleMethod::Ack, now);
    }

    /// Reads the stream again from its first unsettled offset. Does nothing on another queue type.
    pub(super) fn resubscribe_to_stream(&mut self, now: Instant) {
        if self.queue_profile.is_stream() && self.drain.is_none() {
            self.begin_drain(DrainReason::Reopen, now);
        }
    }
}
