//! Extractors, serializers, and dispatch to several handlers on one queue.

use rabbitkit_conformance::*;
use rabbitkit_core::{Acker, FieldValue, RouteValidator};
use serde::{Deserialize, Serialize};

test_all_drivers!(
    header_extractor_normalizes_names_and_coerces_types,
    header_error_names_the_header_and_omits_its_value,
    path_parameters_and_dispatch_survive_a_retry,
    optional_extractors_distinguish_absent_from_malformed,
    invalid_route_fails_at_start,
    dependency_is_built_once_and_finished_on_every_outcome,
    content_type_selects_the_serializer,
    dispatch_uses_the_first_match_and_dead_letters_unmatched_messages,
);

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Metadata {
    x_tenant: String,
    count: u64,
    urgent: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Region(String);

#[derive(Clone, PartialEq, Serialize, Deserialize, prost::Message)]
struct Order {
    #[prost(uint64, tag = "1")]
    id: u64,
}

fn create_message() -> Outgoing {
    Outgoing::new("", "q", "")
}

fn create_bound_queue(pattern: &str) -> Queue {
    Queue::classic("q").bind(Exchange::topic("shop"), pattern).retry(Retry::none())
}

pub fn wait_for_dead_letter_errors(
    harness: &mut impl TestHarness,
    queue: &str,
    count: usize,
) -> Vec<String> {
    harness
        .wait_for_dead_letters(queue, count)
        .into_iter()
        .map(|letter| letter.error.unwrap())
        .collect()
}

#[track_caller]
pub fn assert_each_contains(texts: &[String], substrings: &[&str]) {
    assert_eq!(texts.len(), substrings.len(), "{texts:#?}");
    for (text, substring) in texts.iter().zip(substrings) {
        assert!(text.contains(substring), "{text:?} does not contain {substring:?}");
    }
}

fn header_extractor_normalizes_names_and_coerces_types<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(Router::new().route(
        create_bound_queue("#"),
        received.create_handler(|Header(metadata): Header<Metadata>| metadata),
    ));
    harness.send(
        create_message().header("x_tenant", "7").header("count", 3_i8).header("urgent", true),
    );
    harness.send(
        create_message().header("X-Tenant", 7).header("Count", " 3\r\n").header("URGENT", "True"),
    );
    let exact_name_message =
        create_message().header("x-tenant", b"7".to_vec()).header("count", 3_u32);
    harness.send(exact_name_message.header("COUNT", 9).header("urgent", FieldValue::Void));
    let create_metadata = |urgent| Metadata { x_tenant: "7".into(), count: 3, urgent };
    assert_eq!(
        harness.wait_for_entries(&received, 3),
        [create_metadata(Some(true)), create_metadata(Some(true)), create_metadata(None)]
    );
}

fn header_error_names_the_header_and_omits_its_value<H: TestHarness>(mut harness: H) {
    harness.start(
        Router::new().route(create_bound_queue("#"), |_: Header<Metadata>| finish_now(Ok(()))),
    );
    let create_tenant_message = || create_message().header("x-tenant", "a");
    harness.send(create_tenant_message());
    harness.send(create_tenant_message().header("count", "hunter2"));
    harness.send(create_tenant_message().header("count", 1).header("X-TENANT", "b"));
    let errors = wait_for_dead_letter_errors(&mut harness, "q", 3);
    assert_each_contains(&errors, &["`count` is missing", "`count`: expected u64", "twice"]);
    assert!(!errors[1].contains("hunter2"));
}

fn path_parameters_and_dispatch_survive_a_retry<H: TestHarness>(mut harness: H) {
    let (received, recorder) = Recorder::pair();
    let handler = move |Path(region): Path<Region>, Path(all): Path<(String, u32)>| {
        finish_now(if recorder.push((region.0, all.1)) == 1 {
            Err(Failure::transient("unavailable"))
        } else {
            Ok(())
        })
    };
    let queue = create_bound_queue("order.{region}.#.{shop}").retry(Retry::after([millis(50)]));
    harness.start(Router::new().dispatch(queue, Handlers::new().key("order.#", handler)));
    harness.publish("shop", "order.eu.a.b.7", "");
    assert_eq!(harness.wait_for_entries(&received, 2), [("eu".into(), 7), ("eu".into(), 7)]);
    harness.publish("shop", "order.eu.seven", "");
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 1),
        &["\"order.eu.seven\": expected u32"],
    );
}

fn optional_extractors_distinguish_absent_from_malformed<H: TestHarness>(mut harness: H) {
    let (received, recorder) = Recorder::pair();
    let handler = move |metadata: Option<Header<Metadata>>,
                        region: Option<Path<Region>>,
                        body: Option<Json<u32>>,
                        text: Result<Json<String>, Failure>,
                        properties: Properties,
                        deadline: Option<Deadline>,
                        state: Option<State<u8>>| {
        assert!(text.is_err() && deadline.is_none() && state.is_none());
        recorder.push([
            metadata.is_some(),
            region.is_some(),
            body.is_some(),
            properties.priority.is_some(),
        ]);
        finish_now(Ok(()))
    };
    let queue = create_bound_queue("order.{region}").bind(Exchange::topic("shop"), "legacy");
    harness.start(Router::new().route(queue, handler));
    harness.publish("shop", "legacy", "");
    let full = Outgoing::new("shop", "order.eu", Json(1)).header("x-tenant", "a").priority(4);
    harness.send(full.clone().header("count", 1));
    assert_eq!(harness.wait_for_entries(&received, 2), [[false; 4], [true; 4]]);
    harness.send(full.header("count", "many"));
    harness.publish("shop", "legacy", "{");
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 2),
        &["`count`", "invalid JSON"],
    );
}

fn invalid_route_fails_at_start<H: TestHarness>(mut harness: H) {
    let ok = || finish_now(Ok(()));
    let create_router = || Router::new().route(create_bound_queue("#"), ok);
    let region = move |_: Path<Region>| ok();
    let partly_named_queue = create_bound_queue("{region}").bind(Exchange::topic("shop"), "legacy");
    let shadowed = Handlers::new().key("a.*", ok).key("a.b", ok);
    let manual = Router::new().route(create_bound_queue("#"), move |_: Acker<H::Mode>| ok());
    let cases = [
        (Router::new().route(create_bound_queue("order.{regoin}"), region), "`Region`"),
        (Router::new().route(partly_named_queue, region), "only some of the bindings"),
        (
            Router::new().route(create_bound_queue("{a}.{b}"), move |_: Path<u8>| ok()),
            "named words",
        ),
        (
            Router::new().route(create_bound_queue("#"), move |_: Header<String>| ok()),
            "which header",
        ),
        (Router::new().route(create_bound_queue("#"), move |_: Deadline| ok()), "`timeout`"),
        (
            Router::new().route(create_bound_queue("#"), move |_: Depends<InnerDependency>| ok()),
            "`Router::state`",
        ),
        (Router::new().dispatch(create_bound_queue("#"), shadowed), "comes after"),
        (Router::new().dispatch(create_bound_queue("#"), Handlers::new()), "empty"),
        (manual.layer(Dedup::new(MemoryStore::new())), "`Acker`"),
        (create_router().layer(RateLimit::per_second(0)), "zero"),
        (
            create_router().layer((RateLimit::per_second(1), CircuitBreaker::new(0, secs(1)))),
            "breaker",
        ),
    ];
    let rejections = cases
        .map(|(router, substring)| (harness.try_start(router).unwrap_err().to_string(), substring));
    let (errors, substrings): (Vec<_>, Vec<_>) = rejections.into_iter().unzip();
    assert_each_contains(&errors, &substrings);
}

struct InnerDependency(Recorder<String>);

impl Dependency for InnerDependency {
    async fn build(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let recorder = cx.state::<Recorder<String>>().unwrap().clone();
        recorder.push("build".into());
        Ok(Self(recorder))
    }

    async fn finish(&self, outcome: &Outcome) -> Outcome {
        self.0.push(format!("inner {}", outcome.as_ref().err().map_or("ok", Failure::error_type)));
        Ok(())
    }

    fn check(validator: &mut RouteValidator<'_>) {
        validator.require_state::<Recorder<String>>();
    }
}

struct OuterDependency {
    inner: Depends<InnerDependency>,
    can_commit: bool,
}

impl Dependency for OuterDependency {
    async fn build(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self { inner: Depends::resolve(cx).await?, can_commit: cx.body() != "conflict" })
    }

    async fn finish(&self, _: &Outcome) -> Outcome {
        self.inner.0.0.push("outer".into());
        if self.can_commit { Ok(()) } else { Err(Failure::transient("cannot commit")) }
    }
}

fn dependency_is_built_once_and_finished_on_every_outcome<H: TestHarness>(mut harness: H) {
    let steps = Recorder::<String>::new();
    let handler = |_: Depends<OuterDependency>, _: Depends<InnerDependency>, text: String| {
        match text.as_str() {
            "panic" => panic!("injected panic"),
            "hang" => finish_after(std::future::pending()),
            _ => finish_with_value(Outgoing::new("", "out", text)),
        }
    };
    let router = Router::new()
        .route(create_bound_queue("#").timeout(millis(100)), handler)
        .state(steps.clone());
    harness.start(router.declare(Queue::classic("out")));
    for text in ["fine", "panic", "hang", "conflict"] {
        harness.publish("", "q", text);
    }
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 3),
        &["injected panic", "100ms", "cannot commit"],
    );
    let inner_steps = ["inner ok", "inner Panic", "inner Timeout", "inner Failure"];
    assert_eq!(
        steps.entries(),
        inner_steps.map(|inner_step| ["build", "outer", inner_step]).concat()
    );
    assert_eq!(harness.get_messages("out").iter().map(Message::body).collect::<Vec<_>>(), ["fine"]);
}

fn content_type_selects_the_serializer<H: TestHarness>(mut harness: H) {
    type AnyFormat = Decoded<(Json<Order>, MsgPack<Order>, Protobuf<Order>)>;
    let received = Recorder::new();
    harness.start(Router::new().route(
        create_bound_queue("#"),
        received.create_handler(|Decoded(order): AnyFormat| order.id),
    ));
    harness.publish("", "q", MsgPack(Order { id: 1 }));
    harness.publish("", "q", Protobuf(Order { id: 2 }));
    harness.publish("", "q", br#"{"id":3}"#);
    let create_typed_message =
        |body: &[u8], name: &str| Outgoing::new("", "q", body).content_type(name);
    harness.send(create_typed_message(
        b"\xef\xbb\xbf{\"id\":4}",
        " Application/Vnd.Shop+JSON ; charset=UTF-8",
    ));
    assert_eq!(harness.wait_for_entries(&received, 4), [1, 2, 3, 4]);

    let deeply_nested = [&b"\x81\xa1x"[..], &[0x91; 100_000]].concat();
    harness.send(create_typed_message(b"<id>5</id>", "text/xml"));
    harness.send(create_typed_message(&deeply_nested, "application/x-msgpack"));
    harness.send(create_typed_message(b"\x91\x06 and more", "application/msgpack"));
    harness.send(create_typed_message(b"\x08", "application/x-protobuf"));
    let substrings = ["\"text/xml\"", "depth", "9 bytes follow", "Protobuf"];
    assert_each_contains(&wait_for_dead_letter_errors(&mut harness, "q", 4), &substrings);
}

fn dispatch_uses_the_first_match_and_dead_letters_unmatched_messages<H: TestHarness>(
    mut harness: H,
) {
    let received = Recorder::new();
    let handlers = Handlers::new()
        .message_type("Refund", received.create_handler(|_: Message| "refund".to_owned()))
        .key(
            "order.{region}.created",
            received.create_handler(|Path(region): Path<String>| region),
        );
    harness.start(
        Router::new().dispatch(create_bound_queue("#").retry(Retry::after_secs([60])), handlers),
    );
    harness.send(Outgoing::new("shop", "order.eu.created", "").message_type("Refund"));
    harness.send(Outgoing::new("shop", "order.us.lost", "").message_type("Loss"));
    harness.publish("shop", "order.us.created", "");
    assert_eq!(harness.wait_for_entries(&received, 2), ["refund", "us"]);
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 1),
        &["\"order.us.lost\" and type \"Loss\""],
    );
}
