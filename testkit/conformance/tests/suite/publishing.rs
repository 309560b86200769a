//! Publisher confirms, the in-flight window, connection pooling and closing.

use rabbitkit_conformance::*;
use rabbitkit_core::{
    Credentials, FieldValue, InvalidMessage, Phase, PublishFailureCause, Unroutable,
};
use rabbitkit_sync::driver::Method;
use rabbitkit_testkit::live::{Permissions, wait_until};
use std::{collections::BTreeSet, sync::Barrier, thread};

test_live_drivers!(
    concurrent_publishes_fail_only_if_unroutable_or_nacked,
    publish_all_returns_results_in_order,
    invalid_message_is_rejected_client_side,
    bodies_and_headers_of_every_size_arrive_intact,
    missing_or_forbidden_exchange_fails_only_its_own_publishes,
    channel_close_during_a_publish_keeps_the_connection,
    publishes_to_more_exchanges_than_channels_succeed,
    publish_all_over_many_exchanges_succeeds_in_order,
    publishes_to_many_exchanges_succeed_with_a_low_channel_max,
    rejected_user_id_fails_only_its_own_publish,
    publish_results_are_accurate_across_disconnects,
    lost_confirms_return_unknown_and_the_publisher_recovers,
    outage_bounds_the_buffer_and_returns_not_sent,
    close_resolves_every_pending_publish,
    close_on_an_unresponsive_connection_reports_unconfirmed_publishes,
    pooled_publishers_share_a_connection_and_close_independently,
    pool_uses_all_connections_and_isolates_and_redacts_credentials,
    large_messages_are_published_over_a_throttled_connection,
);

fn declare_and_connect<D: Driver>(
    harness: &mut LiveHarness<D>,
    queues: impl IntoIterator<Item = Queue>,
) -> D::Publisher {
    harness.declare(queues.into_iter().fold(Router::new(), Router::declare));
    D::connect(harness.config()).unwrap()
}

fn create_message(key: &str, number: u32) -> Outgoing {
    Outgoing::new("", key, Json(number))
}

fn classify_result(result: &Result<(), PublishError>) -> &'static str {
    match result {
        Ok(()) => "ok",
        Err(PublishError::Invalid(_)) => "invalid",
        Err(PublishError::NotSent(_)) => "not sent",
        Err(PublishError::Unroutable(_)) => "unroutable",
        Err(PublishError::Nacked) => "nacked",
        Err(_) => "unknown",
    }
}

fn create_mixed_targets() -> ([Queue; 3], [(&'static str, &'static str); 4]) {
    let queues =
        [Queue::quorum("quorum"), Queue::classic("classic"), Queue::classic("full").max_length(0)];
    (queues, [("quorum", "ok"), ("nowhere", "unroutable"), ("classic", "ok"), ("full", "nacked")])
}

fn concurrent_publishes_fail_only_if_unroutable_or_nacked<D: Driver>(mut harness: LiveHarness<D>) {
    let (queues, targets) = create_mixed_targets();
    let publisher = &declare_and_connect(&mut harness, queues);
    thread::scope(|scope| {
        for caller in 0..32 {
            scope.spawn(move || {
                for (key, expected) in targets.iter().cycle().skip(caller).take(100) {
                    // All messages share one id, so results cannot be correlated by message id.
                    let result = D::send(publisher, create_message(key, 0).message_id("same"));
                    assert_eq!(classify_result(&result), *expected);
                }
            });
        }
    });
    assert_eq!([harness.get_depth("quorum"), harness.get_depth("classic")], [800, 800]);
}

fn publish_all_returns_results_in_order<D: Driver>(mut harness: LiveHarness<D>) {
    let (queues, targets) = create_mixed_targets();
    let publisher = declare_and_connect(&mut harness, queues);
    let long_name = "k".repeat(256);
    let cases = targets.into_iter().chain([(long_name.as_str(), "invalid")]).cycle().take(5000);
    let results = D::publish_all(
        &publisher,
        (0..).zip(cases.clone()).map(|(index, (key, _))| create_message(key, index)),
    );
    assert!(results.iter().map(classify_result).eq(cases.map(|(_, expected)| expected)));
    let arrived = harness.get_messages("classic").into_iter().map(|message| message.body().clone());
    assert!(arrived.eq((2..5000).step_by(5).map(|index| Bytes::from(index.to_string()))));
    assert_eq!(D::publish_all(&publisher, []), []);
    D::send(&publisher, create_message("nowhere", 0).allow_unroutable()).unwrap();
}

fn invalid_message_is_rejected_client_side<D: Driver>(mut harness: LiveHarness<D>) {
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    let long_name = "é".repeat(128);
    let create_plain_message = || create_message("q", 0);
    let nested_value = (0..40).fold(FieldValue::Void, |inner, _| FieldValue::Array(vec![inner]));
    let mut expiring = create_plain_message();
    expiring.properties_mut().expiration = Some("1.5".into());
    for (message, cause) in [
        (Outgoing::new(&long_name, "q", "x"), "exchange name is 256 bytes"),
        (Outgoing::new("", &long_name, "x"), "routing key is 256 bytes"),
        (Outgoing::new("", "a\0b", "x"), "routing key contains '\\0'"),
        (create_plain_message().header(long_name.as_str(), 1), "header name is 256 bytes"),
        (create_plain_message().correlation_id(long_name.as_str()), "correlation id is 256 bytes"),
        (create_plain_message().header("big", "x".repeat(131_072)), "over the frame limit"),
        (create_plain_message().header("ratio", f64::NAN), "\"ratio\" is not a finite number"),
        (create_plain_message().header("deep", nested_value), "\"deep\" nests more than"),
        (create_plain_message().header("CC", "other"), "CC header must be an array"),
        (expiring, "expiration must be a whole number"),
        (Outgoing::new("", "q", vec![0; (16 << 20) + 1]), "over the limit of 16777216"),
    ] {
        let result = D::send(&publisher, message);
        assert_eq!(classify_result(&result), "invalid");
        assert!(result.as_ref().unwrap_err().to_string().contains(cause), "{result:?}");
    }
    D::send(&publisher, Outgoing::new("", "q", vec![0; 16 << 20])).unwrap();
    D::send(
        &publisher,
        (0..5000).fold(create_plain_message(), |message, index| {
            message.header(format!("h{index}"), index)
        }),
    )
    .unwrap();
    assert_eq!((harness.proxy.accepted_count(), harness.get_depth("q")), (1, 2));

    let url = format!("{}?frame_max=8192", harness.proxy.url());
    let small_frame_publisher = D::connect(Config::from_url(&url).unwrap()).unwrap();
    let result =
        D::send(&small_frame_publisher, create_plain_message().header("big", "x".repeat(8192)));
    assert!(matches!(
        result,
        Err(PublishError::Invalid(InvalidMessage::HeadersTooLarge { limit: 8172, .. }))
    ));
    D::send(
        &small_frame_publisher,
        Outgoing::new("", "q", vec![0; 50_000]).header("big", "x".repeat(8000)),
    )
    .unwrap();
}

fn bodies_and_headers_of_every_size_arrive_intact<D: Driver>(mut harness: LiveHarness<D>) {
    harness.declare(Router::new().declare(Queue::quorum("q")));
    let url = format!("{}?frame_max=8192", harness.proxy.url());
    let publisher = D::connect(Config::from_url(&url).unwrap()).unwrap();
    let create_bytes = |size: usize| Bytes::from_iter((0..size).map(|index| (index % 251) as u8));
    let sizes = [0, 2048, 2049, 50_000]
        .map(|body_size| [0, 4000, 4100, 8000].map(|header_size| (header_size, body_size)));
    let sent = Vec::from_iter(
        sizes
            .concat()
            .into_iter()
            .map(|(header_size, body_size)| (create_bytes(header_size), create_bytes(body_size))),
    );
    let messages =
        sent.iter().cloned().map(|(header, body)| Outgoing::new("", "q", body).header("h", header));
    assert!(D::publish_all(&publisher, Vec::from_iter(messages)).iter().all(Result::is_ok));
    let arrived = harness
        .get_messages("q")
        .into_iter()
        .map(|message| (message.header("h"), message.body().clone()));
    assert!(
        arrived.eq(sent.into_iter().map(|(header, body)| (Some(FieldValue::Bytes(header)), body)))
    );
}

fn missing_or_forbidden_exchange_fails_only_its_own_publishes<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let queue = Queue::quorum("q")
        .bind(Exchange::fanout("open"), "")
        .bind(Exchange::fanout("forbidden"), "");
    harness.declare(Router::new().declare(queue.bind(Exchange::fanout("deleted"), "")));
    let permissions = Permissions { write: "^(open|missing|deleted)$", ..Permissions::ALL };
    let user = harness.namespace.create_user("secret", permissions);
    let publisher = &D::connect(Config::from_url(&user.url).unwrap()).unwrap();
    let create_message_to = |exchange| Outgoing::new(exchange, "", "x");
    let no_exchange = |name: &str| {
        Err(PublishError::Unroutable(Unroutable::NoExchange { exchange: name.into() }))
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..20 {
                assert_eq!(
                    D::send(publisher, create_message_to("missing")),
                    no_exchange("missing")
                );
            }
        });
        scope.spawn(|| {
            for _ in 0..20 {
                assert_eq!(
                    classify_result(&D::send(publisher, create_message_to("forbidden"))),
                    "invalid"
                );
            }
        });
        for _ in 0..10 {
            let results = D::publish_all(
                publisher,
                (0..200)
                    .map(|_| create_message_to("open"))
                    .chain([create_message_to("missing"), create_message_to("open")]),
            );
            assert_eq!(results[..200].iter().find(|result| result.is_err()), None);
            assert_eq!(results[200..], [no_exchange("missing"), Ok(())]);
        }
    });
    D::send(publisher, create_message_to("deleted")).unwrap();
    harness.admin().invoke_method(Method::DeleteExchange("deleted".into())).unwrap();
    assert_eq!(D::send(publisher, create_message_to("deleted")), no_exchange("deleted"));
    assert_eq!(harness.get_depth("q"), 2011);
    assert_eq!(D::get_status(publisher).snapshot().publishing.unwrap().reconnects, 0);
}

fn channel_close_during_a_publish_keeps_the_connection<D: Driver>(harness: LiveHarness<D>) {
    let publisher = D::connect(harness.config()).unwrap();
    for size in [10, 300_000].repeat(15) {
        let body = Bytes::from(vec![0; size]);
        let messages =
            (0..(3_000_000 / size).min(1500)).map(|_| Outgoing::new("missing", "", body.clone()));
        let results = D::publish_all(&publisher, messages);
        assert_eq!(results.iter().find(|result| classify_result(result) != "unroutable"), None);
    }
    assert_eq!(harness.proxy.accepted_count(), 1);
}

fn publishes_to_more_exchanges_than_channels_succeed<D: Driver>(mut harness: LiveHarness<D>) {
    let generate_names = || (0..140).map(|index| format!("x{index}"));
    let queue = generate_names()
        .fold(Queue::classic("q"), |queue, name| queue.bind(Exchange::fanout(name), ""));
    harness.configure(|config| config.publish_timeout(secs(60)));
    let publisher = declare_and_connect(&mut harness, [queue]);
    let results = D::publish_all(
        &publisher,
        generate_names().chain(generate_names()).map(|name| Outgoing::new(name, "", "x")),
    );
    assert_eq!(
        (results.iter().find(|result| result.is_err()), harness.get_depth("q")),
        (None, 280)
    );
}

fn publish_all_over_many_exchanges_succeeds_in_order<D: Driver>(mut harness: LiveHarness<D>) {
    let queue = Queue::classic("q").bind(Exchange::fanout("x99"), "");
    let exchanges = (0..1200).map(|index| Exchange::fanout(format!("x{index}")));
    harness.declare(exchanges.fold(Router::new().declare(queue), Router::declare));
    let publisher = D::connect(harness.config()).unwrap();
    for (exchange_count, message_count) in [(200, 42_000), (1200, 6000)] {
        let messages = (0..message_count).map(|index| {
            Outgoing::new(format!("x{}", index % exchange_count), "", Json(index))
                .allow_unroutable()
        });
        let results = D::publish_all(&publisher, messages);
        assert_eq!(results.iter().find(|result| result.is_err()), None);
        let bodies = harness.get_messages("q").into_iter().map(|message| message.body().clone());
        assert!(
            bodies.eq((99..message_count).step_by(exchange_count).map(|number| number.to_string()))
        );
    }
}

fn publishes_to_many_exchanges_succeed_with_a_low_channel_max<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let names = (0..30).map(|index| format!("x{index}"));
    harness.declare(names.clone().map(Exchange::fanout).fold(Router::new(), Router::declare));
    let url = format!("{}?channel_max=4", harness.proxy.url());
    let publisher = D::connect(Config::from_url(&url).unwrap()).unwrap();
    let names = names.chain(["missing".to_owned()]).cycle().take(31 * 50);
    let messages = names.clone().map(|name| Outgoing::new(name, "", "x").allow_unroutable());
    for (name, result) in names.zip(D::publish_all(&publisher, messages)) {
        assert_eq!(classify_result(&result), if name == "missing" { "unroutable" } else { "ok" });
    }
}

fn rejected_user_id_fails_only_its_own_publish<D: Driver>(mut harness: LiveHarness<D>) {
    let publisher = declare_and_connect(&mut harness, [Queue::quorum("q")]);
    let mut messages: Vec<_> = (0..600).map(|index| create_message("q", index)).collect();
    messages[300].properties_mut().user_id = Some("another-user".into());
    for (index, result) in D::publish_all(&publisher, messages).iter().enumerate() {
        assert_eq!(classify_result(result), if index == 300 { "invalid" } else { "ok" });
    }
}

fn publish_results_are_accurate_across_disconnects<D: Driver>(mut harness: LiveHarness<D>) {
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    let proxy = (*harness.proxy).clone();
    let messages = (0..6000).inspect(|index| {
        if index % 1500 == 1499 {
            proxy.cut();
        }
    });
    let results = D::publish_all(&publisher, messages.map(|index| create_message("q", index)));
    D::send(&publisher, create_message("q", 6000))
        .or_else(|_| D::send(&publisher, create_message("q", 6000)))
        .unwrap();
    let arrived: BTreeSet<_> =
        harness.get_messages("q").into_iter().map(|message| message.body().clone()).collect();
    for (index, result) in results.iter().enumerate() {
        let is_stored = arrived.contains(index.to_string().as_bytes());
        assert!(
            matches!(
                (classify_result(result), is_stored),
                ("ok", true) | ("not sent", false) | ("unknown", _)
            ),
            "{index}"
        );
    }
    assert!(results.iter().any(Result::is_ok) && harness.proxy.accepted_count() > 1);
}

fn lost_confirms_return_unknown_and_the_publisher_recovers<D: Driver>(mut harness: LiveHarness<D>) {
    harness.configure(|config| config.publish_timeout(secs(2)).max_unconfirmed(4));
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    wait_until("the channel is open", || D::send(&publisher, create_message("q", 0)));
    harness.proxy.hold_replies();
    let results = D::publish_all(&publisher, (0..1000).map(|index| create_message("q", index)));
    let expected = Err(PublishError::Unknown(PublishFailureCause::TimedOut(secs(2))));
    assert_eq!(results[..4], vec![expected; 4]);
    assert!(results[4..].iter().all(|result| classify_result(result) == "not sent"));
    harness.proxy.restore();
    wait_until("a publish succeeds again", || D::send(&publisher, create_message("q", 0)));
    wait_until("the window is empty", || {
        D::get_status(&publisher).snapshot().publishing.unwrap().unconfirmed == 0
    });
    assert_eq!(harness.proxy.accepted_count(), 1);
}

fn outage_bounds_the_buffer_and_returns_not_sent<D: Driver>(mut harness: LiveHarness<D>) {
    harness.configure(|config| config.publish_timeout(secs(2)).max_unconfirmed_bytes(10_000));
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    let status = D::get_status(&publisher);
    harness.proxy.refuse();
    harness.cut_connections();
    wait_until("the status is not ready", || !status.is_ready());
    let buffered = Recorder::new();
    let messages = (0..1000).map(|_| {
        buffered.push(status.snapshot().publishing.unwrap().unconfirmed);
        Outgoing::new("", "q", vec![0; 4000])
    });
    for result in D::publish_all(&publisher, messages) {
        assert!(
            matches!(result, Err(PublishError::NotSent(PublishFailureCause::Disconnected(_)))),
            "{result:?}"
        );
    }
    assert_eq!(buffered.entries().into_iter().max(), Some(3));
    harness.proxy.restore();
    wait_until("the service has reconnected", || status.is_ready());
    D::close(&publisher).unwrap();
    assert_eq!(harness.get_depth("q"), 0);
}

fn close_resolves_every_pending_publish<D: Driver>(mut harness: LiveHarness<D>) {
    let publisher = declare_and_connect(&mut harness, [Queue::quorum("q")]);
    let pending: Vec<_> =
        (0..1000).map(|index| D::send_pending(&publisher, create_message("q", index))).collect();
    D::close(&publisher.clone()).unwrap();
    assert_eq!(harness.get_depth("q"), 1000);
    assert!(pending.into_iter().all(|confirm| confirm().is_ok()));
    assert_eq!(
        D::send(&publisher, create_message("q", 0)),
        Err(PublishError::NotSent(PublishFailureCause::Closed))
    );
    assert_eq!((D::close(&publisher), D::get_status(&publisher).phase()), (Ok(()), Phase::Stopped));
    wait_until("the connection is closed", || harness.proxy.open_count() == 0);
}

fn close_on_an_unresponsive_connection_reports_unconfirmed_publishes<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    harness.configure(|config| {
        config.publish_timeout(secs(2)).heartbeat(secs(0)).io_timeout(secs(600))
    });
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    wait_until("the channel is open", || D::send(&publisher, create_message("q", 0)));
    harness.proxy.silence();
    let pending: Vec<_> =
        (0..3).map(|index| D::send_pending(&publisher, create_message("q", index))).collect();
    let Err(Error::Unclean(report)) = D::close(&publisher) else {
        panic!("expected Error::Unclean from close")
    };
    assert_eq!(report.unconfirmed, 3);
    assert!(pending.into_iter().all(|confirm| classify_result(&confirm()) == "unknown"));
}

fn pooled_publishers_share_a_connection_and_close_independently<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    harness.declare(Router::new().declare(Queue::quorum("q")));
    let pool = D::Pool::default();
    let config = harness.config();
    let barrier = Barrier::new(8);
    let connect = || {
        barrier.wait();
        D::connect_pooled(&pool, config.clone()).unwrap()
    };
    let mut publishers = thread::scope(|scope| {
        Vec::from([(); 8].map(|()| scope.spawn(connect)).map(|handle| handle.join().unwrap()))
    });
    assert_eq!(harness.proxy.accepted_count(), 1);

    let last = publishers.pop().unwrap();
    let pending: Vec<_> =
        (0..500).map(|index| D::send_pending(&last, create_message("q", index))).collect();
    D::close(&publishers[0]).unwrap();
    assert_eq!(classify_result(&D::send(&publishers[0], create_message("q", 0))), "not sent");
    drop(publishers);
    assert!(pending.into_iter().all(|confirm| confirm().is_ok()));
    for _ in 0..5 {
        harness.cut_connections();
        wait_until("a publish succeeds after the reconnect", || {
            D::send(&last, create_message("q", 0))
        });
    }
    let new_publisher = D::connect_pooled(&pool, config.clone()).unwrap();
    wait_until("one connection is left", || harness.proxy.open_count() == 1);
    drop((last, new_publisher));
    wait_until("dropping the last publisher closes the connection", || {
        harness.proxy.open_count() == 0
    });
    D::send(&D::connect_pooled(&pool, config).unwrap(), create_message("q", 0)).unwrap();
}

fn pool_uses_all_connections_and_isolates_and_redacts_credentials<D: Driver>(
    harness: LiveHarness<D>,
) {
    let user = harness.namespace.create_user("hunter2", Permissions::ALL);
    let create_config =
        |password| harness.config().credentials(Credentials::new(&user.name, password));
    let pool = D::with_connections(2.try_into().unwrap());
    let publishers = [(); 5].map(|()| D::connect_pooled(&pool, create_config("hunter2")).unwrap());
    assert_eq!(harness.proxy.accepted_count(), 2);
    let login_error = D::connect_pooled(&pool, create_config("hunter2?")).unwrap_err();
    let debug_output = format!("{pool:?} {publishers:?} {login_error:?}");
    assert!(
        debug_output.contains("ACCESS_REFUSED") && !debug_output.contains("hunter2"),
        "{debug_output}"
    );
}

fn large_messages_are_published_over_a_throttled_connection<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    harness.proxy.throttle(8 << 20);
    harness.configure(|config| config.publish_timeout(secs(60)));
    let publisher = declare_and_connect(&mut harness, [Queue::classic("q")]);
    let body = Bytes::from_iter((0..6_u32 << 20).map(|index| (index % 253) as u8));
    let results =
        D::publish_all(&publisher, [(); 2].map(|()| Outgoing::new("", "q", body.clone())));
    assert_eq!(results, [Ok(()), Ok(())]);
    assert!(
        harness.get_messages("q").iter().filter(|message| *message.body() == body).count() == 2
    );
}
