//! The entry point of the library and its options.

use crate::ToolError;
use rabbitkit_health::ManagementClient;
use rabbitkit_sync::Config;
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Runs the CLI's operations on one virtual host. Each operation blocks and opens its own
/// connections. Any thread may call it.
#[derive(Clone)]
#[must_use]
pub struct Tool {
    pub(crate) config: Config,
    pub(crate) management: Option<ManagementClient>,
    pub(crate) skip_checks: bool,
    pub(crate) allow_republish: bool,
    stop_flag: Arc<AtomicBool>,
    progress_observer: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// The progress of an operation, in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of processed messages.
    pub done: u64,
    /// The total number of messages, if it is known.
    pub total: Option<u64>,
}

impl Tool {
    /// Creates a tool for the broker in `config`, without connecting.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            management: None,
            skip_checks: false,
            allow_republish: false,
            stop_flag: Arc::default(),
            progress_observer: Arc::new(drop),
        }
    }

    /// Sets the same broker's management API, which exposes policies and bindings. AMQP does not.
    pub fn management(mut self, client: ManagementClient) -> Self {
        self.management = Some(client);
        self
    }

    /// Assumes that queues have no delivery limit and are not auto-delete. If that is wrong,
    /// messages can be lost.
    pub fn skip_checks(mut self) -> Self {
        self.skip_checks = true;
        self
    }

    /// Lets [`inspect`](Self::inspect) and the operations that are built on it read a quorum queue
    /// with a delivery limit. Each message is republished to the back of the queue, and acked once
    /// that is confirmed, so no delivery count grows. Other queues are read as usual.
    ///
    /// A complete read preserves the order of messages without priorities. It restarts the queue's
    /// TTL for each message, and a crash can duplicate messages.
    pub fn allow_republish(mut self) -> Self {
        self.allow_republish = true;
        self
    }

    /// Ends an operation gracefully, with [`ToolError::Interrupted`], once `flag` is true.
    pub fn stop_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.stop_flag = flag;
        self
    }

    /// Reports the progress of each operation to `observer`, which is called frequently.
    pub fn on_progress(mut self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress_observer = Arc::new(observer);
        self
    }

    /// Returns the configured virtual host.
    pub fn vhost(&self) -> String {
        self.config.vhost_name().into()
    }

    pub(crate) fn report_progress(&self, done: u64, total: Option<u64>) {
        (self.progress_observer)(Progress { done, total });
    }

    pub(crate) fn check_interrupted(&self) -> Result<(), ToolError> {
        if self.stop_flag.load(Relaxed) { Err(ToolError::Interrupted) } else { Ok(()) }
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("config", &self.config).finish_non_exhaustive()
    }
}
