//! The publisher for the other outboxes, which have none of their own.

use crate::{queue::QUEUE, run::Run};
use anyhow::{Result, ensure};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties,
    options::BasicPublishOptions,
};
use std::sync::Arc;

/// Publishes as rabbitkit does: persistent, mandatory, confirmed and with a message id.
#[derive(Clone)]
pub struct LapinPublisher {
    channel: Channel,
    _connection: Arc<Connection>,
}

impl LapinPublisher {
    pub async fn connect(run: &Run) -> Result<Self> {
        let connection =
            Connection::connect(&run.amqp_url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { channel, _connection: Arc::new(connection) })
    }

    /// Publishes `body` and waits for its confirm. Concurrent calls overlap.
    pub async fn publish_body(&self, message_id: String, body: &[u8]) -> Result<()> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_delivery_mode(2)
            .with_message_id(message_id.into());
        let publishing =
            self.channel.basic_publish("".into(), QUEUE.into(), options, body, properties);
        let confirmation = publishing.await?.await?;
        ensure!(matches!(confirmation, Confirmation::Ack(None)), "the broker refused a publish");
        Ok(())
    }
}
