//! The exchange and the queues of a partitioned queue.

use super::{
    AckPolicy, Declaration, Exchange, OrderBy, Queue, Topology, TopologyError,
    names::{
        CONSISTENT_HASH_TYPE, PARTITION_EXCHANGE_SUFFIX, check_short_string,
        format_member_lock_name, format_partition_exchange_name, format_partition_queue_name,
    },
    queue::QueueKind,
    validation::check_rules,
};
use crate::{BindingSpec, Destination};
use smol_str::SmolStr;

const MAX_PARTITION_COUNT: usize = 256;
const MIN_DEFAULT_PREFETCH: usize = 8;
/// The default limit of prefetched deliveries for each worker, over all partitions. A delivery waits
/// for that many handler calls, which must take less than the consumer timeout.
const MAX_DEFAULT_PREFETCH_PER_WORKER: usize = 64;

/// The validated partitions of one queue.
pub(super) struct PartitionLayout {
    pub exchange: Exchange,
    pub queue_names: Vec<SmolStr>,
}

impl PartitionLayout {
    /// Returns `None` if `queue` has no partitions.
    pub fn new(queue: &Queue) -> Result<Option<Self>, TopologyError> {
        let Some(partition_count) = queue.partition_count else { return Ok(None) };
        let name = &queue.name;
        let subject = queue.describe();
        check_partitions(&subject, queue, partition_count)?;
        let exchange_name = format_partition_exchange_name(name);
        let exchange = Exchange::plugin(&exchange_name, CONSISTENT_HASH_TYPE);
        let (exchange, key_name) = match &queue.order_by {
            Some(OrderBy::RoutingKey) => (exchange, "routing-key".into()),
            Some(OrderBy::Header(header)) => {
                (exchange.argument("hash-header", header.as_str()), format!("header.{header}"))
            }
            Some(OrderBy::CorrelationId) => {
                (exchange.argument("hash-property", "correlation_id"), "correlation-id".into())
            }
            Some(OrderBy::Word(_)) | None => {
                let problem = "`partitions` needs `order_by` with `RoutingKey`, `Header` or \
                    `CorrelationId`, which are the keys that RabbitMQ can hash";
                return Err(TopologyError::invalid(&subject, problem));
            }
        };
        // A redeclaration compares no other exchange argument, so this one stores the layout. No
        // exchange has this name, and none is needed, because every message has a partition.
        let layout_name = format!("{exchange_name}.{partition_count}.{key_name}");
        check_short_string(&subject, "partition layout name", &layout_name)?;
        check_short_string(&subject, "lock name", &format_member_lock_name(name, 9999))?;
        Ok(Some(Self {
            exchange: exchange.argument("alternate-exchange", layout_name),
            queue_names: list_partition_queues(queue),
        }))
    }
}

/// A queue that must not exist at start, because no route would consume its messages.
pub(crate) struct ObsoleteQueue {
    pub name: SmolStr,
    /// The error if it exists.
    pub error: TopologyError,
}

impl ObsoleteQueue {
    /// Returns, for each partitioned queue of `topology`, the queues of its other possible layouts.
    pub fn find_all(topology: &Topology) -> Vec<Self> {
        let to_obsolete_queues = |declaration: &Declaration| {
            let Declaration::Exchange(spec) = declaration else { return None };
            let queue = spec.name.strip_suffix(PARTITION_EXCHANGE_SUFFIX)?;
            let layout_name = spec.arguments.get("alternate-exchange")?.as_str()?;
            let layout = layout_name.strip_prefix(spec.name.as_str())?;
            let partition_count: usize = layout.split('.').nth(1)?.parse().ok()?;
            let surplus_partition = Self {
                name: format_partition_queue_name(queue, partition_count),
                error: TopologyError::PartitionsChanged {
                    queue: queue.into(),
                    difference: format!("it has more than {partition_count} partitions"),
                },
            };
            let error = TopologyError::UnpartitionedQueueExists { queue: queue.into() };
            Some([surplus_partition, Self { name: queue.into(), error }])
        };
        topology.declarations.iter().filter_map(to_obsolete_queues).flatten().collect()
    }
}

/// Returns the name of each partition of `queue`, or nothing if it has no partitions.
pub(super) fn list_partition_queues(queue: &Queue) -> Vec<SmolStr> {
    let indexes = 0..queue.partition_count.unwrap_or(0);
    indexes.map(|index| format_partition_queue_name(&queue.name, index)).collect()
}

/// Whether `bindings` make `exchange` the exchange of a partitioned queue.
pub(super) fn is_partition_exchange(exchange: &str, bindings: &[BindingSpec]) -> bool {
    exchange.strip_suffix(PARTITION_EXCHANGE_SUFFIX).is_some_and(|queue| {
        let first_partition = Destination::Queue(format_partition_queue_name(queue, 0));
        bindings
            .iter()
            .any(|binding| binding.source == exchange && binding.destination == first_partition)
    })
}

/// Returns the prefetch of each partition. It is fixed, because a consumer keeps the order of a
/// failed consumer's messages only if it receives all of them at once.
pub(super) fn get_partition_prefetch(queue: &Queue) -> u16 {
    let max_total = queue.concurrency.saturating_mul(MAX_DEFAULT_PREFETCH_PER_WORKER);
    let max_default = max_total.checked_div(queue.partition_count.unwrap_or(1)).unwrap_or(0).max(1);
    let default = queue.concurrency.saturating_mul(2).max(MIN_DEFAULT_PREFETCH).min(max_default);
    queue.prefetch.unwrap_or(default.try_into().unwrap_or(u16::MAX))
}

fn check_partitions(
    subject: &str,
    queue: &Queue,
    partition_count: usize,
) -> Result<(), TopologyError> {
    check_rules(
        subject,
        &[
            (
                !(1..=MAX_PARTITION_COUNT).contains(&partition_count),
                &format!(
                    "the partition count must be from 1 to {MAX_PARTITION_COUNT}, but is {partition_count}"
                ),
            ),
            (queue.kind != QueueKind::Quorum, "only `Queue::quorum` can have `partitions`"),
            (
                queue.bindings.is_empty(),
                "the default exchange cannot route to `partitions`; `bind` the queue to an exchange",
            ),
            (
                queue.batch_size > 1,
                "a batch handler cannot have `partitions`, because a failed message would be retried after the rest of its batch",
            ),
            (
                matches!(queue.ack, AckPolicy::AckFirst | AckPolicy::RequeueOnError),
                "`AckPolicy::AckFirst` and `AckPolicy::RequeueOnError` would break the order of `partitions`",
            ),
            (
                queue.ack == AckPolicy::Manual,
                "an `Acker` can requeue a message or outlive its handler, which would break the order of `partitions`",
            ),
        ],
    )
}
