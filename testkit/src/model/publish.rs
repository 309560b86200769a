//! Handles `basic.publish`: validation, enqueueing, `basic.return` and publisher confirms.

use super::{
    Model, PublishFault,
    amqp_error::{self, Resource},
    arguments::{Overflow, QueueType},
    backlog::Entry,
    clients::{ChannelId, Subscription},
    content::{Content, DeadLetterReason, REPLY_TO},
    dead_letter::PendingDeadLetter,
    journal::JournalEvent,
    queue::QueueId,
};
use rabbitkit_core::{
    AmqpError, Bytes,
    driver::{Event, FRAME_MAX, Publication},
};
use std::sync::Arc;

const MAX_BODY_BYTES: usize = 16 * 1024 * 1024;

/// The outcome of routing a valid publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishOutcome {
    /// Every target queue enqueued the message.
    Enqueued,
    /// The message matched no queue.
    Unroutable,
    /// A queue at its length limit rejected the message. Other target queues enqueued it.
    Nacked,
}

impl Model {
    /// Publishes `message` without a connection, so that no injected fault or alarm applies.
    pub fn inject_message(&mut self, message: Publication) -> Result<PublishOutcome, AmqpError> {
        let content = self.validate_publication(message, None)?;
        let outcome = self.route_and_enqueue(&content);
        self.route_dead_letters();
        Ok(outcome)
    }

    pub(super) fn publish(&mut self, id: ChannelId, message: Publication) -> Result<(), AmqpError> {
        let Some(channel) = self.clients.channels.get(&id) else { return Ok(()) };
        let reply_address = match channel.subscription {
            Some(Subscription::DirectReplyTo(number)) => Some(number),
            _ => None,
        };
        let mandatory = message.mandatory;
        let fault = self.faults.take_publish_fault(&message);
        let content = self.validate_publication(message, reply_address)?;
        if let Some(fault) = fault {
            self.journal
                .record_event(self.now, JournalEvent::FaultInjected(fault, content.clone()));
        }
        let outcome = match fault {
            Some(PublishFault::Nack) => PublishOutcome::Nacked,
            _ => self.route_and_enqueue(&content),
        };
        if outcome != PublishOutcome::Nacked {
            self.published.push(content.message.clone());
        }
        if mandatory && outcome == PublishOutcome::Unroutable {
            let routing_key = Bytes::copy_from_slice(content.message.routing_key_bytes());
            let properties = content.message.encoded_properties().clone();
            let event = Event::Returned { channel: id.generation, routing_key, properties };
            self.clients.send_event(id.connection, event);
        }
        let is_confirm_lost = fault == Some(PublishFault::LoseConfirm);
        self.send_confirm(id, outcome != PublishOutcome::Nacked, is_confirm_lost);
        Ok(())
    }

    fn validate_publication(
        &self,
        publication: Publication,
        reply_address: Option<u64>,
    ) -> Result<Arc<Content>, AmqpError> {
        // A content header has 12 bytes before the properties, and a frame has 8 bytes of overhead.
        if publication.properties.len() + 12 + 8 > FRAME_MAX {
            return Err(amqp_error::frame_error("the properties do not fit one frame"));
        }
        if publication.body.len() > MAX_BODY_BYTES {
            return Err(amqp_error::precondition_failed(format_args!(
                "message size {} is larger than configured max size {MAX_BODY_BYTES}",
                publication.body.len()
            )));
        }
        if self.get_exchange(&publication.exchange)?.spec.internal {
            let text =
                format!("cannot publish to internal {}", Resource::Exchange(&publication.exchange));
            return Err(amqp_error::access_refused(text));
        }
        Content::from_publication(publication, reply_address).map(Arc::new)
    }

    fn route_and_enqueue(&mut self, content: &Arc<Content>) -> PublishOutcome {
        let targets = self.route_message(content, true);
        let key = content.message.routing_key();
        if content.message.exchange().is_empty() && key.starts_with(REPLY_TO) {
            self.send_reply(content);
        } else if targets.is_empty() {
            self.journal.record_event(self.now, JournalEvent::Unroutable(content.clone()));
            return PublishOutcome::Unroutable;
        }
        let mut outcome = PublishOutcome::Enqueued;
        for queue in targets {
            if !self.enqueue(queue, content, true) {
                outcome = PublishOutcome::Nacked;
            }
        }
        outcome
    }

    /// Returns the channel whose direct reply-to consumer has `address`.
    pub(super) fn find_reply_channel(&self, address: &str) -> Option<ChannelId> {
        let number = address.strip_prefix(REPLY_TO)?.strip_prefix('.')?.parse().ok()?;
        let expected_subscription = Some(Subscription::DirectReplyTo(number));
        self.clients
            .channels
            .iter()
            .find(|(_, channel)| channel.subscription == expected_subscription)
            .map(|(id, _)| *id)
    }

    fn send_reply(&mut self, content: &Content) {
        let Some(id) = self.find_reply_channel(content.message.routing_key()) else { return };
        let Some(channel) = self.clients.channels.get_mut(&id) else { return };
        channel.last_tag += 1;
        let tag = channel.last_tag;
        let message = content.message.clone();
        self.clients
            .send_event(id.connection, Event::Delivered { channel: id.generation, tag, message });
    }

    /// Enqueues `content` on queue `id`, and returns false if the queue rejects it.
    /// `uses_confirms` is whether the sender would receive a nack.
    pub(super) fn enqueue(
        &mut self,
        id: QueueId,
        content: &Arc<Content>,
        uses_confirms: bool,
    ) -> bool {
        let Some(queue) = self.queues.get_mut(id) else { return false };
        let name = queue.spec.name.clone();
        if queue.rejects_publish(content.body_size(), uses_confirms) {
            if queue.settings.overflow == Overflow::RejectPublishDlx {
                self.pending_dead_letters.push_back(PendingDeadLetter::new(
                    id,
                    Entry::new(content.clone(), 0, None),
                    DeadLetterReason::MaxLength,
                ));
            }
            self.journal
                .record_event(self.now, JournalEvent::RejectedByOverflow(name, content.clone()));
            return false;
        }
        let (sequence_number, ttl) = if queue.settings.queue_type == QueueType::Stream {
            queue.arrival_times.push(self.now);
            (queue.backlog.len() as u64, None)
        } else {
            (self.serial.next(), content.ttl.into_iter().chain(queue.settings.message_ttl).min())
        };
        let expires_at = ttl.map(|ttl| self.now + ttl);
        queue.backlog.push(Entry::new(content.clone(), sequence_number, expires_at));
        self.journal.record_event(self.now, JournalEvent::Enqueued(name, content.clone()));
        self.dispatch_after_enqueue(id, Some(sequence_number));
        true
    }

    /// Sends a publisher confirm. Merges consecutive acks into a `multiple` ack, as RabbitMQ does.
    fn send_confirm(&mut self, id: ChannelId, is_ack: bool, is_confirm_lost: bool) {
        let channel = self.clients.channels.get_mut(&id);
        let Some(confirms) = channel.and_then(|channel| channel.confirms.as_mut()) else { return };
        confirms.publish_count += 1;
        confirms.has_lost_confirm |= is_confirm_lost;
        let sequence_number = confirms.publish_count;
        let is_mergeable = is_ack && !confirms.has_lost_confirm;
        let Some(event_queue) =
            self.clients.get_event_queue(id.connection).filter(|_| !is_confirm_lost)
        else {
            return;
        };
        match event_queue.back_mut() {
            Some(Event::Confirmed { channel, tag, multiple, is_ack: true })
                if is_mergeable && *channel == id.generation =>
            {
                *tag = sequence_number;
                *multiple = true;
            }
            _ => event_queue.push_back(Event::Confirmed {
                channel: id.generation,
                tag: sequence_number,
                multiple: false,
                is_ack,
            }),
        }
    }
}
