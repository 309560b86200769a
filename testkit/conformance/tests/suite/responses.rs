//! Handler return values and handler timeouts.

use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Blocking};
use rabbitkit_testkit::TestBroker;

test_all_drivers!(
    handler_output_is_published_and_the_reply_is_correlated,
    unroutable_handler_output_fails_the_attempt_and_sends_no_reply,
    reply_without_a_destination_is_dropped,
    spring_reply_address_is_used_only_for_amq_direct,
    reply_without_a_correlation_id_matches_the_only_pending_request,
    handler_timeout_is_retried_and_excludes_middleware_time,
    blocking_handler_observes_its_deadline_and_keeps_its_result,
);

pub fn create_request(id: &str) -> Outgoing {
    Outgoing::new("", "q", "").reply_to("replies").correlation_id(id)
}

fn declare_output_queues<M: 'static>(
    router: Router<M>,
    settled: &Recorder<Settlement>,
) -> Router<M> {
    router
        .declare(Queue::classic("out"))
        .declare(Queue::classic("replies"))
        .observe(settled.create_observer())
}

fn handler_output_is_published_and_the_reply_is_correlated<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let handler =
        || finish_with_value((vec![Outgoing::new("", "out", "event"); 2], Reply(Json(7))));
    harness
        .start(declare_output_queues(Router::new().route(Queue::classic("q"), handler), &settled));
    harness.send(create_request("c1"));
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Ack]);
    assert_eq!(harness.get_messages("out").len(), 2);
    let reply = harness.get_messages("replies").remove(0);
    assert_eq!(reply.body(), "7");
    assert_eq!(reply.properties().correlation_id, Some("c1".into()));
}

fn unroutable_handler_output_fails_the_attempt_and_sends_no_reply<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let handler = || finish_with_value((Reply("done"), Outgoing::new("", "nowhere", "")));
    let queue = Queue::classic("q").retry(Retry::after([millis(20)]));
    harness.start(declare_output_queues(Router::new().route(queue, handler), &settled));
    harness.send(create_request("c1"));
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Retry, Settlement::DeadLetter]);
    assert_eq!(harness.get_depth("replies"), 0);
}

fn reply_without_a_destination_is_dropped<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let router = Router::new().route(Queue::classic("q"), || finish_with_value(Reply("done")));
    harness.start(router.observe(settled.create_observer()));
    harness.send(create_request("its queue is missing"));
    harness.publish("", "q", "");
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Ack; 2]);
}

fn spring_reply_address_is_used_only_for_amq_direct<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let router = Router::new()
        .route(Queue::classic("q"), || finish_with_value(Reply("done")))
        .declare(Queue::classic("spring").bind(Exchange::direct("amq.direct"), "client-1"))
        .declare(Queue::classic("events").bind(Exchange::fanout("shop"), ""))
        .declare(Queue::classic("shop/replies"));
    harness.start(router.observe(settled.create_observer()));
    for address in ["amq.direct/client-1", "shop/replies", "shop/deleted", "amq.direct/unbound"] {
        harness.send(create_request("c1").reply_to(address));
    }
    assert_eq!(harness.wait_for_entries(&settled, 4), [Settlement::Ack; 4]);
    assert_eq!(
        ["spring", "shop/replies", "events"].map(|queue| harness.get_depth(queue)),
        [1, 1, 0]
    );
}

fn reply_without_a_correlation_id_matches_the_only_pending_request<H: TestHarness>(mut harness: H) {
    let replies = Recorder::new();
    let echo = |message: Message| {
        let reply_to = message.properties().reply_to.as_ref().unwrap().to_string();
        let reply = Outgoing::new("", reply_to, message.body().clone());
        finish_with_value(reply.allow_unroutable().without_propagation())
    };
    let caller_replies = replies.clone();
    let caller = move |text: String, io: HandlerIo| {
        let replies = caller_replies.clone();
        finish_after(async move {
            let reply = io.0.request(Outgoing::new("", "echo", text), secs(10)).await;
            replies.push(reply.map(|reply| reply.body().clone()));
            Ok(())
        })
    };
    let echo_queue = Queue::classic("echo").concurrency(2);
    harness.start(Router::new().route(echo_queue, echo).route(Queue::classic("caller"), caller));
    for text in ["a", "b", "c"] {
        harness.publish("", "caller", text);
    }
    assert_eq!(harness.wait_for_entries(&replies, 3), ["a", "b", "c"].map(|text| Ok(text.into())));
}

#[test]
fn nacked_handler_output_retries_the_message() {
    let handler = || async { Ok(Outgoing::new("", "out", "")) };
    let router = Router::<Async>::new()
        .route(Queue::quorum("q"), handler)
        .route(Queue::quorum("plain"), || async { Ok(()) });
    let mut broker = TestBroker::start(router.declare(Queue::quorum("out")));
    broker.nack_next_publish_to("out");
    broker.publish("", "q", "");
    broker.advance_until_idle();
    assert_eq!(broker.settlements("q"), [Settlement::Retry, Settlement::Ack]);
    assert_eq!(broker.depth("out"), 1);
}

#[test]
fn invalid_handler_output_is_not_retried() {
    let router =
        Router::<Blocking>::new().route(Queue::quorum("q"), || Outgoing::new("", "\0", ""));
    let mut broker = TestBroker::start(router);
    broker.publish("", "q", "");
    assert_eq!(broker.settlements("q"), [Settlement::DeadLetter]);
}

/// A user-defined middleware that sleeps for 200 ms, then records the outcome of the attempt.
struct SlowMiddleware(Recorder<&'static str>);

impl Middleware for SlowMiddleware {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        cx.sleep(millis(200)).await;
        let outcome = next.run(cx).await;
        self.0.push(outcome.as_ref().err().map_or("ok", Failure::error_type));
        outcome
    }
}

fn handler_timeout_is_retried_and_excludes_middleware_time<H: TestHarness>(mut harness: H) {
    let outcomes = Recorder::new();
    let handler = |Attempt(attempt), io: HandlerIo| {
        finish_after(async move {
            io.sleep(if attempt == 1 { secs(600) } else { millis(1) }).await;
            Ok(())
        })
    };
    let queue = Queue::classic("q").timeout(millis(150)).retry(Retry::after([millis(20)]));
    harness.start(Router::new().route(queue, handler).layer(SlowMiddleware(outcomes.clone())));
    harness.publish("", "q", "");
    assert_eq!(harness.wait_for_entries(&outcomes, 2), ["Timeout", "ok"]);
}

fn blocking_handler_observes_its_deadline_and_keeps_its_result<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let is_blocking = std::any::type_name::<H::Mode>().ends_with("Blocking");
    let handler = move |deadline: Deadline, io: HandlerIo| {
        assert!(deadline.remaining() <= millis(30));
        // Only a blocking handler may block.
        if is_blocking {
            io.0.runtime().block_on(io.sleep(millis(60)));
            assert_eq!(deadline.check().unwrap_err().error_type(), "Timeout");
        }
        finish_with_value(Outgoing::new("", "out", "late"))
    };
    let router = Router::new().route(Queue::classic("q").timeout(millis(30)), handler);
    harness.start(declare_output_queues(router, &settled));
    harness.publish("", "q", "");
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Ack]);
    assert_eq!(harness.get_depth("out"), 1);
}
