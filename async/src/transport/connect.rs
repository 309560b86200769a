//! Opens a lapin connection over a [`Stream`].

use super::stream::Stream;
use crate::runtime::TokioRuntime;
use async_rs::{traits::Reactor, util::RuntimeParts};
use futures_util::task::AtomicWaker;
use lapin::{
    Connection, ConnectionProperties,
    tcp::AsyncTcpStream,
    uri::{AMQPQueryString, AMQPUri},
};
use rabbitkit_core::{
    ConnectionError,
    driver::{Endpoint, FrameFilter},
};
use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

/// Shuts down a connection's socket when dropped, which ends every wait inside lapin.
pub(super) struct SocketShutdownHandle(std::net::TcpStream);

impl Drop for SocketShutdownHandle {
    fn drop(&mut self) {
        // This fails only if the socket is disconnected already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Connects and completes the handshake. Dropping the future cancels the attempt.
pub(super) async fn open_connection(
    endpoint: Endpoint,
    create_filter: impl FnOnce() -> Result<FrameFilter, ConnectionError> + Send + 'static,
) -> Result<(SocketShutdownHandle, Connection), ConnectionError> {
    let mut filter = tokio::task::spawn_blocking(create_filter).await.map_err(convert_error)??;
    let connected = connect_socket(&endpoint).await.map_err(convert_error);
    let (shutdown_handle, socket) =
        connected.inspect_err(|cause| filter.report_disconnected(cause.clone()))?;
    let refresher = filter.take_refresher();
    let reader_waker = Arc::new(AtomicWaker::new());
    let stream = Mutex::new(Some(Stream::new(filter, socket, reader_waker.clone())));
    let take_stream = async move |_, _| {
        let stream = stream.lock().ok().and_then(|mut stream| stream.take());
        Ok(AsyncTcpStream::Plain(stream.ok_or(io::Error::from(ErrorKind::NotConnected))?))
    };
    let query = AMQPQueryString { heartbeat: Some(endpoint.heartbeat), ..Default::default() };
    let uri = AMQPUri { vhost: endpoint.vhost, query, ..AMQPUri::default() };
    let tokio = async_rs::Tokio::current();
    let runtime = async_rs::Runtime::new(RuntimeParts::new(tokio.clone(), StreamReactor(tokio)));
    let connection =
        Connection::connector(uri, runtime, take_stream, ConnectionProperties::default())
            .await
            .map_err(convert_error)?;
    if let Some(refresher) = refresher {
        let runtime = Arc::new(TokioRuntime(tokio::runtime::Handle::current()));
        let spawn_blocking = |fetch| drop(tokio::task::spawn_blocking(fetch));
        tokio::spawn(refresher.run(runtime, spawn_blocking, move || reader_waker.wake()));
    }
    Ok((shutdown_handle, connection))
}

fn convert_error(error: impl std::error::Error) -> ConnectionError {
    ConnectionError::Network(error.to_string())
}

/// Tries each address of `endpoint` in turn.
async fn connect_socket(endpoint: &Endpoint) -> io::Result<(SocketShutdownHandle, TcpStream)> {
    let addresses: Vec<_> = lookup_host((endpoint.host.as_str(), endpoint.port)).await?.collect();
    let mut socket = Err(ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        if socket.is_err() {
            let duration = endpoint.timeout_per_address(addresses.len());
            let attempt = timeout(duration, TcpStream::connect(address));
            socket = attempt.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        }
    }
    let socket = socket?.into_std()?;
    socket.set_nodelay(true)?;
    Ok((SocketShutdownHandle(socket.try_clone()?), TcpStream::from_std(socket)?))
}

/// tokio's reactor with [`Stream`] as its stream type, since lapin accepts only that type.
#[derive(Clone, Debug)]
struct StreamReactor(async_rs::Tokio);

impl Reactor for StreamReactor {
    type TcpStream = Stream;
    type Sleep = <async_rs::Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl futures_lite::AsyncRead + futures_lite::AsyncWrite + Send + Unpin + 'static>
    {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(
        &self,
        period: Duration,
    ) -> impl futures_lite::Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Stream>> + Send + 'static {
        std::future::ready(Err(ErrorKind::Unsupported.into()))
    }
}
