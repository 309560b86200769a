//! Rejects names and arguments before they are sent. An oversized one would make the broker close
//! the whole connection, and an empty queue name addresses the channel's last declared queue.

use crate::{
    AdminErrorKind, BindingSpec, Destination, ExchangeSpec, QueueSpec, TopologyError,
    topology::{check_arguments, check_name, check_short_string},
};

/// [`AdminError`](super::AdminError) names the object, so the checks need no subject.
const NO_SUBJECT: &str = "";

pub(super) fn validate_name(name: &str) -> Result<(), AdminErrorKind> {
    check_name(NO_SUBJECT, name).map_err(convert_topology_error)
}

/// Allows an empty name, for which the broker generates one.
pub(super) fn validate_queue(spec: &QueueSpec) -> Result<(), AdminErrorKind> {
    if !spec.name.is_empty() {
        validate_name(&spec.name)?;
    }
    check_arguments(NO_SUBJECT, &spec.arguments).map_err(convert_topology_error)
}

pub(super) fn validate_exchange(spec: &ExchangeSpec) -> Result<(), AdminErrorKind> {
    validate_name(&spec.name)?;
    check_short_string(NO_SUBJECT, "exchange type", spec.kind.as_str())
        .map_err(convert_topology_error)?;
    check_arguments(NO_SUBJECT, &spec.arguments).map_err(convert_topology_error)
}

pub(super) fn validate_binding(spec: &BindingSpec) -> Result<(), AdminErrorKind> {
    let (Destination::Queue(destination) | Destination::Exchange(destination)) = &spec.destination;
    validate_name(&spec.source)?;
    validate_name(destination)?;
    check_short_string(NO_SUBJECT, "routing key", &spec.routing_key)
        .map_err(convert_topology_error)?;
    check_arguments(NO_SUBJECT, &spec.arguments).map_err(convert_topology_error)
}

fn convert_topology_error(error: TopologyError) -> AdminErrorKind {
    match error {
        TopologyError::Invalid { problem, .. } => AdminErrorKind::Invalid(problem),
        error => AdminErrorKind::Invalid(error.to_string()),
    }
}
