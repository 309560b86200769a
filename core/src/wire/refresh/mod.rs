//! Keeps an open connection's credentials current with `connection.update-secret`.
//!
//! It runs on its own thread or task, so a long inline handler cannot delay a refresh.

mod state;
#[cfg(test)]
mod tests;

use super::handle::ControlEvent;
use crate::{
    Config, Credentials, command_queue::CommandQueue, config::CredentialsSource, runtime::Runtime,
};
use parking_lot::Mutex;
use secrecy::SecretString;
use state::{Action, Input, RefreshState};
use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Poll,
};

/// Passes a new secret from the refresher to the I/O thread.
#[derive(Default)]
struct SecretSlot {
    secret: Mutex<Option<SecretString>>,
    is_write_requested: AtomicBool,
}

/// The frame filter's end of a [`CredentialRefresher`]. Dropping it stops the refresher.
pub(super) struct RefresherHandle {
    inputs: CommandQueue<Input>,
    slot: Arc<SecretSlot>,
}

impl RefresherHandle {
    /// Returns whether the refresher has asked for a write since the last call.
    pub fn take_write_request(&self) -> bool {
        self.slot.is_write_requested.load(SeqCst)
            && self.slot.is_write_requested.swap(false, SeqCst)
    }

    pub fn take_secret(&self) -> Option<SecretString> {
        self.slot.secret.lock().take()
    }

    pub fn report_update_confirmed(&self) {
        self.inputs.push(Input::UpdateConfirmed);
    }

    pub fn report_access_refused(&self) {
        self.inputs.push(Input::AccessRefused);
    }
}

impl Drop for RefresherHandle {
    fn drop(&mut self) {
        self.inputs.push(Input::ConnectionEnded);
    }
}

/// Refreshes the credentials of one connection, and reports
/// [`Event::Credentials`](crate::protocol::Event::Credentials).
pub struct CredentialRefresher {
    config: Config,
    credentials: Credentials,
    inputs: CommandQueue<Input>,
    slot: Arc<SecretSlot>,
    events: CommandQueue<ControlEvent>,
}

impl CredentialRefresher {
    /// Returns `None` if `credentials` can neither change nor expire.
    pub(super) fn new(
        config: &Config,
        credentials: Credentials,
        events: CommandQueue<ControlEvent>,
    ) -> Option<(Self, RefresherHandle)> {
        if matches!(config.credentials_source, CredentialsSource::Fixed(_))
            && credentials.get_expiry().is_none()
        {
            return None;
        }
        let handle = RefresherHandle { inputs: CommandQueue::new(), slot: Arc::default() };
        let refresher = Self {
            config: config.clone(),
            credentials,
            inputs: handle.inputs.clone(),
            slot: handle.slot.clone(),
            events,
        };
        Some((refresher, handle))
    }

    /// Runs until the connection ends. Start it once the handshake is complete.
    ///
    /// `spawn_blocking` must run its argument on another thread. `wake_reader` must make the I/O
    /// thread call [`FrameFilter::write_secret_update`](super::FrameFilter::write_secret_update).
    pub async fn run(
        self,
        runtime: Arc<dyn Runtime>,
        spawn_blocking: impl Fn(Box<dyn FnOnce() + Send>),
        wake_reader: impl Fn(),
    ) {
        let mut state = RefreshState::new(&self.config, self.credentials.clone(), runtime.now());
        let mut inputs = VecDeque::new();
        loop {
            let deadline = state.advance(runtime.now(), runtime.wall_time());
            while let Some(action) = state.poll_action() {
                match action {
                    Action::Fetch { id } => {
                        let fetch = Fetch { id, inputs: self.inputs.clone(), result: None };
                        let source = self.config.credentials_source.clone();
                        spawn_blocking(Box::new(move || fetch.run(&source)));
                    }
                    Action::QueueSecret(secret) => *self.slot.secret.lock() = Some(secret),
                    Action::RequestWrite => {
                        self.slot.is_write_requested.store(true, SeqCst);
                        wake_reader();
                    }
                    Action::Report(status) => self.events.push(ControlEvent::Credentials(status)),
                }
            }
            let receive_inputs = poll_fn(|cx| {
                self.inputs.take_batch(Some(cx.waker()), &mut inputs);
                if inputs.is_empty() { Poll::Pending } else { Poll::Ready(()) }
            });
            runtime.timeout_at(deadline, receive_inputs).await;
            for input in inputs.drain(..) {
                state.handle_input(input, runtime.now(), runtime.wall_time());
            }
            if state.is_finished() {
                return;
            }
        }
    }
}

impl Drop for CredentialRefresher {
    fn drop(&mut self) {
        self.inputs.close();
    }
}

/// One fetch. It sends its result on drop, so that a panic or a failed spawn is reported too.
struct Fetch {
    id: u64,
    inputs: CommandQueue<Input>,
    result: Option<Result<Credentials, String>>,
}

impl Fetch {
    fn run(mut self, source: &CredentialsSource) {
        self.result = source.fetch_credentials().transpose();
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        let aborted = || Err("the fetch panicked, or its thread could not be started".into());
        let result = self.result.take().unwrap_or_else(aborted);
        self.inputs.push(Input::Fetched { id: self.id, result });
    }
}
