//! Applies the transport's events to a subscription, including the loss of its consumer, channel or
//! connection.

use super::{Subscription, state::State};
use crate::{
    AmqpError, ConnectionError, connection::ConnectionManager,
    failure::header_names::STREAM_OFFSET, protocol::Event, topology::QueueSource,
};
use std::time::Instant;

impl Subscription {
    /// Returns the cause if the broker has cancelled the consumer or closed its channel.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Option<AmqpError> {
        if let Some(consumer_group) = &mut self.consumer_group
            && consumer_group.get_channel() == event.channel()
        {
            return consumer_group.handle_event(event, connection, now);
        }
        match event {
            Event::Delivered { tag, message, .. } => self.handle_delivery(tag, message, now),
            Event::RequestArrived { time, .. } => self.channel.next_arrival_time = Some(time),
            Event::Discarded { tag, body_size, .. } => self.handle_discarded(tag, body_size, now),
            Event::Responded { response, .. } => {
                let round_trip = now - self.channel.method_sent_at.take()?;
                if matches!(
                    self.state,
                    State::SettingPrefetch { .. } | State::SettingNewPrefetch { .. }
                ) {
                    self.prefetch_controller.round_trip = round_trip;
                }
                if self.drain.is_some() {
                    self.channel.close_barrier.record_response(round_trip, now);
                }
                self.channel.response = Some(response);
            }
            Event::ChannelClosed { cause, .. } => return self.handle_channel_close(cause),
            Event::Cancelled { .. } => return self.handle_cancel(connection),
            _ => {}
        }
        None
    }

    /// Resets the state after the channel has closed. The broker requeues its unacked deliveries.
    pub fn handle_channel_loss(&mut self) {
        self.reset_channel();
        self.is_reopening = false;
        self.state = State::CLOSED;
    }

    pub fn handle_connection_loss(&mut self, cause: &ConnectionError) {
        if let ConnectionError::Refused(amqp_error) = cause
            && amqp_error.text.contains("consumers per channel")
        {
            self.queue_profile.allows_second_consumer = false;
        }
        self.handle_channel_loss();
        if let Some(consumer_group) = &mut self.consumer_group {
            consumer_group.handle_channel_loss();
        }
        self.reset_queue_name();
    }

    fn handle_channel_close(&mut self, cause: AmqpError) -> Option<AmqpError> {
        // A server-named queue outlives its channel, unless the channel closed during its setup.
        if cause.code == AmqpError::NOT_FOUND || !self.channel.has_subscribed {
            self.reset_queue_name();
        }
        self.queue_profile.update_consumer_timeout(&cause.text);
        // RabbitMQ 4.2.6 and 4.3.0 require the configure permission for a passive declaration.
        let is_passive_declare_refused = cause.code == AmqpError::ACCESS_REFUSED
            && matches!(self.state, State::CountingConsumers { .. });
        self.handle_channel_loss();
        if is_passive_declare_refused {
            self.queue_profile.allows_second_consumer = false;
            return None;
        }
        let is_not_stream = self.route.plan.source == QueueSource::Existing
            && cause.code == AmqpError::PRECONDITION_FAILED
            && cause.text.contains(STREAM_OFFSET)
            && self.stream_position.take().is_some();
        if is_not_stream {
            self.queue_profile.queue_type = None;
            return None;
        }
        Some(cause)
    }

    fn handle_cancel(&mut self, connection: &mut ConnectionManager) -> Option<AmqpError> {
        if matches!(
            self.state,
            State::ClosePending | State::DiagnosingCancel { .. } | State::Closing
        ) {
            return None;
        }
        let may_be_timeout =
            self.queue_profile.cancels_on_consumer_timeout() && self.unsettled_count() > 0;
        self.discard_unsettled(connection);
        if may_be_timeout {
            self.state = State::DiagnosingCancel { is_passive_declare_sent: false };
            return None;
        }
        self.reset_queue_name();
        let text = "the broker cancelled the consumer; the queue was deleted or moved".into();
        Some(AmqpError { code: AmqpError::NOT_FOUND, text })
    }

    /// Call when the broker has cancelled the consumer of a queue that still exists.
    pub(super) fn report_consumer_timeout(&mut self, now: Instant) {
        let cause =
            "the broker cancelled the consumer because a delivery exceeded the consumer timeout";
        tracing::warn!(queue = self.route.plan.label(), cause, "consumer lost; resubscribing");
        self.route.consumer_status.update(|status| status.last_error = Some(cause.into()));
        self.prefetch_controller.record_shrink(now);
        self.has_consumer_timed_out = true;
    }
}
