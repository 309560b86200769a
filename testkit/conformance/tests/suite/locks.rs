//! The lock for each key, in memory and on a real Redis.

use crate::{
    dedup::test_with_redis,
    transforms::{apply_transform, create_shop_exchange, create_signing},
};
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Lease, LockStore, StoreError};
use rabbitkit_testkit::TestBroker;
use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

test_all_drivers!(
    same_key_waits_and_other_keys_proceed,
    messages_of_one_batch_share_a_lock,
    lock_works_with_retries_dedup_and_signing,
    shutdown_requeues_a_waiting_message,
    lock_of_a_crashed_consumer_expires,
);

test_with_redis!(lock_is_renewed_and_its_loss_is_detected_on_redis);

/// Records the result of each acquisition and renewal, and fails every call while `is_down` is set.
pub struct ObservedStore<S> {
    store: S,
    pub acquisitions: Recorder<bool>,
    renewals: Recorder<bool>,
    is_down: Arc<AtomicBool>,
}

impl<S> ObservedStore<S> {
    pub fn new(store: S) -> Self {
        let [acquisitions, renewals] = [Recorder::new(), Recorder::new()];
        Self { store, acquisitions, renewals, is_down: Arc::default() }
    }

    fn check_availability(&self) -> Result<(), StoreError> {
        if self.is_down.load(SeqCst) { Err(StoreError::new("connection refused")) } else { Ok(()) }
    }
}

impl<S: LockStore> LockStore for ObservedStore<S> {
    async fn acquire_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        self.check_availability()?;
        let is_acquired = self.store.acquire_lock(lease).await?;
        self.acquisitions.push(is_acquired);
        Ok(is_acquired)
    }

    async fn renew_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        self.check_availability()?;
        let is_renewed = self.store.renew_lock(lease).await?;
        self.renewals.push(is_renewed);
        Ok(is_renewed)
    }

    async fn release_lock(&self, lease: &Lease) -> Result<(), StoreError> {
        self.check_availability()?;
        self.store.release_lock(lease).await
    }
}

fn create_queue(name: &str) -> Queue {
    Queue::classic(name).retry(Retry::after([millis(20)]))
}

/// Locks the message id.
fn create_lock<S: LockStore>(store: S) -> Lock<S> {
    Lock::new(store).key(|cx| cx.message().message_id().map(String::from))
}

fn create_message(queue: &str, key: &str, number: u32) -> Outgoing {
    Outgoing::new("", queue, Json(number)).message_id(key)
}

/// Returns two routes, `a` and `b`, that share only `store`, as two processes would.
fn create_two_instances<M: HandlerMode, S: LockStore>(
    store: &Arc<S>,
    add_route: impl Fn(Queue) -> Router<M>,
) -> Router<M> {
    let create_instance = |name| add_route(create_queue(name)).layer(create_lock(store.clone()));
    Router::new().merge(create_instance("a")).merge(create_instance("b"))
}

fn same_key_waits_and_other_keys_proceed<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let settled = Recorder::new();
    let gate = Gate::default();
    let store = Arc::new(ObservedStore::new(MemoryStore::new()));
    let router = create_two_instances(&store, |queue| {
        Router::new().route(queue.concurrency(4), create_gated_handler(&started, &gate))
    });
    harness.start(router.observe(settled.create_observer()));
    harness.send(create_message("a", "x", 0));
    harness.wait_for_entries(&started, 1);
    harness.send(create_message("a", "x", 1));
    harness.send(create_message("b", "x", 2));
    harness.send(create_message("a", "y", 3));
    harness.wait_for_entries(&store.acquisitions, 4);
    assert_eq!(harness.wait_for_entries(&started, 2), [0, 3]);
    gate.open();
    assert_eq!(harness.wait_for_entries(&settled, 4), [Settlement::Ack; 4]);
}

fn messages_of_one_batch_share_a_lock<H: TestHarness>(mut harness: H) {
    let (batches, recorder) = Recorder::<Vec<u32>>::pair();
    let handler = move |items: Vec<(Json<u32>, HeldLock)>| {
        recorder.push(items.iter().map(|(Json(number), _)| *number).collect());
        BatchOutcomes(items.iter().map(|(_, lock)| lock.check()).collect())
    };
    let settled = Recorder::new();
    let router =
        Router::new().route_batch(create_queue("q"), Batching::new(3, secs(3600)), handler);
    harness.start(router.layer(create_lock(MemoryStore::new())).observe(settled.create_observer()));
    for (number, key) in (0..).zip(["x", "x", "y", "x", "x", "x", "y", "x", "y"]) {
        harness.send(create_message("q", key, number));
    }
    assert_eq!(harness.wait_for_entries(&settled, 9), [Settlement::Ack; 9]);
    assert_eq!(batches.entries(), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]);
}

fn lock_works_with_retries_dedup_and_signing<H: TestHarness>(mut harness: H) {
    for is_lock_outermost in [true, false] {
        let settled = Recorder::new();
        let (attempts, recorder) = Recorder::pair();
        let handler = move |lock: HeldLock| {
            let is_first = recorder.push(()) == 1;
            finish_now(if is_first { Err(Failure::transient("unavailable")) } else { lock.check() })
        };
        let store = Arc::new(MemoryStore::new());
        let (keys, key_recorder) = Recorder::pair();
        let lock = Lock::new(store.clone()).lease(secs(3600)).key(move |cx| {
            key_recorder.push(cx.message().routing_key().to_owned());
            Some(cx.message().routing_key().into())
        });
        let queue = create_queue("q").bind(create_shop_exchange(), "#").concurrency(2);
        let router = Router::new().route(queue, handler).transform(create_signing(1));
        let router = if is_lock_outermost {
            router.layer((lock, Dedup::new(store)))
        } else {
            router.layer((Dedup::new(store), lock))
        };
        harness.start(router.observe(settled.create_observer()));
        let message = Outgoing::new("shop", "account.7", "").message_id("a");
        let signed = apply_transform(create_signing(1), message);
        harness.send(signed.clone());
        harness.wait_for_entries(&settled, 2);
        harness.send(signed);
        assert_eq!(
            harness.wait_for_entries(&settled, 3),
            [Settlement::Retry, Settlement::Ack, Settlement::Ack]
        );
        assert_eq!(attempts.count(), 2);
        assert_eq!(keys.entries()[..2], ["account.7"; 2]);
    }
}

fn shutdown_requeues_a_waiting_message<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let store = Arc::new(ObservedStore::new(MemoryStore::new()));
    let lease = Lease::new("q", 1, secs(3600), std::time::Instant::now());
    assert_eq!(futures_lite::future::block_on(store.store.acquire_lock(&lease)), Ok(true));
    let router =
        Router::new().route(create_queue("q").concurrency(2), received.create_number_handler());
    harness.start(router.layer(Lock::new(store.clone())));
    harness.publish_numbers("q", 0..2);
    harness.wait_for_entries(&store.acquisitions, 2);
    harness.stop().unwrap();
    harness.wait_for_depth("q", 2);
    let messages = harness.get_messages("q");
    assert!(messages.iter().all(|message| message.header("x-rabbitkit-retry-count").is_none()));
    assert_eq!(received.count(), 0);
}

fn lock_of_a_crashed_consumer_expires<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let received = Recorder::new();
    let store = Arc::new(MemoryStore::new());
    let create_lock = || Lock::new(store.clone()).lease(millis(400));
    let gate = Gate::default();
    let router = Router::new().route(create_queue("q"), create_gated_handler(&started, &gate));
    harness.start(router.layer(create_lock()));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    harness.handle().stop_now();
    let router = Router::new().route(create_queue("q"), received.create_number_handler());
    harness.start(router.layer(create_lock()));
    assert_eq!(harness.wait_for_entries(&received, 1), [0]);
}

/// Returns a handler that records its lock, waits for `gate`, and fails if the lock is lost.
fn create_checking_handler(
    locks: &Recorder<HeldLock>,
    gate: &Gate,
) -> impl Fn(HeldLock) -> HandlerFuture + use<> {
    let locks = locks.clone();
    let gate = gate.clone();
    move |lock| {
        locks.push(lock.clone());
        let gate = gate.clone();
        finish_after(async move {
            gate.wait_until_open().await;
            lock.check()
        })
    }
}

fn lock_is_renewed_and_its_loss_is_detected_on_redis(
    mut harness: impl TestHarness,
    store: impl LockStore,
    redis: RedisServer,
) {
    const KEY: &str = "rabbitkit:lock:q";
    let locks = Recorder::new();
    let settled = Recorder::new();
    let gate = Gate::default();
    let store = Arc::new(ObservedStore::new(store));
    let router = Router::new().route(create_queue("q"), create_checking_handler(&locks, &gate));
    let lock = Lock::new(store.clone()).lease(secs(3));
    harness.start(router.layer(lock).observe(settled.create_observer()));
    harness.publish("", "q", "");
    assert!(harness.wait_for_entries(&store.renewals, 1)[0]);
    let owner = redis.run_command(&["get", KEY]);
    assert!(owner.len() == 32 && owner.bytes().all(|byte| byte.is_ascii_hexdigit()), "{owner}");
    let ttl_millis: u32 = redis.run_command(&["pttl", KEY]).parse().unwrap();
    assert!(ttl_millis <= 3000);

    redis.run_command(&["set", KEY, "another owner"]);
    harness.wait_until("a renewal fails", |_| store.renewals.entries().contains(&false));
    harness.wait_until("the lock is lost", |_| locks.entries()[0].is_lost());
    gate.open();
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Retry]);
    assert_eq!(redis.run_command(&["get", KEY]), "another owner");
    assert_eq!(redis.run_command(&["pttl", KEY]), "-1");
    redis.run_command(&["del", KEY]);
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Retry, Settlement::Ack]);
    assert_eq!(redis.run_command(&["exists", KEY]), "0");
}

#[test]
fn busy_lock_is_renewed_and_polled_by_one_waiter_without_a_retry() {
    let locks = Recorder::new();
    let gate = Gate::default();
    let store = Arc::new(ObservedStore::new(MemoryStore::new()));
    let mut broker = TestBroker::start(create_two_instances(&store, |queue| {
        Router::<Async>::new().route(queue.concurrency(8), create_checking_handler(&locks, &gate))
    }));
    broker.publish_all([create_message("a", "x", 0)]);
    broker.publish_all((1..9).map(|number| create_message("b", "x", number)));
    broker.advance(secs(600));
    assert_eq!((locks.count(), broker.settlements("b")), (1, vec![]));
    // One poll every 50 to 100 ms.
    assert!((6000..=12_000).contains(&store.acquisitions.count()));
    gate.open();
    broker.advance_until_idle();
    assert_eq!(broker.settlements("a"), [Settlement::Ack]);
    assert_eq!(broker.settlements("b"), [Settlement::Ack; 8]);
}

#[test]
fn instances_with_backlogs_alternate_and_never_overlap() {
    let (started, recorder) = Recorder::pair();
    let running_count = Arc::new(AtomicUsize::new(0));
    let handler = move |Json(number): Json<u32>, io: HandlerIo| {
        recorder.push(number);
        let running_count = running_count.clone();
        finish_after(async move {
            assert_eq!(running_count.fetch_add(1, SeqCst), 0);
            io.sleep(millis(100)).await;
            running_count.fetch_sub(1, SeqCst);
            Ok(())
        })
    };
    let store = Arc::new(MemoryStore::new());
    let mut broker = TestBroker::start(create_two_instances(&store, |queue| {
        Router::<Async>::new().route(queue.concurrency(4), handler.clone())
    }));
    broker.publish_all((0..100).map(|number| create_message("a", "x", number)));
    broker.publish_all((100..200).map(|number| create_message("b", "x", number)));
    broker.advance_until_idle();
    assert_eq!([broker.settlements("a"), broker.settlements("b")], [[Settlement::Ack; 100]; 2]);
    let numbers = started.entries();
    let mut runs = numbers.chunk_by(|left, right| left / 100 == right / 100);
    // The other instance has no backlog during the last run.
    assert!(runs.next_back().unwrap().len() < 100, "{numbers:?}");
    assert!(runs.map(<[u32]>::len).all(|run_length| run_length <= 20), "{numbers:?}");
    let first_instance_numbers = numbers.iter().filter(|number| **number < 100);
    assert!(first_instance_numbers.is_sorted(), "{numbers:?}");
}

#[test]
fn batches_with_opposite_key_order_do_not_deadlock() {
    let store = Arc::new(MemoryStore::new());
    let mut broker = TestBroker::start(create_two_instances(&store, |queue| {
        Router::<Async>::new().route_batch(
            queue,
            Batching::new(2, secs(1)),
            |_: Vec<Bytes>| async {},
        )
    }));
    for (queue, key) in [("a", "x"), ("b", "y"), ("a", "y"), ("b", "x")] {
        broker.publish_all([create_message(queue, key, 0)]);
    }
    broker.advance(secs(3));
    assert_eq!([broker.settlements("a"), broker.settlements("b")], [[Settlement::Ack; 2]; 2]);
}

#[test]
fn lock_is_lost_only_in_an_outage_longer_than_its_lease() {
    for (outage_duration, expected) in
        [(secs(25), &[Settlement::Ack][..]), (secs(31), &[Settlement::Retry, Settlement::Ack])]
    {
        let locks = Recorder::new();
        let gate = Gate::default();
        let store = Arc::new(ObservedStore::new(MemoryStore::new()));
        let router =
            Router::<Async>::new().route(create_queue("q"), create_checking_handler(&locks, &gate));
        let mut broker = TestBroker::start(router.layer(Lock::new(store.clone())));
        broker.publish("", "q", "");
        store.is_down.store(true, SeqCst);
        broker.advance(outage_duration);
        assert_eq!(locks.entries()[0].is_lost(), outage_duration > secs(30));
        store.is_down.store(false, SeqCst);
        broker.advance(secs(60));
        gate.open();
        broker.advance_until_idle();
        assert_eq!(broker.settlements("q"), expected);
    }
}

#[test]
fn store_outage_delays_a_message_and_then_fails_its_attempt() {
    let received = Recorder::new();
    let store = Arc::new(ObservedStore::new(MemoryStore::new()));
    let router = Router::<Async>::new().route(create_queue("q"), received.create_number_handler());
    let mut broker = TestBroker::start(router.layer(Lock::new(store.clone())));
    store.is_down.store(true, SeqCst);
    broker.publish("", "q", Json(7));
    broker.advance(secs(230));
    assert_eq!(broker.settlements("q"), []);
    broker.advance(secs(30));
    assert_eq!((broker.settlements("q"), received.count()), (vec![Settlement::Retry], 0));
    store.is_down.store(false, SeqCst);
    broker.advance_until_idle();
    assert_eq!(received.entries(), [7]);
}

#[test]
fn message_without_a_key_is_handled_without_a_lock() {
    let received = Recorder::new();
    let handler = received.create_handler(|lock: Option<HeldLock>| lock.is_some());
    let get_account = |cx: &Context<'_>| cx.message().header("account")?.as_str().map(String::from);
    let router = Router::<Async>::new().route(create_queue("q"), handler);
    let mut broker =
        TestBroker::start(router.layer(Lock::new(MemoryStore::new()).key(get_account)));
    broker.publish("", "q", "");
    broker.publish_all([Outgoing::new("", "q", "").header("account", "7")]);
    assert_eq!(received.entries(), [false, true]);
}

#[test]
fn invalid_lock_setups_are_refused_at_start() {
    let create_router = || Router::<Async>::new().route(create_queue("q"), || async {});
    let create_lock = || Lock::new(MemoryStore::new());
    let batch_router = Router::<Async>::new().route_batch(
        create_queue("q"),
        Batching::new(2, secs(1)),
        |_: Vec<Bytes>, _: HeldLock| async {},
    );
    for (router, expected_text) in [
        (create_router().layer(create_lock()).layer(create_lock()), "more than one `Lock`"),
        (create_router().layer(create_lock().lease(secs(0))), "`lease` above zero"),
        (batch_router.layer(create_lock()), "the lock of one message"),
    ] {
        let error = router.topology().unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    }
}
