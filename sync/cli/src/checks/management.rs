//! Reads a queue's arguments and policies from the management API.

use super::QueueDeclaration;
use crate::{ToolError, UnsafeQueueReason};
use rabbitkit_health::{ManagementClient, Policy, PolicySet};
use serde_json::{Map, Value};

pub(super) fn get_declaration(
    client: &ManagementClient,
    vhost: &str,
    queue: &str,
) -> Result<QueueDeclaration, ToolError> {
    let not_found_error = || {
        UnsafeQueueReason::Unknown("the management API does not list the queue".into())
            .into_error(queue)
    };
    let mut info = client.queue(vhost, queue)?.ok_or_else(not_found_error)?;
    info.arguments.insert("x-queue-type".into(), info.kind.into());
    // `QueueInfo` has no `auto_delete`. `true` selects `basic.get`, which is safe for any queue.
    Ok(QueueDeclaration { auto_delete: true, arguments: info.arguments })
}

/// The definitions that may be in effect on a queue: the broker applies one of `user` and one of
/// `operator`. Each list has several entries if priorities tie, and none if no policy matches.
#[derive(Default)]
pub(super) struct Policies {
    pub user: Vec<Map<String, Value>>,
    pub operator: Vec<Map<String, Value>>,
}

/// Returns the policies of the quorum queue `queue`. They are matched here, because the queue's own
/// statistics lag behind a change.
pub(super) fn get_policies(
    client: &ManagementClient,
    vhost: &str,
    queue: &str,
) -> Result<Policies, ToolError> {
    // Fails if the management URL points to another broker, whose policies would be irrelevant.
    get_declaration(client, vhost, queue)?;
    Ok(Policies {
        user: match_definitions(client.policies(vhost)?, queue)?,
        operator: match_definitions(client.operator_policies(vhost)?, queue)?,
    })
}

fn match_definitions(
    policies: Vec<Policy>,
    queue: &str,
) -> Result<Vec<Map<String, Value>>, ToolError> {
    let policy_set = PolicySet::new(policies);
    if let Some(Policy { name, .. }) = policy_set.unevaluable_policies(queue).first() {
        return Err(UnsafeQueueReason::Unknown(format!(
            "policy {name:?} has a pattern that cannot be evaluated"
        ))
        .into_error(queue));
    }
    Ok(policy_set
        .effective_policies(queue, "quorum")
        .iter()
        .map(|policy| policy.definition.clone())
        .collect())
}
