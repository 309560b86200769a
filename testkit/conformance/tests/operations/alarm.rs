//! The probes and metrics during a resource alarm, on a private node.

use crate::service::{Driver, TestService, connect_standalone_publisher, start_probe_server};
use rabbitkit_health::ManagementClient;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::{Node, wait_until};
use std::thread;

#[test]
#[ignore = "needs RabbitMQ"]
fn resource_alarm_fails_readiness_and_is_listed() {
    let node = Node::start();
    let management = ManagementClient::new(&node.management_url()).unwrap();
    let modes = [Driver::Sync, Driver::Async];
    let services =
        modes.map(|mode| TestService::start(mode, &node.url(), Queue::classic("alarmed")));
    let standalone_publishers = modes.map(|mode| connect_standalone_publisher(mode, &node.url()));
    let servers =
        standalone_publishers.each_ref().map(|(status, _)| start_probe_server(status.clone()));
    let clients: Vec<_> =
        services.iter().map(|s| s.client).chain(servers.iter().map(|s| s.0)).collect();
    assert_eq!(management.alarms().unwrap(), []);

    node.raise_memory_alarm();
    let alarms = management.alarms().unwrap();
    assert_eq!(alarms.iter().map(|alarm| &*alarm.resource).collect::<Vec<_>>(), ["memory"]);
    thread::scope(|scope| {
        // The broker sends `connection.blocked` only to connections that publish. The results of
        // these publishes depend on how long the alarm lasts, so they are ignored.
        let message = || Outgoing::new("", "alarmed", "ok");
        for service in &services {
            scope.spawn(move || service.send(message()));
        }
        for (_, publish) in &standalone_publishers {
            scope.spawn(move || publish(message()));
        }
        for client in &clients {
            client.wait_for_state([200, 503], "degraded", "blocked by a broker alarm");
        }
        clients[0].wait_for_metric(r#"rabbitkit_connections{role="publish",state="blocked"} 4"#);
        node.clear_memory_alarm();
    });

    for client in &clients {
        client.wait_until_healthy();
    }
    clients[0].wait_for_metric(r#"rabbitkit_connections{role="publish",state="blocked"} 0"#);
    let zero_blocked_time = r#"rabbitkit_blocked_milliseconds_total{role="publish"} 0"#;
    assert!(!clients[0].get_text("/metrics").1.contains(zero_blocked_time));
    wait_until("the alarm is no longer listed", || management.alarms().unwrap().is_empty());
}
