//! The proxy's event loop and shared state.

use super::{
    FaultTarget,
    connection::{FaultSettings, ProxiedConnection},
};
use mio::{Events, Interest, Poll, Registry, Token, Waker, net::TcpListener};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    time::Instant,
};

/// Every wake-up processes every connection, so all sockets can share one token.
pub(super) const SHARED_TOKEN: Token = Token(0);

/// The proxy's sockets. Bytes are forwarded only while `state` is locked, so a fault takes effect
/// immediately.
pub(super) struct Relay {
    upstream: SocketAddr,
    waker: Waker,
    state: Mutex<RelayState>,
}

#[derive(Default)]
struct RelayState {
    /// `None` once the proxy is closed.
    listener: Option<TcpListener>,
    accepted_count: usize,
    connections: BTreeMap<usize, ProxiedConnection>,
    default_faults: FaultSettings,
    faults_by_connection: BTreeMap<usize, FaultSettings>,
}

impl Relay {
    pub(super) fn bind(upstream: SocketAddr) -> io::Result<(Self, Poll, SocketAddr)> {
        let poll = Poll::new()?;
        let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        poll.registry().register(&mut listener, SHARED_TOKEN, Interest::READABLE)?;
        let address = listener.local_addr()?;
        let waker = Waker::new(poll.registry(), Token(1))?;
        let state = Mutex::new(RelayState { listener: Some(listener), ..RelayState::default() });
        Ok((Self { upstream, waker, state }, poll, address))
    }

    pub(super) fn run(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(64);
        loop {
            let mut state = self.state.lock();
            if state.listener.is_none() {
                return;
            }
            state.accept_connections(poll.registry());
            let wake_at = state.forward(self.upstream, poll.registry());
            drop(state);
            let timeout =
                wake_at.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if let Err(error) = poll.poll(&mut events, timeout) {
                assert_eq!(
                    error.kind(),
                    ErrorKind::Interrupted,
                    "the proxy's poll failed: {error}"
                );
            }
        }
    }

    pub(super) fn accepted_count(&self) -> usize {
        self.state.lock().accepted_count
    }

    pub(super) fn open_count(&self) -> usize {
        self.state
            .lock()
            .connections
            .values()
            .filter(|connection| connection.is_client_connected())
            .count()
    }

    pub(super) fn update_faults(&self, target: FaultTarget, update: impl Fn(&mut FaultSettings)) {
        let RelayState { default_faults, faults_by_connection, .. } = &mut *self.state.lock();
        match target {
            FaultTarget::All => {
                faults_by_connection.values_mut().chain([default_faults]).for_each(update)
            }
            FaultTarget::Nth(connection_number) => {
                update(faults_by_connection.entry(connection_number).or_insert(*default_faults))
            }
        }
        self.wake();
    }

    pub(super) fn cut(&self, target: FaultTarget) {
        let connections = &mut self.state.lock().connections;
        match target {
            FaultTarget::All => {
                std::mem::take(connections).into_values().for_each(ProxiedConnection::reset)
            }
            FaultTarget::Nth(connection_number) => {
                if let Some(connection) = connections.remove(&connection_number) {
                    connection.reset();
                }
            }
        }
    }

    pub(super) fn close(&self) {
        self.state.lock().listener = None;
        self.cut(FaultTarget::All);
        self.wake();
    }

    fn wake(&self) {
        // Fails only if the proxy's thread has already exited.
        let _ = self.waker.wake();
    }
}

impl RelayState {
    fn get_faults(&self, connection_number: usize) -> &FaultSettings {
        self.faults_by_connection.get(&connection_number).unwrap_or(&self.default_faults)
    }

    fn accept_connections(&mut self, registry: &Registry) {
        while let Some(listener) = &self.listener {
            let client = match listener.accept() {
                Ok((client, _)) => client,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(_) => return,
            };
            self.accepted_count += 1;
            let Ok(connection) = ProxiedConnection::new(client, registry) else { continue };
            if self.get_faults(self.accepted_count).is_refused {
                connection.reset();
            } else {
                self.connections.insert(self.accepted_count, connection);
            }
        }
    }

    /// Forwards pending bytes, and returns when to call it again if no socket becomes ready first.
    fn forward(&mut self, upstream: SocketAddr, registry: &Registry) -> Option<Instant> {
        let mut wake_at = None;
        for (connection_number, mut connection) in std::mem::take(&mut self.connections) {
            let faults = self.get_faults(connection_number);
            match connection.forward(faults, upstream, registry) {
                Err(_) => connection.reset(),
                Ok(_) if connection.is_finished() => {}
                Ok(deadline) => {
                    wake_at = wake_at.into_iter().chain(deadline).min();
                    self.connections.insert(connection_number, connection);
                }
            }
        }
        wake_at
    }
}
