//! Constructors for declarations, methods and messages.

use rabbitkit_core::{
    BindingSpec, Destination, ExchangeKind, ExchangeSpec, Headers, Properties, QueueSpec,
    driver::{Method, Publication},
};

pub fn create_queue_spec(name: &str, queue_type: &str, arguments: Headers) -> QueueSpec {
    let arguments = arguments.with("x-queue-type", queue_type);
    QueueSpec { name: name.into(), durable: true, exclusive: false, auto_delete: false, arguments }
}

pub fn create_exchange_spec(name: &str, kind: ExchangeKind) -> ExchangeSpec {
    let name = name.into();
    let arguments = Headers::new();
    ExchangeSpec { name, kind, durable: true, auto_delete: false, internal: false, arguments }
}

pub fn create_bind_method(
    source: &str,
    destination: Destination,
    key: &str,
    arguments: Headers,
) -> Method {
    Method::Bind(BindingSpec {
        source: source.into(),
        destination,
        routing_key: key.into(),
        arguments,
    })
}

pub fn create_consume_method(queue: &str, arguments: Headers) -> Method {
    Method::Consume { queue: queue.into(), arguments, auto_ack: false }
}

pub fn create_dlx_arguments(queue: &str) -> Headers {
    Headers::new().with("x-dead-letter-exchange", "").with("x-dead-letter-routing-key", queue)
}

pub fn create_publication(
    exchange: &str,
    key: &str,
    body: &str,
    edit: impl FnOnce(&mut Properties),
) -> Publication {
    let mut properties = Properties::default();
    edit(&mut properties);
    Publication {
        exchange: exchange.into(),
        routing_key: key.into(),
        properties: properties.encode().unwrap(),
        body: body.to_owned().into(),
        mandatory: true,
    }
}
