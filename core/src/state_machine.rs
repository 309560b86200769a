//! The calling convention of the sans-IO state machines, and the loop that applies it.

use crate::{
    protocol::{Command, Event, Transport},
    runtime::Runtime,
};
use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

/// The longest interval between two polls of an idle state machine. Each poll updates the liveness
/// timestamp in its [`Status`](crate::Status).
pub const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A sans-IO state machine that owns one connection: events and the time go in, commands and the
/// next deadline come out.
///
/// After any events, and whenever the waker fires or the deadline passes, call
/// [`advance`](Self::advance) and then execute every command. [`Driver`] does that.
pub trait StateMachine {
    /// Processes one `event` from the transport.
    fn handle_event(&mut self, event: Event, now: Instant);

    /// Processes commands from other threads, fires expired timers and queues transport commands.
    /// Registers `waker` for the next command from another thread.
    fn advance(&mut self, waker: &Waker, now: Instant);

    /// Returns the next command for the transport to execute.
    fn poll_command(&mut self) -> Option<Command>;

    /// Returns the deadline for the next [`advance`](Self::advance), if a timer is running.
    fn poll_timeout(&self) -> Option<Instant>;

    /// Returns whether the state machine has reached its terminal state.
    fn is_finished(&self) -> bool;
}

/// Connects a [`StateMachine`] to a [`Transport`]. The caller implements only the waiting between
/// calls to [`poll_once`](Self::poll_once).
pub struct Driver<M, T> {
    /// The sans-IO state machine.
    pub machine: M,
    /// The transport that executes its commands.
    pub transport: T,
    runtime: Arc<dyn Runtime>,
    events: VecDeque<Event>,
}

impl<M: StateMachine, T: Transport> Driver<M, T> {
    /// Creates a driver that reads the time from `runtime`.
    pub fn new(machine: M, transport: T, runtime: Arc<dyn Runtime>) -> Self {
        Self { machine, transport, runtime, events: VecDeque::new() }
    }

    /// Processes pending events, timers and commands. Returns the next deadline; call again at that
    /// deadline or when the waker of `cx` is woken.
    pub fn poll_once(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        loop {
            self.transport.poll_events(cx, &mut self.events);
            let now = self.runtime.now();
            for event in self.events.drain(..) {
                self.machine.handle_event(event, now);
            }
            self.machine.advance(cx.waker(), now);
            if !self.execute_commands() {
                return self.machine.poll_timeout();
            }
        }
    }

    /// Executes the pending commands. Returns whether the transport may already have a response to
    /// one of them.
    pub fn execute_commands(&mut self) -> bool {
        let mut may_have_response = false;
        while let Some(command) = self.machine.poll_command() {
            may_have_response |= !matches!(
                command,
                Command::Settle { .. } | Command::LimitBytes { .. } | Command::Publish { .. }
            );
            self.transport.execute(command);
        }
        may_have_response
    }
}
