//! Token expiry and refresh, against RabbitMQ's OAuth 2 plugin.

use crate::shared_node::SharedNode;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use rabbitkit_conformance::*;
use rabbitkit_core::{ConnectionError, ConnectionStatus, Credentials, StallCause, StallImpact};
use rabbitkit_testkit::live::{Node, Permissions, json};
use sha2::Sha256;
use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant, SystemTime},
};

test_on_shared_node!(
    start_oauth_node;
    rotated_password_file_keeps_publishing_and_consuming,
    callback_is_called_before_the_token_expires,
    token_is_refreshed_on_an_idle_connection_while_a_handler_runs,
    rotated_plain_password_keeps_the_connection,
    failing_refresh_is_reported_until_it_recovers,
    rejected_token_is_reported_and_redacted,
    access_refused_reconnects_only_if_the_credentials_differ,
);

const SIGNING_KEY: &str = "rabbitkit-test-signing-key-32-byte";
const TOKEN_LIFETIME: Duration = secs(8);

fn start_oauth_node(_: &Path) -> Node {
    let key = BASE64_URL_SAFE_NO_PAD.encode(SIGNING_KEY);
    // A channel caches permissions until its next tick, which by default hides an expiry for 60 s.
    let advanced_config = format!(
        r#"[{{rabbit, [{{channel_tick_interval, 500}}]}}, {{rabbitmq_auth_backend_oauth2, [
            {{resource_server_id, <<"rabbitmq">>}},
            {{key_config, [{{signing_keys, #{{<<"test">> => {{map,
                #{{<<"alg">> => <<"HS256">>, <<"kty">> => <<"oct">>, <<"k">> => <<"{key}">>}}
            }}}}}}]}}
        ]}}]."#
    );
    Node::builder()
        .plugin("rabbitmq_auth_backend_oauth2")
        .config("auth_backends.1 = internal")
        .config("auth_backends.2 = rabbit_auth_backend_oauth2")
        .advanced_config(advanced_config)
        .start()
}

fn sign_token(lifetime: Duration, signing_key: &str) -> String {
    let expiry = (SystemTime::now() + lifetime).duration_since(SystemTime::UNIX_EPOCH).unwrap();
    let header = json!({ "alg": "HS256", "kid": "test", "typ": "JWT" });
    let claims = json!({
        "aud": ["rabbitmq"],
        "sub": "service",
        "exp": expiry.as_secs(),
        "scope": ["rabbitmq.configure:*/*", "rabbitmq.read:*/*", "rabbitmq.write:*/*"],
    });
    let signed =
        [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mac = Hmac::<Sha256>::new_from_slice(signing_key.as_bytes()).unwrap().chain_update(&signed);
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(mac.finalize().into_bytes()))
}

fn issue_token() -> String {
    sign_token(TOKEN_LIFETIME, SIGNING_KEY)
}

/// Replaces the file atomically, as Kubernetes does with a mounted secret.
fn write_password(path: &Path, password: &str) {
    let temporary_path = path.with_extension("new");
    fs::write(&temporary_path, password).unwrap();
    fs::rename(temporary_path, path).unwrap();
}

fn configure_password_file<D: Driver>(
    harness: &mut LiveHarness<D>,
    shared_node: &SharedNode,
    user: &str,
    password: &str,
) -> PathBuf {
    let path = shared_node.directory.join(harness.namespace.name());
    write_password(&path, password);
    let credentials = Credentials::new(user, "");
    let configured_path = path.clone();
    harness.configure(move |config| {
        config.credentials(credentials.clone()).password_file(&configured_path)
    });
    path
}

fn configure_token_callback<D: Driver>(harness: &mut LiveHarness<D>) {
    harness.configure(|config| {
        config.credentials_from(|| Ok::<_, String>(Credentials::new("", issue_token())))
    });
}

fn get_connections<D: Driver>(harness: &LiveHarness<D>) -> [ConnectionStatus; 2] {
    let snapshot = harness.status().snapshot();
    [snapshot.consuming.unwrap(), snapshot.publishing.unwrap()]
}

#[track_caller]
fn assert_no_reconnect_or_stall<D: Driver>(harness: &LiveHarness<D>) {
    for connection in get_connections(harness) {
        assert_eq!((connection.reconnects, connection.last_error), (0, None));
        assert_eq!(connection.stalls, []);
    }
}

/// Publishes and consumes for two token lifetimes, and calls `before_publish` before each message.
fn run_traffic<D: Driver>(mut harness: LiveHarness<D>, before_publish: impl Fn()) {
    let handled = Recorder::new();
    harness.start(Router::new().route(Queue::classic("q"), handled.create_number_handler()));
    let deadline = Instant::now() + 2 * TOKEN_LIFETIME;
    let mut sent_count = 0;
    while Instant::now() < deadline {
        before_publish();
        D::send(&harness.publisher(), Outgoing::new("", "q", Json(sent_count))).unwrap();
        sent_count += 1;
        harness.advance_time(millis(50));
    }
    assert_eq!(
        harness.wait_for_entries(&handled, sent_count as usize),
        Vec::from_iter(0..sent_count)
    );
    assert_no_reconnect_or_stall(&harness);
}

fn rotated_password_file_keeps_publishing_and_consuming<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let path = configure_password_file(
        &mut harness,
        shared_node,
        "",
        &sign_token(TOKEN_LIFETIME + secs(4), SIGNING_KEY),
    );
    run_traffic(harness, || write_password(&path, &issue_token()));
}

fn callback_is_called_before_the_token_expires<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    configure_token_callback(&mut harness);
    run_traffic(harness, || {});
}

/// The sync broker runs this handler inline, on the thread that owns the consuming connection.
fn token_is_refreshed_on_an_idle_connection_while_a_handler_runs<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    let handled = Recorder::new();
    let gate = Gate::default();
    configure_token_callback(&mut harness);
    harness.start(Router::new().route(Queue::classic("q"), create_gated_handler(&handled, &gate)));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&handled, 1);
    harness.advance_time(TOKEN_LIFETIME + secs(2));
    D::send(&harness.publisher(), Outgoing::new("", "q", Json(1))).unwrap();
    gate.open();
    assert_eq!(harness.wait_for_entries(&handled, 2), [0, 1]);
    // Subscribing again needs a valid token on the consuming connection.
    harness.delete_queue("q");
    harness.wait_until("the consumer has resubscribed", |harness| {
        harness.admin().get_queue_counts("q") == Some((0, 1))
    });
    assert_no_reconnect_or_stall(&harness);
}

/// The internal backend accepts `connection.update-secret` and ignores the secret.
fn rotated_plain_password_keeps_the_connection<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let user = harness.namespace.create_user("first", Permissions::ALL);
    let path = configure_password_file(&mut harness, shared_node, &user.name, "first");
    harness.start(Router::new().declare(Queue::classic("q")));
    harness.namespace.set_password(&user.name, "second");
    write_password(&path, "second");
    let log_line = format!("user '{}' updated secret", user.name);
    harness.wait_until("both connections are updated", |_| {
        shared_node.node.log().matches(&log_line).count() == 2
    });
    D::send(&harness.publisher(), Outgoing::new("", "q", "body")).unwrap();
    assert_no_reconnect_or_stall(&harness);
}

fn failing_refresh_is_reported_until_it_recovers<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    let is_available = Arc::new(AtomicBool::new(true));
    let is_provider_available = is_available.clone();
    harness.configure(move |config| {
        let is_available = is_provider_available.clone();
        config.credentials_from(move || {
            if is_available.load(SeqCst) {
                return Ok(Credentials::new("", issue_token()));
            }
            Err(format!("provider returned 503 for {}", issue_token()))
        })
    });
    harness.start(Router::new().declare(Queue::classic("q")));
    is_available.store(false, SeqCst);
    let is_blocked = |connection: &ConnectionStatus| {
        connection.stalls.iter().any(|stall| {
            stall.cause == StallCause::CredentialsRefreshFailed
                && stall.impact == StallImpact::Blocking
                && stall.detail.ends_with("provider returned 503 for ***")
        })
    };
    harness.wait_until("both connections report the stall", |harness| {
        get_connections(harness).iter().all(is_blocked)
    });
    assert!(!harness.status().is_ready());
    let send =
        |harness: &LiveHarness<D>| D::send(&harness.publisher(), Outgoing::new("", "q", "body"));
    harness.wait_until("the broker rejects a publish", |harness| send(harness).is_err());

    is_available.store(true, SeqCst);
    harness.wait_until("the stalls end", |harness| {
        get_connections(harness).iter().all(|connection| connection.stalls.is_empty())
    });
    harness.wait_until_ready();
    harness.wait_until("a publish succeeds", |harness| send(harness).is_ok());
}

fn rejected_token_is_reported_and_redacted<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let valid_token = sign_token(secs(3600), SIGNING_KEY);
    let path = configure_password_file(&mut harness, shared_node, "", &valid_token);
    harness.start(Router::new());
    write_password(&path, &sign_token(secs(3600), "a key that the broker does not know"));
    harness.wait_until("the rejected token is reported", |harness| {
        get_connections(harness)[0].stalls.iter().any(|stall| stall.detail.contains("refused"))
    });
    let debug_output = format!("{:?} {:?}", harness.status().snapshot(), harness.config());
    assert!(!debug_output.contains("eyJ"), "{debug_output}");
    write_password(&path, &valid_token);
    harness.wait_until("the stalls end", |harness| {
        get_connections(harness).iter().all(|connection| connection.stalls.is_empty())
    });
    harness.wait_until_ready();
}

fn access_refused_reconnects_only_if_the_credentials_differ<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    harness.declare(Router::new().declare(Queue::classic("q")));
    let read_only =
        harness.namespace.create_user("first", Permissions { write: "^$", ..Permissions::ALL });
    let writer = harness.namespace.create_user("second", Permissions::ALL);
    harness.start(Router::new());
    let provided = Recorder::new();
    let fetches = Recorder::new();
    provided.push(Credentials::new(&read_only.name, "first"));
    let provider = provided.clone();
    let fetch_recorder = fetches.clone();
    let config = harness.config().credentials_from(move || {
        fetch_recorder.push(());
        provider.entries().pop().ok_or("no credentials")
    });
    let publisher = D::connect(config).unwrap();
    let send = || D::send(&publisher, Outgoing::new("", "q", "body"));
    let get_connection = || D::get_status(&publisher).snapshot().publishing.unwrap();
    for fetch_count in [2, 3] {
        assert!(send().is_err());
        harness.wait_for_entries(&fetches, fetch_count);
    }
    assert_eq!(get_connection().reconnects, 0);

    provided.push(Credentials::new(&writer.name, "second"));
    harness.wait_until("a publish succeeds", |_| send().is_ok());
    let connection = get_connection();
    assert_eq!(
        (connection.reconnects, connection.last_error),
        (1, Some(ConnectionError::CredentialsChanged))
    );
}
