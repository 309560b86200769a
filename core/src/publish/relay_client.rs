//! The publishing calls of the outbox relay, which bounds its own messages and needs each result
//! as soon as it arrives.

use super::PublishClient;
use crate::{InvalidMessage, Outgoing, PublishError, message::Publication};

impl PublishClient {
    /// Returns whether the connection is open and not blocked.
    pub(crate) fn is_connected(&self) -> bool {
        self.shared().connection_status.is_connected()
    }

    pub(crate) fn max_unconfirmed(&self) -> usize {
        self.shared().window.max_messages()
    }

    /// Applies this client's transforms to `message`, and validates and encodes it.
    pub(crate) async fn encode(
        &self,
        mut message: Outgoing,
    ) -> Result<Publication, InvalidMessage> {
        let runtime = self.runtime();
        message.ensure_message_id(|| runtime.random());
        message.set_delayed_at_header(|| runtime.wall_time());
        if !self.transforms.is_empty() {
            message = Box::pin(message.apply_transforms(&self.transforms, &**runtime)).await;
        }
        message.encode_and_validate(self.shared().max_body_size, || runtime.random())
    }

    /// Publishes each message without waiting for the window, and passes its result to its callback.
    pub(crate) fn republish_all<F: FnOnce(Result<(), PublishError>) + Send + 'static>(
        &self,
        messages: impl IntoIterator<Item = (Publication, F)>,
    ) {
        let now = self.runtime().now();
        for (message, on_result) in messages {
            self.shared()
                .requests
                .push_deferred(self.create_forced_request(message, now, on_result));
        }
        self.shared().requests.wake();
    }
}
