//! A background thread that runs a task at a fixed interval.

use parking_lot::Mutex;
use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

/// Keeps an interval of zero from becoming a busy loop.
pub(crate) const MIN_INTERVAL: Duration = Duration::from_millis(1);

/// A thread that runs a task immediately and then after every interval, until it is stopped or the
/// last clone is dropped. The thread is never joined, so the task itself may call `stop`.
#[derive(Clone, Debug)]
pub(crate) struct PeriodicThread(Arc<Mutex<Option<Sender<()>>>>);

impl PeriodicThread {
    pub fn start(
        name: &str,
        interval: Duration,
        mut task: impl FnMut() + Send + 'static,
    ) -> io::Result<Self> {
        let (stop_sender, stop_receiver) = mpsc::channel();
        thread::Builder::new().name(name.into()).spawn(move || {
            task();
            while stop_receiver.recv_timeout(interval.max(MIN_INTERVAL))
                == Err(RecvTimeoutError::Timeout)
            {
                task();
            }
        })?;
        Ok(Self(Arc::new(Mutex::new(Some(stop_sender)))))
    }

    pub fn stop(&self) {
        self.0.lock().take();
    }
}
