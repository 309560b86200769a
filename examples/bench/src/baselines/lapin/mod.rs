//! Hand-written loops on lapin.

mod client;
mod forwarding;

pub use forwarding::{call, relay, retry};

use super::run_on_tokio;
use crate::{
    run::Run,
    workload::{Order, QUEUE},
};
use anyhow::{Context, Result};
use client::{Publisher, Subscription, close, connect, wait_for_confirm};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use lapin::options::BasicAckOptions;
use std::collections::VecDeque;
use tokio::{runtime::Handle, task};

pub fn ack_each(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let connection = connect(run).await?;
        let mut subscription = Subscription::open(run, &connection, QUEUE).await?;
        for _ in 0..run.messages {
            let delivery = subscription.deliveries.next().await.context("the consumer ended")??;
            run.handle_order(Order::decode(&delivery.data)?);
            delivery.ack(BasicAckOptions::default()).await?;
        }
        subscription.close().await?;
        close(connection).await
    })
}

pub fn ack_in_batches(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let connection = connect(run).await?;
        let mut routes = Vec::new();
        for (queue, message_count) in run.workload.queues() {
            let subscription = Subscription::open(run, &connection, &queue).await?;
            // Starts the clock at the first subscription, so that no prefetch happens before it.
            run.start();
            routes.push(consume(run, subscription, message_count, run.workload.ack_batch_size()));
        }
        try_join_all(routes).await?;
        close(connection).await
    })
}

async fn consume(
    run: &Run,
    mut subscription: Subscription,
    message_count: u64,
    ack_batch_size: u64,
) -> Result<()> {
    for remaining in (0..message_count).rev() {
        let delivery = subscription.deliveries.next().await.context("the consumer ended")??;
        run.handle_order(Order::decode(&delivery.data)?);
        if remaining.is_multiple_of(ack_batch_size) {
            subscription.ack_multiple(delivery.delivery_tag).await?;
        }
    }
    subscription.close().await
}

pub fn await_each_write(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let publisher = Publisher::open(run).await?;
        let mut pending = VecDeque::new();
        run.start();
        for order in run.orders() {
            if pending.len() == usize::from(run.workload.window)
                && let Some(oldest) = pending.pop_front()
            {
                wait_for_confirm(oldest).await?;
            }
            pending.push_back(publisher.publish_order(order).await?);
        }
        for confirm in pending {
            wait_for_confirm(confirm).await?;
        }
        run.stop();
        publisher.close().await
    })
}

pub fn overlap_writes(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let publisher = Publisher::open(run).await?;
        run.start();
        stream::iter(run.orders().map(Ok))
            .try_for_each_concurrent(usize::from(run.workload.window), |order| async {
                wait_for_confirm(publisher.publish_order(order).await?).await
            })
            .await?;
        run.stop();
        publisher.close().await
    })
}

pub fn measure_latency(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let connection = connect(run).await?;
        let subscription = Subscription::open(run, &connection, QUEUE).await?;
        let publisher = Publisher::open(run).await?;
        let pacer = task::spawn_blocking(move || {
            Handle::current().block_on(async {
                let mut confirms = Vec::new();
                for order in run.paced_orders() {
                    confirms.push(publisher.publish_order(order).await?);
                }
                for confirm in confirms {
                    wait_for_confirm(confirm).await?;
                }
                publisher.close().await
            })
        });
        // At this rate a service acks each message individually.
        consume(run, subscription, run.messages, 1).await?;
        close(connection).await?;
        pacer.await?
    })
}
