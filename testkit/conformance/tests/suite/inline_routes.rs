//! Routes that share the owner thread of a blocking broker.

use rabbitkit_conformance::*;
use rabbitkit_core::CallError;

test_all_drivers!(
    slow_route_does_not_starve_a_fast_route,
    handler_sends_rpc_to_another_route_of_its_service,
    rpc_to_the_callers_own_queue_fails_with_the_cause,
);

fn slow_route_does_not_starve_a_fast_route<H: TestHarness>(mut harness: H) {
    let slow = Recorder::new();
    let fast = Recorder::new();
    let fixed = Queue::quorum("fixed").prefetch(50);
    harness.start(
        Router::new()
            .declare(Queue::quorum("slow"))
            .declare(Queue::quorum("fast"))
            .declare(fixed.clone()),
    );
    harness.publish_numbers("slow", 0..100);
    harness.publish_numbers("fast", 0..500);
    harness.publish_numbers("fixed", 0..100);
    let slow_recorder = slow.clone();
    let slow_handler = move |io: HandlerIo| {
        slow_recorder.push(());
        finish_after(async move {
            io.sleep(secs(1)).await;
            Ok(())
        })
    };
    let router = Router::new().route(Queue::quorum("slow"), slow_handler);
    harness.start(
        router
            .route(Queue::quorum("fast"), fast.create_number_handler())
            .route(fixed, fast.create_number_handler()),
    );
    harness.wait_for_entries(&fast, 600);
    assert!(slow.count() <= 10, "{} slow handlers ran first", slow.count());
}

type Replies = Recorder<Result<u32, CallError>>;

/// Returns a handler that sends its number as an RPC request to `exchange` with `routing_key`.
fn build_caller(
    exchange: &'static str,
    routing_key: &'static str,
    timeout_secs: u64,
    replies: &Replies,
) -> impl Fn(Json<u32>, HandlerIo) -> HandlerFuture + use<> {
    let replies = replies.clone();
    move |number, HandlerIo(client)| {
        let replies = replies.clone();
        finish_after(async move {
            let request = Outgoing::new(exchange, routing_key, number);
            replies.push(client.call::<Json<u32>>(request, secs(timeout_secs)).await);
            Ok(())
        })
    }
}

fn handler_sends_rpc_to_another_route_of_its_service<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    let double = |Json::<u32>(number)| finish_with_value(Reply(Json(number * 2)));
    let bound = Queue::quorum("bound").bind(Exchange::direct("rpc"), "double");
    harness.start(Router::new().declare(bound));
    harness.start(
        Router::new()
            .route(Queue::quorum("first"), build_caller("", "double", 30, &replies))
            .route(Queue::quorum("second"), build_caller("rpc", "double", 30, &replies))
            .route(Queue::quorum("double"), double)
            .route(Queue::existing("bound"), double),
    );
    harness.publish_numbers("first", 1..4);
    assert_eq!(harness.wait_for_entries(&replies, 3), [Ok(2), Ok(4), Ok(6)]);
    harness.publish_numbers("second", 4..6);
    assert_eq!(harness.wait_for_entries(&replies, 5)[3..], [Ok(8), Ok(10)]);
}

fn rpc_to_the_callers_own_queue_fails_with_the_cause<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    harness.start(Router::new().route(Queue::quorum("q"), build_caller("", "q", 1, &replies)));
    harness.publish_numbers("q", 0..1);
    let error = harness.wait_for_entries(&replies, 1).remove(0).unwrap_err();
    let is_inline = harness.status().snapshot().consumers[0].inline;
    let expected = if is_inline { "its own inline handler" } else { "timed out after 1s" };
    assert!(error.to_string().contains(expected), "{error}");
}
