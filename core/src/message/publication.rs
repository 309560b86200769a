//! An outgoing message in the form that a transport sends.

use super::InvalidMessage;
use bytes::{Bytes, BytesMut};
use smol_str::SmolStr;

/// The largest `frame_max` that rabbitkit negotiates, which is also RabbitMQ's default.
pub const FRAME_MAX: usize = 131_072;

const SLAB_SIZE: usize = 16 << 10;

/// A validated and encoded message, ready for a transport to publish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    /// The exchange to publish to.
    pub exchange: SmolStr,
    /// The routing key.
    pub routing_key: SmolStr,
    /// The output of [`Properties::encode`](crate::Properties::encode).
    pub properties: Bytes,
    /// The body.
    pub body: Bytes,
    /// Whether the broker returns the message (`basic.return`) if it is unroutable.
    pub mandatory: bool,
}

impl Publication {
    /// Returns `frame_max` minus the frame overhead (8 bytes) and the class id, weight and body
    /// size fields (12 bytes).
    pub(crate) const fn max_properties_size(frame_max: usize) -> usize {
        frame_max.saturating_sub(8 + 12)
    }

    /// Copies the properties and body of a small message into `slab`. The per-message buffers are
    /// then freed on the thread that allocated them, which is much cheaper than on another thread.
    pub(crate) fn move_into_slab(&mut self, slab: &mut BytesMut) {
        if self.size() <= SLAB_SIZE / 8 {
            if slab.capacity() < self.size() {
                *slab = BytesMut::with_capacity(SLAB_SIZE);
            }
            for part in [&mut self.properties, &mut self.body] {
                slab.extend_from_slice(part);
                *part = slab.split().freeze();
            }
        }
    }

    pub(crate) fn check_properties_size(&self, frame_max: usize) -> Result<(), InvalidMessage> {
        let size = self.properties.len();
        let limit = Self::max_properties_size(frame_max);
        if size > limit { Err(InvalidMessage::HeadersTooLarge { size, limit }) } else { Ok(()) }
    }

    pub(crate) fn size(&self) -> usize {
        self.properties.len() + self.body.len()
    }
}

/// The direct reply-to pseudo-queue. A reply arrives on the channel that sent its request.
pub(crate) const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
