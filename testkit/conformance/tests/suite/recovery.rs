//! Connection, reconnection and failover.

use rabbitkit_conformance::*;
use rabbitkit_core::{ConnectionError, Credentials};
use rabbitkit_sync::driver::Method;
use rabbitkit_testkit::live::{FaultProxy, Permissions, wait_until};
use std::{collections::BTreeSet, io::Write, net::TcpListener, thread};

test_all_drivers!(
    disconnect_during_a_handler_redelivers_without_a_stale_ack,
    deleted_queue_is_redeclared_rebound_and_consumed,
    server_named_and_exclusive_queues_recover_after_a_disconnect,
    repeated_disconnects_under_load_lose_no_messages,
);

test_live_drivers!(
    heartbeat_timeout_reconnects_and_recovers_topology,
    service_survives_an_outage_longer_than_the_start_timeout,
    topology_conflict_after_a_reconnect_does_not_affect_other_routes,
    connection_fails_over_to_the_fallback_host,
    start_error_reports_the_cause,
    credentials_are_fetched_at_each_connect,
    connection_reports_its_name_and_close_reason,
    oversized_header_frame_is_delivered_and_dead_lettered_without_a_reconnect,
    publisher_detects_a_heartbeat_timeout_after_receiving_only_confirms,
);

fn get_reconnect_count<H: TestHarness>(harness: &H) -> u64 {
    harness.status().snapshot().consuming.unwrap().reconnects
}

fn disconnect_during_a_handler_redelivers_without_a_stale_ack<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let stale_gate = Gate::default();
    let redelivery_gate = Gate::default();
    let first_handler = create_gated_handler(&received, &stale_gate);
    let redelivery_handler = create_gated_handler(&received, &redelivery_gate);
    let handler = move |number: Json<u32>, message: Message| {
        if message.redelivered() { redelivery_handler(number) } else { first_handler(number) }
    };
    harness.options().drain_timeout = millis(200);
    harness.start(Router::new().route(Queue::quorum("q").concurrency(2), handler));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    harness.cut_connections();
    harness.wait_for_entries(&received, 2);
    // Both deliveries have tag 1. Only the stale handler finishes, so the message must stay
    // unacked.
    stale_gate.open();
    harness.wait_until("the stale handler has finished", |harness| {
        harness.status().snapshot().consumers[0].running.len() == 1
    });
    harness.advance_time(millis(50));
    assert!(harness.stop().is_err());
    harness.wait_for_depth("q", 1);
    assert_eq!(get_reconnect_count(&harness), 1);
}

fn deleted_queue_is_redeclared_rebound_and_consumed<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").bind(Exchange::topic("shop"), "#").prefetch(7);
    harness.start(Router::new().route(queue, received.create_number_handler()));
    harness.delete_queue("q");
    harness.wait_until("the consumer cancellation is reported", |harness| {
        harness.status().snapshot().consumers[0].last_error.is_some()
    });
    harness.wait_until_ready();
    harness.publish("shop", "key", Json(1));
    assert_eq!(harness.wait_for_entries(&received, 1), [1]);
    assert_eq!(
        (get_reconnect_count(&harness), harness.status().snapshot().consumers[0].prefetch),
        (0, 7)
    );
}

fn server_named_and_exclusive_queues_recover_after_a_disconnect<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let route = |router: Router<H::Mode>, queue: Queue| {
        router.route(queue.bind(Exchange::fanout("news"), ""), received.create_number_handler())
    };
    let queues = [
        Queue::server_named(),
        Queue::classic("exclusive").exclusive(),
        Queue::classic("auto-delete").auto_delete(),
    ];
    harness.start(queues.into_iter().fold(Router::new(), route));
    let get_queue_name = |harness: &H| harness.status().snapshot().consumers[0].queue.clone();
    let old_name = get_queue_name(&harness);
    harness.cut_connections();
    harness.wait_until("the service has reconnected", |harness| {
        get_reconnect_count(harness) == 1 && harness.status().is_ready()
    });
    harness.publish("news", "", Json(5));
    assert_eq!(harness.wait_for_entries(&received, 3), [5, 5, 5]);
    assert!(old_name.starts_with("amq.gen") && get_queue_name(&harness) != old_name);
    harness.publish("news", "", "not a number");
    harness.wait_for_depth("rabbitkit.dlq", 3);
}

fn repeated_disconnects_under_load_lose_no_messages<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let recorder = received.clone();
    let queue = Queue::quorum("q").concurrency(4).retry(Retry::after([millis(20); 20]));
    harness.start(Router::new().route(
        queue,
        move |Json::<u32>(number), Attempt(attempt), io: HandlerIo| {
            let recorder = recorder.clone();
            finish_after(async move {
                io.sleep(millis(1)).await;
                if number % 10 == 0 && attempt == 1 {
                    return Err(Failure::transient("once"));
                }
                recorder.push(number);
                Ok(())
            })
        },
    ));
    for round in 0..4 {
        harness.publish_numbers("q", round * 400..(round + 1) * 400);
        harness.wait_for_entries(&received, round as usize * 400 + 50);
        harness.cut_connections();
    }
    harness.wait_until("every number is handled", |_| {
        BTreeSet::from_iter(received.entries()).len() == 1600
    });
    assert_eq!(harness.get_depth("q.dlq"), 0);
}

fn heartbeat_timeout_reconnects_and_recovers_topology<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    harness.configure(|config| config.heartbeat(secs(2)).connect_timeout(secs(2)));
    harness.start(Router::new().route(
        Queue::classic("q").bind(Exchange::topic("shop"), "#"),
        received.create_number_handler(),
    ));
    harness.proxy.silence();
    harness.wait_until("the status is not ready", |harness| !harness.status().is_ready());
    harness.admin().invoke_method(Method::DeleteExchange("shop".into())).unwrap();
    harness.delete_queue("q");
    harness.proxy.refuse();
    let connection_count = harness.proxy.accepted_count();
    harness.wait_until("a reconnect is attempted", |harness| {
        harness.proxy.accepted_count() > connection_count
    });
    harness.proxy.restore();
    harness.wait_until_ready();
    D::send(&harness.publisher(), Outgoing::new("shop", "key", Json(1))).unwrap();
    assert_eq!(harness.wait_for_entries(&received, 1), [1]);
}

fn service_survives_an_outage_longer_than_the_start_timeout<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let received = Recorder::new();
    harness.configure(|config| config.start_timeout(secs(4)));
    harness.start(Router::new().route(Queue::classic("q"), received.create_number_handler()));
    harness.proxy.refuse();
    harness.cut_connections();
    harness.advance_time(secs(5));
    assert!(!harness.status().is_ready());
    assert!(harness.proxy.accepted_count() < 30, "{} connections", harness.proxy.accepted_count());
    harness.proxy.restore();
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
}

fn topology_conflict_after_a_reconnect_does_not_affect_other_routes<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let received = Recorder::new();
    let route = |name| Queue::classic(name).retry(Retry::none());
    harness.start(
        Router::new()
            .route(route("a"), received.create_number_handler())
            .route(route("b"), received.create_number_handler()),
    );
    harness.proxy.refuse();
    harness.cut_connections();
    for queue in ["a", "b"] {
        harness.delete_queue(queue);
    }
    harness.declare(Router::new().declare(Queue::quorum("a")));
    harness.proxy.restore();
    harness.wait_until("the conflict is reported", |harness| {
        harness.status().snapshot().topology_error.is_some()
    });
    harness.publish_numbers("b", 0..1);
    harness.wait_for_entries(&received, 1);
    harness.delete_queue("a");
    harness.wait_until("the topology error is cleared", |harness| {
        harness.status().snapshot().topology_error.is_none()
    });
}

fn connection_fails_over_to_the_fallback_host<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let fallback_proxy = FaultProxy::to(&harness.namespace);
    let address = fallback_proxy.address();
    harness.configure(move |config| config.fallback_host(address.ip().to_string(), address.port()));
    harness.start(Router::new().route(Queue::classic("q"), received.create_number_handler()));
    assert_eq!(fallback_proxy.accepted_count(), 0);
    harness.proxy.refuse();
    harness.cut_connections();
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    assert_eq!(harness.status().snapshot().consuming.unwrap().endpoint, address.to_string());
    // An unreachable first host does not prevent startup either.
    harness.start(Router::new().route(Queue::classic("q"), received.create_number_handler()));
}

fn start_error_reports_the_cause<D: Driver>(harness: LiveHarness<D>) {
    let get_start_errors = |config: Config| {
        let errors =
            [D::start(config.clone(), secs(1), Router::new()).err(), D::connect(config).err()];
        errors.map(|error| format!("{:?}", error.expect("expected a start error")))
    };
    let create_short_timeout_config = |address| {
        let config = Config::from_url(&format!("amqp://app:hunter2@{address}")).unwrap();
        config.start_timeout(millis(700)).connect_timeout(millis(300))
    };
    let listen = || TcpListener::bind("127.0.0.1:0").unwrap();
    let unresponsive_listener = listen();
    let http_listener = listen();
    let http_address = http_listener.local_addr().unwrap();
    thread::spawn(move || {
        let respond = |mut socket: std::net::TcpStream| {
            socket.write_all(b"HTTP/1.1 400 Bad\r\n\r\n").map(|()| socket)
        };
        let _open_sockets: Vec<_> =
            http_listener.incoming().take(40).flatten().map(respond).collect();
    });
    // The local port of a client socket is reserved but has no listener.
    let port_reservation =
        std::net::TcpStream::connect(unresponsive_listener.local_addr().unwrap()).unwrap();
    // The broker's rejections are fatal, so a `start_timeout` of one hour does not delay them.
    let long_timeout_config = harness.config().start_timeout(secs(3600));
    for (config, cause) in [
        (create_short_timeout_config(port_reservation.local_addr().unwrap()), "refused"),
        (
            create_short_timeout_config(unresponsive_listener.local_addr().unwrap()),
            "connect timed out after",
        ),
        (create_short_timeout_config(http_address), "does not speak AMQP"),
        (
            long_timeout_config.clone().credentials(Credentials::new("nobody", "hunter2")),
            "ACCESS_REFUSED",
        ),
        (long_timeout_config.vhost("nowhere"), "NOT_ALLOWED"),
    ] {
        for text in get_start_errors(config) {
            assert!(
                text.starts_with("cannot connect to 127.0.0.1:") && text.contains(cause),
                "{text}"
            );
            assert!(!text.contains("hunter2"));
        }
    }
}

fn credentials_are_fetched_at_each_connect<D: Driver>(mut harness: LiveHarness<D>) {
    let user = harness.namespace.create_user("p@/#%1", Permissions::ALL);
    let passwords = Recorder::new();
    passwords.push("p@/#%1");
    let name = user.name.clone();
    let password_store = passwords.clone();
    harness.configure(move |config| {
        let name = name.clone();
        let password_store = password_store.clone();
        config.credentials_from(move || {
            password_store
                .entries()
                .pop()
                .map(|password| Credentials::new(&name, password))
                .ok_or("unavailable")
        })
    });
    harness.start(Router::new());
    harness.namespace.set_password(&user.name, "second");
    passwords.take();
    harness.cut_connections();
    let expected_error = Some(ConnectionError::Credentials("unavailable".into()));
    harness.wait_until("the callback fails", |harness| {
        harness.status().snapshot().consuming.unwrap().last_error == expected_error
    });
    passwords.push("second");
    harness.wait_until_ready();
}

fn connection_reports_its_name_and_close_reason<D: Driver>(mut harness: LiveHarness<D>) {
    harness.configure(|config| config.connection_name("billing-7"));
    harness.start(Router::new());
    wait_until("both connections are listed by name", || {
        let has_name = |connection: &&rabbitkit_testkit::live::ClientConnection| {
            connection.name.as_deref() == Some("billing-7")
        };
        harness.namespace.connections().iter().filter(has_name).count() == 2
    });
    harness.namespace.close_connections();
    harness.wait_until("the service has reconnected", |harness| {
        get_reconnect_count(harness) == 1 && harness.status().is_ready()
    });
    let cause = harness.status().snapshot().consuming.unwrap().last_error.unwrap().to_string();
    assert!(cause.contains("CONNECTION_FORCED"), "{cause}");
}

/// RabbitMQ does not apply `frame_max` to the header frames that it sends, and its HTTP API and
/// other protocols accept headers of many MiB.
fn oversized_header_frame_is_delivered_and_dead_lettered_without_a_reconnect<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    const HEADER_SIZE: usize = 5 << 20;
    let header_sizes = Recorder::new();
    let recorder = header_sizes.clone();
    harness.start(Router::new().route(Queue::classic("q"), move |message: Message| {
        let header = message.properties().headers.get("large").and_then(|value| value.as_str());
        recorder.push(header.map(str::len));
        finish_now(header.map_or(Ok(()), |_| Err(Failure::permanent("rejected by the handler"))))
    }));
    let request = serde_json::json!({
        "routing_key": "q",
        "properties": { "headers": { "large": "x".repeat(HEADER_SIZE) } },
        "payload": "body",
        "payload_encoding": "string",
    });
    let path = ["exchanges", harness.namespace.name(), "amq.default", "publish"];
    harness.namespace.management().post(&path, request);
    harness.wait_until("the message is delivered", |harness| {
        header_sizes.count() > 0 || get_reconnect_count(harness) > 0
    });
    assert_eq!(get_reconnect_count(&harness), 0);
    harness.publish("", "q", "next");
    assert_eq!(harness.wait_for_entries(&header_sizes, 2), [Some(HEADER_SIZE), None]);
    harness.wait_for_depth("q.dlq", 1);
    assert_eq!(harness.get_messages("q.dlq")[0].body().as_ref(), b"body");
    assert_eq!(get_reconnect_count(&harness), 0);
}

fn publisher_detects_a_heartbeat_timeout_after_receiving_only_confirms<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    harness.declare(Router::new().declare(Queue::classic("q")));
    let publisher = D::connect(harness.config().heartbeat(secs(1))).unwrap();
    D::send(&publisher, Outgoing::new("", "q", Json(0))).unwrap();
    harness.proxy.silence();
    let get_last_error = || D::get_status(&publisher).snapshot().publishing.unwrap().last_error;
    wait_until("the heartbeat timeout ends the connection", || get_last_error().is_some());
}
