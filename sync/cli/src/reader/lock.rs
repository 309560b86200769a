//! The read lock of a queue. Two concurrent readers would reorder its messages.

use crate::{ToolError, UnsafeQueueReason};
use rabbitkit_sync::{Admin, AmqpError, Headers, QueueSpec};
use std::{thread, time::Duration};

/// The broker releases the lock of a killed process only after a delay, so acquiring is retried.
const MAX_ATTEMPTS: usize = 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(150);

/// Declares an exclusive queue named after `queue`, which exists until `admin` disconnects. A user
/// who lacks the permission to declare it continues without the lock.
pub(super) fn acquire_lock(admin: &Admin, queue: &str) -> Result<(), ToolError> {
    let spec = QueueSpec {
        name: format!("{}.rabbitkit-lock", &queue[..queue.floor_char_boundary(240)]).into(),
        durable: false,
        exclusive: true,
        auto_delete: false,
        arguments: Headers::new().with("x-queue-type", "classic"),
    };
    for _ in 0..MAX_ATTEMPTS {
        let Err(error) = admin.declare_queue(spec.clone()) else { return Ok(()) };
        match error.amqp_error().map(|amqp_error| amqp_error.code) {
            Some(AmqpError::RESOURCE_LOCKED) => thread::sleep(RETRY_INTERVAL),
            Some(_) => return Ok(()),
            None => return Err(error.into()),
        }
    }
    Err(UnsafeQueueReason::Locked.into_error(queue))
}
