//! The contenders that use the shove framework.

use super::{handle_order, run_on_tokio, wait_until_all_handled};
use crate::{
    run::Run,
    workload::{Order, QUEUE},
};
use anyhow::{Result, ensure};
use futures_util::{TryStreamExt, stream};
use shove::{
    BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions, MessageHandler,
    MessageMetadata, Outcome, RabbitMq, TopologyBuilder, define_topic, rabbitmq::RabbitMqConfig,
};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

define_topic!(Orders, Order, TopologyBuilder::new(QUEUE).build());

struct Handler;

impl MessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle(&self, order: Order, _: MessageMetadata, _: &()) -> Outcome {
        handle_order(&order);
        Outcome::Ack
    }
}

impl BatchMessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle_batch(&self, orders: Vec<(Order, MessageMetadata)>, _: &()) -> Outcome {
        orders.iter().for_each(|(order, _)| handle_order(order));
        Outcome::Ack
    }
}

fn with_broker<F: Future<Output = Result<()>> + Send>(
    run: &'static Run,
    work: impl FnOnce(&'static Broker<RabbitMq>) -> F + Send + 'static,
) -> Result<()> {
    run_on_tokio(async move {
        let broker = &*Box::leak(Box::new(Broker::new(RabbitMqConfig::new(&run.url)).await?));
        work(broker).await?;
        broker.close().await;
        Ok(())
    })
}

pub fn consume(run: &'static Run) -> Result<()> {
    with_broker(run, move |broker| async move {
        let options = ConsumerOptions::preset(run.workload.window).with_concurrent_processing(true);
        let mut supervisor = broker.consumer_supervisor();
        supervisor.register::<Orders, _>(Handler, options)?;
        let outcome =
            supervisor.run_until_timeout(wait_until_all_handled(), Duration::from_secs(10)).await;
        ensure!(outcome.is_clean(), "shove did not stop cleanly");
        Ok(())
    })
}

/// shove uses the batch size as its prefetch.
pub fn consume_batches(run: &'static Run) -> Result<()> {
    with_broker(run, move |broker| async move {
        let stop = CancellationToken::new();
        let options = BatchConsumerOptions::new()
            .with_max_batch_size(run.workload.window.into())
            .with_max_batch_age(Duration::from_millis(10))
            .with_shutdown(stop.clone());
        tokio::spawn(async move {
            wait_until_all_handled().await;
            stop.cancel();
        });
        Ok(broker.batch_consumer().run::<Orders, _>(Handler, (), options).await?)
    })
}

pub fn publish(run: &'static Run) -> Result<()> {
    with_broker(run, move |broker| async move {
        let publisher = &broker.publisher().await?;
        run.start();
        stream::iter(run.orders().map(Ok))
            .try_for_each_concurrent(usize::from(run.workload.window), |order| async move {
                publisher.publish::<Orders>(&order).await
            })
            .await?;
        run.stop();
        Ok(())
    })
}
