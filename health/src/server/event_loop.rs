//! The server's event loop: accepts connections, dispatches readiness events and enforces timeouts.

use super::{LISTENER_TOKEN, STOP_TOKEN, connection::HttpConnection};
use crate::Probes;
use mio::{Events, Interest, Poll, Token, net::TcpListener};
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    time::{Duration, Instant},
};

/// Well below the usual limit of 1,024 file descriptors, which the application shares.
const MAX_CONNECTION_COUNT: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// Limits the accepts per iteration, so that a burst cannot evict a connection before its first
/// read.
const ACCEPT_BATCH_SIZE: usize = MAX_CONNECTION_COUNT / 8;
/// The delay after `accept` fails, for example because the process is out of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) struct EventLoop {
    listener: TcpListener,
    poll: Poll,
    probes: Probes,
    /// Each connection and its deadline. Tokens only increase, so the first entry is the oldest.
    connections: BTreeMap<Token, (HttpConnection, Instant)>,
    last_token: Token,
}

impl EventLoop {
    pub fn new(listener: TcpListener, poll: Poll, probes: Probes) -> Self {
        Self {
            listener,
            poll,
            probes,
            connections: BTreeMap::new(),
            last_token: LISTENER_TOKEN.max(STOP_TOKEN),
        }
    }

    /// Runs until an event with `STOP_TOKEN` arrives.
    pub fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(MAX_CONNECTION_COUNT + 2);
        loop {
            let accept_delay = self.accept_connections();
            let now = Instant::now();
            self.connections.retain(|_, (_, deadline)| now < *deadline);
            let expiry_delay =
                self.connections.values().next().map(|(_, deadline)| *deadline - now);
            match self.poll.poll(&mut events, accept_delay.into_iter().chain(expiry_delay).min()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for token in events.iter().map(|event| event.token()) {
                if token == STOP_TOKEN {
                    return Ok(());
                }
                let connection = self.connections.get_mut(&token);
                if connection.is_some_and(|(connection, _)| {
                    connection.handle_readiness(&self.probes).is_break()
                }) {
                    self.connections.remove(&token);
                }
            }
        }
    }

    /// Returns the delay before the next call if connections may still be pending. The listener is
    /// edge-triggered, so it does not report them again.
    fn accept_connections(&mut self) -> Option<Duration> {
        for _ in 0..ACCEPT_BATCH_SIZE {
            let mut stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(_) => {
                    self.connections.pop_first();
                    return Some(ACCEPT_RETRY_DELAY);
                }
            };
            if self.connections.len() >= MAX_CONNECTION_COUNT {
                self.connections.pop_first();
            }
            self.last_token.0 += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            if self.poll.registry().register(&mut stream, self.last_token, interest).is_ok() {
                self.connections.insert(
                    self.last_token,
                    (HttpConnection::new(stream), Instant::now() + CONNECTION_TIMEOUT),
                );
            }
        }
        Some(Duration::ZERO)
    }
}
