use rabbitkit_async::prelude::*;

struct Order;

async fn bill(_: Order) {}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
