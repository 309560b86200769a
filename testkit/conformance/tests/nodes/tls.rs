//! TLS and mutual TLS (mTLS).

use crate::{certificates::CertificateAuthority, shared_node::SharedNode};
use rabbitkit_conformance::*;
use rabbitkit_core::{Pem, Tls};
use rabbitkit_testkit::live::{FaultProxy, Node, wait_until};
use std::{fs, net::SocketAddr, path::Path, time::Instant};

test_on_shared_node!(
    start_tls_node;
    custom_ca_is_trusted_from_a_file_or_text,
    client_certificate_authenticates_with_external,
    url_configures_tls_and_external_auth,
    invalid_certificate_fails_immediately_with_the_cause,
    tls_port_mismatch_fails_with_the_cause,
    large_messages_round_trip_over_a_throttled_connection_after_a_reconnect,
);

fn start_tls_node(directory: &Path) -> Node {
    let trusted_ca = CertificateAuthority::create(directory, "trusted");
    trusted_ca.issue("server", "server", &["127.0.0.1", "rabbit.test"]);
    trusted_ca.issue("client", "guest", &[]);
    trusted_ca.issue("unknown-user", "nobody", &[]);
    CertificateAuthority::create(directory, "untrusted").issue("forged", "guest", &[]);
    Node::builder()
        .tls(
            &directory.join("trusted.crt"),
            &directory.join("server.crt"),
            &directory.join("server.key"),
        )
        .plugin("rabbitmq_auth_mechanism_ssl")
        .config("ssl_options.verify = verify_peer")
        .config("ssl_options.fail_if_no_peer_cert = false")
        .config("ssl_cert_login_from = common_name")
        .config("auth_mechanisms.1 = PLAIN")
        .config("auth_mechanisms.2 = EXTERNAL")
        .start()
}

fn create_tls_with_ca(shared_node: &SharedNode, authority: &str) -> Tls {
    Tls::new().authority(Pem::File(shared_node.directory.join(format!("{authority}.crt"))))
}

fn create_tls_with_identity(shared_node: &SharedNode, name: &str) -> Tls {
    let get_pem = |extension| Pem::File(shared_node.directory.join(format!("{name}.{extension}")));
    create_tls_with_ca(shared_node, "trusted").identity(get_pem("crt"), get_pem("key"))
}

fn create_config<D: Driver>(harness: &LiveHarness<D>, address: SocketAddr) -> Config {
    Config::from_url(&harness.namespace.url_via(address)).unwrap()
}

/// Publishes and consumes with `config`, and checks that the management API reports TLS and
/// `mechanism` for both connections.
fn check_round_trip<D: Driver>(harness: &mut LiveHarness<D>, config: Config, mechanism: &str) {
    let received = Recorder::new();
    harness.configure(move |_| config.clone());
    harness.start(Router::new().route(Queue::classic("q"), received.create_number_handler()));
    D::send(&harness.publisher(), Outgoing::new("", "q", Json(7))).unwrap();
    assert_eq!(harness.wait_for_entries(&received, 1), [7]);
    wait_until("the broker lists both connections with TLS", || {
        let details = harness.namespace.connections().into_iter().map(|listed| listed.details);
        details
            .filter(|connection| {
                connection["ssl"] == true && connection["auth_mechanism"] == mechanism
            })
            .count()
            == 2
    });
    harness.stop().unwrap();
}

/// Returns the start errors of a broker and of a publisher that use `config`.
fn get_start_errors<D: Driver>(config: Config) -> [String; 2] {
    let errors = [D::start(config.clone(), secs(1), Router::new()).err(), D::connect(config).err()];
    errors.map(|error| error.expect("expected a connection error").to_string())
}

fn custom_ca_is_trusted_from_a_file_or_text<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let text = fs::read_to_string(shared_node.directory.join("trusted.crt")).unwrap();
    let indented_pem = Pem::Text(format!("\u{feff}{}", text.replace('\n', "\r\n  ")));
    for tls in [
        create_tls_with_ca(shared_node, "trusted"),
        Tls::new().authority(indented_pem).server_name("rabbit.test"),
    ] {
        let config = create_config(&harness, shared_node.node.tls_address()).tls(tls);
        check_round_trip(&mut harness, config, "PLAIN");
    }
}

fn client_certificate_authenticates_with_external<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let config = create_config(&harness, shared_node.node.tls_address())
        .tls(create_tls_with_identity(shared_node, "client"));
    check_round_trip(&mut harness, config.external_auth(), "EXTERNAL");
}

fn url_configures_tls_and_external_auth<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let address = shared_node.node.tls_address();
    let directory = shared_node.directory.display();
    let url = format!(
        "amqps://{address}/{}?cacertfile={directory}/trusted.crt&certfile={directory}/client.crt\
         &keyfile={directory}/client.key&verify=verify_peer&server_name_indication=rabbit.test\
         &auth_mechanism=external",
        harness.namespace.name()
    );
    check_round_trip(&mut harness, Config::from_url(&url).unwrap(), "EXTERNAL");
}

fn invalid_certificate_fails_immediately_with_the_cause<D: Driver>(
    harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let long_timeout_config =
        create_config(&harness, shared_node.node.tls_address()).start_timeout(secs(30));
    let create_tls_config = |tls| long_timeout_config.clone().tls(tls);
    for (config, cause) in [
        (create_tls_config(Tls::new()), "TLS failed: invalid peer certificate: UnknownIssuer"),
        (
            create_tls_config(create_tls_with_ca(shared_node, "untrusted")),
            "TLS failed: invalid peer certificate: UnknownIssuer",
        ),
        (
            create_tls_config(create_tls_with_ca(shared_node, "trusted").server_name("other.test")),
            "not valid for name \"other.test",
        ),
        (
            create_tls_config(create_tls_with_identity(shared_node, "forged")).external_auth(),
            "TLS failed",
        ),
        (
            create_tls_config(create_tls_with_identity(shared_node, "unknown-user"))
                .external_auth(),
            "ACCESS_REFUSED",
        ),
    ] {
        let started = Instant::now();
        for text in get_start_errors::<D>(config) {
            assert!(text.contains(cause), "expected {cause}: {text}");
        }
        assert!(started.elapsed() < secs(30), "the client retried after the fatal error {cause}");
    }
}

fn tls_port_mismatch_fails_with_the_cause<D: Driver>(
    harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let plain_to_tls = create_config(&harness, shared_node.node.tls_address());
    let tls_to_plain = create_config(&harness, shared_node.node.address())
        .tls(create_tls_with_ca(shared_node, "trusted"));
    for config in [plain_to_tls, tls_to_plain] {
        for text in get_start_errors::<D>(config.start_timeout(secs(3))) {
            assert!(text.contains("TLS") || text.contains("amqps"), "{text}");
        }
    }
}

fn large_messages_round_trip_over_a_throttled_connection_after_a_reconnect<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let received = Recorder::new();
    let proxy = FaultProxy::to_address(shared_node.node.tls_address());
    proxy.throttle(8 << 20);
    let config = create_config(&harness, proxy.address())
        .tls(create_tls_with_ca(shared_node, "trusted"))
        .publish_timeout(secs(60));
    harness.configure(move |_| config.clone());
    let body = Bytes::from_iter((0..6_u32 << 20).map(|index| (index % 251) as u8));
    let expected = body.clone();
    let check_body = received.create_handler(move |message: Message| *message.body() == expected);
    harness.start(Router::new().route(Queue::classic("q"), check_body));
    proxy.cut();
    harness.wait_until("both connections have reconnected", |harness| {
        let snapshot = harness.status().snapshot();
        snapshot.is_ready()
            && snapshot
                .consuming
                .iter()
                .chain(&snapshot.publishing)
                .all(|connection| connection.reconnects == 1)
    });
    let messages = [(); 2].map(|()| Outgoing::new("", "q", body.clone()));
    assert_eq!(D::publish_all(&harness.publisher(), messages), [Ok(()), Ok(())]);
    assert_eq!(harness.wait_for_entries(&received, 2), [true, true]);
    harness.stop().unwrap();
}
