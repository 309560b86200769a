//! `DepthPoller` and its gauge, on a queue with a running consumer.

use crate::service::{Driver, TestService};
use rabbitkit_health::DepthPoller;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::{Namespace, wait_until};
use std::time::Duration;

#[test]
#[ignore = "needs RabbitMQ"]
fn depth_poller_tracks_queue_until_deleted() {
    let namespace = Namespace::new();
    let service =
        TestService::start(Driver::Sync, &namespace.url(), Queue::classic("deep").prefetch(1));
    for _ in 0..3 {
        service.send_command("hang");
    }
    let interval = Duration::from_millis(100);
    let client = namespace.management().client().clone();
    let poller = DepthPoller::start(client, namespace.name(), ["deep"], interval).unwrap();

    wait_until("the depth is read", || {
        poller.depth("deep").is_some_and(|depth| (depth.ready, depth.unacked) == (2, 1))
    });
    let labels = format!(r#"vhost="{}",queue="deep",state="ready""#, namespace.name());
    service.client.wait_for_metric(&format!("rabbitkit_queue_messages{{{labels}}} 2"));

    namespace.delete_queue("deep");
    wait_until("the depth is unknown", || poller.depth("deep").is_none());
    service.client.wait_for_metric(&format!("rabbitkit_queue_messages{{{labels}}} NaN"));
}
