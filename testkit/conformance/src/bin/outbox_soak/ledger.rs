//! Compares what was committed, published and applied. It reads only the application's tables and
//! the audit queue. Each `find_` method returns the tokens that violate one guarantee.

use crate::workload::*;
use postgres::Client;
use rabbitkit_conformance::Message;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

/// A message in the audit queue.
pub struct Publish {
    pub message_id: String,
    pub event: DomainEvent,
}

impl Publish {
    pub fn decode(message: &Message) -> Self {
        Self {
            message_id: message.message_id().expect("the outbox sets a message id").into(),
            event: DomainEvent::decode(message).expect("the services publish only events"),
        }
    }
}

/// A queue's name and an event's token.
type EffectKey = (String, String);

#[derive(Default)]
pub struct Ledger {
    /// The tokens of the events that were committed and not cancelled.
    pub committed: BTreeSet<String>,
    pub cancelled: BTreeSet<String>,
    /// The times at which each effect was applied.
    pub effects: BTreeMap<EffectKey, Vec<SystemTime>>,
    /// In queue order.
    pub publishes: Vec<Publish>,
}

impl Ledger {
    pub fn load(client: &mut Client, publishes: Vec<Publish>) -> Self {
        let mut ledger = Self { publishes, ..Self::default() };
        let mut run_query = |sql: &str| client.query(sql, &[]).expect("cannot read a table");
        for row in run_query("SELECT token, is_cancelled FROM events") {
            let tokens = if row.get(1) { &mut ledger.cancelled } else { &mut ledger.committed };
            tokens.insert(row.get(0));
        }
        for row in run_query("SELECT queue, token, applied_at FROM effects") {
            ledger.effects.entry((row.get(0), row.get(1))).or_default().push(row.get(2));
        }
        ledger
    }

    /// Returns the tokens of the recurring message's firings.
    pub fn list_firings(&self) -> BTreeSet<&str> {
        let published = self.publishes.iter().map(|publish| publish.event.token.as_str());
        let applied = self.effects.keys().map(|(_, token)| token.as_str());
        published.chain(applied).filter(|token| token.starts_with(FIRING_PREFIX)).collect()
    }

    /// Returns each event's first message in the audit queue.
    pub fn list_first_publishes(&self) -> impl Iterator<Item = &DomainEvent> {
        let mut tokens = BTreeSet::new();
        let events = self.publishes.iter().map(|publish| &publish.event);
        events.filter(move |event| tokens.insert(&event.token))
    }

    /// Each event has one effect in the plain and in the batch handler, and one for each of their
    /// follow-ups.
    fn list_expected_effects(&self) -> BTreeSet<EffectKey> {
        let mut effects = BTreeSet::new();
        for token in self.committed.iter().map(String::as_str).chain(self.list_firings()) {
            for queue in [PLAIN_QUEUE, BATCH_QUEUE] {
                effects.insert((queue.into(), token.into()));
                effects.insert((FOLLOW_UP_QUEUE.into(), format_follow_up_token(queue, token)));
            }
        }
        effects
    }

    pub fn find_unapplied(&self) -> Vec<String> {
        let expected = self.list_expected_effects();
        expected.iter().filter(|key| !self.effects.contains_key(key)).map(format_effect).collect()
    }

    pub fn find_reapplied(&self) -> Vec<String> {
        let repeated = self.effects.iter().filter(|(_, times)| times.len() > 1);
        repeated.map(|(key, _)| format_effect(key)).collect()
    }

    /// Finds published or applied events that were rolled back, cancelled, or never committed.
    pub fn find_uncommitted(&self) -> Vec<String> {
        let expected_effects = self.list_expected_effects();
        let expected: BTreeSet<_> = expected_effects.iter().map(|(_, token)| token).collect();
        let published = self.publishes.iter().map(|publish| &publish.event.token);
        let actual: BTreeSet<_> =
            published.chain(self.effects.keys().map(|(_, token)| token)).collect();
        actual.difference(&expected).map(ToString::to_string).collect()
    }

    /// Finds events with several message ids: a firing or a follow-up that was enqueued twice.
    pub fn find_reenqueued(&self) -> Vec<String> {
        let mut message_ids = BTreeMap::<_, BTreeSet<_>>::new();
        for Publish { message_id, event } in &self.publishes {
            message_ids.entry(&event.token).or_default().insert(message_id);
        }
        let repeated = message_ids.into_iter().filter(|(_, message_ids)| message_ids.len() > 1);
        repeated.map(|(token, _)| token.clone()).collect()
    }

    /// Finds events whose first publish does not directly follow that of their key's predecessor.
    pub fn find_reordered(&self) -> Vec<String> {
        let mut last_sequences = BTreeMap::new();
        let mut tokens = Vec::new();
        for event in self.list_first_publishes() {
            if let EventKind::Ordered { key, sequence } = event.kind
                && last_sequences.insert(key, sequence).unwrap_or(0) != sequence - 1
            {
                tokens.push(format!("{} (key {key}, sequence {sequence})", event.token));
            }
        }
        tokens
    }

    /// Finds scheduled events that were applied before their due time.
    pub fn find_early(&self) -> Vec<String> {
        let is_early = |event: &&DomainEvent| {
            let EventKind::Scheduled { due_at } = event.kind else { return false };
            let times = self.effects.get(&(PLAIN_QUEUE.into(), event.token.clone()));
            times.is_some_and(|times| times.iter().any(|applied_at| *applied_at < due_at))
        };
        self.list_first_publishes().filter(is_early).map(|event| event.token.clone()).collect()
    }
}

fn format_effect((queue, token): &EffectKey) -> String {
    format!("{token} (queue {queue})")
}

#[cfg(test)]
mod tests {
    use super::*;
    use rabbitkit_conformance::secs;

    /// Commits, publishes and applies an event as correct services would, and returns it.
    fn add_event(ledger: &mut Ledger, kind: EventKind) -> DomainEvent {
        let event = DomainEvent::new(kind);
        ledger.committed.insert(event.token.clone());
        ledger.publishes.push(Publish { message_id: event.token.clone(), event: event.clone() });
        for key in ledger.list_expected_effects() {
            ledger.effects.entry(key).or_insert_with(|| vec![SystemTime::UNIX_EPOCH]);
        }
        event
    }

    #[test]
    fn missing_and_repeated_effects_are_found() {
        let mut ledger = Ledger::default();
        let token = add_event(&mut ledger, EventKind::Unordered).token;
        assert_eq!(ledger.effects.len(), 4);
        assert!(ledger.find_unapplied().is_empty() && ledger.find_reapplied().is_empty());

        let times = ledger.effects.remove(&(PLAIN_QUEUE.into(), token.clone())).unwrap();
        ledger.effects.get_mut(&(BATCH_QUEUE.into(), token.clone())).unwrap().extend(times);
        assert_eq!(ledger.find_unapplied(), [format!("{token} (queue plain)")]);
        assert_eq!(ledger.find_reapplied(), [format!("{token} (queue batch)")]);
    }

    #[test]
    fn publish_without_commit_is_found() {
        let mut ledger = Ledger::default();
        add_event(&mut ledger, EventKind::Unordered);
        let event = DomainEvent::new(EventKind::Unordered);
        ledger.publishes.push(Publish { message_id: "other".into(), event: event.clone() });
        assert_eq!(ledger.find_uncommitted(), [event.token]);
    }

    #[test]
    fn republish_is_allowed_only_with_the_same_message_id() {
        let mut ledger = Ledger::default();
        let event = add_event(&mut ledger, EventKind::Ordered { key: 0, sequence: 1 });
        add_event(&mut ledger, EventKind::Ordered { key: 0, sequence: 2 });
        ledger.publishes.push(Publish { message_id: event.token.clone(), event: event.clone() });
        assert!(ledger.find_reenqueued().is_empty() && ledger.find_reordered().is_empty());

        ledger.publishes.push(Publish { message_id: "other".into(), event: event.clone() });
        assert_eq!(ledger.find_reenqueued(), [event.token]);
    }

    #[test]
    fn reordering_within_a_key_is_found() {
        let mut ledger = Ledger::default();
        for (key, sequence) in [(0, 2), (1, 1), (0, 1), (1, 2)] {
            add_event(&mut ledger, EventKind::Ordered { key, sequence });
        }
        assert_eq!(ledger.find_reordered().len(), 2);
    }

    #[test]
    fn effect_before_the_due_time_is_found() {
        let mut ledger = Ledger::default();
        add_event(&mut ledger, EventKind::Scheduled { due_at: SystemTime::UNIX_EPOCH });
        let due_at = SystemTime::UNIX_EPOCH + secs(1);
        let early = add_event(&mut ledger, EventKind::Scheduled { due_at });
        assert_eq!(ledger.find_early(), [early.token]);
    }
}
