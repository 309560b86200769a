use rabbitkit_sync::prelude::*;

// The error for `thread::spawn` would quote standard library source, which may not be installed.
fn spawn<T>(_: impl FnOnce() -> T + Send) {}

fn run_elsewhere(broker: SyncBroker) {
    spawn(move || broker.run());
}

fn main() {}
