use rabbitkit_sync::prelude::*;

struct Order;

fn bill(_: Order) {}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
