//! Selects the derived queues of a topology that need renewal.

use crate::{Declaration, FieldValue, QueueSpec, Topology, topology::format_delay_queue_name};
use smol_str::SmolStr;
use std::time::Duration;

/// A derived queue that has no consumer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RenewalTarget {
    pub name: SmolStr,
    pub kind: TargetKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TargetKind {
    /// A classic dead-letter queue, which a passive declare renews.
    Classic,
    /// A dead-letter queue that may be a quorum queue with any delivery limit.
    DeadLetterQueue,
    /// A retry queue with this TTL.
    Retry(Duration),
    /// An exchange's delay queue with this TTL.
    Delay(Duration),
}

impl RenewalTarget {
    /// Returns the exchange through which a fetched message is republished, if it ever is.
    #[cfg(feature = "export")]
    pub fn get_republish_exchange(&self) -> Option<&str> {
        match self.kind {
            TargetKind::Classic => None,
            TargetKind::DeadLetterQueue | TargetKind::Retry(_) => Some(""),
            TargetKind::Delay(_) => Some(&self.name),
        }
    }

    /// Returns the derived queues of `topology` that no route consumes.
    pub fn find_all(topology: &Topology) -> Vec<Self> {
        let to_target = |declaration: &Declaration| match declaration {
            Declaration::DeadLetterQueue(name) => {
                Some(Self { name: name.clone(), kind: TargetKind::DeadLetterQueue })
            }
            Declaration::Queue(spec) => {
                Some(Self { name: spec.name.clone(), kind: classify_queue(spec)? })
            }
            _ => None,
        };
        let targets = topology.declarations.iter().filter_map(to_target);
        targets.filter(|target| !topology.consumed.contains(&target.name)).collect()
    }
}

fn classify_queue(spec: &QueueSpec) -> Option<TargetKind> {
    let get_text = |name| spec.arguments.get(name).and_then(FieldValue::as_str);
    if get_text("x-queue-type")? == "classic" {
        return spec.name.ends_with(".dlq").then_some(TargetKind::Classic);
    }
    let ttl = spec.arguments.get("x-message-ttl")?.as_i64()?;
    let delay = Duration::from_millis(ttl.try_into().ok()?);
    match get_text("x-dead-letter-exchange")? {
        "" => (spec.name
            == format_delay_queue_name(get_text("x-dead-letter-routing-key")?, "retry", delay))
        .then_some(TargetKind::Retry(delay)),
        exchange => (spec.name == format_delay_queue_name(exchange, "delay", delay))
            .then_some(TargetKind::Delay(delay)),
    }
}
