//! A broker whose `max_message_size` is below the client's `max_body_size`.

use rabbitkit_conformance::*;
use rabbitkit_testkit::live::{Namespace, Node};

#[test]
#[ignore = "needs RabbitMQ"]
fn oversized_body_fails_only_its_own_publish() {
    let node = Node::builder().config("max_message_size = 1048576").start();
    publish_with_oversized_bodies(LiveHarness::<SyncDriver>::with_namespace(Namespace::on(&node)));
    publish_with_oversized_bodies(LiveHarness::<AsyncDriver>::with_namespace(Namespace::on(&node)));
}

fn publish_with_oversized_bodies<D: Driver>(mut harness: LiveHarness<D>) {
    harness.declare(Router::new().declare(Queue::quorum("q")));
    let publisher = D::connect(harness.config().publish_timeout(secs(60))).unwrap();
    let get_body_size = |index| match index {
        300 => 1 << 20,
        500 => 2 << 20,
        700 | 701 => (1 << 20) + 1,
        _ => 100,
    };
    let messages = (0..1200).map(|index| {
        Outgoing::new("", "q", vec![0; get_body_size(index)]).message_id(index.to_string())
    });
    let mut expected_ids = Vec::new();
    for (index, result) in D::publish_all(&publisher, messages).into_iter().enumerate() {
        if get_body_size(index) > 1 << 20 {
            let Err(error @ PublishError::Invalid(_)) = result else {
                panic!("{index}: {result:?}")
            };
            assert!(error.to_string().contains("max size 1048576"), "{error}");
        } else {
            assert_eq!(result, Ok(()), "{index}");
            expected_ids.push(index.to_string());
        }
    }
    let messages = harness.get_messages("q");
    assert!(messages.iter().map(|message| message.message_id().unwrap()).eq(&expected_ids));
}
