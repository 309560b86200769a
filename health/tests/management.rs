//! The management client and the policy preflight.

use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_health::{ManagementClient, ManagementError, PolicyRisk};
use rabbitkit_testkit::live::{Namespace, Permissions, json};
use std::{io::ErrorKind, net::TcpListener, time::Duration};

#[test]
#[ignore = "needs RabbitMQ"]
fn special_names_and_paginated_lists_are_read() {
    let namespace = Namespace::new();
    let client = namespace.management().client().clone();
    let vhost = namespace.name();
    let names = ["a/b c?d#e%2F+é", "..", "."];
    let queue = |name| json!({ "name": name, "durable": true, "auto_delete": false });
    let exchange =
        |index| json!({ "name": format!("x{index}"), "type": "topic", "durable": false });
    let binding = json!({
        "source": "x7", "destination": names[0], "destination_type": "queue", "routing_key": "k.#",
    });
    let exchanges: Vec<_> = (0..520).map(exchange).collect();
    let definitions =
        json!({ "queues": names.map(queue), "exchanges": exchanges, "bindings": [binding] });
    namespace.management().post(&["definitions", vhost], definitions);

    for name in names {
        assert_eq!(client.queue(vhost, name).unwrap().unwrap().name, name);
    }
    assert_eq!(client.queue(vhost, "missing"), Ok(None));
    assert_eq!(client.queue(vhost, ""), Ok(None));
    assert_eq!(client.queues(vhost).unwrap().len(), 3);
    let mut listed: Vec<_> =
        client.exchanges(vhost).unwrap().into_iter().map(|exchange| exchange.name).collect();
    listed.retain(|name| name.starts_with('x'));
    listed.sort();
    listed.dedup();
    assert_eq!(listed.len(), 520);
    let bindings = client.bindings(vhost).unwrap();
    assert!(
        bindings.iter().any(|binding| binding.source == "x7" && binding.routing_key == "k.#"),
        "{bindings:?}"
    );

    let missing = client.queues(&format!("{vhost}/ é")).unwrap_err();
    assert!(matches!(&missing, ManagementError::NotFound { url } if url.ends_with("%2F%20%C3%A9")));
    let user = namespace.create_user("secret", Permissions::ALL);
    let denied = client.credentials(&user.name, "secret").queues(vhost);
    assert!(matches!(denied, Err(ManagementError::Denied { .. })), "{denied:?}");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn json_requests_create_read_and_delete_objects() {
    let namespace = Namespace::new();
    let client = namespace.management().client();
    let vhost = namespace.name();
    let name = "a/b c?é";
    let path = ["queues", vhost, name];
    assert_eq!(client.get(&path), Ok(None));

    client.put(&path, &json!({ "durable": true })).unwrap();
    assert_eq!(client.get(&path).unwrap().unwrap()["name"], name);
    let invalid = client.put(&["exchanges", vhost, "x"], &json!({ "type": "spiral" })).unwrap_err();
    assert!(invalid.to_string().contains("unknown exchange type 'spiral'"), "{invalid}");
    let missing = client.put(&["queues", &format!("{vhost}-missing"), name], &json!({}));
    assert!(matches!(missing, Err(ManagementError::NotFound { .. })), "{missing:?}");

    let binding = ["bindings", vhost, "e", "amq.fanout", "q", name];
    assert_eq!(client.post(&binding, &json!({ "routing_key": "" })), Ok(None));
    let message =
        json!({ "properties": {}, "routing_key": "", "payload": "", "payload_encoding": "string" });
    let response = client.post(&["exchanges", vhost, "amq.fanout", "publish"], &message);
    assert_eq!(response, Ok(Some(json!({ "routed": true }))));

    assert_eq!(client.delete(&path), Ok(true));
    assert_eq!(client.delete(&path), Ok(false));
}

#[test]
fn empty_and_dot_path_segments_are_rejected_without_request() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let client =
        ManagementClient::new(&format!("http://{}", server.local_addr().unwrap())).unwrap();
    for segment in ["", ".", ".."] {
        let path = ["queues", "shop", segment];
        for error in [
            client.get(&path).unwrap_err(),
            client.put(&path, &json!({})).unwrap_err(),
            client.post(&path, &json!({})).unwrap_err(),
            client.delete(&path).unwrap_err(),
        ] {
            assert!(matches!(error, ManagementError::Setting { .. }), "{segment:?}: {error}");
        }
    }
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn preflight_reports_harmful_effective_policies() {
    let namespace = Namespace::new();
    let client = namespace.management().client().clone();
    let queue = Queue::quorum("work").retry(Retry::after_secs([10]));
    let topology = Router::<Blocking>::new().route(queue, |_: Message| {}).topology().unwrap();
    let put_policy = |kind, name, pattern, apply_to, priority, definition| {
        let policy = json!({
            "pattern": pattern, "apply-to": apply_to, "priority": priority, "definition": definition,
        });
        namespace.management().put(&[kind, namespace.name(), name], policy);
    };
    let run_preflight = || client.preflight(namespace.name(), &topology).unwrap();
    let work = "work";
    let dlq = "work.dlq";
    let delay = "work.retry.10s";
    for (definition, expected) in [
        (json!({ "overflow": "reject-publish", "max-length": 5 }), &[][..]),
        (
            json!({ "overflow": "drop-head" }),
            &[(work, PolicyRisk::Overflow), (delay, PolicyRisk::Overflow)],
        ),
        (json!({ "max-length": 5 }), &[(dlq, PolicyRisk::LengthLimit)]),
        (
            json!({ "message-ttl": 1000 }),
            &[(dlq, PolicyRisk::Ttl), (delay, PolicyRisk::ShorterTtl)],
        ),
        (json!({ "message-ttl": 60_000 }), &[(dlq, PolicyRisk::Ttl)]),
        (json!({ "delivery-limit": 3 }), &[(dlq, PolicyRisk::DeliveryLimit)]),
    ] {
        put_policy("policies", "broad", r"^(?!amq\.)", "all", 0, definition.clone());
        let warnings = run_preflight();
        let actual: Vec<_> =
            warnings.iter().map(|warning| (&*warning.queue, warning.risk)).collect();
        assert_eq!(actual, expected, "{definition}");
    }

    // The broker skips a policy with a key that quorum queues do not support.
    put_policy(
        "policies",
        "lazy",
        ".*",
        "queues",
        20,
        json!({ "queue-mode": "lazy", "expires": 60_000 }),
    );
    let risks = Vec::from_iter(run_preflight().iter().map(|warning| warning.risk));
    assert_eq!(risks, [PolicyRisk::DeliveryLimit]);

    put_policy("policies", "classic", ".*", "classic_queues", 9, json!({ "expires": 1000 }));
    put_policy(
        "policies",
        "narrow",
        r"\.dlq$",
        "quorum_queues",
        1,
        json!({ "delivery-limit": -1 }),
    );
    assert_eq!(run_preflight(), []);
    put_policy("operator-policies", "tidy", "retry", "queues", 0, json!({ "expires": 60_000 }));
    let text = run_preflight()[0].to_string();
    assert!(text.starts_with(r#"operator policy "tidy" on queue "work.retry.10s": `expires`"#));
}

#[test]
fn request_times_out_and_errors_omit_password() {
    let unresponsive_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = unresponsive_server.local_addr().unwrap();
    let client =
        ManagementClient::new(&format!(" HTTP://ops:hunter2@{address}/mq/api/\n")).unwrap();
    let error = client.clone().timeout(Duration::from_millis(50)).queues("/").unwrap_err();
    assert!(
        error.to_string().starts_with(&format!("request to http://{address}/mq/api/queues/%2F"))
    );
    assert!(!format!("{error:?} {client:?}").contains("hunter2"));

    for url in ["amqp://ops:hunter2@rabbit", "http://ops:12/hunter2@rabbit", "rabbit:15672"] {
        let error = ManagementClient::new(url).unwrap_err().to_string();
        assert!(error.starts_with("the management URL") && !error.contains("hunter2"), "{error}");
    }
    assert!(client.authority(b"not PEM").is_err());
}
