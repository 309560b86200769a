//! Buffers the bytes between a client library and its socket, and splits them into frames.

use super::{
    CredentialRefresher, FilterHandle, FilterHooks, FilterOptions,
    byte_limit::ByteLimiter,
    delivery_encoder::DeliveryEncoder,
    delivery_merger::DeliveryMerger,
    frame::{self, Frame, HEARTBEAT, METHOD, RETAINED_CAPACITY},
    handle::ControlEvent,
    handshake::Handshake,
    inbound,
    method_id::CONNECTION_CLOSE_OK,
    outbound,
    state::FilterState,
    tls::TlsLayer,
    write_verifier::WriteVerifier,
};
use crate::{AmqpError, Config, ConnectionError, protocol::CredentialsStatus};
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind, Read, Write},
    mem,
    time::{Duration, Instant},
};

const READ_SIZE: usize = 64 << 10;
/// The size of the read after a frame of a large body, since another probably follows.
const PEEK_SIZE: usize = 1 << 10;
/// The most bytes accepted from the library in one write, which bounds the outbound buffer.
const MAX_WRITE_SIZE: usize = 256 << 10;
/// The size of `AMQP\0\0\x09\x01`, which precedes the frames.
const PROTOCOL_HEADER_SIZE: usize = 8;
/// The minimum time between synthetic heartbeats, far below the shortest heartbeat timeout (2 s).
const SYNTHETIC_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// Filters the AMQP frames between a client library and a non-blocking socket, above TLS.
///
/// It owns no socket: the driver's stream passes one to each call, and `WouldBlock` is returned
/// only when that socket returned it. Dropping the filter reports the end of the connection.
///
/// Any `Read + Write` serves as the socket:
///
/// ```
/// use rabbitkit_core::{Config, driver::*};
/// use std::{collections::VecDeque, time::Instant};
///
/// struct Hooks;
///
/// impl FilterHooks for Hooks {
///     fn now(&self) -> Instant {
///         Instant::now()
///     }
/// }
///
/// let handle = FilterHandle::new(Generation::default());
/// let create_filter = FrameFilter::prepare(&Config::default(), 0, Default::default(), &handle);
/// let mut filter = create_filter().unwrap();
///
/// let mut socket = VecDeque::new();
/// assert_eq!(filter.write(&mut socket, b"AMQP\0\0\x09\x01", &mut Hooks).unwrap(), 8);
/// // The protocol header, read back, is not a frame.
/// assert!(filter.read(&mut socket, &mut [0; 64], &mut Hooks).is_err());
/// ```
pub struct FrameFilter {
    tls: TlsLayer,
    state: FilterState,
    refresher: Option<CredentialRefresher>,

    /// Bytes from the broker. Between calls, `received[..received_size]` is a partial frame.
    received: Vec<u8>,
    received_size: usize,
    /// The rest of a frame of a large body, which the library reads straight from the socket while
    /// `received` is empty. It stays `Some(0)` until the next read, which is then of `PEEK_SIZE`.
    passthrough_remaining: Option<usize>,
    to_library: OutputBuffer,
    last_synthetic_heartbeat: Option<Instant>,

    protocol_header_remaining: usize,
    /// The start of an incomplete frame from the library.
    partial_frame: Vec<u8>,
    to_broker: OutputBuffer,
    /// The bytes accepted from the library that `write` has not yet reported as written.
    unreported_byte_count: usize,
    has_write_failed: bool,
}

#[derive(Default)]
struct OutputBuffer {
    bytes: Vec<u8>,
    consumed_size: usize,
}

impl OutputBuffer {
    fn remaining(&self) -> &[u8] {
        &self.bytes[self.consumed_size..]
    }

    fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn consume(&mut self, count: usize) {
        self.consumed_size += count;
        if self.consumed_size == self.bytes.len() {
            self.bytes.clear();
            self.bytes.shrink_to(RETAINED_CAPACITY);
            self.consumed_size = 0;
        }
    }
}

impl FrameFilter {
    /// Returns a constructor of the filter for the configured host at `host_index`.
    ///
    /// The constructor may block on certificate files and the credentials callback.
    pub fn prepare(
        config: &Config,
        host_index: usize,
        options: FilterOptions,
        handle: &FilterHandle,
    ) -> impl FnOnce() -> Result<Self, ConnectionError> + Send + use<> {
        let config = config.clone();
        let events = handle.events.clone();
        let byte_limiter = ByteLimiter::new(handle.byte_limits.clone());
        let verifier = WriteVerifier::new(handle.channel_registry.clone());
        move || {
            let credentials = config.credentials_source.fetch_credentials();
            let credentials = credentials.map_err(ConnectionError::Credentials)?;
            let handshake = Handshake::new(&config, credentials.as_ref());
            let (refresher, refresher_handle) = credentials
                .and_then(|current| CredentialRefresher::new(&config, current, events.clone()))
                .unzip();
            let merger = options.merge_deliveries.then(DeliveryMerger::default);
            Ok(Self {
                tls: TlsLayer::new(&config, host_index)?,
                state: FilterState {
                    options,
                    events,
                    handshake,
                    encoder: DeliveryEncoder::new(config.frame_max, merger),
                    byte_limiter,
                    verifier,
                    refresher: refresher_handle,
                    returned_routing_keys: BTreeMap::new(),
                    consumer_count: 0,
                    has_new_content: false,
                    is_tuned: false,
                    is_secret_update_pending: false,
                    is_close_ok_received: false,
                    close_reason: None,
                },
                refresher,
                received: vec![0; READ_SIZE],
                received_size: 0,
                passthrough_remaining: None,
                to_library: OutputBuffer::default(),
                last_synthetic_heartbeat: None,
                protocol_header_remaining: PROTOCOL_HEADER_SIZE,
                partial_frame: Vec::new(),
                to_broker: OutputBuffer::default(),
                unreported_byte_count: 0,
                has_write_failed: false,
            })
        }
    }

    /// Returns the refresher that the driver must run, if the credentials can change or expire.
    pub fn take_refresher(&mut self) -> Option<CredentialRefresher> {
        self.refresher.take()
    }

    /// Writes the refresher's `connection.update-secret`, if one is due. Call it before each
    /// [`read`](Self::read). It never returns `WouldBlock`: the refresher retries instead.
    pub fn write_secret_update(&mut self, socket: &mut impl Write) -> io::Result<()> {
        let refresher = self.state.refresher.as_ref();
        let Some(refresher) = refresher.filter(|refresher| refresher.take_write_request()) else {
            return Ok(());
        };
        // `to_broker` ends at a frame boundary, and a frame on channel 0 may follow any other.
        if let Some(secret) = refresher.take_secret() {
            outbound::put_secret_update(&mut self.to_broker.bytes, &secret);
            self.state.is_secret_update_pending = true;
        }
        match self.flush_outbound(socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            result => result.inspect_err(|error| self.report_error(error)),
        }
    }

    /// Reads filtered bytes for the library.
    pub fn read(
        &mut self,
        socket: &mut (impl Read + Write),
        buf: &mut [u8],
        hooks: &mut impl FilterHooks,
    ) -> io::Result<usize> {
        while self.to_library.is_empty() && !buf.is_empty() {
            let has_new_content = mem::take(&mut self.state.has_new_content);
            if has_new_content && self.state.options.wake_after_deliveries {
                self.state.events.wake();
            }
            if let Some(remaining @ 1..) = self.passthrough_remaining {
                let size = remaining.min(buf.len());
                let result = self.tls.read(socket, &mut buf[..size]);
                let count = result.inspect_err(|error| self.report_error(error))?;
                self.passthrough_remaining = Some(remaining - count);
                self.state.has_new_content = count == remaining;
                return Ok(count);
            }
            self.read_and_filter_frames(socket, hooks)
                .inspect_err(|error| self.report_error(error))?;
            if self.to_library.is_empty() && self.state.is_tuned {
                self.put_synthetic_heartbeat(hooks.now());
            }
        }
        let count = self.to_library.remaining().read(buf)?;
        self.to_library.consume(count);
        Ok(count)
    }

    /// Filters and writes the library's bytes. After `WouldBlock`, `buf` must begin with the same
    /// bytes again.
    ///
    /// It succeeds only once its buffer is empty, because a library need not call `flush`.
    pub fn write(
        &mut self,
        socket: &mut impl Write,
        buf: &[u8],
        hooks: &mut impl FilterHooks,
    ) -> io::Result<usize> {
        if self.has_write_failed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        self.filter_and_write_frames(socket, buf, hooks).inspect_err(|error| {
            self.has_write_failed = error.kind() != ErrorKind::WouldBlock;
            self.state.verifier.restart_progress_checks();
            self.report_error(error);
        })?;
        let count = self.unreported_byte_count.min(buf.len());
        self.unreported_byte_count -= count;
        Ok(count)
    }

    /// Returns whether the library has read `connection.close-ok`, which is the last frame.
    pub fn is_close_ok_received(&self) -> bool {
        self.state.is_close_ok_received && self.to_library.is_empty()
    }

    /// Reports the end of the connection. Only the first cause counts.
    pub fn report_disconnected(&self, cause: ConnectionError) {
        self.state.events.push(ControlEvent::Disconnected(cause));
    }

    /// Reports the cause of an I/O failure, which the library's own error would omit.
    fn report_error(&self, error: &io::Error) {
        if error.kind() != ErrorKind::WouldBlock {
            self.report_disconnected(TlsLayer::classify_error(error));
        }
    }

    /// Tells the library that bytes arrived although the filter forwarded none of them: a return, a
    /// discarded body or part of a frame. RabbitMQ sends no heartbeat while it sends other frames,
    /// so the library's heartbeat timeout would otherwise end a healthy connection.
    fn put_synthetic_heartbeat(&mut self, now: Instant) {
        let last_time = self.last_synthetic_heartbeat;
        if last_time.is_none_or(|time| now >= time + SYNTHETIC_HEARTBEAT_INTERVAL) {
            self.last_synthetic_heartbeat = Some(now);
            frame::put(&mut self.to_library.bytes, HEARTBEAT, 0, &[]);
        }
    }

    /// Reads from `socket` once, and filters the complete frames into `to_library`.
    fn read_and_filter_frames(
        &mut self,
        socket: &mut (impl Read + Write),
        hooks: &mut impl FilterHooks,
    ) -> io::Result<()> {
        if self.state.close_reason.is_some() {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        if self.received_size == self.received.len() {
            self.received.resize(self.received_size * 2, 0);
        }
        let end = self.passthrough_remaining.take().map_or(self.received.len(), |_| PEEK_SIZE);
        self.received_size += self.tls.read(socket, &mut self.received[self.received_size..end])?;

        let mut input = &self.received[..self.received_size];
        let output = &mut self.to_library.bytes;
        while self.state.close_reason.is_none()
            && let Some(frame) = Frame::parse(&mut input)?
        {
            inbound::filter_frame(&mut self.state, &frame, hooks, output)
                .ok_or_else(frame::create_malformed_error)?;
        }
        self.state.encoder.flush(output);
        if let Some(reason) = self.state.close_reason.clone() {
            self.handle_broker_close(socket, reason);
            return Ok(());
        }
        if let Some((channel, remaining)) = frame::parse_partial_body(input)
            && self.state.encoder.is_passthrough(channel)
            && !self.state.returned_routing_keys.contains_key(&channel)
        {
            output.extend_from_slice(mem::take(&mut input));
            self.passthrough_remaining = Some(remaining);
        }

        let unparsed_size = input.len();
        if unparsed_size < self.received_size {
            self.received.copy_within(self.received_size - unparsed_size..self.received_size, 0);
            self.received_size = unparsed_size;
            if self.received.len() > RETAINED_CAPACITY && unparsed_size < RETAINED_CAPACITY {
                self.received.truncate(RETAINED_CAPACITY);
                self.received.shrink_to_fit();
            }
        }
        Ok(())
    }

    fn handle_broker_close(&mut self, socket: &mut impl Write, reason: AmqpError) {
        // The transport shuts the socket down when it gets the event, so the response goes first.
        // If the socket is not writable, the broker closes the connection at EOF instead.
        frame::put(&mut self.to_broker.bytes, METHOD, 0, &[&CONNECTION_CLOSE_OK]);
        let _ = self.flush_outbound(socket);
        if self.state.is_secret_update_pending && reason.code == AmqpError::NOT_ALLOWED {
            let detail = format!("the broker refused connection.update-secret: {reason}");
            let status = CredentialsStatus::RefreshFailed { detail, is_expired: false };
            self.state.events.push(ControlEvent::Credentials(status));
        }
        self.report_disconnected(ConnectionError::Refused(reason));
    }

    fn filter_and_write_frames(
        &mut self,
        socket: &mut impl Write,
        buf: &[u8],
        hooks: &mut impl FilterHooks,
    ) -> io::Result<()> {
        if self.unreported_byte_count == 0 {
            let input = &buf[..buf.len().min(MAX_WRITE_SIZE)];
            self.unreported_byte_count = self.filter_outbound(input, hooks)?;
            self.state.verifier.verify_progress(hooks.now())?;
        }
        self.flush_outbound(socket)
    }

    /// Filters a prefix of `buf` into `to_broker`, and returns the size of that prefix.
    fn filter_outbound(&mut self, buf: &[u8], hooks: &mut impl FilterHooks) -> io::Result<usize> {
        let output = &mut self.to_broker.bytes;
        if self.protocol_header_remaining > 0 {
            let count = self.protocol_header_remaining.min(buf.len());
            output.extend_from_slice(&buf[..count]);
            self.protocol_header_remaining -= count;
            return Ok(count);
        }
        let buffered_size = self.partial_frame.len();
        if buffered_size > 0 {
            self.partial_frame.extend_from_slice(buf);
        }
        let mut input = if buffered_size > 0 { &self.partial_frame } else { buf };
        while let Some(frame) = Frame::parse(&mut input)? {
            let frame = hooks.rewrite_outbound(frame, output);
            outbound::filter_frame(&mut self.state, &frame, hooks, output)?;
        }
        let parsed_size = buffered_size + buf.len() - input.len();
        if parsed_size > 0 {
            // The library writes the bytes after the last complete frame again, which saves a copy.
            self.partial_frame.clear();
            return Ok(parsed_size - buffered_size);
        }
        if buffered_size == 0 {
            self.partial_frame.extend_from_slice(buf);
        }
        Ok(buf.len())
    }

    fn flush_outbound(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while !self.to_broker.is_empty() {
            match self.tls.write(socket, self.to_broker.remaining())? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => self.to_broker.consume(count),
            }
        }
        self.tls.flush(socket)
    }
}

impl Drop for FrameFilter {
    fn drop(&mut self) {
        // Every other cause has been reported already.
        let text = "the client library closed the socket after missed heartbeats or an \
                    unexpected frame";
        self.report_disconnected(ConnectionError::Network(text.into()));
    }
}
