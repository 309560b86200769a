//! Encodes and decodes AMQP field tables.

use super::{ByteReader, DeepValue, FieldValue, Headers, InvalidMessage, ShortStr};
use bytes::{BufMut, Bytes};

/// The header that preserves the bytes of a table from its first undecodable entry on.
const UNREADABLE_HEADER: &str = "x-rabbitkit-unreadable-headers";

/// Decodes `table`, which excludes the length prefix.
pub(crate) fn decode(table: &[u8]) -> Headers {
    decode_at_depth(table, 1)
}

/// Decodes the first entry named `name`, and skips the others without decoding them.
pub(crate) fn find(table: &[u8], name: &[u8]) -> Option<FieldValue> {
    let mut reader = ByteReader(table);
    loop {
        let key = reader.read_short_string()?;
        let raw = read_raw_value(&mut reader)?;
        if key == name {
            return decode_value(raw, 1);
        }
    }
}

fn decode_at_depth(table: &[u8], depth: usize) -> Headers {
    let mut headers = Headers::new();
    let mut reader = ByteReader(table);
    while let rest @ [_, ..] = reader.0 {
        let mut read_entry = || {
            Some((reader.read_short_string()?, decode_value(read_raw_value(&mut reader)?, depth)?))
        };
        let Some((name, value)) = read_entry() else {
            return headers.with(UNREADABLE_HEADER, rest.to_vec());
        };
        // If a name is duplicated, RabbitMQ uses the first entry.
        headers.0.entry(name.into()).or_insert(value);
    }
    headers
}

/// Reads one encoded value, including its type byte.
fn read_raw_value<'a>(reader: &mut ByteReader<'a>) -> Option<&'a [u8]> {
    let start = reader.0;
    let len = match reader.read_u8()? {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'l' | b'L' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => reader.read_u32()? as usize,
        _ => return None,
    };
    reader.read_bytes(len)?;
    start.get(..start.len() - reader.0.len())
}

fn decode_value(raw: &[u8], depth: usize) -> Option<FieldValue> {
    use FieldValue as V;
    let mut reader = ByteReader(raw);
    Some(match reader.read_u8()? {
        b't' => V::Bool(reader.read_u8()? != 0),
        b'b' => V::I8(reader.read_u8()?.cast_signed()),
        b'B' => V::U8(reader.read_u8()?),
        b's' => V::I16(reader.read_u16()?.cast_signed()),
        b'u' => V::U16(reader.read_u16()?),
        b'I' => V::I32(reader.read_u32()?.cast_signed()),
        b'i' => V::U32(reader.read_u32()?),
        b'l' | b'L' => V::I64(reader.read_u64()?.cast_signed()),
        b'f' => V::F32(f32::from_bits(reader.read_u32()?)),
        b'd' => V::F64(f64::from_bits(reader.read_u64()?)),
        b'D' => V::Decimal { scale: reader.read_u8()?, value: reader.read_u32()? },
        b'T' => V::Timestamp(reader.read_u64()?),
        b'S' => V::string(reader.read_long_string()?),
        b'x' => V::Bytes(Bytes::copy_from_slice(reader.read_long_string()?)),
        b'A' | b'F' if depth >= Headers::MAX_DEPTH => {
            V::Deep(DeepValue(Bytes::copy_from_slice(raw)))
        }
        b'F' => V::Table(decode_at_depth(reader.read_long_string()?, depth + 1)),
        b'A' => {
            let mut reader = ByteReader(reader.read_long_string()?);
            let mut items = Vec::new();
            while !reader.0.is_empty() {
                items.push(decode_value(read_raw_value(&mut reader)?, depth + 1)?);
            }
            V::Array(items)
        }
        _ => V::Void,
    })
}

/// Appends the encoded `headers` to `out`, with a length prefix.
pub(crate) fn encode(headers: &Headers, out: &mut Vec<u8>) -> Result<(), InvalidMessage> {
    encode_at_depth(headers, 1, out)
}

/// Returns the encoded size of one table entry, in bytes.
pub(crate) fn compute_entry_size(name: &ShortStr, value: &FieldValue) -> usize {
    let mut out = Vec::new();
    // An encoding error is reported later, when the whole table is encoded.
    let _ = put_value(name, value, 1, &mut out);
    1 + name.as_bytes().len() + out.len()
}

pub(crate) fn put_short_string(
    what: &'static str,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), InvalidMessage> {
    let len = text.len();
    out.push(len.try_into().map_err(|_| InvalidMessage::TooLong { what, len })?);
    out.extend_from_slice(text);
    Ok(())
}

pub(crate) fn put_long_string(bytes: &[u8], out: &mut Vec<u8>) {
    // The cast may truncate, but such a value exceeds the frame size and is rejected later.
    out.put_u32(bytes.len() as u32);
    out.extend_from_slice(bytes);
}

fn encode_at_depth(
    headers: &Headers,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<(), InvalidMessage> {
    put_length_prefixed(out, |out| {
        headers.iter().try_for_each(|(name, value)| {
            put_short_string("header name", name.as_bytes(), out)?;
            put_value(name, value, depth, out)
        })
    })
}

fn put_length_prefixed(
    out: &mut Vec<u8>,
    put_content: impl FnOnce(&mut Vec<u8>) -> Result<(), InvalidMessage>,
) -> Result<(), InvalidMessage> {
    out.put_u32(0);
    let start = out.len();
    put_content(out)?;
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    Ok(())
}

fn put_value(
    name: &ShortStr,
    value: &FieldValue,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<(), InvalidMessage> {
    use FieldValue as V;
    let mut put = |type_tag: u8, bytes: &[u8]| {
        out.push(type_tag);
        if matches!(type_tag, b'S' | b'x') {
            put_long_string(bytes, out)
        } else {
            out.put_slice(bytes)
        }
    };
    match value {
        V::Bool(flag) => put(b't', &[u8::from(*flag)]),
        V::I8(n) => put(b'b', &n.to_be_bytes()),
        V::U8(n) => put(b'B', &n.to_be_bytes()),
        V::I16(n) => put(b's', &n.to_be_bytes()),
        V::U16(n) => put(b'u', &n.to_be_bytes()),
        V::I32(n) => put(b'I', &n.to_be_bytes()),
        V::U32(n) => put(b'i', &n.to_be_bytes()),
        V::I64(n) => put(b'l', &n.to_be_bytes()),
        V::F32(x) if x.is_finite() => put(b'f', &x.to_be_bytes()),
        V::F64(x) if x.is_finite() => put(b'd', &x.to_be_bytes()),
        V::F32(_) | V::F64(_) => return Err(InvalidMessage::NotFinite { header: name.clone() }),
        V::Decimal { scale, value } => {
            put(b'D', &[*scale]);
            out.put_u32(*value);
        }
        V::String(text) => put(b'S', text.as_bytes()),
        V::BinaryString(bytes) => put(b'S', bytes),
        V::Bytes(bytes) => put(b'x', bytes),
        V::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes()),
        V::Void => put(b'V', &[]),
        V::Deep(deep) => out.put_slice(deep.as_bytes()),
        V::Array(_) | V::Table(_) if depth >= Headers::MAX_DEPTH => {
            return Err(InvalidMessage::TooDeep { header: name.clone() });
        }
        V::Table(table) => {
            put(b'F', &[]);
            encode_at_depth(table, depth + 1, out)?;
        }
        V::Array(items) => {
            put(b'A', &[]);
            put_length_prefixed(out, |out| {
                items.iter().try_for_each(|item| put_value(name, item, depth + 1, out))
            })?;
        }
    }
    Ok(())
}
