//! Opens a connection on a short-lived thread, so that the owner thread does not block on it.

use super::{stream::Stream, watchdog::SocketShutdownHandle};
use crate::runtime::{ThreadRuntime, spawn_detached};
use amiquip::{Auth, Connection, ConnectionOptions, ConnectionTuning};
use crossbeam_channel::{Receiver, Sender, TryRecvError};
use mio::{Ready, Registration};
use rabbitkit_core::{
    ConnectionError,
    driver::{Endpoint, FrameFilter, Runtime},
};
use std::{
    io,
    net::{TcpStream, ToSocketAddrs},
    sync::Arc,
};

/// The frames that each channel can queue for amiquip's I/O thread, which are allocated up front.
const CHANNEL_QUEUE_CAPACITY: usize = 512;

type ConnectResult = Result<Connection, ConnectionError>;

/// The owner's end of a connect thread.
pub(super) struct PendingConnection(Receiver<ConnectResult>);

/// Wakes the owner after its sender has dropped, so that a panic or a failed spawn wakes it too.
struct ResultSender<F: Fn()> {
    sender: Sender<ConnectResult>,
    _wake_on_drop: WakeOnDrop<F>,
}

struct WakeOnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for WakeOnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl<F: Fn()> ResultSender<F> {
    fn send(self, result: ConnectResult) {
        // The receiver is gone if the owner has aborted the attempt.
        let _ = self.sender.send(result);
    }
}

impl PendingConnection {
    /// Runs `connect` on a new thread, and calls `wake_owner` when that thread ends.
    pub fn spawn(
        connect: impl FnOnce() -> ConnectResult + Send + 'static,
        wake_owner: impl Fn() + Send + 'static,
    ) -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let sender = ResultSender { sender, _wake_on_drop: WakeOnDrop(wake_owner) };
        spawn_detached("rabbitkit-connect", move || sender.send(connect()));
        Self(receiver)
    }

    /// Returns the result, or `None` while the thread is still connecting.
    pub fn try_receive(&self) -> Option<ConnectResult> {
        match self.0.try_recv() {
            Ok(result) => Some(result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => {
                let text = "the connect thread panicked, or could not be started";
                Some(Err(ConnectionError::Network(text.into())))
            }
        }
    }
}

/// Blocks until the handshake is complete, or `shutdown_handle` shuts down the socket.
pub(super) fn open_connection(
    endpoint: &Endpoint,
    mut filter: FrameFilter,
    shutdown_handle: &SocketShutdownHandle,
) -> ConnectResult {
    let refresher = filter.take_refresher();
    let (wakeup, readiness) = Registration::new2();
    let socket = connect_socket(endpoint, shutdown_handle);
    let stream = Stream::new(filter, socket, wakeup)?;
    let options = ConnectionOptions::<Auth>::default()
        .virtual_host(&endpoint.vhost)
        .heartbeat(endpoint.heartbeat);
    // The prefetch and the publish window bound the queued frames, so amiquip's I/O thread needs no
    // high-water mark.
    let tuning = ConnectionTuning::default()
        .mem_channel_bound(CHANNEL_QUEUE_CAPACITY)
        .buffered_writes_high_water(usize::MAX);
    let connection = Connection::insecure_open_stream(stream, options, tuning)
        .map_err(|error| ConnectionError::Network(error.to_string()))?;
    if let Some(refresher) = refresher {
        let runtime = Arc::new(ThreadRuntime::default());
        let spawn_blocking = |fetch| spawn_detached("rabbitkit-fetch-credentials", fetch);
        // `set_readiness` fails only once amiquip's I/O thread has ended.
        let wake_reader = move || drop(readiness.set_readiness(Ready::readable()));
        let task = refresher.run(runtime.clone(), spawn_blocking, wake_reader);
        runtime.spawn("rabbitkit-credentials", Box::pin(task));
    }
    Ok(connection)
}

/// Tries each address of `endpoint` in turn, and returns a non-blocking socket.
fn connect_socket(
    endpoint: &Endpoint,
    shutdown_handle: &SocketShutdownHandle,
) -> io::Result<TcpStream> {
    let addresses: Vec<_> = (endpoint.host.as_str(), endpoint.port).to_socket_addrs()?.collect();
    let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        let timeout = endpoint.timeout_per_address(addresses.len());
        socket = socket.or_else(|_| TcpStream::connect_timeout(address, timeout));
    }
    let socket = socket?;
    socket.set_nodelay(true)?;
    shutdown_handle.attach(&socket)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn panic_on_the_connect_thread_wakes_the_owner_with_an_error() {
        let (wake_sender, wake_receiver) = crossbeam_channel::bounded(1);
        let pending = PendingConnection::spawn(
            || panic!("the credentials callback panicked"),
            move || wake_sender.send(()).unwrap(),
        );
        wake_receiver.recv_timeout(Duration::from_secs(60)).unwrap();
        assert!(matches!(pending.try_receive(), Some(Err(ConnectionError::Network(_)))));
    }
}
