//! Connection, consumer and publisher setup that the lapin loops share.

use crate::{
    run::Run,
    workload::{Order, QUEUE, QueueType},
};
use anyhow::{Result, ensure};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, Consumer, PublisherConfirm,
    options::{BasicAckOptions, BasicPublishOptions},
    tcp::OwnedTLSConfig,
    types::{AMQPValue, FieldTable},
};
use std::fs;

pub async fn connect(run: &Run) -> Result<Connection> {
    let (url, ca_file) = run.url.split_once("?cacertfile=").unzip();
    let cert_chain = ca_file.map(fs::read_to_string).transpose()?;
    let tls = OwnedTLSConfig { cert_chain, identity: None };
    let url = url.unwrap_or(&run.url);
    let options = ConnectionProperties::default();
    Ok(Connection::connect_with_config(url, options, tls, lapin::runtime::default_runtime()?)
        .await?)
}

pub async fn close(connection: Connection) -> Result<()> {
    Ok(connection.close(200, "done".into()).await?)
}

/// A consumer on a dedicated channel.
pub struct Subscription {
    channel: Channel,
    pub deliveries: Consumer,
}

impl Subscription {
    pub async fn open(run: &Run, connection: &Connection, queue: &str) -> Result<Self> {
        let channel = connection.create_channel().await?;
        channel.basic_qos(run.workload.window, Default::default()).await?;
        let mut arguments = FieldTable::default();
        if run.workload.queue_type == QueueType::Stream {
            arguments.insert("x-stream-offset".into(), AMQPValue::LongString("first".into()));
        }
        let consuming =
            channel.basic_consume(queue.into(), "".into(), Default::default(), arguments);
        let deliveries = consuming.await?;
        Ok(Self { channel, deliveries })
    }

    /// Acks through the channel, because a delivery's own acker can reorder `multiple` acks.
    pub async fn ack_multiple(&self, tag: u64) -> Result<()> {
        Ok(self.channel.basic_ack(tag, BasicAckOptions { multiple: true }).await?)
    }

    pub async fn close(self) -> Result<()> {
        self.channel.basic_cancel(self.deliveries.tag(), Default::default()).await?;
        Ok(self.channel.close(200, "done".into()).await?)
    }
}

/// A channel in confirm mode, on a dedicated connection.
pub struct Publisher {
    connection: Connection,
    pub channel: Channel,
    pub properties: BasicProperties,
}

impl Publisher {
    pub async fn open(run: &Run) -> Result<Self> {
        let connection = connect(run).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let mut properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_delivery_mode(2);
        if run.workload.headers > 0 {
            properties = properties.with_headers(build_headers(run.workload.header_pairs()));
        }
        Ok(Self { connection, channel, properties })
    }

    pub async fn publish_order(&self, order: Order) -> Result<PublisherConfirm> {
        self.publish_to(QUEUE, &order.encode()?, self.properties.clone()).await
    }

    pub async fn publish_to(
        &self,
        queue: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> Result<PublisherConfirm> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        Ok(self.channel.basic_publish("".into(), queue.into(), options, body, properties).await?)
    }

    pub async fn close(self) -> Result<()> {
        self.channel.close(200, "done".into()).await?;
        close(self.connection).await
    }
}

pub fn build_headers(
    pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> FieldTable {
    let mut headers = FieldTable::default();
    for (key, value) in pairs {
        headers.insert(key.as_ref().into(), AMQPValue::LongString(value.as_ref().into()));
    }
    headers
}

pub async fn wait_for_confirm(confirm: PublisherConfirm) -> Result<()> {
    ensure!(confirm.await?.is_ack(), "the broker nacked a publish");
    Ok(())
}
