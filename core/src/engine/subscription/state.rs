//! The states of a subscription, and the one function that moves between them.

use super::{
    Subscription, TargetState,
    channel::{ChannelState, Consumer},
    drain::{DrainAction, DrainReason},
    flow_control::FlowAction,
};
use crate::{
    BindingSpec, Destination, Headers,
    connection::ConnectionManager,
    engine::{
        prefetch::BYTE_BUDGET,
        queue_profile::{QueueType, ReplacementStrategy},
    },
    failure::header_names::STREAM_OFFSET,
    protocol::{Command, Method, MethodResponse},
    topology::QueueSource,
};
use std::time::{Duration, Instant};

/// How long acks are withheld to see whether the prefetch window fills. Two round trips are added.
const FILL_TIMEOUT: Duration = Duration::from_millis(20);
/// The time allowed for a quorum queue to finish a delivery or a requeue, which AMQP does not
/// confirm.
const IN_FLIGHT_DELAY: Duration = Duration::from_millis(100);
/// The response to a second method follows every delivery that the queue sent before the first.
const BARRIER_ROUND_TRIPS: u8 = 2;

/// `Closed`, `Consuming`, `Draining` and the `Awaiting` states wait for a condition or a deadline.
/// The others wait for the response to a method.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// There is no channel.
    Closed {
        reopen_at: Option<Instant>,
    },
    /// Opens the channel, then declares and binds a server-named queue.
    Opening {
        declaration_index: usize,
    },
    SettingPrefetch {
        prefetch: u16,
    },
    Subscribing,
    Consuming,

    /// Withholds acks until the window is full, because then no delivery is in flight that a
    /// cancel would requeue out of order.
    AwaitingFullWindow {
        resize: Resize,
        deadline: Instant,
    },
    CancellingBeforeResize {
        resize: Resize,
    },
    /// Waits until the deliveries that were in flight at the cancel have been requeued.
    AwaitingRequeues {
        resize: Resize,
        deadline: Instant,
    },
    SettingNewPrefetch {
        resize: Resize,
    },
    StartingNewConsumer {
        resize: Resize,
        old_consumer: Consumer,
    },
    /// Detects whether the new consumer is a standby behind the old one.
    CountingConsumers {
        resize: Resize,
        old_consumer: Consumer,
        remaining_round_trips: u8,
    },
    /// Waits until cancelling the old consumer cannot let a standby overtake its deliveries.
    AwaitingHandover {
        resize: Resize,
        deadline: Option<Instant>,
    },
    CancellingNewConsumer {
        resize: Resize,
    },
    CancellingOldConsumer {
        resize: Resize,
        detects_queue_type: bool,
    },
    /// Reads the consumer count with a passive declare. Only a quorum queue counts a cancelled
    /// consumer that has unacked deliveries.
    DetectingQueueType {
        resize: Resize,
    },
    /// Requeues the surplus, and then the deliveries that overtook it.
    Requeueing {
        remaining_round_trips: u8,
    },

    /// Starts no handler, so that the channel can be reopened once the running ones have ended.
    AwaitingIdle {
        deadline: Instant,
    },
    /// Finishes the started deliveries. `Subscription::drain` has the details.
    Draining,
    CancellingInDrain,
    /// A round trip that shows that the broker has read the last settlements.
    SynchronizingInDrain,
    /// The unsettled deliveries are stale, and the channel closes as soon as no response is
    /// pending.
    ClosePending,
    /// Detects whether the broker cancelled the consumer because of a consumer timeout.
    DiagnosingCancel {
        is_passive_declare_sent: bool,
    },
    Closing,
}

/// A replacement of the consumer by one with another prefetch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Resize {
    pub prefetch: u16,
    pub replacement: ReplacementStrategy,
    /// Whether the resize is skipped if the broker does not fill the old window.
    pub is_optional: bool,
    /// Whether the old consumer's window was full, so that it can receive nothing more.
    pub was_window_full: bool,
}

impl State {
    pub const CLOSED: Self = Self::Closed { reopen_at: None };

    /// Whether the consumer is being replaced. A settlement would let the old one receive more.
    pub fn is_resizing(&self) -> bool {
        matches!(
            self,
            Self::AwaitingFullWindow { .. }
                | Self::CancellingBeforeResize { .. }
                | Self::AwaitingRequeues { .. }
                | Self::SettingNewPrefetch { .. }
                | Self::StartingNewConsumer { .. }
                | Self::CountingConsumers { .. }
                | Self::AwaitingHandover { .. }
                | Self::CancellingNewConsumer { .. }
                | Self::CancellingOldConsumer { .. }
                | Self::DetectingQueueType { .. }
        )
    }

    /// Returns the state's deadline, if it has one.
    pub fn get_deadline(&self) -> Option<Instant> {
        match *self {
            Self::Closed { reopen_at: deadline } | Self::AwaitingHandover { deadline, .. } => {
                deadline
            }
            Self::AwaitingFullWindow { deadline, .. }
            | Self::AwaitingRequeues { deadline, .. }
            | Self::AwaitingIdle { deadline } => Some(deadline),
            _ => None,
        }
    }
}

impl Subscription {
    /// Returns the next state, and sends the method whose response that state awaits. Call only
    /// while no response is pending. `may_open` is true if the connection is open and the topology
    /// is declared.
    pub(super) fn transition(
        &mut self,
        target_state: TargetState,
        may_open: bool,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> State {
        let response = self.channel.response.take();
        let is_draining = self.drain.is_some();
        match self.state {
            State::Closed { reopen_at: Some(deadline) } if now < deadline => self.state,
            State::Closed { .. } if may_open && self.should_open(target_state) => {
                if let Some(server) = connection.get_unblocked_server() {
                    self.queue_profile.server_version = server.version;
                }
                let id = connection.open_channel(now);
                self.channel =
                    ChannelState { id, method_sent_at: Some(now), ..ChannelState::default() };
                self.route.work_queue.open(self.partition_index, id);
                self.redelivery_tracker.reset();
                State::Opening {
                    declaration_index: if self.queue.is_empty() { 0 } else { usize::MAX },
                }
            }
            State::Closed { .. } => State::CLOSED,
            State::Opening { .. } | State::SettingPrefetch { .. } if is_draining => {
                self.reset_queue_name();
                State::Draining
            }
            State::Opening { declaration_index } => {
                if let Some(MethodResponse::QueueDeclared { name, .. }) = response {
                    self.queue = name;
                }
                if let Some(declaration) = self.get_declaration(declaration_index) {
                    self.send_method(declaration, connection, now);
                    return State::Opening { declaration_index: declaration_index + 1 };
                }
                let prefetch = self.get_initial_prefetch();
                self.send_method(Method::Qos(prefetch), connection, now);
                State::SettingPrefetch { prefetch }
            }
            State::SettingPrefetch { prefetch } => {
                self.start_consumer(prefetch, self.consumer_priority, connection, now);
                State::Subscribing
            }
            State::Subscribing => {
                self.channel.has_subscribed = true;
                self.report_prefetch();
                State::Consuming
            }
            State::Consuming if is_draining => State::Draining,
            State::Consuming => match self.select_flow_action(now) {
                None => State::Consuming,
                Some(FlowAction::Resize(resize)) => {
                    let timeout = self.get_in_flight_delay(FILL_TIMEOUT)
                        + self.prefetch_controller.round_trip * 2;
                    State::AwaitingFullWindow { resize, deadline: now + timeout }
                }
                Some(FlowAction::ReopenWhenIdle { timeout }) => {
                    State::AwaitingIdle { deadline: now + timeout }
                }
                Some(FlowAction::Reopen) => {
                    self.begin_drain(DrainReason::Reopen, now);
                    State::Draining
                }
            },

            State::AwaitingFullWindow { .. } if is_draining => State::Draining,
            State::AwaitingFullWindow { resize, .. } if self.channel.is_window_full() => {
                self.begin_resize(Resize { was_window_full: true, ..resize }, connection, now)
            }
            State::AwaitingFullWindow { deadline, .. } if now < deadline => self.state,
            State::AwaitingFullWindow { resize, .. } if resize.is_optional => {
                self.prefetch_controller.postpone_growth(now);
                State::Consuming
            }
            State::AwaitingFullWindow { resize, .. } => self.begin_resize(resize, connection, now),
            State::CancellingBeforeResize { resize } => {
                self.channel.is_consuming = false;
                let is_order_at_risk = !resize.was_window_full && self.can_cancel_reorder();
                let delay = if is_order_at_risk { IN_FLIGHT_DELAY } else { Duration::ZERO };
                State::AwaitingRequeues { resize, deadline: now + self.get_in_flight_delay(delay) }
            }
            State::AwaitingRequeues { deadline, .. } if now < deadline => self.state,
            State::AwaitingRequeues { resize, .. } => {
                if !is_draining && self.can_requeue_surplus() {
                    self.requeue_surplus(now);
                }
                self.send_settlements(connection);
                self.send_method(Method::Qos(resize.prefetch), connection, now);
                State::SettingNewPrefetch { resize }
            }
            State::SettingNewPrefetch { resize } => {
                let old_consumer = self.channel.consumer;
                let priority = match resize.replacement {
                    // Standbys have priority 0. A higher priority than the old consumer's also
                    // stops the deliveries to it, which a full window has done already.
                    ReplacementStrategy::HigherPriority if resize.was_window_full => 1,
                    ReplacementStrategy::HigherPriority => old_consumer.priority + 1,
                    _ => 0,
                };
                self.start_consumer(resize.prefetch, priority, connection, now);
                State::StartingNewConsumer { resize, old_consumer }
            }
            State::StartingNewConsumer { resize, old_consumer } => match resize.replacement {
                ReplacementStrategy::CancelFirst => self.finish_resize(connection, now),
                ReplacementStrategy::HigherPriority => {
                    let delay =
                        if resize.was_window_full { Duration::ZERO } else { IN_FLIGHT_DELAY };
                    State::AwaitingHandover {
                        resize,
                        deadline: Some(now + self.get_in_flight_delay(delay)),
                    }
                }
                _ => match self.queue_profile.is_single_active {
                    Some(false) => self.cancel_old_consumer(resize, false, connection, now),
                    _ => {
                        self.send_method(
                            Method::DeclareQueuePassive(self.queue.clone()),
                            connection,
                            now,
                        );
                        let remaining_round_trips = BARRIER_ROUND_TRIPS;
                        State::CountingConsumers { resize, old_consumer, remaining_round_trips }
                    }
                },
            },
            State::CountingConsumers { resize, old_consumer, remaining_round_trips } => {
                let (ready_count, consumer_count) = get_queue_counts(response);
                let has_received_delivery =
                    resize.was_window_full && self.channel.has_new_delivery();
                let is_new_consumer_skipped = resize.was_window_full
                    && !has_received_delivery
                    && ready_count > 0
                    && self.queue_profile.is_single_active.is_none();
                if has_received_delivery {
                    self.queue_profile.is_single_active = Some(false);
                }
                // A quorum queue does not count its standbys.
                let is_uncounted_standby = consumer_count == 1 && !has_received_delivery;
                if has_received_delivery || consumer_count == 2 && !is_new_consumer_skipped {
                    self.cancel_old_consumer(resize, consumer_count == 2, connection, now)
                } else if self.queue_profile.is_single_active == Some(true) {
                    State::AwaitingHandover { resize, deadline: None }
                } else if remaining_round_trips > 0
                    && (is_new_consumer_skipped || consumer_count == 0)
                {
                    self.send_method(
                        Method::DeclareQueuePassive(self.queue.clone()),
                        connection,
                        now,
                    );
                    let remaining_round_trips = remaining_round_trips - 1;
                    State::CountingConsumers { resize, old_consumer, remaining_round_trips }
                } else if is_uncounted_standby || is_new_consumer_skipped {
                    self.queue_profile.is_single_active = Some(true);
                    if is_uncounted_standby {
                        self.queue_profile.queue_type = Some(QueueType::Quorum);
                    }
                    self.channel.consumer = old_consumer;
                    self.send_method(Method::CancelNewest, connection, now);
                    State::CancellingNewConsumer { resize }
                } else {
                    State::AwaitingHandover { resize, deadline: None }
                }
            }
            State::AwaitingHandover { resize, deadline: Some(deadline) } if now >= deadline => {
                self.channel.consumer.first_tag = self.channel.last_tag + 1;
                self.cancel_old_consumer(resize, false, connection, now)
            }
            State::AwaitingHandover { resize, deadline: None }
                if resize.was_window_full && self.channel.has_new_delivery()
                    || self.channel.count_in_progress() == 0 =>
            {
                self.cancel_old_consumer(resize, false, connection, now)
            }
            State::AwaitingHandover { .. } => self.state,
            State::CancellingNewConsumer { resize } => {
                match self.queue_profile.select_replacement() {
                    ReplacementStrategy::Reopen => {
                        self.begin_drain(DrainReason::Reopen, now);
                        State::Draining
                    }
                    ReplacementStrategy::Unsupported => {
                        let prefetch = self.prefetch_controller.get_fixed_prefetch() as u16;
                        if self.channel.consumer.prefetch >= prefetch {
                            return self.finish_resize(connection, now);
                        }
                        self.begin_resize(Resize { prefetch, ..resize }, connection, now)
                    }
                    replacement => {
                        self.begin_resize(Resize { replacement, ..resize }, connection, now)
                    }
                }
            }
            State::CancellingOldConsumer { resize, detects_queue_type: true } => {
                self.send_method(Method::DeclareQueuePassive(self.queue.clone()), connection, now);
                State::DetectingQueueType { resize }
            }
            State::CancellingOldConsumer { .. } => self.finish_resize(connection, now),
            State::DetectingQueueType { .. } => {
                match get_queue_counts(response) {
                    (_, 1) => self.queue_profile.queue_type = Some(QueueType::Classic),
                    (_, 2) => {
                        self.queue_profile.queue_type = Some(QueueType::Quorum);
                        self.queue_profile.is_single_active = Some(false);
                    }
                    _ => {}
                }
                self.finish_resize(connection, now)
            }
            State::Requeueing { .. } if is_draining => State::Draining,
            State::Requeueing { remaining_round_trips } => {
                self.requeue_surplus(now);
                self.send_settlements(connection);
                let Some(remaining_round_trips) = remaining_round_trips.checked_sub(1) else {
                    return State::Consuming;
                };
                self.send_method(Method::DeclareQueuePassive(self.queue.clone()), connection, now);
                State::Requeueing { remaining_round_trips }
            }

            State::AwaitingIdle { .. } if is_draining => State::Draining,
            State::AwaitingIdle { .. } if self.count_running_handlers() == 0 => {
                self.begin_drain(DrainReason::Reopen, now);
                State::Draining
            }
            State::AwaitingIdle { deadline } if now < deadline => self.state,
            State::AwaitingIdle { .. } => State::Consuming,
            State::Draining => match self.select_drain_action(now) {
                DrainAction::Wait => State::Draining,
                DrainAction::Cancel => {
                    self.send_method(Method::CancelOldest, connection, now);
                    State::CancellingInDrain
                }
                DrainAction::Resize(resize) => self.begin_resize(resize, connection, now),
                DrainAction::Synchronize => {
                    self.send_settlements(connection);
                    self.send_method(Method::Qos(self.channel.consumer.prefetch), connection, now);
                    State::SynchronizingInDrain
                }
                DrainAction::Close => {
                    self.send_settlements(connection);
                    self.send_method(Method::CloseChannel, connection, now);
                    State::Closing
                }
            },
            State::CancellingInDrain => {
                self.channel.is_consuming = false;
                State::Draining
            }
            State::SynchronizingInDrain => State::Draining,
            State::DiagnosingCancel { is_passive_declare_sent: false } => {
                self.send_method(Method::DeclareQueuePassive(self.queue.clone()), connection, now);
                State::DiagnosingCancel { is_passive_declare_sent: true }
            }
            State::DiagnosingCancel { is_passive_declare_sent: true } => {
                self.report_consumer_timeout(now);
                State::ClosePending
            }
            State::ClosePending => {
                self.send_method(Method::CloseChannel, connection, now);
                State::Closing
            }
            State::Closing => {
                // The queue requeues the deliveries only after `channel.close-ok`.
                let delay = if !self.channel.tags_to_requeue.is_empty() && self.is_ordered() {
                    self.get_in_flight_delay(IN_FLIGHT_DELAY)
                } else {
                    Duration::ZERO
                };
                self.reset_channel();
                State::Closed { reopen_at: self.is_reopening.then(|| now + delay) }
            }
        }
    }

    fn begin_resize(
        &mut self,
        resize: Resize,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> State {
        if resize.replacement == ReplacementStrategy::CancelFirst && self.channel.is_consuming {
            self.send_method(Method::CancelOldest, connection, now);
            return State::CancellingBeforeResize { resize };
        }
        self.send_method(Method::Qos(resize.prefetch), connection, now);
        State::SettingNewPrefetch { resize }
    }

    fn cancel_old_consumer(
        &mut self,
        resize: Resize,
        is_only_subscriber: bool,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> State {
        self.send_method(Method::CancelOldest, connection, now);
        let detects_queue_type = is_only_subscriber
            && resize.was_window_full
            && self.queue_profile.is_single_active != Some(true);
        State::CancellingOldConsumer { resize, detects_queue_type }
    }

    fn finish_resize(&mut self, connection: &mut ConnectionManager, now: Instant) -> State {
        self.report_prefetch();
        self.prefetch_controller.restart_sample(now);
        if let Some(drain) = &mut self.drain {
            drain.restart_fill_timer(now);
            return State::Draining;
        }
        if !self.channel.requeues_new_deliveries || !self.can_requeue_surplus() {
            return State::Consuming;
        }
        self.send_byte_limit(connection);
        let remaining_round_trips = if self.is_ordered() { BARRIER_ROUND_TRIPS } else { 0 };
        State::Requeueing { remaining_round_trips }
    }

    fn start_consumer(
        &mut self,
        prefetch: u16,
        priority: i32,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        let mut arguments = Headers::new();
        if priority != 0 {
            arguments.insert("x-priority", priority);
        }
        if let Some(offset) = self.get_stream_offset() {
            arguments.insert(STREAM_OFFSET, offset);
        }
        if let Some(filter) = &self.route.plan.stream_filter
            && self.stream_position.as_ref().is_some_and(|position| !position.is_probing())
        {
            arguments.extend(filter.to_arguments());
        }
        self.channel.consumer =
            Consumer { prefetch, first_tag: self.channel.last_tag + 1, priority };
        self.channel.is_consuming = true;
        self.prefetch_controller.restart_sample(now);
        self.send_byte_limit(connection);
        let queue = self.queue.clone();
        self.send_method(Method::Consume { queue, arguments, auto_ack: false }, connection, now);
    }

    /// RabbitMQ limits only the number of deliveries, so the transport limits their size.
    fn send_byte_limit(&self, connection: &mut ConnectionManager) {
        let max_bytes = if self.is_prefetch_adaptive() { 2 * BYTE_BUDGET } else { usize::MAX };
        // During a resize, two consumers can each have a minimal window of unacked deliveries.
        let min_messages = 2 * (self.concurrency + 1);
        let channel = self.channel.id;
        connection.commands.push_back(Command::LimitBytes { channel, max_bytes, min_messages });
    }

    fn send_method(&mut self, method: Method, connection: &mut ConnectionManager, now: Instant) {
        self.channel.method_sent_at = Some(now);
        connection.send_method(self.channel.id, method, now);
    }

    /// Returns the method at `index` among a server-named queue's declaration and bindings.
    fn get_declaration(&self, index: usize) -> Option<Method> {
        let QueueSource::ServerNamed(spec, bindings) = &self.route.plan.source else { return None };
        let Some(binding_index) = index.checked_sub(1) else {
            return Some(Method::DeclareQueue(
                spec.clone().adapt_to_version(self.queue_profile.server_version),
            ));
        };
        let destination = Destination::Queue(self.queue.clone());
        Some(Method::Bind(BindingSpec { destination, ..bindings.get(binding_index)?.clone() }))
    }
}

/// Returns the ready and consumer counts. RabbitMQ reports zeros if its own query times out.
fn get_queue_counts(response: Option<MethodResponse>) -> (u32, u32) {
    match response {
        Some(MethodResponse::QueueDeclared { message_count, consumer_count, .. }) => {
            (message_count, consumer_count)
        }
        _ => (0, 0),
    }
}
