//! Compares a definitions file with a live broker, and applies it.

mod apply;
mod diff;

pub use apply::Applied;
pub use diff::{Diff, Drift};

use crate::{Tool, ToolError, lines};
use rabbitkit_sync::{
    Declaration, Destination, Topology,
    export::{Definitions, arguments_to_json},
};
use serde_json::{Map, Value, json};
use std::io::Read;

const MAX_FILE_SIZE: u64 = 64 << 20;

impl Tool {
    /// Reads a definitions file of up to 64 MiB, for this tool's virtual host.
    pub fn read_definitions(&self, input: impl Read) -> Result<Topology, ToolError> {
        Ok(Definitions::read(&lines::read_text(input, MAX_FILE_SIZE)?, &self.vhost())?)
    }
}

/// Describes `declaration`. A binding's description includes its routing key and arguments.
pub fn describe(declaration: &Declaration) -> String {
    let Declaration::Binding(binding) = declaration else { return declaration.to_string() };
    let arguments = arguments_to_json(&binding.arguments).unwrap_or_default();
    describe_binding(&binding.source, &binding.destination, &binding.routing_key, &arguments)
}

fn describe_binding(
    source: &str,
    destination: &Destination,
    routing_key: &str,
    arguments: &Map<String, Value>,
) -> String {
    let arguments =
        if arguments.is_empty() { String::new() } else { format!(" and {}", json!(arguments)) };
    format!(
        "binding {source:?} -> {} with key {routing_key:?}{arguments}",
        describe_destination(destination)
    )
}

fn describe_destination(destination: &Destination) -> String {
    match destination {
        Destination::Queue(name) => format!("queue {name:?}"),
        Destination::Exchange(name) => format!("exchange {name:?}"),
    }
}
