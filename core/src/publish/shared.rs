//! The state that an engine shares with its clients.

use super::{
    pending_rpcs::PendingRpcs, request::EngineRequest, results::ResultSender, window::PublishWindow,
};
use crate::{
    Config, ConnectionError, ConnectionState, Error, PublishError, PublishFailureCause,
    command_queue::CommandQueue,
    protocol::Generation,
    runtime::Runtime,
    status::{ConnectionRole, SharedConnectionStatus},
    telemetry::PublishMetrics,
};
use parking_lot::Mutex;
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

/// The state that a `PublishEngine` shares with its clients.
pub(super) struct PublisherShared {
    pub requests: CommandQueue<EngineRequest>,
    pub runtime: Arc<dyn Runtime>,
    pub connection_status: Arc<SharedConnectionStatus>,
    pub metrics: PublishMetrics,
    pub pending_rpcs: PendingRpcs,
    pub publish_timeout: Duration,
    /// The error that ended the engine's connection attempts, if any.
    pub fatal_error: OnceLock<Error>,
    pub supports_policies: bool,
    pub window: Arc<PublishWindow>,
    pub max_body_size: usize,
    pub client_id_counter: Mutex<Generation>,
}

impl PublisherShared {
    pub fn new(config: &Config, runtime: Arc<dyn Runtime>, supports_policies: bool) -> Self {
        let connection_status =
            Arc::new(SharedConnectionStatus::new(ConnectionRole::Publish, runtime.now()));
        let window = PublishWindow::new(
            config.max_unconfirmed,
            config.max_unconfirmed_bytes,
            connection_status.clone(),
        );
        Self {
            requests: CommandQueue::new(),
            runtime,
            connection_status,
            metrics: PublishMetrics::new(),
            pending_rpcs: PendingRpcs::default(),
            publish_timeout: config.publish_timeout,
            fatal_error: OnceLock::new(),
            supports_policies,
            window: Arc::new(window),
            max_body_size: config.max_body_size,
            client_id_counter: Mutex::default(),
        }
    }

    /// Returns the most likely cause of a publish timeout, from the connection's current state.
    pub fn find_timeout_cause(&self) -> PublishFailureCause {
        let status = self.connection_status.snapshot();
        match status.state {
            ConnectionState::Connected => PublishFailureCause::TimedOut(self.publish_timeout),
            ConnectionState::Blocked { reason } => PublishFailureCause::Blocked(reason),
            ConnectionState::Closed => PublishFailureCause::Closed,
            ConnectionState::Connecting => {
                PublishFailureCause::Disconnected(status.last_error.unwrap_or_else(|| {
                    ConnectionError::Network(
                        "the first connection attempt is still in progress".into(),
                    )
                }))
            }
        }
    }

    /// Records `result` in the metrics, and delivers it to the caller.
    pub fn resolve(&self, result_sender: ResultSender, result: Result<(), PublishError>) {
        self.metrics.record_result(&result);
        result_sender.resolve(result);
    }

    /// Fails a publish with `cause`.
    pub fn resolve_failed(&self, result_sender: ResultSender, cause: PublishFailureCause) {
        let error = result_sender.build_error(cause);
        self.resolve(result_sender, Err(error));
    }

    /// Fails a publish whose deadline has passed.
    pub fn resolve_timed_out(&self, result_sender: ResultSender) {
        let cause = self.find_timeout_cause();
        self.metrics.record_result(&Err(result_sender.build_error(cause.clone())));
        result_sender.resolve_timed_out(cause);
    }
}
