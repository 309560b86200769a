//! Sets `SO_RCVLOWAT`, so that the kernel buffers a batch before it wakes amiquip's I/O thread.

use mio::{Evented, Poll, PollOpt, Ready, Token, unix::EventedFd};
use nix::{
    libc, setsockopt_impl, sockopt_impl,
    sys::{
        socket::setsockopt,
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};
use rabbitkit_core::driver::MAX_READ_DELAY;
use std::{
    io,
    net::TcpStream,
    os::fd::{AsFd, AsRawFd},
};

sockopt_impl!(RcvLowat, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

pub(super) struct LowWaterMark {
    /// Forces a read of the bytes below the mark after `MAX_READ_DELAY`.
    timer: TimerFd,
}

impl LowWaterMark {
    pub fn new() -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer })
    }

    /// Makes `poll` report the timer's expiry as a readable event for `token`.
    pub fn register_timer(&self, poll: &Poll, token: Token) -> io::Result<()> {
        let fd = self.timer.as_fd().as_raw_fd();
        EventedFd(&fd).register(poll, token, Ready::readable(), PollOpt::edge())
    }

    /// Sets the mark of `socket` to `mark` bytes, and restarts the timer.
    pub fn set(&self, socket: &TcpStream, mark: usize) -> io::Result<()> {
        // If the kernel rejects the option, it wakes the reader for every segment, which is slower
        // but correct.
        let _ = setsockopt(socket, RcvLowat, &mark);
        let expiration = Expiration::OneShot(MAX_READ_DELAY.into());
        Ok(self.timer.set(expiration, TimerSetTimeFlags::empty())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use mio::Events;
    use std::{
        io::{Read, Write},
        net::TcpListener,
        time::Duration,
    };

    #[test]
    fn bytes_below_the_mark_are_read_when_the_timer_fires() {
        const TIMER: Token = Token(1);
        const SOCKET: Token = Token(2);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mark = LowWaterMark::new().unwrap();
        let poll = Poll::new().unwrap();
        mark.register_timer(&poll, TIMER).unwrap();
        let fd = socket.as_raw_fd();
        EventedFd(&fd).register(&poll, SOCKET, Ready::readable(), PollOpt::level()).unwrap();

        let (mut peer, _) = listener.accept().unwrap();
        let mut events = Events::with_capacity(4);
        for _ in 0..2 {
            mark.set(&socket, 1000).unwrap();
            peer.write_all(b"tail").unwrap();
            poll.poll(&mut events, Some(Duration::from_secs(60))).unwrap();
            assert_eq!(Vec::from_iter(events.iter().map(|event| event.token())), [TIMER]);
        }
        assert!(socket.read(&mut [0; 2000]).unwrap() >= 4);
    }
}
