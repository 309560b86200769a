//! Adding, removing, pausing, resuming and resizing routes while the broker runs.

use crate::transforms::create_signing;
use rabbitkit_conformance::*;
use rabbitkit_core::{
    Async, Blocking, ConsumerState, RouteChangeError, StreamStart, TopologyError,
};
use rabbitkit_sync::SyncBroker;
use rabbitkit_testkit::{TestBroker, live::Namespace};
use std::{collections::BTreeSet, sync::Arc, thread};

test_all_drivers!(
    added_route_inherits_the_router_settings_and_survives_a_reconnect,
    rejected_addition_leaves_the_running_routes_unchanged,
    removal_drains_the_route_and_stops_redeclaring_it,
    drain_timeout_requeues_the_unfinished_delivery,
    paused_route_keeps_its_order_and_the_broker_ready,
    concurrency_changes_without_interrupting_handlers,
    raised_concurrency_keeps_each_key_in_order,
    handler_waits_for_changes_to_its_own_and_other_routes,
    removal_deletes_an_exclusive_queue,
    removal_cancels_a_long_job_and_requeues_its_message,
    addition_waits_for_the_removal_of_the_same_queue,
    handler_replaces_its_own_route,
    repeated_pause_waits_for_the_running_handler,
);

fn create_queue(name: &str) -> Queue {
    Queue::classic(name).retry(Retry::none()).discard_failures()
}

fn create_number_router<M: HandlerMode>(queue: Queue, handled: &Recorder<u32>) -> Router<M> {
    Router::new().route(queue, handled.create_number_handler())
}

fn list_queues(harness: &impl TestHarness) -> Vec<String> {
    harness.status().snapshot().consumers.into_iter().map(|consumer| consumer.queue).collect()
}

fn assert_queue_is_missing(harness: &mut impl TestHarness, queue: &str) {
    let result = harness.try_send(Outgoing::new("", queue, Json(0)));
    assert!(matches!(result, Err(PublishError::Unroutable(_))), "{result:?}");
}

fn reconnect(harness: &mut impl TestHarness) {
    let count_reconnects = |status: Status| status.snapshot().consuming.unwrap().reconnects;
    let previous_count = count_reconnects(harness.status());
    harness.cut_connections();
    harness.wait_until("the service reconnects", |harness| {
        count_reconnects(harness.status()) > previous_count
    });
    harness.wait_until_ready();
}

struct RecordQueue(Recorder<String>);

impl Middleware for RecordQueue {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        self.0.push(cx.queue().into());
        next.run(cx).await
    }
}

fn added_route_inherits_the_router_settings_and_survives_a_reconnect<H: TestHarness>(
    mut harness: H,
) {
    let (layer_calls, settlements, handled) = (Recorder::new(), Recorder::new(), Recorder::new());
    let router = Router::new().state(100_u32).layer(RecordQueue(layer_calls.clone()));
    harness.start(router.observe(settlements.create_observer()));
    let handler = handled
        .create_handler(|(Json(number), State(base)): (Json<u32>, State<u32>)| base + number);
    let router = Router::<H::Mode>::new().route(create_queue("q"), handler);
    harness.handle().add_routes(router).wait().unwrap();
    assert_eq!(list_queues(&harness), ["q"]);
    assert!(harness.status().is_ready());

    harness.publish_numbers("q", 1..2);
    assert_eq!(harness.wait_for_entries(&settlements, 1), [Settlement::Ack]);
    assert_eq!(handled.entries(), [101]);
    assert_eq!(layer_calls.entries(), ["q"]);

    harness.handle().pause_route("q").wait().unwrap();
    harness.delete_queue("q");
    reconnect(&mut harness);
    harness.handle().resume_route("q").wait().unwrap();
    harness.publish_numbers("q", 2..3);
    assert_eq!(harness.wait_for_entries(&handled, 2), [101, 102]);
}

fn rejected_addition_leaves_the_running_routes_unchanged<H: TestHarness>(mut harness: H) {
    let handled = Recorder::new();
    let create_router = |queue| create_number_router::<H::Mode>(queue, &handled);
    harness.start(create_router(create_queue("q")).declare(create_queue("taken").max_length(1)));
    let handle = harness.handle();
    let add = |router| handle.add_routes::<H::Mode>(router).wait().unwrap_err();

    let error = add(create_router(create_queue("a")).merge(create_router(create_queue("taken"))));
    assert!(matches!(error, RouteChangeError::Topology(TopologyError::Conflict { .. })), "{error}");
    let error = add(create_router(Queue::existing("missing")));
    assert!(matches!(error, RouteChangeError::Topology(TopologyError::Missing { .. })), "{error}");
    let error = add(create_router(create_queue("q")));
    assert_eq!(error, RouteChangeError::AlreadyExists { queue: "q".into() });
    let error = add(Router::new().route(create_queue("a"), |_: State<u8>| finish_now(Ok(()))));
    assert!(error.to_string().contains("u8"), "{error}");
    let error = handle.set_concurrency("q", 0).wait().unwrap_err();
    assert!(error.to_string().contains("concurrency must be from 1"), "{error}");
    let error = handle.remove_route("a").wait().unwrap_err();
    assert_eq!(error, RouteChangeError::NotFound { queue: "a".into() });

    let snapshot = harness.status().snapshot();
    assert!(snapshot.is_ready() && snapshot.topology_error.is_none(), "{snapshot:?}");
    assert_eq!(snapshot.consuming.unwrap().reconnects, 0);
    assert_eq!(list_queues(&harness), ["q"]);
    handle.add_routes(create_router(create_queue("a"))).wait().unwrap();
    harness.publish_numbers("q", 0..1);
    harness.publish_numbers("a", 0..1);
    harness.wait_for_entries(&handled, 2);
    harness.stop().unwrap();
    assert_eq!(handle.pause_route("q").wait(), Err(RouteChangeError::Stopped));
}

fn removal_drains_the_route_and_stops_redeclaring_it<H: TestHarness>(mut harness: H) {
    let (started, gate, handled) = (Recorder::new(), Gate::default(), Recorder::new());
    let shop = Exchange::direct("shop");
    let queue = create_queue("q").bind(shop.clone(), "q").prefetch(5);
    let router = Router::new().route(queue, create_gated_handler(&started, &gate));
    let other = create_queue("other").bind(shop, "other").concurrency(2);
    harness.start(router.merge(create_number_router(other, &handled)));
    harness.publish_numbers("q", 0..5);
    harness.wait_for_entries(&started, 1);

    let removal = harness.handle().remove_route("q");
    let result = harness.handle().remove_route("q").timeout(millis(50)).wait();
    assert_eq!(result, Err(RouteChangeError::TimedOut { timeout: millis(50) }));
    harness.wait_until("the drain starts", |harness| {
        harness.status().snapshot().consumers[0].state == ConsumerState::Paused
    });
    assert!(harness.status().is_ready());
    gate.open();
    removal.wait().unwrap();
    assert_eq!(started.entries(), [0]);
    assert_eq!(list_queues(&harness), ["other"]);
    harness.wait_for_depth("q", 4);

    harness.delete_queue("q");
    reconnect(&mut harness);
    assert_queue_is_missing(&mut harness, "q");
    harness.publish("shop", "other", Json(7));
    assert_eq!(harness.wait_for_entries(&handled, 1), [7]);
    harness.stop().unwrap();
}

fn drain_timeout_requeues_the_unfinished_delivery<H: TestHarness>(mut harness: H) {
    let (started, gate) = (Recorder::new(), Gate::default());
    let create_router = |name| {
        let queue = create_queue(name).concurrency(2);
        Router::<H::Mode>::new().route(queue, create_gated_handler(&started, &gate))
    };
    harness.options().drain_timeout = millis(200);
    harness.start(create_router("removed").merge(create_router("paused")));
    harness.publish_numbers("removed", 0..1);
    harness.publish_numbers("paused", 0..1);
    harness.wait_for_entries(&started, 2);

    let handle = harness.handle();
    for change in [handle.remove_route("removed"), handle.pause_route("paused")] {
        let error = change.timeout(secs(60)).wait().unwrap_err();
        assert!(matches!(error, RouteChangeError::Unclean(report) if report.unfinished == 1));
    }
    harness.wait_for_depth("removed", 1);
    harness.wait_for_depth("paused", 1);

    gate.open();
    handle.add_routes(create_router("removed")).wait().unwrap();
    handle.resume_route("paused").wait().unwrap();
    harness.wait_for_entries(&started, 4);
}

fn paused_route_keeps_its_order_and_the_broker_ready<H: TestHarness>(mut harness: H) {
    let (handled, other_handled) = (Recorder::new(), Recorder::new());
    let router = create_number_router(create_queue("q"), &handled);
    harness.start(router.merge(create_number_router(create_queue("other"), &other_handled)));
    let handle = harness.handle();
    harness.publish_numbers("q", 0..20);
    handle.pause_route("q").wait().unwrap();
    let handled_count = handled.count();
    harness.publish_numbers("q", 20..30);
    harness.publish_numbers("other", 0..1);
    harness.wait_for_entries(&other_handled, 1);
    harness.wait_for_depth("q", 30 - handled_count);
    let snapshot = harness.status().snapshot();
    assert!(snapshot.is_ready());
    assert_eq!(snapshot.consumers[0].state, ConsumerState::Paused);

    handle.pause();
    harness.wait_until("the service is unready", |harness| !harness.status().is_ready());
    handle.resume();
    harness.wait_until_ready();
    assert_eq!(handled.count(), handled_count);

    handle.resume_route("q").wait().unwrap();
    assert_eq!(harness.wait_for_entries(&handled, 30), Vec::from_iter(0..30));
}

fn concurrency_changes_without_interrupting_handlers<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gates = [Gate::default(), Gate::default()];
    let [first, second] = gates.each_ref().map(|gate| create_gated_handler(&started, gate));
    let handler =
        move |Json(number)| if number < 4 { first(Json(number)) } else { second(Json(number)) };
    harness.start(Router::new().route(create_queue("q"), handler));
    let handle = harness.handle();
    let get_status = || handle.status().snapshot().consumers.remove(0);
    handle.set_concurrency("q", 2).wait().unwrap();
    harness.publish_numbers("q", 0..8);
    harness.wait_for_entries(&started, 2);
    handle.set_concurrency("q", 4).wait().unwrap();
    harness.wait_for_entries(&started, 4);
    let status = get_status();
    assert_eq!((status.concurrency, status.running.len(), status.inline), (4, 4, false));

    let reduction = handle.set_concurrency("q", 1);
    harness.wait_until("the limit is lowered", |_| get_status().concurrency == 1);
    gates[0].open();
    reduction.wait().unwrap();
    harness.wait_for_entries(&started, 5);
    harness.advance_time(millis(100));
    assert_eq!((started.count(), get_status().running.len()), (5, 1));
    gates[1].open();
    let numbers = BTreeSet::from_iter(harness.wait_for_entries(&started, 8));
    assert_eq!(numbers, BTreeSet::from_iter(0..8));
}

fn raised_concurrency_keeps_each_key_in_order<H: TestHarness>(mut harness: H) {
    let (started, gate) = (Recorder::new(), Gate::default());
    let queue = create_queue("q").order_by(OrderBy::RoutingKey).prefetch(10);
    let queue = queue.retry(Retry::after_secs([1]).in_place());
    harness.start(Router::new().route(queue, create_gated_handler(&started, &gate)));
    harness.publish_numbers("q", 0..10);
    harness.wait_for_entries(&started, 1);
    harness.handle().set_concurrency("q", 4).wait().unwrap();
    harness.advance_time(millis(100));
    assert_eq!(started.entries(), [0]);
    gate.open();
    assert_eq!(harness.wait_for_entries(&started, 10), Vec::from_iter(0..10));
}

fn handler_waits_for_changes_to_its_own_and_other_routes<H: TestHarness>(mut harness: H) {
    let (results, recorder) = Recorder::pair();
    let (handled, tenant_recorder) = Recorder::pair();
    let handler = move |handle: Handle| {
        let tenant = create_queue("tenant").concurrency(2);
        let router = create_number_router::<H::Mode>(tenant, &tenant_recorder);
        let recorder = recorder.clone();
        finish_after(async move {
            recorder.push(handle.add_routes(router).await);
            recorder.push(handle.remove_route("control").await);
            Ok(())
        })
    };
    harness.start(Router::new().route(create_queue("control").prefetch(5), handler));
    harness.handle().pause_route("control").wait().unwrap();
    harness.publish_numbers("control", 0..3);
    let _ = harness.handle().resume_route("control");
    harness.wait_until("the route is replaced", |harness| list_queues(harness) == ["tenant"]);
    assert_eq!(results.entries(), [Ok(()), Ok(())]);
    harness.wait_for_depth("control", 2);
    harness.publish_numbers("tenant", 0..1);
    harness.wait_for_entries(&handled, 1);
}

fn removal_deletes_an_exclusive_queue<H: TestHarness>(mut harness: H) {
    let handled = Recorder::new();
    let router = create_number_router(create_queue("q").exclusive(), &handled);
    harness.start(router.merge(create_number_router(Queue::server_named(), &handled)));
    for queue in list_queues(&harness) {
        harness.handle().remove_route(&queue).wait().unwrap();
        assert_queue_is_missing(&mut harness, &queue);
    }
    assert!(list_queues(&harness).is_empty());
}

fn removal_cancels_a_long_job_and_requeues_its_message<H: TestHarness>(mut harness: H) {
    let (started, recorder) = Recorder::pair();
    let handler = move |cancellation: Cancellation| {
        recorder.push(());
        finish_after(async move { Err(cancellation.cancelled().await.into()) })
    };
    harness.start(Router::new().route(create_queue("q"), handler));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    harness.handle().remove_route("q").wait().unwrap();
    harness.wait_for_depth("q", 1);
}

fn addition_waits_for_the_removal_of_the_same_queue<H: TestHarness>(mut harness: H) {
    let (started, gate, handled) = (Recorder::new(), Gate::default(), Recorder::new());
    let create_router = |name| create_number_router::<H::Mode>(create_queue(name), &handled);
    let queue = create_queue("q").concurrency(2).prefetch(1);
    harness.start(Router::new().route(queue, create_gated_handler(&started, &gate)));
    harness.publish_numbers("q", 0..3);
    harness.wait_for_entries(&started, 1);

    let handle = harness.handle();
    let changes = [
        handle.remove_route("q"),
        handle.add_routes(create_router("q")),
        handle.set_concurrency("q", 3),
    ];
    let result = handle.add_routes(create_router("q")).wait();
    assert_eq!(result, Err(RouteChangeError::AlreadyExists { queue: "q".into() }));
    handle.add_routes(create_router("other")).wait().unwrap();
    assert_eq!(handled.count(), 0);

    gate.open();
    assert_eq!(changes.map(|change| change.wait()), [Ok(()), Ok(()), Ok(())]);
    assert_eq!(BTreeSet::from_iter(harness.wait_for_entries(&handled, 2)), BTreeSet::from([1, 2]));
    assert_eq!(list_queues(&harness), ["q", "other"]);
    assert_eq!(harness.status().snapshot().consumers[0].concurrency, 3);
}

fn handler_replaces_its_own_route<H: TestHarness>(mut harness: H) {
    let (results, result_recorder) = Recorder::pair();
    let (handled, number_recorder) = Recorder::pair();
    let handler = move |handle: Handle| {
        let router = create_number_router::<H::Mode>(create_queue("q"), &number_recorder);
        let result_recorder = result_recorder.clone();
        finish_after(async move {
            result_recorder.push(handle.remove_route("q").await);
            result_recorder.push(handle.add_routes(router).await);
            Ok(())
        })
    };
    harness.start(Router::new().route(create_queue("q"), handler));
    harness.publish_numbers("q", 0..3);
    assert_eq!(harness.wait_for_entries(&results, 2), [Ok(()), Ok(())]);
    assert_eq!(harness.wait_for_entries(&handled, 2), [1, 2]);
}

fn repeated_pause_waits_for_the_running_handler<H: TestHarness>(mut harness: H) {
    let (started, gate) = (Recorder::new(), Gate::default());
    harness.options().drain_timeout = millis(200);
    let queue = create_queue("q").concurrency(2);
    harness.start(Router::new().route(queue, create_gated_handler(&started, &gate)));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    let handle = harness.handle();
    let pause_route = || handle.pause_route("q").timeout(secs(60)).wait();
    for _ in 0..2 {
        let error = pause_route().unwrap_err();
        assert!(matches!(error, RouteChangeError::Unclean(report) if report.unfinished == 1));
    }
    gate.open();
    harness.wait_until("the route has drained", |_| pause_route().is_ok());
}

/// Deletes `queue`, and returns whether a reconnect declares it again.
fn is_redeclared(broker: &mut TestBroker, queue: &str) -> bool {
    broker.delete_queue(queue);
    broker.cut_connections();
    broker.advance(secs(60));
    broker.queue_names().iter().any(|name| name == queue)
}

#[test]
fn dead_letter_queue_is_redeclared_after_the_removal_of_its_own_route() {
    let create_router = |name| Router::<Blocking>::new().route(Queue::quorum(name), || ());
    let mut broker = TestBroker::start(create_router("q").merge(create_router("q.dlq")));
    broker.handle().remove_route("q.dlq").wait().unwrap();
    assert!(is_redeclared(&mut broker, "q.dlq"));
    broker.handle().remove_route("q").wait().unwrap();
    assert!(!is_redeclared(&mut broker, "q.dlq"));
}

#[test]
fn declarations_of_an_added_router_are_removed_with_its_last_route() {
    let create_router = |name| Router::<Blocking>::new().route(create_queue(name), || ());
    let mut broker = TestBroker::start(Router::<Blocking>::new().declare(create_queue("initial")));
    let handle = broker.handle();
    let router = create_router("a").merge(create_router("b")).declare(create_queue("results"));
    handle.add_routes(router.declare(create_queue("initial"))).wait().unwrap();
    handle.add_routes(Router::<Blocking>::new().declare(create_queue("routeless"))).wait().unwrap();

    handle.remove_route("a").wait().unwrap();
    assert!(is_redeclared(&mut broker, "results"));
    handle.remove_route("b").wait().unwrap();
    assert!(!is_redeclared(&mut broker, "results"));
    assert!(is_redeclared(&mut broker, "initial"));
    assert!(is_redeclared(&mut broker, "routeless"));
}

#[test]
fn declarations_of_an_added_router_are_removed_if_its_consumer_is_rejected() {
    let builder = TestBroker::builder().existing(create_queue("classic"));
    let mut broker = builder.start(Router::<Blocking>::new());
    let queue = Queue::existing("classic").start_at(StreamStart::First);
    let router = Router::<Blocking>::new().route(queue, || ()).declare(create_queue("results"));
    let error = broker.handle().add_routes(router).wait().unwrap_err();
    assert!(error.to_string().contains("a consumer on queue"), "{error}");
    assert!(!is_redeclared(&mut broker, "results"));
}

#[test]
fn added_route_undoes_the_transforms_of_the_running_router() {
    let handled = Recorder::new();
    let mut broker = TestBroker::start(Router::<Blocking>::new().transform(create_signing(1)));
    let router = create_number_router::<Blocking>(Queue::quorum("q"), &handled);
    broker.handle().add_routes(router).wait().unwrap();
    let publisher: rabbitkit_sync::Publisher = broker.publisher();
    publisher.send(Outgoing::new("", "q", Json(1))).unwrap();
    broker.publish("", "q", Json(2));
    assert_eq!(handled.entries(), [1]);
    assert_eq!(broker.dead_letters("q")[0].error_type.as_deref(), Some("SignatureError"));
}

#[test]
fn concurrency_of_a_batch_route_counts_batches() {
    let (batch_sizes, recorder) = Recorder::pair();
    let handler = move |numbers: Vec<Json<u32>>, io: HandlerIo| {
        recorder.push(numbers.len());
        async move { io.sleep(secs(1)).await }
    };
    let batching = Batching::new(5, millis(10));
    let queue = create_queue("q").prefetch(30);
    let mut broker =
        TestBroker::start(Router::<Async>::new().route_batch(queue, batching, handler));
    broker.publish_all((0..30).map(|number| Outgoing::new("", "q", Json(number))));
    assert_eq!(batch_sizes.entries(), [5]);
    broker.handle().set_concurrency("q", 3).wait().unwrap();
    assert_eq!(batch_sizes.entries(), [5; 3]);
    broker.handle().set_concurrency("q", 1).wait().unwrap();
    assert_eq!(batch_sizes.entries(), [5; 4]);
    broker.advance_until_idle();
    assert_eq!(batch_sizes.entries(), [5; 6]);
}

#[test]
fn router_of_the_other_mode_is_rejected() {
    let broker = TestBroker::start(Router::<Blocking>::new());
    let error = broker.handle().add_routes(Router::<Async>::new()).wait().unwrap_err();
    assert!(error.to_string().contains("mode (`Blocking` or `Async`) differs"), "{error}");
}

#[test]
fn addition_during_an_outage_fails_at_the_start_timeout() {
    let mut broker = TestBroker::start(Router::<Blocking>::new());
    broker.begin_outage();
    let router = create_number_router::<Blocking>(create_queue("q"), &Recorder::new());
    let error = broker.handle().add_routes(router).wait().unwrap_err();
    assert!(matches!(error, RouteChangeError::Disconnected { .. }), "{error}");
    broker.end_outage();
    broker.advance_until_idle();
    assert!(broker.status().is_ready() && broker.status().snapshot().consumers.is_empty());
}

#[test]
fn removal_drops_the_handler() {
    let marker = Arc::new(());
    let captured = marker.clone();
    let handler = move || drop(captured.clone());
    let router = Router::<Blocking>::new().route(create_queue("q").concurrency(4), handler);
    let mut broker = TestBroker::start(router);
    broker.publish("", "q", "0");
    broker.handle().remove_route("q").wait().unwrap();
    assert_eq!(Arc::strong_count(&marker), 1);
}

#[test]
fn random_changes_under_faults_lose_no_message() {
    const QUEUES: [&str; 3] = ["a", "b", "c"];
    for seed in 0..20_u64 {
        let handled = Recorder::new();
        let create_router = |name| {
            let handled = handled.clone();
            let handler = move |Json(number): Json<u32>, io: HandlerIo| {
                let handled = handled.clone();
                finish_after(async move {
                    io.sleep(millis(20)).await;
                    handled.push(number);
                    Ok(())
                })
            };
            Router::<Async>::new().route(Queue::classic(name), handler)
        };
        let router = QUEUES.into_iter().map(create_router).fold(Router::new(), Router::merge);
        let mut broker = TestBroker::builder().chaos(seed).start(router);
        let handle = broker.handle();
        let mut random = seed;
        for number in 0..100 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let queue = QUEUES[(random >> 33) as usize % 3];
            broker.publish("", queue, Json(number));
            drop(match (random >> 45) % 5 {
                0 => handle.remove_route(queue),
                1 => handle.add_routes(create_router(queue)),
                2 => handle.pause_route(queue),
                3 => handle.resume_route(queue),
                _ => handle.set_concurrency(queue, 1 + number as usize % 4),
            });
            broker.advance(millis((random >> 55) % 30));
        }
        broker.advance_until_idle();
        for queue in QUEUES {
            // An outage can outlast `start_timeout`.
            while handle.resume_route(queue).wait().is_err() {
                let _ = handle.add_routes(create_router(queue)).wait();
            }
        }
        broker.advance_until_idle();
        assert_eq!(BTreeSet::from_iter(handled.entries()), BTreeSet::from_iter(0..100));
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn owner_thread_waits_for_changes_and_idle_workers_exit() {
    const ROUTE_COUNT: usize = 40;
    thread_local!(static THREAD_MARKER: std::cell::OnceCell<Arc<()>> = const { std::cell::OnceCell::new() });
    let namespace = Namespace::new();
    let config = Config::from_url(&namespace.url()).unwrap();
    let broker = SyncBroker::builder(config).start(Router::new()).unwrap();
    let marker = Arc::new(());
    let count_threads = || Arc::strong_count(&marker) - 1;
    let threads = Recorder::new();
    let names = Vec::from_iter((0..ROUTE_COUNT).map(|index| format!("tenant.{index}")));
    let mut router = Router::<Blocking>::new();
    for name in &names {
        let (marker, threads) = (Arc::downgrade(&marker), threads.clone());
        router = router.route(create_queue(name).exclusive().concurrency(8), move || {
            THREAD_MARKER.with(|cell| cell.get_or_init(|| marker.upgrade().unwrap()).clone());
            threads.push(thread::current().id());
        });
    }
    broker.handle().add_routes(router).timeout(secs(60)).wait().unwrap();
    let pump_until = |condition: &dyn Fn() -> bool| {
        assert!((0..6000).any(|_| broker.pump_for(millis(10)).is_ok() && condition()));
    };
    let publish_to_all = || {
        let messages = names.iter().map(|name| Outgoing::new("", name, "0"));
        broker.publisher().publish_all(messages).into_iter().for_each(Result::unwrap);
    };

    publish_to_all();
    pump_until(&|| threads.count() == ROUTE_COUNT);
    assert!(!threads.entries().contains(&thread::current().id()));
    pump_until(&|| count_threads() <= 32);
    publish_to_all();
    pump_until(&|| threads.count() == 2 * ROUTE_COUNT);
    broker.stop().unwrap();
}
