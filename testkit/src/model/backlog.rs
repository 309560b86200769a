//! The ready messages of a queue, in delivery order.

use super::{
    arguments::{QueueSettings, QueueType},
    content::Content,
};
use std::{collections::VecDeque, sync::Arc, time::Duration};

/// A message and its state in one queue.
#[derive(Clone)]
pub(super) struct Entry {
    pub content: Arc<Content>,
    /// Increases with each enqueue. On a stream, this is the offset.
    pub sequence_number: u64,
    pub expires_at: Option<Duration>,
    /// The number of requeues on this queue, which a RabbitMQ 4.2 delivery limit counts.
    pub requeue_count: u64,
    /// A quorum queue's count of failed deliveries. Dead-lettering preserves the count.
    pub failure_count: u64,
}

impl Entry {
    pub fn new(content: Arc<Content>, sequence_number: u64, expires_at: Option<Duration>) -> Self {
        Self {
            failure_count: content.failure_count,
            content,
            sequence_number,
            expires_at,
            requeue_count: 0,
        }
    }
}

// The priority levels of a quorum queue on RabbitMQ 4.2.
const NORMAL_LEVEL: usize = 0;
const HIGH_LEVEL: usize = 1;

// The priorities of a quorum queue on RabbitMQ 4.3.
const DEFAULT_PRIORITY: u8 = 4;
const MAX_PRIORITY: u8 = 31;

#[derive(Clone, Copy, PartialEq, Eq)]
enum PriorityScheme {
    Classic,
    QuorumTwoLevel,
    QuorumStrict,
}

#[derive(Clone)]
pub(super) struct Backlog {
    /// One FIFO per priority, in ascending priority. A quorum queue has an extra last level for
    /// requeued messages.
    levels: Vec<VecDeque<Entry>>,
    scheme: PriorityScheme,
    /// Cycles through 0, 1, 2. At 2, an older normal-priority message precedes a high-priority one.
    dequeue_phase: u8,
    len: usize,
    total_bytes: usize,
}

impl Backlog {
    pub fn new(settings: &QueueSettings) -> Self {
        let scheme = match settings.queue_type {
            QueueType::Quorum if settings.version.is_at_least_4_3() => PriorityScheme::QuorumStrict,
            QueueType::Quorum => PriorityScheme::QuorumTwoLevel,
            QueueType::Classic | QueueType::Stream => PriorityScheme::Classic,
        };
        let level_count = match scheme {
            PriorityScheme::Classic => usize::from(settings.max_priority) + 1,
            PriorityScheme::QuorumTwoLevel => HIGH_LEVEL + 2,
            PriorityScheme::QuorumStrict => usize::from(MAX_PRIORITY) + 2,
        };
        Self {
            levels: vec![VecDeque::new(); level_count],
            scheme,
            dequeue_phase: 0,
            len: 0,
            total_bytes: 0,
        }
    }

    fn get_requeue_level(&self) -> Option<usize> {
        (self.scheme != PriorityScheme::Classic).then(|| self.levels.len() - 1)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub fn push(&mut self, entry: Entry) {
        let level_index = self.register_entry(&entry);
        self.levels[level_index].push_back(entry);
    }

    /// Requeues `entry`. A classic queue restores the original order. A quorum queue delivers
    /// requeued messages first, in requeue order.
    pub fn requeue(&mut self, entry: Entry) {
        let level_index = self.register_entry(&entry);
        if let Some(requeue_level) = self.get_requeue_level() {
            return self.levels[requeue_level].push_back(entry);
        }
        let level = &mut self.levels[level_index];
        level.insert(
            level.partition_point(|queued| queued.sequence_number < entry.sequence_number),
            entry,
        );
    }

    /// Requeues `entry` at the back regardless of priority, as a 4.2 quorum queue without a
    /// delivery limit does.
    pub fn requeue_at_back(&mut self, entry: Entry) {
        self.register_entry(&entry);
        self.levels[NORMAL_LEVEL].push_back(entry);
    }

    pub fn head(&self) -> Option<&Entry> {
        self.levels[self.select_level()?].front()
    }

    /// Returns the entry at `index`, counted from the oldest. On a stream, `index` is the offset.
    pub fn get(&self, index: usize) -> Option<&Entry> {
        self.levels[0].get(index)
    }

    pub fn pop(&mut self) -> Option<Entry> {
        let level_index = self.select_level()?;
        let entry = self.levels[level_index].pop_front()?;
        if Some(level_index) != self.get_requeue_level() {
            self.dequeue_phase = (self.dequeue_phase + 1) % 3;
        }
        self.len -= 1;
        self.total_bytes -= entry.content.body_size();
        Some(entry)
    }

    /// Adds `entry` to `len` and `total_bytes`, and returns the index of its priority level.
    fn register_entry(&mut self, entry: &Entry) -> usize {
        self.len += 1;
        self.total_bytes += entry.content.body_size();
        let priority = entry.content.priority;
        match self.scheme {
            PriorityScheme::Classic => {
                usize::from(priority.unwrap_or(0)).min(self.levels.len() - 1)
            }
            PriorityScheme::QuorumTwoLevel if priority > Some(DEFAULT_PRIORITY) => HIGH_LEVEL,
            PriorityScheme::QuorumTwoLevel => NORMAL_LEVEL,
            PriorityScheme::QuorumStrict => {
                priority.unwrap_or(DEFAULT_PRIORITY).min(MAX_PRIORITY).into()
            }
        }
    }

    fn select_level(&self) -> Option<usize> {
        if self.len == 0 {
            return None;
        }
        let level_index = self.levels.iter().rposition(|level| !level.is_empty())?;
        if self.scheme == PriorityScheme::QuorumTwoLevel
            && level_index == HIGH_LEVEL
            && self.dequeue_phase == 2
            && let Some(normal) = self.levels[NORMAL_LEVEL].front()
            && let Some(high) = self.levels[HIGH_LEVEL].front()
            && normal.sequence_number < high.sequence_number
        {
            return Some(NORMAL_LEVEL);
        }
        Some(level_index)
    }
}
