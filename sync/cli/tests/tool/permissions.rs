//! The permissions that a router needs, against a user who has exactly those.

use crate::fixture::CliFixture;
use rabbitkit_sync::{
    Config, Error, Router, SyncBroker, TopologyError, TopologyMode,
    export::{Definitions, Permissions},
    prelude::*,
};
use rabbitkit_testkit::live::{self, Value, json, wait_until};
use std::{thread, time::Duration};

const QUEUE: &str = "o'rders(é)+";

fn fail_transiently() -> Outcome {
    Err(Failure::transient("unavailable"))
}

/// Uses every kind of declaration that needs a separate permission.
fn create_router() -> Router {
    let shop = Exchange::topic("shop").alternate(Exchange::fanout("strays"));
    let retry = Retry::after([Duration::from_millis(10)]);
    let inner =
        Exchange::fanout("inner").bind(shop, "order.*").delay_steps([Duration::from_secs(5)]);
    Router::new()
        .route(Queue::classic(QUEUE).bind(inner, "").retry(retry), fail_transiently)
        .route(Queue::server_named().bind(Exchange::existing("amq.topic"), "#"), || {})
}

fn get_patterns(permissions: &Permissions) -> [String; 3] {
    [permissions.configure_pattern(), permissions.write_pattern(), permissions.read_pattern()]
}

fn create_user_config(fixture: &CliFixture, [configure, write, read]: &[String; 3]) -> Config {
    let user =
        fixture.namespace.create_user("secret", live::Permissions { configure, write, read });
    Config::from_url(&user.url).unwrap()
}

/// Runs `router` until `condition` holds.
fn run_until(
    config: Config,
    router: Router,
    description: &str,
    condition: impl Fn() -> bool + Send,
) {
    let broker = SyncBroker::builder(config).start(router).unwrap();
    let handle = broker.handle();
    thread::scope(|scope| {
        let waiter = scope.spawn(move || wait_until(description, condition));
        scope.spawn(move || {
            let result = waiter.join();
            handle.stop();
            result.unwrap();
        });
        broker.run().unwrap();
    });
}

fn get_start_error(config: Config, router: Router) -> TopologyError {
    match SyncBroker::builder(config).start(router) {
        Err(Error::Topology(error)) => error,
        other => panic!("expected a topology error, got {:?}", other.map(drop)),
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn listed_permissions_suffice_to_declare_consume_retry_and_dead_letter() {
    let fixture = CliFixture::empty();
    let dead_letter_queue = format!("{QUEUE}.dlq");
    let modes = [TopologyMode::Declare, TopologyMode::Verify, TopologyMode::LeaveAlone];
    for (mode, expected_depth) in modes.into_iter().zip(1..) {
        let permissions = Permissions::for_router(create_router(), mode).unwrap();
        let config = create_user_config(&fixture, &get_patterns(&permissions)).topology(mode);
        drop(SyncBroker::builder(config.clone()).start(create_router()).unwrap());

        let patterns = get_patterns(&permissions.publish_to("shop"));
        let publisher = Publisher::connect(create_user_config(&fixture, &patterns)).unwrap();
        publisher.send(Outgoing::new("shop", "order.created", "1")).unwrap();
        run_until(config, create_router(), "the message is dead-lettered", || {
            fixture.get_depth(&dead_letter_queue) == expected_depth
        });
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn each_listed_permission_is_necessary_and_the_error_names_it() {
    let permissions = Permissions::for_router(create_router(), TopologyMode::Declare).unwrap();
    let patterns = get_patterns(&permissions);
    for (index, expected_permission) in ["configure", "write", "read"].into_iter().enumerate() {
        let alternatives = &patterns[index][2..patterns[index].len() - 2];
        for removed in alternatives.split('|') {
            // Only the queue renewal of a running service reads these.
            if expected_permission == "read" && removed.ends_with("dlq") {
                continue;
            }
            // The broker checks some permissions only when it creates a resource.
            let fixture = CliFixture::empty();
            let mut reduced = patterns.clone();
            reduced[index] = format!("^(?!{removed}$){}", &patterns[index][1..]);
            let error = get_start_error(create_user_config(&fixture, &reduced), create_router());
            let TopologyError::AccessRefused { permission, resource, .. } = &error else {
                panic!("without {expected_permission} on {removed}: {error}")
            };
            let expected_name = removed.trim_end_matches(".*").replace('\\', "");
            assert!(permission.contains(expected_permission), "{error}");
            // RabbitMQ 3.13 writes the name in Latin-1, so its non-ASCII characters are lost.
            assert!(expected_name.split('é').all(|part| resource.contains(part)), "{error}");
        }
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn access_refused_error_suggests_read_only_settings() {
    let fixture = CliFixture::empty();
    fixture.declare_queue("legacy", json!({}));
    for (retry, configure, expected) in [
        (Retry::none(), "^$", r#"configure permission on queue "legacy.dlq""#),
        (Retry::after_secs([1]), "dlq", r#"permission on queue "legacy.retry.1s""#),
        (Retry::after_secs([1]), ".*", r#"write permission on exchange "amq.default""#),
    ] {
        let config = create_user_config(&fixture, &[configure, "^$", "^legacy"].map(String::from));
        let router = Router::new().route(Queue::existing("legacy").retry(retry), || {});
        let error = get_start_error(config, router).to_string();
        assert!(error.contains(expected), "{error}");
        assert!(error.contains(".in_place()).reject_failures()"), "{error}");
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn rejecting_route_needs_only_read_permission() {
    let fixture = CliFixture::empty();
    fixture.declare_queue("parking", json!({}));
    fixture.declare_queue(
        "legacy",
        json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "parking" }),
    );
    fixture.publish_dead_letters("legacy", 1);
    let create_router = || {
        let retry = Retry::after([Duration::from_millis(10)]).in_place();
        Router::new()
            .route(Queue::existing("legacy").retry(retry).reject_failures(), fail_transiently)
    };
    let permissions = Permissions::for_router(create_router(), TopologyMode::Declare).unwrap();
    let patterns = get_patterns(&permissions);
    assert_eq!(patterns, ["^$", "^$", "^(legacy)$"]);
    let config = create_user_config(&fixture, &patterns);
    run_until(config, create_router(), "the message is rejected", || {
        fixture.get_depth("parking") == 1
    });
}

#[test]
fn consumer_group_needs_permissions_for_its_offsets() {
    let events = Queue::stream("events").consumer_group("billing").discard_failures();
    let router = Router::new().route(events, || {});
    let permissions = Permissions::for_router(router, TopologyMode::LeaveAlone).unwrap();
    let expected = ["^$", r"^(amq\.default)$", r"^(events|events\.offsets\.billing)$"];
    assert_eq!(get_patterns(&permissions), expected);
}

#[test]
fn permissions_are_exported_for_the_shell_and_in_definitions() {
    let create_router = || {
        let shop = Exchange::topic("it's").delay_steps([Duration::from_secs(5)]);
        Router::new().declare(Queue::classic("q").bind(shop, "#"))
    };
    let permissions = Permissions::for_router(create_router(), TopologyMode::LeaveAlone).unwrap();
    let permissions = permissions.publish_to("it's");
    assert_eq!(
        permissions.to_string(),
        r"'^$' '^(amq\.default|it'\''s|it'\''s\.delay\.5s)$' '^(it'\''s\.delay\.5s|it'\''s\.delay\.dlq|q\.dlq)$'"
    );

    let topology = create_router().topology().unwrap();
    let file = Definitions::new(&topology).vhost("v").grant("app", &permissions).to_json().unwrap();
    let expected = json!([{
        "user": "app",
        "vhost": "v",
        "configure": "^$",
        "write": r"^(amq\.default|it's|it's\.delay\.5s)$",
        "read": r"^(it's\.delay\.5s|it's\.delay\.dlq|q\.dlq)$",
    }]);
    assert_eq!(serde_json::from_str::<Value>(&file).unwrap()["permissions"], expected);
}
