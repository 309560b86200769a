//! Reads the body of a message from an AMQP 1.0 client.
//!
//! RabbitMQ converts only `data` sections for AMQP 0-9-1. It delivers any other body in the AMQP 1.0
//! wire format, and sets the `type` property to [`MESSAGE_TYPE`].

use crate::{Failure, message::ByteReader};

pub(crate) const MESSAGE_TYPE: &[u8] = b"amqp-1.0";

const VALUE_SECTION: u64 = 0x77;
const FOOTER_SECTION: u64 = 0x78;

/// Returns the content of an `amqp-value` section that holds a string or a binary.
pub(super) fn parse_value(body: &[u8]) -> Result<&[u8], Failure> {
    read_value(ByteReader(body)).ok_or_else(|| {
        Failure::decode("the body has type \"amqp-1.0\", and is not an AMQP 1.0 string or binary")
    })
}

fn read_value(mut reader: ByteReader<'_>) -> Option<&[u8]> {
    if read_descriptor(&mut reader)? != VALUE_SECTION {
        return None;
    }
    let content = match reader.read_u8()? {
        // vbin8 and str8-utf8
        0xa0 | 0xa1 => reader.read_short_string()?,
        // vbin32 and str32-utf8
        0xb0 | 0xb1 => reader.read_long_string()?,
        _ => return None,
    };
    (reader.0.is_empty() || read_descriptor(&mut reader)? == FOOTER_SECTION).then_some(content)
}

fn read_descriptor(reader: &mut ByteReader<'_>) -> Option<u64> {
    match reader.read_array()? {
        [0x00, 0x53] => reader.read_u8().map(u64::from),
        [0x00, 0x80] => reader.read_u64(),
        _ => None,
    }
}
