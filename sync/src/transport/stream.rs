//! The stream that amiquip reads and writes: a socket, the frame filter and the read coalescer.

use super::hooks::AmiquipHooks;
#[cfg(target_os = "linux")]
use super::low_water::LowWaterMark;
use amiquip::IoStream;
use mio::{Evented, Poll, PollOpt, Ready, Registration, Token, unix::EventedFd};
use rabbitkit_core::{ConnectionError, driver::FrameFilter};
use std::{
    io::{self, Read, Write},
    net::TcpStream,
    os::fd::AsRawFd,
};

pub(super) struct Stream {
    filter: FrameFilter,
    hooks: AmiquipHooks,
    socket: TcpStream,
    #[cfg(target_os = "linux")]
    low_water_mark: LowWaterMark,
    /// Lets the credential refresher signal that the stream is readable.
    wakeup: Registration,
}

impl Stream {
    /// Reports a failure through `filter` too, which would otherwise report a generic one on drop.
    pub fn new(
        filter: FrameFilter,
        socket: io::Result<TcpStream>,
        wakeup: Registration,
    ) -> Result<Self, ConnectionError> {
        let report_error = |error: io::Error| {
            let cause = ConnectionError::Network(error.to_string());
            filter.report_disconnected(cause.clone());
            cause
        };
        Ok(Self {
            socket: socket.map_err(report_error)?,
            #[cfg(target_os = "linux")]
            low_water_mark: LowWaterMark::new().map_err(report_error)?,
            hooks: AmiquipHooks::default(),
            filter,
            wakeup,
        })
    }
}

impl IoStream for Stream {}

impl Read for Stream {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.filter.write_secret_update(&mut self.socket)?;
        let result = self.filter.read(&mut self.socket, buf, &mut self.hooks);
        #[cfg(target_os = "linux")]
        if result.is_err()
            && let Some(mark) = self.hooks.coalescer.handle_would_block(std::time::Instant::now())
        {
            self.low_water_mark.set(&self.socket, mark)?;
        }
        result
    }
}

impl Write for Stream {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.filter.write(&mut self.socket, buf, &mut self.hooks)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Evented for Stream {
    fn register(&self, poll: &Poll, token: Token, ready: Ready, opts: PollOpt) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        self.low_water_mark.register_timer(poll, token)?;
        poll.register(&self.wakeup, token, Ready::readable(), PollOpt::edge())?;
        EventedFd(&self.socket.as_raw_fd()).register(poll, token, ready, opts)
    }

    fn reregister(&self, poll: &Poll, token: Token, ready: Ready, opts: PollOpt) -> io::Result<()> {
        EventedFd(&self.socket.as_raw_fd()).reregister(poll, token, ready, opts)
    }

    fn deregister(&self, poll: &Poll) -> io::Result<()> {
        EventedFd(&self.socket.as_raw_fd()).deregister(poll)
    }
}
