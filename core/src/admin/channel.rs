//! One channel of the admin connection, which is opened on demand and runs one method at a time.

use super::lease::LeaseShared;
use crate::{
    AdminErrorKind,
    connection::ConnectionManager,
    protocol::{Event, Generation, Method, MethodResponse},
};
use futures_channel::oneshot;
use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) struct TimedResponse {
    pub response: MethodResponse,
    /// The time from sending the method to receiving `response`.
    pub round_trip: Duration,
}

/// A method whose caller awaits the response.
pub(super) struct PendingMethod {
    pub method: Method,
    pub result_sender: oneshot::Sender<Result<TimedResponse, AdminErrorKind>>,
}

impl PendingMethod {
    pub fn complete(self, result: Result<TimedResponse, AdminErrorKind>) {
        // The caller may have timed out or been cancelled.
        let _ = self.result_sender.send(result);
    }
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    /// `channel.open` is in flight, and the method is sent after its response.
    Opening(Generation, PendingMethod),
    Idle(Generation),
    /// The method was sent at the given time.
    AwaitingResponse(Generation, PendingMethod, Instant),
}

#[derive(Default)]
pub(super) struct AdminChannel {
    state: State,
    /// The methods that are not sent yet. Each has a waiting caller, which bounds the length.
    unsent_methods: VecDeque<PendingMethod>,
    /// `None` for the shared channel, which has no deliveries and is reopened after an error.
    lease: Option<Arc<LeaseShared>>,
}

impl AdminChannel {
    /// Creates the channel of `lease`, which takes over `idle_channel` if there is one.
    pub fn for_lease(lease: Arc<LeaseShared>, idle_channel: Option<Generation>) -> Self {
        Self {
            state: idle_channel.map_or(State::Closed, State::Idle),
            unsent_methods: VecDeque::new(),
            lease: Some(lease),
        }
    }

    /// Makes this closed channel use the open channel `generation`.
    pub fn adopt(&mut self, generation: Generation) {
        self.state = State::Idle(generation);
    }

    pub fn generation(&self) -> Option<Generation> {
        match self.state {
            State::Closed => None,
            State::Opening(generation, _)
            | State::Idle(generation)
            | State::AwaitingResponse(generation, ..) => Some(generation),
        }
    }

    pub fn has_method_in_flight(&self) -> bool {
        matches!(self.state, State::Opening(..) | State::AwaitingResponse(..))
    }

    pub fn enqueue(&mut self, pending: PendingMethod) {
        self.unsent_methods.push_back(pending);
    }

    /// Opens the channel or sends the next method, if the state allows it.
    pub fn advance(&mut self, connection: &mut ConnectionManager, now: Instant) {
        // A method must not take effect long after its caller has timed out or been cancelled.
        self.unsent_methods.retain(|pending| !pending.result_sender.is_canceled());
        if !self.has_method_in_flight()
            && connection.get_unblocked_server().is_some()
            && let Some(pending) = self.unsent_methods.pop_front()
        {
            self.state = match self.generation() {
                Some(generation) => {
                    connection.send_method(generation, pending.method.clone(), now);
                    State::AwaitingResponse(generation, pending, now)
                }
                None => State::Opening(connection.open_channel(now), pending),
            };
        }
    }

    /// Handles an `event` of this channel's generation.
    pub fn handle_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Delivered { tag, message, .. } => {
                if let Some(lease) = &self.lease {
                    lease.push_delivery(tag, message);
                }
            }
            Event::Responded { response, .. } => self.handle_response(response, now),
            Event::ChannelClosed { cause, .. } => {
                self.handle_close(&AdminErrorKind::from_channel_close(cause));
            }
            _ => {}
        }
    }

    /// Fails the method in flight with `cause`, and ends the lease. The shared channel keeps its
    /// unsent methods for the channel that replaces it.
    pub fn handle_close(&mut self, cause: &AdminErrorKind) {
        if let Some(lease) = &self.lease {
            lease.mark_closed(cause.clone());
            self.fail_unsent_methods(cause);
        }
        if let State::Opening(_, pending) | State::AwaitingResponse(_, pending, _) =
            mem::take(&mut self.state)
        {
            pending.complete(Err(cause.clone()));
        }
    }

    /// Fails the unsent methods with `cause` and ends the lease, but leaves the channel open.
    pub fn stop_accepting_methods(&mut self, cause: &AdminErrorKind) {
        if let Some(lease) = &self.lease {
            lease.mark_closed(cause.clone());
        }
        self.fail_unsent_methods(cause);
    }

    fn fail_unsent_methods(&mut self, cause: &AdminErrorKind) {
        for pending in self.unsent_methods.drain(..) {
            pending.complete(Err(cause.clone()));
        }
    }

    fn handle_response(&mut self, response: MethodResponse, now: Instant) {
        self.state = match mem::take(&mut self.state) {
            State::Opening(generation, pending) => {
                self.unsent_methods.push_front(pending);
                State::Idle(generation)
            }
            State::AwaitingResponse(generation, pending, sent_at) => {
                let is_close = pending.method == Method::CloseChannel;
                pending.complete(Ok(TimedResponse { response, round_trip: now - sent_at }));
                if is_close { State::Closed } else { State::Idle(generation) }
            }
            state @ (State::Closed | State::Idle(_)) => state,
        };
    }
}
