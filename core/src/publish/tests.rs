//! Tests the engine against a mock broker that opens channels, and confirms only on request.

use super::{CallError, Confirmation, EnginePool, PublishClient, PublishEngine, PublishLauncher};
use crate::{
    AmqpError, Body, Config, Message, Outgoing, Properties, PublishError, PublishFailureCause,
    protocol::{Command, Event, Generation, MethodResponse, ServerInfo},
    runtime::{BoxFuture, Runtime},
    state_machine::StateMachine,
};
use futures_util::FutureExt;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
    time::{Duration, Instant, SystemTime},
};

struct ManualClock(Mutex<Instant>);

impl Runtime for ManualClock {
    fn now(&self) -> Instant {
        *self.0.lock()
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
    }

    fn random(&self) -> u128 {
        0
    }

    fn sleep_until(&self, _: Instant) -> BoxFuture<'static, ()> {
        Box::pin(std::future::pending())
    }

    fn spawn(&self, _: &'static str, _: BoxFuture<'static, ()>) {}

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn wait(&self, _: Pin<&mut dyn Future<Output = ()>>) {
        unreachable!("these tests never block");
    }
}

impl PublishLauncher for (&Arc<ManualClock>, &mut Option<PublishEngine>) {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        self.0.clone()
    }

    fn launch(self, engine: PublishEngine, _: &Config) {
        *self.1 = Some(engine);
    }
}

struct TestHarness {
    clock: Arc<ManualClock>,
    client: PublishClient,
    engine: PublishEngine,
    round_trip: Duration,
}

impl TestHarness {
    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
    fn new(round_trip: Duration) -> Self {
        let clock = Arc::new(ManualClock(Mutex::new(Instant::now())));
        let mut engine = None;
        let client =
            EnginePool::default().acquire_client(&Config::default(), (&clock, &mut engine));
        Self { clock, client: client.unwrap(), engine: engine.unwrap(), round_trip }
    }

    fn publish(&mut self, message_count: usize) -> Vec<(Generation, usize)> {
        let messages = std::iter::repeat_n(Outgoing::new("", "q", "x"), message_count);
        drop(self.client.submit(messages).now_or_never().unwrap());
        self.advance_by(Duration::ZERO)
    }

    fn confirm(&mut self, channel: Generation, tag: u64) -> Vec<(Generation, usize)> {
        let confirm = Event::Confirmed { channel, tag, multiple: true, is_ack: true };
        self.engine.handle_event(confirm, self.clock.now());
        self.advance_by(Duration::ZERO)
    }

    /// Advances the clock by `duration` and runs the engine. Returns the channel and the message
    /// count of each publish command.
    fn advance_by(&mut self, duration: Duration) -> Vec<(Generation, usize)> {
        *self.clock.0.lock() += duration;
        let mut sent = Vec::new();
        loop {
            self.engine.advance(Waker::noop(), self.clock.now());
            let event = match self.engine.poll_command() {
                None => return sent,
                Some(Command::Connect { connection, .. }) => {
                    let server =
                        ServerInfo::rabbitmq(crate::protocol::ServerVersion::new(4, 2, 5), 4096);
                    Event::Connected { connection, server }
                }
                Some(Command::SendMethod { channel, .. }) => {
                    Event::Responded { channel, response: MethodResponse::Done }
                }
                Some(Command::Publish { channel, messages }) => {
                    sent.push((channel, messages.len()));
                    continue;
                }
                Some(other) => panic!("unexpected command {other:?}"),
            };
            *self.clock.0.lock() += self.round_trip;
            self.engine.handle_event(event, self.clock.now());
        }
    }
}

#[test]
fn in_flight_limit_is_256_and_grows_with_round_trip_time() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let [(channel, 256)] = harness.publish(1000)[..] else {
        panic!("expected 256 publishes on one channel")
    };
    assert_eq!(harness.confirm(channel, 100), [(channel, 100)]);
    assert_eq!(TestHarness::new(Duration::from_millis(8)).publish(1000)[0].1, 800);
}

#[test]
fn unconfirmed_publishes_throttle_channel_for_10_ms() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let channel = harness.publish(600)[0].0;
    for message_count in [256, 88] {
        let duration = harness.engine.poll_timeout().unwrap() - harness.clock.now();
        assert_eq!(duration, Duration::from_millis(10));
        assert_eq!(harness.advance_by(duration), [(channel, message_count)]);
    }
    assert!(harness.engine.poll_timeout().unwrap() > harness.clock.now() + Duration::from_secs(9));
}

#[test]
fn permits_are_released_in_batches_while_backlog_is_large() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let channel = harness.publish(1000)[0].0;
    let unconfirmed_counts = [200, 400, 600, 800, 1000].map(|tag| {
        harness.confirm(channel, tag);
        harness.client.connection_status().unconfirmed_count.load(Relaxed)
    });
    assert_eq!(unconfirmed_counts, [1000, 1000, 400, 200, 0]);
}

#[test]
fn channel_with_lost_confirm_is_replaced_only_when_none_is_in_flight() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let over_half_timeout = Duration::from_secs(6);
    let channel = harness.publish(1)[0].0;
    for _ in 0..2 {
        harness.advance_by(over_half_timeout);
        assert_eq!(harness.publish(1), [(channel, 1)]);
    }
    harness.confirm(channel, 3);
    assert_ne!(harness.publish(1)[0].0, channel);
}

#[test]
fn rpc_caller_is_woken_by_nack_but_not_by_ack() {
    struct WakeFlag(AtomicBool);

    impl Wake for WakeFlag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    let results = [true, false].map(|is_ack| {
        let mut harness = TestHarness::new(Duration::ZERO);
        let wake_flag = Arc::new(WakeFlag(false.into()));
        let client = harness.client.clone();
        let mut request = pin!(client.request(Outgoing::new("", "q", "x"), Duration::from_secs(1)));
        assert!(
            request.poll_unpin(&mut Context::from_waker(&wake_flag.clone().into())).is_pending()
        );
        let channel = harness.advance_by(Duration::ZERO)[0].0;
        let confirm = Event::Confirmed { channel, tag: 1, multiple: false, is_ack };
        harness.engine.handle_event(confirm, harness.clock.now());
        (wake_flag.0.load(Relaxed), request.now_or_never().map(Result::unwrap_err))
    });
    assert_eq!(results, [(false, None), (true, Some(CallError::Publish(PublishError::Nacked)))]);
}

impl TestHarness {
    fn submit(&mut self, messages: impl IntoIterator<Item = Outgoing>) -> Confirmation {
        self.client.submit(messages).now_or_never().unwrap()
    }

    fn close_channel(&mut self, channel: Generation, code: u16, text: &str) {
        let cause = AmqpError { code, text: text.into() };
        self.engine.handle_event(Event::ChannelClosed { channel, cause }, self.clock.now());
    }

    fn deliver_uncorrelated_reply(&mut self, channel: Generation, body: &'static str) {
        let properties = Properties::default().encode().unwrap();
        let message = Message::from_wire(b"", b"", properties, body.into());
        self.engine.handle_event(Event::Delivered { channel, tag: 1, message }, self.clock.now());
    }
}

fn build_sized_message(body_size: usize) -> Outgoing {
    Outgoing::new("", "q", vec![0; body_size])
}

#[test]
fn publish_is_isolated_until_its_body_size_is_confirmed() {
    let mut harness = TestHarness::new(Duration::ZERO);
    drop(harness.submit([1, 1, 5001, 1, 5002, 5120, 5121].map(build_sized_message)));
    let [(channel, 2)] = harness.advance_by(Duration::ZERO)[..] else {
        panic!("expected 2 publishes")
    };
    assert_eq!(harness.confirm(channel, 1), []);
    assert_eq!(harness.confirm(channel, 2), [(channel, 1)]);
    assert_eq!(harness.confirm(channel, 3), [(channel, 3)]);
    assert_eq!(harness.confirm(channel, 6), [(channel, 1)]);
}

#[test]
fn small_max_message_size_is_learned_from_first_channel_error() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let confirmation = harness.submit([1, 600, 1].map(build_sized_message));
    let channel = harness.advance_by(Duration::ZERO)[0].0;
    let text = "PRECONDITION_FAILED - message size 600 is larger than configured max size 500";
    harness.close_channel(channel, 406, text);
    assert!(matches!(
        confirmation.now_or_never().unwrap()[..],
        [
            Err(PublishError::Unknown(_)),
            Err(PublishError::Invalid(_)),
            Err(PublishError::NotSent(_))
        ]
    ));
    drop(harness.submit([1, 500, 501].map(build_sized_message)));
    assert_eq!(harness.advance_by(Duration::ZERO)[0].1, 2);
}

#[test]
fn publish_rejected_for_expired_token_returns_not_sent() {
    let prefix = "ACCESS_REFUSED - write access to exchange 'x' in vhost '/' refused for user 'u'";
    let expired = format!(
        "{prefix}, backend rabbit_auth_backend_oauth2 returned an error: \"Provided JWT token has expired\""
    );
    let mut harness = TestHarness::new(Duration::ZERO);
    for (text, message_count) in [(&*expired, 1), ("ACCESS_REFUSED - write access to ex...", 3)] {
        let confirmation = harness.submit(vec![build_sized_message(1); message_count]);
        for _ in 0..message_count {
            let [(channel, 1)] = harness.advance_by(Duration::ZERO)[..] else {
                panic!("expected one isolated publish")
            };
            harness.close_channel(channel, 403, text);
        }
        for result in confirmation.now_or_never().unwrap() {
            assert!(matches!(result, Err(PublishError::NotSent(_))), "{result:?}");
        }
    }
    let channel = harness.publish(3)[0].0;
    assert_eq!(harness.confirm(channel, 1), [(channel, 2)]);
}

#[test]
fn publish_overtaken_in_window_times_out_at_own_deadline() {
    let mut harness = TestHarness::new(Duration::from_millis(20));
    let channel = harness.publish(1024)[0].0;
    let client = harness.client.clone();
    let mut overtaken = pin!(client.publish(build_sized_message(1)));
    assert_eq!(overtaken.as_mut().now_or_never(), None);
    harness.advance_by(Duration::from_secs(9));
    harness.confirm(channel, 1024);
    harness.publish(1);
    assert_eq!(overtaken.as_mut().now_or_never(), None);
    assert_eq!(harness.advance_by(Duration::ZERO), [(channel, 1)]);
    harness.advance_by(Duration::from_secs(1));
    assert_eq!(
        overtaken.now_or_never(),
        Some(Err(PublishError::Unknown(PublishFailureCause::TimedOut(
            Config::default().publish_timeout
        ))))
    );
}

#[test]
fn busy_channel_is_reassigned_to_exchange_with_older_publish() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let build_round = || (0..128).map(|index| Outgoing::new(format!("a{index}"), "", "x"));
    drop(harness.submit(build_round()));
    let channel = harness.advance_by(Duration::ZERO)[0].0;
    let confirmation = harness.submit([Outgoing::new("z", "", "x")]);
    assert_eq!(harness.advance_by(Duration::from_millis(1)), []);
    drop(harness.submit(build_round()));
    assert_eq!(harness.advance_by(Duration::ZERO), []);
    assert_eq!(harness.confirm(channel, 1).iter().filter(|sent| sent.0 == channel).count(), 1);
    harness.confirm(channel, 2);
    assert_eq!(confirmation.now_or_never(), Some(vec![Ok(())]));
}

#[test]
fn uncorrelated_reply_never_reaches_later_request() {
    let mut harness = TestHarness::new(Duration::ZERO);
    let client = harness.client.clone();
    let start_request = |harness: &mut TestHarness| {
        let mut request = Box::pin(client.request(build_sized_message(1), Duration::from_secs(5)));
        assert!(request.as_mut().now_or_never().is_none());
        let channel = harness.advance_by(Duration::ZERO)[0].0;
        (request, channel)
    };
    let (cancelled, channel) = start_request(&mut harness);
    drop(cancelled);
    let (mut second, _) = start_request(&mut harness);
    harness.deliver_uncorrelated_reply(channel, "late");
    assert!(second.as_mut().now_or_never().is_none());
    harness.confirm(channel, 2);

    let (mut third, new_channel) = start_request(&mut harness);
    harness.deliver_uncorrelated_reply(channel, "duplicate");
    assert!(third.as_mut().now_or_never().is_none());
    harness.deliver_uncorrelated_reply(new_channel, "expected");
    assert_eq!(third.now_or_never().unwrap().unwrap().body(), "expected");
}

/// Records the `reason` label at each use of the counter of dropped replies.
#[derive(Default)]
struct DroppedReplyRecorder(Mutex<Vec<String>>);

impl Recorder for DroppedReplyRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        if key.name() == "rabbitkit_dropped_replies_total" {
            self.0.lock().extend(key.labels().map(|label| label.value().to_owned()));
        }
        Counter::noop()
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn dropped_replies_are_counted_by_reason() {
    let build_message = |properties: Properties| {
        Message::from_wire(b"", b"q", properties.encode().unwrap(), "".into())
    };
    let recorder = DroppedReplyRecorder::default();
    metrics::with_local_recorder(&recorder, || {
        let mut harness = TestHarness::new(Duration::ZERO);
        let client = harness.client.clone();
        let one_way = build_message(Properties::default());
        assert_eq!(client.publish_reply(&one_way, Body::default()).now_or_never(), Some(Ok(())));

        let mut properties = Properties {
            reply_to: Some("shop/client-1".into()),
            message_id: Some("id".into()),
            correlation_id: Some("unknown".into()),
            ..Properties::default()
        };
        let request = build_message(properties.clone());
        let mut reply = pin!(client.publish_reply(&request, Body::default()));
        assert_eq!(reply.as_mut().now_or_never(), None);
        let channel = harness.advance_by(Duration::ZERO)[0].0;
        // The return is matched by the reply's id, which the test clock makes constant.
        properties.message_id = Some("00000000-0000-4000-8000-000000000000".into());
        let returned = Event::Returned {
            channel,
            routing_key: "shop/client-1".into(),
            properties: properties.encode().unwrap(),
        };
        harness.engine.handle_event(returned, harness.clock.now());
        harness.confirm(channel, 1);
        assert_eq!(reply.now_or_never(), Some(Ok(())));

        let message = build_message(properties);
        harness
            .engine
            .handle_event(Event::Delivered { channel, tag: 1, message }, harness.clock.now());
        harness.deliver_uncorrelated_reply(channel, "");
    });
    let expected = ["no_reply_to", "unroutable", "unknown_correlation_id", "no_correlation_id"];
    assert_eq!(*recorder.0.lock(), expected);
}
