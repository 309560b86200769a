//! Declares, checks, binds, purges and deletes queues and exchanges.

use super::{
    AdminClient,
    error_context::ErrorContext,
    validation::{validate_binding, validate_exchange, validate_name, validate_queue},
};
use crate::{
    AdminError, AdminErrorKind, BindingSpec, Declaration, Destination, ExchangeSpec, QueueSpec,
    Topology,
    protocol::{Method, MethodResponse},
};
use smol_str::SmolStr;
use std::collections::BTreeSet;

#[expect(missing_docs, reason = "`Admin` documents each operation")]
impl AdminClient {
    pub async fn declare_queue(&self, spec: QueueSpec) -> Result<SmolStr, AdminError> {
        let context = ErrorContext::for_queue("queue.declare", &spec.name);
        let validation = validate_queue(&spec);
        let requested_name = spec.name.clone();
        let method = Method::DeclareQueue(spec.adapt_to_version(self.server_version()));
        Ok(match self.invoke_if_valid(context, validation, method).await? {
            MethodResponse::QueueDeclared { name, .. } => name,
            _ => requested_name,
        })
    }

    pub async fn declare_exchange(&self, spec: ExchangeSpec) -> Result<(), AdminError> {
        let context = ErrorContext::for_exchange("exchange.declare", &spec.name);
        let validation = validate_exchange(&spec);
        self.invoke_if_valid(context, validation, Method::DeclareExchange(spec)).await.map(drop)
    }

    pub async fn bind(&self, spec: BindingSpec) -> Result<(), AdminError> {
        let validation = validate_binding(&spec);
        let method = Method::Bind(spec.clone());
        let context = ErrorContext::new(method.name(), Declaration::Binding(spec));
        self.invoke_if_valid(context, validation, method).await.map(drop)
    }

    pub async fn check_queue(&self, queue: &str) -> Result<(), AdminError> {
        let context = ErrorContext::for_queue("passive queue.declare", queue);
        let method = Method::DeclareQueuePassive(queue.into());
        self.invoke_if_valid(context, validate_name(queue), method).await.map(drop)
    }

    pub async fn check_exchange(&self, exchange: &str) -> Result<(), AdminError> {
        // The default exchange always exists, and the broker rejects any method that names it.
        if exchange.is_empty() {
            return Ok(());
        }
        let context = ErrorContext::for_exchange("passive exchange.declare", exchange);
        let method = Method::DeclareExchangePassive(exchange.into());
        self.invoke_if_valid(context, validate_name(exchange), method).await.map(drop)
    }

    pub async fn purge_queue(&self, queue: &str) -> Result<u32, AdminError> {
        let context = ErrorContext::for_queue("queue.purge", queue);
        let method = Method::PurgeQueue(queue.into());
        self.invoke_if_valid(context, validate_name(queue), method).await.map(get_message_count)
    }

    pub async fn delete_queue(&self, queue: &str) -> Result<u32, AdminError> {
        let context = ErrorContext::for_queue("queue.delete", queue);
        let method = Method::DeleteQueue(queue.into());
        self.invoke_if_valid(context, validate_name(queue), method).await.map(get_message_count)
    }

    pub async fn delete_exchange(&self, exchange: &str) -> Result<(), AdminError> {
        let context = ErrorContext::for_exchange("exchange.delete", exchange);
        let method = Method::DeleteExchange(exchange.into());
        self.invoke_if_valid(context, validate_name(exchange), method).await.map(drop)
    }

    pub async fn declare_topology(&self, topology: &Topology) -> Result<(), AdminError> {
        let mut exclusive_queues = BTreeSet::new();
        for declaration in topology.declarations.iter().cloned() {
            match declaration {
                // Declaring it on this connection would lock out the service that consumes it.
                Declaration::Queue(spec) if spec.exclusive => {
                    exclusive_queues.insert(spec.name);
                }
                Declaration::Binding(BindingSpec {
                    destination: Destination::Queue(queue),
                    ..
                }) if exclusive_queues.contains(&queue) => {}
                Declaration::Queue(spec) => self.declare_queue(spec).await.map(drop)?,
                Declaration::Exchange(spec) => self.declare_exchange(spec).await?,
                Declaration::Binding(spec) => self.bind(spec).await?,
                Declaration::ExistingQueue(queue) => self.check_queue(&queue).await?,
                Declaration::ExistingExchange(exchange) => self.check_exchange(&exchange).await?,
                Declaration::DeadLetterQueue(queue) => self.ensure_dead_letter_queue(queue).await?,
            }
        }
        Ok(())
    }

    /// Declares the dead-letter queue `queue`, or accepts an existing one with any arguments.
    async fn ensure_dead_letter_queue(&self, queue: SmolStr) -> Result<(), AdminError> {
        let spec = QueueSpec::for_dead_letters(queue.clone(), self.server_version().major);
        match self.declare_queue(spec).await {
            Err(declare_error) if declare_error.amqp_error().is_some() => {
                let result = self.check_queue(&queue).await;
                result.map_err(|error| if error.is_not_found() { declare_error } else { error })
            }
            result => result.map(drop),
        }
    }

    async fn invoke_if_valid(
        &self,
        context: ErrorContext,
        validation: Result<(), AdminErrorKind>,
        method: Method,
    ) -> Result<MethodResponse, AdminError> {
        let operation = async {
            validation?;
            Ok(self.invoke(method).await?.response)
        };
        context.wrap(operation).await
    }
}

fn get_message_count(response: MethodResponse) -> u32 {
    match response {
        MethodResponse::MessageCount(count) => count,
        _ => 0,
    }
}
