//! Executes core's commands on one amiquip channel.

use super::deliveries::Deliveries;
use amiquip::{
    AmqpProperties, AmqpValue, Confirm, Consumer, ConsumerOptions, ExchangeDeclareOptions,
    ExchangeType, FieldTable, Publish, QueueDeclareOptions, QueueDeleteOptions,
};
use crossbeam_channel::Receiver;
use rabbitkit_core::{
    BindingSpec, Destination, ExchangeSpec, FieldValue, Headers, QueueSpec,
    driver::{
        Event, ExpectedWrites, Generation, Method, MethodResponse, Publication, SettleMethod,
        decode_get_ok,
    },
};
use std::{collections::VecDeque, rc::Rc};

self_cell::self_cell! {
    /// amiquip's consumer borrows its channel, and sends `basic.cancel` when dropped.
    struct OwnedConsumer {
        owner: Rc<amiquip::Channel>,
        #[covariant]
        dependent: Consumer,
    }
}

/// The field order is the drop order: the channel must close before its receivers are dropped.
pub(super) struct Channel {
    /// Oldest first.
    consumers: Vec<OwnedConsumer>,
    inner: Rc<amiquip::Channel>,
    pub deliveries: Deliveries,
    /// amiquip logs a warning for each confirm that has no listener. The frame filter reports the
    /// confirms, in order with the returns, so these are discarded.
    confirms: Option<Receiver<Confirm>>,
    expected_writes: ExpectedWrites,
    id: Generation,
}

impl Channel {
    pub fn new(id: Generation, inner: amiquip::Channel, expected_writes: ExpectedWrites) -> Self {
        Self {
            consumers: Vec::new(),
            inner: Rc::new(inner),
            deliveries: Deliveries::default(),
            confirms: None,
            expected_writes,
            id,
        }
    }

    /// Closes the channel without cancelling its consumers, which would activate a standby consumer
    /// before the unacked deliveries are requeued. amiquip cannot do that, so `AmiquipHooks`
    /// rewrites this `basic.recover` to `channel.close`.
    pub fn close(self) {
        if !self.consumers.is_empty() {
            let _ = self.inner.recover(true);
        }
    }

    /// Appends an event for each delivery that has arrived.
    pub fn poll(&mut self, events: &mut VecDeque<Event>) {
        if let Some(confirms) = &self.confirms {
            while confirms.try_recv().is_ok() {}
        }
        self.deliveries.poll(self.id, events);
    }

    pub fn settle(&mut self, tag: u64, method: SettleMethod) {
        self.expected_writes.expect_settlement(tag, method);
        // amiquip cannot settle a delivery that it has dropped. The frame filter then fails the
        // connection at the next write, before a multiple ack can cover that delivery.
        let Some(delivery) = self.deliveries.remove_settled(tag, method) else { return };
        // An error means that the channel has closed, which the frame filter reports.
        let _ = match method {
            SettleMethod::Ack => delivery.ack(&self.inner),
            SettleMethod::AckMultiple => delivery.ack_multiple(&self.inner),
            SettleMethod::NackRequeue => delivery.nack(&self.inner, true),
            SettleMethod::RejectRequeue => delivery.reject(&self.inner, true),
            SettleMethod::Reject => delivery.reject(&self.inner, false),
        };
    }

    /// Calls `basic_publish` once for each message. The frame filter inserts the properties, whose
    /// headers amiquip would encode in quadratic time.
    pub fn publish(&self, messages: &[Publication]) -> amiquip::Result<()> {
        let sequence_numbers = self.expected_writes.expect_publishes(messages);
        for (message, sequence_number) in messages.iter().zip(sequence_numbers) {
            let publish = Publish {
                body: &message.body,
                routing_key: message.routing_key.as_str().into(),
                mandatory: message.mandatory,
                immediate: false,
                properties: AmqpProperties::default().with_timestamp(sequence_number),
            };
            self.inner.basic_publish(message.exchange.as_str(), publish)?;
        }
        Ok(())
    }

    /// Sends `method`, and blocks until its response arrives.
    pub fn send_method(
        &mut self,
        method: Method,
        events: &mut VecDeque<Event>,
    ) -> amiquip::Result<MethodResponse> {
        let channel = &*self.inner;
        match method {
            // The session opens and closes channels.
            Method::OpenChannel | Method::CloseChannel => {}
            Method::ConfirmSelect => {
                self.confirms = Some(channel.listen_for_publisher_confirms()?);
                channel.enable_publisher_confirms()?;
            }
            Method::Qos(prefetch) => channel.qos(0, prefetch, false)?,
            Method::Consume { queue, arguments, auto_ack } => {
                let arguments = convert_table(&arguments);
                let options = ConsumerOptions { no_ack: auto_ack, arguments, ..Default::default() };
                let consumer = OwnedConsumer::try_new(self.inner.clone(), |channel| {
                    channel.basic_consume(queue, options)
                })?;
                let receiver = consumer.borrow_dependent().receiver().clone();
                self.consumers.push(consumer);
                self.deliveries.add_consumer(receiver, auto_ack);
            }
            Method::CancelOldest => self.cancel_consumer(0, events)?,
            Method::CancelNewest => {
                self.cancel_consumer(self.consumers.len().saturating_sub(1), events)?;
            }
            Method::DeclareExchange(spec) => {
                let ExchangeSpec { name, kind, durable, auto_delete, internal, arguments } = spec;
                let arguments = convert_table(&arguments);
                let options = ExchangeDeclareOptions { durable, auto_delete, internal, arguments };
                let kind = ExchangeType::Custom(kind.as_str().into());
                channel.exchange_declare(kind, name, options)?;
            }
            Method::DeclareExchangePassive(name) => drop(channel.exchange_declare_passive(name)?),
            Method::DeleteExchange(name) => channel.exchange_delete(name, false)?,
            Method::DeclareQueue(spec) => {
                let QueueSpec { name, durable, exclusive, auto_delete, arguments } = spec;
                let arguments = convert_table(&arguments);
                let options = QueueDeclareOptions { durable, exclusive, auto_delete, arguments };
                return channel.queue_declare(name, options).map(convert_declare_ok);
            }
            Method::DeclareQueuePassive(name) => {
                return channel.queue_declare_passive(name).map(convert_declare_ok);
            }
            Method::PurgeQueue(name) => {
                return channel.queue_purge(name).map(MethodResponse::MessageCount);
            }
            Method::DeleteQueue(name) => {
                let options = QueueDeleteOptions::default();
                return channel.queue_delete(name, options).map(MethodResponse::MessageCount);
            }
            Method::Bind(BindingSpec { source, destination, routing_key, arguments }) => {
                let arguments = convert_table(&arguments);
                match destination {
                    Destination::Queue(name) => {
                        channel.queue_bind(name, source, routing_key, arguments)?;
                    }
                    Destination::Exchange(name) => {
                        channel.exchange_bind(name, source, routing_key, arguments)?;
                    }
                }
            }
            Method::Get(queue) => {
                let get_ok = channel.basic_get(queue, false)?;
                let envelope = get_ok.map(|get_ok| self.deliveries.retain(get_ok.delivery));
                return Ok(MethodResponse::GetOk(envelope.and_then(decode_get_ok)));
            }
        }
        Ok(MethodResponse::Done)
    }

    /// Cancels the consumer at `index`, and appends its last deliveries to `events`.
    fn cancel_consumer(
        &mut self,
        index: usize,
        events: &mut VecDeque<Event>,
    ) -> amiquip::Result<()> {
        if index < self.consumers.len() {
            self.consumers.remove(index).borrow_dependent().cancel()?;
            self.deliveries.poll(self.id, events);
            self.deliveries.remove_consumer(index);
        }
        Ok(())
    }
}

fn convert_declare_ok(queue: amiquip::Queue<'_>) -> MethodResponse {
    MethodResponse::QueueDeclared {
        name: queue.name().into(),
        message_count: queue.declared_message_count().unwrap_or(0),
        consumer_count: queue.declared_consumer_count().unwrap_or(0),
    }
}

fn convert_table(arguments: &Headers) -> FieldTable {
    arguments.iter().map(|(name, value)| (name.to_string(), convert_field(value))).collect()
}

fn convert_field(value: &FieldValue) -> AmqpValue {
    match value {
        FieldValue::Bool(flag) => AmqpValue::Boolean(*flag),
        FieldValue::F32(number) => AmqpValue::Float(*number),
        FieldValue::F64(number) => AmqpValue::Double(*number),
        FieldValue::String(text) => AmqpValue::LongString(text.clone()),
        FieldValue::Bytes(bytes) => AmqpValue::ByteArray(bytes.to_vec()),
        FieldValue::Timestamp(seconds) => AmqpValue::Timestamp(*seconds),
        FieldValue::Array(items) => {
            AmqpValue::FieldArray(items.iter().map(convert_field).collect())
        }
        FieldValue::Table(nested) => AmqpValue::FieldTable(convert_table(nested)),
        // The broker ignores an integer argument's width, and core rejects the remaining types.
        other => other.as_i64().map_or(AmqpValue::Void, AmqpValue::LongLongInt),
    }
}
