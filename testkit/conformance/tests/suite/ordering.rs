//! Per-key ordering.

use rabbitkit_conformance::*;

test_all_drivers!(
    in_place_retries_preserve_per_key_order,
    blocked_key_blocks_only_itself_and_is_requeued_in_order,
);

fn create_keyed_message(account: u32, number: u32) -> Outgoing {
    // Alternates the header type, as publishers in different languages would.
    let message = Outgoing::new("", "q", Json(number));
    match number % 2 {
        0 => message.header("account", account),
        _ => message.header("account", account.to_string()),
    }
}

fn create_queue() -> Queue {
    Queue::quorum("q").concurrency(4).prefetch(100).order_by(OrderBy::Header("account".into()))
}

fn in_place_retries_preserve_per_key_order<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let recorder = received.clone();
    let queue = create_queue().retry(Retry::after([millis(10)]).in_place());
    harness.start(Router::new().route(
        queue,
        move |Json::<u32>(number), Attempt(attempt), io: HandlerIo| {
            let recorder = recorder.clone();
            finish_after(async move {
                io.sleep(millis(u64::from(number * 7 % 4))).await;
                if number % 11 == 0 && attempt == 1 {
                    return Err(Failure::transient("once"));
                }
                recorder.push(number);
                Ok(())
            })
        },
    ));
    for number in 0..150 {
        harness.send(create_keyed_message(number % 5, number));
    }
    let received = harness.wait_for_entries(&received, 150);
    for account in 0..5 {
        let account_numbers = received.iter().copied().filter(|number| number % 5 == account);
        assert!(account_numbers.eq((account..150).step_by(5)), "{received:?}");
    }
}

fn blocked_key_blocks_only_itself_and_is_requeued_in_order<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let gate = Gate::default();
    let gated_handler = create_gated_handler(&received, &gate);
    let instant_handler = received.create_number_handler();
    let handler = move |number: Json<u32>| {
        if number.0 == 0 { gated_handler(number) } else { instant_handler(number) }
    };
    harness.start(Router::new().route(create_queue(), handler));
    for number in 0..10 {
        harness.send(create_keyed_message(1, number));
    }
    for number in 10..20 {
        harness.send(create_keyed_message(2, number));
    }
    let mut first = harness.wait_for_entries(&received, 11);
    first.sort();
    assert_eq!(first, Vec::from_iter([0].into_iter().chain(10..20)));
    harness.handle().pause();
    harness.wait_until("the service is paused", |harness| !harness.status().is_ready());
    harness.advance_time(millis(200));
    assert_eq!(harness.get_depth("q"), 0, "another instance could overtake the blocked message");
    gate.open();
    harness.wait_for_depth("q", 9);
    harness.handle().resume();
    assert_eq!(harness.wait_for_entries(&received, 20)[11..], Vec::from_iter(1..10));
}
