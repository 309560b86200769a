//! A route's position in a stream, which RabbitMQ does not track for an AMQP 0-9-1 consumer.
//!
//! An offset is valid only in the stream that it came from. If that stream is deleted and
//! recreated, a consumer at the old offset silently skips every message below it. So a route
//! *probes* before it subscribes at an offset: it reads the stream's first message, and compares
//! its `Fingerprint` with the previous one.

use crate::{
    FieldValue, Message, StreamStart, failure::header_names::STREAM_OFFSET,
    pipeline::StreamProgress,
};
use std::{
    cmp::Ordering,
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

/// Where to resume so that no unsettled message is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub resume_at: ResumePoint,
    pub fingerprint: Option<Fingerprint>,
}

/// An absolute start position. Unlike `Next` and `Last`, it does not depend on when it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResumePoint {
    First,
    Offset(u64),
    UnixSeconds(u32),
}

/// Identifies a stream by its first retained message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fingerprint {
    pub offset: u64,
    pub hash: u64,
}

/// What the subscription does with a delivery.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum DeliveryAction {
    Handle,
    /// The delivery only determined the position. Subscribe again on a new channel.
    Resubscribe,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProbeState {
    Required,
    Running,
    Completed,
}

pub(super) struct StreamPosition {
    start: StreamStart,
    /// The offsets of this channel's unsettled deliveries, by tag.
    unsettled_offsets: BTreeMap<u64, u64>,
    /// One past the last offset delivered on this channel.
    next_offset: Option<u64>,
    fingerprint: Option<Fingerprint>,
    probe: ProbeState,
    has_started: bool,
    /// Mirrors the unsettled offsets for the route's inbox transactions.
    progress: Option<StreamProgress>,
    /// Whether the broker omits the chunks that do not match the route's filter.
    is_filtered: bool,
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:016x}", self.offset, self.hash)
    }
}

impl Fingerprint {
    /// Parses the output of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        let (offset, hash) = text.split_once(':')?;
        Some(Self { offset: offset.parse().ok()?, hash: u64::from_str_radix(hash, 16).ok()? })
    }

    /// Hashes with FNV-1a. The headers are left out, because their encoding depends on the broker.
    fn new(offset: u64, message: &Message) -> Self {
        let message_id = message.message_id().unwrap_or_default().as_bytes();
        let timestamp = message.properties().timestamp.unwrap_or(0).to_be_bytes();
        let bytes = message_id.iter().chain(&timestamp).chain(message.body().iter());
        let hash = bytes
            .fold(FNV_OFFSET_BASIS, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(FNV_PRIME));
        Self { offset, hash }
    }

    /// Whether this is a later state of the same stream. Retention only raises the first offset.
    fn can_follow(self, earlier: Self) -> bool {
        match self.offset.cmp(&earlier.offset) {
            Ordering::Less => false,
            Ordering::Equal => self.hash == earlier.hash,
            Ordering::Greater => true,
        }
    }
}

impl StreamPosition {
    pub fn new(start: StreamStart) -> Self {
        Self {
            start,
            unsettled_offsets: BTreeMap::new(),
            next_offset: None,
            fingerprint: None,
            probe: ProbeState::Required,
            has_started: false,
            progress: None,
            is_filtered: false,
        }
    }

    pub fn with_filtering(self, is_filtered: bool) -> Self {
        Self { is_filtered, ..self }
    }

    /// Whether the current subscription only reads the first message, so it must have no filter.
    pub fn is_probing(&self) -> bool {
        self.probe == ProbeState::Running
    }

    pub fn with_progress(self, progress: Option<StreamProgress>) -> Self {
        Self { progress, ..self }
    }

    /// Whether a consumer has read from this position before.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Whether the next subscription only reads the first message.
    pub fn needs_probe(&self) -> bool {
        self.probe != ProbeState::Completed && matches!(self.get_start(), StreamStart::Offset(1..))
    }

    pub fn record_delivery(&mut self, tag: u64, message: &Message, stream: &str) -> DeliveryAction {
        let Some(offset) = message.header(STREAM_OFFSET).and_then(|offset| offset.as_i64()) else {
            return DeliveryAction::Handle;
        };
        let offset = offset.cast_unsigned();
        if self.probe == ProbeState::Running {
            self.complete_probe(Fingerprint::new(offset, message), stream);
            return DeliveryAction::Resubscribe;
        }
        if self.next_offset.is_none() {
            match self.start {
                _ if offset == 0 => self.fingerprint = Some(Fingerprint::new(offset, message)),
                StreamStart::First | StreamStart::Offset(0) if !self.is_filtered => {
                    self.fingerprint = Some(Fingerprint::new(offset, message));
                }
                StreamStart::Offset(1..) => {}
                // The offset is known now, and a probe supplies the fingerprint for it.
                _ => {
                    self.start = StreamStart::Offset(offset);
                    return DeliveryAction::Resubscribe;
                }
            }
        }
        self.unsettled_offsets.insert(tag, offset);
        if let Some(progress) = &self.progress {
            progress.record_delivery(offset, || {
                self.fingerprint.as_ref().map(Fingerprint::to_string).unwrap_or_default()
            });
        }
        self.next_offset = Some(offset.saturating_add(1));
        DeliveryAction::Handle
    }

    pub fn record_settlement(&mut self, tag: u64) {
        if let (Some(offset), Some(progress)) =
            (self.unsettled_offsets.remove(&tag), &self.progress)
        {
            progress.record_completion(&[offset]);
        }
    }

    /// Returns the `x-stream-offset` for a consumer that replaces another on the same channel,
    /// where the unsettled deliveries remain valid.
    pub fn get_next_offset_argument(&self) -> Option<FieldValue> {
        self.next_offset.map(to_offset_argument)
    }

    /// Resets the position to the first unsettled message, and returns the `x-stream-offset` for a
    /// consumer on a new channel.
    pub fn begin_subscription(&mut self, wall_time: SystemTime) -> FieldValue {
        let start = self.get_start();
        let is_probe = self.needs_probe();
        self.move_to(start);
        self.has_started = true;
        if is_probe {
            self.probe = ProbeState::Running;
            return "first".into();
        }
        self.pin_start(wall_time);
        match start {
            StreamStart::First => "first".into(),
            StreamStart::Last => "last".into(),
            StreamStart::Next => "next".into(),
            StreamStart::Offset(offset) => to_offset_argument(offset),
            StreamStart::Time(time) => FieldValue::Timestamp(to_unix_seconds(time).into()),
        }
    }

    /// Replaces `Next` or `Last`, which would skip what is published between `wall_time` and the
    /// next subscription.
    pub fn pin_start(&mut self, wall_time: SystemTime) {
        if matches!(self.start, StreamStart::Next | StreamStart::Last) {
            self.start = StreamStart::Time(wall_time);
        }
    }

    /// Returns the position to store. `Next` and `Last` are stored as the time `joined_at`.
    pub fn get_checkpoint(&self, joined_at: SystemTime) -> Checkpoint {
        let resume_at = match self.get_start() {
            StreamStart::First => ResumePoint::First,
            StreamStart::Offset(offset) => ResumePoint::Offset(offset),
            StreamStart::Time(time) => ResumePoint::UnixSeconds(to_unix_seconds(time)),
            StreamStart::Next | StreamStart::Last => {
                ResumePoint::UnixSeconds(to_unix_seconds(joined_at))
            }
        };
        Checkpoint { resume_at, fingerprint: self.fingerprint }
    }

    /// Adopts a stored position, unless this instance has read further in the same stream.
    pub fn restore(&mut self, checkpoint: Checkpoint) {
        let is_same_stream =
            self.fingerprint.is_some() && self.fingerprint == checkpoint.fingerprint;
        let start = match (checkpoint.resume_at, self.get_start()) {
            (ResumePoint::Offset(stored), StreamStart::Offset(local)) if is_same_stream => {
                StreamStart::Offset(stored.max(local))
            }
            (ResumePoint::Offset(stored), _) => StreamStart::Offset(stored),
            (ResumePoint::First, _) => StreamStart::First,
            (ResumePoint::UnixSeconds(seconds), _) => {
                StreamStart::Time(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
            }
        };
        self.move_to(start);
        self.fingerprint = checkpoint.fingerprint;
    }

    /// Returns the first message that is not settled.
    fn get_start(&self) -> StreamStart {
        let first_unsettled = self.unsettled_offsets.values().next().copied();
        first_unsettled.or(self.next_offset).map_or(self.start, StreamStart::Offset)
    }

    fn move_to(&mut self, start: StreamStart) {
        self.start = start;
        self.unsettled_offsets.clear();
        if let Some(progress) = &self.progress {
            progress.reset();
        }
        self.next_offset = None;
        self.probe = ProbeState::Required;
    }

    fn complete_probe(&mut self, fingerprint: Fingerprint, stream: &str) {
        self.probe = ProbeState::Completed;
        let Some(earlier) = self.fingerprint.replace(fingerprint) else { return };
        if !fingerprint.can_follow(earlier) {
            tracing::warn!(queue = stream, "the stream was recreated; reading its first message");
            self.start = StreamStart::First;
        } else if let StreamStart::Offset(offset) = self.start
            && offset < fingerprint.offset
        {
            tracing::warn!(
                queue = stream,
                offset,
                first_offset = fingerprint.offset,
                "the stream's retention has removed messages that the route had not read"
            );
        }
    }
}

fn to_offset_argument(offset: u64) -> FieldValue {
    i64::try_from(offset).unwrap_or(i64::MAX).into()
}

fn to_unix_seconds(time: SystemTime) -> u32 {
    let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    elapsed.as_secs().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Headers, Properties};
    use proptest::prelude::*;

    const WALL_TIME: SystemTime = SystemTime::UNIX_EPOCH;

    fn deliver(position: &mut StreamPosition, offset: u64, body: &'static str) -> DeliveryAction {
        let headers = Headers::new().with(STREAM_OFFSET, offset.cast_signed());
        let properties = Properties { headers, ..Properties::default() }.encode().unwrap();
        let message = Message::from_wire(b"", b"s", properties, body.into());
        position.record_delivery(offset + 1, &message, "s")
    }

    #[test]
    fn probe_distinguishes_retention_from_a_recreated_stream() {
        let resumed = to_offset_argument(11);
        let restarted = FieldValue::from("first");
        for (first_offset, body, expected) in
            [(10, "a", &resumed), (20, "b", &resumed), (10, "b", &restarted), (0, "a", &restarted)]
        {
            let mut position = StreamPosition::new(StreamStart::First);
            position.begin_subscription(WALL_TIME);
            assert_eq!(deliver(&mut position, 10, "a"), DeliveryAction::Handle);
            position.record_settlement(11);
            assert_eq!(position.begin_subscription(WALL_TIME), restarted);
            assert_eq!(deliver(&mut position, first_offset, body), DeliveryAction::Resubscribe);
            assert_eq!(&position.begin_subscription(WALL_TIME), expected, "{first_offset} {body}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn checkpoint_is_the_first_unsettled_offset(
            order in Just(Vec::from_iter(0..16_u64)).prop_shuffle(),
        ) {
            let mut position = StreamPosition::new(StreamStart::First);
            position.begin_subscription(WALL_TIME);
            for offset in 0..16 {
                deliver(&mut position, offset, "body");
            }
            for (index, offset) in order.iter().enumerate() {
                position.record_settlement(offset + 1);
                let expected = order[index + 1..].iter().copied().min().unwrap_or(16);
                let checkpoint = position.get_checkpoint(WALL_TIME);
                prop_assert_eq!(checkpoint.resume_at, ResumePoint::Offset(expected));
            }
        }
    }
}
