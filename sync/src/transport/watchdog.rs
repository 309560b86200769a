//! Shuts down a connection's socket from another thread when a deadline passes.
//!
//! That is the only way to end an amiquip call, which has no timeout, and to requeue the deliveries
//! of an inline handler, which cannot be interrupted.

use crate::runtime::spawn_detached;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;
use std::{
    io,
    net::{Shutdown, TcpStream},
    sync::Arc,
    time::Instant,
};

/// Shuts down one connection's socket, even one that is attached later.
#[derive(Clone, Default)]
pub(super) struct SocketShutdownHandle(Arc<Mutex<SocketState>>);

#[derive(Default)]
struct SocketState {
    socket: Option<TcpStream>,
    is_shut_down: bool,
}

impl SocketShutdownHandle {
    /// Fails if [`shutdown`](Self::shutdown) has been called already.
    pub fn attach(&self, socket: &TcpStream) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.is_shut_down {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        state.socket = Some(socket.try_clone()?);
        Ok(())
    }

    pub fn shutdown(&self) {
        let mut state = self.0.lock();
        state.is_shut_down = true;
        if let Some(socket) = state.socket.take() {
            // This fails only if the socket is disconnected already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn is_shut_down(&self) -> bool {
        self.0.lock().is_shut_down
    }
}

/// A running watchdog thread only waits to receive, so a full channel delays a sender briefly.
/// Before the thread starts, only a deadline that is earlier than the previous one is sent.
const COMMAND_CAPACITY: usize = 64;

/// A handle to the watchdog thread. Any thread may call it.
#[derive(Clone)]
pub(crate) struct Watchdog {
    sender: Sender<WatchdogCommand>,
    /// `start` moves it to the thread, so commands sent after `stop` are dropped.
    receiver: Arc<Mutex<Option<Receiver<WatchdogCommand>>>>,
    /// The earliest deadline passed to `shutdown_socket_at`.
    final_deadline: Arc<Mutex<Option<Instant>>>,
}

enum WatchdogCommand {
    WatchSocket(SocketShutdownHandle),
    /// Sets or clears the deadline of the blocking call in progress.
    SetCallDeadline(Option<Instant>),
    /// Sets a deadline that applies to later sockets too.
    SetFinalDeadline(Instant),
    Stop,
}

impl Default for Watchdog {
    fn default() -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(COMMAND_CAPACITY);
        let receiver = Arc::new(Mutex::new(Some(receiver)));
        Self { sender, receiver, final_deadline: Arc::default() }
    }
}

impl Watchdog {
    /// Starts the thread, which runs until [`stop`](Self::stop).
    pub(super) fn start(&self) {
        if let Some(receiver) = self.receiver.lock().take() {
            spawn_detached("rabbitkit-watchdog", move || run_watchdog(&receiver));
        }
    }

    /// Replaces the socket that the deadlines apply to.
    pub(super) fn watch_socket(&self, socket: SocketShutdownHandle) {
        self.send(WatchdogCommand::WatchSocket(socket));
    }

    /// Runs the blocking `call`, and shuts down the socket if it is still running at `deadline`.
    pub(super) fn run_until(&self, deadline: Instant, call: impl FnOnce()) {
        self.send(WatchdogCommand::SetCallDeadline(Some(deadline)));
        call();
        self.send(WatchdogCommand::SetCallDeadline(None));
    }

    /// Shuts down the current socket, and every later one, at `deadline`.
    pub fn shutdown_socket_at(&self, deadline: Instant) {
        let mut final_deadline = self.final_deadline.lock();
        if final_deadline.is_none_or(|earliest| deadline < earliest) {
            *final_deadline = Some(deadline);
            self.send(WatchdogCommand::SetFinalDeadline(deadline));
        }
    }

    pub(super) fn stop(&self) {
        self.send(WatchdogCommand::Stop);
    }

    fn send(&self, command: WatchdogCommand) {
        // The receiver is gone once the thread has stopped.
        let _ = self.sender.send(command);
    }
}

fn run_watchdog(commands: &Receiver<WatchdogCommand>) {
    let mut socket: Option<SocketShutdownHandle> = None;
    let mut call_deadline = None;
    let mut final_deadline = None;
    loop {
        let deadline = call_deadline.into_iter().chain(final_deadline).min();
        let command = match deadline.filter(|_| socket.is_some()) {
            Some(deadline) => commands.recv_deadline(deadline),
            None => commands.recv().map_err(RecvTimeoutError::from),
        };
        match command {
            Ok(WatchdogCommand::WatchSocket(handle)) => socket = Some(handle),
            Ok(WatchdogCommand::SetCallDeadline(deadline)) => call_deadline = deadline,
            Ok(WatchdogCommand::SetFinalDeadline(deadline)) => final_deadline = Some(deadline),
            Err(RecvTimeoutError::Timeout) => {
                if let Some(socket) = socket.take() {
                    socket.shutdown();
                }
            }
            Ok(WatchdogCommand::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
