//! Deduplication, in memory and on a real Redis.

#[path = "../nodes/certificates.rs"]
mod certificates;

use crate::responses::create_request;
use certificates::CertificateAuthority;
use futures_lite::future::block_on;
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Claim, DedupStore, Lease, Pem, StoreError, Tls};
use rabbitkit_testkit::TestBroker;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

test_all_drivers!(
    failed_attempt_is_retried_and_its_duplicate_is_skipped,
    duplicate_is_handled_when_the_original_fails,
    lease_of_a_crashed_consumer_expires,
    duplicate_request_receives_the_stored_reply,
    message_ids_are_scoped_by_queue,
    lease_is_renewed_while_the_handler_runs,
);

test_live_drivers!(lease_is_renewed_while_the_handler_blocks_its_thread);

/// Runs each scenario with the Redis client of each broker crate.
macro_rules! test_with_redis {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use rabbitkit_conformance::*;

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn sync_broker() {
                let redis = RedisServer::start();
                let store = rabbitkit_sync::Redis::store(&redis.url()).unwrap();
                super::$scenario(LiveHarness::<SyncDriver>::default(), store, redis);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn async_broker() {
                let redis = RedisServer::start();
                let store = rabbitkit_async::Redis::store(&redis.url()).unwrap();
                super::$scenario(LiveHarness::<AsyncDriver>::default(), store, redis);
            }
        }
    )*};
}
pub(crate) use test_with_redis;

test_with_redis!(leases_and_replies_work_on_redis, messages_are_handled_after_a_redis_outage);

fn create_message_with_id(id: &str) -> Outgoing {
    Outgoing::new("", "q", id).message_id(id)
}

fn create_queue() -> Queue {
    Queue::classic("q").retry(Retry::after([millis(20)]))
}

fn create_memory_dedup() -> Dedup<MemoryStore> {
    Dedup::new(MemoryStore::new())
}

fn failed_attempt_is_retried_and_its_duplicate_is_skipped<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let received = Recorder::new();
    let router =
        Router::new().route(create_queue(), crate::retries::create_flaky_handler(&received, 2));
    harness.start(router.layer(create_memory_dedup()).observe(settled.create_observer()));
    harness.send(create_message_with_id("a"));
    harness.wait_for_entries(&settled, 2);
    harness.send(create_message_with_id("a"));
    assert_eq!(
        harness.wait_for_entries(&settled, 3),
        [Settlement::Retry, Settlement::Ack, Settlement::Ack]
    );
    assert_eq!(received.count(), 2);
}

fn duplicate_is_handled_when_the_original_fails<H: TestHarness>(mut harness: H) {
    check_takeover(&mut harness, MemoryStore::new());
}

fn check_takeover(harness: &mut impl TestHarness, store: impl DedupStore) {
    let settled = Recorder::new();
    let (invocations, recorder) = Recorder::pair();
    let gate = Gate::default();
    let handler = move |State(gate): State<Gate>| match recorder.push(()) {
        1 => finish_after(async move {
            gate.wait_until_open().await;
            Err(Failure::permanent("invalid"))
        }),
        _ => finish_now(Ok(())),
    };
    let router = Router::new().route(create_queue().concurrency(3), handler).state(gate.clone());
    harness
        .start(router.layer(Dedup::new(store).lease(secs(600))).observe(settled.create_observer()));
    for _ in 0..3 {
        harness.send(create_message_with_id("contested"));
    }
    harness.wait_for_entries(&invocations, 1);
    harness.advance_time(millis(150));
    assert_eq!((invocations.count(), settled.count()), (1, 0));
    gate.open();
    harness.wait_for_entries(&settled, 3);
    assert_eq!(invocations.count(), 2);
    harness.stop().unwrap();
}

fn lease_of_a_crashed_consumer_expires<H: TestHarness>(mut harness: H) {
    check_crash_recovery(&mut harness, MemoryStore::new());
}

fn check_crash_recovery(harness: &mut impl TestHarness, store: impl DedupStore) {
    let (started, recorder) = Recorder::pair();
    let received = Recorder::new();
    let dedup = Arc::new(Dedup::new(store).lease(millis(400)));
    let hang = move || {
        recorder.push(());
        finish_after(std::future::pending())
    };
    harness.start(Router::new().route(create_queue(), hang).layer(dedup.clone()));
    harness.send(create_message_with_id("orphan"));
    harness.wait_for_entries(&started, 1);
    harness.handle().stop_now();
    harness.start(
        Router::new()
            .route(create_queue(), received.create_handler(|text: String| text))
            .layer(dedup),
    );
    assert_eq!(harness.wait_for_entries(&received, 1), ["orphan"]);
}

fn duplicate_request_receives_the_stored_reply<H: TestHarness>(mut harness: H) {
    check_reply_replay(&mut harness, MemoryStore::new());
}

fn check_reply_replay(harness: &mut impl TestHarness, store: impl DedupStore) {
    let invocations = Recorder::new();
    let router = Router::new().route(create_queue(), move || {
        finish_with_value(Reply(MsgPack((0, invocations.push(())))))
    });
    harness
        .start(router.declare(Queue::classic("replies")).layer(Dedup::new(store).replay_replies()));
    for correlation_id in ["first", "second"] {
        harness.send(create_request(correlation_id).message_id(&b"\xff\x00binary"[..]));
    }
    harness.wait_for_depth("replies", 2);
    for (reply, correlation_id) in harness.get_messages("replies").iter().zip(["first", "second"]) {
        assert_eq!(reply.body()[..], [0x92, 0, 1]);
        assert_eq!(reply.content_type(), Some("application/msgpack"));
        assert_eq!(reply.properties().correlation_id, Some(correlation_id.into()));
    }
}

fn message_ids_are_scoped_by_queue<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queues =
        [Queue::classic("a"), Queue::classic("a:b"), Queue::server_named(), Queue::server_named()];
    let router = queues.into_iter().fold(Router::new(), |router, queue| {
        let queue = queue.bind(Exchange::fanout("all"), "").retry(Retry::none());
        router.route(queue, received.create_handler(|_: Message| ()))
    });
    harness.start(router.layer(create_memory_dedup()));
    // An empty message id is treated as absent.
    for id in ["c", "b:c", "", ""] {
        harness.send(Outgoing::new("all", "", "").message_id(id));
    }
    assert_eq!(harness.wait_for_entries(&received, 16).len(), 16);
}

fn leases_and_replies_work_on_redis(
    mut harness: impl TestHarness,
    store: impl DedupStore,
    redis: RedisServer,
) {
    let store = Arc::new(store);
    check_takeover(&mut harness, store.clone());
    check_reply_replay(&mut harness, store.clone());
    check_renewal(&mut harness, store.clone(), |gate| {
        finish_after(async move {
            gate.wait_until_open().await;
            Ok(())
        })
    });
    check_crash_recovery(&mut harness, store);
    harness.stop().unwrap();
    assert_eq!(redis.run_command(&["get", "rabbitkit:dedup:q:contested"]), "completed");
    let ttl: u32 = redis.run_command(&["ttl", "rabbitkit:dedup:q:contested"]).parse().unwrap();
    assert!((86_000..=86_400).contains(&ttl));
    assert_eq!(redis.run_command(&["keys", "*:lease"]), "");
}

fn messages_are_handled_after_a_redis_outage(
    mut harness: impl TestHarness,
    store: impl DedupStore,
    mut redis: RedisServer,
) {
    let settled = Recorder::new();
    let received = Recorder::new();
    let router = Router::new().route(create_queue(), received.create_handler(|text: String| text));
    harness.start(router.layer(Dedup::new(store)).observe(settled.create_observer()));
    harness.send(create_message_with_id("before"));
    harness.wait_for_entries(&settled, 1);
    redis.kill();
    for _ in 0..2 {
        harness.send(create_message_with_id("during"));
    }
    harness.advance_time(millis(300));
    assert_eq!(settled.count(), 1);
    harness.wait_until("Redis has restarted", |_| redis.restart());
    assert_eq!(harness.wait_for_entries(&settled, 3), [Settlement::Ack; 3]);
    assert_eq!(received.entries(), ["before", "during"]);
}

/// A store whose operations never complete.
struct UnresponsiveStore;

impl DedupStore for UnresponsiveStore {
    async fn claim(&self, _: &Lease) -> Result<Claim, StoreError> {
        std::future::pending().await
    }

    async fn complete(&self, _: &Lease, _: Bytes, _: Duration) -> Result<(), StoreError> {
        std::future::pending().await
    }

    async fn release(&self, _: &Lease) -> Result<(), StoreError> {
        std::future::pending().await
    }
}

fn start_test_broker(dedup: Dedup<impl DedupStore>, received: &Recorder<String>) -> TestBroker {
    let router =
        Router::<Async>::new().route(create_queue(), received.create_handler(|text: String| text));
    TestBroker::start(router.layer(dedup))
}

#[test]
fn permanent_store_outage_dead_letters_unless_fail_open() {
    let received = Recorder::new();
    for (dedup, expected) in [
        (Dedup::new(UnresponsiveStore), &[Settlement::Retry, Settlement::DeadLetter][..]),
        (Dedup::new(UnresponsiveStore).fail_open(), &[Settlement::Ack]),
    ] {
        let mut broker = start_test_broker(dedup, &received);
        broker.publish_all([create_message_with_id("a")]);
        broker.advance(secs(600));
        assert_eq!(broker.settlements("q"), expected);
    }
    assert_eq!(received.count(), 1);
}

#[test]
fn memory_store_evicts_by_age_and_capacity() {
    let received = Recorder::new();
    let get_body_key = |cx: &Context<'_>| String::from_utf8(cx.body().to_vec()).ok();
    let dedup = Dedup::new(MemoryStore::with_capacity(400)).remember(secs(60)).key(get_body_key);
    let mut broker = start_test_broker(dedup, &received);
    for text in ["a", "b", "a", "c", "a", "b"] {
        broker.publish("", "q", text);
    }
    broker.advance(secs(61));
    broker.publish("", "q", "b");
    assert_eq!(received.entries(), ["a", "b", "c", "b", "b"]);
}

#[test]
fn invalid_redis_url_error_omits_the_password() {
    let url = "rediss-typo://:hunter2@127.0.0.1";
    let errors =
        [rabbitkit_sync::Redis::store(url).err(), rabbitkit_async::Redis::store(url).err()];
    assert!(errors.iter().all(|error| !error.as_ref().unwrap().to_string().contains("hunter2")));
}

/// Records the owner of each claim, and fails claims while `is_down` is set. Implements only the
/// required methods, as a user-defined store would.
struct RecordingStore<S> {
    store: S,
    claims: Recorder<u128>,
    is_down: Arc<AtomicBool>,
    /// Blocks each lease renewal until the gate opens.
    renewal_gate: Option<Gate>,
}

impl<S> RecordingStore<S> {
    fn new(store: S, claims: &Recorder<u128>) -> Self {
        Self { store, claims: claims.clone(), is_down: Arc::default(), renewal_gate: None }
    }
}

impl<S: DedupStore> DedupStore for RecordingStore<S> {
    async fn claim(&self, lease: &Lease) -> Result<Claim, StoreError> {
        let is_renewal = self.claims.entries().contains(&lease.owner);
        self.claims.push(lease.owner);
        if let Some(gate) = self.renewal_gate.as_ref().filter(|_| is_renewal) {
            gate.clone().wait_until_open().await;
        }
        if self.is_down.load(SeqCst) {
            return Err(StoreError::new("connection refused"));
        }
        self.store.claim(lease).await
    }

    async fn complete(
        &self,
        lease: &Lease,
        record: Bytes,
        retention: Duration,
    ) -> Result<(), StoreError> {
        self.store.complete(lease, record, retention).await
    }

    async fn release(&self, lease: &Lease) -> Result<(), StoreError> {
        self.store.release(lease).await
    }
}

fn lease_is_renewed_while_the_handler_runs<H: TestHarness>(mut harness: H) {
    check_renewal(&mut harness, MemoryStore::new(), |gate| {
        finish_after(async move {
            gate.wait_until_open().await;
            Ok(())
        })
    });
}

fn lease_is_renewed_while_the_handler_blocks_its_thread<D: Driver>(mut harness: LiveHarness<D>) {
    check_renewal(&mut harness, MemoryStore::new(), |gate| {
        let waiter = thread::spawn(move || block_on(gate.wait_until_open()));
        // Without `block_in_place` this could block the only thread that drives tokio's timers.
        tokio::task::block_in_place(|| waiter.join().unwrap());
        finish_now(Ok(()))
    });
}

/// Blocks a handler in `wait_for_gate` until its lease is renewed past the initial expiry.
fn check_renewal(
    harness: &mut impl TestHarness,
    store: impl DedupStore,
    wait_for_gate: fn(Gate) -> HandlerFuture,
) {
    let settled = Recorder::new();
    let claims = Recorder::new();
    let (invocations, invocation_recorder) = Recorder::pair();
    let gate = Gate::default();
    let handler = move |State(gate): State<Gate>| {
        invocation_recorder.push(());
        wait_for_gate(gate)
    };
    let dedup = Dedup::new(RecordingStore::new(store, &claims)).lease(secs(3));
    let router = Router::new().route(create_queue().concurrency(2), handler).state(gate.clone());
    harness.start(router.layer(dedup).observe(settled.create_observer()));
    harness.send(create_message_with_id("slow"));
    let lease_owner = harness.wait_for_entries(&claims, 1)[0];
    harness.wait_until("the lease is renewed 4 times", |_| {
        claims.entries().iter().filter(|owner| **owner == lease_owner).count() > 4
    });
    harness.send(create_message_with_id("slow"));
    harness.wait_until("the duplicate has claimed twice", |_| {
        claims.entries().iter().filter(|owner| **owner != lease_owner).count() > 1
    });
    gate.open();
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Ack; 2]);
    assert_eq!(invocations.count(), 1);
    harness.stop().unwrap();
}

/// Starts a route whose handler records its invocation, waits for `gate` and returns `outcome`.
fn start_gated(
    store: impl DedupStore,
    invocations: &Recorder<()>,
    gate: &Gate,
    outcome: fn() -> Outcome,
) -> TestBroker {
    let invocations = invocations.clone();
    let handler = move |State(gate): State<Gate>| {
        invocations.push(());
        finish_after(async move {
            gate.wait_until_open().await;
            outcome()
        })
    };
    let router =
        Router::<Async>::new().route(create_queue().concurrency(2), handler).state(gate.clone());
    TestBroker::start(router.layer(Dedup::new(store)))
}

#[test]
fn duplicate_uses_no_retry_while_the_lease_is_held() {
    let invocations = Recorder::new();
    let gate = Gate::default();
    let mut broker = start_gated(MemoryStore::new(), &invocations, &gate, || Ok(()));
    broker.publish_all([create_message_with_id("a"), create_message_with_id("a")]);
    broker.advance(secs(15 * 60));
    assert_eq!(broker.settlements("q"), []);
    gate.open();
    broker.advance_until_idle();
    assert_eq!(broker.settlements("q"), [Settlement::Ack; 2]);
    assert_eq!(invocations.count(), 1);
}

#[test]
fn lease_survives_a_store_outage_shorter_than_its_ttl() {
    let invocations = Recorder::new();
    let store = RecordingStore::new(MemoryStore::new(), &Recorder::new());
    let is_down = store.is_down.clone();
    let mut broker = start_gated(store, &invocations, &Gate::default(), || Ok(()));
    broker.publish_all([create_message_with_id("a"), create_message_with_id("a")]);
    is_down.store(true, SeqCst);
    broker.advance(secs(52));
    is_down.store(false, SeqCst);
    broker.advance(secs(120));
    assert_eq!(invocations.count(), 1);
}

#[test]
fn renewal_after_release_does_not_delay_the_retry() {
    let invocations = Recorder::new();
    let handler_gate = Gate::default();
    let renewal_gate = Gate::default();
    let mut store = RecordingStore::new(MemoryStore::new(), &Recorder::new());
    store.renewal_gate = Some(renewal_gate.clone());
    let mut broker =
        start_gated(store, &invocations, &handler_gate, || Err(Failure::transient("unavailable")));
    broker.publish_all([create_message_with_id("a")]);
    broker.advance(secs(21));
    handler_gate.open();
    broker.run();
    renewal_gate.open();
    broker.advance(secs(1));
    assert_eq!(invocations.count(), 2);
}

#[test]
fn fast_handler_causes_no_renewal_and_no_idle_time() {
    let claims = Recorder::new();
    let mut broker = start_test_broker(
        Dedup::new(RecordingStore::new(MemoryStore::new(), &claims)),
        &Recorder::new(),
    );
    broker.publish_all([create_message_with_id("a"), create_message_with_id("b")]);
    broker.advance_until_idle();
    assert!(broker.elapsed() < secs(5));
    broker.advance(secs(600));
    assert_eq!(claims.count(), 2);
}

fn create_lease(key: &str, owner: u128) -> Lease {
    Lease::new(key.to_owned(), owner, secs(600), Instant::now())
}

#[test]
#[ignore = "needs Redis"]
fn record_and_lease_share_a_cluster_slot_for_ids_with_braces() {
    let redis = RedisServer::start_cluster();
    let ids = ["plain", "{5F2C-11}", "a}b", "a{b", "{}", "{}{a}", "}{a}", "{{a}}", "{a}{b}", "é}"];
    for prefix in ["rabbitkit:dedup", "{tenant}:dedup"] {
        let store = rabbitkit_sync::Redis::store(&redis.url()).unwrap().prefix(prefix);
        for id in ids {
            let key = format!("q:{id}");
            let [first, second] = [1, 2].map(|owner| create_lease(&key, owner));
            assert_eq!(block_on(store.claim(&first)), Ok(Claim::Granted), "{id}");
            assert_eq!(block_on(store.claim(&first)), Ok(Claim::Granted), "{id}");
            assert_eq!(block_on(store.claim(&second)), Ok(Claim::Held), "{id}");
            block_on(store.release(&first)).unwrap();
            assert_eq!(block_on(store.claim(&second)), Ok(Claim::Granted), "{id}");
            block_on(store.complete(&second, "completed".into(), secs(600))).unwrap();
            assert_eq!(block_on(store.claim(&first)), Ok(Claim::Done("completed".into())), "{id}");
            assert_eq!(redis.run_command(&["get", &format!("{prefix}:{key}")]), "completed");
        }
    }
    assert_eq!(redis.run_command(&["keys", "*:lease"]), "");
}

#[test]
#[ignore = "needs Redis"]
fn version_1_records_and_leases_are_read() {
    let redis = RedisServer::start();
    let store = rabbitkit_sync::Redis::store(&redis.url()).unwrap();
    for key in ["q:plain", "q:{5F2C-11}", "q:a}b"] {
        let lease = create_lease(key, 1);
        let record_key = format!("rabbitkit:dedup:{key}");
        let lease_key = format!("{{{record_key}}}:lease");
        redis.run_command(&["set", &lease_key, "2"]);
        assert_eq!(block_on(store.claim(&lease)), Ok(Claim::Held), "{key}");
        redis.run_command(&["del", &lease_key]);
        assert_eq!(block_on(store.claim(&lease)), Ok(Claim::Granted), "{key}");
        redis.run_command(&["set", &record_key, "completed"]);
        assert_eq!(block_on(store.claim(&lease)), Ok(Claim::Done("completed".into())), "{key}");
    }
}

/// Makes one claim with each Redis client, at the system's CAs if `tls` is `None`.
fn claim_over_tls(url: &str, tls: Option<Tls>) -> [Result<Claim, StoreError>; 2] {
    let (sync_store, async_store) = match tls {
        Some(tls) => (
            rabbitkit_sync::Redis::store_with_tls(url, tls.clone()),
            rabbitkit_async::Redis::store_with_tls(url, tls),
        ),
        None => (rabbitkit_sync::Redis::store(url), rabbitkit_async::Redis::store(url)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let lease = create_lease("q:a", 1);
    [
        sync_store.and_then(|store| block_on(store.claim(&lease))),
        async_store.and_then(|store| runtime.block_on(store.claim(&lease))),
    ]
}

#[track_caller]
fn assert_both_fail(results: [Result<Claim, StoreError>; 2], expected_text: &str) {
    for result in results {
        let text = result.unwrap_err().to_string();
        assert!(text.contains(expected_text), "{text:?} does not contain {expected_text:?}");
    }
}

#[test]
#[ignore = "needs Redis"]
fn redis_tls_verifies_both_certificates() {
    let directory = tempfile::tempdir().unwrap();
    let authority = CertificateAuthority::create(directory.path(), "ca");
    authority.issue("server", "redis", &["127.0.0.1"]);
    authority.issue("client", "service", &[]);
    CertificateAuthority::create(directory.path(), "other-ca");
    let get_pem = |name: &str| Pem::File(directory.path().join(name));
    let tls = Tls::new().authority(get_pem("ca.crt"));
    let granted = [Ok(Claim::Granted), Ok(Claim::Granted)];

    let redis = RedisServer::start_with_tls(directory.path(), false);
    let url = redis.tls_url();
    assert_eq!(claim_over_tls(&url, Some(tls.clone())), granted);
    // As pasted into a YAML file on Windows.
    let text = std::fs::read_to_string(directory.path().join("ca.crt")).unwrap();
    let pasted = Pem::Text(format!("\u{feff}  {}", text.replace('\n', "\r\n  ")));
    assert_eq!(claim_over_tls(&url, Some(Tls::new().authority(pasted))), granted);
    assert_both_fail(claim_over_tls(&url, None), "UnknownIssuer");
    let other_tls = Tls::new().authority(get_pem("other-ca.crt"));
    assert_both_fail(claim_over_tls(&url, Some(other_tls)), "UnknownIssuer");

    authority.issue("server", "redis", &["redis.invalid"]);
    let redis = RedisServer::start_with_tls(directory.path(), false);
    assert_both_fail(claim_over_tls(&redis.tls_url(), Some(tls.clone())), "not valid for name");

    authority.issue("server", "redis", &["127.0.0.1"]);
    let redis = RedisServer::start_with_tls(directory.path(), true);
    assert!(claim_over_tls(&redis.tls_url(), Some(tls.clone())).iter().all(Result::is_err));
    let mutual_tls = tls.identity(get_pem("client.crt"), get_pem("client.key"));
    assert_eq!(claim_over_tls(&redis.tls_url(), Some(mutual_tls)), granted);
}

#[test]
fn unusable_redis_tls_settings_are_refused_before_connecting() {
    for (url, tls, expected_text) in [
        ("redis://127.0.0.1", Tls::new(), "requires a `rediss` URL"),
        ("rediss://127.0.0.1", Tls::new().authority(Pem::Text("x".into())), "not valid PEM"),
        ("rediss://127.0.0.1", Tls::new().server_name("redis"), "not supported for Redis"),
    ] {
        for error in [
            rabbitkit_sync::Redis::store_with_tls(url, tls.clone()).unwrap_err(),
            rabbitkit_async::Redis::store_with_tls(url, tls).unwrap_err(),
        ] {
            assert!(error.to_string().contains(expected_text), "{error}");
        }
    }
}

#[test]
fn task_and_id_headers_alone_do_not_identify_a_message() {
    let mut harness = InMemoryHarness::<rabbitkit_core::Blocking>::default();
    let received = Recorder::new();
    let router =
        Router::new().route(Queue::quorum("q"), received.create_handler(|text: String| text));
    harness.start(router.layer(Dedup::new(MemoryStore::new())));
    for body in ["first", "second"] {
        let mut message = Outgoing::new("", "q", body).header("task", "reindex").header("id", "42");
        message.properties_mut().message_id = Some("".into());
        harness.send(message);
    }
    assert_eq!(harness.wait_for_entries(&received, 2), ["first", "second"]);
}
