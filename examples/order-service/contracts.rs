//! The messages of the order service.

use rabbitkit_async::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct OrderPlaced {
    pub order_id: i64,
    pub cents: i64,
}

impl Contract for OrderPlaced {
    const EXCHANGE: &str = "store";
    const ROUTING_KEY: &str = "order.placed";
}

#[derive(Deserialize, Serialize)]
pub struct OrderPaid {
    pub order_id: i64,
}

impl Contract for OrderPaid {
    const EXCHANGE: &str = "store";
    const ROUTING_KEY: &str = "order.paid";
}

#[derive(Deserialize, Serialize)]
pub struct PaymentOverdue {
    pub order_id: i64,
}

impl Contract for PaymentOverdue {
    const EXCHANGE: &str = "store";
    const ROUTING_KEY: &str = "payment.overdue";
}
