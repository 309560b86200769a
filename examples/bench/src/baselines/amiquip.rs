//! Hand-written loops on amiquip.

use crate::{
    run::Run,
    workload::{Order, QueueType},
};
use amiquip::{
    AmqpProperties, AmqpValue, Channel, Confirm, ConsumerMessage, ConsumerOptions, Publish,
};
use anyhow::{Result, bail};
use crossbeam_channel::Select;
use rabbitkit_bench::connect_amiquip;
use std::collections::BTreeSet;

pub fn ack_each(run: &'static Run) -> Result<()> {
    consume(run, 1)
}

pub fn ack_in_batches(run: &'static Run) -> Result<()> {
    consume(run, run.workload.ack_batch_size())
}

/// Opens a channel per queue, so that an ack with `multiple` set covers only that queue.
fn consume(run: &Run, ack_batch_size: u64) -> Result<()> {
    let mut connection = connect_amiquip(&run.url)?;
    let (queues, mut remaining): (Vec<_>, Vec<_>) = run.workload.queues().unzip();
    let channels = queues.iter().map(|_| connection.open_channel(None));
    let channels = channels.collect::<Result<Vec<_>, _>>()?;
    channels.iter().try_for_each(|channel| channel.qos(0, run.workload.window, false))?;
    let mut consumers = Vec::new();
    for (queue, channel) in queues.iter().zip(&channels) {
        let mut options = ConsumerOptions::default();
        if run.workload.queue_type == QueueType::Stream {
            options
                .arguments
                .insert("x-stream-offset".into(), AmqpValue::LongString("first".into()));
        }
        consumers.push(channel.basic_consume(queue, options)?);
        // Starts the clock at the first subscription, so that no prefetch happens before it.
        run.start();
    }
    // Dropping a consumer can kill the connection unless its receiver outlives it.
    let receivers: Vec<_> = consumers.iter().map(|consumer| consumer.receiver().clone()).collect();
    let mut select = Select::new();
    for receiver in &receivers {
        select.recv(receiver);
    }
    while remaining.iter().any(|remaining| *remaining > 0) {
        let route = select.ready();
        for message in receivers[route].try_iter() {
            let ConsumerMessage::Delivery(delivery) = message else {
                bail!("the consumer ended: {message:?}");
            };
            run.handle_order(Order::decode(&delivery.body)?);
            remaining[route] -= 1;
            if ack_batch_size == 1 {
                consumers[route].ack(delivery)?;
            } else if remaining[route].is_multiple_of(ack_batch_size) {
                consumers[route].ack_multiple(delivery)?;
            }
        }
    }
    drop(consumers);
    channels.into_iter().try_for_each(Channel::close)?;
    Ok(connection.close()?)
}

pub fn publish_pipelined(run: &'static Run) -> Result<()> {
    publish(run, |properties, _| properties)
}

/// Sets a message ID on each message, which rabbitkit also sends and the broker must store.
pub fn publish_pipelined_with_ids(run: &'static Run) -> Result<()> {
    publish(run, |properties, tag| properties.with_message_id(format!("{tag:036}")))
}

fn publish(run: &Run, set_message_id: fn(AmqpProperties, u64) -> AmqpProperties) -> Result<()> {
    let mut connection = connect_amiquip(&run.url)?;
    let channel = connection.open_channel(None)?;
    let confirms = channel.listen_for_publisher_confirms()?;
    channel.enable_publisher_confirms()?;
    let mut properties = AmqpProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(2);
    if run.workload.headers > 0 {
        let headers =
            run.workload.header_pairs().map(|(key, value)| (key, AmqpValue::LongString(value)));
        properties = properties.with_headers(headers.collect());
    }
    let wait_for_confirms = |max_pending: usize, pending: &mut BTreeSet<u64>| {
        while pending.len() > max_pending {
            match confirms.recv()? {
                Confirm::Ack(ack) if ack.multiple => {
                    *pending = pending.split_off(&(ack.delivery_tag + 1))
                }
                Confirm::Ack(ack) => _ = pending.remove(&ack.delivery_tag),
                Confirm::Nack(_) => bail!("the broker nacked a publish"),
            }
        }
        Ok(())
    };

    let mut pending = BTreeSet::new();
    let queues: Vec<_> = run.workload.queues().collect();
    run.start();
    for ((tag, order), (queue, _)) in (1..).zip(run.orders()).zip(queues.iter().cycle()) {
        wait_for_confirms(usize::from(run.workload.window) - 1, &mut pending)?;
        let body = order.encode()?;
        let message =
            Publish::with_properties(&body, queue, set_message_id(properties.clone(), tag));
        channel.basic_publish("", Publish { mandatory: true, ..message })?;
        pending.insert(tag);
    }
    wait_for_confirms(0, &mut pending)?;
    run.stop();
    channel.close()?;
    Ok(connection.close()?)
}
