//! Compile-time checks of auto traits.

use std::rc::Rc;

/// Passes if it compiles: the futures are created and never polled.
#[test]
fn public_types_implement_send_and_sync_as_documented() {
    fn assert_clone_send_sync<T: Clone + Send + Sync>() {}
    fn assert_send<T: Send>() {}
    fn assert_value_is_send(_: impl Send) {}

    assert_clone_send_sync::<(Config, Handle, Status, Message, Outgoing)>();
    {
        use rabbitkit_sync::*;
        assert_clone_send_sync::<(Publisher, Pool)>();
        assert_send::<(Builder, Router, Acker, PendingConfirm, Error, PublishError, Failure)>();
    }
    use rabbitkit_async::*;
    assert_clone_send_sync::<(Publisher, Pool, &AsyncBroker)>();
    assert_send::<(Builder, Router, Acker, PendingConfirm, AsyncBroker)>();
    assert_value_is_send(AsyncBroker::builder(Config::default()).start(Router::new()));
    assert_value_is_send((
        Publisher::connect(Config::default()),
        Pool::new().publisher(Config::default()),
    ));
    let _ = |[a, b, c]: [AsyncBroker; 3]| {
        assert_value_is_send((a.run(), b.stop(), c.run_until(async {})))
    };
    let _ = |[a, b, c]: [Acker; 3]| {
        assert_value_is_send((a.ack(), b.requeue(), c.fail(Failure::permanent(""))))
    };
    let _ = |publisher: Publisher, message: Outgoing| {
        assert_value_is_send(publisher.publish("", Rc::<str>::from("not Send"), "body"));
        assert_value_is_send((
            publisher.send(message.clone()),
            publisher.send_pending(message.clone()),
        ));
        assert_value_is_send((publisher.publish_all([message]), publisher.close()));
    };
}
