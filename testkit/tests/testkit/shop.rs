//! The sample order service that most of these tests run.

use rabbitkit_core::{Blocking, FromMessage, IntoBody, Router, driver::PublishClient, prelude::*};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Order {
    pub id: u64,
}

/// The equivalent of each broker crate's `Publisher`, without a real transport.
pub struct Publisher(pub PublishClient);

impl Publisher {
    pub fn publish(
        &self,
        exchange: &str,
        key: &str,
        body: impl IntoBody,
    ) -> Result<(), PublishError> {
        self.0.runtime().block_on(self.0.publish(Outgoing::new(exchange, key, body)))
    }
}

impl From<PublishClient> for Publisher {
    fn from(client: PublishClient) -> Self {
        Self(client)
    }
}

impl<M> FromMessage<M> for Publisher {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.publish_client().clone()))
    }
}

pub fn bill_order(Json(order): Json<Order>, publisher: Publisher) -> Outcome {
    Ok(publisher.publish("billing", "invoice.due", Json(&order))?)
}

pub fn create_orders_queue() -> Queue {
    Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*").concurrency(8)
}

pub fn create_invoices_router() -> Router<Blocking> {
    Router::new().declare(Queue::quorum("invoices").bind(Exchange::topic("billing"), "invoice.*"))
}

pub fn create_router() -> Router<Blocking> {
    create_invoices_router().route(create_orders_queue(), bill_order)
}

pub fn create_order(id: u64) -> Outgoing {
    Outgoing::new("shop", "order.created", Json(Order { id }))
}
