//! Converts durations to the whole milliseconds that RabbitMQ's arguments take.

use std::time::Duration;

pub(super) fn round_up_to_millis(delay: Duration) -> Duration {
    Duration::from_millis(delay.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
}

pub(super) fn to_millis_argument(duration: Duration) -> i64 {
    round_up_to_millis(duration).as_millis().try_into().unwrap_or(i64::MAX)
}
