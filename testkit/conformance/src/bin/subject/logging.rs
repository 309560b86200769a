//! Services that write their logs to standard output.

use rabbitkit_conformance::*;
use rabbitkit_core::DeadLetter;
use rabbitkit_testkit::live::wait_until;
use std::{env, time::Duration};

/// Starts and stops 20 services, and prints only warnings and errors.
pub fn run_clean_stops<D: Driver>() -> Result<(), Error> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    (0..20).try_for_each(|_| {
        let service = D::start(Config::from_env()?, secs(25), Router::new())?;
        service.handle.stop();
        (service.join)()
    })
}

/// Sends one message through a service, and prints every log record and `Debug` representation.
pub fn run_traced_session<D: Driver>(timeout: Duration) -> Result<(), Error> {
    // The subscriber also captures the `log` crate's records.
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
    let config = Config::from_env()?.start_timeout(timeout).connect_timeout(timeout);
    println!("{config:#?}");
    println!("{:?}", rabbitkit_sync::SyncBroker::builder(config.clone()));
    println!("{:?}", rabbitkit_async::AsyncBroker::builder(config.clone()));

    let url = env::var("AMQP_URL").unwrap();
    let dead_letters = Recorder::new();
    let url_leaking_handler =
        move || finish_now(Err(Failure::permanent(format!("cannot reach {url}"))));
    let router = Router::new().route(
        Queue::classic("q").retry(Retry::none()).dead_letter_queue("dead"),
        url_leaking_handler,
    );
    let running = D::start(config.clone(), secs(25), router)?;
    let router =
        Router::new().route(Queue::existing("dead"), dead_letters.create_handler(DeadLetter::read));
    let dlq_consumer = D::start(config, secs(25), router)?;
    D::send(&running.publisher, Outgoing::new("", "q", "x"))?;
    let dead_letter = wait_until("the message is dead-lettered", || dead_letters.take().pop());
    println!("{dead_letter:?} {:?}", dead_letter.message.headers());
    for service in [running, dlq_consumer] {
        println!("{:?} {:?}", service.handle, service.handle.status());
        service.handle.stop();
        (service.join)()?;
    }
    Ok(())
}
