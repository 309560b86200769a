//! Fault-free scenarios that last many heartbeat intervals, and fail on any reconnect, duplicate or
//! failed publish. `STEADY_TRAFFIC_SECONDS` sets their duration.

use rabbitkit_conformance::*;
use std::{
    env,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

test_live_drivers!(steady_traffic_causes_no_reconnects_or_duplicates);

const HEARTBEAT: Duration = secs(2);
const DEFAULT_DURATION: Duration = secs(14);

type Scenario<D> = (&'static str, fn(&mut LiveHarness<D>));

/// Each scenario has its own connections, so its frames cannot keep another scenario's alive.
fn steady_traffic_causes_no_reconnects_or_duplicates<D: Driver>(harness: LiveHarness<D>) {
    drop(harness);
    let scenarios: [Scenario<D>; _] = [
        ("slow publishing", |harness| publish_batches(harness, 1, millis(400))),
        ("publishing under load", |harness| publish_batches(harness, 200, millis(50))),
        ("unroutable publishes", publish_unroutable),
        ("consuming", consume_messages),
        ("relay", relay_messages),
        ("RPC", send_rpc_requests),
        ("retries", retry_each_message),
        ("large bodies", publish_large_bodies),
        ("idle", stay_idle),
    ];
    let failed_scenarios: Vec<_> = thread::scope(|scope| {
        let threads = scenarios.map(|(name, scenario)| {
            let builder = thread::Builder::new().name(name.into());
            (name, builder.spawn_scoped(scope, move || run_scenario(scenario)).unwrap())
        });
        threads.into_iter().filter_map(|(name, thread)| thread.join().err().map(|_| name)).collect()
    });
    assert!(failed_scenarios.is_empty(), "failed: {failed_scenarios:?}");
}

fn run_scenario<D: Driver>(scenario: fn(&mut LiveHarness<D>)) {
    let mut harness = LiveHarness::<D>::default();
    harness.configure(|config| config.heartbeat(HEARTBEAT).publish_timeout(secs(60)));
    scenario(&mut harness);
    let snapshot = harness.status().snapshot();
    for connection in [snapshot.consuming.unwrap(), snapshot.publishing.unwrap()] {
        assert_eq!((connection.reconnects, connection.last_error), (0, None));
    }
    harness.stop().unwrap();
}

/// Calls `send` with consecutive ranges of `batch_size` numbers, `interval` apart, for the duration
/// of the run. Returns the count of numbers sent.
fn send_steadily(batch_size: u32, interval: Duration, mut send: impl FnMut(Range<u32>)) -> u32 {
    let duration = env::var("STEADY_TRAFFIC_SECONDS").map_or(DEFAULT_DURATION, |seconds| {
        secs(seconds.parse().expect("STEADY_TRAFFIC_SECONDS must be a whole number"))
    });
    let deadline = Instant::now() + duration;
    let mut sent_count = 0;
    while Instant::now() < deadline {
        send(sent_count..sent_count + batch_size);
        sent_count += batch_size;
        thread::sleep(interval);
    }
    sent_count
}

#[track_caller]
fn assert_each_handled_once<D: Driver>(
    harness: &mut LiveHarness<D>,
    handled: &Recorder<u32>,
    sent_count: u32,
) {
    let mut numbers = harness.wait_for_entries(handled, sent_count as usize);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..sent_count));
}

fn publish_batches<D: Driver>(harness: &mut LiveHarness<D>, batch_size: u32, interval: Duration) {
    harness.start(Router::new().declare(Queue::classic("q")));
    let publisher = harness.publisher();
    let sent_count = send_steadily(batch_size, interval, |numbers| {
        let messages = numbers.map(|number| Outgoing::new("", "q", Json(number)));
        for result in D::publish_all(&publisher, messages) {
            result.unwrap();
        }
    });
    harness.wait_for_depth("q", sent_count as usize);
}

fn publish_unroutable<D: Driver>(harness: &mut LiveHarness<D>) {
    harness.start(Router::new());
    let publisher = harness.publisher();
    send_steadily(1, millis(200), |numbers| {
        let result = D::send(&publisher, Outgoing::new("", "missing", Json(numbers.start)));
        assert!(matches!(result, Err(PublishError::Unroutable { .. })), "{result:?}");
    });
}

fn consume_messages<D: Driver>(harness: &mut LiveHarness<D>) {
    let handled = Recorder::new();
    harness.start(Router::new().route(Queue::quorum("q"), handled.create_number_handler()));
    let sent_count =
        send_steadily(20, millis(200), |numbers| harness.publish_numbers("q", numbers));
    assert_each_handled_once(harness, &handled, sent_count);
}

fn relay_messages<D: Driver>(harness: &mut LiveHarness<D>) {
    let handled = Recorder::new();
    let forward =
        |Json::<u32>(number)| finish_with_value(Outgoing::new("", "output", Json(number)));
    let router = Router::new().route(Queue::classic("input"), forward);
    harness.start(router.route(Queue::classic("output"), handled.create_number_handler()));
    let sent_count =
        send_steadily(5, millis(200), |numbers| harness.publish_numbers("input", numbers));
    assert_each_handled_once(harness, &handled, sent_count);
}

fn send_rpc_requests<D: Driver>(harness: &mut LiveHarness<D>) {
    let replies = Recorder::new();
    let recorder = replies.clone();
    let client = move |Json::<u32>(number), HandlerIo(io)| {
        let recorder = recorder.clone();
        finish_after(async move {
            let request = Outgoing::new("", "server", Json(number));
            // A failed request is recorded as `u32::MAX`, which is never sent.
            recorder.push(io.call::<Json<u32>>(request, secs(60)).await.unwrap_or(u32::MAX));
            Ok(())
        })
    };
    let server = |Json::<u32>(number)| finish_with_value(Reply(Json(number)));
    let router = Router::new().route(Queue::classic("client").concurrency(2), client);
    harness.start(router.route(Queue::classic("server"), server));
    let sent_count =
        send_steadily(1, millis(200), |numbers| harness.publish_numbers("client", numbers));
    assert_each_handled_once(harness, &replies, sent_count);
}

fn retry_each_message<D: Driver>(harness: &mut LiveHarness<D>) {
    let handled = Recorder::new();
    let recorder = handled.clone();
    let fail_first_attempt = move |Json::<u32>(number), Attempt(attempt)| {
        if attempt == 1 {
            return finish_now(Err(Failure::transient("first attempt")));
        }
        recorder.push(number);
        finish_now(Ok(()))
    };
    let queue = Queue::quorum("q").retry(Retry::after([millis(100)]));
    harness.start(Router::new().route(queue, fail_first_attempt));
    let sent_count = send_steadily(1, millis(200), |numbers| harness.publish_numbers("q", numbers));
    assert_each_handled_once(harness, &handled, sent_count);
}

fn publish_large_bodies<D: Driver>(harness: &mut LiveHarness<D>) {
    const MIN_BODY_SIZE: usize = 1 << 20;
    let handled = Recorder::new();
    let handler = handled.create_handler(|body: Bytes| (body.len() - MIN_BODY_SIZE) as u32);
    harness.start(Router::new().route(Queue::classic("q"), handler));
    let publisher = harness.publisher();
    let sent_count = send_steadily(1, millis(400), |numbers| {
        let body = vec![0_u8; MIN_BODY_SIZE + numbers.start as usize];
        D::send(&publisher, Outgoing::new("", "q", body)).unwrap();
    });
    assert_each_handled_once(harness, &handled, sent_count);
}

fn stay_idle<D: Driver>(harness: &mut LiveHarness<D>) {
    let handled = Recorder::new();
    harness.start(Router::new().route(Queue::classic("q"), handled.create_number_handler()));
    send_steadily(0, secs(1), drop);
    D::send(&harness.publisher(), Outgoing::new("", "q", Json(0))).unwrap();
    assert_each_handled_once(harness, &handled, 1);
}
