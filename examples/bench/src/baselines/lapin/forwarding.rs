//! Loops that ack a delivery only after the resulting publish is confirmed.

use super::client::{Publisher, Subscription, build_headers, close, connect, wait_for_confirm};
use crate::{
    baselines::run_on_tokio,
    run::Run,
    workload::{DELAY_QUEUE, Order, QUEUE, RELAY_QUEUE},
};
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use lapin::{BasicProperties, message::Delivery, options::BasicConsumeOptions};
use std::{collections::HashMap, pin::pin, sync::Mutex};
use tokio::sync::oneshot;

const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// The headers that a retry must record.
const FAILURE_HEADERS: [(&str, &str); 9] = [
    ("x-retry-count", "1"),
    ("x-retry-original-exchange", ""),
    ("x-retry-original-routing-key", QUEUE),
    ("x-retry-original-queue", QUEUE),
    ("x-retry-error-category", "transient"),
    ("x-retry-error-type", "Failure"),
    ("x-retry-error-message", "not now"),
    ("x-retry-first-failed-at", "2000-01-01T00:00:00.000000+00:00"),
    ("x-retry-last-failed-at", "2000-01-01T00:00:00.000000+00:00"),
];

/// The target queue, the body and the properties.
type ForwardedMessage = (String, Vec<u8>, BasicProperties);

pub fn relay(run: &'static Run) -> Result<()> {
    let transform = move |delivery: Delivery| {
        let order = Order::decode(&delivery.data)?;
        run.record_order(&order);
        Ok((RELAY_QUEUE.into(), order.encode()?, delivery.properties))
    };
    run_on_tokio(forward(run, run.workload.concurrency, transform, || _ = run.count_completion()))
}

pub fn retry(run: &'static Run) -> Result<()> {
    let transform = move |delivery: Delivery| {
        run.record_order(&Order::decode(&delivery.data)?);
        Ok((
            DELAY_QUEUE.into(),
            delivery.data,
            delivery.properties.with_headers(build_headers(FAILURE_HEADERS)),
        ))
    };
    run_on_tokio(forward(run, run.workload.window, transform, || _ = run.count_completion()))
}

pub fn call(run: &'static Run) -> Result<()> {
    let build_reply = |Delivery { data, properties, .. }| {
        let reply_to = properties.reply_to().as_ref().context("no reply address")?.to_string();
        let id = properties.correlation_id().clone().context("no correlation id")?;
        let properties = BasicProperties::default().with_correlation_id(id);
        Ok((reply_to, Order::decode(&data)?.encode()?, properties))
    };
    run_on_tokio(async move {
        let server = tokio::spawn(forward(run, run.workload.concurrency, build_reply, || {}));
        send_requests(run).await?;
        server.await?
    })
}

async fn forward(
    run: &Run,
    concurrency: u16,
    transform: impl Fn(Delivery) -> Result<ForwardedMessage> + Sync,
    on_confirmed: impl Fn(),
) -> Result<()> {
    let connection = connect(run).await?;
    let publisher = Publisher::open(run).await?;
    let subscription = Subscription::open(run, &connection, QUEUE).await?;
    {
        let transform = &transform;
        let publisher = &publisher;
        let forwarded = subscription.deliveries.clone().map(|delivery| async move {
            let delivery = delivery?;
            let tag = delivery.delivery_tag;
            let (queue, body, properties) = transform(delivery)?;
            wait_for_confirm(publisher.publish_to(&queue, &body, properties).await?)
                .await
                .map(|()| tag)
        });
        let mut forwarded = pin!(forwarded.buffered(concurrency.into()));
        for remaining in (0..run.messages).rev() {
            let tag = forwarded.try_next().await?.context("the consumer ended")?;
            on_confirmed();
            if remaining.is_multiple_of(run.workload.ack_batch_size()) {
                subscription.ack_multiple(tag).await?;
            }
        }
    }
    subscription.close().await?;
    publisher.close().await?;
    close(connection).await
}

async fn send_requests(run: &Run) -> Result<()> {
    let publisher = Publisher::open(run).await?;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let channel = &publisher.channel;
    let arguments = Default::default();
    let mut replies =
        channel.basic_consume(DIRECT_REPLY_TO.into(), "".into(), options, arguments).await?;
    let pending_requests = Mutex::new(HashMap::<String, oneshot::Sender<Vec<u8>>>::new());
    let pending_requests = || pending_requests.lock().expect("a caller panicked");
    let receive_replies = async {
        for _ in 0..run.messages {
            let reply = replies.next().await.context("the consumer ended")??;
            let id = reply.properties.correlation_id().as_ref().context("no correlation id")?;
            let _ =
                pending_requests().remove(id.as_str()).context("a stray reply")?.send(reply.data);
        }
        anyhow::Ok(())
    };
    let caller_count = run.workload.concurrency.into();
    let publisher_ref = &publisher;
    let callers = (0..caller_count).map(|caller| async move {
        for order in run.orders_for_caller(caller, caller_count) {
            let id = order.id.to_string();
            let (reply_sender, reply_receiver) = oneshot::channel();
            let properties = (publisher_ref.properties.clone())
                .with_reply_to(DIRECT_REPLY_TO.into())
                .with_correlation_id(id.as_str().into());
            pending_requests().insert(id, reply_sender);
            wait_for_confirm(publisher_ref.publish_to(QUEUE, &order.encode()?, properties).await?)
                .await?;
            run.handle_order(Order::decode(&reply_receiver.await?)?);
        }
        anyhow::Ok(())
    });
    run.start();
    tokio::try_join!(receive_replies, try_join_all(callers))?;
    channel.basic_cancel(replies.tag(), Default::default()).await?;
    publisher.close().await
}
