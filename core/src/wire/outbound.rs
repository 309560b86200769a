//! Filters the frames that go from the library to the broker.

use super::{
    FilterHooks,
    frame::{self, Frame, HEADER, METHOD, create_malformed_error},
    method_id::*,
    state::FilterState,
};
use crate::{
    message::{ByteReader, table},
    protocol::SettleMethod,
};
use secrecy::{ExposeSecret, SecretString};
use std::io;

/// The `no-ack` bit in the flags of a `basic.consume`.
const NO_ACK_FLAG: u8 = 0b10;

/// Appends what the broker receives in place of `frame`.
pub(super) fn filter_frame(
    state: &mut FilterState,
    frame: &Frame<'_>,
    hooks: &mut impl FilterHooks,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    let channel = frame.channel;
    if frame.kind == HEADER {
        let (body_size, placeholder) = frame.parse_header().ok_or_else(create_malformed_error)?;
        let properties = state.verifier.verify_publish_header(channel, body_size, placeholder)?;
        frame::put_header(output, channel, body_size, &properties);
        return Ok(());
    }
    if let Some((id, arguments)) = frame.parse_method() {
        let mut reader = ByteReader(arguments);
        match id {
            BASIC_PUBLISH => state.verifier.verify_publish_method(channel, arguments)?,
            BASIC_ACK | BASIC_NACK | BASIC_REJECT => {
                let tag = reader.read_u64().ok_or_else(create_malformed_error)?;
                let flags = reader.read_u8().ok_or_else(create_malformed_error)?;
                let method = state.verifier.verify_settlement(channel, id, tag, flags)?;
                let is_multiple = method == SettleMethod::AckMultiple;
                state.byte_limiter.release_bodies(channel, tag, is_multiple);
            }
            BASIC_QOS => {
                let _prefetch_size = reader.read_u32();
                let prefetch = reader.read_u16().ok_or_else(create_malformed_error)?;
                hooks.observe_prefetch(channel, prefetch);
            }
            BASIC_CONSUME => {
                return put_consume(state, channel, reader, output)
                    .ok_or_else(create_malformed_error);
            }
            CHANNEL_OPEN => state.byte_limiter.reset_channel(channel),
            CHANNEL_CLOSE => state.verifier.verify_close(channel)?,
            CHANNEL_CLOSE_OK => drop(state.verifier.remove_channel(channel)),
            CONNECTION_START_OK => {
                return state.handshake.put_start_ok(output).ok_or_else(create_malformed_error);
            }
            _ => {}
        }
    }
    frame.forward(output);
    Ok(())
}

/// Appends a `basic.consume` whose consumer tag sorts after every earlier one. When a channel
/// closes, a quorum queue of RabbitMQ 3 requeues its consumers' deliveries in the order of their
/// tags. The broker's own tags are random, and not every library can set one.
fn put_consume(
    state: &mut FilterState,
    channel: u16,
    mut arguments: ByteReader<'_>,
    output: &mut Vec<u8>,
) -> Option<()> {
    let reserved = arguments.read_bytes(2)?;
    let queue = arguments.read_short_string()?;
    let _empty_tag = arguments.read_short_string()?;
    let flags_and_table = arguments.0;
    if flags_and_table.first()? & NO_ACK_FLAG != 0 {
        state.byte_limiter.set_auto_ack(channel);
    }
    state.consumer_count += 1;
    let tag = format!("rabbitkit-{:016x}", state.consumer_count);
    let mut names = Vec::new();
    table::put_short_string("queue", queue, &mut names).ok()?;
    table::put_short_string("consumer tag", tag.as_bytes(), &mut names).ok()?;
    frame::put(output, METHOD, channel, &[&BASIC_CONSUME, reserved, &names, flags_and_table]);
    Some(())
}

/// Appends a `connection.update-secret`.
pub(super) fn put_secret_update(output: &mut Vec<u8>, secret: &SecretString) {
    const REASON: &[u8] = b"credentials refreshed";
    let secret = secret.expose_secret().as_bytes();
    let secret_size = (secret.len() as u32).to_be_bytes();
    let parts: [&[u8]; _] =
        [&CONNECTION_UPDATE_SECRET, &secret_size, secret, &[REASON.len() as u8], REASON];
    frame::put(output, METHOD, 0, &parts);
}
