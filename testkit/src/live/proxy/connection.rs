//! Forwards the bytes of one connection, subject to its faults.

use super::relay::SHARED_TOKEN;
use mio::{Interest, Registry, net::TcpStream};
use socket2::SockRef;
use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr},
    time::{Duration, Instant},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_SIZE: usize = 64 * 1024;
/// The proxy stops reading once one direction buffers this much, which applies backpressure.
const MAX_BUFFERED_BYTES: usize = 1024 * 1024;
/// A smaller buffer is far below the loopback segment size, and TCP then progresses only when a
/// timer fires.
const THROTTLED_SOCKET_BUFFER: usize = 128 * 1024;
const RESTORED_SOCKET_BUFFER: usize = 1024 * 1024;

/// The active faults of a connection.
#[derive(Clone, Copy, Default)]
pub(super) struct FaultSettings {
    pub is_refused: bool,
    pub is_silenced: bool,
    pub are_responses_paused: bool,
    pub delay: Duration,
    /// The throttled rate, or `None` if unlimited.
    pub bytes_per_second: Option<u32>,
}

/// A client's connection to the proxy, and the matching connection to the broker.
pub(super) struct ProxiedConnection {
    client: TcpStream,
    /// Not opened while `is_silenced` is set, so that the broker does not see the client.
    broker: Option<TcpStream>,
    client_to_broker: ForwardBuffer,
    broker_to_client: ForwardBuffer,
    is_throttled: bool,
}

impl ProxiedConnection {
    pub(super) fn new(mut client: TcpStream, registry: &Registry) -> io::Result<Self> {
        register_socket(&mut client, registry)?;
        Ok(Self {
            client,
            broker: None,
            client_to_broker: ForwardBuffer::default(),
            broker_to_client: ForwardBuffer::default(),
            is_throttled: false,
        })
    }

    pub(super) fn is_client_connected(&self) -> bool {
        !self.client_to_broker.has_read_eof
    }

    pub(super) fn is_finished(&self) -> bool {
        let is_closed_before_connect = self.broker.is_none() && self.client_to_broker.has_read_eof;
        is_closed_before_connect
            || (self.client_to_broker.has_forwarded_eof && self.broker_to_client.has_forwarded_eof)
    }

    pub(super) fn reset(self) {
        for socket in self.broker.iter().chain([&self.client]) {
            // Closing with `SO_LINGER` of 0 sends a TCP reset. Fails if the peer has closed.
            let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
        }
    }

    /// Performs one read and one write in each direction, and returns when to call it again. Fails
    /// if the broker is unreachable.
    pub(super) fn forward(
        &mut self,
        faults: &FaultSettings,
        upstream: SocketAddr,
        registry: &Registry,
    ) -> io::Result<Option<Instant>> {
        if self.is_throttled != faults.bytes_per_second.is_some() {
            self.is_throttled = !self.is_throttled;
            let size =
                if self.is_throttled { THROTTLED_SOCKET_BUFFER } else { RESTORED_SOCKET_BUFFER };
            let client = SockRef::from(&self.client);
            client.set_recv_buffer_size(size).and(client.set_send_buffer_size(size))?;
        }
        if self.broker.is_none() && !faults.is_silenced {
            let broker = std::net::TcpStream::connect_timeout(&upstream, CONNECT_TIMEOUT)?;
            broker.set_nonblocking(true)?;
            register_socket(self.broker.insert(TcpStream::from_std(broker)), registry)?;
        }

        let mut deadlines = [self.client_to_broker.read(&self.client, faults), None, None, None];
        if let Some(broker) = &self.broker {
            deadlines[1] = self.broker_to_client.read(broker, faults);
            if !faults.is_silenced {
                deadlines[2] = self.client_to_broker.write(broker, faults.delay);
            }
            if !faults.is_silenced && !faults.are_responses_paused {
                deadlines[3] = self.broker_to_client.write(&self.client, faults.delay);
            }
        }
        Ok(deadlines.into_iter().flatten().min())
    }
}

fn register_socket(socket: &mut TcpStream, registry: &Registry) -> io::Result<()> {
    socket.set_nodelay(true)?;
    registry.register(socket, SHARED_TOKEN, Interest::READABLE | Interest::WRITABLE)
}

/// The bytes in transit in one direction.
///
/// `read` and `write` return when to call them again. Readiness is edge-triggered, so that is the
/// current time whenever they made progress.
#[derive(Default)]
struct ForwardBuffer {
    chunks: VecDeque<(Instant, Vec<u8>)>,
    buffered_bytes: usize,
    next_read_at: Option<Instant>,
    has_read_eof: bool,
    has_forwarded_eof: bool,
}

impl ForwardBuffer {
    fn read(&mut self, mut source: &TcpStream, faults: &FaultSettings) -> Option<Instant> {
        let now = Instant::now();
        if self.has_read_eof || self.buffered_bytes >= MAX_BUFFERED_BYTES {
            return None;
        }
        if faults.bytes_per_second.is_some()
            && self.next_read_at.is_some_and(|deadline| deadline > now)
        {
            return self.next_read_at;
        }
        let size = faults.bytes_per_second.map_or(READ_SIZE, |bytes_per_second| {
            (bytes_per_second as usize / 100).clamp(1, READ_SIZE)
        });
        let mut buffer = [0; READ_SIZE];
        match source.read(&mut buffer[..size]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => self.has_read_eof = true,
            Ok(byte_count) => {
                self.chunks.push_back((now, buffer[..byte_count].to_vec()));
                self.buffered_bytes += byte_count;
                self.next_read_at = faults.bytes_per_second.map(|bytes_per_second| {
                    now + Duration::from_secs(byte_count as u64) / bytes_per_second
                });
            }
        }
        Some(now)
    }

    fn write(&mut self, mut sink: &TcpStream, delay: Duration) -> Option<Instant> {
        let now = Instant::now();
        let Some((received_at, chunk)) = self.chunks.front_mut() else {
            if self.has_read_eof && !self.has_forwarded_eof {
                self.has_forwarded_eof = true;
                let _ = sink.shutdown(Shutdown::Write);
            }
            return None;
        };
        if *received_at + delay > now {
            return Some(*received_at + delay);
        }
        let byte_count = match sink.write(chunk) {
            Ok(byte_count) => byte_count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            // The receiver has closed. The other direction detects that and forwards the EOF.
            Err(_) => chunk.len(),
        };
        chunk.drain(..byte_count);
        self.buffered_bytes -= byte_count;
        if chunk.is_empty() {
            self.chunks.pop_front();
        }
        Some(now)
    }
}
