//! Client-side evaluation of which policies apply to a queue.

use super::{
    Policy,
    policy_keys::{Support, get_support},
};
use fancy_regex::Regex;

/// The policies or the operator policies of one virtual host, matched against queues by the
/// broker's rules. Unlike the management API's per-queue statistics, this works for a queue that
/// does not exist yet, and reflects a policy change immediately.
#[derive(Clone, Debug)]
pub struct PolicySet(Vec<(Policy, Option<Regex>)>);

impl PolicySet {
    /// Compiles the patterns of `policies`.
    pub fn new(policies: impl IntoIterator<Item = Policy>) -> Self {
        let compile = |policy: Policy| {
            let pattern = Regex::new(&policy.pattern).ok();
            (policy, pattern)
        };
        Self(policies.into_iter().map(compile).collect())
    }

    /// Returns the highest-priority policies that match `queue` and `queue_type`, such as `quorum`.
    /// The broker applies any one of them, unless one of the
    /// [`unevaluable_policies`](Self::unevaluable_policies) takes precedence.
    ///
    /// Like the broker, it skips a policy with a key that `queue_type` does not support, such as
    /// `queue-mode` on a quorum queue. If support depends on the RabbitMQ version, both that policy
    /// and the next one are returned.
    pub fn effective_policies(&self, queue: &str, queue_type: &str) -> Vec<&Policy> {
        let candidates = self.find_candidates(queue, queue_type).into_iter();
        candidates.filter_map(|(policy, is_certain)| is_certain.then_some(policy)).collect()
    }

    /// Returns the policies whose pattern only the broker can evaluate for `queue`.
    pub fn unevaluable_policies(&self, queue: &str) -> Vec<&Policy> {
        self.match_patterns(queue)
            .filter_map(|(policy, is_match)| is_match.is_none().then_some(policy))
            .collect()
    }

    /// Returns the policies that may apply, each with whether its pattern is certain to match.
    pub(super) fn find_candidates(&self, queue: &str, queue_type: &str) -> Vec<(&Policy, bool)> {
        let apply_to_values = ["all", "queues", &format!("{queue_type}_queues")];
        let matching = self.match_patterns(queue).filter_map(|(policy, is_match)| {
            let applies = apply_to_values.contains(&&*policy.apply_to)
                && is_match != Some(false)
                && get_support(policy, queue_type) != Support::Never;
            applies.then_some((policy, is_match.is_some()))
        });
        let mut matching: Vec<_> = matching.collect();
        let highest_priority = matching
            .iter()
            .filter(|(policy, is_certain)| {
                *is_certain && get_support(policy, queue_type) == Support::Always
            })
            .map(|(policy, _)| policy.priority)
            .max();
        matching.retain(|(policy, _)| Some(policy.priority) >= highest_priority);
        matching
    }

    /// Pairs each policy with whether its pattern matches `queue`, or `None` if evaluation fails.
    fn match_patterns(&self, queue: &str) -> impl Iterator<Item = (&Policy, Option<bool>)> {
        self.0.iter().map(|(policy, pattern)| {
            (policy, pattern.as_ref().and_then(|pattern| pattern.is_match(queue).ok()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn highest_priority_applies_and_unevaluable_pattern_is_reported() {
        let policies = [
            ("low", ".*", "all", 1),
            ("tied", "^orders", "queues", 2),
            ("also tied", r"^(?!amq\.)", "quorum_queues", 2),
            ("other type", ".*", "classic_queues", 9),
            ("other name", "^mail", "queues", 9),
            ("unevaluable", "(*ANY)", "exchanges", 0),
        ];
        let set = PolicySet::new(policies.map(|(name, pattern, apply_to, priority)| Policy {
            name: name.into(),
            pattern: pattern.into(),
            apply_to: apply_to.into(),
            priority,
            definition: Default::default(),
        }));
        let names = |policies: Vec<&Policy>| {
            Vec::from_iter(policies.iter().map(|policy| policy.name.clone()))
        };
        assert_eq!(names(set.effective_policies("orders", "quorum")), ["tied", "also tied"]);
        assert_eq!(names(set.unevaluable_policies("orders")), ["unevaluable"]);
    }

    #[test]
    fn policy_with_unsupported_key_is_skipped() {
        for (key, queue_type, expected) in [
            ("queue-mode", "quorum", &["low"][..]),
            ("ha-mode", "quorum", &["low"]),
            ("max-age", "quorum", &["low"]),
            ("delivery-limit", "quorum", &["high"]),
            ("delivery-limit", "classic", &["low"]),
            ("queue-mode", "classic", &["high"]),
            ("queue-leader-locator", "classic", &["low", "high"]),
            ("message-ttl", "stream", &["low"]),
            ("max-age", "stream", &["high"]),
        ] {
            let policies = [("low", 0, "max-length-bytes"), ("high", 1, key)];
            let set = PolicySet::new(policies.map(|(name, priority, key)| Policy {
                name: name.into(),
                pattern: ".*".into(),
                apply_to: "queues".into(),
                priority,
                definition: [(key.into(), 1.into())].into_iter().collect(),
            }));
            let effective = set.effective_policies("orders", queue_type);
            let names = Vec::from_iter(effective.iter().map(|policy| policy.name.as_str()));
            assert_eq!(names, expected, "{key} on a {queue_type} queue");
        }
    }
}
