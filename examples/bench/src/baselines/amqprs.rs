//! A hand-written loop on amqprs.

use super::run_on_tokio;
use crate::{
    run::Run,
    workload::{Order, QUEUE},
};
use amqprs::{
    channel::{BasicAckArguments, BasicCancelArguments, BasicConsumeArguments, BasicQosArguments},
    connection::{Connection, OpenConnectionArguments},
};
use anyhow::{Context, Result};
use rabbitkit_bench::ConnectionParameters;

pub fn ack_each(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let ConnectionParameters { host, port, user, password, virtual_host } =
            ConnectionParameters::parse(&run.url)?;
        let mut arguments = OpenConnectionArguments::new(&host, port, &user, &password);
        let connection = Connection::open(arguments.virtual_host(&virtual_host)).await?;
        let channel = connection.open_channel(None).await?;
        channel.basic_qos(BasicQosArguments::new(0, run.workload.window, false)).await?;
        let (tag, mut deliveries) =
            channel.basic_consume_rx(BasicConsumeArguments::new(QUEUE, "")).await?;
        for _ in 0..run.messages {
            let message = deliveries.recv().await.context("the consumer ended")?;
            let (deliver, body) =
                message.deliver.zip(message.content).context("an empty delivery")?;
            run.handle_order(Order::decode(&body)?);
            channel.basic_ack(BasicAckArguments::new(deliver.delivery_tag(), false)).await?;
        }
        channel.basic_cancel(BasicCancelArguments::new(&tag)).await?;
        channel.close().await?;
        Ok(connection.close().await?)
    })
}
