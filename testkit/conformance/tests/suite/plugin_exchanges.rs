//! Exchanges of plugin types.

use rabbitkit_conformance::*;
use rabbitkit_core::Blocking;
use rabbitkit_testkit::TestBroker;
use std::collections::BTreeSet;

test_all_drivers!(
    consistent_hash_exchange_routes_each_key_to_one_queue,
    consistent_hash_exchange_follows_weights_and_moves_keys_only_to_a_new_queue,
);
test_live_drivers!(unknown_exchange_type_fails_at_start_with_its_name);

fn create_hash_exchange(name: &str) -> Exchange {
    Exchange::plugin(name, "x-consistent-hash")
}

/// Routes one queue for each of `weights` from `exchange`, and returns what each one handles.
fn start_shards<H: TestHarness>(
    harness: &mut H,
    exchange: &Exchange,
    weights: &[&str],
) -> Vec<Recorder<u32>> {
    let recorders = Vec::from_iter(weights.iter().map(|_| Recorder::new()));
    let mut router = Router::new();
    for (index, weight) in weights.iter().enumerate() {
        let queue = Queue::classic(format!("{}.{index}", exchange.name()))
            .retry(Retry::none())
            .discard_failures()
            .bind(exchange.clone(), weight);
        router = router.route(queue, recorders[index].create_number_handler());
    }
    harness.start(router);
    recorders
}

/// Sends `messages`, and returns the distinct numbers that each shard has handled.
fn collect_shards<H: TestHarness>(
    harness: &mut H,
    recorders: &[Recorder<u32>],
    messages: Vec<Outgoing>,
) -> Vec<BTreeSet<u32>> {
    let message_count = messages.len();
    for message in messages {
        harness.send(message);
    }
    harness.wait_until("every message is handled", |_| {
        recorders.iter().map(Recorder::count).sum::<usize>() == message_count
    });
    recorders.iter().map(|recorder| BTreeSet::from_iter(recorder.entries())).collect()
}

fn consistent_hash_exchange_routes_each_key_to_one_queue<H: TestHarness>(mut harness: H) {
    type CreateMessage = fn(u32, u32) -> Outgoing;
    let cases: [(Exchange, CreateMessage); 3] = [
        (create_hash_exchange("key"), |key, _| Outgoing::new("key", format!("a-{key}"), Json(key))),
        (
            create_hash_exchange("header")
                .argument("hash-header", "account")
                .bind(Exchange::topic("shop"), "order.*"),
            // The width of an integer does not affect its hash.
            |key, round| {
                let message = Outgoing::new("shop", format!("order.{round}"), Json(key));
                match (key, round) {
                    (0, _) => message,
                    (_, 0) => message.header("account", i64::from(key)),
                    _ => message.header("account", key as i16),
                }
            },
        ),
        (
            create_hash_exchange("property").argument("hash-property", "correlation_id"),
            |key, round| {
                Outgoing::new("property", round.to_string(), Json(key))
                    .correlation_id(key.to_string())
            },
        ),
    ];
    for (exchange, create_message) in cases {
        let recorders = start_shards(&mut harness, &exchange, &["1", "1"]);
        let messages = (0..40).map(|index| create_message(index % 20, index / 20)).collect();
        let shards = collect_shards(&mut harness, &recorders, messages);
        let is_split = !shards[0].is_empty() && !shards[1].is_empty();
        assert!(is_split && shards[0].is_disjoint(&shards[1]), "{exchange:?}: {shards:?}");
    }
}

fn consistent_hash_exchange_follows_weights_and_moves_keys_only_to_a_new_queue<H: TestHarness>(
    mut harness: H,
) {
    let [before, after] = [&["1", "6"][..], &["1", "6", "3"]].map(|weights| {
        let recorders = start_shards(&mut harness, &create_hash_exchange("x"), weights);
        let messages = (0..60_u32).map(|key| Outgoing::new("x", key.to_string(), Json(key)));
        collect_shards(&mut harness, &recorders, messages.collect())
    });
    assert!(!before[0].is_empty() && before[1].len() > 2 * before[0].len(), "{before:?}");
    assert!(after[0].is_subset(&before[0]) && after[1].is_subset(&before[1]), "{after:?}");
    assert!(!after[2].is_empty());
}

fn unknown_exchange_type_fails_at_start_with_its_name<D: Driver>(mut harness: LiveHarness<D>) {
    harness.configure(|config| config.start_timeout(secs(5)));
    let router = Router::new().declare(Exchange::plugin("x", "x-not-installed"));
    let error = harness.try_start(router).unwrap_err().to_string();
    assert!(error.contains("exchange type 'x-not-installed'"), "{error}");
}

#[test]
fn test_broker_without_the_plugin_fails_at_start() {
    let router = Router::<Blocking>::new().declare(create_hash_exchange("x"));
    let builder = TestBroker::builder().without_exchange_type("x-consistent-hash");
    let error = builder.try_start(router).unwrap_err().to_string();
    assert!(error.contains("enable rabbitmq_consistent_hash_exchange"), "{error}");
}

fn create_unmodelled_queue() -> Queue {
    Queue::classic("q").bind(Exchange::plugin("x", "x-random"), "")
}

#[test]
fn test_broker_runs_routes_bound_to_an_unmodelled_exchange_type() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    let handled = Recorder::new();
    harness.start(Router::new().route(create_unmodelled_queue(), handled.create_number_handler()));
    harness.publish_numbers("q", 0..2);
    assert_eq!(harness.wait_for_entries(&handled, 2), [0, 1]);
}

#[test]
#[should_panic(expected = "does not model the type x-random")]
fn test_broker_panics_on_publish_to_an_unmodelled_exchange_type() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    harness.start(Router::new().declare(create_unmodelled_queue()));
    let _ = harness.try_send(Outgoing::new("x", "", "1"));
}
