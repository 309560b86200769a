//! The protocol state that the inbound and outbound halves of the frame filter share.

use super::{
    FilterOptions, byte_limit::ByteLimiter, delivery_encoder::DeliveryEncoder,
    handle::ControlEvent, handshake::Handshake, refresh::RefresherHandle,
    write_verifier::WriteVerifier,
};
use crate::{AmqpError, command_queue::CommandQueue};
use bytes::Bytes;
use std::collections::BTreeMap;

pub(super) struct FilterState {
    pub options: FilterOptions,
    pub events: CommandQueue<ControlEvent>,
    pub handshake: Handshake,
    pub encoder: DeliveryEncoder,
    pub byte_limiter: ByteLimiter,
    pub verifier: WriteVerifier,
    pub refresher: Option<RefresherHandle>,
    /// The routing key of the returned message whose content is arriving, by channel number.
    pub returned_routing_keys: BTreeMap<u16, Bytes>,
    pub consumer_count: u64,
    /// Whether a delivery's content has arrived since the transport was last woken for one.
    pub has_new_content: bool,
    /// Whether `connection.tune` has arrived, before which a heartbeat is a protocol error.
    pub is_tuned: bool,
    /// Whether a `connection.update-secret` awaits its response.
    pub is_secret_update_pending: bool,
    pub is_close_ok_received: bool,
    /// The reason in the broker's `connection.close`, once that has arrived.
    pub close_reason: Option<AmqpError>,
}
