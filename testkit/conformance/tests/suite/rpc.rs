//! RPC over direct reply-to. A handler sends the requests, so the tests run on every driver.

use futures_util::future::join_all;
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, CallError, FailureKind};
use rabbitkit_testkit::TestBroker;
use std::time::Duration;

test_all_drivers!(
    concurrent_requests_receive_their_own_replies,
    remote_failure_reaches_the_caller_without_a_retry,
    acker_failure_reaches_the_caller,
    requests_time_out_and_pending_requests_are_bounded,
    disconnect_interrupts_a_request_and_the_next_succeeds,
    signed_and_compressed_rpc_succeeds,
);

type Replies = Recorder<Result<u32, CallError>>;

/// Adds the queue `trigger`, whose handler sends one concurrent RPC request to `target` for each
/// number in the message.
fn add_rpc_client<M: HandlerMode>(
    router: Router<M>,
    target: &'static str,
    timeout: Duration,
    replies: &Replies,
) -> Router<M> {
    let replies = replies.clone();
    Router::new().merge(router).route(
        Queue::classic("trigger").concurrency(2),
        move |Json::<Vec<u32>>(numbers), HandlerIo(io)| {
            let replies = replies.clone();
            finish_after(async move {
                let send_request =
                    |number| io.call::<Json<u32>>(Outgoing::new("", target, Json(number)), timeout);
                for reply in join_all(numbers.into_iter().map(send_request)).await {
                    replies.push(reply);
                }
                Ok(())
            })
        },
    )
}

fn double_number(Json(number): Json<u32>) -> HandlerFuture {
    match number {
        0 => finish_now(Err(Failure::transient("no zero at amqp://u:hunter2@h"))),
        1 => finish_with_value(Reply("not a number")),
        _ => finish_with_value(Reply(Json(number * 2))),
    }
}

fn create_rpc_server<M: HandlerMode>() -> Router<M> {
    Router::new().route(Queue::quorum("double").concurrency(4), double_number)
}

fn concurrent_requests_receive_their_own_replies<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    harness.start(add_rpc_client(create_rpc_server(), "double", secs(60), &replies));
    harness.publish("", "trigger", Json(Vec::from_iter(2..202)));
    assert_eq!(
        harness.wait_for_entries(&replies, 200),
        Vec::from_iter((2..202).map(|number| Ok(number * 2)))
    );
}

fn remote_failure_reaches_the_caller_without_a_retry<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    harness.start(add_rpc_client(create_rpc_server(), "double", secs(600), &replies));
    harness.publish("", "trigger", Json([0, 1]));
    let replies = harness.wait_for_entries(&replies, 2);
    let message = "no zero at amqp://u:***@h".into();
    assert_eq!(replies[0], Err(CallError::Remote { kind: FailureKind::Transient, message }));
    assert!(matches!(replies[1], Err(CallError::InvalidReply(_))), "{replies:?}");
    assert_eq!(harness.wait_for_dead_letters("double", 1)[0].attempts, 1);

    let replies = Recorder::new();
    harness.start(add_rpc_client(Router::new(), "nowhere", secs(600), &replies));
    harness.publish("", "trigger", Json([2]));
    assert!(matches!(
        harness.wait_for_entries(&replies, 1)[0],
        Err(CallError::Publish(PublishError::Unroutable(_)))
    ));
}

fn acker_failure_reaches_the_caller<H: TestHarness>(mut harness: H) {
    let fail_request = |acker| {
        finish_after(async { Ok(H::Mode::fail(acker, Failure::transient("unavailable")).await?) })
    };
    let replies = Recorder::new();
    harness.start(add_rpc_client(
        Router::new().route(Queue::quorum("q"), fail_request),
        "q",
        secs(600),
        &replies,
    ));
    harness.publish("", "trigger", Json([2]));
    let error = CallError::Remote { kind: FailureKind::Transient, message: "unavailable".into() };
    assert_eq!(harness.wait_for_entries(&replies, 1), [Err(error)]);
}

fn requests_time_out_and_pending_requests_are_bounded<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    let idle = Router::new().declare(Queue::classic("idle"));
    harness.start(add_rpc_client(idle, "idle", secs(3), &replies));
    harness.publish("", "trigger", Json(vec![2; 1025]));
    let mut expected = vec![Err(CallError::TimedOut(secs(3))); 1024];
    expected.push(Err(CallError::TooManyPending));
    assert_eq!(harness.wait_for_entries(&replies, 1025), expected);
    harness.wait_for_depth("idle", 0);
    harness.publish("", "trigger", Json([2]));
    assert_eq!(harness.wait_for_entries(&replies, 1026)[1025], Err(CallError::TimedOut(secs(3))));
}

fn disconnect_interrupts_a_request_and_the_next_succeeds<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    let started = Recorder::new();
    let gate = Gate::default();
    let gated_handler = create_gated_handler(&started, &gate);
    let recorder = started.clone();
    let handler = move |number: Json<u32>| {
        if recorder.count() == 0 { gated_handler(number) } else { double_number(number) }
    };
    let router = Router::new().route(Queue::quorum("double").concurrency(2), handler);
    harness.start(add_rpc_client(router, "double", secs(600), &replies));
    harness.publish("", "trigger", Json([5]));
    harness.wait_for_entries(&started, 1);
    harness.wait_until("the request is confirmed", |harness| {
        harness.status().snapshot().publishing.unwrap().unconfirmed == 0
    });
    harness.cut_connections();
    // The trigger message is redelivered, and its handler repeats the request.
    let replies = harness.wait_for_entries(&replies, 2);
    assert!(matches!(replies[..], [Err(CallError::Interrupted(_)), Ok(10)]), "{replies:?}");
}

#[test]
fn channel_retired_after_a_lost_confirm_receives_its_pending_reply() {
    // The `notes` publish shares the request's channel, because both use the default exchange.
    let slow_handler = async |Json(number): Json<u32>, HandlerIo(io)| {
        let publish_result = io.publish(Outgoing::new("", "notes", "")).await;
        Reply(Json(if publish_result.is_ok() { number } else { number + 100 }))
    };
    let router = Router::<Async>::new().route(Queue::quorum("slow"), slow_handler);
    let replies = Recorder::new();
    let router = router.declare(Queue::quorum("notes"));
    let mut broker = TestBroker::start(add_rpc_client(router, "slow", secs(60), &replies));
    broker.lose_next_confirm_from("notes");
    for number in [1, 2] {
        broker.publish("", "trigger", Json([number]));
        broker.advance_until_idle();
    }
    assert_eq!(replies.entries(), [Ok(101), Ok(2)]);
}

fn signed_and_compressed_rpc_succeeds<H: TestHarness>(mut harness: H) {
    // The trigger message is published unsigned, so a route without transforms signs and forwards
    // it.
    let replies = Recorder::new();
    let signing = Signing::new([7; 32]).unwrap();
    let inner = add_rpc_client(create_rpc_server(), "double", secs(60), &replies);
    let inner = inner.transform(Compression::gzip().threshold(0)).transform(signing.clone());
    harness.start(Router::new().merge(inner).route(
        Queue::classic("plain"),
        move |body: Bytes, HandlerIo(io)| {
            let io = io.transform(signing.clone());
            finish_after(async move { Ok(io.publish(Outgoing::new("", "trigger", body)).await?) })
        },
    ));
    harness.publish("", "plain", Json([21, 0]));
    let replies = harness.wait_for_entries(&replies, 2);
    assert!(matches!(replies[..], [Ok(42), Err(CallError::Remote { .. })]), "{replies:?}");
}
