use rabbitkit_async::prelude::*;

async fn bill(acker: Acker) {
    let _ = acker.ack().await;
    let _ = acker.requeue().await;
}

fn main() {}
