//! The simulated network between the engines and the node.

use super::{Process, Simulation, byte_limit::ByteLimiter, chaos::Chaos};
use crate::model::{ClientId, Model};
use rabbitkit_core::driver::{Command, Event, Transport};
use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

pub(crate) struct Network {
    pub node: Model,
    pub chaos: Option<Chaos>,
    sockets: Vec<SocketState>,
}

/// One client's socket. Without chaos there is no latency, so `outbound` and `inbound` stay empty.
struct SocketState {
    client_id: ClientId,
    process: Option<Arc<Process>>,
    is_aborted: bool,
    waker: Option<Waker>,
    outbound: DelayLine<Command>,
    inbound: DelayLine<Event>,
}

/// In-flight items with their arrival times. Items arrive in FIFO order.
struct DelayLine<T>(VecDeque<(Duration, T)>);

impl<T> DelayLine<T> {
    fn next_arrival(&self) -> Option<Duration> {
        self.0.front().map(|&(at, _)| at)
    }

    fn has_arrived(&self, now: Duration) -> bool {
        self.next_arrival().is_some_and(|at| at <= now)
    }

    fn pop_arrived(&mut self, now: Duration) -> Option<T> {
        self.has_arrived(now).then(|| self.0.pop_front())?.map(|(_, item)| item)
    }
}

impl Network {
    pub(super) fn new(node: Model) -> Self {
        Self { node, chaos: None, sockets: Vec::new() }
    }

    /// Closes the sockets of killed processes. Commands that they have sent still arrive.
    pub(super) fn abort_killed_sockets(&mut self) {
        for index in 0..self.sockets.len() {
            if self.sockets[index].process.as_deref().is_some_and(Process::is_killed) {
                self.send_command(index, Command::Abort);
                self.sockets[index].is_aborted = true;
            }
        }
    }

    fn send_command(&mut self, socket_index: usize, command: Command) {
        let socket = &mut self.sockets[socket_index];
        match &mut self.chaos {
            _ if socket.is_aborted => {}
            Some(chaos) => {
                socket.outbound.0.push_back((self.node.now() + chaos.sample_latency(), command))
            }
            None => self.node.execute(socket.client_id, command),
        }
    }

    /// Returns the next time at which an in-flight item arrives or a chaos fault ends.
    pub(super) fn next_arrival(&self) -> Option<Duration> {
        let chaos = self.chaos.as_ref()?;
        let sockets = self.sockets.iter();
        // An event that has already arrived has woken its engine, unless the engine has finished.
        let next_inbound_arrival =
            |socket: &SocketState| socket.inbound.next_arrival().filter(|at| *at > self.node.now());
        let arrivals = sockets
            .flat_map(|socket| [socket.outbound.next_arrival(), next_inbound_arrival(socket)]);
        arrivals.chain([chaos.next_recovery_at()]).flatten().min()
    }

    /// Executes the commands that have arrived at the node, and wakes each client with an event.
    pub(super) fn deliver_arrivals(&mut self) {
        let now = self.node.now();
        if let Some(chaos) = &mut self.chaos {
            chaos.clear_expired_faults(&mut self.node);
            for socket in &mut self.sockets {
                while let Some(command) = socket.outbound.pop_arrived(now) {
                    chaos.count_command(&mut self.node);
                    self.node.execute(socket.client_id, command);
                }
            }
            let mut events = VecDeque::new();
            for socket in &mut self.sockets {
                self.node.take_events(socket.client_id, &mut events);
                socket
                    .inbound
                    .0
                    .extend(events.drain(..).map(|event| (now + chaos.sample_latency(), event)));
            }
        }
        for socket in &self.sockets {
            if (self.node.has_events(socket.client_id) || socket.inbound.has_arrived(now))
                && let Some(waker) = &socket.waker
            {
                waker.wake_by_ref();
            }
        }
    }
}

/// Connects one engine to the simulated network.
pub(crate) struct SimulatedTransport {
    simulation: Arc<Simulation>,
    socket_index: usize,
    byte_limiter: ByteLimiter,
}

impl SimulatedTransport {
    pub fn new(simulation: Arc<Simulation>) -> Self {
        let mut network = simulation.network.lock();
        let client_id = network.node.add_client();
        let socket_index = network.sockets.len();
        let outbound = DelayLine(VecDeque::new());
        let inbound = DelayLine(VecDeque::new());
        let process = Process::get_current();
        network.sockets.push(SocketState {
            client_id,
            process,
            is_aborted: false,
            waker: None,
            outbound,
            inbound,
        });
        drop(network);
        Self { simulation, socket_index, byte_limiter: ByteLimiter::default() }
    }
}

impl Transport for SimulatedTransport {
    fn execute(&mut self, command: Command) {
        self.byte_limiter.observe_command(&command);
        let mut network = self.simulation.network.lock();
        network.send_command(self.socket_index, command);
        network.deliver_arrivals();
    }

    fn poll_events(&mut self, cx: &mut Context<'_>, events: &mut VecDeque<Event>) {
        let Network { node, sockets, .. } = &mut *self.simulation.network.lock();
        let socket = &mut sockets[self.socket_index];
        socket.waker.get_or_insert_with(|| cx.waker().clone());
        let first_new_index = events.len();
        events.extend(std::iter::from_fn(|| socket.inbound.pop_arrived(node.now())));
        node.take_events(socket.client_id, events);
        for event in events.range_mut(first_new_index..) {
            self.byte_limiter.filter_event(event);
        }
    }
}

impl Drop for SimulatedTransport {
    fn drop(&mut self) {
        self.simulation.network.lock().sockets[self.socket_index].waker = None;
        self.execute(Command::Abort);
    }
}
