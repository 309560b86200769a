//! Declares, binds, purges and deletes exchanges and queues.

use super::{
    Model, Timer,
    amqp_error::{self, Resource},
    arguments::{Arguments, QUEUE_TYPE, QueueSettings, QueueType},
    backlog::Backlog,
    clients::ConnectionId,
    consistent_hash::{
        CONSISTENT_HASH, HASH_HEADER, HASH_PROPERTY, check_hash_arguments, parse_weight,
    },
    content::REPLY_TO,
    equivalence::{check_arguments, check_field},
    journal::JournalEvent,
    matching::check_header_criteria,
    queue::{Queue, QueueId},
    routing::{ALTERNATE_EXCHANGE, Exchange},
};
use rabbitkit_core::{
    AmqpError, BindingSpec, Destination, ExchangeKind, ExchangeSpec, QueueSpec, SmolStr,
    driver::{Event, MethodResponse},
};
use std::collections::BTreeSet;

/// Removes line breaks from `name`, as RabbitMQ silently does.
fn strip_line_breaks(name: &str) -> SmolStr {
    name.chars().filter(|c| !matches!(c, '\r' | '\n')).collect()
}

fn check_not_reserved(kind: &str, name: &str) -> Result<(), AmqpError> {
    if name.starts_with("amq.") {
        let text = format!("{kind} name '{name}' contains reserved prefix 'amq.*'");
        return Err(amqp_error::access_refused(text));
    }
    Ok(())
}

fn check_not_default(exchange: &str) -> Result<(), AmqpError> {
    if exchange.is_empty() {
        return Err(amqp_error::access_refused("operation not permitted on the default exchange"));
    }
    Ok(())
}

fn check_wildcard_count(binding_key: &str) -> Result<(), AmqpError> {
    let wildcard_count = binding_key.split('.').filter(|word| *word == "#").count();
    if wildcard_count > 2 {
        return Err(amqp_error::precondition_failed(format_args!(
            "Topic binding key '{binding_key}' uses {wildcard_count} '#' wildcards, at most 2 are \
             allowed"
        )));
    }
    Ok(())
}

impl Model {
    pub(super) fn get_exchange(&self, name: &str) -> Result<&Exchange, AmqpError> {
        self.exchanges.get(name).ok_or_else(|| amqp_error::not_found(Resource::Exchange(name)))
    }

    pub(super) fn declare_exchange_passive(&self, name: &str) -> Result<(), AmqpError> {
        check_not_default(name)?;
        self.get_exchange(name).map(drop)
    }

    pub(super) fn declare_exchange(&mut self, mut spec: ExchangeSpec) -> Result<(), AmqpError> {
        if self.missing_exchange_types.contains(spec.kind.as_str()) {
            // RabbitMQ says "invalid" if the type's name exists as an Erlang atom.
            let adjective = if spec.kind == CONSISTENT_HASH { "invalid" } else { "unknown" };
            let text = format!("{adjective} exchange type '{}'", spec.kind);
            return Err(amqp_error::precondition_failed(text));
        }
        spec.name = strip_line_breaks(&spec.name);
        check_not_default(&spec.name)?;
        let resource = Resource::Exchange(&spec.name);
        let arguments = Arguments { table: &spec.arguments, resource };
        let is_consistent_hash = spec.kind == CONSISTENT_HASH;
        arguments.check_allowed(if is_consistent_hash {
            &[ALTERNATE_EXCHANGE, HASH_HEADER, HASH_PROPERTY]
        } else {
            &[ALTERNATE_EXCHANGE]
        })?;
        let Some(Exchange { spec: current, .. }) = self.exchanges.get(&spec.name) else {
            check_not_reserved("exchange", &spec.name)?;
            arguments.parse_string(ALTERNATE_EXCHANGE)?;
            if is_consistent_hash {
                check_hash_arguments(&arguments)?;
            }
            self.exchanges.insert(spec);
            return Ok(());
        };
        check_field(resource, "type", spec.kind.as_str(), current.kind.as_str())?;
        check_field(resource, "durable", spec.durable, current.durable)?;
        check_field(resource, "auto_delete", spec.auto_delete, current.auto_delete)?;
        check_field(resource, "internal", spec.internal, current.internal)?;
        check_arguments(resource, &[ALTERNATE_EXCHANGE], &spec.arguments, &current.arguments)
    }

    pub(super) fn delete_exchange(&mut self, name: &SmolStr) -> Result<(), AmqpError> {
        check_not_default(name)?;
        if name.starts_with("amq.") {
            let text = format!("deletion of system {} not allowed", Resource::Exchange(name));
            return Err(amqp_error::access_refused(text));
        }
        self.exchanges.remove_destination(Destination::Exchange(name.clone()));
        Ok(())
    }

    pub(super) fn bind(
        &mut self,
        connection_id: ConnectionId,
        spec: BindingSpec,
    ) -> Result<(), AmqpError> {
        check_not_default(&spec.source)?;
        let source = self.get_exchange(&spec.source)?;
        match &spec.destination {
            Destination::Queue(name) => {
                _ = self.queues.resolve_for_connection(connection_id, name)?
            }
            Destination::Exchange(name) => self.declare_exchange_passive(name)?,
        }
        if source.spec.kind == ExchangeKind::Headers {
            check_header_criteria(&spec.arguments)?;
        }
        if source.spec.kind == ExchangeKind::Topic && self.version.is_at_least_4_3() {
            check_wildcard_count(&spec.routing_key)?;
        }
        if source.spec.kind == CONSISTENT_HASH {
            parse_weight(&spec.routing_key)?;
        }
        self.exchanges.bind(spec);
        Ok(())
    }

    pub(super) fn declare_queue(
        &mut self,
        connection_id: ConnectionId,
        mut spec: QueueSpec,
    ) -> Result<MethodResponse, AmqpError> {
        spec.name = strip_line_breaks(&spec.name);
        check_not_reserved("queue", &spec.name)?;
        if spec.arguments.get(QUEUE_TYPE).is_none() {
            spec.arguments.insert(QUEUE_TYPE, "classic");
        }
        let owner = spec.exclusive.then_some(connection_id);
        // An exclusive queue cannot outlive its connection, so it is never durable.
        spec.durable &= !spec.exclusive;
        if let Some(id) = self.queues.find_id(&spec.name) {
            self.check_redeclaration(id, owner, &spec)?;
            return Ok(self.complete_declaration(id));
        }
        let settings = QueueSettings::parse(&spec, self.version)?;
        if spec.name.is_empty() {
            if settings.queue_type != QueueType::Classic {
                let module_name = settings.queue_type.erlang_module();
                let text = format!("Cannot declare a server-named queue for type {module_name}");
                return Err(amqp_error::precondition_failed(text));
            }
            spec.name = format!("amq.gen-{:022}", self.serial.next()).into();
        }
        settings.check_new_queue(&spec)?;
        let id = self.queues.insert(Queue::new(spec, settings, owner));
        Ok(self.complete_declaration(id))
    }

    fn check_redeclaration(
        &self,
        id: QueueId,
        owner: Option<ConnectionId>,
        spec: &QueueSpec,
    ) -> Result<(), AmqpError> {
        let Some(queue) = self.queues.get(id) else { return Ok(()) };
        if queue.owner != owner {
            return Err(amqp_error::exclusive_access_denied(&spec.name));
        }
        let resource = queue.resource();
        let current = &queue.spec;
        check_field(resource, "durable", spec.durable, current.durable)?;
        check_field(resource, "auto_delete", spec.auto_delete, current.auto_delete)?;
        let compared_names = queue.settings.queue_type.get_arguments(self.version);
        check_arguments(resource, &compared_names, &spec.arguments, &current.arguments)?;
        QueueSettings::check_arguments_modelled(spec, self.version)
    }

    pub(super) fn declare_queue_passive(
        &mut self,
        connection_id: ConnectionId,
        name: &str,
    ) -> Result<MethodResponse, AmqpError> {
        if name == REPLY_TO || self.find_reply_channel(name).is_some() {
            return Ok(MethodResponse::QueueDeclared {
                name: name.into(),
                message_count: 0,
                consumer_count: 1,
            });
        }
        let id = self.queues.resolve_for_connection(connection_id, name)?;
        Ok(self.complete_declaration(id))
    }

    /// Returns `queue.declare-ok` for queue `id`, and restarts its `x-expires` period.
    fn complete_declaration(&mut self, id: QueueId) -> MethodResponse {
        let consumer_count = self.count_consumers(id) as u32;
        let Some(queue) = self.queues.get_mut(id) else { return MethodResponse::Done };
        queue.last_used_at = self.now;
        let message_count = queue.backlog.len() as u32;
        let name = queue.spec.name.clone();
        self.dispatch_queue(id);
        MethodResponse::QueueDeclared { name, message_count, consumer_count }
    }

    /// Returns `consumer-count` for `queue.declare-ok`. A quorum queue omits standbys, and includes
    /// each cancelled consumer and each `basic.get` that still has an unacked delivery.
    fn count_consumers(&self, id: QueueId) -> usize {
        let Some(queue) = self.queues.get(id) else { return 0 };
        if queue.settings.queue_type != QueueType::Quorum {
            return queue.consumers.len();
        }
        let subscribed_ids = queue.consumers.iter().map(|consumer| consumer.id);
        let mut consumer_ids: BTreeSet<u64> = subscribed_ids
            .filter(|&id| !queue.settings.is_single_active || queue.active_consumer_id == Some(id))
            .collect();
        let mut get_count = 0;
        let deliveries =
            self.clients.channels.values().flat_map(|channel| channel.unacked.values());
        for delivery in deliveries.filter(|delivery| delivery.queue == id && !delivery.is_timed_out)
        {
            match delivery.consumer {
                Some(consumer_id) => _ = consumer_ids.insert(consumer_id),
                None => get_count += 1,
            }
        }
        consumer_ids.len() + get_count
    }

    pub(super) fn purge_queue(
        &mut self,
        connection_id: ConnectionId,
        name: &str,
    ) -> Result<MethodResponse, AmqpError> {
        let id = self.queues.resolve_for_connection(connection_id, name)?;
        let Some(queue) = self.queues.get_mut(id) else {
            return Ok(MethodResponse::MessageCount(0));
        };
        if queue.settings.queue_type == QueueType::Stream {
            let text = format!("queue.purge not supported by stream queues {}", queue.resource());
            return Err(amqp_error::not_implemented(text));
        }
        let mut message_count =
            std::mem::replace(&mut queue.backlog, Backlog::new(&queue.settings)).len();
        if self.version.is_at_least_4_3() {
            message_count += std::mem::take(&mut queue.delayed).len();
            message_count += std::mem::take(&mut queue.retained_dead_letters).len();
        }
        self.dispatch_queue(id);
        Ok(MethodResponse::MessageCount(message_count as u32))
    }

    pub(super) fn handle_queue_delete(
        &mut self,
        connection_id: ConnectionId,
        name: &str,
    ) -> Result<MethodResponse, AmqpError> {
        let message_count = match self.queues.find_id(name) {
            Some(_) => self.remove_queue(self.queues.resolve_for_connection(connection_id, name)?),
            None => 0,
        };
        Ok(MethodResponse::MessageCount(message_count as u32))
    }

    /// Deletes queue `id` and cancels its consumers. Returns the number of ready messages deleted.
    pub(super) fn remove_queue(&mut self, id: QueueId) -> usize {
        let Some(queue) = self.queues.remove(id) else { return 0 };
        if let Some(at) = queue.timer_at {
            self.timers.remove(&(at, Timer::Queue(id)));
        }
        for consumer in &queue.consumers {
            if let Some(channel) = self.clients.channels.get_mut(&consumer.channel) {
                channel.subscription = None;
            }
            let event = Event::Cancelled { channel: consumer.channel.generation };
            self.clients.send_event(consumer.channel.connection, event);
        }
        let name = queue.spec.name;
        let message_count = queue.backlog.len();
        let event = JournalEvent::QueueDeleted { queue: name.clone(), message_count };
        self.journal.record_event(self.now, event);
        self.exchanges.remove_destination(Destination::Queue(name));
        message_count
    }
}
