//! `AsyncTestBroker`, with handlers that use tokio.

use crate::shop::{Publisher, SECOND, create_order, create_orders_queue};
use rabbitkit_core::{Async, PublishFailureCause, Router, prelude::*};
use rabbitkit_testkit::AsyncTestBroker;
use std::{io::Write, net::TcpListener, thread, time::Duration};
use tokio::{io::AsyncReadExt, net::TcpStream, time::Instant, time::sleep};

async fn sleep_and_fail_first_attempt(Attempt(attempt): Attempt) -> Outcome {
    sleep(SECOND * 5).await;
    if attempt == 1 { Err(Failure::transient("the first attempt fails")) } else { Ok(()) }
}

fn create_slow_router() -> Router<Async> {
    Router::new().route(create_orders_queue(), sleep_and_fail_first_attempt)
}

#[tokio::test(start_paused = true)]
async fn advance_fires_tokio_and_broker_timers_in_order() {
    let started_at = Instant::now();
    let mut broker = AsyncTestBroker::start(create_slow_router()).await;
    broker.publish_all([create_order(1)]).await;
    assert_eq!((broker.settlements("orders").len(), started_at.elapsed()), (0, Duration::ZERO));
    broker.advance(SECOND * 11 - Duration::from_millis(1)).await;
    assert_eq!(broker.settlements("orders"), [Settlement::Retry]);
    broker.advance(Duration::from_millis(1)).await;
    assert_eq!(broker.settlements("orders"), [Settlement::Retry, Settlement::Ack]);
    assert_eq!((started_at.elapsed(), broker.elapsed()), (SECOND * 11, SECOND * 11));
}

#[tokio::test(start_paused = true)]
async fn advance_until_idle_returns_when_handlers_finish() {
    let mut broker = AsyncTestBroker::start(create_slow_router()).await;
    broker.publish_all((0..8).map(create_order)).await;
    broker.advance_until_idle().await;
    assert_eq!((broker.settlements("orders").len(), broker.elapsed()), (16, SECOND * 11));
}

#[tokio::test(start_paused = true)]
async fn task_spawned_by_handler_completes_before_publish_returns() {
    let spawn_task = async || -> Outcome { Ok(tokio::spawn(tokio::task::yield_now()).await?) };
    let mut broker =
        AsyncTestBroker::start(Router::new().route(create_orders_queue(), spawn_task)).await;
    broker.publish_all((0..100).map(create_order)).await;
    assert_eq!(broker.settlements("orders"), [Settlement::Ack; 100]);
}

#[tokio::test]
async fn handler_can_await_socket_io() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || listener.accept().unwrap().0.write_all(b"!").unwrap());
    let read_socket =
        move || async move { Ok(_ = TcpStream::connect(address).await?.read_u8().await?) };
    let mut broker =
        AsyncTestBroker::start(Router::new().route(create_orders_queue(), read_socket)).await;
    broker.publish_all([create_order(1)]).await;
    broker.advance_until_idle().await;
    assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
    server.join().unwrap();
}

#[tokio::test(start_paused = true)]
async fn publisher_is_driven_by_background_task() {
    let broker = AsyncTestBroker::start(create_slow_router()).await;
    let Publisher(client) = broker.publisher();
    sleep(SECOND * 60).await;
    assert_eq!(client.publish(create_order(1)).await, Ok(()));
    broker.lose_next_confirm_from("shop");
    assert_eq!(
        client.publish(create_order(2)).await,
        Err(PublishError::Unknown(PublishFailureCause::TimedOut(Duration::from_secs(10))))
    );
    assert_eq!(broker.elapsed(), SECOND * 70);
}

#[tokio::test(start_paused = true)]
async fn stop_waits_for_handler_until_drain_timeout() {
    for (timeout_secs, expected_secs, expects_ok) in [(25, 5, true), (2, 2, false)] {
        let builder = AsyncTestBroker::builder().drain_timeout(SECOND * timeout_secs);
        let mut broker = builder.start(create_slow_router()).await;
        broker.publish_all([create_order(1)]).await;
        assert_eq!(
            (broker.stop().await.is_ok(), broker.elapsed()),
            (expects_ok, SECOND * expected_secs)
        );
        broker.restart(create_slow_router()).await.unwrap();
        broker.advance_until_idle().await;
        assert_eq!(broker.settlements("orders").last(), Some(&Settlement::Ack));
    }
}

#[tokio::test(start_paused = true)]
async fn chaos_runs_on_tokio_clock() {
    for seed in 0..5 {
        let router = Router::new().route(create_orders_queue(), || sleep(Duration::from_millis(3)));
        let mut broker = AsyncTestBroker::builder().chaos(seed).start(router).await;
        broker.publish_all((0..20).map(create_order)).await;
        broker.advance_until_idle().await;
        assert!(broker.settlements("orders").len() >= 20);
        assert_eq!((broker.depth("orders"), broker.queue("orders").unsettled), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "is never woken")]
async fn handler_that_is_never_woken_panics() {
    let mut broker = AsyncTestBroker::start(
        Router::new().route(create_orders_queue(), std::future::pending::<()>),
    )
    .await;
    broker.publish_all([create_order(1)]).await;
    broker.advance_until_idle().await;
}
