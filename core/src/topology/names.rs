//! Derived queue names, and name validation. The names exist on users' brokers, so they must not
//! change.

use super::TopologyError;
use crate::ShortStr;
use smol_str::{SmolStr, format_smolstr};
use std::time::Duration;

/// The dead-letter queue of exclusive, auto-delete and server-named queues.
pub(super) const SHARED_DEAD_LETTER_QUEUE: &str = "rabbitkit.dlq";

/// The type of the exchange in front of a queue's partitions.
pub(super) const CONSISTENT_HASH_TYPE: &str = "x-consistent-hash";
pub(super) const PARTITION_EXCHANGE_SUFFIX: &str = ".partitions";

pub(super) fn format_partition_exchange_name(queue: &str) -> SmolStr {
    format_smolstr!("{queue}{PARTITION_EXCHANGE_SUFFIX}")
}

/// The index has a fixed width, because RabbitMQ can rebuild its hash ring in name order at a
/// restart, and that must equal the order of the bindings.
pub(super) fn format_partition_queue_name(queue: &str, partition_index: usize) -> SmolStr {
    format_smolstr!("{queue}.partition.{partition_index:03}")
}

/// Returns the name of the partitioned queue, if `name` has the form of one of its partitions.
pub(crate) fn strip_partition_suffix(name: &str) -> Option<&str> {
    let (queue, index) = name.rsplit_once(".partition.")?;
    index.parse::<usize>().is_ok().then_some(queue)
}

/// Returns the name of the queue that has one consumer for each instance of a partitioned route.
pub(crate) fn format_members_queue_name(queue: &str) -> SmolStr {
    format_smolstr!("{queue}.members")
}

/// Returns the name of the exclusive queue whose owner has `member_index`.
pub(crate) fn format_member_lock_name(queue: &str, member_index: usize) -> SmolStr {
    format_smolstr!("{queue}.member.{member_index}")
}

pub(super) fn format_dead_letter_queue_name(queue: &str) -> SmolStr {
    format_smolstr!("{queue}.dlq")
}

/// Returns the name of the queue that stores the offset of consumer group `group` on `stream`.
pub(super) fn format_offset_queue_name(stream: &str, group: &str) -> SmolStr {
    format_smolstr!("{stream}.offsets.{group}")
}

/// Returns a name such as `orders.retry.10s` or `shop.delay.250ms`.
pub(crate) fn format_delay_queue_name(owner: &str, purpose: &str, delay: Duration) -> SmolStr {
    match delay.as_millis() {
        millis if millis % 1000 == 0 => format_smolstr!("{owner}.{purpose}.{}s", millis / 1000),
        millis => format_smolstr!("{owner}.{purpose}.{millis}ms"),
    }
}

/// Checks that the broker would store the queue or exchange name `name` unchanged.
pub(crate) fn check_name(subject: &str, name: &str) -> Result<(), TopologyError> {
    let problem = if name.is_empty() {
        "the name is empty".into()
    } else if name.contains(['\r', '\n']) {
        "the name contains a line break, which RabbitMQ would silently remove".into()
    } else {
        return check_short_string(subject, "name", name);
    };
    Err(TopologyError::Invalid { subject: subject.into(), problem })
}

/// Checks that `text` is a valid AMQP short string. `field` names it in the error.
pub(crate) fn check_short_string(
    subject: &str,
    field: &str,
    text: &str,
) -> Result<(), TopologyError> {
    let problem = if text.len() > ShortStr::MAX_LEN {
        format!("the {field} is {} bytes long, and AMQP allows 255", text.len())
    } else if text.contains('\0') {
        format!("the {field} contains a NUL character")
    } else {
        return Ok(());
    };
    Err(TopologyError::invalid(subject, problem))
}
