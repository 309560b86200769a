//! The flow of the correlation id, the causation id and chosen headers.

use crate::transforms::{apply_transform, create_shop_exchange, create_signing};
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Blocking, FieldValue, ShortStr};
use rabbitkit_testkit::TestBroker;
use std::thread;

test_all_drivers!(
    context_reaches_every_output_of_a_retried_handler,
    context_crosses_an_rpc,
    large_signed_output_has_the_context,
    batch_propagates_for_each_message_only,
    covered_headers_cannot_be_altered,
);

const COVERAGE_HEADER: &str = "x-rabbitkit-sign-headers";

/// Returns `correlation id/causation id/tenant`, with `-` for an absent value.
fn describe_context(message: &Message) -> String {
    let correlation_id = message.properties().correlation_id.as_ref().and_then(ShortStr::to_str);
    let tenant = message.headers().get("tenant-id").and_then(FieldValue::as_str);
    [correlation_id, message.causation_id(), tenant].map(|value| value.unwrap_or("-")).join("/")
}

fn create_input() -> Outgoing {
    Outgoing::new("shop", "in", "order")
        .message_id("m1")
        .correlation_id("c1")
        .header("tenant-id", "acme")
        .header("private", "secret")
}

fn create_output() -> Outgoing {
    Outgoing::new("", "out", "")
}

fn create_input_queue() -> Queue {
    Queue::classic("in").bind(create_shop_exchange(), "in").retry(Retry::after([millis(20)]))
}

fn create_router<M: 'static>() -> Router<M> {
    Router::new().declare(Queue::classic("out")).propagate_headers(["tenant-id"])
}

fn wait_for_contexts(harness: &mut impl TestHarness, count: usize) -> Vec<String> {
    harness.wait_for_depth("out", count);
    harness.get_messages("out").iter().map(describe_context).collect()
}

/// Returns the messages that `create_outputs` publishes for `input`.
fn run_handler(input: Outgoing, create_outputs: fn(Message) -> Vec<Outgoing>) -> Vec<Message> {
    let router = create_router::<Blocking>().route(create_input_queue(), create_outputs);
    let mut broker = TestBroker::start(router);
    broker.publish_all([input]);
    broker.messages("out")
}

fn context_reaches_every_output_of_a_retried_handler<H: TestHarness>(mut harness: H) {
    struct Audit;

    impl Middleware for Audit {
        async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
            cx.publish(create_output()).await?;
            next.run(cx).await
        }
    }

    let handler = |Attempt(attempt), io: HandlerIo| match attempt {
        1 => finish_after(async move {
            io.0.publish(create_output()).await?;
            Err(Failure::transient("once"))
        }),
        _ => finish_with_value((create_output(), Reply("done"))),
    };
    let router = create_router().route(create_input_queue(), handler);
    harness.start(router.layer(Dedup::new(MemoryStore::new())).layer(Audit));
    harness.send(create_input().reply_to("out"));
    harness.wait_for_depth("out", 5);
    for message in harness.get_messages("out") {
        assert_eq!(describe_context(&message), "c1/m1/acme");
        assert_eq!(message.headers().len(), 2, "{:?}", message.headers());
    }
}

fn context_crosses_an_rpc<H: TestHarness>(mut harness: H) {
    let call = |io: HandlerIo| {
        finish_after(async move {
            let request = Outgoing::new("", "prices", "").message_id("m2");
            let reply = io.0.request(request, secs(60)).await?;
            assert_eq!(reply.body(), "750");
            Ok(io.0.publish(create_output()).await?)
        })
    };
    let serve = || finish_with_value((create_output(), Reply("750")));
    harness.start(
        create_router().route(create_input_queue(), call).route(Queue::classic("prices"), serve),
    );
    harness.send(create_input());
    assert_eq!(wait_for_contexts(&mut harness, 2), ["c1/m2/acme", "c1/m1/acme"]);
}

fn large_signed_output_has_the_context<H: TestHarness>(mut harness: H) {
    let create_covering = || create_signing(1).cover_headers(["tenant-id"]);
    let received = Recorder::new();
    let enlarge = || finish_with_value(Outgoing::new("", "large", vec![7_u8; 300 << 10]));
    let record = received.create_handler(|message: Message| describe_context(&message));
    let router =
        create_router().route(create_input_queue(), enlarge).route(Queue::quorum("large"), record);
    harness.start(router.transform(create_covering()));
    harness.send(apply_transform(create_covering(), create_input()));
    assert_eq!(harness.wait_for_entries(&received, 1), ["c1/m1/acme"]);
}

fn batch_propagates_for_each_message_only<H: TestHarness>(mut harness: H) {
    let outputs = Recorder::new();
    let recorder = outputs.clone();
    let handler = move |messages: Vec<Propagation>, whole_batch: Propagation| {
        for propagation in messages.iter().chain([&whole_batch]) {
            let mut output = create_output();
            propagation.apply(&mut output);
            recorder.push(output);
        }
        BatchOutcomes(vec![Ok(()); messages.len()])
    };
    let queue = create_input_queue().prefetch(2);
    harness.start(create_router().route_batch(queue, Batching::new(2, secs(60)), handler));
    harness.send(create_input());
    harness
        .send(create_input().message_id("m2").correlation_id("c2").header("tenant-id", "globex"));
    for output in harness.wait_for_entries(&outputs, 3) {
        harness.send(output);
    }
    assert_eq!(wait_for_contexts(&mut harness, 3), ["c1/m1/acme", "c2/m2/globex", "-/-/-"]);
}

fn covered_headers_cannot_be_altered<H: TestHarness>(mut harness: H) {
    let create_covering = || create_signing(1).cover_headers(["tenant-id", "role"]);
    let received = Recorder::new();
    let record = received.create_handler(|message: Message| describe_context(&message));
    let handler = move |Attempt(attempt), message: Message| match attempt {
        1 => finish_now(Err(Failure::transient("once"))),
        _ => record(message),
    };
    harness.start(Router::new().route(create_input_queue(), handler).transform(create_covering()));
    let signed = apply_transform(create_covering(), create_input());
    let remove_headers = |names: &[&str]| {
        let mut message = signed.clone();
        message.properties_mut().headers.retain(|name, _| names.iter().all(|other| name != other));
        message
    };
    let altered = [
        signed.clone().header("tenant-id", "globex"),
        signed.clone().header("Tenant_Id", "globex"),
        signed.clone().header("role", "admin"),
        remove_headers(&["tenant-id"]),
        remove_headers(&["tenant-id", COVERAGE_HEADER]),
    ];
    for message in altered {
        harness.send(message);
    }
    harness.send(signed.header("private", "not covered"));
    for letter in harness.wait_for_dead_letters("in", 5) {
        assert_eq!(letter.error.unwrap(), "a signed header was altered, added or removed");
    }
    assert_eq!(harness.wait_for_entries(&received, 1), ["c1/-/acme"]);
}

#[test]
fn signatures_with_and_without_headers_interoperate() {
    let is_accepted = |sender: &Signing, receiver: &Signing, message: Outgoing| {
        let router = Router::<Blocking>::new().route(create_input_queue(), || ());
        let mut broker = TestBroker::start(router.transform(receiver.clone()));
        broker.publish_all([apply_transform(sender.clone(), message)]);
        broker.settlements("in") == [Settlement::Ack]
    };
    let plain = create_signing(1);
    let covering = create_signing(1).cover_headers(["tenant-id"]);
    let migrating = covering.clone().accept_unsigned_headers();
    let rotated = create_signing(2).also_accept([1; 32]).unwrap().cover_headers(["Tenant_Id"]);
    assert!(is_accepted(&covering, &plain, create_input()));
    assert!(is_accepted(&covering, &rotated, create_input()));
    assert!(is_accepted(&plain, &covering, Outgoing::new("shop", "in", "no tenant")));
    assert!(is_accepted(&plain, &migrating, create_input()));
    assert!(!is_accepted(&plain, &covering, create_input()));
    assert!(!is_accepted(&create_signing(1).cover_headers(["role"]), &covering, create_input()));
}

fn publish_from_thread(publisher: rabbitkit_sync::Publisher) {
    thread::spawn(move || publisher.send(create_output()).unwrap()).join().unwrap();
}

#[test]
fn context_crosses_a_thread_in_memory() {
    let mut broker = TestBroker::start(
        create_router::<Blocking>().route(create_input_queue(), publish_from_thread),
    );
    broker.publish_all([create_input()]);
    assert_eq!(describe_context(&broker.messages("out")[0]), "c1/m1/acme");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn context_crosses_a_thread() {
    let mut harness = LiveHarness::<SyncDriver>::default();
    harness.start(create_router().route(create_input_queue(), publish_from_thread));
    harness.send(create_input());
    assert_eq!(wait_for_contexts(&mut harness, 1), ["c1/m1/acme"]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn context_crosses_a_task() {
    async fn publish_from_task(publisher: rabbitkit_async::Publisher) -> anyhow::Result<()> {
        Ok(tokio::spawn(async move { publisher.send(create_output()).await }).await??)
    }
    let mut harness = LiveHarness::<AsyncDriver>::default();
    harness.start(create_router::<Async>().route(create_input_queue(), publish_from_task));
    harness.send(create_input());
    assert_eq!(wait_for_contexts(&mut harness, 1), ["c1/m1/acme"]);
}

#[test]
fn publisher_outside_the_arguments_needs_explicit_propagation() {
    let publishers = Recorder::<rabbitkit_sync::Publisher>::new();
    let handler = |State(publishers): State<Recorder<rabbitkit_sync::Publisher>>,
                   propagation: Propagation| {
        let mut output = create_output();
        propagation.apply(&mut output);
        publishers.entries()[0].send(create_output())?;
        publishers.entries()[0].send(output)
    };
    let router = create_router::<Blocking>().route(create_input_queue(), handler);
    let mut broker = TestBroker::start(router.state(publishers.clone()));
    publishers.push(broker.publisher());
    broker.publish_all([create_input()]);
    let contexts: Vec<_> = broker.messages("out").iter().map(describe_context).collect();
    assert_eq!(contexts, ["-/-/-", "c1/m1/acme"]);
}

#[test]
fn explicit_values_take_precedence() {
    let outputs = run_handler(create_input(), |message| {
        let mut stripped = Outgoing::forward("", "out", &message);
        stripped.properties_mut().headers.remove("tenant-id");
        stripped.properties_mut().correlation_id = None;
        vec![
            create_output().correlation_id("c2").header("tenant-id", "globex"),
            create_output().header("x-rabbitkit-causation-id", "m0").header("Tenant_Id", "globex"),
            create_output().without_propagation(),
            stripped,
        ]
    });
    let contexts: Vec<_> = outputs.iter().map(describe_context).collect();
    assert_eq!(contexts, ["c2/m1/globex", "c1/m0/-", "-/-/-", "-/m1/-"]);
}

#[test]
fn manual_reply_gets_the_correlation_id_of_its_request() {
    let request = Outgoing::new("", "in", "").message_id("m1").reply_to("out");
    let nested = request.clone().correlation_id("r1").header("x-rabbitkit-correlation-id", "c1");
    for (request, expected) in [(nested, "r1/m1/-"), (request, "-/m1/-")] {
        assert_eq!(describe_context(&run_handler(request, |_| vec![create_output()])[0]), expected);
    }
}

#[test]
fn celery_task_keeps_its_id_as_correlation_id() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Ping {
        count: u32,
    }

    impl CeleryTask for Ping {
        const NAME: &str = "ping";
    }

    let outputs = run_handler(create_input(), |_| {
        vec![Outgoing::task_for_queue("out", &Ping { count: 1 }).message_id("t1")]
    });
    assert_eq!(describe_context(&outputs[0]), "t1/m1/acme");
}

#[test]
fn message_id_starts_a_conversation() {
    for input in [Outgoing::new("", "in", ""), Outgoing::new("", "in", "").correlation_id("")] {
        let outputs = run_handler(input.message_id("m1"), |_| vec![create_output()]);
        assert_eq!(describe_context(&outputs[0]), "m1/m1/-");
    }
}

#[test]
fn header_names_of_nested_routers_add_up_and_match_any_spelling() {
    let inner =
        Router::new().route(create_input_queue(), create_output).propagate_headers(["user"]);
    let mut broker = TestBroker::start(create_router::<Blocking>().merge(inner));
    broker.publish_all([Outgoing::new("", "in", "").header("Tenant_Id", 4).header("user", "ada")]);
    let output = broker.messages("out").remove(0);
    assert_eq!(output.header("Tenant_Id"), Some(4.into()));
    assert_eq!(output.header("user"), Some("ada".into()));
}

#[test]
fn forward_gets_a_new_causation_id_and_keeps_its_derived_id() {
    fn create_forwards(message: Message) -> Vec<Outgoing> {
        let plain = Outgoing::forward("", "out", &message);
        let modified = plain.clone().header("step", 2);
        vec![plain.clone(), plain, modified.clone(), modified]
    }
    let input =
        Outgoing::new("", "in", "").message_id("m1").header("x-rabbitkit-causation-id", "m0");
    let propagated = run_handler(input.clone(), create_forwards);
    let unchanged = run_handler(input, |message| {
        create_forwards(message).into_iter().map(Outgoing::without_propagation).collect()
    });
    assert_eq!(propagated.len(), 4);
    for (propagated, unchanged) in propagated.iter().zip(&unchanged) {
        assert_eq!(describe_context(propagated), "m1/m1/-");
        assert_eq!(describe_context(unchanged), "-/m0/-");
        assert_eq!(propagated.message_id(), unchanged.message_id());
    }
}

#[test]
fn presigned_message_is_not_changed() {
    let signed = apply_transform(create_signing(1), Outgoing::new("shop", "verified", ""));
    let verifier = Router::new()
        .route(Queue::classic("verified").bind(create_shop_exchange(), "verified"), || ())
        .transform(create_signing(1));
    let router = create_router::<Blocking>()
        .route(create_input_queue(), move || signed.clone().untransformed())
        .merge(verifier);
    let mut broker = TestBroker::start(router);
    broker.publish_all([create_input()]);
    assert_eq!(broker.settlements("verified"), [Settlement::Ack]);
}
