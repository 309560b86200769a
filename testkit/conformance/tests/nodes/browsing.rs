//! Browsing a dead-letter queue, which RabbitMQ 4 counts toward the default delivery limit of 20.

use rabbitkit_conformance::*;
use rabbitkit_sync::driver::{Method, MethodResponse};

test_live_drivers!(browsing_dead_letters_25_times_drops_none);

fn browsing_dead_letters_25_times_drops_none<D: Driver>(mut harness: LiveHarness<D>) {
    harness.start(
        Router::new().route(Queue::quorum("q"), || finish_now(Err(Failure::permanent("invalid")))),
    );
    harness.publish_numbers("q", 0..3);
    for _ in 0..25 {
        harness.wait_for_depth("q.dlq", 3);
        for _ in 0..3 {
            let response = harness.admin().invoke_method(Method::Get("q.dlq".into()));
            assert!(matches!(response, Ok(MethodResponse::GetOk(Some(_)))), "{response:?}");
        }
        // Closing the channel requeues all three.
        harness.admin().invoke_method(Method::CloseChannel).unwrap();
        harness.reset_direct_connections();
    }
    assert_eq!(harness.wait_for_dead_letters("q", 3).len(), 3);
}
