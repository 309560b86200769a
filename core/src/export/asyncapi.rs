//! Exports a topology as an AsyncAPI document.

use super::ExportError;
use crate::{
    BindingSpec, Contract, Declaration, Destination, ExchangeKind, ExchangeSpec, QueueSpec,
    RpcContract, Topology, contract::format_message_type, topology::TopicPattern,
};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

const BINDING_VERSION: &str = "0.3.0";

/// Exports a topology as an AsyncAPI 3 document.
///
/// Each queue is a channel, and so is each binding to a queue. A queue with a handler has a
/// `receive` operation. Payload types are named here, so that handlers need no `JsonSchema` bound.
#[derive(Debug)]
#[must_use]
pub struct AsyncApi<'a> {
    topology: &'a Topology,
    info: Value,
    schemas: SchemaGenerator,
    payloads: BTreeMap<String, Vec<Value>>,
    published_messages: Vec<(String, String, Value)>,
    received_contracts: Vec<ContractMessage>,
    sent_contracts: Vec<ContractMessage>,
}

/// The AsyncAPI message of a [`Contract`], and where it is published.
#[derive(Debug)]
struct ContractMessage {
    name: &'static str,
    exchange: &'static str,
    routing_key: &'static str,
    message: Value,
    response: Option<Value>,
}

impl ContractMessage {
    fn matches_binding(&self, binding: &BindingSpec) -> bool {
        binding.source == self.exchange
            && TopicPattern::new(&binding.routing_key).capture(self.routing_key).is_some()
    }

    fn is_routed_to(&self, queue: &str, topology: &Topology) -> bool {
        let destination = Destination::Queue(queue.into());
        self.exchange.is_empty() && self.routing_key == queue
            || topology.declarations.iter().any(|declaration| {
                matches!(declaration, Declaration::Binding(binding)
                    if binding.destination == destination && self.matches_binding(binding))
            })
    }
}

impl<'a> AsyncApi<'a> {
    /// Creates a document for the service `title` at `version`.
    pub fn new(topology: &'a Topology, title: &str, version: &str) -> Self {
        // AsyncAPI's own schema format extends draft 7.
        let settings = SchemaSettings::draft07()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self {
            topology,
            info: json!({ "title": title, "version": version }),
            schemas: settings.into_generator(),
            payloads: BTreeMap::new(),
            published_messages: Vec::new(),
            received_contracts: Vec::new(),
            sent_contracts: Vec::new(),
        }
    }

    /// Documents `T` as a JSON payload of `queue`. Call it once for each payload type.
    pub fn payload<T: JsonSchema>(mut self, queue: &str) -> Self {
        let message = self.describe_message::<T>();
        self.payloads.entry(queue.into()).or_default().push(message);
        self
    }

    /// Documents that the service publishes `T` as JSON to `exchange` with `routing_key`.
    pub fn sends<T: JsonSchema>(mut self, exchange: &str, routing_key: &str) -> Self {
        let message = self.describe_message::<T>();
        self.published_messages.push((exchange.into(), routing_key.into(), message));
        self
    }

    /// Documents the contract `T` on each queue that is bound to it.
    pub fn receives_event<T: Contract + JsonSchema>(mut self) -> Self {
        let contract = self.describe_contract::<T>();
        self.received_contracts.push(contract);
        self
    }

    /// Like [`receives_event`](Self::receives_event), and also documents the response.
    pub fn serves<T: RpcContract<Response: JsonSchema> + JsonSchema>(mut self) -> Self {
        let response = Some(self.describe_message::<T::Response>());
        let contract = ContractMessage { response, ..self.describe_contract::<T>() };
        self.received_contracts.push(contract);
        self
    }

    /// Documents that the service publishes the contract `T`. The router need not declare its
    /// exchange.
    pub fn sends_event<T: Contract + JsonSchema>(mut self) -> Self {
        let contract = self.describe_contract::<T>();
        self.sent_contracts.push(contract);
        self
    }

    fn describe_contract<T: Contract + JsonSchema>(&mut self) -> ContractMessage {
        let mut message = self.describe_message::<T>();
        let message_type = format_message_type::<T>();
        message["name"] = T::NAME.into();
        message["x-version"] = T::VERSION.into();
        message["bindings"] = json!({
            "amqp": { "messageType": message_type.to_str(), "bindingVersion": BINDING_VERSION },
        });
        ContractMessage {
            name: T::NAME,
            exchange: T::EXCHANGE,
            routing_key: T::ROUTING_KEY,
            message,
            response: None,
        }
    }

    fn describe_message<T: JsonSchema>(&mut self) -> Value {
        let payload = self.schemas.subschema_for::<T>();
        json!({ "name": T::schema_name(), "contentType": "application/json", "payload": payload })
    }

    /// Serializes the document as JSON.
    pub fn to_json(mut self) -> Result<String, ExportError> {
        let mut channels = Map::new();
        let mut operations = Map::new();
        let mut unmatched_payloads = self.payloads.clone();
        for declaration in &self.topology.declarations {
            let (name, queue) = match declaration {
                Declaration::Queue(spec) => (&spec.name, describe_queue(spec)),
                Declaration::DeadLetterQueue(name) => {
                    (name, describe_queue(&QueueSpec::for_dead_letters(name.clone(), 0)))
                }
                Declaration::ExistingQueue(name) => (name, json!({ "name": name.as_str() })),
                Declaration::Binding(
                    binding @ BindingSpec {
                        source,
                        destination: Destination::Queue(queue),
                        routing_key,
                        ..
                    },
                ) => {
                    let messages =
                        self.list_messages(queue, |contract| contract.matches_binding(binding));
                    let mut channel = build_routing_key_channel(
                        self.find_exchange(source)?,
                        routing_key,
                        &messages,
                    );
                    channel["description"] = format!("Routed to the queue {queue}.").into();
                    insert_unique(
                        &mut channels,
                        &format!("{source}.{routing_key}.{queue}"),
                        channel,
                    );
                    continue;
                }
                _ => continue,
            };
            unmatched_payloads.remove(name.as_str());
            let amqp = json!({ "is": "queue", "queue": queue, "bindingVersion": BINDING_VERSION });
            let messages =
                self.list_messages(name, |contract| contract.is_routed_to(name, self.topology));
            let id = insert_unique(&mut channels, name, build_channel(name, amqp, &messages));
            if self.topology.consumed.contains(name) {
                insert_unique(
                    &mut operations,
                    &format!("receive.{id}"),
                    build_operation("receive", &id),
                );
            }
        }
        if let Some((queue, _)) = unmatched_payloads.pop_first() {
            return Err(ExportError::NoSuchQueue(queue));
        }
        for contract in &self.received_contracts {
            let mut consumed_queues = self.topology.consumed.iter();
            if !consumed_queues.any(|queue| contract.is_routed_to(queue, self.topology)) {
                return Err(ExportError::NoSubscription(contract.name.into()));
            }
            let Some(response) = &contract.response else { continue };
            let request_id = self.insert_contract_channel(&mut channels, contract);
            // The reply's address is the request's `reply_to`, so its channel has none.
            let reply_channel = json!({ "address": null, "messages": { "response": response } });
            let reply_id =
                insert_unique(&mut channels, &format!("{request_id}.reply"), reply_channel);
            let mut operation = build_operation("receive", &request_id);
            operation["reply"] = json!({ "channel": { "$ref": format!("#/channels/{reply_id}") } });
            insert_unique(&mut operations, &format!("serve.{request_id}"), operation);
        }
        for (exchange, key, message) in &self.published_messages {
            let messages = std::slice::from_ref(message);
            let channel = build_routing_key_channel(self.find_exchange(exchange)?, key, messages);
            let id = insert_unique(&mut channels, &format!("{exchange}.{key}"), channel);
            insert_unique(&mut operations, &format!("send.{id}"), build_operation("send", &id));
        }
        for contract in &self.sent_contracts {
            let id = self.insert_contract_channel(&mut channels, contract);
            insert_unique(&mut operations, &format!("send.{id}"), build_operation("send", &id));
        }
        let document = json!({
            "asyncapi": "3.0.0",
            "info": self.info,
            "channels": channels,
            "operations": operations,
            "components": { "schemas": self.schemas.take_definitions(true) },
        });
        Ok(format!("{document:#}\n"))
    }

    /// Returns the payloads of `queue`, and the received contracts that satisfy `filter`.
    fn list_messages(&self, queue: &str, filter: impl Fn(&ContractMessage) -> bool) -> Vec<Value> {
        let contracts = self.received_contracts.iter().filter(|contract| filter(contract));
        let payloads = self.payloads.get(queue).into_iter().flatten();
        payloads.chain(contracts.map(|contract| &contract.message)).cloned().collect()
    }

    /// Inserts the channel that `contract` is published to, and returns its key.
    fn insert_contract_channel(
        &self,
        channels: &mut Map<String, Value>,
        contract: &ContractMessage,
    ) -> String {
        let ContractMessage { name, exchange, routing_key, message, .. } = contract;
        let exchange = self.find_exchange(exchange).unwrap_or_else(|_| json!({ "name": exchange }));
        let channel =
            build_routing_key_channel(exchange, routing_key, std::slice::from_ref(message));
        insert_unique(channels, name, channel)
    }

    /// Returns the description of `exchange`, which the topology must have.
    fn find_exchange(&self, exchange: &str) -> Result<Value, ExportError> {
        let mut declarations = self.topology.declarations.iter();
        let description = declarations.find_map(|declaration| match declaration {
            Declaration::Exchange(spec) if spec.name == exchange => Some(describe_exchange(spec)),
            Declaration::ExistingExchange(name) if name == exchange => {
                Some(json!({ "name": exchange }))
            }
            _ => None,
        });
        description
            .or_else(|| exchange.is_empty().then(|| json!({ "name": "", "type": "default" })))
            .ok_or_else(|| ExportError::NoSuchExchange(exchange.into()))
    }
}

fn build_routing_key_channel(exchange: Value, key: &str, messages: &[Value]) -> Value {
    let amqp =
        json!({ "is": "routingKey", "exchange": exchange, "bindingVersion": BINDING_VERSION });
    build_channel(key, amqp, messages)
}

fn describe_exchange(spec: &ExchangeSpec) -> Value {
    // AsyncAPI allows only the built-in types in `type`.
    let type_key = if matches!(spec.kind, ExchangeKind::Plugin(_)) { "x-type" } else { "type" };
    json!({
        "name": spec.name.as_str(),
        type_key: spec.kind.as_str(),
        "durable": spec.durable,
        "autoDelete": spec.auto_delete,
    })
}

fn describe_queue(spec: &QueueSpec) -> Value {
    json!({
        "name": spec.name.as_str(),
        "durable": spec.durable,
        "exclusive": spec.exclusive,
        "autoDelete": spec.auto_delete,
    })
}

fn build_channel(address: &str, amqp: Value, messages: &[Value]) -> Value {
    let mut messages_by_name = Map::new();
    for message in messages {
        insert_unique(
            &mut messages_by_name,
            message["name"].as_str().unwrap_or_default(),
            message.clone(),
        );
    }
    json!({ "address": address, "messages": messages_by_name, "bindings": { "amqp": amqp } })
}

fn build_operation(action: &str, channel: &str) -> Value {
    json!({ "action": action, "channel": { "$ref": format!("#/channels/{channel}") } })
}

/// Inserts `value` under a unique key derived from `name`, and returns the key. The key needs no
/// escaping in a `$ref`.
fn insert_unique(map: &mut Map<String, Value>, name: &str, value: Value) -> String {
    let base = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let mut key = base.clone();
    let mut number = 1;
    while map.contains_key(&key) {
        number += 1;
        key = format!("{base}_{number}");
    }
    map.insert(key.clone(), value);
    key
}
