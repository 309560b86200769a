//! The commands that workers, ackers, handles and the publisher send to the engine.

use super::workers::RouteAddress;
use crate::{
    Error, PublishError, RouteChangeError, TopologyError,
    pipeline::{BuiltRouter, DeliveryId, Disposition, RouterScope, SettleResultSender},
};
use futures_channel::oneshot;
use std::time::{Duration, Instant};

/// The result of running one job.
pub struct JobResult {
    pub(super) delivery_id: DeliveryId,
    /// `None` if an [`EngineCommand::Settle`] settles the delivery instead.
    pub(super) disposition: Option<Disposition>,
    /// The duration of the last attempt.
    pub(super) handler_duration: Duration,
}

pub(super) enum EngineCommand {
    JobCompleted(JobResult),
    /// Settles a delivery independently of its job, for an `Acker` or for `AckPolicy::AckFirst`.
    Settle(DeliveryId, Disposition, Option<SettleResultSender>),
    RepublishCompleted {
        failure_id: u64,
        result: Result<(), PublishError>,
    },
    Pause,
    Resume,
    AddRoutes {
        build_router: BuildRouter,
        /// The route whose handler sent the command.
        caller: Option<RouteAddress>,
        deadline: Instant,
        result_sender: RouteResultSender,
    },
    ChangeRoute(Box<RouteCommand>),
    Stop {
        deadline: Instant,
    },
    PublisherConnected(Result<(), Error>),
    PublisherClosed {
        unconfirmed_count: usize,
    },
    WorkerExited,
}

/// Builds an added router within the settings of the running one.
pub(super) type BuildRouter =
    Box<dyn FnOnce(&RouterScope) -> Result<BuiltRouter, TopologyError> + Send>;

pub(super) struct RouteCommand {
    pub queue: String,
    pub action: RouteAction,
    /// The route whose handler sent the command.
    pub caller: Option<RouteAddress>,
    pub deadline: Instant,
    pub result_sender: RouteResultSender,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RouteAction {
    Remove,
    Pause,
    Resume,
    SetConcurrency(usize),
}

/// Resolves a `RouteChange`. Dropping it reports [`RouteChangeError::Stopped`].
pub(super) struct RouteResultSender {
    pub sender: oneshot::Sender<Result<(), RouteChangeError>>,
    /// The timeout of the change, for error messages.
    pub timeout: Duration,
}

impl RouteResultSender {
    /// Sends `Ok` before the change has completed. A later error is only logged.
    pub fn send_accepted(&mut self) {
        let _ = std::mem::replace(&mut self.sender, oneshot::channel().0).send(Ok(()));
    }

    pub fn send(self, result: Result<(), RouteChangeError>) {
        if let Err(Err(error)) = self.sender.send(result) {
            tracing::warn!(%error, "a route change failed");
        }
    }
}
