//! Filters the frames that go from the broker to the library.

use super::{
    FilterHooks,
    frame::{self, BODY, Frame, HEADER, METHOD},
    handle::ControlEvent,
    method_id::*,
    state::FilterState,
};
use crate::{
    AmqpError, ConnectionError,
    message::{ByteReader, PropertyIndex, peek_property},
};
use bytes::Bytes;

/// Appends what the library receives in place of `frame`. Returns `None` if `frame` is malformed.
pub(super) fn filter_frame(
    state: &mut FilterState,
    frame: &Frame<'_>,
    hooks: &mut impl FilterHooks,
    output: &mut Vec<u8>,
) -> Option<()> {
    let channel = frame.channel;
    match (frame.kind, state.returned_routing_keys.get(&channel)) {
        (METHOD, _) => return filter_method(state, frame, output),
        (HEADER, Some(routing_key)) => state.events.push(ControlEvent::Returned {
            channel,
            routing_key: routing_key.clone(),
            properties: Bytes::copy_from_slice(frame.parse_header()?.1),
        }),
        (BODY, Some(_)) => {}
        (HEADER, None) => {
            let (body_size, properties) = frame.parse_header()?;
            let body_size = u32::try_from(body_size).ok()?;
            let is_request = peek_property(properties, PropertyIndex::ReplyTo).is_some();
            hooks.observe_delivery(channel, properties.len() + body_size as usize, is_request);
            let time = (is_request && state.options.timestamp_requests).then(|| hooks.now());
            let limiter = &mut state.byte_limiter;
            state.encoder.handle_header(channel, properties, body_size, time, limiter, output)?;
            state.has_new_content = true;
        }
        (BODY, None) => {
            state.encoder.handle_body(frame, output)?;
            state.has_new_content = true;
        }
        _ => frame.forward(output),
    }
    Some(())
}

fn filter_method(state: &mut FilterState, frame: &Frame<'_>, output: &mut Vec<u8>) -> Option<()> {
    let channel = frame.channel;
    let (id, arguments) = frame.parse_method()?;
    let mut arguments = ByteReader(arguments);
    state.returned_routing_keys.remove(&channel);
    if id != BASIC_DELIVER {
        state.encoder.flush(output);
    }
    match id {
        BASIC_DELIVER | BASIC_GET_OK => state.encoder.handle_method(frame)?,
        // Libraries attach a return to the wrong publish, or report it after its confirm.
        BASIC_RETURN => {
            read_error(&mut arguments)?;
            let _exchange = arguments.read_short_string()?;
            let routing_key = Bytes::copy_from_slice(arguments.read_short_string()?);
            state.returned_routing_keys.insert(channel, routing_key);
        }
        BASIC_ACK | BASIC_NACK => {
            let tag = arguments.read_u64()?;
            let multiple = arguments.read_u8()? & 1 == 1;
            let is_ack = id == BASIC_ACK;
            state.events.push(ControlEvent::Confirmed { channel, tag, multiple, is_ack });
            frame.forward(output);
        }
        BASIC_CANCEL => {
            state.events.push(ControlEvent::Cancelled { channel });
            frame.forward(output);
        }
        CHANNEL_CLOSE => {
            let cause = read_error(&mut arguments)?;
            let code = cause.code;
            if let Some(refresher) = &state.refresher
                && code == AmqpError::ACCESS_REFUSED
            {
                refresher.report_access_refused();
            }
            state.verifier.record_broker_close(channel);
            state.events.push(ControlEvent::ChannelClosed { channel, cause });
            // The broker truncates the reply text at 255 bytes, possibly inside a UTF-8 sequence,
            // which libraries fail to parse.
            let empty_text = [0];
            let parts: [&[u8]; _] = [&id, &code.to_be_bytes(), &empty_text, arguments.0];
            frame::put(output, METHOD, channel, &parts);
        }
        CONNECTION_START => {
            if let Err(cause) = state.handshake.rewrite_start(arguments, output)? {
                state.events.push(ControlEvent::Disconnected(cause));
            }
        }
        CONNECTION_TUNE => {
            let server = state.handshake.rewrite_tune(arguments, output)?;
            state.encoder.frame_max = server.frame_max;
            state.is_tuned = true;
            state.events.push(ControlEvent::Tuned(server));
        }
        // A library can panic on this method, so it gets an I/O error instead.
        CONNECTION_CLOSE => state.close_reason = Some(read_error(&mut arguments)?),
        CONNECTION_CLOSE_OK => {
            state.is_close_ok_received = true;
            state.events.push(ControlEvent::Disconnected(ConnectionError::Closed));
            frame.forward(output);
        }
        // Not forwarded: lapin would then write nothing, not even `connection.close`.
        CONNECTION_BLOCKED => state.events.push(ControlEvent::Blocked(read_text(&mut arguments)?)),
        CONNECTION_UNBLOCKED => state.events.push(ControlEvent::Unblocked),
        // The filter sent the `connection.update-secret`, so the library expects no response.
        CONNECTION_UPDATE_SECRET_OK => {
            state.is_secret_update_pending = false;
            state.refresher.as_ref()?.report_update_confirmed();
        }
        _ => frame.forward(output),
    }
    Some(())
}

/// Reads a reply code and a reply text.
fn read_error(arguments: &mut ByteReader<'_>) -> Option<AmqpError> {
    Some(AmqpError { code: arguments.read_u16()?, text: read_text(arguments)? })
}

fn read_text(arguments: &mut ByteReader<'_>) -> Option<String> {
    Some(String::from_utf8_lossy(arguments.read_short_string()?).into_owned())
}
