//! Receives SIGTERM and SIGINT for [`SignalSubscription`], which decides their effect.
//!
//! The signal handler writes a byte to a socket pair, which is async-signal-safe, and a
//! `rabbitkit-signals` thread reads it.

use rabbitkit_core::{Error, Handle, driver::SignalSubscription};
use signal_hook::{consts::SIGTERM, flag, low_level};
use std::{
    io::{self, Read},
    os::unix::net::UnixStream,
    sync::{Arc, atomic::AtomicBool},
    thread,
};
use tokio::{runtime, signal::unix};

/// Forwards SIGTERM and SIGINT to a broker until the guard is dropped.
pub(crate) struct SignalGuard {
    _subscription: SignalSubscription,
}

impl SignalGuard {
    pub fn subscribe(broker: Handle) -> Result<Self, Error> {
        let _subscription = SignalSubscription::new(
            broker,
            install_listener,
            probe_registry,
            Some(register_with_tokio),
        )?;
        Ok(Self { _subscription })
    }
}

/// Starts one thread for each signal, for the lifetime of the process. A tokio signal stream would
/// end with its runtime, and would hide the application's streams from `probe_registry`.
fn install_listener() -> io::Result<()> {
    let mut writers = Vec::new();
    for signal in SignalSubscription::SIGNALS {
        let (reader, writer) = UnixStream::pair()?;
        thread::Builder::new()
            .name("rabbitkit-signals".into())
            .spawn(move || run_listener(signal, reader))?;
        writers.push((signal, writer));
    }
    for (signal, writer) in writers {
        low_level::pipe::register(signal, writer)?;
    }
    Ok(())
}

#[expect(clippy::disallowed_methods, reason = "this thread belongs to no runtime")]
fn run_listener(signal: i32, mut reader: UnixStream) {
    while reader.read_exact(&mut [0]).is_ok() {
        let run_default_action = low_level::emulate_default_handler;
        let exit_code =
            SignalSubscription::handle_signal(signal, thread::sleep, run_default_action);
        if let Some(exit_code) = exit_code {
            low_level::exit(exit_code);
        }
    }
}

fn probe_registry() -> Option<String> {
    let id = flag::register(SIGTERM, Arc::new(AtomicBool::new(false))).ok()?;
    low_level::unregister(id);
    Some(format!("{id:?}"))
}

fn register_with_tokio(signal: i32) {
    if let Ok(runtime) = runtime::Builder::new_current_thread().enable_io().build() {
        let _context = runtime.enter();
        let _ = unix::signal(unix::SignalKind::from_raw(signal));
    }
}
