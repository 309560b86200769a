//! Counts and purges a queue's ready messages.

use crate::{Tool, ToolError, UnsafeQueueReason};

impl Tool {
    /// Returns the number of ready messages in `queue`.
    pub fn depth(&self, queue: &str) -> Result<u32, ToolError> {
        Ok(self.connect_admin()?.query_depth(queue)?.ready_count)
    }

    /// Permanently deletes the ready messages of `queue`, and returns their number. Deletes nothing
    /// if there are more than `max_depth`, such as the number that an operator has just confirmed.
    pub fn purge(&self, queue: &str, max_depth: Option<u32>) -> Result<u32, ToolError> {
        let admin = self.connect_admin()?;
        let ready_count = admin.query_depth(queue)?.ready_count;
        if max_depth.is_some_and(|max_depth| ready_count > max_depth) {
            return Err(UnsafeQueueReason::DepthIncreased(ready_count).into_error(queue));
        }
        // A quorum queue without a leader also reports 0, so that count never justifies a purge.
        if max_depth.is_some() && ready_count == 0 {
            return Ok(0);
        }
        Ok(admin.purge_queue(queue)?)
    }
}
