//! A bounded log of the node's most recent events, for failure reports.

use super::{
    PublishFault,
    content::{Content, DeadLetterReason},
};
use rabbitkit_core::{AmqpError, ConnectionError, SmolStr, driver::SettleMethod};
use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

const MAX_EVENT_COUNT: usize = 30;
const MAX_ERROR_COUNT: usize = 1000;

/// An event on the node. Each `SmolStr` is a queue name.
pub(super) enum JournalEvent {
    Enqueued(SmolStr, Arc<Content>),
    Delivered(SmolStr, Arc<Content>),
    Settled(SettleMethod, SmolStr, Arc<Content>),
    RejectedByOverflow(SmolStr, Arc<Content>),
    DeadLettered(DeadLetterReason, SmolStr, Arc<Content>),
    Dropped(DeadLetterReason, SmolStr, Arc<Content>),
    DeadLetterRetained(SmolStr, Arc<Content>),
    Unroutable(Arc<Content>),
    FaultInjected(PublishFault, Arc<Content>),
    QueueDeleted { queue: SmolStr, message_count: usize },
    AmqpError(AmqpError),
    Disconnected(ConnectionError),
}

impl fmt::Display for JournalEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (description, content) = match self {
            Self::QueueDeleted { queue, message_count } => {
                return write!(f, "deleted {queue:?} with {message_count} messages");
            }
            Self::AmqpError(cause) => return write!(f, "AMQP error: {cause}"),
            Self::Disconnected(cause) => return write!(f, "connection lost: {cause}"),
            Self::Enqueued(queue, content) => (format!("enqueued in {queue:?}"), content),
            Self::Delivered(queue, content) => (format!("delivered from {queue:?}"), content),
            Self::Settled(
                SettleMethod::RejectRequeue | SettleMethod::NackRequeue,
                queue,
                content,
            ) => (format!("requeued in {queue:?}"), content),
            Self::Settled(SettleMethod::Reject, queue, content) => {
                (format!("rejected from {queue:?}"), content)
            }
            Self::Settled(_, queue, content) => (format!("acked from {queue:?}"), content),
            Self::RejectedByOverflow(queue, content) => {
                (format!("rejected by {queue:?}, which is at its length limit"), content)
            }
            Self::DeadLettered(reason, queue, content) => {
                (format!("dead-lettered from {queue:?} ({reason})"), content)
            }
            Self::Dropped(reason, queue, content) => {
                (format!("dropped from {queue:?} ({reason})"), content)
            }
            Self::DeadLetterRetained(queue, content) => {
                (format!("dead letter retained in {queue:?} until a target confirms it"), content)
            }
            Self::Unroutable(content) => ("unroutable".to_owned(), content),
            Self::FaultInjected(PublishFault::Nack, content) => {
                ("injected fault, publish nacked".to_owned(), content)
            }
            Self::FaultInjected(PublishFault::LoseConfirm, content) => {
                ("injected fault, confirm lost".to_owned(), content)
            }
        };
        let message = &content.message;
        write!(
            f,
            "{description}: exchange {:?}, key {:?}",
            message.exchange(),
            message.routing_key()
        )?;
        if let Some(id) = message.message_id() {
            write!(f, ", id {id:?}")?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Journal {
    events: VecDeque<(Duration, JournalEvent)>,
    omitted_count: u64,
    pub errors: VecDeque<AmqpError>,
}

impl Journal {
    pub fn record_event(&mut self, now: Duration, event: JournalEvent) {
        if self.events.len() == MAX_EVENT_COUNT {
            self.events.pop_front();
            self.omitted_count += 1;
        }
        self.events.push_back((now, event));
    }

    pub fn record_error(&mut self, now: Duration, cause: &AmqpError) {
        if self.errors.len() == MAX_ERROR_COUNT {
            self.errors.pop_front();
        }
        self.errors.push_back(cause.clone());
        self.record_event(now, JournalEvent::AmqpError(cause.clone()));
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.omitted_count > 0 {
            writeln!(f, "  ({} earlier events)", self.omitted_count)?;
        }
        self.events.iter().try_for_each(|(at, event)| writeln!(f, "  at {at:?}: {event}"))
    }
}
