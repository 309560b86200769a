//! The history of each message of one route.

use crate::workload::{KEY_COUNT, MessageKind, Route};
use parking_lot::{Mutex, MutexGuard};
use rabbitkit_conformance::PublishError;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::SystemTime,
};

/// One ledger for each route.
#[derive(Clone, Default)]
pub struct Ledgers(Arc<[Mutex<Ledger>; 2]>);

impl Ledgers {
    pub fn lock(&self, route: Route) -> MutexGuard<'_, Ledger> {
        self.0[route as usize].lock()
    }
}

#[derive(Clone, Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    /// The count of failed publishes, by kind of error. Each was retried.
    pub errors: BTreeMap<&'static str, usize>,
    pub dead_letters: BTreeSet<usize>,
    /// The periods in which a process or a connection may have ended without a drain.
    pub unclean_periods: Vec<Range<SystemTime>>,
}

#[derive(Clone, Copy)]
struct Entry {
    is_poison: bool,
    issued_at: SystemTime,
    is_confirmed: bool,
    completion_count: u16,
    first_completion: Option<Completion>,
}

/// A successful handler call. `completed_at` orders the calls of different processes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Completion {
    pub number: usize,
    /// How many times the message had been requeued.
    pub requeue_count: u32,
    pub completed_at: SystemTime,
}

/// The messages whose first completion followed that of a later message with the same key.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reordering {
    /// The reorderings that no client can prevent; see `Ledger::may_overtake`.
    pub unavoidable: Vec<usize>,
    pub avoidable: Vec<usize>,
}

impl Ledger {
    /// Returns the count of issued message numbers, which is also the next number.
    pub fn count_issued(&self) -> usize {
        self.entries.len()
    }

    pub fn issue_number(&mut self, kind: MessageKind, now: SystemTime) -> usize {
        self.entries.push(Entry {
            is_poison: kind == MessageKind::Poison,
            issued_at: now,
            is_confirmed: false,
            completion_count: 0,
            first_completion: None,
        });
        self.entries.len() - 1
    }

    pub fn record_publish(&mut self, number: usize, result: &Result<(), PublishError>) {
        let kind = match result {
            Ok(()) => {
                self.entries[number].is_confirmed = true;
                return;
            }
            Err(PublishError::NotSent(_)) => "not sent",
            Err(PublishError::Unknown(_)) => "unknown",
            Err(PublishError::Nacked) => "nacked",
            Err(PublishError::Unroutable(_)) => "unroutable",
            Err(_) => "invalid",
        };
        *self.errors.entry(kind).or_default() += 1;
    }

    pub fn record_completion(&mut self, completion: Completion) {
        let entry = &mut self.entries[completion.number];
        entry.completion_count += 1;
        if entry.first_completion.is_none_or(|first| completion.completed_at < first.completed_at) {
            entry.first_completion = Some(completion);
        }
    }

    /// Whether `number` or a later one has completed.
    pub fn has_reached(&self, number: usize) -> bool {
        self.entries[number..].iter().any(|entry| entry.completion_count > 0)
    }

    pub fn count_confirmed(&self) -> usize {
        self.entries.iter().filter(|entry| entry.is_confirmed).count()
    }

    /// Counts the completions after each message's first.
    pub fn count_duplicates(&self) -> usize {
        self.entries.iter().map(|entry| usize::from(entry.completion_count.saturating_sub(1))).sum()
    }

    pub fn count_poison_messages(&self) -> usize {
        self.entries.iter().filter(|entry| entry.is_poison).count()
    }

    /// Returns the confirmed healthy messages that have neither completed nor been dead-lettered.
    pub fn find_missing(&self) -> Vec<usize> {
        self.find_numbers(|entry, is_dead_lettered| {
            entry.is_confirmed
                && !entry.is_poison
                && entry.completion_count == 0
                && !is_dead_lettered
        })
    }

    pub fn find_healthy_dead_letters(&self) -> Vec<usize> {
        self.find_numbers(|entry, is_dead_lettered| is_dead_lettered && !entry.is_poison)
    }

    /// Returns the poison messages that are not in the dead-letter queue.
    pub fn find_missing_poison_messages(&self) -> Vec<usize> {
        self.find_numbers(|entry, is_dead_lettered| entry.is_poison && !is_dead_lettered)
    }

    pub fn find_reordering(&self) -> Reordering {
        let mut completions: Vec<_> =
            self.entries.iter().filter_map(|entry| entry.first_completion).collect();
        completions.sort_by_key(|completion| completion.completed_at);
        let mut completed_by_key = vec![BTreeMap::new(); KEY_COUNT];
        let mut reordering = Reordering::default();
        for completion in completions {
            let completed = &mut completed_by_key[completion.number % KEY_COUNT];
            let mut overtakers = completed.range(completion.number..).peekable();
            if overtakers.peek().is_some() {
                if overtakers.all(|(_, later)| self.may_overtake(later, &completion)) {
                    reordering.unavoidable.push(completion.number);
                } else {
                    reordering.avoidable.push(completion.number);
                }
            }
            completed.insert(completion.number, completion);
        }
        reordering
    }

    /// A quorum queue puts a requeued message behind those that were requeued earlier, and a client
    /// has no control over an unclean exit. So a requeued message can overtake one that has been
    /// requeued at least twice, if an unclean exit happened while both were pending.
    fn may_overtake(&self, later: &Completion, earlier: &Completion) -> bool {
        let issued_at = self.entries[later.number].issued_at;
        let overlaps =
            |period: &Range<_>| period.start <= later.completed_at && issued_at <= period.end;
        later.requeue_count >= 1
            && earlier.requeue_count >= 2
            && self.unclean_periods.iter().any(overlaps)
    }

    /// `predicate` takes an entry and whether it is in the dead-letter queue.
    fn find_numbers(&self, predicate: fn(&Entry, bool) -> bool) -> Vec<usize> {
        (0..self.entries.len())
            .filter(|number| predicate(&self.entries[*number], self.dead_letters.contains(number)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rabbitkit_conformance::secs;

    fn create_time(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + secs(seconds)
    }

    fn create_ledger(kinds: &[MessageKind]) -> Ledger {
        let mut ledger = Ledger::default();
        for kind in kinds {
            let number = ledger.issue_number(*kind, create_time(10));
            ledger.record_publish(number, &Ok(()));
        }
        ledger
    }

    fn complete_message(ledger: &mut Ledger, number: usize, requeue_count: u32, seconds: u64) {
        ledger.record_completion(Completion {
            number,
            requeue_count,
            completed_at: create_time(seconds),
        });
    }

    #[test]
    fn ledger_reports_lost_and_wrongly_dead_lettered_messages() {
        use MessageKind::{Normal, Poison};
        let mut ledger = create_ledger(&[Normal, Normal, Normal, Normal, Poison, Poison]);
        let nacked_number = ledger.issue_number(Normal, create_time(10));
        ledger.record_publish(nacked_number, &Err(PublishError::Nacked));
        for number in [0, 1, 1, 1] {
            complete_message(&mut ledger, number, 0, 20);
        }
        ledger.dead_letters.extend([2, 4]);
        assert_eq!(ledger.find_missing(), [3]);
        assert_eq!(ledger.find_healthy_dead_letters(), [2]);
        assert_eq!(ledger.find_missing_poison_messages(), [5]);
        assert_eq!(ledger.count_confirmed(), 6);
        assert_eq!(ledger.count_duplicates(), 2);
        assert_eq!(ledger.errors["nacked"], 1);
    }

    #[test]
    fn reordering_is_unavoidable_only_after_second_requeue_and_unclean_exit() {
        let mut ledger = create_ledger(&[MessageKind::Normal; 2 * KEY_COUNT]);
        for (number, requeue_count) in [(0, 1), (1, 2)] {
            complete_message(&mut ledger, number + KEY_COUNT, 1, 20);
            complete_message(&mut ledger, number, requeue_count, 21);
        }
        // Only the earliest completion counts, in whichever order the processes report.
        complete_message(&mut ledger, 2, 1, 22);
        complete_message(&mut ledger, 2 + KEY_COUNT, 0, 21);
        complete_message(&mut ledger, 2, 0, 20);

        ledger.unclean_periods.push(create_time(1)..create_time(9));
        assert_eq!(
            ledger.find_reordering(),
            Reordering { unavoidable: vec![], avoidable: vec![0, 1] }
        );
        ledger.unclean_periods.push(create_time(12)..create_time(13));
        assert_eq!(
            ledger.find_reordering(),
            Reordering { unavoidable: vec![1], avoidable: vec![0] }
        );
    }
}
