//! Discovers a queue's arguments over AMQP, which has no method that returns them.
//!
//! The broker rejects a declaration that differs, and names the first difference. Correcting one
//! difference per attempt finds all of them, and changes nothing on the broker.

use super::QueueDeclaration;
use crate::{ToolError, UnsafeQueueReason};
use rabbitkit_sync::{Admin, AmqpError, FieldValue, QueueSpec, export::arguments_to_json};

/// Exceeds the number of settings that RabbitMQ compares.
const MAX_ATTEMPTS: usize = 32;

pub(super) fn discover_declaration(
    admin: &Admin,
    queue: &str,
) -> Result<QueueDeclaration, ToolError> {
    // With this first guess, rabbitkit's own dead-letter queues cause no error in the broker's log.
    let mut spec = QueueSpec::for_dead_letters(queue.into(), admin.server_version().major);
    let mut reason = String::new();
    for _ in 0..MAX_ATTEMPTS {
        let Err(error) = admin.declare_queue(spec.clone()) else {
            return Ok(QueueDeclaration {
                auto_delete: spec.auto_delete,
                arguments: arguments_to_json(&spec.arguments)?,
            });
        };
        let Some(amqp_error) = error.amqp_error() else { return Err(error.into()) };
        reason = match amqp_error.code {
            AmqpError::ACCESS_REFUSED => "the user lacks the configure permission".into(),
            _ => format!("its arguments cannot be derived from the broker's error: {amqp_error}"),
        };
        if apply_reported_difference(&mut spec, &amqp_error.text).is_none() {
            break;
        }
    }
    Err(UnsafeQueueReason::Unknown(reason).into_error(queue))
}

/// Sets the argument that `reply_text` names to the broker's value. Returns `None` if the text is
/// not an `inequivalent arg` error.
fn apply_reported_difference(spec: &mut QueueSpec, reply_text: &str) -> Option<()> {
    let (name, rest) = reply_text.split_once("inequivalent arg '")?.1.split_once('\'')?;
    let current = rest.rsplit_once(" but current is ")?.1;
    let value = match current.strip_prefix("the value '") {
        _ if current == "none" => None,
        Some(typed) => {
            typed.strip_suffix('\'')?.rsplit_once("' of type '").map(|(text, value_type)| {
                if value_type == "longstr" { text.into() } else { parse_untyped_value(text) }
            })
        }
        None => Some(parse_untyped_value(current.strip_prefix('\'')?.strip_suffix('\'')?)),
    };
    match (name, value) {
        ("durable", Some(FieldValue::Bool(flag))) => spec.durable = flag,
        ("auto_delete", Some(FieldValue::Bool(flag))) => spec.auto_delete = flag,
        (_, Some(value)) => drop(spec.arguments.insert(name, value)),
        // Without the argument, the virtual host's default queue type would apply.
        ("x-queue-type", None) => drop(spec.arguments.insert(name, "classic")),
        (_, None) => drop(spec.arguments.remove(name)),
    }
    Some(())
}

fn parse_untyped_value(text: &str) -> FieldValue {
    let flag = text.parse::<bool>().ok().map(FieldValue::from);
    flag.or(text.parse::<i64>().ok().map(FieldValue::from)).unwrap_or_else(|| text.into())
}
