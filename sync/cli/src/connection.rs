//! The connections of one operation, which are closed before the operation returns.

use crate::{Tool, ToolError};
use rabbitkit_sync::{Admin, AdminError, Publisher, QueueDepth};
use std::{
    ops::Deref,
    thread,
    time::{Duration, Instant},
};

/// An [`Admin`] whose drop blocks until it has closed, so that the process cannot exit first.
pub(crate) struct ScopedAdmin {
    admin: Admin,
    vhost: String,
}

/// A [`Publisher`] that is closed when dropped.
pub(crate) struct ScopedPublisher(Publisher);

impl Tool {
    /// Connects, and tries each configured host once: the 1 ns `start_timeout` allows no retry.
    pub(crate) fn connect_admin(&self) -> Result<ScopedAdmin, ToolError> {
        let config = self.config.clone().start_timeout(Duration::from_nanos(1));
        Ok(ScopedAdmin { admin: Admin::connect(config)?, vhost: self.vhost() })
    }

    pub(crate) fn connect_publisher(&self) -> Result<ScopedPublisher, ToolError> {
        Ok(ScopedPublisher(Publisher::connect(self.config.clone())?))
    }
}

impl ScopedAdmin {
    /// Fails with [`ToolError::NoSuchQueue`] if `queue` does not exist.
    pub fn require_queue(&self, queue: &str) -> Result<(), ToolError> {
        self.admin.check_queue(queue).map_err(|error| self.convert_error(queue, error))
    }

    /// Returns the depth of `queue`, or [`ToolError::NoSuchQueue`].
    pub fn query_depth(&self, queue: &str) -> Result<QueueDepth, ToolError> {
        self.admin.get_depth(queue).map_err(|error| self.convert_error(queue, error))
    }

    /// Returns the depth of `queue` once it has `ready_count` ready messages, or after `timeout`.
    pub fn wait_for_ready_count(
        &self,
        queue: &str,
        ready_count: u32,
        timeout: Duration,
    ) -> Result<QueueDepth, ToolError> {
        let started_at = Instant::now();
        loop {
            let depth = self.query_depth(queue)?;
            if depth.ready_count >= ready_count || started_at.elapsed() >= timeout {
                return Ok(depth);
            }
            thread::sleep(Duration::from_millis(1) + started_at.elapsed() / 8);
        }
    }

    fn convert_error(&self, queue: &str, error: AdminError) -> ToolError {
        if error.is_not_found() {
            ToolError::NoSuchQueue { queue: queue.into(), vhost: self.vhost.clone() }
        } else {
            error.into()
        }
    }
}

impl Deref for ScopedAdmin {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.admin
    }
}

impl Drop for ScopedAdmin {
    fn drop(&mut self) {
        // The operation has already awaited every response that it depends on.
        let _ = self.admin.close();
    }
}

impl Deref for ScopedPublisher {
    type Target = Publisher;

    fn deref(&self) -> &Publisher {
        &self.0
    }
}

impl Drop for ScopedPublisher {
    fn drop(&mut self) {
        // The operation has already awaited every confirm.
        let _ = self.0.close();
    }
}
