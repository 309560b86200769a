//! Executes core's commands on one lapin channel.

use super::{deliveries::Deliveries, pending_writes::PendingWrites};
use futures_util::{
    FutureExt,
    future::{MaybeDone, maybe_done},
};
use lapin::{
    BasicProperties, Consumer, ExchangeKind, PublisherConfirm,
    options::*,
    protocol::constants::REPLY_SUCCESS,
    types::{AMQPValue, FieldTable, ShortString},
};
use rabbitkit_core::{
    BindingSpec, Destination, ExchangeSpec, FieldValue, Headers, QueueSpec,
    driver::{
        BoxFuture, Event, ExpectedWrites, Generation, Method, MethodResponse, Publication,
        SettleMethod, decode_get_ok,
    },
};
use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Waker},
};

/// A method's response, and the consumer if the method started one.
type MethodResult = lapin::Result<(MethodResponse, Option<Consumer>)>;

pub(super) struct Channel {
    id: Generation,
    /// Each pending future holds a clone, and cloning lapin's channel costs many atomic increments.
    inner: Arc<lapin::Channel>,
    deliveries: Deliveries,
    expected_writes: ExpectedWrites,
    pending_writes: PendingWrites<PublisherConfirm>,
    pending_method: Option<MaybeDone<BoxFuture<'static, MethodResult>>>,
    /// The tag of the consumer that `pending_method` cancels.
    cancelled_tag: Option<ShortString>,
    /// Whether `channel.close` has been sent, after which lapin writes nothing else.
    is_closing: bool,
    /// Whether `pending_method` is a `basic.consume`.
    is_adding_consumer: bool,
}

impl Channel {
    pub fn new(id: Generation, inner: lapin::Channel, expected_writes: ExpectedWrites) -> Self {
        Self {
            id,
            inner: Arc::new(inner),
            deliveries: Deliveries::default(),
            expected_writes,
            pending_writes: PendingWrites::new(),
            pending_method: None,
            cancelled_tag: None,
            is_closing: false,
            is_adding_consumer: false,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closing && self.pending_method.is_none()
    }

    /// Returns whether lapin has yet to see the end of the channel.
    pub fn is_open_in_library(&self) -> bool {
        self.inner.status().connected()
    }

    /// Settles through the channel, because lapin's `Acker` can reorder acks.
    pub fn settle(&mut self, tag: u64, method: SettleMethod) {
        if self.is_closing {
            return;
        }
        self.expected_writes.expect_settlement(tag, method);
        let write = send_settlement(self.inner.clone(), tag, method);
        // An error means that the channel has closed, which the frame filter reports.
        let _ = self.pending_writes.start(write.map(|result| result.map(|()| None)).boxed());
    }

    /// Calls `basic_publish` once for each message. The frame filter inserts the properties.
    pub fn publish(&mut self, messages: Vec<Publication>) -> lapin::Result<()> {
        if self.is_closing {
            return Ok(());
        }
        let sequence_numbers = self.expected_writes.expect_publishes(&messages);
        for (message, sequence_number) in messages.into_iter().zip(sequence_numbers) {
            let channel = self.inner.clone();
            self.pending_writes.start(Box::pin(async move {
                let publish = channel.basic_publish(
                    convert_name(&message.exchange),
                    convert_name(&message.routing_key),
                    BasicPublishOptions { mandatory: message.mandatory, immediate: false },
                    &message.body,
                    BasicProperties::default().with_timestamp(sequence_number),
                );
                publish.await.map(Some)
            }))?;
        }
        Ok(())
    }

    /// Starts `method`, whose result [`poll`](Self::poll) returns.
    pub fn send_method(&mut self, method: Method) {
        self.is_closing |= method == Method::CloseChannel;
        self.is_adding_consumer = matches!(method, Method::Consume { .. });
        self.cancelled_tag = match method {
            Method::CancelOldest => self.deliveries.iter_tags().next(),
            Method::CancelNewest => self.deliveries.iter_tags().next_back(),
            _ => None,
        };
        let consumer_tag = self.cancelled_tag.clone().unwrap_or_default();
        let mut future = maybe_done(run_method(self.inner.clone(), method, consumer_tag).boxed());
        // The first poll queues the frame, in order with the publishes and settlements.
        let _ = future.poll_unpin(&mut Context::from_waker(Waker::noop()));
        self.pending_method = Some(future);
    }

    /// Appends the deliveries that have arrived, and returns the pending method's result if ready.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        events: &mut VecDeque<Event>,
    ) -> Option<lapin::Result<MethodResponse>> {
        self.pending_writes.drop_completed();
        // The method is polled first, so that a cancelled consumer's last deliveries have arrived.
        let completed = self.pending_method.take_if(|future| future.poll_unpin(cx).is_ready());
        let result = completed.and_then(|mut future| Pin::new(&mut future).take_output());
        // A new consumer's deliveries must follow its response, so they wait for the next poll.
        if let Some(Ok((response, Some(consumer)))) = result {
            self.deliveries.add_consumer(consumer);
            cx.waker().wake_by_ref();
            return Some(Ok(response));
        }
        // lapin may already be dispatching to the new consumer. Polling only the old one would
        // report a later tag before an earlier one.
        if self.is_adding_consumer && self.pending_method.is_some() {
            return None;
        }
        self.deliveries.poll(self.id, cx, events);
        let result = result?;
        if let Some(tag) = self.cancelled_tag.take().filter(|_| result.is_ok()) {
            self.deliveries.remove_consumer(&tag);
        }
        Some(result.map(|(response, _)| response))
    }

    #[cfg(test)]
    pub fn count_pending_writes(&self) -> usize {
        self.pending_writes.len()
    }
}

async fn send_settlement(
    channel: Arc<lapin::Channel>,
    tag: u64,
    method: SettleMethod,
) -> lapin::Result<()> {
    match method {
        SettleMethod::Ack | SettleMethod::AckMultiple => {
            let multiple = method == SettleMethod::AckMultiple;
            channel.basic_ack(tag, BasicAckOptions { multiple }).await
        }
        SettleMethod::NackRequeue => {
            channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue: true }).await
        }
        SettleMethod::RejectRequeue | SettleMethod::Reject => {
            let requeue = method == SettleMethod::RejectRequeue;
            channel.basic_reject(tag, BasicRejectOptions { requeue }).await
        }
    }
}

/// Sends `method`, and awaits its response. `consumer_tag` is the consumer to cancel, if any.
async fn run_method(
    channel: Arc<lapin::Channel>,
    method: Method,
    consumer_tag: ShortString,
) -> MethodResult {
    let mut response = MethodResponse::Done;
    let mut consumer = None;
    match method {
        // The session opens channels.
        Method::OpenChannel => {}
        Method::CloseChannel => channel.close(REPLY_SUCCESS, "OK".into()).await?,
        Method::ConfirmSelect => channel.confirm_select(Default::default()).await?,
        Method::Qos(prefetch) => channel.basic_qos(prefetch, Default::default()).await?,
        Method::Consume { queue, arguments, auto_ack } => {
            let queue = convert_name(&queue);
            let options = BasicConsumeOptions { no_ack: auto_ack, ..Default::default() };
            let arguments = convert_table(&arguments);
            consumer = Some(channel.basic_consume(queue, "".into(), options, arguments).await?);
        }
        Method::CancelOldest | Method::CancelNewest => {
            channel.basic_cancel(consumer_tag, Default::default()).await?;
        }
        Method::DeclareExchange(spec) => {
            let ExchangeSpec { name, kind, durable, auto_delete, internal, arguments } = spec;
            let kind = ExchangeKind::Custom(kind.as_str().into());
            let options =
                ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
            let arguments = convert_table(&arguments);
            channel.exchange_declare(convert_name(&name), kind, options, arguments).await?;
        }
        Method::DeclareExchangePassive(name) => {
            let name = convert_name(&name);
            let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
            let kind = ExchangeKind::Direct;
            channel.exchange_declare(name, kind, options, Default::default()).await?;
        }
        Method::DeleteExchange(name) => {
            channel.exchange_delete(convert_name(&name), Default::default()).await?;
        }
        Method::DeclareQueue(QueueSpec { name, durable, exclusive, auto_delete, arguments }) => {
            let options =
                QueueDeclareOptions { durable, exclusive, auto_delete, ..Default::default() };
            let arguments = convert_table(&arguments);
            let queue = channel.queue_declare(convert_name(&name), options, arguments).await?;
            response = convert_declare_ok(&queue);
        }
        Method::DeclareQueuePassive(name) => {
            let name = convert_name(&name);
            let options = QueueDeclareOptions { passive: true, ..Default::default() };
            let queue = channel.queue_declare(name, options, Default::default()).await?;
            response = convert_declare_ok(&queue);
        }
        Method::PurgeQueue(name) => {
            let count = channel.queue_purge(convert_name(&name), Default::default()).await?;
            response = MethodResponse::MessageCount(count);
        }
        Method::DeleteQueue(name) => {
            let count = channel.queue_delete(convert_name(&name), Default::default()).await?;
            response = MethodResponse::MessageCount(count);
        }
        Method::Bind(BindingSpec { source, destination, routing_key, arguments }) => {
            let source = convert_name(&source);
            let key = convert_name(&routing_key);
            let arguments = convert_table(&arguments);
            match destination {
                Destination::Queue(name) => {
                    let name = convert_name(&name);
                    channel.queue_bind(name, source, key, Default::default(), arguments).await?;
                }
                Destination::Exchange(name) => {
                    let name = convert_name(&name);
                    channel.exchange_bind(name, source, key, Default::default(), arguments).await?;
                }
            }
        }
        Method::Get(queue) => {
            let get_ok = channel.basic_get(convert_name(&queue), Default::default()).await?;
            let message = get_ok.and_then(|get_ok| decode_get_ok(get_ok.delivery.data));
            response = MethodResponse::GetOk(message);
        }
    }
    Ok((response, consumer))
}

fn convert_declare_ok(queue: &lapin::Queue) -> MethodResponse {
    MethodResponse::QueueDeclared {
        name: queue.name().as_str().into(),
        message_count: queue.message_count(),
        consumer_count: queue.consumer_count(),
    }
}

/// Panics if `name` is over 255 bytes, which core has ruled out.
fn convert_name(name: &str) -> ShortString {
    name.into()
}

fn convert_table(arguments: &Headers) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        table.insert(convert_name(&name.to_string_lossy()), convert_field(value));
    }
    table
}

fn convert_field(value: &FieldValue) -> AMQPValue {
    match value {
        FieldValue::Bool(flag) => AMQPValue::Boolean(*flag),
        FieldValue::F32(number) => AMQPValue::Float(*number),
        FieldValue::F64(number) => AMQPValue::Double(*number),
        FieldValue::String(text) => AMQPValue::LongString(text.as_str().into()),
        FieldValue::Bytes(bytes) => AMQPValue::ByteArray(bytes.to_vec().into()),
        FieldValue::Timestamp(seconds) => AMQPValue::Timestamp(*seconds),
        FieldValue::Array(items) => {
            AMQPValue::FieldArray(items.iter().map(convert_field).collect::<Vec<_>>().into())
        }
        FieldValue::Table(nested) => AMQPValue::FieldTable(convert_table(nested)),
        // The broker ignores an integer argument's width, and core rejects the remaining types.
        other => other.as_i64().map_or(AMQPValue::Void, AMQPValue::LongLongInt),
    }
}
