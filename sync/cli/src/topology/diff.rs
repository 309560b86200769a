//! Compares a topology with a live broker.

use super::{
    apply::{get_destination, verify_declaration},
    describe, describe_binding, describe_destination,
};
use crate::{Tool, ToolError};
use rabbitkit_health::ManagementClient;
use rabbitkit_sync::{
    AmqpError, Declaration, Destination, ExchangeKind, ServerVersion, Topology,
    export::arguments_to_json,
};
use serde_json::{Map, Value};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

/// The differences between a broker and a topology.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diff {
    /// The differences.
    pub drift: Vec<Drift>,
    /// Whether bindings were not compared because no management API is set.
    pub partial: bool,
}

/// One difference. The first value of each variant describes the queue, exchange or binding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drift {
    /// The object is missing on the broker.
    Missing(String),
    /// The object has other settings on the broker, which the second value describes.
    Different(String, String),
    /// Only the broker has this binding to a queue or exchange of the topology.
    Extra(String),
    /// Only the broker has this queue or exchange, which may be another service's.
    Unlisted(String),
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(subject) => write!(f, "missing {subject}"),
            Self::Different(subject, difference) => write!(f, "different {subject}: {difference}"),
            Self::Extra(subject) => write!(f, "extra {subject}"),
            Self::Unlisted(subject) => write!(f, "unlisted {subject}"),
        }
    }
}

/// The arguments of a queue or an exchange, plus the keys `type` and `durable`.
type Settings = Map<String, Value>;

impl Tool {
    /// Compares `topology` with the broker, and changes nothing. Without the
    /// [management API](Self::management), bindings are not compared, and only the first difference
    /// in each queue's arguments is reported.
    pub fn diff(&self, topology: &Topology) -> Result<Diff, ToolError> {
        let admin = self.connect_admin()?;
        let topology = &adapt_to_version(topology, admin.server_version());
        let vhost = self.vhost();
        let mut diff = Diff::default();
        let mut actual_objects = match &self.management {
            Some(client) => list_actual_settings(client, &vhost)?,
            None => BTreeMap::new(),
        };
        for declaration in &topology.declarations {
            let Some(subject) = get_destination(declaration).as_ref().map(describe_destination)
            else {
                continue;
            };
            let actual = actual_objects.remove(&subject);
            let differences = match (get_expected_settings(declaration)?, &actual) {
                (Some(expected), Some(actual)) => compare_settings(&expected, actual),
                _ => Vec::new(),
            };
            if !differences.is_empty() {
                diff.drift.push(Drift::Different(subject, differences.join("; ")));
            } else if let Err(error) = verify_declaration(&admin, declaration) {
                let Some(amqp_error) = error.amqp_error() else { return Err(error.into()) };
                match amqp_error.code {
                    AmqpError::NOT_FOUND => diff.drift.push(Drift::Missing(subject)),
                    AmqpError::ACCESS_REFUSED if actual.is_some() => {}
                    AmqpError::ACCESS_REFUSED => return Err(error.into()),
                    _ => diff.drift.push(Drift::Different(subject, amqp_error.to_string())),
                }
            }
        }
        match &self.management {
            Some(client) => diff.drift.extend(diff_bindings(client, &vhost, topology)?),
            None => {
                diff.partial = topology
                    .declarations
                    .iter()
                    .any(|declaration| get_destination(declaration).is_none())
            }
        }
        diff.drift.extend(actual_objects.into_keys().map(Drift::Unlisted));
        Ok(diff)
    }
}

/// Returns `topology` as a service declares it on RabbitMQ `version`.
fn adapt_to_version(topology: &Topology, version: ServerVersion) -> Topology {
    let adapt = |declaration| match declaration {
        Declaration::Queue(spec) => Declaration::Queue(spec.adapt_to_version(version)),
        declaration => declaration,
    };
    topology.declarations.iter().cloned().map(adapt).collect()
}

fn build_settings(mut arguments: Settings, kind: Option<&str>, durable: bool) -> Settings {
    let declared = arguments.remove("x-queue-type");
    arguments.extend(kind.map(Value::from).or(declared).map(|kind| ("type".into(), kind)));
    arguments.insert("durable".into(), durable.into());
    arguments
}

fn list_actual_settings(
    client: &ManagementClient,
    vhost: &str,
) -> Result<BTreeMap<String, Settings>, ToolError> {
    let queues = client.queues(vhost)?.into_iter().map(|queue| {
        (
            Destination::Queue(queue.name.into()),
            build_settings(queue.arguments, Some(&queue.kind), queue.durable),
        )
    });
    let exchanges = client.exchanges(vhost)?.into_iter();
    let exchanges = exchanges
        .filter(|exchange| !exchange.name.is_empty() && !exchange.name.starts_with("amq."))
        .map(|exchange| {
            (
                Destination::Exchange(exchange.name.into()),
                build_settings(exchange.arguments, Some(&exchange.kind), exchange.durable),
            )
        });
    Ok(queues
        .chain(exchanges)
        .map(|(destination, settings)| (describe_destination(&destination), settings))
        .collect())
}

fn get_expected_settings(declaration: &Declaration) -> Result<Option<Settings>, ToolError> {
    let (arguments, kind, durable) = match declaration {
        Declaration::Queue(spec) => (&spec.arguments, None, spec.durable),
        Declaration::Exchange(spec) => (&spec.arguments, Some(spec.kind.as_str()), spec.durable),
        _ => return Ok(None),
    };
    Ok(Some(build_settings(arguments_to_json(arguments)?, kind, durable)))
}

fn compare_settings(expected: &Settings, actual: &Settings) -> Vec<String> {
    // A queue declared without a type has the virtual host's default type.
    let names: BTreeSet<_> =
        expected.keys().chain(actual.keys().filter(|name| *name != "type")).collect();
    let format_value = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
    let describe_difference = |name: &String| {
        let expected = expected.get(name);
        let actual = actual.get(name);
        (expected != actual).then(|| {
            format!("{name} is {}, and should be {}", format_value(actual), format_value(expected))
        })
    };
    names.into_iter().filter_map(describe_difference).collect()
}

fn diff_bindings(
    client: &ManagementClient,
    vhost: &str,
    topology: &Topology,
) -> Result<Vec<Drift>, ToolError> {
    let declarations = || topology.declarations.iter();
    let expected: BTreeSet<_> = declarations()
        .filter(|declaration| get_destination(declaration).is_none())
        .map(describe)
        .collect();
    // An object that the topology only requires to exist may have other services' bindings.
    let owned = declarations().filter(|declaration| {
        matches!(declaration, Declaration::Queue(_) | Declaration::Exchange(_))
    });
    let owned: BTreeSet<_> = owned.map(describe).collect();
    let mut actual_objects = BTreeMap::new();
    for mut binding in
        client.bindings(vhost)?.into_iter().filter(|binding| !binding.source.is_empty())
    {
        // The management API reports a void value as "undefined".
        for value in binding.arguments.values_mut().filter(|value| *value == "undefined") {
            *value = Value::Null;
        }
        let destination = match binding.destination_type.as_str() {
            "queue" => Destination::Queue(binding.destination.into()),
            _ => Destination::Exchange(binding.destination.into()),
        };
        let describe_with_key =
            |key| describe_binding(&binding.source, &destination, key, &binding.arguments);
        let mut subject = describe_with_key(&binding.routing_key);
        // `rabbitmqctl` imports a binding without a `routing_key` with the key "undefined".
        if binding.routing_key == "undefined"
            && !expected.contains(&subject)
            && ignores_routing_key(topology, &binding.source)
        {
            subject = describe_with_key("");
        }
        actual_objects.insert(subject, owned.contains(&describe_destination(&destination)));
    }
    let missing = expected.iter().filter(|subject| !actual_objects.contains_key(*subject)).cloned();
    let extra =
        actual_objects.iter().filter(|(subject, owned)| **owned && !expected.contains(*subject));
    Ok(missing
        .map(Drift::Missing)
        .chain(extra.map(|(subject, _)| Drift::Extra(subject.clone())))
        .collect())
}

/// Returns whether `exchange` is a fanout or headers exchange.
fn ignores_routing_key(topology: &Topology, exchange: &str) -> bool {
    let is_fanout_or_headers = |declaration: &Declaration| {
        matches!(declaration, Declaration::Exchange(spec)
            if spec.name == exchange && matches!(spec.kind, ExchangeKind::Fanout | ExchangeKind::Headers))
    };
    matches!(exchange, "amq.fanout" | "amq.headers" | "amq.match")
        || topology.declarations.iter().any(is_fanout_or_headers)
}
