use rabbitkit_async::prelude::*;

struct Receipt;

async fn bill() -> Receipt {
    Receipt
}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
