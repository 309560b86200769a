//! Fuzzes the frame filter with the bytes of a broker. The filter must not panic, and what the
//! client library and the transport receive must not depend on how the socket splits the bytes.
//!
//! The input is an options byte, four chunk sizes, and the records that `build_stream` expands.

#![no_main]

use rabbitkit_core::{
    Bytes, Config,
    driver::{
        Event, FilterHandle, FilterHooks, FilterOptions, FrameFilter, Generation,
        LARGE_BODY_THRESHOLD, decode_deliveries,
        frame::{self, BODY, Frame, HEADER, HEARTBEAT, METHOD},
        method_id::{BASIC_DELIVER, BASIC_GET_OK},
    },
};
use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind, Read, Write},
    sync::LazyLock,
    time::Instant,
};

/// Bounds the time of one execution.
const MAX_STREAM_SIZE: usize = 8 * LARGE_BODY_THRESHOLD;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[option_bits, ref chunk_sizes @ ..], records)) = input.split_first_chunk::<5>()
    else {
        return;
    };
    let stream = build_stream(records);
    let chunk_sizes = chunk_sizes.map(|size| usize::from(size).pow(2) + 1);
    let expected = run_filter(&stream, option_bits, &[1 << 16]);
    let actual = run_filter(&stream, option_bits, &chunk_sizes);
    // Chunking does determine how much of a malformed stream is forwarded before the error.
    if expected.is_some() {
        assert_eq!(actual, expected, "chunk sizes {chunk_sizes:?}");
    }
});

/// Expands `records` into a broker's bytes, since mutation alone rarely keeps a frame's length and
/// end marker valid.
///
/// A record is a control byte, a length byte and a payload. Bits 0-2 of the control byte select the
/// frame type or unframed bytes, bits 3-4 the channel, and bit 5 pads the payload to a large size.
fn build_stream(mut records: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    while let [control, length, rest @ ..] = records
        && stream.len() < MAX_STREAM_SIZE
    {
        let payload;
        (payload, records) = rest.split_at(rest.len().min(usize::from(*length)));
        let channel = u16::from(control >> 3 & 0b11);
        let padding = vec![0; if control & 1 << 5 == 0 { 0 } else { LARGE_BODY_THRESHOLD }];
        match control & 0b111 {
            kind @ (METHOD | HEADER | BODY) => {
                frame::put(&mut stream, kind, channel, &[payload, &padding]);
            }
            4 => frame::put(&mut stream, HEARTBEAT, channel, &[]),
            _ => stream.extend_from_slice(payload),
        }
    }
    stream
}

/// The results of one connection, which must not depend on chunking.
#[derive(Debug, PartialEq)]
struct Transcript {
    /// What the client library receives, by channel number.
    received: BTreeMap<u16, Vec<Received>>,
    /// The `Debug` output of the events that the transport receives.
    control_events: String,
    written: Vec<u8>,
}

#[derive(Debug, PartialEq)]
enum Received {
    Method(Vec<u8>),
    /// The `Debug` output of a delivery's event.
    Event(String),
    Content {
        routing_key: Vec<u8>,
        properties: Bytes,
        body: Bytes,
    },
}

/// Filters `stream`, cycling through `chunk_sizes` for the reads of the socket and of the library.
/// Returns `None` if the filter or a client library would reject the stream as malformed.
fn run_filter(stream: &[u8], option_bits: u8, chunk_sizes: &[usize]) -> Option<Transcript> {
    let options = FilterOptions {
        merge_deliveries: option_bits & 1 != 0,
        timestamp_requests: option_bits & 2 != 0,
        wake_after_deliveries: option_bits & 4 != 0,
    };
    let mut events = VecDeque::new();
    let mut handle = FilterHandle::new(Generation::default());
    handle.register_channel(1, Generation::default(), &mut events);
    if option_bits & 8 != 0 {
        handle.limit_bytes(Generation::default(), LARGE_BODY_THRESHOLD, 1);
    }
    let mut filter = FrameFilter::prepare(&Config::default(), 0, options, &handle)().unwrap();

    let mut socket = MockSocket { unread: stream, chunk_sizes, read_count: 0, written: Vec::new() };
    let mut buf = vec![0; 1 << 16];
    let mut output = Vec::new();
    for size in chunk_sizes.iter().rev().cycle() {
        match filter.read(&mut socket, &mut buf[..*size], &mut FixedClock) {
            Ok(0) => panic!("`read` returned 0 for a buffer of {size} bytes"),
            Ok(count) => output.extend_from_slice(&buf[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::InvalidData => return None,
            Err(_) => break,
        }
    }
    handle.drain_events(None, &mut events);
    Some(Transcript {
        received: parse_output(&output)?,
        control_events: format!("{events:?}"),
        written: socket.written,
    })
}

/// Reassembles the filter's `output` as a client library does, and decodes the envelopes.
fn parse_output(mut output: &[u8]) -> Option<BTreeMap<u16, Vec<Received>>> {
    let mut received = BTreeMap::<u16, Vec<Received>>::new();
    // The declared size and the received bytes of each channel's incomplete body.
    let mut bodies = BTreeMap::<u16, (u64, Vec<u8>)>::new();
    while let Some(frame) = Frame::parse(&mut output).ok()? {
        match frame.kind {
            HEARTBEAT => {}
            BODY => {
                let (size, mut body) = bodies.remove(&frame.channel)?;
                body.extend_from_slice(frame.payload);
                if size.checked_sub(body.len() as u64)? > 0 {
                    bodies.insert(frame.channel, (size, body));
                } else {
                    received.entry(frame.channel).or_default().extend(decode_envelope(body));
                }
            }
            _ if bodies.contains_key(&frame.channel) => return None,
            HEADER => {
                let (size, _) = frame.parse_header().expect("the filter wrote a short header");
                bodies.insert(frame.channel, (size, Vec::new()));
            }
            _ => {
                let (id, _) = frame.parse_method().expect("the filter wrote a short method");
                // Merging drops the method frames of all deliveries but the last.
                if ![BASIC_DELIVER, BASIC_GET_OK].contains(&id) {
                    let method = Received::Method(frame.payload.to_vec());
                    received.entry(frame.channel).or_default().push(method);
                }
            }
        }
    }
    Some(received)
}

fn decode_envelope(envelope: Vec<u8>) -> Vec<Received> {
    let mut received = Vec::new();
    for event in decode_deliveries(Generation::default(), envelope) {
        received.push(Received::Event(format!("{event:?}")));
        if let Event::Delivered { message, .. } = event {
            received.push(Received::Content {
                routing_key: message.routing_key_bytes().to_vec(),
                properties: message.encoded_properties().clone(),
                body: message.body().clone(),
            });
        }
    }
    assert!(!received.is_empty(), "the filter wrote an envelope that has no valid record");
    received
}

/// Returns `unread` in chunks with `WouldBlock` between them, and then EOF.
struct MockSocket<'a> {
    unread: &'a [u8],
    chunk_sizes: &'a [usize],
    read_count: usize,
    written: Vec<u8>,
}

impl Read for MockSocket<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.read_count += 1;
        if self.read_count.is_multiple_of(2) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let size = self.chunk_sizes[self.read_count / 2 % self.chunk_sizes.len()].min(buf.len());
        self.unread.read(&mut buf[..size])
    }
}

impl Write for MockSocket<'_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.written.write(buf)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes the arrival times of RPC requests equal in every run.
struct FixedClock;

impl FilterHooks for FixedClock {
    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
    fn now(&self) -> Instant {
        static START_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START_TIME
    }
}
