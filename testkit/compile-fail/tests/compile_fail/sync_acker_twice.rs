use rabbitkit_sync::prelude::*;

fn bill(acker: Acker) {
    let _ = acker.ack();
    let _ = acker.requeue();
}

fn main() {}
