//! Fault injection. The service observes each fault when the broker next runs.

use super::Controls;
use crate::model::{Model, PublishFault, Reachability};

impl Controls {
    /// Nacks the service's next publish to `target`. The message is not routed.
    ///
    /// `target` is an exchange, or a queue reached through the default exchange, such as
    /// `orders.dlq`. The test's own `publish` is never affected.
    #[doc(alias = "publisher confirms")]
    #[track_caller]
    pub fn nack_next_publish_to(&self, target: &str) {
        self.inject_publish_fault(target, PublishFault::Nack);
    }

    /// Routes the service's next publish to `target` but drops its publisher confirm, so that the
    /// publish times out with an unknown outcome.
    #[track_caller]
    pub fn lose_next_confirm_from(&self, target: &str) {
        self.inject_publish_fault(target, PublishFault::LoseConfirm);
    }

    /// Drops the next ack on `queue`, so that the message is redelivered. Use this to test that a
    /// handler is idempotent.
    #[doc(alias = "redelivery")]
    #[track_caller]
    pub fn deliver_twice(&self, queue: &str) {
        self.queue(queue);
        self.with_node(|node| node.lose_next_ack(Some(queue)));
    }

    /// Kills the service as SIGKILL would: its connections close, its unsent acks are lost, and its
    /// handlers are dropped. [`status`](Self::status) is stale until `restart` starts the service
    /// again. From inside a handler, use [`abort_service`](crate::abort_service).
    pub fn crash(&self) {
        self.service.process.kill();
    }

    /// Returns whether the service has been killed since it was last started.
    pub fn has_crashed(&self) -> bool {
        self.service.process.is_killed()
    }

    /// Resets every connection. Unacked deliveries are requeued, and the service reconnects after
    /// its backoff.
    #[doc(alias("disconnect", "reconnect"))]
    pub fn cut_connections(&self) {
        self.with_node(reset_all_connections);
    }

    /// Drops all traffic on the open connections without closing them. Both peers detect the
    /// failure at the 60 s heartbeat timeout.
    #[doc(alias("network partition", "heartbeat"))]
    pub fn silence_connections(&self) {
        self.with_node(|node| {
            for client_id in node.list_connected_clients() {
                node.silence_connection(client_id);
            }
        });
    }

    /// Resets every connection, and refuses new ones until [`end_outage`](Self::end_outage).
    pub fn begin_outage(&self) {
        self.with_node(|node| {
            node.set_reachability(Reachability::Refusing);
            reset_all_connections(node);
        });
    }

    /// Accepts connections again.
    pub fn end_outage(&self) {
        self.with_node(|node| node.set_reachability(Reachability::Reachable));
    }

    /// Raises a memory alarm: the broker blocks each connection that publishes.
    #[doc(alias("memory alarm", "backpressure"))]
    pub fn block_publishing(&self) {
        self.with_node(|node| node.set_alarm(true));
    }

    /// Clears the memory alarm. The broker then processes what the blocked connections sent.
    pub fn unblock_publishing(&self) {
        self.with_node(|node| node.set_alarm(false));
    }

    /// Deletes `queue` and its messages, which cancels its consumers.
    #[track_caller]
    pub fn delete_queue(&self, queue: &str) {
        self.expect_queue(queue, self.with_node(|node| node.delete_queue(queue)).then_some(()));
    }

    #[track_caller]
    fn inject_publish_fault(&self, target: &str, fault: PublishFault) {
        if !self.with_node(|node| node.has_exchange(target) || node.queue(target).is_some()) {
            self.panic_with_report(format_args!("no exchange or queue is named {target:?}"));
        }
        self.with_node(|node| node.inject_publish_fault(Some(target), fault));
    }
}

fn reset_all_connections(node: &mut Model) {
    for client_id in node.list_connected_clients() {
        node.reset_connection(client_id);
    }
}
