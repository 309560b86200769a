//! Partitioned queues: order for each key, spread over the instances of a service.

use crate::transforms::{apply_transform, create_signing};
use rabbitkit_conformance::*;
use rabbitkit_core::{
    Acker, AmqpError, Async, Blocking, FromMessage, Overflow, TopologyMode, driver::Method,
};
use rabbitkit_testkit::{
    Instance, RabbitMqVersion, TestBroker, abort_service,
    live::{FaultProxy, wait_until},
};
use std::collections::{BTreeMap, BTreeSet};

test_all_drivers!(
    keys_stay_in_order_through_retries_within_the_concurrency,
    retry_and_replay_return_to_the_partition,
    changed_layout_is_refused_with_the_remedy,
    delayed_message_reaches_only_the_partition_of_its_key,
);
test_live_drivers!(instances_share_the_partitions_and_take_over_from_a_killed_one);

/// One call of a handler.
#[derive(Clone, Copy, Debug)]
struct Call {
    instance_index: usize,
    account: u32,
    sequence: u32,
}

fn create_queue(partition_count: usize) -> Queue {
    Queue::quorum("orders")
        .bind(Exchange::topic("shop"), "order.#")
        .order_by(OrderBy::Header("account".into()))
        .partitions(partition_count)
}

fn create_order(account: u32, sequence: u32) -> Outgoing {
    Outgoing::new("shop", "order.placed", Json((account, sequence)))
        .header("account", format!("account-{account}"))
}

fn create_router<M: HandlerMode>(
    queue: Queue,
    instance_index: usize,
    calls: &Recorder<Call>,
) -> Router<M> {
    let calls = calls.clone();
    Router::new().route(queue, move |Json((account, sequence)), io: HandlerIo| {
        let calls = calls.clone();
        finish_after(async move {
            io.sleep(millis(u64::from(1 + (account + sequence) % 5))).await;
            calls.push(Call { instance_index, account, sequence });
            Ok(())
        })
    })
}

/// Asserts that no account skips a sequence number, and that each reaches `sequence_count`. After a
/// crash an account may repeat its latest messages, in order.
#[track_caller]
fn assert_in_order(calls: &[Call], account_count: u32, sequence_count: u32, allows_repeats: bool) {
    for account in 0..account_count {
        let account_calls = Vec::from_iter(calls.iter().filter(|call| call.account == account));
        let mut expected = 0;
        for call in &account_calls {
            let is_repeat = allows_repeats && call.sequence < expected;
            assert!(call.sequence == expected || is_repeat, "{call:?} in {account_calls:?}");
            expected = call.sequence + 1;
        }
        assert_eq!(expected, sequence_count, "{account_calls:?}");
    }
}

fn keys_stay_in_order_through_retries_within_the_concurrency<H: TestHarness>(mut harness: H) {
    let (calls, recorder) = Recorder::pair();
    let (running_counts, count_recorder) = Recorder::pair();
    let handler =
        move |Json((account, sequence)), Attempt(attempt), io: HandlerIo, handle: Handle| {
            count_recorder.push(handle.status().snapshot().consumers[0].running.len());
            let recorder = recorder.clone();
            finish_after(async move {
                io.sleep(millis(2)).await;
                if (account, sequence, attempt) == (0, 1, 1) {
                    return Err(Failure::transient("locked"));
                }
                recorder.push(Call { instance_index: 0, account, sequence });
                Ok(())
            })
        };
    harness.start(Router::new().route(create_queue(3).concurrency(2), handler));
    harness.handle().pause_route("orders").wait().unwrap();
    for index in 0..40 {
        harness.send(create_order(index % 10, index / 10));
    }
    harness.handle().resume_route("orders").wait().unwrap();
    assert_in_order(&harness.wait_for_entries(&calls, 40), 10, 4, false);
    assert_eq!(running_counts.entries().into_iter().max(), Some(2));
    let snapshot = harness.status().snapshot();
    assert_eq!(Vec::from_iter(snapshot.consumers.iter().map(|route| &route.queue)), ["orders"]);
    harness.stop().unwrap();
}

/// Extracts `Context::queue`.
struct QueueName(String);

impl<M> FromMessage<M> for QueueName {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.queue().into()))
    }
}

fn retry_and_replay_return_to_the_partition<H: TestHarness>(mut harness: H) {
    const ACCOUNT_COUNT: usize = 8;
    let (attempts, recorder) = Recorder::pair();
    let handler = move |QueueName(queue), RoutingKey(key), Attempt(attempt)| {
        assert_eq!((queue.as_str(), key.as_str()), ("orders", "order.placed"));
        let is_replay = recorder.push(attempt) > 2 * ACCOUNT_COUNT;
        finish_now(if is_replay { Ok(()) } else { Err(Failure::transient("locked")) })
    };
    let queue = create_queue(2).retry(Retry::after([millis(10)]));
    let router = Router::new().route(queue, handler).layer(Dedup::new(MemoryStore::new()));
    harness.start(router.transform(create_signing(1)));
    harness.handle().pause_route("orders").wait().unwrap();
    let partitions = ["orders.partition.000", "orders.partition.001"];
    for account in 0..ACCOUNT_COUNT {
        let order = create_order(account as u32, 0).message_id(format!("order-{account}"));
        harness.send(apply_transform(create_signing(1), order));
    }
    let get_depths = |harness: &mut H| partitions.map(|queue| harness.get_depth(queue));
    harness.wait_until("the orders are routed", |harness| {
        get_depths(harness).iter().sum::<usize>() == ACCOUNT_COUNT
    });
    let depths = get_depths(&mut harness);
    assert!(!depths.contains(&0));

    harness.handle().resume_route("orders").wait().unwrap();
    let dead_letters = harness.wait_for_dead_letters("orders", ACCOUNT_COUNT);
    harness.handle().pause_route("orders").wait().unwrap();
    for dead_letter in dead_letters {
        assert_eq!(dead_letter.attempts, 2, "{dead_letter:?}");
        harness.send(dead_letter.replay_to(dead_letter.queue.as_ref().unwrap()));
    }
    harness.wait_until("each replay is in its partition", |harness| get_depths(harness) == depths);
    harness.handle().resume_route("orders").wait().unwrap();
    let attempts = harness.wait_for_entries(&attempts, 3 * ACCOUNT_COUNT);
    assert_eq!(attempts[2 * ACCOUNT_COUNT..], [1; ACCOUNT_COUNT]);
}

fn changed_layout_is_refused_with_the_remedy<H: TestHarness>(mut harness: H) {
    let calls = Recorder::new();
    harness.start(create_router(create_queue(2), 0, &calls));
    harness.handle().remove_route("orders").wait().unwrap();
    for queue in [create_queue(1), create_queue(3), create_queue(2).order_by(OrderBy::RoutingKey)] {
        let change = harness.handle().add_routes(create_router::<H::Mode>(queue, 0, &calls));
        let error = change.wait().unwrap_err().to_string();
        assert!(error.contains("delete exchange \"orders.partitions\""), "{error}");
    }
    let error = harness.try_start(create_router(create_queue(3), 0, &calls)).unwrap_err();
    assert!(error.to_string().contains("its layout is 'orders.partitions.2.header.account'"));

    harness.start(create_router(create_queue(2), 0, &calls));
    (0..10).for_each(|account| harness.send(create_order(account, 0)));
    harness.wait_for_entries(&calls, 10);
}

/// A delayed message has a `BCC` key, which must not affect the hash of its routing key.
fn delayed_message_reaches_only_the_partition_of_its_key<H: TestHarness>(mut harness: H) {
    let shop = Exchange::topic("shop").delay_steps([millis(20)]);
    let queue = Queue::quorum("orders").bind(shop.clone(), "order.#").partitions(2);
    harness.start(Router::new().declare(queue.order_by(OrderBy::RoutingKey)));
    let create_delayed = |key: &str| Outgoing::delayed(&shop, key, "0", millis(20));
    for index in 0..8 {
        let key = format!("order.{index}");
        harness.publish("shop", &key, "0");
        harness.send(create_delayed(&key));
        harness.wait_until("both messages of the key are in one partition", |harness| {
            let depths = ["orders.partition.000", "orders.partition.001"]
                .map(|queue| harness.get_depth(queue));
            depths[0] + depths[1] == 2 * (index + 1) && depths[0].is_multiple_of(2)
        });
    }
    harness.send(create_delayed("unbound"));
    let dead_letters = harness.wait_for_dead_letters("shop.delay", 1);
    assert_eq!(dead_letters[0].message.routing_key(), "unbound");
}

fn instances_share_the_partitions_and_take_over_from_a_killed_one<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    const PARTITION_COUNT: usize = 4;
    const ACCOUNT_COUNT: u32 = 24;
    let calls = Recorder::new();
    let create_router = |index| create_router(create_queue(PARTITION_COUNT), index, &calls);
    let proxy = FaultProxy::to(&harness.namespace);
    let config = Config::from_url(&proxy.url()).unwrap();
    let first = D::start(config, secs(25), create_router(1)).unwrap();
    harness.start(create_router(0));
    let mut sequence = 0;
    let mut publish_round = |harness: &mut LiveHarness<D>| {
        (0..ACCOUNT_COUNT).for_each(|account| harness.send(create_order(account, sequence)));
        sequence += 1;
        sequence
    };
    publish_round(&mut harness);
    let first_round = harness.wait_for_entries(&calls, ACCOUNT_COUNT as usize);
    let active_instances = BTreeSet::from_iter(first_round.iter().map(|call| call.instance_index));
    // RabbitMQ 3 ignores consumer priorities on a single-active queue.
    assert_eq!(active_instances.len(), if harness.get_major_version() >= 4 { 2 } else { 1 });

    publish_round(&mut harness);
    proxy.refuse();
    proxy.cut();
    let sequence_count = publish_round(&mut harness);
    wait_until("the survivor has handled the last round", || {
        let last_round = calls.entries().into_iter().filter(|call| call.sequence == 2);
        last_round.count() == ACCOUNT_COUNT as usize
    });
    assert_in_order(&calls.entries(), ACCOUNT_COUNT, sequence_count, true);
    harness.wait_until("the survivor releases index 1", |harness| {
        let passive_declare = Method::DeclareQueuePassive("orders.member.1".into());
        let result = harness.admin().invoke_method(passive_declare);
        result.is_err_and(|error| error.code == AmqpError::NOT_FOUND)
    });
    first.handle.stop_now();
    let _ = (first.join)();
}

/// Returns how many of 16 partitions each instance consumes.
fn count_partitions(broker: &mut TestBroker, calls: &Recorder<Call>) -> BTreeMap<usize, usize> {
    let create_probe =
        |index| Outgoing::new("", format!("orders.partition.{index:03}"), Json((1000, 0)));
    let first_index = calls.count();
    broker.publish_all((0..16).map(create_probe));
    broker.advance_until_idle();
    let mut counts = BTreeMap::new();
    for call in &calls.entries()[first_index..] {
        *counts.entry(call.instance_index).or_default() += 1;
    }
    counts
}

#[test]
fn random_joins_stops_and_crashes_keep_order_and_balance() {
    const ACCOUNT_COUNT: u32 = 40;
    for seed in 0..6_u64 {
        let version = [RabbitMqVersion::V4_2, RabbitMqVersion::V4_3][seed as usize % 2];
        let allows_crashes = seed % 3 > 0;
        let builder = TestBroker::builder().rabbitmq_version(version).latency(seed, millis(2));
        let mut broker = builder.start(Router::<Async>::new());
        let calls = Recorder::new();
        let mut instances: Vec<Instance> = Vec::new();
        let mut random = seed;
        let mut sequence_count = 0;
        for step in 0..7 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            if !instances.is_empty() {
                let orders = (0..10 * ACCOUNT_COUNT).map(|index| {
                    create_order(index % ACCOUNT_COUNT, sequence_count + index / ACCOUNT_COUNT)
                });
                broker.publish_all(orders);
                sequence_count += 10;
                broker.advance(millis((random >> 50) % 100));
            }
            if instances.len() < 3 || (random >> 33).is_multiple_of(2) {
                let queue = create_queue(16).concurrency(1 + seed as usize % 4);
                instances.push(broker.start_instance(create_router::<Async>(queue, step, &calls)));
            } else {
                let instance = instances.remove((random >> 40) as usize % instances.len());
                if allows_crashes { instance.crash() } else { instance.handle().stop() }
            }
            // Otherwise the next change interrupts the rebalancing.
            if step % 3 > 0 {
                continue;
            }
            broker.advance(secs(5));
            assert_in_order(&calls.entries(), ACCOUNT_COUNT, sequence_count, allows_crashes);
            let counts = count_partitions(&mut broker, &calls);
            let even_share = 16 / instances.len()..=16_usize.div_ceil(instances.len());
            assert_eq!(counts.len(), instances.len(), "{counts:?}");
            assert!(counts.values().all(|count| even_share.contains(count)), "{counts:?}");
        }
    }
}

#[test]
fn network_faults_lose_no_message_and_the_balance_returns() {
    for seed in 0..4 {
        let calls = Recorder::new();
        let create_router = |index| create_router::<Async>(create_queue(16), index, &calls);
        let mut broker = TestBroker::builder().chaos(seed).start(create_router(0));
        // A fault can outlast `start_timeout`.
        while broker.try_start_instance(create_router(1)).is_err() {}
        for sequence in 0..10 {
            broker.publish_all((0..20).map(|account| create_order(account, sequence)));
            broker.advance(millis(50));
        }
        broker.advance_until_idle();
        let entries = calls.entries();
        let handled = BTreeSet::from_iter(entries.iter().map(|call| (call.account, call.sequence)));
        assert_eq!(handled.len(), 200);
        let is_balanced = (0..10).any(|_| {
            broker.advance(secs(5));
            count_partitions(&mut broker, &calls) == BTreeMap::from([(0, 8), (1, 8)])
        });
        assert!(is_balanced);
    }
}

#[test]
fn poison_message_is_the_only_dead_letter() {
    let (calls, recorder) = Recorder::pair();
    let create_router = || {
        let recorder = recorder.clone();
        Router::<Blocking>::new().route(create_queue(4), move |Json((account, sequence))| {
            if (account, sequence) == (3, 0) {
                abort_service();
            }
            recorder.push((account, sequence));
        })
    };
    let mut broker = TestBroker::start(create_router());
    broker.publish_all((0..40).map(|index| create_order(index % 10, index / 10)));
    for _ in 0..30 {
        broker.advance_until_idle();
        if broker.has_crashed() {
            broker.restart(create_router()).unwrap();
        }
    }
    assert_eq!(broker.dead_letters("orders").len(), 1);
    assert_eq!(BTreeSet::<(u32, u32)>::from_iter(calls.entries()).len(), 39);
}

#[test]
fn missing_plugin_is_reported_with_the_command_that_enables_it() {
    let builder = TestBroker::builder().without_exchange_type("x-consistent-hash");
    let router = create_router::<Blocking>(create_queue(2), 0, &Recorder::new());
    let error = builder.try_start(router).unwrap_err().to_string();
    assert!(error.contains("rabbitmq-plugins enable rabbitmq_consistent_hash_exchange"), "{error}");
}

#[test]
fn unpartitioned_queue_with_the_same_name_is_refused() {
    let builder = TestBroker::builder().existing(Queue::quorum("orders"));
    let router = create_router::<Blocking>(create_queue(2), 0, &Recorder::new());
    let error = builder.try_start(router).unwrap_err().to_string();
    assert!(error.contains("queue \"orders\" exists without partitions"), "{error}");
}

#[test]
fn settings_that_cannot_keep_the_order_are_refused() {
    let shop = || Exchange::topic("shop");
    for (queue, expected) in [
        (create_queue(0), "must be from 1 to 256"),
        (create_queue(usize::MAX), "must be from 1 to 256"),
        (create_queue(2).order_by(OrderBy::Word(1)), "needs `order_by`"),
        (Queue::quorum("orders").bind(shop(), "#").partitions(2), "needs `order_by`"),
        (Queue::classic("orders").bind(shop(), "#").partitions(2), "only `Queue::quorum`"),
        (Queue::quorum("orders").order_by(OrderBy::RoutingKey).partitions(2), "`bind` the queue"),
        (create_queue(2).ack(AckPolicy::AckFirst), "would break the order"),
        (create_queue(2).ack(AckPolicy::RequeueOnError), "would break the order"),
    ] {
        let error = Router::<Blocking>::new().route(queue, || ()).topology().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let batching = Batching::new(10, millis(10));
    let router =
        Router::<Blocking>::new().route_batch(create_queue(2), batching, |_: Vec<String>| ());
    assert!(router.topology().unwrap_err().to_string().contains("a batch handler cannot"));
}

#[test]
fn handler_with_an_acker_is_refused() {
    let router = Router::<Blocking>::new().route(create_queue(2), |_: Acker<Blocking>| ());
    let error = router.topology().unwrap_err().to_string();
    assert!(error.contains("an `Acker` can requeue"), "{error}");
}

#[test]
fn lower_partition_count_is_refused_in_every_topology_mode() {
    for mode in [TopologyMode::Declare, TopologyMode::Verify, TopologyMode::LeaveAlone] {
        let try_start = |partition_count| {
            let builder = TestBroker::builder().existing(create_queue(4));
            let builder = builder.existing(Queue::classic("orders.members").discard_failures());
            let router =
                create_router::<Blocking>(create_queue(partition_count), 0, &Recorder::new());
            builder.config(|config| config.topology(mode)).try_start(router)
        };
        let error = try_start(2).unwrap_err().to_string();
        assert!(error.contains("it has more than 2 partitions"), "{mode:?}: {error}");
        if mode != TopologyMode::Declare {
            assert!(try_start(4).unwrap().status().is_ready());
        }
    }
}

#[test]
fn default_prefetch_keeps_a_backlog_under_the_consumer_timeout() {
    let handler_duration = secs(20);
    for partition_count in [16, 64] {
        let handler = move |io: HandlerIo| async move { io.sleep(handler_duration).await };
        let router = Router::<Async>::new().route(create_queue(partition_count), handler);
        let mut broker = TestBroker::builder().consumer_timeout(secs(30 * 60)).start(router);
        broker.publish_all((0..300).map(|account| create_order(account, 0)));
        broker.advance(handler_duration * 310);
        assert_eq!(broker.status().snapshot().consumers[0].last_error, None);
        assert_eq!(broker.settlements("orders"), [Settlement::Ack; 300]);
    }
}

#[test]
fn blocked_partition_fails_readiness_while_another_is_degraded() {
    for failure_counts in [[200, 1], [1, 200]] {
        let full_queue =
            Queue::classic("orders.dlq").max_length(0).overflow(Overflow::RejectPublish);
        let fail = || finish_now(Err(Failure::permanent("invalid")));
        let router = Router::<Async>::new().route(create_queue(2), fail);
        let mut broker =
            TestBroker::builder().existing(full_queue.discard_failures()).start(router);
        for (index, failure_count) in failure_counts.into_iter().enumerate() {
            let partition = format!("orders.partition.{index:03}");
            broker.publish_all((0..failure_count).map(|_| Outgoing::new("", &partition, "0")));
        }
        broker.advance(secs(30));
        assert!(!broker.status().is_ready(), "{:?}", broker.status().snapshot());

        broker.delete_queue("orders.dlq");
        broker.advance(secs(120));
        assert_eq!(broker.depth("orders.dlq"), 201);
        assert_eq!(broker.status().snapshot().stalls().count(), 0);
    }
}
