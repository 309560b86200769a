use rabbitkit_sync::prelude::*;

struct Order;

fn announce(publisher: Publisher) {
    let _ = publisher.publish("shop", "order.created", Order);
}

fn main() {}
