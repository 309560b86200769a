//! Decides whether requeueing a message in a quorum queue counts toward a delivery limit.

use super::management::Policies;
use rabbitkit_sync::ServerVersion;
use serde_json::{Map, Value};

/// Returns whether `basic.nack` requeues to the front without incrementing the delivery count.
pub(super) fn has_uncounted_nack(version: ServerVersion) -> bool {
    version >= ServerVersion::new(4, 3, 0)
}

/// Describes the delivery limit that makes reading the queue unsafe, if there is one. `argument` is
/// the queue's `x-delivery-limit`.
pub(super) fn find_unsafe_limit(
    argument: Option<i64>,
    policies: &Policies,
    version: ServerVersion,
) -> Option<String> {
    let is_unsafe = |limit: &i64| match version.major {
        // Only a crash counts, and a limit of 0 would drop every unacked message at the first one.
        _ if has_uncounted_nack(version) => *limit == 0,
        4.. => *limit >= 0,
        // A negative limit means "drop at the first requeue" on RabbitMQ 3.
        _ => true,
    };
    let definitions = policies.user.iter().chain(&policies.operator);
    if let Some(limit) = definitions.filter_map(get_limit).filter(is_unsafe).min() {
        return Some(format!("{limit}, set by a policy"));
    }
    if let Some(limit) = argument.filter(is_unsafe) {
        return Some(format!("{limit}, set by x-delivery-limit"));
    }
    // The broker may apply any of the tied policies, so each must override the default.
    let overrides_default = |tied_policies: &[Map<String, Value>]| {
        !tied_policies.is_empty()
            && tied_policies.iter().all(|definition| get_limit(definition).is_some())
    };
    let has_default = version.major >= 4
        && argument.is_none()
        && !overrides_default(&policies.user)
        && !overrides_default(&policies.operator);
    (has_default && is_unsafe(&20)).then(|| {
        "20, RabbitMQ 4's default, unless a policy that only the management API shows sets -1"
            .into()
    })
}

fn get_limit(definition: &Map<String, Value>) -> Option<i64> {
    definition.get("delivery-limit")?.as_i64()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tied` has the `delivery-limit` of each user policy of the highest priority.
    fn has_unsafe_limit(
        argument: Option<i64>,
        tied_policies: &[Option<i64>],
        version: &str,
    ) -> bool {
        let to_definition = |limit: &Option<i64>| {
            Map::from_iter(limit.map(|limit| ("delivery-limit".to_owned(), limit.into())))
        };
        let user = tied_policies.iter().map(to_definition).collect();
        let policies = Policies { user, operator: Vec::new() };
        find_unsafe_limit(argument, &policies, ServerVersion::parse(version)).is_some()
    }

    #[test]
    fn negative_limit_disables_the_limit_only_on_version_4_without_other_limits() {
        assert!(!has_unsafe_limit(Some(-1), &[], "4.2.5"));
        assert!(!has_unsafe_limit(None, &[Some(-1)], "4.2.5"));
        assert!(!has_unsafe_limit(None, &[], "3.13.7"));
        assert!(has_unsafe_limit(None, &[], "4.2.5"));
        assert!(has_unsafe_limit(Some(-1), &[], "3.13.7"));
        assert!(has_unsafe_limit(Some(-1), &[Some(5)], "4.2.5"));
        assert!(has_unsafe_limit(Some(5), &[Some(-1)], "4.2.5"));
    }

    #[test]
    fn default_limit_applies_unless_every_tied_policy_overrides_it() {
        assert!(has_unsafe_limit(None, &[Some(-1), None], "4.2.5"));
        assert!(!has_unsafe_limit(None, &[Some(-1), Some(-1)], "4.2.5"));
    }

    #[test]
    fn only_zero_limit_is_unsafe_from_version_4_3() {
        for version in ["4.3.0", "4.10.1", "5.0.0"] {
            assert!(!has_unsafe_limit(Some(-1), &[], version));
            assert!(!has_unsafe_limit(None, &[], version));
            assert!(!has_unsafe_limit(Some(5), &[Some(2)], version));
            assert!(has_unsafe_limit(Some(0), &[], version));
            assert!(has_unsafe_limit(Some(-1), &[Some(0)], version));
        }
    }
}
