//! A frame filter on a mock socket, and the encoders of the frames that the tests exchange.

use crate::{
    Config, Credentials,
    message::{FRAME_MAX, Publication},
    protocol::{Event, Generation, SettleMethod},
    wire::{
        frame::{self, BODY, Frame, HEADER, METHOD, OVERHEAD},
        method_id::*,
        write_verifier::TIMESTAMP_ONLY_FLAGS,
        *,
    },
};
use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind, Read, Write},
    time::Instant,
};

pub const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
pub const HEARTBEAT_FRAME: &[u8] = &[8, 0, 0, 0, 0, 0, 0, 0xce];

#[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
pub fn get_start_time() -> Instant {
    Instant::now()
}

pub struct MockSocket {
    pub incoming: VecDeque<u8>,
    pub written: Vec<u8>,
    /// The most bytes that each call transfers, in a cycle. Zero means `WouldBlock`.
    pub chunk_sizes: VecDeque<usize>,
    /// Whether a read returns EOF, and not `WouldBlock`, once `incoming` is empty.
    pub is_closed: bool,
}

impl MockSocket {
    fn limit_size(&mut self, size: usize) -> io::Result<usize> {
        self.chunk_sizes.rotate_left(1);
        match self.chunk_sizes[0] {
            0 => Err(ErrorKind::WouldBlock.into()),
            chunk_size => Ok(chunk_size.min(size)),
        }
    }
}

impl Read for MockSocket {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let size = self.limit_size(buf.len())?;
        match self.incoming.read(&mut buf[..size])? {
            0 if !self.is_closed => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

impl Write for MockSocket {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let size = self.limit_size(buf.len())?;
        self.written.write(&buf[..size])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct MockClock(pub Instant);

impl FilterHooks for MockClock {
    fn now(&self) -> Instant {
        self.0
    }
}

/// A connection that has sent its protocol header, and has channel number 1 open as `channel`.
pub struct FilterFixture {
    pub filter: FrameFilter,
    pub handle: FilterHandle,
    pub socket: MockSocket,
    pub clock: MockClock,
    pub channel: Generation,
    pub expected_writes: ExpectedWrites,
}

impl FilterFixture {
    pub fn with_config(config: &Config, options: FilterOptions) -> Self {
        let channel = Generation::default().advance();
        let mut handle = FilterHandle::new(Generation::default());
        let mut fixture = Self {
            expected_writes: handle.register_channel(1, channel, &mut VecDeque::new()),
            filter: FrameFilter::prepare(config, 0, options, &handle)().unwrap(),
            handle,
            socket: MockSocket {
                incoming: VecDeque::new(),
                written: Vec::new(),
                chunk_sizes: [usize::MAX].into(),
                is_closed: false,
            },
            clock: MockClock(get_start_time()),
            channel,
        };
        fixture.send(PROTOCOL_HEADER).unwrap();
        assert_eq!(std::mem::take(&mut fixture.socket.written), PROTOCOL_HEADER);
        fixture
    }

    /// Returns a connection that has also received `connection.tune`.
    pub fn new(options: FilterOptions) -> Self {
        let config = Config::default().credentials(Credentials::new("app", "s3cret"));
        let mut fixture = Self::with_config(&config, options);
        fixture.receive(&encode_tune(FRAME_MAX));
        assert!(fixture.drain_events().is_empty());
        fixture
    }

    /// Returns what the library reads when the broker sends `bytes`.
    pub fn receive(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.socket.incoming.extend(bytes);
        let mut output = Vec::new();
        let mut buf = vec![0; 64 << 10];
        while let Ok(count) = self.filter.read(&mut self.socket, &mut buf, &mut self.clock) {
            output.extend_from_slice(&buf[..count]);
        }
        output
    }

    /// Returns the events in the envelopes that the library reads when the broker sends `bytes`.
    pub fn receive_deliveries(&mut self, bytes: &[u8]) -> Vec<Event> {
        let messages = parse_messages(&self.receive(bytes)).into_iter();
        messages.flat_map(|(_, envelope)| decode_deliveries(self.channel, envelope)).collect()
    }

    /// Writes `bytes` as the library.
    pub fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.filter.write(&mut self.socket, bytes, &mut self.clock)?..];
        }
        Ok(())
    }

    /// Records a settlement on channel 1, and returns the frame that a correct library writes.
    pub fn prepare_settlement(&self, tag: u64, method: SettleMethod) -> Vec<u8> {
        self.expected_writes.expect_settlement(tag, method);
        encode_settlement(tag, method)
    }

    pub fn drain_events(&mut self) -> Vec<Event> {
        let mut events = VecDeque::new();
        self.handle.drain_events(None, &mut events);
        events.into()
    }
}

pub fn create_options(merge_deliveries: bool) -> FilterOptions {
    FilterOptions { merge_deliveries, ..FilterOptions::default() }
}

pub fn encode_method(channel: u16, id: MethodId, arguments: &[&[u8]]) -> Vec<u8> {
    let mut output = Vec::new();
    frame::put(&mut output, METHOD, channel, &[&id, &arguments.concat()]);
    output
}

pub fn encode_content(channel: u16, properties: &[u8], body: &[u8]) -> Vec<u8> {
    let mut output = Vec::new();
    frame::put_header(&mut output, channel, body.len() as u64, properties);
    for chunk in body.chunks(FRAME_MAX - OVERHEAD) {
        frame::put(&mut output, BODY, channel, &[chunk]);
    }
    output
}

pub fn encode_short_string(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

pub fn encode_tune(frame_max: usize) -> Vec<u8> {
    encode_method(0, CONNECTION_TUNE, &[&[0, 0], &(frame_max as u32).to_be_bytes(), &[0, 60]])
}

pub fn encode_delivery(channel: u16, tag: u64, properties: &[u8], body_size: usize) -> Vec<u8> {
    let method =
        encode_method(channel, BASIC_DELIVER, &[b"\x01c", &tag.to_be_bytes(), b"\0\0\x01q"]);
    [method, encode_content(channel, properties, &vec![7; body_size])].concat()
}

pub fn encode_settlement(tag: u64, method: SettleMethod) -> Vec<u8> {
    let (id, flags) = match method {
        SettleMethod::Ack => (BASIC_ACK, 0),
        SettleMethod::AckMultiple => (BASIC_ACK, 1),
        SettleMethod::Reject => (BASIC_REJECT, 0),
        SettleMethod::RejectRequeue => (BASIC_REJECT, 1),
        SettleMethod::NackRequeue => (BASIC_NACK, 2),
    };
    encode_method(1, id, &[&tag.to_be_bytes(), &[flags]])
}

/// Encodes the publish of `message` with `properties` in place of its own.
pub fn encode_publish(channel: u16, message: &Publication, properties: &[u8]) -> Vec<u8> {
    let exchange = encode_short_string(message.exchange.as_bytes());
    let routing_key = encode_short_string(message.routing_key.as_bytes());
    let arguments: [&[u8]; _] = [&[0, 0], &exchange, &routing_key, &[message.mandatory.into()]];
    let method = encode_method(channel, BASIC_PUBLISH, &arguments);
    [method, encode_content(channel, properties, &message.body)].concat()
}

/// Records `messages`, and returns the frames that a correct library writes for each.
pub fn prepare_publishes(
    channel: u16,
    expected_writes: &ExpectedWrites,
    messages: &[Publication],
) -> Vec<Vec<u8>> {
    let encode = |(message, sequence_number): (_, u64)| {
        let properties = [&TIMESTAMP_ONLY_FLAGS[..], &sequence_number.to_be_bytes()].concat();
        encode_publish(channel, message, &properties)
    };
    messages.iter().zip(expected_writes.expect_publishes(messages)).map(encode).collect()
}

/// Returns the properties and the body of each message in `bytes`, which must all be complete.
pub fn parse_messages(mut bytes: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut partial = BTreeMap::new();
    let mut complete = Vec::new();
    while let Some(frame) = Frame::parse(&mut bytes).unwrap() {
        assert!(frame.payload.len() + OVERHEAD <= FRAME_MAX);
        match frame.kind {
            HEADER => {
                let (size, properties) = frame.parse_header().unwrap();
                assert!(partial.insert(frame.channel, (size, properties, Vec::new())).is_none());
            }
            BODY => partial.get_mut(&frame.channel).unwrap().2.extend_from_slice(frame.payload),
            _ => assert!(!partial.contains_key(&frame.channel)),
        }
        let finished = partial.extract_if(.., |_, (size, _, body)| *size == body.len() as u64);
        complete.extend(finished.map(|(_, (_, properties, body))| (properties.to_vec(), body)));
    }
    assert!(bytes.is_empty() && partial.is_empty());
    complete
}
