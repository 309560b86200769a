//! Metric handles. They are registered once, at startup, so that recording costs one branch when no
//! recorder is installed. Label values come only from the router and from fixed sets.

use crate::{PublishError, Settlement};
use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

/// Registers a metric with its unit and description. The arguments are
/// `kind, describe, name, unit, text, labels`.
macro_rules! register_metric {
    ($kind:ident, $describe:ident, $name:literal, $unit:ident, $text:literal $(, $key:literal => $value:expr)*) => {{
        $describe!($name, Unit::$unit, $text);
        $kind!($name $(, $key => $value)*)
    }};
}

pub(crate) use register_metric;

pub(crate) struct RouteMetrics {
    pub deliveries: Counter,
    pub handler_seconds: Histogram,
    pub in_flight: Gauge,
    pub prefetch: Gauge,
    settlements: [Counter; 5],
}

impl RouteMetrics {
    pub fn new(queue: &str) -> Self {
        use Settlement::{Ack, DeadLetter, Discard, Requeue, Retry};
        let queue = || queue.to_owned();
        Self {
            deliveries: register_metric!(
                counter, describe_counter, "rabbitkit_deliveries_total", Count,
                "Messages received, retries and redeliveries included", "queue" => queue()
            ),
            handler_seconds: register_metric!(
                histogram, describe_histogram, "rabbitkit_handler_seconds", Seconds,
                "Time for one attempt, middleware included", "queue" => queue()
            ),
            in_flight: register_metric!(
                gauge, describe_gauge, "rabbitkit_in_flight", Count,
                "Messages received and not yet settled", "queue" => queue()
            ),
            prefetch: register_metric!(
                gauge, describe_gauge, "rabbitkit_prefetch", Count,
                "Current prefetch count", "queue" => queue()
            ),
            settlements: [Ack, Retry, DeadLetter, Requeue, Discard].map(Settlement::as_str).map(
                |outcome| {
                    register_metric!(
                        counter, describe_counter, "rabbitkit_settlements_total", Count,
                        "Attempts by settlement", "queue" => queue(), "outcome" => outcome
                    )
                },
            ),
        }
    }

    pub fn record_settlement(&self, settlement: Settlement) {
        self.settlements[settlement as usize].increment(1);
    }
}

pub(crate) struct PublishMetrics {
    pub confirm_seconds: Histogram,
    outcomes: [Counter; 6],
}

impl PublishMetrics {
    pub fn new() -> Self {
        Self {
            confirm_seconds: register_metric!(
                histogram,
                describe_histogram,
                "rabbitkit_confirm_seconds",
                Seconds,
                "Time from a publish to its publisher confirm"
            ),
            outcomes: ["confirmed", "invalid", "not_sent", "unroutable", "nacked", "unknown"].map(
                |outcome| {
                    register_metric!(
                        counter, describe_counter, "rabbitkit_publishes_total", Count,
                        "Publishes by outcome, including retries and dead letters",
                        "outcome" => outcome
                    )
                },
            ),
        }
    }

    pub fn record_result(&self, result: &Result<(), PublishError>) {
        let outcome = match result {
            Ok(()) => 0,
            Err(PublishError::Invalid(_)) => 1,
            Err(PublishError::NotSent(_)) => 2,
            Err(PublishError::Unroutable(_)) => 3,
            Err(PublishError::Nacked) => 4,
            Err(PublishError::Unknown(_)) => 5,
        };
        self.outcomes[outcome].increment(1);
    }
}

/// Counts a duplicate that the inbox skipped. The handle is looked up on each call, because
/// duplicates are rare.
pub(crate) fn count_inbox_duplicate(queue: &str) {
    register_metric!(
        counter, describe_counter, "rabbitkit_inbox_duplicates_total", Count,
        "Messages that the inbox acknowledged without handling", "queue" => queue.to_owned()
    )
    .increment(1);
}
