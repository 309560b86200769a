//! The stream that lapin reads and writes: a socket, the frame filter and the read coalescer.

use super::{hooks::LapinHooks, low_water::LowWaterMark};
use futures_util::task::AtomicWaker;
use rabbitkit_core::driver::FrameFilter;
use std::{
    io::{self, ErrorKind, Read, Write},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// After `connection.close-ok`, EOF is withheld from lapin for at most this many sleeps.
const MAX_EOF_SLEEP_COUNT: u32 = 500;
const EOF_SLEEP_DURATION: Duration = Duration::from_millis(1);

pub(super) struct Stream {
    filter: FrameFilter,
    hooks: LapinHooks,
    socket: TcpStream,
    low_water_mark: LowWaterMark,
    eof_sleep_count: u32,
    /// Lets the credential refresher make lapin read.
    reader_waker: Arc<AtomicWaker>,
}

impl Stream {
    pub fn new(filter: FrameFilter, socket: TcpStream, reader_waker: Arc<AtomicWaker>) -> Self {
        Self {
            filter,
            hooks: LapinHooks::default(),
            socket,
            low_water_mark: LowWaterMark::new(),
            eof_sleep_count: 0,
            reader_waker,
        }
    }
}

impl futures_lite::AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { filter, hooks, socket, low_water_mark, eof_sleep_count, reader_waker } =
            self.get_mut();
        // lapin keeps reading until one of its tasks has processed `connection.close-ok`, and would
        // log two errors at EOF.
        if filter.is_close_ok_received() && *eof_sleep_count < MAX_EOF_SLEEP_COUNT {
            *eof_sleep_count += 1;
            #[expect(clippy::disallowed_methods, reason = "only lapin's own thread reads")]
            std::thread::sleep(EOF_SLEEP_DURATION);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        reader_waker.register(cx.waker());
        filter.write_secret_update(&mut NoWakerWriter(socket))?;
        let result = filter.read(&mut SocketAdapter { socket, cx, low_water_mark }, buf, hooks);
        if cfg!(target_os = "linux")
            && result.is_err()
            && let Some(mark) = hooks.coalescer.handle_would_block(Instant::now())
        {
            low_water_mark.set(socket, mark, cx.waker());
        }
        convert_would_block(result)
    }
}

impl futures_lite::AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { filter, hooks, socket, low_water_mark, .. } = self.get_mut();
        let mut socket = SocketAdapter { socket, cx, low_water_mark };
        convert_would_block(filter.write(&mut socket, buf, hooks))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Does nothing, because `SocketShutdownHandle` shuts down the socket.
    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn convert_would_block<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

/// Adapts a tokio socket to the non-blocking `Read + Write` that the frame filter takes.
struct SocketAdapter<'a, 'b> {
    socket: &'a mut TcpStream,
    cx: &'a mut Context<'b>,
    low_water_mark: &'a LowWaterMark,
}

impl Read for SocketAdapter<'_, '_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut buf = ReadBuf::new(buf);
        match Pin::new(&mut *self.socket).poll_read(self.cx, &mut buf) {
            Poll::Ready(result) => result.map(|()| buf.filled().len()),
            Poll::Pending => {
                self.low_water_mark.read_below_mark(self.socket, buf.initialized_mut())
            }
        }
    }
}

impl Write for SocketAdapter<'_, '_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        match Pin::new(&mut *self.socket).poll_write(self.cx, buf) {
            Poll::Ready(result) => result,
            Poll::Pending => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes without registering a waker, which would replace that of lapin's own pending write.
struct NoWakerWriter<'a>(&'a TcpStream);

impl Write for NoWakerWriter<'_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.0.try_write(buf)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
