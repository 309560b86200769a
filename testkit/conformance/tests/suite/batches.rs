//! Batch handlers.

use rabbitkit_conformance::*;

test_all_drivers!(
    full_batch_settles_each_message_individually,
    batch_restores_queue_order_after_middleware_reordering,
    partial_batch_is_flushed_after_its_timeout,
    drain_flushes_a_partial_batch,
    panic_or_wrong_outcome_count_dead_letters_the_batch,
);

fn create_batch_handler(
    batches: &Recorder<Vec<u32>>,
) -> impl Fn(Vec<Json<u32>>) -> BatchOutcomes + use<> {
    let batches = batches.clone();
    move |items| {
        batches.push(items.iter().map(|Json(number)| *number).collect());
        BatchOutcomes(vec![Ok(()); items.len()])
    }
}

fn full_batch_settles_each_message_individually<H: TestHarness>(mut harness: H) {
    let batches = Recorder::<Vec<u32>>::new();
    let settled = Recorder::new();
    let handler = |items: Vec<(Json<u32>, Attempt)>, State(batches): State<Recorder<Vec<u32>>>| {
        batches.push(items.iter().map(|(Json(number), _)| *number).collect());
        let get_outcome = |(Json(number), Attempt(attempt))| match (number, attempt) {
            (1, 1) => Err(Failure::transient("unavailable")),
            (2, _) => Err(Failure::permanent("invalid")),
            _ => Ok(()),
        };
        BatchOutcomes(items.into_iter().map(get_outcome).collect())
    };
    let queue = Queue::quorum("q").retry(Retry::after([millis(20)]));
    let router = Router::new().route_batch(queue, Batching::new(4, secs(3600)), handler);
    harness.start(router.state(batches.clone()).observe(settled.create_observer()));
    harness.publish_numbers("q", 0..2);
    harness.publish("", "q", "not a number");
    harness.publish_numbers("q", 2..7);
    harness.wait_for_entries(&settled, 9);
    let [first, mut second] = batches.entries().try_into().unwrap();
    second.sort();
    assert_eq!((first, second), (vec![0, 1, 2, 3], vec![1, 4, 5, 6]));
    let letters = harness.wait_for_dead_letters("q", 2);
    assert_eq!([letters[0].message.body(), letters[1].message.body()], ["not a number", "2"]);
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 0);
}

fn batch_restores_queue_order_after_middleware_reordering<H: TestHarness>(mut harness: H) {
    /// Delays message `0` until the next three messages have passed this middleware.
    struct DelayFirstMessage(Recorder<()>);

    impl Middleware for DelayFirstMessage {
        async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
            while cx.body() == "0" && self.0.count() < 3 {
                cx.sleep(millis(5)).await;
            }
            self.0.push(());
            next.run(cx).await
        }
    }

    let batches = Recorder::new();
    let batching = Batching::new(4, secs(3600));
    let router =
        Router::new().route_batch(Queue::quorum("q"), batching, create_batch_handler(&batches));
    harness.start(router.layer(DelayFirstMessage(Recorder::new())));
    harness.publish_numbers("q", 0..4);
    assert_eq!(harness.wait_for_entries(&batches, 1), [[0, 1, 2, 3]]);
}

fn partial_batch_is_flushed_after_its_timeout<H: TestHarness>(mut harness: H) {
    let batches = Recorder::new();
    let queue = Queue::classic("q").concurrency(3);
    harness.start(Router::new().route_batch(
        queue,
        Batching::new(50, millis(100)),
        create_batch_handler(&batches),
    ));
    harness.publish_numbers("q", 0..620);
    harness.wait_until("all messages are handled", |_| batches.entries().concat().len() == 620);
    let mut numbers_handled = batches.entries().concat();
    numbers_handled.sort();
    assert!(
        numbers_handled.into_iter().eq(0..620)
            && batches.entries().iter().all(|batch| batch.len() <= 50)
    );
}

fn drain_flushes_a_partial_batch<H: TestHarness>(mut harness: H) {
    let batches = Recorder::new();
    let batching = Batching::new(10, secs(3600));
    harness.start(Router::new().route_batch(
        Queue::quorum("q"),
        batching,
        create_batch_handler(&batches),
    ));
    harness.publish_numbers("q", 0..3);
    harness.wait_until("the batch contains 3 messages", |harness| {
        harness.status().snapshot().consumers[0].running.len() == 3
    });
    harness.stop().unwrap();
    assert_eq!((batches.entries(), harness.get_depth("q")), (vec![vec![0, 1, 2]], 0));
}

fn panic_or_wrong_outcome_count_dead_letters_the_batch<H: TestHarness>(mut harness: H) {
    let handler = |items: Vec<Json<u32>>| {
        assert_ne!(items[0].0, 0, "injected panic");
        BatchOutcomes(vec![Ok(())])
    };
    harness.start(Router::new().route_batch(
        Queue::quorum("q"),
        Batching::new(2, secs(3600)),
        handler,
    ));
    harness.publish_numbers("q", 0..4);
    let errors: Vec<_> = harness
        .wait_for_dead_letters("q", 4)
        .into_iter()
        .filter_map(|letter| letter.error)
        .collect();
    assert!(errors[..2].iter().all(|error| error.contains("injected panic")), "{errors:?}");
    assert_eq!(errors[2..], ["the batch handler returned 1 outcomes for 2 messages"; 2]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn blocked_batch_handler_does_not_block_other_batches() {
    let mut harness = LiveHarness::<SyncDriver>::default();
    let received = Recorder::new();
    let recorder = received.clone();
    let (release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
    let release_receiver = parking_lot::Mutex::new(release_receiver);
    let handler = move |items: Vec<Json<u32>>| {
        if recorder.push(items[0].0) == 1 {
            let _ = release_receiver.lock().recv();
        }
    };
    let queue = Queue::classic("q").concurrency(2);
    harness.start(Router::new().route_batch(queue, Batching::new(100, millis(10)), handler));
    for count in 1..4 {
        harness.publish_numbers("q", count..count + 1);
        harness.wait_for_entries(&received, count as usize);
    }
    assert_eq!(received.entries(), [1, 2, 3]);
    drop(release_sender);
}
