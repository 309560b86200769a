use rabbitkit_sync::prelude::*;

async fn bill() {}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
