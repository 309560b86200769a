//! The requests that clients enqueue for the engine.

use super::{confirm_tracker::PendingPublish, renewal::QueueRenewer};
use crate::{Error, message::Publication, protocol::Generation};
use std::time::Instant;

pub(super) type ConnectedCallback = Box<dyn FnOnce(Result<(), Error>) + Send>;

/// A request from a client to the engine.
pub(super) enum EngineRequest {
    Publish(PendingPublish, Publication),
    NotifyConnected(ConnectedCallback),
    Close(CloseRequest),
    StartRenewer(Box<QueueRenewer>),
}

/// A client's request to close. Dropping it calls `on_closed` with `unconfirmed_count`.
pub(super) struct CloseRequest {
    pub client_id: Generation,
    pub deadline: Instant,
    /// Whether the connection closes too.
    pub is_last_client: bool,
    pub unconfirmed_count: usize,
    on_closed: Option<Box<dyn FnOnce(usize) + Send>>,
}

impl CloseRequest {
    pub fn new(
        client_id: Generation,
        deadline: Instant,
        is_last_client: bool,
        on_closed: impl FnOnce(usize) + Send + 'static,
    ) -> Self {
        Self {
            client_id,
            deadline,
            is_last_client,
            unconfirmed_count: 0,
            on_closed: Some(Box::new(on_closed)),
        }
    }
}

impl Drop for CloseRequest {
    fn drop(&mut self) {
        if let Some(on_closed) = self.on_closed.take() {
            on_closed(self.unconfirmed_count);
        }
    }
}
