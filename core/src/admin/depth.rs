//! Queries a queue's depth, and detects the false zero that a slow quorum queue causes.

use super::{
    AdminClient, client::ROUND_TRIP_METHOD, error_context::ErrorContext, validation::validate_name,
};
use crate::protocol::{Method, MethodResponse};
use crate::{AdminError, AdminErrorKind};
use std::time::Duration;

/// The broker waits this long for a quorum queue, and then reports 0 messages and 0 consumers.
const BROKER_STAT_TIMEOUT: Duration = Duration::from_millis(250);

/// The counts that a passive `queue.declare` reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QueueDepth {
    /// The number of ready messages. Unacked messages are not included.
    pub ready_count: u32,
    /// The number of consumers.
    pub consumer_count: u32,
}

impl AdminClient {
    /// Returns the depth of `queue`.
    pub async fn get_depth(&self, queue: &str) -> Result<QueueDepth, AdminError> {
        ErrorContext::for_queue("passive queue.declare", queue).wrap(self.query_depth(queue)).await
    }

    /// Repeats the query, for up to `io_timeout`, while a result of zero took long enough to come
    /// from [`BROKER_STAT_TIMEOUT`].
    pub(super) async fn query_depth(&self, queue: &str) -> Result<QueueDepth, AdminErrorKind> {
        validate_name(queue)?;
        let deadline = self.runtime().now() + self.io_timeout();
        loop {
            let timed = self.invoke(Method::DeclareQueuePassive(queue.into())).await?;
            let depth = match timed.response {
                MethodResponse::QueueDeclared { message_count, consumer_count, .. } => {
                    QueueDepth { ready_count: message_count, consumer_count }
                }
                _ => QueueDepth::default(),
            };
            if depth != QueueDepth::default()
                || timed.round_trip < BROKER_STAT_TIMEOUT
                || timed.round_trip < self.measure_round_trip().await? + BROKER_STAT_TIMEOUT / 2
            {
                return Ok(depth);
            }
            if self.runtime().now() >= deadline {
                return Err(AdminErrorKind::TimedOut(self.io_timeout()));
            }
        }
    }

    /// Returns the shortest of three round trips that involve no queue.
    async fn measure_round_trip(&self) -> Result<Duration, AdminErrorKind> {
        let mut shortest = Duration::MAX;
        for _ in 0..3 {
            shortest = shortest.min(self.invoke(ROUND_TRIP_METHOD).await?.round_trip);
        }
        Ok(shortest)
    }
}
