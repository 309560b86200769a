//! Liveness and readiness during outages, hung handlers, pauses and shutdown.

use crate::{
    recording,
    service::{Driver, TestService, connect_standalone_publisher, start_probe_server},
    test_live_drivers,
};
use rabbitkit_health::Probes;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::{FaultProxy, Namespace, Permissions, json, wait_until};
use std::{sync::mpsc, thread, time::Duration};

const SECOND: Duration = Duration::from_secs(1);

test_live_drivers!(
    outage_fails_readiness_only_and_is_logged_once,
    deleted_queue_fails_readiness_until_redeclared,
    liveness_fails_only_when_every_worker_is_wedged,
    single_slow_handler_is_live_until_handler_timeout,
    draining_fails_readiness_but_never_liveness,
    standby_consumer_is_ready_and_paused_consumer_is_not,
);

fn outage_fails_readiness_only_and_is_logged_once(mode: Driver) {
    let namespace = Namespace::new();
    let proxy = FaultProxy::to(&namespace);
    let standalone_proxy = FaultProxy::to(&namespace);
    let mut service = TestService::start(mode, &proxy.url(), Queue::classic("work"));
    let (status, _publisher) = connect_standalone_publisher(mode, &standalone_proxy.url());
    let (standalone, _server) = start_probe_server(status);
    let strict = service.add_probe_server(|probes| {
        probes.loop_wedged_after(4 * SECOND).handler_wedged_after(4 * SECOND)
    });
    standalone.wait_until_healthy();
    service.client.wait_until_healthy();

    for proxy in [&proxy, &standalone_proxy] {
        proxy.refuse();
        proxy.cut();
    }
    let endpoint = proxy.address().to_string();
    service.client.wait_for_state(
        [200, 503],
        "unhealthy",
        &format!("consuming connection to {endpoint}"),
    );
    standalone.wait_for_state([200, 503], "unhealthy", "the publishing connection");
    wait_until("the outage exceeds the liveness timeouts, over several reconnects", || {
        let report = strict.get_json("/healthz");
        assert_eq!((&report["live"], &report["ready"]), (&json!(true), &json!(false)), "{report}");
        let seconds = report["connections"]["consuming"]["seconds_in_state"].as_u64();
        seconds > Some(4) && proxy.accepted_count() > 6
    });
    assert!(!service.client.get_text("/healthz").1.contains("guest"));

    proxy.restore();
    standalone_proxy.restore();
    service.client.wait_until_healthy();
    standalone.wait_until_healthy();
    assert_eq!(service.client.get_json("/healthz")["connections"]["consuming"]["reconnects"], 1);
    let levels = recording::get_log_levels(&format!("role=\"consume\" endpoint={endpoint:?}"));
    assert_eq!(levels, ["INFO", "WARN", "INFO"]);
}

fn deleted_queue_fails_readiness_until_redeclared(mode: Driver) {
    let namespace = Namespace::new();
    let user = namespace.create_user("secret", Permissions::ALL);
    let service = TestService::start(mode, &user.url, Queue::classic("work").retry(Retry::none()));
    service.client.wait_until_healthy();

    // Without this, the queue would be redeclared before a probe could observe its absence.
    namespace.set_permissions(&user.name, Permissions { configure: "^$", ..Permissions::ALL });
    assert!(namespace.delete_queue("work"));
    service.client.wait_for_state(
        [200, 503],
        "unhealthy",
        r#"queue \"work\" is not being consumed"#,
    );

    namespace.set_permissions(&user.name, Permissions::ALL);
    service.client.wait_until_healthy();
    service.send_command("hang");
    service.wait_for_consumer_field("running", 1);
}

fn liveness_fails_only_when_every_worker_is_wedged(mode: Driver) {
    let namespace = Namespace::new();
    let mut service =
        TestService::start(mode, &namespace.url(), Queue::classic("work").concurrency(2));
    let strict = service.add_probe_server(|probes| probes.handler_wedged_after(SECOND / 4));

    service.send_command("hang");
    strict.wait_for_state([200, 200], "degraded", "1 of 2 handlers wedged");
    service.send_command("hang");
    strict.wait_for_state([503, 200], "unhealthy", "2 of 2 handlers wedged");
    assert!(strict.get_json("/livez")["reasons"][0].as_str().unwrap().contains("\"work\""));
    service.client.wait_until_healthy();

    service.release_handlers();
    strict.wait_until_healthy();
}

/// On `SyncBroker` this handler runs inline, and blocks the event loop.
fn single_slow_handler_is_live_until_handler_timeout(mode: Driver) {
    let namespace = Namespace::new();
    let mut service = TestService::start(mode, &namespace.url(), Queue::classic("work"));
    let lenient = service.add_probe_server(|probes| probes.loop_wedged_after(4 * SECOND));
    let strict = service.add_probe_server(|probes| probes.handler_wedged_after(SECOND));

    service.send_command("hang");
    service.wait_for_consumer_field("longest_running_seconds", 5);
    lenient.wait_until_healthy();
    strict.wait_for_state([503, 200], "unhealthy", "1 of 1 handlers wedged");

    service.release_handlers();
    strict.wait_until_healthy();
}

fn draining_fails_readiness_but_never_liveness(mode: Driver) {
    let namespace = Namespace::new();
    let mut service = TestService::start(mode, &namespace.url(), Queue::classic("work"));
    let strict = service.add_probe_server(|probes| probes.handler_wedged_after(Duration::ZERO));
    service.send_command("hang");
    service.wait_for_consumer_field("running", 1);

    service.handle.stop();
    assert_eq!(
        strict.get_json("/readyz"),
        json!({ "status": "unhealthy", "reasons": ["draining"] })
    );
    strict.wait_for_state([200, 503], "degraded", "draining");

    service.release_handlers();
    service.join().unwrap();
    strict.wait_for_state([200, 503], "unhealthy", "stopped");
}

fn standby_consumer_is_ready_and_paused_consumer_is_not(mode: Driver) {
    let namespace = Namespace::new();
    let queue = Queue::classic("work").single_active_consumer().retry(Retry::none());
    let active = TestService::start(mode, &namespace.url(), queue.clone());
    let standby = TestService::start(mode, &namespace.url(), queue);
    standby.send_command("hang");
    active.wait_for_consumer_field("running", 1);
    standby.client.wait_until_healthy();

    standby.handle.pause();
    standby.client.wait_for_state([200, 503], "degraded", "is paused");
    standby.handle.resume();
    standby.client.wait_until_healthy();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn unpolled_event_loop_fails_liveness_but_slow_startup_hook_does_not() {
    let namespace = Namespace::new();
    let (release_sender, release_receiver) = mpsc::channel::<()>();
    let builder = SyncBroker::builder(Config::from_url(&namespace.url()).unwrap())
        .on_startup(600 * SECOND, move || release_receiver.recv().unwrap_or(()));
    let (strict, _server) =
        start_probe_server(Probes::new(builder.status()).loop_wedged_after(Duration::ZERO));
    let (client, _server) =
        start_probe_server(Probes::new(builder.status()).loop_wedged_after(2 * SECOND));
    thread::scope(|scope| {
        scope.spawn(move || {
            strict.wait_for_state([200, 503], "unhealthy", "starting");
            drop(release_sender);
        });
        let app = Router::new().route(Queue::classic("work").concurrency(2), |_: Message| {});
        let broker = builder.start(app).unwrap();
        client.wait_for_state([503, 200], "unhealthy", "the consuming loop has not run");
        wait_until("polling the event loop restores liveness", || {
            broker.pump_idle().unwrap();
            client.get_text("/livez").0 == 200
        });
    });
}
