//! A stream's consumer group: elects the instance that reads, and stores its position.
//!
//! Every instance consumes the group's offset queue, on a channel of its own. The queue's single
//! active consumer reads the stream. It leaves the latest commit unacked, so the broker redelivers
//! that commit to the next active consumer, even after a crash.

mod inbox_offset;
mod record;
mod retention;
mod writer;

use super::{
    route::Route,
    stream_position::{Checkpoint, ResumePoint, StreamPosition},
    subscription::TargetState,
};
use crate::{
    AmqpError, Headers, StallImpact,
    connection::ConnectionManager,
    protocol::{Event, Generation, Method, SettleMethod},
};
use inbox_offset::InboxOffsetLoad;
use record::Record;
use retention::RetainedRecord;
use smol_str::SmolStr;
use std::{
    sync::Arc,
    task::Poll,
    time::{Duration, Instant, SystemTime},
};
use writer::RecordWriter;

const PREFETCH: u16 = 32;
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// The retained record is replaced at this age, to stay within any consumer timeout of a minute or
/// more. It has no timer, so that the test broker can become idle: a real driver polls every
/// second.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// AMQP does not notify a standby consumer, so one without a delivery for this long is assumed to
/// be a standby.
const STANDBY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Closed,
    Opening,
    SettingPrefetch,
    Subscribing,
    /// Waits for a delivery, which only the active consumer receives. A marker has been published,
    /// so that the queue is not empty. `ready_at` becomes `None` once it has passed.
    Standby {
        ready_at: Option<Instant>,
    },
    /// Reads up to a second marker, which follows the last commit of the previous active consumer.
    Loading,
    /// The route may read the stream. Progress is committed from `commit_at`, or at once if `None`.
    Active {
        commit_at: Option<Instant>,
    },
    /// The route has stopped reading, and waits for its final commit.
    Releasing {
        deadline: Instant,
    },
    /// The channel closes as soon as no response is pending.
    ClosePending,
    Closing,
}

/// The state of the route's subscription to the stream.
pub(super) struct StreamSubscription<'a> {
    pub position: &'a mut StreamPosition,
    pub target_state: TargetState,
    /// Whether the stream's channel is open, so that `position` can still change.
    pub is_open: bool,
    /// Whether the connection is open and the topology is declared.
    pub may_open: bool,
}

pub(super) struct ConsumerGroup {
    route: Arc<Route>,
    queue: SmolStr,
    state: State,
    channel: Generation,
    retained: RetainedRecord,
    writer: RecordWriter,
    /// The sequence number of the last commit that this instance has loaded or published.
    sequence: u64,
    joined_at: SystemTime,
    /// Set while `Loading`, if the route's handler stores its position through the inbox.
    inbox_offset: Option<InboxOffsetLoad>,
}

impl ConsumerGroup {
    /// Returns `None` if the route has no `consumer_group`.
    pub fn new(route: &Arc<Route>) -> Option<Self> {
        let queue = route.plan.offset_queue.clone()?;
        Some(Self {
            route: route.clone(),
            writer: RecordWriter::new(route.clone(), queue.clone()),
            queue,
            state: State::Closed,
            channel: Generation::default(),
            retained: RetainedRecord::default(),
            sequence: 0,
            inbox_offset: None,
            joined_at: route.runtime.wall_time(),
        })
    }

    pub fn get_channel(&self) -> Option<Generation> {
        (self.state != State::Closed).then_some(self.channel)
    }

    /// Whether this instance consumes the offset queue, as a standby or as the active consumer.
    pub fn is_member(&self) -> bool {
        matches!(self.state, State::Standby { .. } | State::Loading | State::Active { .. })
    }

    /// Whether startup need not wait for this instance to read: it is a standby, or its database is
    /// unavailable, which a stall reports.
    pub fn is_ready_standby(&self) -> bool {
        self.state == State::Standby { ready_at: None }
            || self.state == State::Loading && self.route.consumer_status.is_waiting_for_database()
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Active { .. })
    }

    /// Whether the route may subscribe to the stream at `position`.
    pub fn may_subscribe(&self, position: &StreamPosition) -> bool {
        self.is_active() && self.is_start_stored(position.get_checkpoint(self.joined_at))
    }

    /// Resets the state after the channel has closed. The broker requeues the retained record.
    pub fn handle_channel_loss(&mut self) {
        self.state = State::Closed;
        self.inbox_offset = None;
        self.writer.clear();
    }

    /// Returns the cause if the broker has cancelled the consumer or closed its channel.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Option<AmqpError> {
        let is_closing = matches!(self.state, State::ClosePending | State::Closing);
        match event {
            Event::Delivered { tag, message, .. } if !is_closing => {
                let record = Record::parse(message.body());
                match record {
                    Some(record) => self.writer.handle_delivery(record),
                    None => tracing::warn!(queue = %self.queue, "cannot parse an offset record"),
                }
                if let Some(superseded_tag) = self.retained.insert(tag, record, now) {
                    connection.create_settlement_sink(self.channel)(
                        superseded_tag,
                        SettleMethod::Ack,
                    );
                }
                None
            }
            Event::ChannelClosed { cause, .. } => {
                self.handle_channel_loss();
                Some(cause)
            }
            Event::Cancelled { .. } if !is_closing => {
                self.state = State::ClosePending;
                let text = format!("the broker cancelled the consumer of queue '{}'", self.queue);
                Some(AmqpError { code: AmqpError::NOT_FOUND, text })
            }
            _ => None,
        }
    }

    pub fn advance(
        &mut self,
        mut subscription: StreamSubscription,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        let is_blocking = self.state == State::Loading
            || self.is_active()
                && !self.may_subscribe(subscription.position)
                && !subscription.is_open;
        let impact = if is_blocking { StallImpact::Blocking } else { StallImpact::Degrading };
        self.writer.advance(impact, now);
        while !connection.is_awaiting_response(self.channel) {
            let next = self.transition(&mut subscription, connection, now);
            if std::mem::replace(&mut self.state, next) == next {
                break;
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let state_deadline = match self.state {
            State::Standby { ready_at: deadline } | State::Active { commit_at: deadline } => {
                deadline
            }
            State::Releasing { deadline } => Some(deadline),
            _ => None,
        };
        state_deadline.into_iter().chain(self.writer.poll_timeout()).min()
    }

    /// Returns the next state, and sends the method or the record that it waits for. Call
    /// only while no response is pending.
    fn transition(
        &mut self,
        subscription: &mut StreamSubscription,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> State {
        let is_consuming = subscription.target_state == TargetState::Consuming;
        let checkpoint = subscription.position.get_checkpoint(self.joined_at);
        let is_stored = self.retained.get_checkpoint() == Some(checkpoint);
        match self.state {
            // Loading moves the position, so it must wait for the end of an earlier subscription.
            State::Closed if is_consuming && subscription.may_open && !subscription.is_open => {
                self.channel = connection.open_channel(now);
                self.retained = RetainedRecord::default();
                State::Opening
            }
            State::Closed => State::Closed,
            State::Opening
            | State::SettingPrefetch
            | State::Subscribing
            | State::Standby { .. }
            | State::Loading
                if !is_consuming =>
            {
                State::ClosePending
            }
            State::Opening => {
                connection.send_method(self.channel, Method::Qos(PREFETCH), now);
                State::SettingPrefetch
            }
            State::SettingPrefetch => {
                let queue = self.queue.clone();
                let consume = Method::Consume { queue, arguments: Headers::new(), auto_ack: false };
                connection.send_method(self.channel, consume, now);
                State::Subscribing
            }
            State::Subscribing | State::Standby { .. }
                if self.retained.get_received_at().is_some() =>
            {
                self.write_marker(now);
                self.inbox_offset = InboxOffsetLoad::start(&self.route, &self.queue);
                State::Loading
            }
            State::Subscribing => {
                self.write_marker(now);
                State::Standby { ready_at: Some(now + STANDBY_DELAY) }
            }
            State::Standby { ready_at } => {
                if self.writer.is_confirmed() {
                    self.writer.clear();
                }
                if ready_at.is_some_and(|deadline| now < deadline) {
                    return self.state;
                }
                // The route is ready, so a new group must not skip what is published from now on.
                subscription.position.pin_start(self.joined_at);
                State::Standby { ready_at: None }
            }
            State::Loading if !self.writer.is_idle() => State::Loading,
            State::Loading => {
                let load = self.inbox_offset.as_mut();
                let Poll::Ready(inbox_checkpoint) =
                    load.map_or(Poll::Ready(None), InboxOffsetLoad::poll_checkpoint)
                else {
                    return State::Loading;
                };
                self.load_position(subscription.position, inbox_checkpoint);
                State::Active { commit_at: None }
            }
            // A commit of the previous active consumer has arrived late, so load again.
            State::Active { .. } if self.retained.get_sequence() > self.sequence => {
                State::ClosePending
            }
            State::Active { .. } if !is_consuming && !subscription.is_open => {
                State::Releasing { deadline: now + self.route.io_timeout }
            }
            State::Active { commit_at } => {
                let commit_at = commit_at.filter(|deadline| now < *deadline);
                let is_stale = self
                    .retained
                    .get_received_at()
                    .is_some_and(|received_at| received_at + REFRESH_INTERVAL <= now);
                let is_due = commit_at.is_none() && (!is_stored || is_stale)
                    || !self.is_start_stored(checkpoint);
                if !is_due || !self.writer.is_idle() {
                    return State::Active { commit_at };
                }
                self.write_commit(checkpoint, now);
                State::Active { commit_at: Some(now + COMMIT_INTERVAL) }
            }
            State::Releasing { .. } if is_consuming => State::Active { commit_at: None },
            State::Releasing { .. } if is_stored && self.writer.is_idle() => State::ClosePending,
            State::Releasing { deadline } => {
                let deadline = match subscription.target_state {
                    TargetState::Stopped { deadline: drain_deadline } => {
                        deadline.min(drain_deadline)
                    }
                    _ => deadline,
                };
                if deadline <= now {
                    tracing::warn!(
                        queue = %self.queue,
                        "the final offset commit timed out; the next reader may repeat messages"
                    );
                    return State::ClosePending;
                }
                if self.writer.is_idle() {
                    self.write_commit(checkpoint, now);
                }
                State::Releasing { deadline }
            }
            // A cancel would activate a standby before the retained record is requeued.
            State::ClosePending => {
                self.inbox_offset = None;
                self.writer.clear();
                connection.send_method(self.channel, Method::CloseChannel, now);
                State::Closing
            }
            State::Closing => State::Closed,
        }
    }

    /// Whether a crash would resume at or before `current`. A stored time is not enough once the
    /// offset is known: `Last` begins before that time, and the broker's clock may be skewed.
    fn is_start_stored(&self, current: Checkpoint) -> bool {
        self.retained.get_checkpoint().is_some_and(|stored| {
            !matches!(
                (stored.resume_at, current.resume_at),
                (ResumePoint::UnixSeconds(_), ResumePoint::Offset(_))
            )
        })
    }

    /// Restores `position` from the inbox, or else from the retained commit. Without either, it stays at the
    /// route's `start_at`, or where this instance had read to before the offset queue was deleted.
    fn load_position(
        &mut self,
        position: &mut StreamPosition,
        inbox_checkpoint: Option<Checkpoint>,
    ) {
        self.sequence = self.retained.get_sequence();
        if let Some(checkpoint) = inbox_checkpoint.or(self.retained.get_checkpoint()) {
            position.restore(checkpoint);
        } else if self.retained.is_unreadable() {
            tracing::warn!(
                queue = %self.queue,
                "no stored offset is readable; reading the stream from its first message"
            );
            position.restore(Checkpoint { resume_at: ResumePoint::First, fingerprint: None });
        }
        tracing::info!(
            queue = self.route.plan.label(),
            resume_at = ?position.get_checkpoint(self.joined_at).resume_at,
            "this instance is the active consumer of its group"
        );
    }

    fn write_marker(&mut self, now: Instant) {
        self.writer.write(Record::Marker { token: self.route.runtime.random() }, now);
    }

    fn write_commit(&mut self, checkpoint: Checkpoint, now: Instant) {
        self.sequence = self.sequence.saturating_add(1);
        self.writer.write(Record::Commit { sequence: self.sequence, checkpoint }, now);
    }
}
