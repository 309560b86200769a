//! Converts an AMQP error on a declaration or a subscription to a [`TopologyError`].

use super::{
    Declaration, TopologyError,
    names::{CONSISTENT_HASH_TYPE, PARTITION_EXCHANGE_SUFFIX},
};
use crate::{AmqpError, Destination, FieldValue};

const READ_ONLY_REMEDY: &str = "grant it, or consume a queue that someone else declares with \
    `Queue::existing(..).retry(Retry::after_secs(..).in_place()).reject_failures()`, which needs \
    only read permission on that queue";

impl TopologyError {
    /// Converts the channel error `cause`, which an operation on `subject` caused.
    pub(crate) fn from_amqp_error(subject: String, cause: AmqpError) -> Self {
        Self::classify_amqp_error(subject, None, cause)
    }

    /// Converts the channel error `cause`, which `declaration` caused.
    pub(crate) fn from_rejected_declaration(declaration: &Declaration, cause: AmqpError) -> Self {
        let error =
            Self::classify_amqp_error(declaration.to_string(), Some(declaration), cause.clone());
        explain_hash_exchange_error(declaration, &cause, &error).unwrap_or(error)
    }

    fn classify_amqp_error(
        subject: String,
        declaration: Option<&Declaration>,
        cause: AmqpError,
    ) -> Self {
        if let Some(error) = explain_access_refused(&subject, declaration, &cause) {
            return error;
        }
        let parse_conflict = || {
            let (_, rest) = cause.text.split_once("inequivalent arg '")?;
            let (argument, rest) = rest.split_once('\'')?;
            let (declared, existing) =
                rest.rsplit_once(": received ")?.1.split_once(" but current is ")?;
            Some((argument.into(), strip_value_type(declared), strip_value_type(existing)))
        };
        match parse_conflict() {
            Some((argument, declared, existing)) => {
                Self::Conflict { subject, argument, declared, existing }
            }
            None => Self::Refused { subject, cause },
        }
    }
}

/// Returns a more specific error than `error`, if `declaration` is a consistent-hash exchange.
fn explain_hash_exchange_error(
    declaration: &Declaration,
    cause: &AmqpError,
    error: &TopologyError,
) -> Option<TopologyError> {
    let Declaration::Exchange(spec) = declaration else { return None };
    if spec.kind.as_str() != CONSISTENT_HASH_TYPE {
        return None;
    }
    if cause.text.contains(&format!("exchange type '{CONSISTENT_HASH_TYPE}'")) {
        let plugin = "rabbitmq_consistent_hash_exchange";
        return Some(TopologyError::PluginMissing { subject: declaration.to_string(), plugin });
    }
    let queue = spec.name.strip_suffix(PARTITION_EXCHANGE_SUFFIX)?.to_owned();
    let difference = match error {
        _ if !cause.text.contains("inequivalent arg 'alternate-exchange'") => return None,
        TopologyError::Conflict { declared, existing, .. } => {
            format!("its layout is {existing}, but this program declares {declared}")
        }
        // RabbitMQ truncates a long reply text.
        _ => "it has another partition count or key".into(),
    };
    Some(TopologyError::PartitionsChanged { queue, difference })
}

/// Shortens RabbitMQ's `the value '5' of type 'long'` to `'5'`.
fn strip_value_type(text: &str) -> String {
    let text = text.strip_prefix("the value ").unwrap_or(text);
    text.split(" of type ").next().unwrap_or(text).replace(char::is_control, "\u{fffd}")
}

/// Returns [`TopologyError::AccessRefused`] if `cause` reports a missing permission on a queue or
/// an exchange. `declaration` is what was being declared; without one, a route was subscribing.
fn explain_access_refused(
    subject: &str,
    declaration: Option<&Declaration>,
    cause: &AmqpError,
) -> Option<TopologyError> {
    // An authorization backend's own error, such as an expired token, is not a missing permission.
    if cause.code != AmqpError::ACCESS_REFUSED || cause.text.contains("returned an error") {
        return None;
    }
    let (prefix, rest) = cause.text.split_once("access to ")?;
    let (kind, rest) = rest.split_once(" '")?;
    let (name, _) = rest.rsplit_once("' in vhost '")?;
    let resource = match kind {
        "queue" => Destination::Queue(name.into()),
        "exchange" => Destination::Exchange(name.into()),
        _ => return None,
    };
    let permission = ["configure", "write", "read"]
        .into_iter()
        .find(|permission| prefix.trim_end().ends_with(permission))
        .unwrap_or_else(|| infer_permission(declaration, &resource));
    let remedy = match declaration {
        Some(declaration) if is_for_failure_handling(declaration) => READ_ONLY_REMEDY,
        _ => "grant it",
    };
    Some(TopologyError::AccessRefused {
        subject: subject.into(),
        permission,
        resource: format!("{kind} {name:?}"),
        remedy,
        cause: cause.clone(),
    })
}

/// Infers the missing permission, because RabbitMQ 3.10 names only the resource.
fn infer_permission(declaration: Option<&Declaration>, resource: &Destination) -> &'static str {
    match (declaration, resource) {
        (Some(Declaration::Binding(binding)), _) if binding.destination == *resource => "write",
        (Some(Declaration::Binding(_)), _) => "read",
        (Some(Declaration::Queue(_)), Destination::Exchange(_)) => "write",
        (Some(Declaration::Exchange(spec)), Destination::Exchange(name)) if spec.name != *name => {
            "write"
        }
        (Some(Declaration::Queue(spec)), _)
            if spec.arguments.get("x-dead-letter-exchange").is_some() =>
        {
            "configure or read"
        }
        (Some(Declaration::Exchange(spec)), _)
            if spec.arguments.get("alternate-exchange").is_some() =>
        {
            "configure or read"
        }
        (Some(_), _) => "configure",
        // Only a subscription to a server-named queue declares and binds.
        (None, Destination::Queue(name)) if name.starts_with("amq.gen-") => {
            "configure, write or read"
        }
        (None, Destination::Exchange(name)) if name == "amq.default" => "write",
        (None, _) => "read",
    }
}

/// Returns whether `declaration` is a dead-letter queue, or a route's queue or retry queue that
/// dead-letters through the default exchange.
fn is_for_failure_handling(declaration: &Declaration) -> bool {
    match declaration {
        Declaration::DeadLetterQueue(_) => true,
        Declaration::Queue(spec) => {
            spec.arguments.get("x-dead-letter-exchange").and_then(FieldValue::as_str) == Some("")
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain_error(text: &str) -> Option<String> {
        let cause = AmqpError { code: 403, text: format!("ACCESS_REFUSED - {text}") };
        let declaration = Declaration::DeadLetterQueue("q.dlq".into());
        Some(explain_access_refused("subject", Some(&declaration), &cause)?.to_string())
    }

    #[test]
    fn permission_is_inferred_if_broker_omits_it() {
        for prefix in ["configure ", ""] {
            let text = format!("{prefix}access to queue 'q.dlq' in vhost '/' refused for user 'u'");
            let explanation = explain_error(&text).unwrap();
            assert!(explanation.contains(r#"configure permission on queue "q.dlq""#));
            assert!(explanation.contains("reject_failures()"));
        }
    }

    #[test]
    fn other_403_errors_are_not_attributed_to_a_permission() {
        for text in [
            "queue name 'amq.q' contains reserved prefix 'amq.*'",
            "read access to topic 'k' in exchange exchange 'x' in vhost '/' refused for user 'u'",
            "read access to queue 'q' in vhost '/' refused for user 'u', backend \
             rabbit_auth_backend_oauth2 returned an error: Provided JWT token has expired",
        ] {
            assert_eq!(explain_error(text), None, "{text}");
        }
    }
}
