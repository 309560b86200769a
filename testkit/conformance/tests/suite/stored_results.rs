//! Results stored by correlation id, in memory and on a real Redis.

use crate::{
    dedup::test_with_redis,
    transforms::{apply_transform, create_long_text, create_shop_exchange, create_signing},
};
use futures_lite::future::block_on;
use rabbitkit_conformance::*;
use rabbitkit_core::{Acker, Async, Lease, LockStore, ResultStore, StoreError};
use rabbitkit_sync::ResultReader;
use rabbitkit_testkit::TestBroker;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

test_all_drivers!(
    only_the_reply_of_a_successful_attempt_is_stored,
    signed_request_gets_a_reply_and_an_untransformed_result,
);

test_with_redis!(results_are_stored_on_redis_after_an_outage);

/// Fails every write while `is_down` is set.
#[derive(Default)]
struct UnreliableStore {
    store: MemoryStore,
    is_down: AtomicBool,
}

impl ResultStore for UnreliableStore {
    async fn store_result(
        &self,
        correlation_id: &[u8],
        result: &[u8],
        ttl: Duration,
        now: Instant,
    ) -> Result<(), StoreError> {
        if self.is_down.load(SeqCst) {
            return Err(StoreError::new("connection refused"));
        }
        self.store.store_result(correlation_id, result, ttl, now).await
    }

    async fn fetch_result(
        &self,
        correlation_id: &[u8],
        now: Instant,
    ) -> Result<Option<Bytes>, StoreError> {
        self.store.fetch_result(correlation_id, now).await
    }
}

fn create_queue() -> Queue {
    Queue::classic("q").retry(Retry::after([millis(20)]))
}

fn create_job(correlation_id: &str) -> Outgoing {
    Outgoing::new("", "q", correlation_id).correlation_id(correlation_id)
}

fn only_the_reply_of_a_successful_attempt_is_stored<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let store = Arc::new(MemoryStore::new());
    let handler = |text: String, Attempt(attempt): Attempt| match (text.as_str(), attempt) {
        ("retried", 1) => finish_now(Err(Failure::transient("unavailable"))),
        ("failed", _) => finish_now(Err(Failure::permanent("invalid"))),
        ("no reply", _) => finish_now(Ok(())),
        _ => finish_with_value(Reply(Json(attempt))),
    };
    let router = Router::new().route(create_queue(), handler);
    harness
        .start(router.layer(StoreResults::new(store.clone())).observe(settled.create_observer()));
    let ids = ["first", "retried", "failed", "no reply", ""];
    for id in ids {
        harness.send(create_job(id));
    }
    harness.wait_for_entries(&settled, 6);
    let reader = ResultReader::new(store);
    assert_eq!(
        ids.map(|id| reader.get_result(id).unwrap()),
        [Some(Bytes::from("1")), Some(Bytes::from("2")), None, None, None]
    );
}

fn signed_request_gets_a_reply_and_an_untransformed_result<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let store = Arc::new(MemoryStore::new());
    let queue = create_queue().bind(create_shop_exchange(), "#");
    let router = Router::new()
        .route(queue, || finish_with_value(Reply(create_long_text())))
        .declare(Queue::classic("replies"))
        .transform(Compression::gzip())
        .transform(create_signing(1))
        .layer(StoreResults::new(store.clone()));
    harness.start(router.observe(settled.create_observer()));
    let create_request = |id| Outgoing::new("shop", "job", "").correlation_id(id);
    harness.send(create_request("unsigned"));
    harness.send(apply_transform(create_signing(1), create_request("signed").reply_to("replies")));
    harness.wait_for_entries(&settled, 2);
    harness.wait_for_depth("replies", 1);
    let reader = ResultReader::new(store);
    assert_eq!(reader.get_result("signed"), Ok(Some(create_long_text().into())));
    assert_eq!(reader.get_result("unsigned"), Ok(None));
}

fn results_are_stored_on_redis_after_an_outage(
    mut harness: impl TestHarness,
    store: impl ResultStore,
    mut redis: RedisServer,
) {
    let settled = Recorder::new();
    let (invocations, recorder) = Recorder::pair();
    let echo = move |body: Bytes| {
        recorder.push(());
        finish_with_value(Reply(body))
    };
    let router = Router::new().route(create_queue(), echo);
    harness.start(router.layer(StoreResults::new(store)).observe(settled.create_observer()));
    let sync_reader = ResultReader::new(rabbitkit_sync::Redis::store(&redis.url()).unwrap());
    let async_reader =
        rabbitkit_async::ResultReader::new(rabbitkit_async::Redis::store(&redis.url()).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();

    redis.kill();
    let binary = Bytes::from_static(b"\xff\x00binary");
    harness.send(Outgoing::new("", "q", binary.clone()).correlation_id("{a}"));
    harness.send(Outgoing::new("", "q", "").correlation_id("empty"));
    harness.wait_for_entries(&invocations, 1);
    assert!(sync_reader.wait_for_result("{a}", millis(100)).is_err());
    assert_eq!(settled.count(), 0);
    harness.wait_until("Redis has restarted", |_| redis.restart());

    assert_eq!(runtime.block_on(async_reader.wait_for_result("{a}", secs(60))), Ok(Some(binary)));
    assert_eq!(sync_reader.wait_for_result("empty", secs(60)), Ok(Some(Bytes::new())));
    assert_eq!(sync_reader.wait_for_result("missing", millis(60)), Ok(None));
    assert_eq!(runtime.block_on(async_reader.get_result("missing")), Ok(None));
    assert_eq!(harness.wait_for_entries(&settled, 2), [Settlement::Ack; 2]);
    assert_eq!(invocations.count(), 2);
    let ttl: u32 = redis.run_command(&["ttl", "rabbitkit:result:{a}"]).parse().unwrap();
    assert!((3400..=3600).contains(&ttl));
}

#[test]
#[ignore = "needs Redis"]
fn lock_and_result_prefixes_are_used_verbatim() {
    let redis = RedisServer::start();
    let store = rabbitkit_sync::Redis::store(&redis.url()).unwrap();
    let store = store.lock_prefix("app:lock:").result_prefix("app/");
    let now = Instant::now();
    assert_eq!(block_on(store.acquire_lock(&Lease::new("a", 1, secs(600), now))), Ok(true));
    block_on(store.store_result(b"a", b"done", secs(600), now)).unwrap();
    assert_eq!(redis.run_command(&["get", "app:lock:a"]), format!("{:032x}", 1));
    assert_eq!(redis.run_command(&["get", "app/a"]), "done");
    assert_eq!(ResultReader::new(store).get_result("a"), Ok(Some("done".into())));
}

#[test]
fn long_outage_loses_no_result_in_either_order_with_dedup() {
    for is_dedup_outermost in [true, false] {
        let store = Arc::new(UnreliableStore::default());
        let results = StoreResults::new(store.clone());
        let dedup = Dedup::new(MemoryStore::new());
        let handler = |Attempt(attempt): Attempt| async move { Reply(Json(attempt)) };
        let router = Router::<Async>::new().route(create_queue(), handler);
        let mut broker = TestBroker::start(if is_dedup_outermost {
            router.layer((dedup, results))
        } else {
            router.layer((results, dedup))
        });
        store.is_down.store(true, SeqCst);
        broker.publish_all([create_job("a").message_id("a")]);
        broker.advance(secs(260));
        assert_eq!(broker.settlements("q"), [Settlement::Retry]);
        store.is_down.store(false, SeqCst);
        broker.advance_until_idle();
        broker.publish_all([create_job("a").message_id("a")]);
        assert_eq!(broker.settlements("q"), [Settlement::Retry, Settlement::Ack, Settlement::Ack]);
        assert_eq!(ResultReader::new(store).get_result("a"), Ok(Some("2".into())));
    }
}

#[test]
fn replayed_reply_is_stored_under_the_correlation_id_of_the_duplicate() {
    let store = Arc::new(MemoryStore::new());
    let router = Router::<Async>::new()
        .route(create_queue(), |text: String| async { Reply(text) })
        .layer(StoreResults::new(store.clone()))
        .layer(Dedup::new(store.clone()).replay_replies());
    let mut broker = TestBroker::start(router);
    broker.publish_all(["first", "second"].map(|id| create_job(id).message_id("a")));
    assert_eq!(ResultReader::new(store).get_result("second"), Ok(Some("first".into())));
}

#[test]
fn shutdown_during_an_outage_requeues_the_message() {
    let store = UnreliableStore { is_down: true.into(), ..UnreliableStore::default() };
    let router = Router::<Async>::new().route(create_queue(), || async { Reply("done") });
    let mut broker = TestBroker::start(router.layer(StoreResults::new(store)));
    broker.publish_all([create_job("a")]);
    broker.stop().unwrap();
    assert_eq!((broker.settlements("q"), broker.depth("q")), (vec![Settlement::Requeue], 1));
}

#[test]
fn memory_store_expires_results_and_refuses_one_over_its_capacity() {
    let store = MemoryStore::with_capacity(1000);
    let now = Instant::now();
    block_on(store.store_result(b"a", b"done", secs(60), now)).unwrap();
    let error = block_on(store.store_result(b"b", &[0; 1000], secs(60), now)).unwrap_err();
    assert!(error.to_string().contains("capacity of 1000 bytes"), "{error}");
    assert_eq!(block_on(store.fetch_result(b"a", now + secs(59))), Ok(Some("done".into())));
    assert_eq!(block_on(store.fetch_result(b"a", now + secs(60))), Ok(None));
}

#[test]
fn routes_that_cannot_store_results_are_refused_at_start() {
    let create_router = Router::<Async>::new;
    let create_layer = || StoreResults::new(MemoryStore::new());
    let batching = Batching::new(2, secs(1));
    let batch_router =
        create_router().route_batch(create_queue(), batching, |_: Vec<Bytes>| async {});
    let acker_router = create_router().route(create_queue(), |_: Acker<Async>| async {});
    let create_plain_router = || create_router().route(create_queue(), || async {});
    for (router, expected_text) in [
        (batch_router.layer(create_layer()), "a batch handler returns no `Reply`"),
        (acker_router.layer(create_layer()), "takes an `Acker`"),
        (create_plain_router().layer((create_layer(), create_layer())), "more than one"),
        (create_plain_router().layer(create_layer().ttl(secs(0))), "`ttl` above zero"),
    ] {
        let error = router.topology().unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    }
}
