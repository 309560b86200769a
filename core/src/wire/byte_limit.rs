//! Bounds the memory that each channel's large, unsettled deliveries occupy.

use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

/// The arguments of [`Command::LimitBytes`](crate::protocol::Command::LimitBytes).
#[derive(Clone, Copy)]
struct ByteLimit {
    max_bytes: usize,
    min_messages: usize,
    /// Set by the first discard, so that no later large body overtakes the discarded one.
    is_exceeded: bool,
}

/// The limits by channel number. The transport sets them, and the I/O thread reads them.
#[derive(Clone, Default)]
pub(super) struct ByteLimits(Arc<Mutex<BTreeMap<u16, ByteLimit>>>);

impl ByteLimits {
    pub fn set(&self, channel: u16, max_bytes: usize, min_messages: usize) {
        self.0.lock().insert(channel, ByteLimit { max_bytes, min_messages, is_exceeded: false });
    }

    pub fn remove(&self, channel: u16) {
        self.0.lock().remove(&channel);
    }
}

/// Decides which large bodies reach the client library.
pub(super) struct ByteLimiter {
    limits: ByteLimits,
    channels: BTreeMap<u16, ChannelUsage>,
}

#[derive(Default)]
struct ChannelUsage {
    /// The body size of each admitted, unsettled delivery, by delivery tag.
    body_sizes: BTreeMap<u64, usize>,
    total_bytes: usize,
    /// The broker does not redeliver to a `no-ack` consumer, so a discard would lose the message.
    is_auto_ack: bool,
}

impl ByteLimiter {
    pub fn new(limits: ByteLimits) -> Self {
        Self { limits, channels: BTreeMap::new() }
    }

    /// Returns whether the large body of delivery `tag` is admitted, and counts it if so.
    pub fn admit_body(&mut self, channel: u16, tag: u64, body_size: usize) -> bool {
        let mut limits = self.limits.0.lock();
        let Some(limit) = limits.get_mut(&channel) else { return true };
        let usage = self.channels.entry(channel).or_default();
        if usage.is_auto_ack {
            return true;
        }
        limit.is_exceeded |= usage.total_bytes.saturating_add(body_size) > limit.max_bytes
            && usage.body_sizes.len() >= limit.min_messages;
        if limit.is_exceeded {
            return false;
        }
        let replaced_size = usage.body_sizes.insert(tag, body_size).unwrap_or(0);
        usage.total_bytes = usage.total_bytes - replaced_size + body_size;
        true
    }

    /// Stops counting delivery `tag` and, if `is_multiple`, every earlier one.
    pub fn release_bodies(&mut self, channel: u16, tag: u64, is_multiple: bool) {
        let Some(usage) = self.channels.get_mut(&channel) else { return };
        let first_tag = if is_multiple { 0 } else { tag };
        let settled = usage.body_sizes.extract_if(first_tag..=tag, |_, _| true);
        usage.total_bytes -= settled.map(|(_, body_size)| body_size).sum::<usize>();
    }

    /// Exempts `channel`, which has a `no-ack` consumer, from its limit.
    pub fn set_auto_ack(&mut self, channel: u16) {
        self.channels.entry(channel).or_default().is_auto_ack = true;
    }

    /// Clears the usage of a channel number that is being opened.
    pub fn reset_channel(&mut self, channel: u16) {
        self.channels.remove(&channel);
    }
}
