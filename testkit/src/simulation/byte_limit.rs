//! Implements [`Command::LimitBytes`] on events. The real transports apply the limit to frames.

use rabbitkit_core::driver::{
    Command, Event, Generation, LARGE_BODY_THRESHOLD, Method, SettleMethod,
};
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct ByteLimiter {
    channels: BTreeMap<Generation, ChannelUsage>,
}

#[derive(Default)]
struct ChannelUsage {
    limit: Option<ByteLimit>,
    /// The body size of each admitted, unsettled large delivery, by delivery tag.
    body_sizes: BTreeMap<u64, usize>,
    is_auto_ack: bool,
}

struct ByteLimit {
    max_bytes: usize,
    min_messages: usize,
    is_exceeded: bool,
}

impl ByteLimiter {
    /// Call with each command as the client sends it.
    pub fn observe_command(&mut self, command: &Command) {
        match *command {
            Command::Connect { .. } => self.channels.clear(),
            Command::LimitBytes { channel, max_bytes, min_messages } => {
                let limit = ByteLimit { max_bytes, min_messages, is_exceeded: false };
                self.channels.entry(channel).or_default().limit = Some(limit);
            }
            Command::SendMethod { channel, method: Method::Consume { auto_ack: true, .. } } => {
                self.channels.entry(channel).or_default().is_auto_ack = true;
            }
            Command::Settle { channel, tag, method } => {
                let Some(usage) = self.channels.get_mut(&channel) else { return };
                if method == SettleMethod::AckMultiple {
                    usage.body_sizes.retain(|&unsettled_tag, _| unsettled_tag > tag);
                } else {
                    usage.body_sizes.remove(&tag);
                }
            }
            _ => {}
        }
    }

    /// Replaces a delivery that exceeds its channel's limit with [`Event::Discarded`].
    pub fn filter_event(&mut self, event: &mut Event) {
        let Event::Delivered { channel, tag, ref message } = *event else { return };
        let body_size = message.body().len();
        if body_size > LARGE_BODY_THRESHOLD
            && let Some(ChannelUsage { limit: Some(limit), body_sizes, is_auto_ack: false }) =
                self.channels.get_mut(&channel)
        {
            limit.is_exceeded |= body_sizes.len() >= limit.min_messages
                && body_sizes.values().sum::<usize>() + body_size > limit.max_bytes;
            if limit.is_exceeded {
                *event = Event::Discarded { channel, tag, body_size };
            } else {
                body_sizes.insert(tag, body_size);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rabbitkit_core::{Bytes, Message};

    const LARGE: usize = LARGE_BODY_THRESHOLD + 1;

    fn is_admitted(limiter: &mut ByteLimiter, tag: u64, body_size: usize) -> bool {
        let message = Message::from_wire(b"", b"q", Bytes::new(), vec![0; body_size].into());
        let mut event = Event::Delivered { channel: Generation::default(), tag, message };
        limiter.filter_event(&mut event);
        matches!(event, Event::Delivered { .. })
    }

    #[test]
    fn large_bodies_over_limit_are_discarded_until_limit_is_reset() {
        let channel = Generation::default();
        let set_limit = Command::LimitBytes { channel, max_bytes: LARGE, min_messages: 2 };
        let mut limiter = ByteLimiter::default();
        limiter.observe_command(&set_limit);
        assert!(is_admitted(&mut limiter, 1, LARGE));
        assert!(is_admitted(&mut limiter, 2, LARGE));
        assert!(!is_admitted(&mut limiter, 3, LARGE));
        assert!(is_admitted(&mut limiter, 4, LARGE_BODY_THRESHOLD));

        limiter.observe_command(&Command::Settle {
            channel,
            tag: 2,
            method: SettleMethod::AckMultiple,
        });
        assert!(!is_admitted(&mut limiter, 5, LARGE));
        limiter.observe_command(&set_limit);
        assert!(is_admitted(&mut limiter, 6, LARGE));
    }
}
