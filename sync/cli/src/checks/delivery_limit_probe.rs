//! Detects a policy's delivery limit over AMQP, which does not expose policies.
//!
//! Up to RabbitMQ 4.2, a quorum queue requeues to the front only if it has a delivery limit. A
//! temporary queue that the same policies match therefore reveals the limit.

use crate::{
    Tool, ToolError, UnsafeQueueReason, connection::ScopedAdmin, error::is_connection_failure,
};
use rabbitkit_sync::{Delivery, Outgoing, QueueSpec, ShortStr};
use std::time::Duration;

const READY_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_BODIES: [&str; 2] = ["first", "second"];

/// Returns the reason that reading `queue` is unsafe, or `None` if no policy sets a limit.
pub(super) fn detect_delivery_limit(
    tool: &Tool,
    admin: &ScopedAdmin,
    queue: &str,
) -> Result<Option<UnsafeQueueReason>, ToolError> {
    // The name starts and ends with `queue`, to match patterns that are anchored at either end.
    let probe_queue = format!("{queue}.trial-{:08x}.{queue}", fastrand::u32(..));
    let report_unknown = |problem: String| {
        let reason = format!("the temporary queue that detects its policies {problem}");
        Ok(Some(UnsafeQueueReason::Unknown(reason)))
    };
    if probe_queue.len() > ShortStr::MAX_LEN {
        return report_unknown("would have a name of more than 255 bytes".into());
    }
    let major_version = admin.server_version().major;
    let mut spec = QueueSpec::for_dead_letters(probe_queue.as_str().into(), major_version);
    // The broker deletes the queue if this process is killed.
    spec.arguments.insert("x-expires", 60_000_i64);
    if let Err(error) = admin.declare_queue(spec) {
        let Some(amqp_error) = error.amqp_error() else { return Err(error.into()) };
        return report_unknown(format!("could not be declared: {amqp_error}"));
    }
    let result = requeues_to_the_back(tool, admin, &probe_queue);
    if let Err(error) = admin.delete_queue(&probe_queue)
        && error.amqp_error().is_none()
    {
        return Err(error.into());
    }
    match result {
        Ok(true) => Ok(None),
        Ok(false) => Ok(Some(UnsafeQueueReason::DeliveryLimit("set by a policy".into()))),
        Err(ToolError::Publish(error)) if !is_connection_failure(&error) => {
            report_unknown(format!("could not be published to: {error}"))
        }
        Err(error) if error.is_rejection() => report_unknown(format!("could not be read: {error}")),
        Err(error) => Err(error),
    }
}

fn requeues_to_the_back(tool: &Tool, admin: &ScopedAdmin, queue: &str) -> Result<bool, ToolError> {
    // The user's `max_body_size` may be below the size of these messages.
    let max_body_size = PROBE_BODIES.concat().len();
    let publisher =
        Tool::new(tool.config.clone().max_body_size(max_body_size)).connect_publisher()?;
    for result in publisher.publish_all(PROBE_BODIES.map(|body| Outgoing::new("", queue, body))) {
        result?;
    }
    let Some(first) = wait_and_get_first(admin, queue)? else { return Ok(false) };
    first.requeue()?;
    let Some(next) = wait_and_get_first(admin, queue)? else { return Ok(false) };
    let is_second = next.message().body() == PROBE_BODIES[1];
    next.ack()?;
    Ok(is_second)
}

/// Returns the first message of `queue`, or `None` if the queue has dropped a probe message.
fn wait_and_get_first(admin: &ScopedAdmin, queue: &str) -> Result<Option<Delivery>, ToolError> {
    if admin.wait_for_ready_count(queue, 2, READY_TIMEOUT)?.ready_count != 2 {
        return Ok(None);
    }
    Ok(admin.get(queue)?)
}
