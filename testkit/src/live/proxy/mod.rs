//! A fault-injecting TCP proxy.

mod connection;
mod relay;

use super::Namespace;
use connection::FaultSettings;
use relay::Relay;
use std::{
    fmt,
    net::SocketAddr,
    ops::Deref,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

/// A TCP proxy on loopback that injects network faults between a client and a broker.
///
/// It dereferences to the [`Faults`] of all current and future connections;
/// [`connection`](Self::connection) selects one. Any thread may use it.
#[doc(alias = "fault injection", alias = "network partition")]
pub struct FaultProxy {
    all_faults: Faults,
    address: SocketAddr,
    url: String,
    thread: Option<JoinHandle<()>>,
}

impl FaultProxy {
    /// Starts a proxy to a namespace's broker.
    pub fn to(namespace: &Namespace) -> Self {
        let mut proxy = Self::to_address(namespace.address());
        proxy.url = namespace.url_via(proxy.address);
        proxy
    }

    /// Starts a proxy to `upstream`. Its [`url`](Self::url) has the default credentials and virtual
    /// host.
    pub fn to_address(upstream: SocketAddr) -> Self {
        let (relay, poll, address) = Relay::bind(upstream).expect("cannot listen on loopback");
        let relay = Arc::new(relay);
        let all_faults = Faults { relay: relay.clone(), target: FaultTarget::All };
        let thread =
            thread::Builder::new().name("fault-proxy".into()).spawn(move || relay.run(poll));
        let url = format!("amqp://guest:guest@{address}/%2f");
        Self {
            all_faults,
            address,
            url,
            thread: Some(thread.expect("cannot start the proxy's thread")),
        }
    }

    /// Returns the AMQP URL that connects through the proxy.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// Returns the address that the proxy listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the number of connections accepted so far, including those reset by
    /// [`refuse`](Faults::refuse).
    pub fn accepted_count(&self) -> usize {
        self.all_faults.relay.accepted_count()
    }

    /// Returns the number of connections that are neither cut nor closed by their client.
    pub fn open_count(&self) -> usize {
        self.all_faults.relay.open_count()
    }

    /// Returns the faults of one connection, numbered from 1 in accept order. The connection need
    /// not exist yet.
    pub fn connection(&self, connection_number: usize) -> Faults {
        assert!(connection_number > 0, "connection_number must be at least 1");
        Faults { relay: self.all_faults.relay.clone(), target: FaultTarget::Nth(connection_number) }
    }
}

impl Deref for FaultProxy {
    type Target = Faults;

    fn deref(&self) -> &Faults {
        &self.all_faults
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.all_faults.relay.close();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Injects the faults of a [`FaultProxy`] into all connections, or into one.
///
/// A fault is active when its method returns. Faults combine, and all except [`cut`](Self::cut)
/// last until [`restore`](Self::restore). Any thread may use it, including a handler's.
#[derive(Clone)]
pub struct Faults {
    relay: Arc<Relay>,
    target: FaultTarget,
}

#[derive(Clone, Copy)]
enum FaultTarget {
    All,
    Nth(usize),
}

impl Faults {
    /// Resets current connections at both ends, and discards buffered bytes. New ones still work.
    pub fn cut(&self) {
        self.relay.cut(self.target);
    }

    /// Forwards nothing in either direction, not even EOF. New connections are accepted but get no
    /// response.
    pub fn silence(&self) {
        self.relay.update_faults(self.target, |faults| faults.is_silenced = true);
    }

    /// Resets new connections as they arrive. For a full outage, [`cut`](Self::cut) afterwards.
    pub fn refuse(&self) {
        self.relay.update_faults(self.target, |faults| faults.is_refused = true);
    }

    /// Buffers what the broker sends, while the client's bytes are still forwarded.
    pub fn hold_replies(&self) {
        self.relay.update_faults(self.target, |faults| faults.are_responses_paused = true);
    }

    /// Delays bytes in each direction, so a round trip grows by twice `delay`.
    pub fn delay(&self, delay: Duration) {
        self.relay.update_faults(self.target, |faults| faults.delay = delay);
    }

    /// Limits each direction to `bytes_per_second` and shrinks the proxy's socket buffers, so that
    /// a client sees partial reads and, once its own send buffer is full, partial writes.
    pub fn throttle(&self, bytes_per_second: u32) {
        assert!(bytes_per_second > 0, "bytes_per_second must be at least 1; use `silence` for 0");
        self.relay
            .update_faults(self.target, |faults| faults.bytes_per_second = Some(bytes_per_second));
    }

    /// Clears every fault. Buffered bytes are then delivered in order, as after a real outage.
    pub fn restore(&self) {
        self.relay.update_faults(self.target, |faults| *faults = FaultSettings::default());
    }
}

impl fmt::Debug for FaultProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultProxy").field("address", &self.address).finish_non_exhaustive()
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
