//! A single-threaded, non-blocking HTTP server. The HTTP server crates that need no async runtime
//! use a thread per connection, which lets idle clients exhaust the process's resources.

mod connection;
mod event_loop;

use crate::Probes;
use event_loop::EventLoop;
use mio::{Interest, Poll, Token, Waker, net::TcpListener};
use std::{
    fmt, io,
    net::{self, SocketAddr, ToSocketAddrs},
    thread::{self, JoinHandle},
};

const LISTENER_TOKEN: Token = Token(0);
const STOP_TOKEN: Token = Token(1);

/// Serves `/livez`, `/readyz`, `/healthz` and `/metrics` on a dedicated thread, until it is
/// dropped. Any thread may own it.
///
/// Each connection is limited to one request of 8 KiB, and 5 s in total. Beyond 256 connections, a
/// new one evicts the oldest. The server supports neither TLS nor authentication.
#[doc(alias = "liveness", alias = "readiness", alias = "health check", alias = "Kubernetes")]
#[derive(Debug)]
#[must_use = "dropping the server stops it"]
pub struct ProbeServer {
    address: SocketAddr,
    stop_waker: Waker,
    thread: Option<JoinHandle<()>>,
}

/// The probe server could not start.
///
/// `Debug` prints the same text as `Display`, because an error returned from `main` is printed with
/// `Debug`.
#[derive(thiserror::Error)]
#[error(
    "cannot serve probes{}: {cause}",
    address.map(|address| format!(" on {address}")).unwrap_or_default()
)]
#[non_exhaustive]
pub struct BindError {
    /// The socket address, or `None` if it could not be resolved.
    pub address: Option<SocketAddr>,
    /// The operating system's error.
    pub cause: io::Error,
}

impl fmt::Debug for BindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Lets `?` work in a `main` that returns rabbitkit's error.
impl From<BindError> for rabbitkit_core::Error {
    fn from(error: BindError) -> Self {
        Self::System(error.to_string())
    }
}

impl From<BindError> for io::Error {
    fn from(error: BindError) -> Self {
        Self::new(error.cause.kind(), error)
    }
}

impl ProbeServer {
    /// Listens on `address`. `probes` is a `Status`, or [`Probes`] with custom liveness timeouts.
    ///
    /// # Errors
    /// Fails if `address` does not resolve, is in use or may not be bound.
    pub fn bind(address: impl ToSocketAddrs, probes: impl Into<Probes>) -> Result<Self, BindError> {
        let addresses = address.to_socket_addrs();
        let addresses: Vec<_> =
            addresses.map_err(|cause| BindError { address: None, cause })?.collect();
        Self::start(&addresses, probes.into())
            .map_err(|cause| BindError { address: addresses.last().copied(), cause })
    }

    /// Returns the bound address, which has the assigned port if port 0 was requested.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn start(addresses: &[SocketAddr], probes: Probes) -> io::Result<Self> {
        let listener = net::TcpListener::bind(addresses)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let poll = Poll::new()?;
        let mut listener = TcpListener::from_std(listener);
        poll.registry().register(&mut listener, LISTENER_TOKEN, Interest::READABLE)?;
        let stop_waker = Waker::new(poll.registry(), STOP_TOKEN)?;
        let thread = thread::Builder::new().name("rabbitkit-probes".into()).spawn(move || {
            if let Err(error) = EventLoop::new(listener, poll, probes).run() {
                tracing::error!(%error, "the probe server has failed");
            }
        })?;
        Ok(Self { address, stop_waker, thread: Some(thread) })
    }
}

/// Joins the thread, so the port is released when `drop` returns.
impl Drop for ProbeServer {
    fn drop(&mut self) {
        if self.stop_waker.wake().is_ok()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}
