use rabbitkit_async::prelude::*;

fn bill() {}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
