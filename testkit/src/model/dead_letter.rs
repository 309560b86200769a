//! Dead-letters messages that are rejected, expire, or exceed a length or delivery limit.

use super::{
    EPOCH, Model,
    backlog::Entry,
    content::{Content, DeadLetterReason},
    journal::JournalEvent,
    queue::QueueId,
};
use std::{collections::VecDeque, sync::Arc, time::Duration};

/// The interval at which RabbitMQ retries an unconfirmed at-least-once dead letter.
const RETRY_INTERVAL: Duration = Duration::from_secs(180);

/// The maximum number of at-least-once dead letters that one queue forwards concurrently.
const MAX_FORWARDING_COUNT: usize = 32;

/// A message that has been removed from its queue and is not yet routed to the DLX.
pub(super) struct PendingDeadLetter {
    queue: QueueId,
    entry: Entry,
    reason: DeadLetterReason,
}

impl PendingDeadLetter {
    pub fn new(queue: QueueId, entry: Entry, reason: DeadLetterReason) -> Self {
        Self { queue, entry, reason }
    }
}

/// An at-least-once dead letter that has no target queue, or that a target has not confirmed.
struct UnconfirmedDeadLetter {
    content: Arc<Content>,
    confirmed_by: Vec<QueueId>,
    retry_at: Duration,
}

/// The at-least-once dead letters that the source queue retains. They count toward its length
/// limits.
#[derive(Default)]
pub(super) struct RetainedDeadLetters {
    unconfirmed: VecDeque<UnconfirmedDeadLetter>,
    /// Dead letters that wait until fewer than [`MAX_FORWARDING_COUNT`] are being forwarded.
    blocked: VecDeque<Arc<Content>>,
    total_bytes: usize,
}

impl RetainedDeadLetters {
    pub fn len(&self) -> usize {
        self.unconfirmed.len() + self.blocked.len()
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub fn next_retry_at(&self) -> Option<Duration> {
        self.unconfirmed.front().map(|dead_letter| dead_letter.retry_at)
    }

    fn push(&mut self, dead_letter: UnconfirmedDeadLetter) {
        self.total_bytes += dead_letter.content.body_size();
        self.unconfirmed.push_back(dead_letter);
    }

    fn is_full(&self) -> bool {
        self.unconfirmed.len() >= MAX_FORWARDING_COUNT
    }

    fn push_blocked(&mut self, content: Arc<Content>) {
        self.total_bytes += content.body_size();
        self.blocked.push_back(content);
    }

    fn pop_unblocked(&mut self) -> Option<Arc<Content>> {
        if self.is_full() {
            return None;
        }
        self.blocked.pop_front().inspect(|content| self.total_bytes -= content.body_size())
    }

    fn pop_due(&mut self, now: Duration) -> Option<UnconfirmedDeadLetter> {
        self.next_retry_at().filter(|at| *at <= now)?;
        self.unconfirmed
            .pop_front()
            .inspect(|dead_letter| self.total_bytes -= dead_letter.content.body_size())
    }
}

impl Model {
    pub(super) fn route_dead_letters(&mut self) {
        while let Some(PendingDeadLetter { queue: id, entry, reason }) =
            self.pending_dead_letters.pop_front()
        {
            let Some(queue) = self.queues.get(id) else { continue };
            let name = queue.spec.name.clone();
            let Some(config) = &queue.settings.dead_letter else {
                self.journal
                    .record_event(self.now, JournalEvent::Dropped(reason, name, entry.content));
                continue;
            };
            let destination = (config.exchange.as_str(), config.routing_key.as_deref());
            let timestamp_secs = (EPOCH + self.now).as_secs();
            let mut content =
                entry.content.to_dead_letter(&name, reason, destination, timestamp_secs);
            content.failure_count = entry.failure_count;
            let content = Arc::new(content);
            let is_at_least_once = config.is_at_least_once;
            self.journal.record_event(
                self.now,
                JournalEvent::DeadLettered(reason, name.clone(), content.clone()),
            );
            if let Some(queue) =
                self.queues.get_mut(id).filter(|queue| queue.retained_dead_letters.is_full())
            {
                queue.retained_dead_letters.push_blocked(content.clone());
                self.journal
                    .record_event(self.now, JournalEvent::DeadLetterRetained(name, content));
                continue;
            }
            let targets = self.resolve_dead_letter_targets(&content, true);
            if is_at_least_once {
                self.forward_dead_letter(id, content, targets, Vec::new());
            } else if targets.is_empty() {
                self.journal.record_event(self.now, JournalEvent::Dropped(reason, name, content));
            } else {
                for target in targets {
                    self.enqueue(target, &content, false);
                }
            }
        }
    }

    pub(super) fn retry_dead_letters(&mut self, id: QueueId) {
        while let Some(dead_letter) =
            self.queues.get_mut(id).and_then(|queue| queue.retained_dead_letters.pop_due(self.now))
        {
            let targets = self.resolve_dead_letter_targets(&dead_letter.content, false);
            self.forward_dead_letter(id, dead_letter.content, targets, dead_letter.confirmed_by);
        }
        while let Some(content) =
            self.queues.get_mut(id).and_then(|queue| queue.retained_dead_letters.pop_unblocked())
        {
            let targets = self.resolve_dead_letter_targets(&content, true);
            self.forward_dead_letter(id, content, targets, Vec::new());
        }
    }

    fn resolve_dead_letter_targets(&mut self, content: &Content, should_tap: bool) -> Vec<QueueId> {
        let mut targets = self.route_message(content, should_tap);
        targets.retain(|&id| {
            self.queues.get(id).is_some_and(|queue| !content.would_cycle(&queue.spec.name))
        });
        targets
    }

    /// Enqueues `content` on each of `targets` that is not in `confirmed_by`. Retains the dead
    /// letter in `source` if `targets` is empty or a target rejects it.
    fn forward_dead_letter(
        &mut self,
        source: QueueId,
        content: Arc<Content>,
        targets: Vec<QueueId>,
        mut confirmed_by: Vec<QueueId>,
    ) {
        let mut is_confirmed = !targets.is_empty();
        for target in targets {
            if confirmed_by.contains(&target) {
                continue;
            }
            if self.enqueue(target, &content, true) {
                confirmed_by.push(target);
            } else {
                is_confirmed = false;
            }
        }
        let Some(queue) = self.queues.get_mut(source) else { return };
        queue.update_overflow_state(Some(content.body_size()));
        if !is_confirmed {
            self.journal.record_event(
                self.now,
                JournalEvent::DeadLetterRetained(queue.spec.name.clone(), content.clone()),
            );
            queue.retained_dead_letters.push(UnconfirmedDeadLetter {
                content,
                confirmed_by,
                retry_at: self.now + RETRY_INTERVAL,
            });
        }
        self.dispatch_queue(source);
    }
}
