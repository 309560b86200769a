//! The queues, the application's tables, and the events that the writers create.

use rabbitkit_conformance::*;
use rabbitkit_core::Recurrence;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

const EXCHANGE: &str = "soak";
const DUE_AT_HEADER: &str = "x-rabbitkit-due-at";
const KEY_COUNT: i32 = 16;

/// Its handler applies each event in a transaction of its own, and returns a follow-up.
pub const PLAIN_QUEUE: &str = "plain";
/// Its batch handler applies the same events, and enqueues a follow-up for each.
pub const BATCH_QUEUE: &str = "batch";
pub const FOLLOW_UP_QUEUE: &str = "follow-ups";
pub const HANDLED_QUEUES: [&str; 3] = [PLAIN_QUEUE, BATCH_QUEUE, FOLLOW_UP_QUEUE];
/// Receives every published message, and is not consumed until the services have stopped.
pub const AUDIT_QUEUE: &str = "audit";
/// Its handler uses no database, so a backlog in the inbox does not count as the relay's recovery.
pub const PROBE_QUEUE: &str = "probe";
pub const RECURRING_NAME: &str = "every-second";
/// Starts the token of each firing of the recurring message.
pub const FIRING_PREFIX: &str = "firing-";

/// `effects` has no unique constraint, so an event that is applied twice has two rows.
pub const SCHEMA: &str = "
    CREATE TABLE sequences (key integer PRIMARY KEY, last_sequence bigint NOT NULL);
    CREATE TABLE events (token text PRIMARY KEY, is_cancelled boolean NOT NULL DEFAULT false);
    CREATE TABLE effects (
        queue text NOT NULL,
        token text NOT NULL,
        applied_at timestamptz NOT NULL DEFAULT clock_timestamp()
    )";
/// Reserves `$2` sequence numbers of key `$1`, and returns the first. The row lock makes the
/// sequence order the commit order, across both services.
pub const RESERVE_SEQUENCES: &str = "
    INSERT INTO sequences VALUES ($1, $2)
    ON CONFLICT (key) DO UPDATE SET last_sequence = sequences.last_sequence + $2
    RETURNING last_sequence - $2 + 1";
pub const INSERT_EVENT: &str = "INSERT INTO events (token) VALUES ($1)";
pub const CANCEL_EVENT: &str = "UPDATE events SET is_cancelled = true WHERE token = $1";
pub const INSERT_EFFECT: &str = "INSERT INTO effects (queue, token) VALUES ($1, $2)";

pub fn create_queue(name: &str) -> Queue {
    let binding_key = match name {
        AUDIT_QUEUE => "#",
        FOLLOW_UP_QUEUE => "follow-up",
        _ => "event",
    };
    let queue = if name == PROBE_QUEUE { Queue::classic(name) } else { Queue::quorum(name) };
    queue.bind(Exchange::topic(EXCHANGE), binding_key)
}

pub fn create_recurrence() -> Recurrence {
    Recurrence::new("* * * * * *", "UTC").expect("the expression and the time zone are valid")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    Ordered { key: i32, sequence: i64 },
    Unordered,
    Scheduled { due_at: SystemTime },
    Recurring,
    FollowUp,
}

/// A message's body.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DomainEvent {
    /// Identifies the event independently of the message id, which the outbox assigns.
    pub token: String,
    pub kind: EventKind,
    pub created_at: SystemTime,
    /// Whether the handlers fail the first attempt, after their writes.
    pub fails_once: bool,
}

impl DomainEvent {
    pub fn new(kind: EventKind) -> Self {
        Self {
            token: format!("{:032x}", rand::random::<u128>()),
            kind,
            created_at: SystemTime::now(),
            fails_once: kind != EventKind::Recurring && rand::random_ratio(1, 20),
        }
    }

    /// Decodes `message`. Every firing of the recurring message has the same body, so its token is
    /// derived from its due time.
    pub fn decode(message: &Message) -> Result<Self, Failure> {
        let mut event: Self = serde_json::from_slice(message.body())?;
        if event.kind == EventKind::Recurring {
            let due_at = message.header(DUE_AT_HEADER).and_then(|header| header.as_i64());
            let due_at = due_at.ok_or_else(|| Failure::permanent("the firing has no due time"))?;
            event.token = format!("{FIRING_PREFIX}{due_at}");
        }
        Ok(event)
    }

    pub fn create_follow_up(&self, queue: &str) -> Outgoing {
        let token = format_follow_up_token(queue, &self.token);
        Self { token, fails_once: false, ..Self::new(EventKind::FollowUp) }.to_message()
    }

    pub fn to_message(&self) -> Outgoing {
        let routing_key = if self.kind == EventKind::FollowUp { "follow-up" } else { "event" };
        let message = Outgoing::new(EXCHANGE, routing_key, Json(self));
        match self.kind {
            EventKind::Ordered { key, .. } => message.ordering_key(key.to_string()),
            _ => message,
        }
    }

    pub fn check_attempt(&self, Attempt(attempt): Attempt) -> Outcome {
        if self.fails_once && attempt == 1 {
            return Err(Failure::transient("this event fails its first attempt"));
        }
        Ok(())
    }
}

pub fn format_follow_up_token(queue: &str, token: &str) -> String {
    format!("{queue}/{token}")
}

/// How a writer ends its transaction.
#[derive(Clone, Copy)]
pub enum TransactionEnd {
    Rollback,
    /// The library's own commit, which the relay finds by polling.
    Commit,
    /// `Outbox::commit`.
    CommitAndWake,
}

/// The random parameters of one writer transaction.
pub struct TransactionPlan {
    pub key: i32,
    pub ordered_count: i64,
    /// Whether to cancel the writer's last scheduled event, which may be firing at that moment.
    pub cancels_scheduled: bool,
    /// The time between the last write and the end, so that rows commit out of id order.
    pub hold_duration: Duration,
    pub end: TransactionEnd,
}

impl TransactionPlan {
    pub fn generate() -> Self {
        Self {
            key: rand::random_range(0..KEY_COUNT),
            ordered_count: rand::random_range(1..=2),
            cancels_scheduled: rand::random_ratio(1, 10),
            hold_duration: millis(rand::random_range(0..20)),
            end: match rand::random_range(0..5) {
                0 => TransactionEnd::Rollback,
                1 => TransactionEnd::Commit,
                _ => TransactionEnd::CommitAndWake,
            },
        }
    }

    pub fn generate_events(&self, first_sequence: i64) -> Vec<DomainEvent> {
        let due_at = SystemTime::now() + millis(rand::random_range(0..2000));
        (first_sequence..first_sequence + self.ordered_count)
            .map(|sequence| EventKind::Ordered { key: self.key, sequence })
            .chain(rand::random_ratio(1, 5).then_some(EventKind::Unordered))
            .chain(rand::random_ratio(1, 5).then_some(EventKind::Scheduled { due_at }))
            .map(DomainEvent::new)
            .collect()
    }
}
