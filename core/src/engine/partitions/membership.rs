//! Gives each instance of a partitioned route a member index below the number of instances.
//!
//! Every instance consumes the route's empty members queue, so its consumer count is the number of
//! members. An index is a lock: an exclusive queue, which the broker deletes with its connection. A
//! member whose index is no longer below the count moves to the index that has become free.

use super::assignment::compute_priorities;
use crate::{
    AmqpError, Headers, QueueSpec,
    connection::ConnectionManager,
    engine::{method_sequence::MethodSequence, route::Route},
    protocol::{Event, Generation, Method, MethodResponse},
    runtime::BoxFuture,
    topology::{format_member_lock_name, format_members_queue_name},
};
use smol_str::SmolStr;
use std::{
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

/// The minimum time between two reads of the member count.
const COUNT_INTERVAL: Duration = Duration::from_millis(500);

/// The state of the channel that consumes the members queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    Opening,
    Subscribing,
    Counting,
    Idle,
    /// The channel closes as soon as no response is pending.
    ClosePending,
    Closing,
}

#[derive(Clone, Copy)]
enum LockOperation {
    Acquire { index: usize, member_count: usize },
    Release,
}

pub(in crate::engine) struct Membership {
    route: Arc<Route>,
    queue: SmolStr,
    state: State,
    channel: Generation,
    /// The index whose lock this connection holds.
    member_index: Option<usize>,
    /// By partition index. Empty without a `member_index`.
    priorities: Vec<i32>,
    lock_operation: Option<(LockOperation, MethodSequence)>,
    /// A background timer, so that the test broker can become idle.
    count_timer: Option<BoxFuture<'static, ()>>,
}

impl Membership {
    /// Returns `None` if the route has no partitions.
    pub fn new(route: &Arc<Route>) -> Option<Self> {
        route.plan.is_partitioned().then(|| Self {
            route: route.clone(),
            queue: format_members_queue_name(&route.plan.queue),
            state: State::Closed,
            channel: Generation::default(),
            member_index: None,
            priorities: Vec::new(),
            lock_operation: None,
            count_timer: None,
        })
    }

    /// Returns the consumer priority for a partition, or `None` until this instance has an index.
    pub fn get_priority(&self, partition_index: usize) -> Option<i32> {
        self.priorities.get(partition_index).copied()
    }

    /// Whether this instance has neither a channel nor a lock.
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed && self.member_index.is_none() && self.lock_operation.is_none()
    }

    pub fn owns_channel(&self, channel: Generation) -> bool {
        self.state != State::Closed && self.channel == channel
            || self.lock_operation.as_ref().is_some_and(|(_, sequence)| sequence.channel == channel)
    }

    pub fn handle_connection_loss(&mut self) {
        self.state = State::Closed;
        self.member_index = None;
        self.priorities.clear();
        self.lock_operation = None;
    }

    /// Returns the cause if the broker has cancelled the consumer or rejected a method.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Option<AmqpError> {
        if let Some((operation, sequence)) = &mut self.lock_operation
            && event.channel() == Some(sequence.channel)
        {
            let result = sequence.handle_event(event, connection, now)?;
            let operation = *operation;
            self.lock_operation = None;
            return self.handle_lock_result(operation, result, connection, now).err();
        }
        match event {
            Event::Responded {
                response: MethodResponse::QueueDeclared { consumer_count, .. },
                ..
            } => {
                self.handle_member_count(consumer_count as usize, connection, now);
                None
            }
            Event::ChannelClosed { cause, .. } => {
                self.state = State::Closed;
                Some(cause)
            }
            Event::Cancelled { .. } if self.state != State::Closing => {
                self.state = State::ClosePending;
                let text = format!("the broker cancelled the consumer of queue '{}'", self.queue);
                Some(AmqpError { code: AmqpError::NOT_FOUND, text })
            }
            _ => None,
        }
    }

    /// Joins while `is_consuming`, and otherwise leaves. `may_open` is true if the connection is open
    /// and the topology is declared.
    pub fn advance(
        &mut self,
        is_consuming: bool,
        may_open: bool,
        connection: &mut ConnectionManager,
        waker: &Waker,
        now: Instant,
    ) {
        while self.lock_operation.is_none() && !connection.is_awaiting_response(self.channel) {
            let next = self.transition(is_consuming, may_open, connection, waker, now);
            if std::mem::replace(&mut self.state, next) == next {
                break;
            }
        }
    }

    fn transition(
        &mut self,
        is_consuming: bool,
        may_open: bool,
        connection: &mut ConnectionManager,
        waker: &Waker,
        now: Instant,
    ) -> State {
        match self.state {
            State::Closed if !is_consuming => {
                if let Some(index) = self.member_index.take() {
                    self.priorities.clear();
                    self.release_lock(index, connection, now);
                }
                State::Closed
            }
            State::Closed if may_open => {
                self.channel = connection.open_channel(now);
                State::Opening
            }
            State::Closed | State::Closing => State::Closed,
            State::ClosePending => {
                connection.send_method(self.channel, Method::CloseChannel, now);
                State::Closing
            }
            _ if !is_consuming => State::ClosePending,
            State::Opening => {
                let queue = self.queue.clone();
                let consume = Method::Consume { queue, arguments: Headers::new(), auto_ack: true };
                connection.send_method(self.channel, consume, now);
                State::Subscribing
            }
            State::Counting => {
                self.count_timer = None;
                State::Idle
            }
            State::Subscribing | State::Idle => {
                if self.state == State::Idle && !self.poll_count_timer(waker, now) {
                    return State::Idle;
                }
                let passive_declare = Method::DeclareQueuePassive(self.queue.clone());
                connection.send_method(self.channel, passive_declare, now);
                State::Counting
            }
        }
    }

    /// Returns whether the member count must be read again. Index 0 is below every count.
    fn poll_count_timer(&mut self, waker: &Waker, now: Instant) -> bool {
        if self.member_index == Some(0) {
            return false;
        }
        let create_timer = || self.route.runtime.sleep_in_background(now + COUNT_INTERVAL);
        let timer = self.count_timer.get_or_insert_with(create_timer);
        let is_expired = timer.as_mut().poll(&mut Context::from_waker(waker)).is_ready();
        if is_expired {
            self.count_timer = None;
        }
        is_expired
    }

    fn handle_member_count(
        &mut self,
        member_count: usize,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        // RabbitMQ reports 0 if its own query times out.
        if self.member_index.is_none_or(|index| index >= member_count && member_count > 0) {
            let member_count = member_count.max(1);
            self.acquire_lock(member_count - 1, member_count, connection, now);
        }
    }

    fn handle_lock_result(
        &mut self,
        operation: LockOperation,
        result: Result<(), AmqpError>,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Result<(), AmqpError> {
        let LockOperation::Acquire { index, member_count } = operation else { return result };
        match result {
            Ok(()) => {
                let plan = &self.route.plan;
                tracing::info!(
                    queue = plan.label(),
                    index,
                    member_count,
                    "acquired a member index"
                );
                self.priorities = compute_priorities(plan.partition_queues.len(), index);
                if let Some(previous_index) = self.member_index.replace(index) {
                    self.release_lock(previous_index, connection, now);
                }
            }
            // The search goes down to 0. A lock can outlive its member's consumer, so an instance
            // that has no index then searches up from `member_count`.
            Err(AmqpError { code: AmqpError::RESOURCE_LOCKED, .. }) => {
                let next_index = match index {
                    _ if index >= member_count => index + 1,
                    1.. => index - 1,
                    0 if self.member_index.is_none() => member_count,
                    0 => return Ok(()),
                };
                self.acquire_lock(next_index, member_count, connection, now);
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn acquire_lock(
        &mut self,
        index: usize,
        member_count: usize,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        let name = format_member_lock_name(&self.route.plan.queue, index);
        let declare = Method::DeclareQueue(QueueSpec::for_member_lock(name));
        let sequence = MethodSequence::start([declare], connection, now);
        self.lock_operation = Some((LockOperation::Acquire { index, member_count }, sequence));
    }

    fn release_lock(&mut self, index: usize, connection: &mut ConnectionManager, now: Instant) {
        let delete = Method::DeleteQueue(format_member_lock_name(&self.route.plan.queue, index));
        let sequence = MethodSequence::start([delete], connection, now);
        self.lock_operation = Some((LockOperation::Release, sequence));
    }
}
