//! Typed inspection and assertions for contracts.

use super::Controls;
use rabbitkit_core::{Contract, Message};
use serde::de::DeserializeOwned;
use std::fmt::Debug;

/// Marks a retry or a dead letter, which repeats a message that the service has received.
const ORIGINAL_QUEUE_HEADER: &str = "x-rabbitkit-original-queue";

impl Controls {
    /// Returns the ready messages of `queue` that belong to the contract `T`, in delivery order.
    /// Older versions are upcast.
    ///
    /// # Panics
    /// If such a message cannot be decoded.
    #[track_caller]
    pub fn events<T: Contract + DeserializeOwned>(&self, queue: &str) -> Vec<T> {
        self.decode_events(&self.messages(queue))
    }

    /// Returns the messages of the contract `T` that the service or a
    /// [`publisher`](Self::publisher) has published, oldest first.
    ///
    /// Unroutable and delayed messages are included. Nacked messages, retries, dead letters and the
    /// test broker's own `publish` are not.
    ///
    /// # Panics
    /// If such a message cannot be decoded.
    #[track_caller]
    pub fn published_events<T: Contract + DeserializeOwned>(&self) -> Vec<T> {
        self.decode_events(&self.find_published::<T>())
    }

    /// Asserts that [`published_events`](Self::published_events) contains `expected`.
    #[track_caller]
    pub fn assert_published<T>(&self, expected: &T)
    where
        T: Contract + DeserializeOwned + PartialEq + Debug,
    {
        let published = self.published_events::<T>();
        if !published.contains(expected) {
            self.panic_with_report(format_args!(
                "expected the service to publish {expected:?}, but its messages of contract {:?} \
                 are {published:?}",
                T::NAME
            ));
        }
    }

    /// Asserts that the service has published no message of the contract `T`.
    #[track_caller]
    pub fn assert_not_published<T: Contract>(&self) {
        let message_count = self.find_published::<T>().len();
        if message_count > 0 {
            self.panic_with_report(format_args!(
                "expected no message of contract {:?}, but the service has published \
                 {message_count}",
                T::NAME
            ));
        }
    }

    fn find_published<T: Contract>(&self) -> Vec<Message> {
        let is_match = |message: &&Message| {
            message.is_event::<T>() && message.header(ORIGINAL_QUEUE_HEADER).is_none()
        };
        self.with_node(|node| node.published().iter().filter(is_match).cloned().collect())
    }

    #[track_caller]
    fn decode_events<T: Contract + DeserializeOwned>(&self, messages: &[Message]) -> Vec<T> {
        let mut values = Vec::new();
        for message in messages.iter().filter(|message| message.is_event::<T>()) {
            match message.decode_event() {
                Ok(value) => values.push(value),
                Err(failure) => self.panic_with_report(format_args!(
                    "cannot decode the message of contract {:?} at index {}: {failure}",
                    T::NAME,
                    values.len()
                )),
            }
        }
        values
    }
}
