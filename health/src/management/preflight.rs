//! Finds the policies that would apply to a topology's queues and override their safety settings.

use super::{Policy, PolicySet};
use rabbitkit_core::{Declaration, FieldValue, QueueSpec, Topology};
use serde_json::Value;
use std::fmt;

/// A policy that puts a queue's messages at risk.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PolicyWarning {
    /// The queue name.
    pub queue: String,
    /// The policy name.
    pub policy: String,
    /// Whether the policy is an operator policy.
    pub operator: bool,
    /// The policy's effect on the queue.
    pub risk: PolicyRisk,
}

/// The way in which a policy puts a queue's messages at risk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyRisk {
    /// `overflow` overrides a quorum queue's own `reject-publish`.
    #[error("`overflow` turns off at-least-once dead-lettering, so messages can be lost")]
    Overflow,
    /// A length limit applies to a queue that does not reject publishes when full.
    #[error("a length limit drops the oldest messages; add `overflow: reject-publish`")]
    LengthLimit,
    /// `message-ttl` is lower than the queue's `x-message-ttl`, as on a delay queue.
    #[error("`message-ttl` is lower than the queue's `x-message-ttl`, so messages expire early")]
    ShorterTtl,
    /// `message-ttl` applies to a queue with no dead-letter exchange.
    #[error("`message-ttl` discards expired messages, as the queue has no dead-letter exchange")]
    Ttl,
    /// `expires` deletes a queue that has no consumer. Delay and dead-letter queues have none.
    #[error("`expires` deletes the queue and its messages when it has no consumer")]
    Expires,
    /// `delivery-limit` applies to a queue with no dead-letter exchange.
    #[error("`delivery-limit` discards messages that are requeued, as inspecting a queue does")]
    DeliveryLimit,
    /// `dead-letter-routing-key` applies to a queue that must keep the original routing key.
    #[error("`dead-letter-routing-key` replaces the routing keys of delayed messages")]
    RoutingKey,
    /// The pattern uses syntax that only the broker can evaluate.
    #[error("only the broker can evaluate the pattern; check whether it matches the queue")]
    UnknownPattern,
}

impl fmt::Display for PolicyWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.operator { "operator policy" } else { "policy" };
        write!(f, "{kind} {:?} on queue {:?}: {}", self.policy, self.queue, self.risk)
    }
}

pub(super) fn check_policies(
    topology: &Topology,
    policies: &PolicySet,
    operator_policies: &PolicySet,
) -> Vec<PolicyWarning> {
    let mut warnings = Vec::new();
    for queue in topology.declarations.iter().filter_map(get_persistent_queue) {
        let [candidates, operator_candidates] = [policies, operator_policies]
            .map(|set| set.find_candidates(&queue.name, get_queue_type(&queue)));
        let certain_policies = (candidates.iter().chain(&operator_candidates))
            .filter_map(|(policy, is_certain)| is_certain.then_some(*policy));
        let matched_queue = MatchedQueue { queue: &queue, policies: certain_policies.collect() };
        for (operator, matching_policies) in [(false, &candidates), (true, &operator_candidates)] {
            for (policy, is_certain) in matching_policies {
                let mut risks = matched_queue.find_risks(policy);
                if !is_certain && !risks.is_empty() {
                    risks = vec![PolicyRisk::UnknownPattern];
                }
                warnings.extend(risks.into_iter().map(|risk| PolicyWarning {
                    queue: queue.name.to_string(),
                    policy: policy.name.clone(),
                    operator,
                    risk,
                }));
            }
        }
    }
    warnings
}

/// Returns the queue that `declaration` declares, unless it is exclusive, auto-delete or a stream.
/// The remaining queues are expected to keep each message until it is consumed.
fn get_persistent_queue(declaration: &Declaration) -> Option<QueueSpec> {
    let queue = match declaration {
        Declaration::Queue(spec) => spec.clone(),
        Declaration::DeadLetterQueue(name) => QueueSpec::for_dead_letters(name.clone(), 4),
        _ => return None,
    };
    (!queue.exclusive && !queue.auto_delete && get_queue_type(&queue) != "stream").then_some(queue)
}

fn get_queue_type(queue: &QueueSpec) -> &str {
    queue.arguments.get("x-queue-type").and_then(FieldValue::as_str).unwrap_or("classic")
}

/// A queue, with the policies that apply to it.
struct MatchedQueue<'a> {
    queue: &'a QueueSpec,
    policies: Vec<&'a Policy>,
}

impl MatchedQueue<'_> {
    fn find_risks(&self, policy: &Policy) -> Vec<PolicyRisk> {
        let get_argument = |key: &str| self.queue.arguments.get(format!("x-{key}"));
        let get_policy_number = |key| policy.definition.get(key).and_then(Value::as_i64);
        // The lower of two limits applies, so a policy can only lower the queue's own limit.
        let lowers_limit = |key| {
            let queue_limit = get_argument(key)
                .and_then(FieldValue::as_i64)
                .filter(|queue_limit| *queue_limit >= 0);
            get_policy_number(key).is_some_and(|limit| {
                limit >= 0 && queue_limit.is_none_or(|queue_limit| limit < queue_limit)
            })
        };
        let get_effective_value = |key| {
            self.policies.iter().rev().find_map(|policy| policy.definition.get(key)?.as_str())
        };
        let is_quorum = get_queue_type(self.queue) == "quorum";
        // A quorum queue does not support `reject-publish-dlx`, and falls back to `drop-head`.
        let rejects_publishes =
            |mode: &str| mode == "reject-publish" || !is_quorum && mode != "drop-head";
        let queue_overflow = get_argument("overflow").and_then(FieldValue::as_str);
        let effective_overflow = if is_quorum {
            get_effective_value("overflow").or(queue_overflow)
        } else {
            queue_overflow.or(get_effective_value("overflow"))
        };
        let policy_overflow = policy.definition.get("overflow").and_then(Value::as_str);
        let has_dlx_argument = get_argument("dead-letter-exchange").is_some();
        let has_dlx = has_dlx_argument || get_effective_value("dead-letter-exchange").is_some();
        let has_ttl = get_argument("message-ttl").is_some();
        let rules = [
            (
                PolicyRisk::Overflow,
                is_quorum
                    && queue_overflow.is_some_and(rejects_publishes)
                    && policy_overflow.is_some_and(|mode| !rejects_publishes(mode)),
            ),
            (
                PolicyRisk::LengthLimit,
                (lowers_limit("max-length") || lowers_limit("max-length-bytes"))
                    && !effective_overflow.is_some_and(rejects_publishes),
            ),
            (PolicyRisk::ShorterTtl, lowers_limit("message-ttl") && has_ttl),
            (PolicyRisk::Ttl, lowers_limit("message-ttl") && !has_ttl && !has_dlx),
            (PolicyRisk::Expires, lowers_limit("expires")),
            (PolicyRisk::DeliveryLimit, is_quorum && lowers_limit("delivery-limit") && !has_dlx),
            (
                PolicyRisk::RoutingKey,
                has_dlx_argument
                    && get_argument("dead-letter-routing-key").is_none()
                    && policy.definition.contains_key("dead-letter-routing-key"),
            ),
        ];
        rules.into_iter().filter_map(|(risk, applies)| applies.then_some(risk)).collect()
    }
}
