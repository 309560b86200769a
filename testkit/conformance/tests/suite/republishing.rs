//! Republished messages: retries, dead letters, delayed messages and forwards.

use rabbitkit_conformance::*;
use rabbitkit_core::{
    Blocking, DeadLetter, DeathCause, DeathReason, DeliveryMode, FailureKind, FieldValue,
};
use rabbitkit_testkit::{TestBroker, live::Permissions};

test_all_drivers!(
    republished_transient_message_is_persistent,
    forward_does_not_fan_out_to_cc_keys,
    forward_ids_are_distinct_and_stable_across_retries,
    dead_letter_reports_the_first_hop,
    unroutable_delayed_messages_are_dead_lettered_and_can_be_replayed,
    delay_fallback_catches_only_delayed_messages_on_every_exchange_type,
    short_expiration_does_not_shorten_a_delay,
    dead_letter_origin_skips_delay_queues,
    expired_dead_letter_keeps_its_original_failure,
);

test_live_drivers!(forward_of_another_users_message_is_accepted);

fn read_dead_letter<H: TestHarness>(harness: &mut H, queue: &str) -> DeadLetter {
    harness.wait_for_depth(queue, 1);
    DeadLetter::read(harness.get_messages(queue).remove(0))
}

fn get_origin(letter: &DeadLetter) -> [&str; 3] {
    [&letter.queue, &letter.exchange, &letter.routing_key].map(|name| name.as_deref().unwrap())
}

fn republished_transient_message_is_persistent<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after([millis(20)]));
    harness.start(
        Router::new().route(queue, crate::retries::create_flaky_handler(&received, u32::MAX)),
    );
    let mut message = Outgoing::new("", "q", "x");
    message.properties_mut().delivery_mode = None;
    harness.send(message);
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    let original = received.entries().remove(0).1;
    let retry = received.entries().remove(1).1;
    assert_eq!(original.properties().delivery_mode, None);
    let republished = [
        retry.properties().clone(),
        letter.message.properties().clone(),
        Outgoing::forward("", "out", &original).properties().clone(),
        DeadLetter::read(original).replay_to("q").properties().clone(),
    ];
    assert_eq!(
        republished.map(|properties| properties.delivery_mode),
        [Some(DeliveryMode::Persistent); 4]
    );
}

fn forward_does_not_fan_out_to_cc_keys<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let forward = |message: Message| finish_with_value(Outgoing::forward("", "out", &message));
    let router = Router::new().route(Queue::classic("orders"), forward);
    harness.start(router.declare(Queue::classic("out")).observe(settled.create_observer()));
    let cc_keys = FieldValue::Array(vec!["orders".into()]);
    harness.send(Outgoing::new("", "orders", "x").header("CC", cc_keys).expires_after(secs(90)));
    harness.wait_for_entries(&settled, 1);
    harness.stop().unwrap();
    let republished = harness.get_messages("out");
    assert_eq!((republished.len(), harness.get_depth("orders")), (1, 0));
    assert_eq!(
        (republished[0].header("CC"), &republished[0].properties().expiration),
        (None, &None)
    );
}

fn forward_of_another_users_message_is_accepted<D: Driver>(mut harness: LiveHarness<D>) {
    let settled = Recorder::new();
    let forward = |message: Message| finish_with_value(Outgoing::forward("", "out", &message));
    let router = Router::new().route(Queue::classic("q"), forward);
    harness.start(router.declare(Queue::classic("out")).observe(settled.create_observer()));
    let sender = harness.namespace.create_user("secret", Permissions::ALL);
    let mut message = Outgoing::new("", "q", "x");
    message.properties_mut().user_id = Some(sender.name.as_str().into());
    D::send(&D::connect(Config::from_url(&sender.url).unwrap()).unwrap(), message).unwrap();
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Ack]);
    assert_eq!(harness.get_messages("out")[0].properties().user_id, None);
}

fn forward_ids_are_distinct_and_stable_across_retries<H: TestHarness>(mut harness: H) {
    let split = |Attempt(attempt), message: Message| {
        let forward = |key| Outgoing::forward("split", key, &message);
        let mut outputs = vec![forward("a"), forward("b"), forward("b"), forward("end")];
        if attempt == 1 {
            // The unroutable output fails the attempt after the other outputs are published.
            outputs[3] = Outgoing::new("", "missing", "").header("part", 0);
            outputs.insert(0, forward("a").header("part", 1));
        } else {
            outputs.insert(0, forward("a").header("part", 2));
        }
        finish_with_value(outputs)
    };
    let handled = Recorder::new();
    let describe = |message: Message| {
        assert_eq!(message.header("x-rabbitkit-retry-count"), None);
        let part = message.header("part").and_then(|part| part.as_i64());
        format!("{}{}", message.routing_key(), part.unwrap_or(0))
    };
    let sink = Queue::classic("sink").bind(Exchange::fanout("split"), "");
    harness.start(
        Router::new()
            .route(Queue::classic("q").retry(Retry::after([millis(20)])), split)
            .route(sink, handled.create_handler(describe))
            .layer(Dedup::new(MemoryStore::new())),
    );
    harness.publish("", "q", "x");
    harness.wait_until("the last output is handled", |_| {
        handled.entries().contains(&"end0".to_owned())
    });
    assert_eq!(handled.entries(), ["a1", "a0", "b0", "b0", "a2", "end0"]);
}

fn dead_letter_reports_the_first_hop<H: TestHarness>(mut harness: H) {
    let orders =
        Queue::quorum("orders").bind(Exchange::topic("shop"), "#").dead_letter_queue("wait");
    let wait = Queue::classic("wait").message_ttl(millis(20)).dead_letter_queue("parking");
    harness.start(Router::new().declare(orders.message_ttl(millis(20))).declare(wait));
    harness.publish("shop", "order.created", "x");
    let letter = read_dead_letter(&mut harness, "parking");
    assert_eq!(get_origin(&letter), ["orders", "shop", "order.created"]);
    let replay = letter.replay_to("orders");
    let original_key = replay.properties().headers.get("x-rabbitkit-original-routing-key");
    assert_eq!(original_key, Some(&"order.created".into()));
}

fn dead_letter_origin_skips_delay_queues<H: TestHarness>(mut harness: H) {
    let shop = Exchange::topic("shop").delay_steps([millis(20)]);
    let orders = Queue::classic("orders").bind(shop.clone(), "#").message_ttl(millis(20));
    harness.start(Router::new().declare(orders));
    harness.send(Outgoing::delayed(&shop, "order.created", "x", millis(20)));
    let letter = read_dead_letter(&mut harness, "orders.dlq");
    assert_eq!(get_origin(&letter), ["orders", "shop", "order.created"]);
    assert_eq!(letter.cause, DeathCause::Broker(DeathReason::Expired));
}

fn expired_dead_letter_keeps_its_original_failure<H: TestHarness>(mut harness: H) {
    let orders =
        Queue::classic("orders").bind(Exchange::topic("shop"), "#").dead_letter_queue("wait");
    let wait = Queue::classic("wait").message_ttl(millis(20)).dead_letter_queue("parking");
    harness.start(
        Router::new()
            .route(orders, || finish_now(Err(Failure::permanent("invalid"))))
            .declare(wait),
    );
    harness.publish("shop", "order.created", "x");
    let letter = read_dead_letter(&mut harness, "parking");
    assert_eq!(get_origin(&letter), ["orders", "shop", "order.created"]);
    assert_eq!(letter.cause, DeathCause::Failed(FailureKind::Permanent));
}

fn short_expiration_does_not_shorten_a_delay<H: TestHarness>(mut harness: H) {
    let shop = Exchange::fanout("shop").delay_steps([millis(300), secs(3600)]);
    harness.start(Router::new().declare(Queue::classic("q").bind(shop.clone(), "")));
    harness.send(Outgoing::delayed(&shop, "", "late", secs(3600)).expires_after(millis(1)));
    harness.send(Outgoing::delayed(&shop, "", "soon", millis(300)));
    harness.wait_until("the short delay has ended", |harness| {
        harness.get_depth("shop.delay.300ms") == 0
    });
    assert_eq!(harness.get_depth("shop.delay.3600s"), 1);
}

fn unroutable_delayed_messages_are_dead_lettered_and_can_be_replayed<H: TestHarness>(
    mut harness: H,
) {
    let shop = Exchange::topic("shop").delay_steps([millis(20)]);
    let orders = Queue::classic("orders").bind(shop.clone(), "order.*");
    // These patterns match no key below, and must not match the delay marker key either.
    let wildcards =
        Queue::classic("wildcards").bind(shop.clone(), "*").bind(shop.clone(), "*.*.*.#");
    harness.start(Router::new().declare(orders).declare(wildcards));
    for _ in 0..40 {
        harness.send(Outgoing::delayed(&shop, "refund.created", "x", millis(20)));
    }
    harness.send(Outgoing::delayed(&shop, "order.created", "x", millis(20)));
    harness.wait_for_depth("orders", 1);
    let letter = harness.wait_for_dead_letters("shop.delay", 40).remove(0);
    assert_eq!(get_origin(&letter), ["shop.delay.20ms", "shop", "refund.created"]);
    assert_eq!(harness.get_depth("wildcards"), 0);

    let replay = letter.replay_to(letter.queue.as_ref().unwrap());
    assert!(matches!(harness.try_send(replay.clone()), Err(PublishError::Unroutable(_))));
    harness.start(Router::new().declare(Queue::classic("refunds").bind(shop, "refund.*")));
    harness.send(replay);
    let replayed = harness.get_messages("refunds").remove(0);
    assert_eq!((replayed.exchange(), replayed.routing_key()), ("shop", "refund.created"));
}

fn delay_fallback_catches_only_delayed_messages_on_every_exchange_type<H: TestHarness>(
    mut harness: H,
) {
    let exchanges = [
        Exchange::direct("direct"),
        Exchange::topic("topic"),
        Exchange::fanout("fanout"),
        Exchange::headers("headers"),
    ];
    for exchange in exchanges {
        let exchange = exchange.delay_steps([millis(20)]);
        let name = exchange.name();
        let queue = Queue::classic(name).discard_failures();
        let queue = match name {
            "headers" => queue.bind_headers(exchange.clone(), HeaderMatch::all().equals("tier", 1)),
            _ => queue.bind(exchange.clone(), "key"),
        };
        harness.start(Router::new().declare(queue));
        let delayed =
            |body| Outgoing::delayed(&exchange, "key", body, millis(20)).header("tier", 1);
        harness.send(delayed("routable"));
        harness.wait_for_depth(name, 1);
        let delivered = harness.get_messages(name).remove(0);
        assert_eq!((delivered.exchange(), delivered.routing_key()), (name, "key"));

        harness.delete_queue(name);
        let result = harness.try_send(Outgoing::forward(name, "key", &delivered));
        assert!(matches!(result, Err(PublishError::Unroutable(_))), "{name}: {result:?}");
        harness.send(delayed("unroutable").header("BCC", vec![FieldValue::from("other")]));
        assert_eq!(
            harness.wait_for_dead_letters(&format!("{name}.delay"), 1)[0].message.body(),
            "unroutable"
        );
    }
}

#[test]
fn test_broker_stops_forwarding_after_32_unroutable_dead_letters() {
    for (unroutable_count, expected_depth) in [(31, 1), (32, 0)] {
        // The unbound alternate exchange replaces the delay fallback.
        let topic =
            Exchange::topic("shop").alternate(Exchange::fanout("unbound")).delay_steps([secs(1)]);
        let router =
            Router::<Blocking>::new().declare(Queue::classic("q").bind(topic.clone(), "key"));
        let mut broker = TestBroker::start(router);
        let keys = std::iter::repeat_n("unbound", unroutable_count).chain(["key"]);
        broker.publish_all(keys.map(|key| Outgoing::delayed(&topic, key, "x", secs(1))));
        broker.advance(secs(600));
        assert_eq!(broker.depth("q"), expected_depth);
    }
}

#[test]
fn dead_letter_reports_the_first_rejection_in_x_death() {
    // Each history is newest first, with the queue and reason of the first death.
    let cases: [(&[(&str, &str)], _); 3] = [
        (&[("wait", "expired"), ("orders", "rejected")], ("orders", "rejected")),
        (&[("orders", "rejected"), ("wait", "expired")], ("wait", "expired")),
        (&[("orders", "rejected"), ("audit", "rejected")], ("orders", "rejected")),
    ];
    for (history, (first_queue, first_reason)) in cases {
        let entries = history.iter().map(|&(queue, reason)| {
            let entry = rabbitkit_core::Headers::new().with("queue", queue).with("reason", reason);
            entry.with("routing-keys", vec![FieldValue::from(format!("to.{queue}"))]).into()
        });
        let stored = Outgoing::new("", "parking", "")
            .header("x-death", entries.collect::<Vec<FieldValue>>())
            .header("x-first-death-queue", first_queue)
            .header("x-first-death-reason", first_reason);
        let properties = stored.properties().encode().unwrap();
        let letter = DeadLetter::read(Message::from_wire(b"", b"parking", properties, "".into()));
        assert_eq!(letter.queue.as_deref(), Some("orders"), "{history:?}");
        assert_eq!(letter.routing_key.as_deref(), Some("to.orders"));
        assert_eq!(letter.cause, DeathCause::Broker(DeathReason::Rejected));
    }
}
