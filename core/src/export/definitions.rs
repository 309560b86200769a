//! Writes and reads RabbitMQ's definitions format.

use super::{
    ExportError, Permissions,
    arguments::{arguments_from_json, arguments_to_json, deserialize_arguments},
    exchange_type::parse_exchange_type,
};
use crate::{BindingSpec, Declaration, Destination, ExchangeSpec, QueueSpec, ShortStr, Topology};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

/// Exports a topology as the `definitions.json` that `rabbitmqctl import_definitions` and
/// `rabbitkit topology` read.
///
/// Exclusive queues and their bindings are omitted, because they belong to a connection. A
/// [`present`](crate::HeaderMatch::present) condition is written as `null`, which
/// `rabbitkit topology` accepts and `rabbitmqctl` rejects.
#[doc(alias("definitions.json", "import_definitions"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct Definitions<'a> {
    topology: &'a Topology,
    vhost: &'a str,
    major_version: u32,
    permissions: Vec<(&'a str, &'a Permissions)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct DefinitionsFile {
    exchanges: Option<Vec<ExchangeEntry>>,
    queues: Option<Vec<QueueEntry>>,
    bindings: Option<Vec<BindingEntry>>,
    rabbitkit: RabbitkitExtension,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// The declarations that RabbitMQ's format cannot express. RabbitMQ ignores this section.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RabbitkitExtension {
    dead_letter_queues: BTreeSet<String>,
    existing_exchanges: Vec<String>,
    existing_queues: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct ExchangeEntry {
    name: String,
    vhost: Option<String>,
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(default = "get_default_durable")]
    durable: bool,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    internal: bool,
    #[serde(default, deserialize_with = "deserialize_arguments")]
    arguments: Map<String, Value>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct QueueEntry {
    name: String,
    vhost: Option<String>,
    #[serde(rename = "type", skip_serializing)]
    kind: Option<String>,
    #[serde(default = "get_default_durable")]
    durable: bool,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default, deserialize_with = "deserialize_arguments")]
    arguments: Map<String, Value>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct BindingEntry {
    source: String,
    vhost: Option<String>,
    destination: String,
    destination_type: DestinationType,
    #[serde(default)]
    routing_key: String,
    #[serde(default, deserialize_with = "deserialize_arguments")]
    arguments: Map<String, Value>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DestinationType {
    Queue,
    Exchange,
}

fn get_default_durable() -> bool {
    true
}

impl<'a> Definitions<'a> {
    /// Creates definitions for the virtual host `/` on RabbitMQ 4.
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, vhost: "/", major_version: 4, permissions: Vec::new() }
    }

    /// Sets the virtual host that `rabbitmqctl` imports into.
    pub fn vhost(mut self, vhost: &'a str) -> Self {
        self.vhost = vhost;
        self
    }

    /// Sets the major version of the target broker. Set it for RabbitMQ 3, where version 4's
    /// dead-letter queue arguments would drop a message at its first requeue.
    pub fn for_rabbitmq(mut self, major_version: u32) -> Self {
        self.major_version = major_version;
        self
    }

    /// Also grants `permissions` to `user`, who must exist when the file is imported. They replace
    /// that user's permissions in the virtual host. `rabbitkit topology` ignores them.
    pub fn grant(mut self, user: &'a str, permissions: &'a Permissions) -> Self {
        self.permissions.push((user, permissions));
        self
    }

    /// Serializes the definitions as JSON.
    pub fn to_json(&self) -> Result<String, ExportError> {
        let mut exchanges = Vec::new();
        let mut queues = Vec::new();
        let mut bindings = Vec::new();
        let mut extension = RabbitkitExtension::default();
        let mut exclusive_queues = BTreeSet::new();
        let vhost = || Some(self.vhost.to_owned());
        let build_queue_entry = |spec: &QueueSpec| {
            arguments_to_json(&spec.arguments).map(|arguments| QueueEntry {
                name: spec.name.to_string(),
                vhost: vhost(),
                kind: None,
                durable: spec.durable,
                auto_delete: spec.auto_delete,
                arguments,
                other: Map::new(),
            })
        };
        for declaration in &self.topology.declarations {
            match declaration {
                Declaration::Exchange(spec) => exchanges.push(ExchangeEntry {
                    name: spec.name.to_string(),
                    vhost: vhost(),
                    kind: spec.kind.as_str().into(),
                    durable: spec.durable,
                    auto_delete: spec.auto_delete,
                    internal: spec.internal,
                    arguments: arguments_to_json(&spec.arguments)?,
                    other: Map::new(),
                }),
                Declaration::ExistingExchange(name) => {
                    extension.existing_exchanges.push(name.to_string())
                }
                Declaration::ExistingQueue(name) => {
                    extension.existing_queues.push(name.to_string())
                }
                Declaration::Queue(spec) if spec.exclusive => exclusive_queues.extend([&spec.name]),
                Declaration::Queue(spec) => queues.push(build_queue_entry(spec)?),
                Declaration::DeadLetterQueue(name) => {
                    extension.dead_letter_queues.insert(name.to_string());
                    let spec = QueueSpec::for_dead_letters(name.clone(), self.major_version);
                    queues.push(build_queue_entry(&spec)?);
                }
                Declaration::Binding(spec) => {
                    let (destination, destination_type) = match &spec.destination {
                        Destination::Queue(name) if exclusive_queues.contains(name) => continue,
                        Destination::Queue(name) => (name, DestinationType::Queue),
                        Destination::Exchange(name) => (name, DestinationType::Exchange),
                    };
                    bindings.push(BindingEntry {
                        source: spec.source.to_string(),
                        vhost: vhost(),
                        destination: destination.to_string(),
                        destination_type,
                        routing_key: spec.routing_key.to_string(),
                        arguments: arguments_to_json(&spec.arguments)?,
                        other: Map::new(),
                    });
                }
            }
        }
        let mut other = Map::new();
        if !self.permissions.is_empty() {
            let entries = self.permissions.iter().map(|(user, permissions)| {
                json!({
                    "user": user,
                    "vhost": self.vhost,
                    "configure": permissions.configure_pattern(),
                    "write": permissions.write_pattern(),
                    "read": permissions.read_pattern(),
                })
            });
            other.insert("permissions".into(), entries.collect());
        }
        let file = DefinitionsFile {
            exchanges: Some(exchanges),
            queues: Some(queues),
            bindings: Some(bindings),
            rabbitkit: extension,
            other,
        };
        serde_json::to_string_pretty(&file).map(|text| text + "\n").map_err(create_malformed_error)
    }

    /// Parses the exchanges, queues and bindings of a definitions file from any tool. If the file
    /// contains several virtual hosts, only the entries of `vhost` are returned.
    ///
    /// As with `rabbitmqctl`, `durable` defaults to true, `arguments` and `routing_key` may be
    /// missing, and a queue whose name starts with `amq.` is skipped.
    pub fn read(json: &str, vhost: &str) -> Result<Topology, ExportError> {
        let file: DefinitionsFile = serde_json::from_str(json).map_err(create_malformed_error)?;
        file.check_sections()?;
        let exchanges = file.exchanges.unwrap_or_default();
        let mut queues = file.queues.unwrap_or_default();
        queues.retain(|entry| !entry.name.starts_with("amq."));
        let bindings = file.bindings.unwrap_or_default();
        let vhosts: BTreeSet<_> = (exchanges.iter().map(|entry| entry.vhost.clone()))
            .chain(queues.iter().map(|entry| entry.vhost.clone()))
            .chain(bindings.iter().map(|entry| entry.vhost.clone()))
            .flatten()
            .collect();
        if vhosts.len() > 1 && !vhosts.contains(vhost) {
            let problem =
                format_args!("the file contains the virtual hosts {vhosts:?}, but not {vhost:?}");
            return Err(create_malformed_error(problem));
        }
        let is_selected = |entry_vhost: &Option<String>| {
            vhosts.len() < 2 || entry_vhost.as_ref().is_none_or(|v| v == vhost)
        };
        let extension = file.rabbitkit;
        let declarations = (extension.existing_exchanges.into_iter())
            .map(|name| validate_name(name).map(Declaration::ExistingExchange))
            .chain(
                exchanges
                    .into_iter()
                    .filter(|e| is_selected(&e.vhost))
                    .map(ExchangeEntry::into_declaration),
            )
            .chain(
                extension
                    .existing_queues
                    .into_iter()
                    .map(|q| validate_name(q).map(Declaration::ExistingQueue)),
            )
            .chain(queues.into_iter().filter(|q| is_selected(&q.vhost)).map(|entry| {
                if extension.dead_letter_queues.contains(&entry.name) {
                    validate_name(entry.name).map(Declaration::DeadLetterQueue)
                } else {
                    entry.into_declaration()
                }
            }))
            .chain(
                bindings
                    .into_iter()
                    .filter(|b| is_selected(&b.vhost))
                    .map(BindingEntry::into_declaration),
            );
        Ok(Topology { declarations: declarations.collect::<Result<_, _>>()?, consumed: Vec::new() })
    }
}

impl DefinitionsFile {
    /// Rejects a file with a misspelt section or with no known section. Unknown sections are
    /// ignored, because RabbitMQ's exports have many, so such a file would parse as an empty
    /// topology.
    fn check_sections(&self) -> Result<(), ExportError> {
        let sections = ["exchanges", "queues", "bindings"];
        check_spelling(&self.other, &sections)?;
        if self.exchanges.is_none() && self.queues.is_none() && self.bindings.is_none() {
            return Err(create_malformed_error(format_args!(
                "the file has none of the sections {sections:?}"
            )));
        }
        Ok(())
    }
}

impl ExchangeEntry {
    fn into_declaration(self) -> Result<Declaration, ExportError> {
        check_spelling(&self.other, ENTRY_KEYS)?;
        let Self { name, kind, durable, auto_delete, internal, arguments, .. } = self;
        if name.is_empty() || name.starts_with("amq.") {
            return validate_name(name).map(Declaration::ExistingExchange);
        }
        if kind.is_empty() {
            return Err(create_malformed_error(format_args!("exchange {name:?} has no `type`")));
        }
        let kind = parse_exchange_type(&validate_name(kind)?)?;
        let name = validate_name(name)?;
        let arguments = read_arguments(arguments)?;
        Ok(Declaration::Exchange(ExchangeSpec {
            name,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
        }))
    }
}

impl QueueEntry {
    fn into_declaration(self) -> Result<Declaration, ExportError> {
        check_spelling(&self.other, ENTRY_KEYS)?;
        let Self { name, kind, durable, auto_delete, mut arguments, .. } = self;
        if name.is_empty() {
            return Err(create_malformed_error("a queue has an empty name"));
        }
        if let Some(kind) = kind {
            arguments.entry("x-queue-type").or_insert(kind.into());
        }
        let name = validate_name(name)?;
        let arguments = read_arguments(arguments)?;
        Ok(Declaration::Queue(QueueSpec {
            name,
            durable,
            exclusive: false,
            auto_delete,
            arguments,
        }))
    }
}

impl BindingEntry {
    fn into_declaration(self) -> Result<Declaration, ExportError> {
        check_spelling(&self.other, ENTRY_KEYS)?;
        let destination = validate_name(self.destination)?;
        Ok(Declaration::Binding(BindingSpec {
            source: validate_name(self.source)?,
            destination: match self.destination_type {
                DestinationType::Queue => Destination::Queue(destination),
                DestinationType::Exchange => Destination::Exchange(destination),
            },
            routing_key: validate_name(self.routing_key)?,
            arguments: read_arguments(self.arguments)?,
        }))
    }
}

/// The optional keys of exchanges, queues and bindings.
const ENTRY_KEYS: &[&str] =
    &["arguments", "auto_delete", "durable", "internal", "routing_key", "type", "vhost"];

/// Rejects an unknown key that differs from one of `known_keys` only in letter case, spaces or
/// separators, because ignoring it would silently select a default.
fn check_spelling(unknown: &Map<String, Value>, known_keys: &[&str]) -> Result<(), ExportError> {
    let normalize = |key: &str| key.trim().to_lowercase().replace(['_', '-', ' '], "");
    for key in unknown.keys() {
        let is_misspelling = |known: &&&str| **known != key && normalize(known) == normalize(key);
        if let Some(known) = known_keys.iter().find(is_misspelling) {
            return Err(create_malformed_error(format_args!(
                "write {key:?} in lower case, as {known:?}"
            )));
        }
    }
    Ok(())
}

/// Converts `arguments`, rejecting any that a field table cannot encode, such as an overlong name.
fn read_arguments(arguments: Map<String, Value>) -> Result<crate::Headers, ExportError> {
    let arguments = arguments_from_json(arguments);
    crate::message::table::encode(&arguments, &mut Vec::new()).map_err(create_malformed_error)?;
    Ok(arguments)
}

fn validate_name(name: String) -> Result<smol_str::SmolStr, ExportError> {
    if name.len() > ShortStr::MAX_LEN || name.contains(['\0', '\r', '\n']) {
        let start = &name[..name.floor_char_boundary(40)];
        let problem = "is over 255 bytes long, or contains a line break or NUL";
        return Err(create_malformed_error(format_args!(
            "the name that starts with {start:?} {problem}"
        )));
    }
    Ok(name.into())
}

fn create_malformed_error(problem: impl ToString) -> ExportError {
    ExportError::Malformed(problem.to_string())
}
