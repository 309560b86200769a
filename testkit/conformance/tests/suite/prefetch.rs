//! Adaptive prefetch (QoS).

use rabbitkit_conformance::*;
use rabbitkit_core::StreamStart;

test_all_drivers!(
    sequential_route_preserves_order_while_prefetch_grows,
    stream_is_read_once_in_order_while_prefetch_grows,
    existing_queue_prefetch_grows_without_reordering_or_deletion,
    existing_queue_prefetch_stays_low_for_a_slow_handler,
    existing_stream_is_read_once_in_order_while_prefetch_grows,
);

test_live_drivers!(
    two_instances_with_slow_handlers_split_a_backlog_evenly,
    existing_single_active_queue_does_not_promote_a_standby,
);

fn get_prefetch(harness: &impl TestHarness) -> u16 {
    harness.status().snapshot().consumers[0].prefetch
}

/// Returns a handler that records each body and its `redelivered` flag.
fn create_recording_handler(
    received: &Recorder<(Bytes, bool)>,
) -> impl Fn(Message) -> HandlerFuture + use<> {
    received.create_handler(|message: Message| (message.body().clone(), message.redelivered()))
}

#[track_caller]
fn assert_received_once_in_order(
    harness: &mut impl TestHarness,
    received: &Recorder<(Bytes, bool)>,
    count: usize,
) {
    let expected = (0..count).map(|number| (Bytes::from(number.to_string()), false));
    assert!(harness.wait_for_entries(received, count).into_iter().eq(expected));
}

fn sequential_route_preserves_order_while_prefetch_grows<H: TestHarness>(mut harness: H) {
    for queue in [Queue::quorum("quorum"), Queue::classic("classic")] {
        let name = queue.name().to_owned();
        harness.start(Router::new().declare(queue.clone()));
        harness.publish_numbers(&name, 0..3000);
        let received = Recorder::new();
        harness.start(Router::new().route(queue, create_recording_handler(&received)));
        assert_received_once_in_order(&mut harness, &received, 3000);
        assert!(get_prefetch(&harness) > 4, "{:?}", harness.status());
        harness.stop().unwrap();
        assert_eq!(harness.get_depth(&name), 0);
    }
}

fn stream_is_read_once_in_order_while_prefetch_grows<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::stream("s")));
    harness.publish_numbers("s", 0..3000);
    let received = Recorder::new();
    harness.start(
        Router::new().route(
            Queue::stream("s").start_at(StreamStart::First),
            received.create_number_handler(),
        ),
    );
    harness.wait_for_entries(&received, 3000);
    assert!(get_prefetch(&harness) > 4, "{:?}", harness.status());
    harness.publish_numbers("s", 3000..3001);
    assert!(harness.wait_for_entries(&received, 3001).into_iter().eq(0..3001));
    harness.stop().unwrap();
}

fn two_instances_with_slow_handlers_split_a_backlog_evenly<D: Driver>(mut harness: LiveHarness<D>) {
    let handled = Recorder::new();
    let gate = Gate::default();
    let create_instance = |name: char| {
        let handled = handled.clone();
        let gate = gate.clone();
        Router::new().route(Queue::quorum("q"), move |io: HandlerIo| {
            let handled = handled.clone();
            let gate = gate.clone();
            finish_after(async move {
                gate.wait_until_open().await;
                io.sleep(millis(200)).await;
                handled.push(name);
                Ok(())
            })
        })
    };
    // Instance `a` is the only consumer of the backlog until instance `b` subscribes.
    harness.start(create_instance('a'));
    harness.publish_numbers("q", 0..30);
    let second_instance = D::start(harness.config(), secs(25), create_instance('b')).unwrap();
    gate.open();
    let first_instance_count =
        harness.wait_for_entries(&handled, 30).iter().filter(|name| **name == 'a').count();
    assert!((10..=20).contains(&first_instance_count), "{first_instance_count} of 30");
    second_instance.handle.stop();
    (second_instance.join)().unwrap();
}

fn existing_queue_prefetch_grows_without_reordering_or_deletion<H: TestHarness>(mut harness: H) {
    let auto_delete_queue = Queue::classic("auto-delete").auto_delete();
    for queue in [Queue::quorum("quorum"), Queue::classic("classic"), auto_delete_queue] {
        let name = queue.name().to_owned();
        harness.start(Router::new().declare(queue));
        harness.publish_numbers(&name, 0..2000);
        let received = Recorder::new();
        harness.start(
            Router::new().route(Queue::existing(&name), create_recording_handler(&received)),
        );
        assert_received_once_in_order(&mut harness, &received, 2000);
        // On a real clock, how far the prefetch grows depends on the machine's load.
        let min_prefetch = if harness.has_virtual_clock() { 64 } else { 4 };
        assert!(get_prefetch(&harness) > min_prefetch, "{:?}", harness.status());
        harness.publish_numbers(&name, 2000..2001);
        assert_received_once_in_order(&mut harness, &received, 2001);
        harness.stop().unwrap();
    }
    assert_eq!(harness.get_depth("quorum") + harness.get_depth("classic"), 0);
}

fn existing_queue_prefetch_stays_low_for_a_slow_handler<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::quorum("q")));
    harness.publish_numbers("q", 0..100);
    let received = Recorder::new();
    let record = create_recording_handler(&received);
    harness.start(Router::new().route(
        Queue::existing("q"),
        move |message: Message, io: HandlerIo| {
            let _recorded = record(message);
            finish_after(async move {
                io.sleep(millis(20)).await;
                Ok(())
            })
        },
    ));
    assert_received_once_in_order(&mut harness, &received, 100);
    assert!(get_prefetch(&harness) <= 32, "{:?}", harness.status());
}

fn existing_stream_is_read_once_in_order_while_prefetch_grows<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::stream("s")));
    let received = Recorder::new();
    let gate = Gate::default();
    harness
        .start(Router::new().route(Queue::existing("s"), create_gated_handler(&received, &gate)));
    harness.publish_numbers("s", 0..500);
    gate.open();
    harness.publish_numbers("s", 500..1000);
    assert!(harness.wait_for_entries(&received, 1000).into_iter().eq(0..1000));
    assert!(get_prefetch(&harness) > 4, "{:?}", harness.status());
}

fn existing_single_active_queue_does_not_promote_a_standby<D: Driver>(mut harness: LiveHarness<D>) {
    // A quorum queue's consumer count excludes standby consumers.
    for (queue, consumer_count) in [(Queue::quorum("quorum"), 1), (Queue::classic("classic"), 2)] {
        let name = queue.name().to_owned();
        harness.declare(Router::new().declare(queue.single_active_consumer()));
        harness.publish_numbers(&name, 0..1000);
        let received = Recorder::new();
        let standby_received = Recorder::new();
        let gate = Gate::default();
        let record = create_recording_handler(&received);
        let handler_gate = gate.clone();
        harness.start(Router::new().route(Queue::existing(&name), move |message: Message| {
            let _recorded = record(message);
            let handler_gate = handler_gate.clone();
            finish_after(async move {
                handler_gate.wait_until_open().await;
                Ok(())
            })
        }));
        // A classic queue would promote a standby that subscribes before the first prefetch change.
        harness.wait_until("the queue type is known", |harness| {
            name == "quorum" || get_prefetch(harness) == 64
        });
        let standby = Router::new().route(
            Queue::existing(&name).prefetch(2000),
            create_recording_handler(&standby_received),
        );
        let standby = D::start(harness.config(), secs(25), standby).unwrap();
        gate.open();
        if name == "quorum" && harness.get_major_version() < 4 {
            // Without consumer priorities the channel is reopened, so the standby may take over.
            harness.wait_until("every message is handled", |_| {
                received.count() + standby_received.count() >= 1000
            });
            let bodies = received
                .entries()
                .into_iter()
                .chain(standby_received.entries())
                .map(|(body, _)| body);
            assert!(bodies.eq((0..1000).map(|number| Bytes::from(number.to_string()))));
        } else {
            assert_received_once_in_order(&mut harness, &received, 1000);
            assert_eq!(standby_received.count(), 0);
            assert!(get_prefetch(&harness) > 4, "{:?}", harness.status());
            // A prefetch change that is still in progress has a second consumer.
            harness.wait_until("no replaced consumer remains", |harness| {
                harness.admin().get_queue_counts(&name) == Some((0, consumer_count))
            });
        }
        standby.handle.stop();
        (standby.join)().unwrap();
    }
}
