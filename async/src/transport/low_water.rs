//! Sets `SO_RCVLOWAT`, so that the kernel buffers a batch before it wakes lapin's I/O thread.

use nix::{libc, setsockopt_impl, sockopt_impl, sys::socket::setsockopt};
use rabbitkit_core::driver::{DEFAULT_LOW_WATER_MARK, MAX_READ_DELAY};
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
};
use tokio::{net::TcpStream, runtime::Handle, task::JoinSet, time};

sockopt_impl!(RcvLowat, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

pub(super) struct LowWaterMark {
    runtime: Handle,
    /// Wakes the reader periodically while the mark is raised. A timer that lapin's I/O thread
    /// polled itself would panic once the runtime had shut down.
    timer_task: JoinSet<()>,
    has_timer_fired: Arc<AtomicBool>,
}

impl LowWaterMark {
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            timer_task: JoinSet::new(),
            has_timer_fired: Arc::default(),
        }
    }

    /// Sets the mark of `socket` to `mark` bytes, and starts or stops the timer that wakes `reader`.
    pub fn set(&mut self, socket: &TcpStream, mark: usize, reader: &Waker) {
        // If the kernel rejects the option, it wakes the reader for every segment, which is slower
        // but correct.
        let _ = setsockopt(socket, RcvLowat, &mark);
        if mark == DEFAULT_LOW_WATER_MARK {
            self.timer_task = JoinSet::new();
        } else if self.timer_task.is_empty() {
            let has_timer_fired = self.has_timer_fired.clone();
            let reader = reader.clone();
            let timer = async move {
                loop {
                    // tokio rounds this up to its next millisecond.
                    time::sleep(MAX_READ_DELAY / 2).await;
                    has_timer_fired.store(true, SeqCst);
                    reader.wake_by_ref();
                }
            };
            self.timer_task.spawn_on(timer, &self.runtime);
        }
    }

    /// Reads the bytes below the mark, for which tokio reports no readiness, once per timer tick.
    pub fn read_below_mark(&self, socket: &TcpStream, buf: &mut [u8]) -> io::Result<usize> {
        if !self.has_timer_fired.swap(false, SeqCst) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(nix::unistd::read(socket, buf)?)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use std::{future::poll_fn, task::Poll, time::Duration};
    use tokio::net::TcpListener;

    #[tokio::test]
    async fn bytes_below_the_mark_are_read_when_the_timer_fires() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (peer, _) = listener.accept().await.unwrap();
        let mut mark = LowWaterMark::new();
        mark.set(&socket, 1000, &poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
        peer.writable().await.unwrap();
        peer.try_write(b"tail").unwrap();

        let read = poll_fn(|cx| {
            assert!(socket.poll_read_ready(cx).is_pending());
            mark.read_below_mark(&socket, &mut [0; 2000]).map_or(Poll::Pending, Poll::Ready)
        });
        let timeout = time::sleep(Duration::from_secs(60)).map(|()| 0);
        assert_eq!(futures_lite::future::or(timeout, read).await, 4);

        mark.set(&socket, DEFAULT_LOW_WATER_MARK, Waker::noop());
        assert!(mark.timer_task.is_empty());
    }
}
