//! Sends a few methods on a dedicated channel, so that an AMQP error closes no other channel.

use crate::{
    AmqpError,
    connection::ConnectionManager,
    protocol::{Event, Generation, Method},
};
use std::{collections::VecDeque, time::Instant};

pub(super) struct MethodSequence {
    pub channel: Generation,
    remaining_methods: VecDeque<Method>,
}

impl MethodSequence {
    pub fn start(
        methods: impl IntoIterator<Item = Method>,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Self {
        let remaining_methods = methods.into_iter().chain([Method::CloseChannel]).collect();
        Self { channel: connection.open_channel(now), remaining_methods }
    }

    /// Handles an event of `channel`. Returns the result once every method has succeeded, or one
    /// has failed.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Option<Result<(), AmqpError>> {
        match event {
            Event::ChannelClosed { cause, .. } => Some(Err(cause)),
            Event::Responded { .. } => {
                connection.send_method(self.channel, self.remaining_methods.pop_front()?, now);
                self.remaining_methods.is_empty().then_some(Ok(()))
            }
            _ => None,
        }
    }
}
