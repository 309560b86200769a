//! The history of each message, and the invariants that it must satisfy.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::Duration,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    Succeed,
    FailOnce,
    /// A poison message.
    Abort,
}

/// Which messages must complete in publish order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OrderScope {
    None,
    Key,
    Queue,
}

struct Entry {
    /// `None` on the other route, whose order is not checked.
    key: Option<u32>,
    behavior: Behavior,
    /// `History::unclean_disconnect_count` when it was published.
    unclean_disconnect_count: usize,
    first_completion: Option<Completion>,
}

#[derive(Clone, Copy)]
struct Completion {
    /// How often the message had been requeued on a quorum queue.
    requeue_count: u32,
    unclean_disconnect_count: usize,
}

#[derive(Default)]
pub struct History {
    entries: Vec<Entry>,
    /// Message indexes, in the order of their first completions.
    completion_order: Vec<usize>,
    /// The first message that completed twice with no unclean disconnect since it was published.
    unexplained_duplicate: Option<usize>,
    /// Counts kills, aborts and connection losses.
    unclean_disconnect_count: usize,
    /// Whether an unclean disconnect can happen at any time without being recorded.
    has_chaos: bool,
    /// Set if the history is to be printed.
    pub trace: Option<String>,
}

impl History {
    pub fn new(has_chaos: bool, is_traced: bool) -> Self {
        let trace = is_traced.then(String::new);
        Self { has_chaos, trace, ..Self::default() }
    }

    /// Returns the index of the new message.
    pub fn record_publish(&mut self, key: Option<u32>, behavior: Behavior) -> usize {
        let unclean_disconnect_count = self.unclean_disconnect_count;
        self.entries.push(Entry {
            key,
            behavior,
            unclean_disconnect_count,
            first_completion: None,
        });
        self.entries.len() - 1
    }

    pub fn get_behavior(&self, index: usize) -> Behavior {
        self.entries[index].behavior
    }

    pub fn record_unclean_disconnect(&mut self) {
        self.unclean_disconnect_count += 1;
    }

    pub fn record_abort(&mut self, index: usize, requeue_count: u32, now: Duration) {
        self.record_unclean_disconnect();
        self.trace_event(now, format_args!("  {index} aborts, requeue count {requeue_count}"));
    }

    pub fn record_completion(&mut self, index: usize, requeue_count: u32, now: Duration) {
        let key = self.entries[index].key;
        self.trace_event(
            now,
            format_args!("  {index} completes, key {key:?}, requeue count {requeue_count}"),
        );
        let unclean_disconnect_count = self.unclean_disconnect_count;
        let entry = &mut self.entries[index];
        if entry.first_completion.is_none() {
            entry.first_completion = Some(Completion { requeue_count, unclean_disconnect_count });
            self.completion_order.push(index);
        } else if !self.has_chaos && entry.unclean_disconnect_count == unclean_disconnect_count {
            self.unexplained_duplicate.get_or_insert(index);
        }
    }

    pub fn trace_event(&mut self, now: Duration, event: std::fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{:10.4} {event}", now.as_secs_f64()).unwrap();
        }
    }

    /// Checks that each poison message is in `dead_letters`, and each other one has completed.
    pub fn check_outcomes(&self, dead_letters: &BTreeSet<usize>) -> Result<(), String> {
        for (index, entry) in self.entries.iter().enumerate() {
            let is_poison = entry.behavior == Behavior::Abort;
            let is_dead_lettered = dead_letters.contains(&index);
            if is_dead_lettered && !is_poison {
                return Err(format!("healthy message {index} was dead-lettered"));
            }
            if !is_dead_lettered && entry.first_completion.is_none() {
                return Err(format!("message {index} ({:?}) was lost", entry.behavior));
            }
        }
        match self.unexplained_duplicate {
            Some(index) => {
                Err(format!("message {index} completed twice without an unclean disconnect"))
            }
            None => Ok(()),
        }
    }

    pub fn check_order(&self, scope: OrderScope) -> Result<(), String> {
        let get_key = |entry: &Entry| match scope {
            OrderScope::None => None,
            OrderScope::Key => entry.key,
            OrderScope::Queue => entry.key.and(Some(0)),
        };
        let mut completed_by_key = BTreeMap::<u32, BTreeSet<usize>>::new();
        for &index in &self.completion_order {
            let Some(key) = get_key(&self.entries[index]) else { continue };
            let completed = completed_by_key.entry(key).or_default();
            let mut later_indexes = completed.range(index..);
            if let Some(later_index) =
                later_indexes.find(|later| !self.is_reordering_allowed(**later, index))
            {
                return Err(format!("message {later_index} completed before message {index}"));
            }
            completed.insert(index);
        }
        Ok(())
    }

    /// Returns whether `later_index` may complete before `earlier_index`. A quorum queue orders
    /// requeued messages by requeue time, and a client cannot control an unclean disconnect. So a
    /// requeued message can overtake one that was requeued at least twice, if an unclean
    /// disconnect happened while both were pending.
    fn is_reordering_allowed(&self, later_index: usize, earlier_index: usize) -> bool {
        let later_entry = &self.entries[later_index];
        let later = later_entry.first_completion.unwrap();
        let earlier = self.entries[earlier_index].first_completion.unwrap();
        let has_unclean_disconnect =
            self.has_chaos || later.unclean_disconnect_count > later_entry.unclean_disconnect_count;
        has_unclean_disconnect && later.requeue_count >= 1 && earlier.requeue_count >= 2
    }
}
