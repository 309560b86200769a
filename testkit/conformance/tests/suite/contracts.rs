//! Typed contracts: bindings, dispatch, versions and RPC.

use crate::extractors::{assert_each_contains, wait_for_dead_letter_errors};
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Blocking, CallError, FailureKind, Transform, TransformMessage};
use rabbitkit_testkit::TestBroker;
use serde::{Deserialize, Serialize};
use serde_json::json;

test_all_drivers!(
    one_queue_receives_several_contracts,
    older_versions_are_upcast_and_a_newer_one_is_kept_for_replay,
    another_contracts_message_is_dead_lettered,
    signed_event_is_retried_and_deduplicated,
    batch_handler_receives_upcast_events,
);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct OrderPlaced {
    id: u64,
}

impl Contract for OrderPlaced {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "order.placed";
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct OrderCancelled {
    id: u64,
}

impl Contract for OrderCancelled {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "order.cancelled";
    const NAME: &str = "OrderCancelled";

    fn exchange() -> Exchange {
        Exchange::topic("shop").delay_steps([secs(5)])
    }
}

/// A price in euros in version 1, and in cents in later versions.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct Price<const VERSION: u32> {
    amount: u64,
}

impl<const VERSION: u32> Contract for Price<VERSION> {
    const EXCHANGE: &'static str = "shop";
    const ROUTING_KEY: &'static str = "price.changed";
    const VERSION: u32 = VERSION;

    fn upcast(version: u32, body: &[u8]) -> Result<Self, Failure> {
        let Json(Self { amount }) = Json::from_bytes(body)?;
        Ok(Self { amount: if version == 1 { amount * 100 } else { amount } })
    }
}

fn one_queue_receives_several_contracts<H: TestHarness>(mut harness: H) {
    let (received, recorder) = Recorder::pair();
    let record_placed =
        received.create_handler(|Event(order): Event<OrderPlaced>| ("placed", order.id));
    let record_cancelled = move |_: Attempt, Event(order): Event<OrderCancelled>, _: RoutingKey| {
        recorder.push(("cancelled", order.id));
        finish_now(Ok(()))
    };
    let router = Router::new()
        .subscribe(Queue::quorum("payments"), record_placed)
        .subscribe(Queue::quorum("payments"), record_cancelled);
    harness.start(Router::new().nest("billing", router));
    harness.send(Outgoing::event(&OrderCancelled { id: 1 }));
    harness.send(Outgoing::event(&OrderPlaced { id: 2 }));
    // A publisher without the contract sets no type.
    harness.publish("shop", "order.cancelled", Json(json!({ "id": 3 })));
    assert_eq!(
        harness.wait_for_entries(&received, 3),
        [("cancelled", 1), ("placed", 2), ("cancelled", 3)]
    );
    let unbound = harness.try_send(Outgoing::event(&Price::<1> { amount: 1 }));
    assert!(matches!(unbound, Err(PublishError::Unroutable(_))), "{unbound:?}");
    harness.publish("", "billing.payments", Json(json!({ "id": 4 })));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "billing.payments", 1),
        &[r#"no handler matches routing key "billing.payments" and no type"#],
    );
}

fn older_versions_are_upcast_and_a_newer_one_is_kept_for_replay<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let record = received.create_handler(|Event(price): Event<Price<2>>| price.amount);
    harness.start(Router::new().subscribe(Queue::quorum("q"), record));
    harness.send(Outgoing::event(&Price::<1> { amount: 1 }));
    harness.send(Outgoing::event(&Price::<2> { amount: 2 }));
    harness.send(Outgoing::event(&Price::<3> { amount: 3 }));
    // Without a type, it is version 1. Its size moves the upcast off the async runtime.
    let padding = " ".repeat(300_000);
    harness.publish("shop", "price.changed", format!("\u{feff}{{\"amount\": 4}}{padding}"));
    assert_eq!(harness.wait_for_entries(&received, 3), [100, 2, 400]);

    let dead_letter = harness.wait_for_dead_letters("q", 1).remove(0);
    assert_eq!(dead_letter.error_type.as_deref(), Some("ContractError"));
    let error = dead_letter.error.as_deref().unwrap();
    assert!(error.contains(r#"version 3 of contract "price.changed""#), "{error}");
    let record = received.create_handler(|Event(price): Event<Price<3>>| price.amount);
    harness.start(Router::new().subscribe(Queue::quorum("q"), record));
    harness.send(dead_letter.replay_to("q"));
    assert_eq!(harness.wait_for_entries(&received, 4)[3], 3);
}

fn another_contracts_message_is_dead_lettered<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let record = received.create_handler(|Event(order): Event<OrderPlaced>| order.id);
    let queue = Queue::quorum("q").bind(Exchange::topic("shop"), "order.#");
    harness.start(Router::new().subscribe(queue, record));
    harness.send(Outgoing::event(&OrderCancelled { id: 1 }));
    harness.publish("shop", "order.cancelled", Json(json!({ "id": 2 })));
    harness.send(Outgoing::event(&OrderPlaced { id: 3 }).message_type("order.placed;version=x"));
    harness.publish("shop", "order.placed", Json(json!({ "id": "four" })));
    harness.publish("", "q", Json(json!({ "id": 5 })));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 4),
        &[
            r#"expected contract "order.placed", but the message has type "OrderCancelled""#,
            r#"routing key "order.cancelled""#,
            r#"has type "order.placed;version=x""#,
            "invalid JSON at `id`",
        ],
    );
    assert_eq!(harness.wait_for_entries(&received, 1), [5]);
}

fn signed_event_is_retried_and_deduplicated<H: TestHarness>(mut harness: H) {
    let (received, recorder) = Recorder::pair();
    let fail_once = move |Event(price): Event<Price<2>>, Attempt(attempt)| {
        recorder.push((price.amount, attempt));
        finish_now(if attempt == 1 { Err(Failure::transient("unavailable")) } else { Ok(()) })
    };
    // Handlers publish with the router's transforms, and the harness without.
    let sign = |Event(OrderPlaced { id })| {
        finish_with_value(Outgoing::event(&Price::<1> { amount: id }).message_id(id.to_string()))
    };
    let settlements = Recorder::new();
    let subscriber = Router::new()
        .subscribe(Queue::quorum("q").retry(Retry::after([millis(20)])), fail_once)
        .layer(Dedup::new(MemoryStore::new()))
        .observe(settlements.create_observer());
    let start_signed =
        |Json(id): Json<u64>| finish_with_value(Outgoing::event(&OrderPlaced { id }));
    let signed = subscriber
        .subscribe(Queue::quorum("orders"), sign)
        .transform(Signing::new([1; 32]).unwrap());
    harness.start(
        Router::new()
            .merge(signed)
            .merge(Router::new().route(Queue::quorum("start"), start_signed).transform(SignOnly)),
    );
    harness.publish("", "start", Json(7));
    assert_eq!(harness.wait_for_entries(&received, 2), [(700, 1), (700, 2)]);
    harness.wait_for_entries(&settlements, 3);
    harness.publish("", "start", Json(7));
    assert_eq!(harness.wait_for_entries(&settlements, 5)[3..], [Settlement::Ack; 2]);
    harness.send(Outgoing::event(&Price::<2> { amount: 8 }));
    assert_each_contains(&wait_for_dead_letter_errors(&mut harness, "q", 1), &["not signed"]);
    assert_eq!(received.count(), 2);
}

/// Signs what a handler publishes, and accepts unsigned messages.
pub struct SignOnly;

impl Transform for SignOnly {
    fn apply(&self, message: &mut TransformMessage) -> Outcome {
        Signing::new([1; 32]).unwrap().apply(message)
    }

    fn undo(&self, _: &mut TransformMessage) -> Outcome {
        Ok(())
    }
}

fn batch_handler_receives_upcast_events<H: TestHarness>(mut harness: H) {
    let (received, recorder) = Recorder::pair();
    let store = move |prices: Vec<Event<Price<2>>>| {
        recorder.push(Vec::from_iter(prices.iter().map(|Event(price)| price.amount)));
        BatchOutcomes(vec![Ok(()); prices.len()])
    };
    let batching = Batching::new(2, secs(60));
    harness.start(Router::new().subscribe_batch(Queue::quorum("q"), batching, store));
    harness.send(Outgoing::event(&Price::<3> { amount: 3 }));
    harness.wait_for_dead_letters("q", 1);
    harness.send(Outgoing::event(&Price::<1> { amount: 1 }));
    harness.send(Outgoing::event(&Price::<2> { amount: 2 }));
    assert_eq!(harness.wait_for_entries(&received, 1), [[100, 2]]);
}

#[test]
fn older_version_without_an_upcast_is_dead_lettered() {
    #[derive(Deserialize)]
    struct OrderPlacedV2 {}

    impl Contract for OrderPlacedV2 {
        const EXCHANGE: &str = "shop";
        const ROUTING_KEY: &str = "order.placed";
        const VERSION: u32 = 2;
    }

    let mut harness = InMemoryHarness::<Blocking>::default();
    harness.start(Router::new().subscribe(Queue::quorum("q"), |_: Event<OrderPlacedV2>| ()));
    harness.send(Outgoing::event(&OrderPlaced { id: 1 }));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 1),
        &["no `Contract::upcast` for version 1"],
    );
}

#[test]
fn delayed_event_is_decoded_from_a_queue() {
    let queue = Queue::quorum("q").bind_contract::<OrderCancelled>();
    let mut broker = TestBroker::start(Router::<Blocking>::new().declare(queue));
    broker.publish_all([Outgoing::delayed_event(&OrderCancelled { id: 1 }, secs(5))]);
    assert_eq!(broker.depth("q"), 0);
    broker.advance(secs(6));
    let message = broker.messages("q").remove(0);
    assert!(message.is_event::<OrderCancelled>() && !message.is_event::<OrderPlaced>());
    assert_eq!(message.decode_event::<OrderCancelled>().unwrap(), OrderCancelled { id: 1 });
    assert!(message.decode_event::<OrderPlaced>().is_err());
}

#[test]
fn handlers_combine_contracts_with_a_fallback() {
    let received = Recorder::new();
    let handlers = Handlers::new()
        .event(received.create_handler(|_: Event<OrderPlaced>| "placed"))
        .otherwise(received.create_handler(|_: Message| "other"));
    let queue = Queue::quorum("q").bind(Exchange::topic("shop"), "#");
    let mut broker = TestBroker::start(Router::<Async>::new().dispatch(queue, handlers));
    broker.publish_all([
        Outgoing::event(&OrderCancelled { id: 1 }),
        Outgoing::event(&OrderPlaced { id: 2 }),
    ]);
    assert_eq!(received.entries(), ["other", "placed"]);
}

#[test]
fn subscription_that_cannot_work_is_rejected_at_start() {
    #[derive(Deserialize)]
    struct AnyOrder {}

    impl Contract for AnyOrder {
        const EXCHANGE: &str = "shop";
        const ROUTING_KEY: &str = "order.*";
    }

    let queue = || Queue::quorum("q");
    let subscribe_placed =
        || Router::<Blocking>::new().subscribe(queue(), |_: Event<OrderPlaced>| ());
    let routers = [
        subscribe_placed().subscribe(queue(), |_: Event<OrderPlaced>| ()),
        subscribe_placed().subscribe(queue().concurrency(2), |_: Event<OrderCancelled>| ()),
        subscribe_placed().route(queue(), || ()),
        Router::new().subscribe(queue(), |_: Event<GetPrice>| ()),
        Router::new().subscribe_batch(
            queue(),
            Batching::new(2, secs(1)),
            |_: Vec<Event<AnyOrder>>| (),
        ),
    ];
    assert_each_contains(
        &routers.map(|router| router.topology().unwrap_err().to_string()),
        &[
            r#"the handler for contract "order.placed" is unreachable"#,
            "different queue settings",
            "two handlers",
            r#"reaches only queue "prices""#,
            "must have no wildcard",
        ],
    );
}

#[derive(Deserialize, Serialize)]
struct GetPrice {
    sku: String,
}

impl Contract for GetPrice {
    const EXCHANGE: &str = "";
    const ROUTING_KEY: &str = "prices";
}

impl RpcContract for GetPrice {
    type Response = u64;
}

fn get_price(Event(request): Event<GetPrice>) -> Result<Reply<Json<u64>>, Failure> {
    let price = request.sku.parse().map_err(|_| Failure::permanent("unknown SKU"))?;
    Ok(Reply(Json(price)))
}

fn create_unknown_sku_error() -> CallError {
    CallError::Remote { kind: FailureKind::Permanent, message: "unknown SKU".into() }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn sync_publisher_publishes_and_calls_contracts() {
    let mut harness = LiveHarness::<SyncDriver>::default();
    let received = Recorder::new();
    let record = received.create_handler(|Event(order): Event<OrderPlaced>| order.id);
    let router = Router::new().serve(Queue::quorum("prices"), get_price);
    harness.start(router.subscribe(Queue::quorum("payments"), record));
    let publisher = harness.publisher();
    publisher.publish_event(&OrderPlaced { id: 1 }).unwrap();
    assert_eq!(harness.wait_for_entries(&received, 1), [1]);
    let call = |sku: &str| publisher.call_contract(&GetPrice { sku: sku.into() }, secs(60));
    assert_eq!([call("7"), call("x")], [Ok(7), Err(create_unknown_sku_error())]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn async_publisher_publishes_and_calls_contracts() {
    let mut harness = LiveHarness::<AsyncDriver>::default();
    let received = Recorder::new();
    let record = received.create_handler(|Event(order): Event<OrderPlaced>| order.id);
    let serve = async |request: Event<GetPrice>| get_price(request);
    let router = Router::new().serve(Queue::quorum("prices"), serve);
    harness.start(router.subscribe(Queue::quorum("payments"), record));
    let publisher = harness.publisher();
    AsyncDriver::block_on(publisher.publish_event(&OrderPlaced { id: 1 })).unwrap();
    assert_eq!(harness.wait_for_entries(&received, 1), [1]);
    let call = |sku: &str| {
        AsyncDriver::block_on(publisher.call_contract(&GetPrice { sku: sku.into() }, secs(60)))
    };
    assert_eq!([call("7"), call("x")], [Ok(7), Err(create_unknown_sku_error())]);
}
