//! A service on queue `q` that stops on signals. It prints the name of each step. The handler and
//! the optional steps each block until a line arrives on standard input.

use rabbitkit_async::AsyncBroker;
use rabbitkit_conformance::*;
use rabbitkit_core::Phase;
use rabbitkit_sync::SyncBroker;
use rabbitkit_testkit::live::wait_until;
use std::{io, thread, time::Duration};
use tokio::sync::oneshot;

const LONG_TIMEOUT: Duration = secs(3600);

pub struct Settings {
    queue: Queue,
    drain_timeout: Duration,
    has_startup_hook: bool,
    has_shutdown_hook: bool,
    outlives_broker: bool,
}

impl Settings {
    /// Parses the concurrency, the drain timeout in milliseconds, and the optional steps: `hook` at
    /// startup, `cleanup` at shutdown, and `linger` after the broker has stopped.
    pub fn parse(arguments: &[&str]) -> Self {
        Self {
            queue: Queue::classic("q").concurrency(arguments[0].parse().unwrap()),
            drain_timeout: millis(arguments[1].parse().unwrap()),
            has_startup_hook: arguments.contains(&"hook"),
            has_shutdown_hook: arguments.contains(&"cleanup"),
            outlives_broker: arguments.contains(&"linger"),
        }
    }
}

pub fn run_sync_service(
    Settings { queue, drain_timeout, has_startup_hook, has_shutdown_hook, outlives_broker }: Settings,
) -> Result<(), Error> {
    let mut builder =
        SyncBroker::builder(load_config()?).drain_timeout(drain_timeout).stop_on_signal();
    if has_startup_hook {
        builder = builder.on_startup(LONG_TIMEOUT, || block_on_input("hook"));
    }
    print_when_draining(builder.status());
    if has_shutdown_hook {
        builder = builder.on_shutdown(LONG_TIMEOUT, || block_on_input("cleanup"));
    }
    let builder = builder.on_shutdown(LONG_TIMEOUT, || println!("cleaned up"));
    let broker = builder.start(Router::new().route(queue, || block_on_input("handling")))?;
    println!("started");
    if !outlives_broker {
        return broker.run();
    }
    // Unlike `run`, `pump_for` does not drop the stopped broker.
    while broker.pump_for(LONG_TIMEOUT)? != Phase::Stopped {}
    block_on_input("linger");
    Ok(())
}

#[tokio::main]
pub async fn run_async_service(
    Settings { queue, drain_timeout, has_startup_hook, has_shutdown_hook, outlives_broker }: Settings,
) -> Result<(), Error> {
    let mut builder =
        AsyncBroker::builder(load_config()?).drain_timeout(drain_timeout).stop_on_signal();
    if has_startup_hook {
        builder = builder.on_startup(LONG_TIMEOUT, || await_input("hook"));
    }
    print_when_draining(builder.status());
    if has_shutdown_hook {
        builder = builder.on_shutdown(LONG_TIMEOUT, || await_input("cleanup"));
    }
    let builder = builder.on_shutdown(LONG_TIMEOUT, async || println!("cleaned up"));
    let broker = builder.start(Router::new().route(queue, || await_input("handling"))).await?;
    println!("started");
    broker.run().await?;
    if outlives_broker {
        await_input("linger").await;
    }
    Ok(())
}

/// Returns a configuration whose timeouts cannot end the process before the test's signal does.
fn load_config() -> Result<Config, Error> {
    Ok(Config::from_env()?.connect_timeout(LONG_TIMEOUT).start_timeout(LONG_TIMEOUT))
}

fn block_on_input(step: &str) {
    println!("{step}");
    io::stdin().read_line(&mut String::new()).unwrap();
}

async fn await_input(step: &'static str) {
    let (done_sender, done_receiver) = oneshot::channel();
    thread::spawn(move || {
        block_on_input(step);
        done_sender.send(())
    });
    done_receiver.await.unwrap();
}

fn print_when_draining(status: Status) {
    thread::spawn(move || {
        wait_until("the service is draining", || status.phase() >= Phase::Draining);
        println!("draining");
    });
}
