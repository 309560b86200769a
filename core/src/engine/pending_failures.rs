//! Failed deliveries that are still unsettled: each waits for the confirm of its republish, or for
//! a backoff delay before it is requeued or republished again.

use super::command::EngineCommand;
use crate::{
    PublishError, Settlement,
    backoff::Backoff,
    command_queue::CommandQueue,
    message::Publication,
    pipeline::{DeliveryId, SettleResultSender},
    publish::PublishClient,
    republish::FailedMessage,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Instant,
};

pub(super) struct PendingFailure {
    pub delivery_id: DeliveryId,
    pub settlement: Settlement,
    pub failed: FailedMessage,
    pub result_sender: Option<SettleResultSender>,
    /// The republish that the broker must confirm before the delivery is acked. `None` if the
    /// delivery is requeued, rejected or discarded instead.
    pub publication: Option<Publication>,
    /// Set once the republish has failed.
    pub backoff: Option<Backoff>,
}

pub(super) struct PendingFailures {
    publisher: PublishClient,
    command_queue: CommandQueue<EngineCommand>,
    /// Keyed by failure ID.
    entries: BTreeMap<u64, PendingFailure>,
    /// The deadline and failure ID of each entry that waits for a delay.
    timers: BTreeSet<(Instant, u64)>,
    last_id: u64,
}

impl PendingFailures {
    pub fn new(publisher: PublishClient, command_queue: CommandQueue<EngineCommand>) -> Self {
        Self {
            publisher,
            command_queue,
            entries: BTreeMap::new(),
            timers: BTreeSet::new(),
            last_id: 0,
        }
    }

    /// Stores `failure` and publishes its `publication`. The result arrives as
    /// [`EngineCommand::RepublishCompleted`].
    pub fn republish(&mut self, failure: PendingFailure, now: Instant) {
        let publication = failure.publication.clone();
        let failure_id = self.insert(failure);
        let command_queue = self.command_queue.clone();
        let on_result = move |result: Result<(), PublishError>| {
            command_queue.push(EngineCommand::RepublishCompleted { failure_id, result });
        };
        if let Some(publication) = publication {
            self.publisher.republish(publication, now, on_result);
        }
    }

    /// Stores `failure` until `deadline`, when [`take_due`](Self::take_due) returns it.
    pub fn schedule(&mut self, failure: PendingFailure, deadline: Instant) {
        let failure_id = self.insert(failure);
        self.timers.insert((deadline, failure_id));
    }

    pub fn remove(&mut self, failure_id: u64) -> Option<PendingFailure> {
        self.entries.remove(&failure_id)
    }

    /// Removes the scheduled failures whose deadline has passed.
    pub fn take_due(&mut self, now: Instant) -> Vec<PendingFailure> {
        let expired = self.timers.extract_if(..=(now, u64::MAX), |_| true);
        expired.filter_map(|(_, failure_id)| self.entries.remove(&failure_id)).collect()
    }

    /// Removes the scheduled failures that match `predicate`, whatever their deadline.
    pub fn take_scheduled_if(
        &mut self,
        predicate: impl Fn(&PendingFailure) -> bool,
    ) -> Vec<PendingFailure> {
        let is_match =
            |(_, failure_id): &(Instant, u64)| self.entries.get(failure_id).is_some_and(&predicate);
        let timers: Vec<_> = self.timers.extract_if(.., is_match).collect();
        timers.iter().filter_map(|(_, failure_id)| self.entries.remove(failure_id)).collect()
    }

    /// Drops the failures of a removed route, whose channels have closed.
    pub fn remove_subscriptions(&mut self, subscription_ids: &Range<usize>) {
        self.entries
            .retain(|_, failure| !subscription_ids.contains(&failure.delivery_id.route_index));
        self.timers.retain(|(_, failure_id)| self.entries.contains_key(failure_id));
    }

    pub fn iter(&self) -> impl Iterator<Item = &PendingFailure> + Clone {
        self.entries.values()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    /// Returns the new failure ID.
    fn insert(&mut self, failure: PendingFailure) -> u64 {
        self.last_id += 1;
        self.entries.insert(self.last_id, failure);
        self.last_id
    }
}
