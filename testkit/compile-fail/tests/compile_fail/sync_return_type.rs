use rabbitkit_sync::prelude::*;

struct Receipt;

fn bill() -> Receipt {
    Receipt
}

fn main() {
    let _ = Router::new().route(Queue::quorum("orders"), bill);
}
