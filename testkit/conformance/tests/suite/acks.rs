//! Ack policies and manual settlement.

use rabbitkit_conformance::*;
use rabbitkit_core::{AckError, Acker, DeathCause, DeathReason};

test_all_drivers!(
    acker_applies_each_settlement_and_drop_fails_the_message,
    acker_outlives_its_handler_but_not_its_channel,
    requeue_on_error_backs_off_until_the_delivery_limit,
    ack_first_never_redelivers_and_dead_letters_failures,
);

fn acker_applies_each_settlement_and_drop_fails_the_message<H: TestHarness>(mut harness: H) {
    let handler = |text: String, message: Message, acker: Acker<H::Mode>| {
        finish_after(async move {
            match text.as_str() {
                "requeue" if !message.redelivered() => H::Mode::requeue(acker).await?,
                "fail" => H::Mode::fail(acker, Failure::permanent("acker error")).await?,
                "error" => return Err(Failure::permanent("handler error")),
                "drop" => drop(acker),
                _ => H::Mode::ack(acker).await?,
            }
            Ok(())
        })
    };
    let settled = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after([millis(50)]));
    harness.start(Router::new().route(queue, handler).observe(settled.create_observer()));
    use Settlement::{Ack, DeadLetter, Requeue, Retry as Retried};
    for (text, expected) in [
        ("ack", &[Ack][..]),
        ("requeue", &[Requeue, Ack]),
        ("fail", &[DeadLetter]),
        ("error", &[DeadLetter]),
        ("drop", &[Retried, DeadLetter]),
    ] {
        harness.publish("", "q", text);
        harness.wait_for_entries(&settled, expected.len());
        assert_eq!(settled.take(), expected, "{text}");
    }
    let errors: Vec<_> = harness
        .wait_for_dead_letters("q", 3)
        .into_iter()
        .filter_map(|letter| letter.error)
        .collect();
    assert_eq!(errors, ["acker error", "handler error", "the acker was dropped without settling"]);
}

fn acker_outlives_its_handler_but_not_its_channel<H: TestHarness>(mut harness: H) {
    let ackers = Recorder::new();
    let results = Recorder::new();
    let stored_ackers = ackers.clone();
    let recorder = results.clone();
    let settle_all = move || {
        let ackers = stored_ackers.take();
        let recorder = recorder.clone();
        finish_after(async move {
            for acker in ackers {
                recorder.push(H::Mode::ack(acker).await);
            }
            Ok(())
        })
    };
    let store_acker = ackers.create_handler(|acker: Acker<H::Mode>| acker);
    harness.start(
        Router::new()
            .route(Queue::quorum("q"), store_acker)
            .route(Queue::classic("trigger"), settle_all),
    );
    harness.publish("", "q", "x");
    harness.wait_until("the message is delivered", |_| ackers.count() == 1);
    harness.cut_connections();
    harness.wait_until("the message is redelivered", |_| ackers.count() == 2);
    harness.publish("", "trigger", "x");
    assert_eq!(harness.wait_for_entries(&results, 2), [Err(AckError::Stale), Ok(())]);
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 0);
}

fn requeue_on_error_backs_off_until_the_delivery_limit<H: TestHarness>(mut harness: H) {
    let attempt_times = Recorder::new();
    let recorder = attempt_times.clone();
    let queue = Queue::quorum("q").ack(AckPolicy::RequeueOnError).delivery_limit(2);
    harness.start(Router::new().route(queue, move |HandlerIo(io)| {
        recorder.push(io.runtime().now());
        finish_now(Err(Failure::transient("down")))
    }));
    harness.publish("", "q", "x");
    assert_eq!(
        harness.wait_for_dead_letters("q", 1)[0].cause,
        DeathCause::Broker(DeathReason::DeliveryLimit)
    );
    let [first, second, third] = attempt_times.entries()[..] else {
        panic!("expected 3 attempts, got {}", attempt_times.count())
    };
    assert!(second - first >= millis(250) && third - second >= millis(500));
}

fn ack_first_never_redelivers_and_dead_letters_failures<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gate = Gate::default();
    let hung_queue = Queue::quorum("hung").ack(AckPolicy::AckFirst).concurrency(2);
    let failing_queue = Queue::quorum("q").ack(AckPolicy::AckFirst);
    harness.options().drain_timeout = millis(200);
    harness.start(
        Router::new()
            .route(hung_queue, create_gated_handler(&started, &gate))
            .route(failing_queue, || finish_now(Err(Failure::transient("down")))),
    );
    harness.publish_numbers("hung", 0..1);
    harness.publish_numbers("q", 0..1);
    assert_eq!(harness.wait_for_dead_letters("q", 1)[0].attempts, 1);
    harness.wait_for_entries(&started, 1);
    assert!(harness.stop().is_err());
    harness.advance_time(millis(100));
    assert_eq!((harness.get_depth("hung"), harness.get_depth("q")), (0, 0));
}
