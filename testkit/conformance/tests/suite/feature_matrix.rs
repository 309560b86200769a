//! Compression, signing, deduplication and retry, in every combination.

use crate::transforms::{apply_transform, create_long_text, create_shop_exchange, create_signing};
use rabbitkit_conformance::*;

test_all_drivers!(every_combination_delivers_the_original_body_the_expected_number_of_times);

fn every_combination_delivers_the_original_body_the_expected_number_of_times<H: TestHarness>(
    mut harness: H,
) {
    let create_retry = || Retry::after([millis(20)]);
    let codecs =
        [("plain", None), ("gzip", Some(Compression::gzip())), ("zstd", Some(Compression::zstd()))];
    let retries = [
        ("none", Retry::none()),
        ("delayed", create_retry()),
        ("in-place", create_retry().in_place()),
    ];
    let settled = Recorder::new();
    let received = Recorder::new();
    let mut router = Router::new();
    let mut messages = Vec::new();
    let mut expected = Vec::new();

    for (codec_name, codec) in codecs {
        for (retry_name, retry) in &retries {
            for (is_signed, is_deduplicated) in
                [(false, false), (false, true), (true, false), (true, true)]
            {
                let name = format!("{codec_name}.{retry_name}.{is_signed}.{is_deduplicated}");
                let output_queue = format!("{name}.out");
                let should_fail = *retry != Retry::none();
                let create_queue = |name: &str| {
                    Queue::classic(name)
                        .bind(create_shop_exchange(), name)
                        .dead_letter_queue("dead")
                };
                // The first handler forwards the body, so each transform both decodes and encodes.
                let target = output_queue.clone();
                let forward = move |Attempt(attempt), text: String| match attempt {
                    1 if should_fail => finish_now(Err(Failure::transient("once"))),
                    _ => finish_with_value(Outgoing::new("shop", &target, text)),
                };
                let receive = received.create_handler(|message: Message| {
                    let signature = message.header("x-rabbitkit-signature");
                    (
                        message.routing_key().to_owned(),
                        message.content_encoding().map(String::from),
                        signature.is_some(),
                    )
                });
                let check = move |text: String, message: Message| {
                    assert_eq!(text, create_long_text());
                    receive(message)
                };
                let mut subrouter = Router::new()
                    .route(create_queue(&name).retry(retry.clone()), forward)
                    .route(create_queue(&output_queue).retry(Retry::none()), check);
                let mut message =
                    Outgoing::new("shop", &name, create_long_text()).message_id("same");
                if let Some(codec) = codec {
                    subrouter = subrouter.transform(codec);
                    message = apply_transform(codec, message);
                }
                if is_signed {
                    subrouter = subrouter.transform(create_signing(1));
                    message = apply_transform(create_signing(1), message);
                }
                if is_deduplicated {
                    subrouter = subrouter.layer(Dedup::new(MemoryStore::new()));
                }
                router = router.merge(subrouter);
                messages.extend([message.clone(), message]);
                let expected_entry =
                    (output_queue, codec.map(|_| codec_name.to_owned()), is_signed);
                expected.extend(vec![expected_entry; if is_deduplicated { 1 } else { 2 }]);
            }
        }
    }

    harness.start(router.observe(settled.create_observer()));
    let delivery_count = messages.len() + expected.len();
    for message in messages {
        harness.send(message);
    }
    let count_final_settlements = || {
        settled.entries().into_iter().filter(|settlement| *settlement != Settlement::Retry).count()
    };
    harness
        .wait_until("every delivery is settled", |_| count_final_settlements() >= delivery_count);
    let mut received = received.entries();
    received.sort();
    expected.sort();
    assert_eq!(received, expected);
    assert!(!settled.entries().contains(&Settlement::DeadLetter));
}
