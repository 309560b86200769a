//! The reference-counted slots of the connection pool.
//!
//! Each operation is atomic under the caller's lock. A slot is addressed by its generation, never
//! by its key, so a stale release or eviction cannot affect the slot's replacement.

use crate::protocol::Generation;

pub(super) struct PoolSlots<K, T> {
    slots: Vec<PoolSlot<K, T>>,
    max_slots_per_key: usize,
    generation_counter: Generation,
}

struct PoolSlot<K, T> {
    key: K,
    generation: Generation,
    user_count: usize,
    value: T,
}

impl<K: PartialEq + Clone, T: Clone> PoolSlots<K, T> {
    pub fn new(max_slots_per_key: usize) -> Self {
        Self { slots: Vec::new(), max_slots_per_key, generation_counter: Generation::default() }
    }

    /// Adds a user to a slot for `key`: a new slot, whose value `open` creates, if `key` has fewer
    /// than `max_slots_per_key`, and otherwise the slot with the fewest users.
    pub fn acquire(&mut self, key: &K, open: impl FnOnce(Generation) -> T) -> (Generation, T) {
        let key_slots: Vec<_> = self.slots.iter_mut().filter(|slot| slot.key == *key).collect();
        let is_full = key_slots.len() >= self.max_slots_per_key;
        if let Some(slot) =
            key_slots.into_iter().min_by_key(|slot| slot.user_count).filter(|_| is_full)
        {
            slot.user_count += 1;
            return (slot.generation, slot.value.clone());
        }
        let generation = self.generation_counter.advance();
        let value = open(generation);
        self.slots.push(PoolSlot {
            key: key.clone(),
            generation,
            user_count: 1,
            value: value.clone(),
        });
        (generation, value)
    }

    /// Adds a user to the slot with `generation`.
    pub fn add_user(&mut self, generation: Generation) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.generation == generation) {
            slot.user_count += 1;
        }
    }

    /// Removes a user from the slot with `generation`. After its last user, evicts the slot and
    /// returns `true`.
    pub fn release(&mut self, generation: Generation) -> bool {
        let slot = self.slots.iter_mut().find(|slot| slot.generation == generation);
        let is_last_user = slot.is_some_and(|slot| {
            slot.user_count -= 1;
            slot.user_count == 0
        });
        if is_last_user {
            self.evict(generation);
        }
        is_last_user
    }

    /// Removes the slot with `generation`, whose connection has closed permanently.
    pub fn evict(&mut self, generation: Generation) {
        self.slots.retain(|slot| slot.generation != generation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Acquire(usize),
        Release(usize),
        /// The close event, possibly stale, of the connection that this user acquired.
        ConnectionClosed(usize),
    }

    /// Calls `check` with every interleaving of `threads` that preserves each thread's order.
    fn for_each_interleaving(
        threads: &[&[Step]],
        prefix: &mut Vec<Step>,
        check: &mut dyn FnMut(&[Step]),
    ) {
        if threads.iter().all(|steps| steps.is_empty()) {
            return check(prefix);
        }
        for (index, steps) in threads.iter().enumerate().filter(|(_, steps)| !steps.is_empty()) {
            let mut rest = threads.to_vec();
            rest[index] = &steps[1..];
            prefix.push(steps[0]);
            for_each_interleaving(&rest, prefix, check);
            prefix.pop();
        }
    }

    #[test]
    fn no_interleaving_of_acquire_release_and_evict_removes_live_slot() {
        use Step::*;
        let threads: [&[Step]; 4] = [
            &[Acquire(0), Release(0)],
            &[Acquire(1), Release(1)],
            &[Acquire(2), ConnectionClosed(2), Release(2)],
            &[ConnectionClosed(0), ConnectionClosed(0), ConnectionClosed(1)],
        ];
        let mut interleaving_count = 0;
        for_each_interleaving(&threads, &mut Vec::new(), &mut |steps| {
            interleaving_count += 1;
            let mut slots = PoolSlots::new(1);
            let mut acquired = [None; 3];
            let mut leased = [None; 3];
            let mut live = BTreeSet::new();
            for step in steps {
                match *step {
                    Acquire(user) => {
                        let (generation, _) = slots.acquire(&"key", |new| live.insert(new));
                        assert_eq!(live, BTreeSet::from([generation]), "{steps:?}");
                        acquired[user] = Some(generation);
                        leased[user] = Some(generation);
                    }
                    Release(user) => {
                        let generation = leased[user].take().unwrap();
                        let is_last_user =
                            live.contains(&generation) && !leased.contains(&Some(generation));
                        assert_eq!(slots.release(generation), is_last_user, "{steps:?}");
                        live.retain(|live_generation| {
                            !is_last_user || *live_generation != generation
                        });
                    }
                    ConnectionClosed(user) => {
                        if let Some(generation) = acquired[user] {
                            slots.evict(generation);
                            live.remove(&generation);
                        }
                    }
                }
                let pooled: BTreeSet<_> = slots.slots.iter().map(|slot| slot.generation).collect();
                assert_eq!(pooled, live, "{steps:?}");
            }
            assert!(live.is_empty(), "{steps:?}");
        });
        assert_eq!(interleaving_count, 25_200);
    }

    #[test]
    fn users_are_balanced_across_slots_of_their_key() {
        let mut slots = PoolSlots::new(2);
        let mut opened_count = 0;
        let acquired = ["a", "a", "b", "a", "a"].map(|key| {
            slots.acquire(&key, |_| {
                opened_count += 1;
                opened_count
            })
        });
        assert_eq!(acquired.map(|(_, connection)| connection), [1, 2, 3, 1, 2]);
    }
}
