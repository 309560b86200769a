//! The contenders that use the RustStream framework.

use super::{handle_order, run_on_tokio, wait_until_all_handled};
use crate::{
    run::Run,
    workload::{Order, QUEUE},
};
use futures_util::{TryStreamExt, stream};
use ruststream::{Broker, ConnectedBroker};
use ruststream_lapin::prelude::*;
use std::num::NonZeroU16;

#[derive(Outgoing, serde::Serialize)]
#[serde(transparent)]
struct OutgoingOrder(Order);

#[subscriber(RabbitQuorumQueue::new(QUEUE), workers(256))]
async fn take(order: &Order) -> HandlerOutcome {
    handle_order(order);
    HandlerOutcome::ack()
}

pub fn consume(run: &'static Run) -> anyhow::Result<()> {
    run_on_tokio(async move {
        let broker =
            LapinBroker::new(&run.url).prefetch(NonZeroU16::try_from(run.workload.window)?);
        let app = RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |routes| {
            routes.include(take);
        });
        Ok(app.run_until(wait_until_all_handled()).await?)
    })
}

pub fn publish(run: &'static Run) -> anyhow::Result<()> {
    run_on_tokio(async move {
        let broker = LapinBroker::new(&run.url).connect().await?;
        let publisher = &broker.publisher(LapinPublish::default().persistent(true).confirms());
        run.start();
        stream::iter(run.orders().map(Ok))
            .try_for_each_concurrent(usize::from(run.workload.window), |order| async move {
                publisher.message(&OutgoingOrder(order)).to(QUEUE).publish().await
            })
            .await?;
        run.stop();
        broker.shutdown().await?;
        Ok(())
    })
}
