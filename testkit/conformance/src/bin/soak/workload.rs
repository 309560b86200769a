//! The two routes, and the messages that are published to them.

use rabbitkit_conformance::*;
use serde::{Deserialize, Serialize};

/// Message `number` has the ordering key `number % KEY_COUNT`.
pub const KEY_COUNT: usize = 16;
const EXCHANGE: &str = "soak";
const SMALL_BODY_SIZE: usize = 300;
const LARGE_BODY_SIZE: usize = 512 << 10;
const SLOW_HANDLER_MILLIS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    Unordered,
    /// Has a single active consumer and `order_by`.
    Ordered,
}

impl Route {
    pub const ALL: [Self; 2] = [Self::Unordered, Self::Ordered];

    pub fn get_queue_name(self) -> &'static str {
        match self {
            Self::Unordered => "unordered",
            Self::Ordered => "ordered",
        }
    }

    pub fn get_dead_letter_queue_name(self) -> String {
        format!("{}.dlq", self.get_queue_name())
    }

    pub fn create_queue(self) -> Queue {
        let name = self.get_queue_name();
        let queue = Queue::quorum(name).bind(Exchange::topic(EXCHANGE), name).concurrency(4);
        match self {
            Self::Unordered => queue,
            Self::Ordered => queue
                .single_active_consumer()
                .order_by(OrderBy::CorrelationId)
                .retry(Retry::after([millis(5)]).in_place()),
        }
    }

    /// Returns this route's message count, if the unordered route gets `message_count`.
    pub fn scale_count(self, message_count: usize) -> usize {
        match self {
            Self::Unordered => message_count,
            Self::Ordered => message_count / 10,
        }
    }
}

/// The kind of a message. Most are `Normal`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MessageKind {
    #[default]
    Normal,
    Slow,
    Large,
    Poison,
}

/// Returns the kind and count of the messages that interrupt the normal ones in `round`. The cycle
/// of 3 is coprime to the cycle of faults, so each fault runs in each phase.
pub fn select_phase(round: usize) -> (MessageKind, usize) {
    [(MessageKind::Normal, 0), (MessageKind::Slow, 80), (MessageKind::Large, 20)][round % 3]
}

/// A message's body.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub route: Route,
    pub number: usize,
    pub handler_millis: u64,
    pub is_poison: bool,
}

pub fn create_message(route: Route, number: usize, kind: MessageKind) -> Outgoing {
    let job = Job {
        route,
        number,
        handler_millis: if kind == MessageKind::Slow { SLOW_HANDLER_MILLIS } else { 0 },
        is_poison: kind == MessageKind::Poison,
    };
    let mut body = serde_json::to_vec(&job).expect("a job is valid JSON");
    // JSON allows trailing whitespace.
    body.resize(if kind == MessageKind::Large { LARGE_BODY_SIZE } else { SMALL_BODY_SIZE }, b' ');
    Outgoing::new(EXCHANGE, route.get_queue_name(), body)
        .content_type("application/json")
        .correlation_id((number % KEY_COUNT).to_string())
}
