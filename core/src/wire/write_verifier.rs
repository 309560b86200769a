//! Verifies that the library writes the transport's publishes and settlements once each, in order.
//!
//! The broker numbers confirms by counting `basic.publish` frames. If a library dropped or
//! reordered one, each later confirm would be attributed to the wrong message. A dropped
//! `basic.reject` would be covered by the next multiple ack, and lose its message. So the transport
//! records each one before it calls the library, and any other frame fails the connection before it
//! reaches the socket.

use super::method_id::{BASIC_ACK, BASIC_NACK, BASIC_REJECT, MethodId};
use crate::{
    message::{ByteReader, Publication},
    protocol::SettleMethod,
};
use bytes::Bytes;
use parking_lot::Mutex;
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, VecDeque},
    fmt, io,
    ops::RangeFrom,
    sync::Arc,
    time::{Duration, Instant},
};

/// The minimum time between two checks for a write that the library has dropped.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// More than 2, so that one suspension of the process between two checks fails no connection.
const MAX_STALLED_CHECKS: u32 = 3;

/// The property flags of a message whose only property is `timestamp`.
pub(super) const TIMESTAMP_ONLY_FLAGS: [u8; 2] = [0, 0x40];

/// The publishes and settlements that the library has yet to write on one channel.
#[derive(Clone, Default)]
pub struct ExpectedWrites(Arc<Mutex<WriteQueue>>);

#[derive(Default)]
struct WriteQueue {
    writes: VecDeque<ExpectedWrite>,
    /// The number of publishes recorded, written or not.
    publish_count: u64,
    /// The number of progress checks that have found the oldest of `writes` outstanding.
    stalled_check_count: u32,
    is_closed_by_broker: bool,
}

enum ExpectedWrite {
    Publish(ExpectedPublish),
    Settlement { tag: u64, method: SettleMethod },
}

struct ExpectedPublish {
    sequence_number: u64,
    exchange: SmolStr,
    routing_key: SmolStr,
    is_mandatory: bool,
    properties: Bytes,
    body_size: usize,
}

impl ExpectedWrites {
    /// Records `messages`, and returns their sequence numbers.
    ///
    /// Publish each message through the library with its sequence number as the `timestamp`
    /// property, and no other property. The filter substitutes the message's encoded properties.
    pub fn expect_publishes(&self, messages: &[Publication]) -> RangeFrom<u64> {
        let mut queue = self.0.lock();
        let sequence_numbers = queue.publish_count + 1..;
        queue.publish_count += messages.len() as u64;
        for (message, sequence_number) in messages.iter().zip(sequence_numbers.clone()) {
            queue.writes.push_back(ExpectedWrite::Publish(ExpectedPublish {
                sequence_number,
                exchange: message.exchange.clone(),
                routing_key: message.routing_key.clone(),
                is_mandatory: message.mandatory,
                properties: message.properties.clone(),
                body_size: message.body.len(),
            }));
        }
        sequence_numbers
    }

    /// Records the settlement of delivery `tag`. Call it before the library's method.
    pub fn expect_settlement(&self, tag: u64, method: SettleMethod) {
        self.0.lock().writes.push_back(ExpectedWrite::Settlement { tag, method });
    }
}

/// The open channels by number. The transport inserts them, and the filter removes them.
#[derive(Clone, Default)]
pub(super) struct ChannelRegistry(Arc<Mutex<BTreeMap<u16, ExpectedWrites>>>);

impl ChannelRegistry {
    pub fn insert(&self, channel: u16) -> ExpectedWrites {
        let expected_writes = ExpectedWrites::default();
        self.0.lock().insert(channel, expected_writes.clone());
        expected_writes
    }
}

pub(super) struct WriteVerifier {
    channels: ChannelRegistry,
    /// `None` until the first check, and after the socket was not writable.
    next_check_at: Option<Instant>,
}

impl WriteVerifier {
    pub fn new(channels: ChannelRegistry) -> Self {
        Self { channels, next_check_at: None }
    }

    /// Verifies the `arguments` of a `basic.publish`.
    pub fn verify_publish_method(&self, channel: u16, arguments: &[u8]) -> io::Result<()> {
        let mut reader = ByteReader(arguments);
        let _reserved = reader.read_u16();
        let exchange = reader.read_short_string();
        let routing_key = reader.read_short_string();
        self.verify(channel, "a basic.publish", |queue| match queue.writes.front()? {
            ExpectedWrite::Publish(expected) => (exchange? == expected.exchange.as_bytes()
                && routing_key? == expected.routing_key.as_bytes()
                && reader.0 == [u8::from(expected.is_mandatory)])
            .then_some(()),
            ExpectedWrite::Settlement { .. } => None,
        })
    }

    /// Verifies the content header of a publish, and returns the message's real properties.
    pub fn verify_publish_header(
        &self,
        channel: u16,
        body_size: u64,
        properties: &[u8],
    ) -> io::Result<Bytes> {
        let timestamp = properties.strip_prefix(&TIMESTAMP_ONLY_FLAGS);
        let sequence_number = timestamp.and_then(|bytes| ByteReader(bytes).read_u64()).unwrap_or(0);
        let actual = fmt::from_fn(|f| write!(f, "publish {sequence_number} ({body_size} bytes)"));
        self.verify(channel, actual, |queue| {
            let write = queue.pop_if(|write| {
                matches!(write, ExpectedWrite::Publish(expected)
                    if expected.sequence_number == sequence_number
                        && expected.body_size as u64 == body_size)
            });
            match write? {
                ExpectedWrite::Publish(expected) => Some(expected.properties),
                ExpectedWrite::Settlement { .. } => None,
            }
        })
    }

    /// Verifies a `basic.ack`, `basic.nack` or `basic.reject`, and returns its method.
    pub fn verify_settlement(
        &self,
        channel: u16,
        id: MethodId,
        tag: u64,
        flags: u8,
    ) -> io::Result<SettleMethod> {
        let method = match (id, flags) {
            (BASIC_ACK, 0) => Some(SettleMethod::Ack),
            (BASIC_ACK, 0b01) => Some(SettleMethod::AckMultiple),
            (BASIC_REJECT, 0) => Some(SettleMethod::Reject),
            (BASIC_REJECT, 0b01) => Some(SettleMethod::RejectRequeue),
            (BASIC_NACK, 0b10) => Some(SettleMethod::NackRequeue),
            _ => None,
        };
        let actual = fmt::from_fn(|f| match method {
            Some(method) => write!(f, "{}", ExpectedWrite::Settlement { tag, method }),
            None => write!(f, "a settlement of delivery tag {tag} with flags {flags:#b}"),
        });
        self.verify(channel, actual, |queue| {
            queue.pop_if(|write| {
                matches!(write, ExpectedWrite::Settlement { tag: expected_tag, method: expected }
                    if *expected_tag == tag && Some(*expected) == method)
            })?;
            method
        })
    }

    /// Verifies that no write is outstanding at the client's `channel.close`.
    pub fn verify_close(&self, channel: u16) -> io::Result<()> {
        match self.remove_channel(channel).as_ref().map(|expected| expected.0.lock()) {
            Some(queue) if !queue.writes.is_empty() && !queue.is_closed_by_broker => {
                Err(create_mismatch_error(channel, "channel.close", queue.writes.front()))
            }
            _ => Ok(()),
        }
    }

    /// Stops tracking `channel`. A library may drop the writes of a channel that the broker closed.
    pub fn remove_channel(&self, channel: u16) -> Option<ExpectedWrites> {
        self.channels.0.lock().remove(&channel)
    }

    /// Allows the library to drop the writes of `channel`, which the broker has closed.
    pub fn record_broker_close(&self, channel: u16) {
        if let Some(expected_writes) = self.channels.0.lock().get(&channel) {
            expected_writes.0.lock().is_closed_by_broker = true;
        }
    }

    /// Fails if a channel's oldest write has been outstanding at [`MAX_STALLED_CHECKS`] consecutive
    /// checks. That detects a dropped write which no other follows on its channel, such as the ack
    /// of a consumer with a prefetch of 1.
    pub fn verify_progress(&mut self, now: Instant) -> io::Result<()> {
        if self.next_check_at.is_some_and(|next_check_at| now < next_check_at) {
            return Ok(());
        }
        let is_consecutive = self.next_check_at.replace(now + CHECK_INTERVAL).is_some();
        for (&channel, expected_writes) in self.channels.0.lock().iter() {
            let mut queue = expected_writes.0.lock();
            if !is_consecutive {
                queue.stalled_check_count = 0;
            }
            if queue.writes.is_empty() || queue.is_closed_by_broker {
                continue;
            }
            queue.stalled_check_count += 1;
            if queue.stalled_check_count == MAX_STALLED_CHECKS {
                let duration = CHECK_INTERVAL * (MAX_STALLED_CHECKS - 1);
                let actual = format_args!("nothing for {duration:?}");
                return Err(create_mismatch_error(channel, actual, queue.writes.front()));
            }
        }
        Ok(())
    }

    /// Restarts the timeout of [`verify_progress`](Self::verify_progress), because the socket is
    /// not writable.
    pub fn restart_progress_checks(&mut self) {
        self.next_check_at = None;
    }

    /// Runs `check` on the queue of `channel`, and reports `None` as a mismatch with `actual`.
    fn verify<T>(
        &self,
        channel: u16,
        actual: impl fmt::Display,
        check: impl FnOnce(&mut WriteQueue) -> Option<T>,
    ) -> io::Result<T> {
        let channels = self.channels.0.lock();
        let Some(expected_writes) = channels.get(&channel) else {
            return Err(create_mismatch_error(channel, actual, None));
        };
        let mut queue = expected_writes.0.lock();
        check(&mut queue)
            .ok_or_else(|| create_mismatch_error(channel, actual, queue.writes.front()))
    }
}

impl WriteQueue {
    /// Removes the oldest write if `is_match` accepts it.
    fn pop_if(&mut self, is_match: impl FnOnce(&ExpectedWrite) -> bool) -> Option<ExpectedWrite> {
        let write = self.writes.pop_front_if(|write| is_match(write))?;
        self.stalled_check_count = 0;
        Some(write)
    }
}

impl fmt::Display for ExpectedWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Publish(ExpectedPublish { sequence_number, body_size, .. }) => {
                write!(f, "publish {sequence_number} ({body_size} bytes)")
            }
            Self::Settlement { tag, method } => write!(f, "{method:?} of delivery tag {tag}"),
        }
    }
}

fn create_mismatch_error(
    channel: u16,
    actual: impl fmt::Display,
    expected: Option<&ExpectedWrite>,
) -> io::Error {
    let expected = expected.map_or_else(|| "no publish or settlement".into(), ToString::to_string);
    io::Error::other(format!(
        "the client library wrote {actual} on channel {channel}; expected {expected}"
    ))
}
