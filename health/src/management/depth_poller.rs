//! Exports queue depths from the management API as a gauge.

use super::{ManagementClient, ManagementError};
use crate::periodic::PeriodicThread;
use metrics::{Unit, describe_gauge, gauge};
use parking_lot::Mutex;
use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

const GAUGE_NAME: &str = "rabbitkit_queue_messages";

/// The message counts of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Depth {
    /// The number of messages that are ready for delivery.
    pub ready: u64,
    /// The number of delivered messages that are not yet acknowledged.
    pub unacked: u64,
}

/// Polls queue depths on a dedicated thread, and records them in the gauge
/// `rabbitkit_queue_messages`. Any thread may use it. Dropping the last clone stops it.
///
/// A depth that cannot be read is NaN in the gauge and `None` from [`depth`](Self::depth), never a
/// stale value.
#[doc(alias = "queue length", alias = "backlog", alias = "consumer lag")]
#[derive(Clone, Debug)]
#[must_use = "dropping a poller stops it"]
pub struct DepthPoller {
    depths: Arc<Mutex<BTreeMap<String, Depth>>>,
    thread: PeriodicThread,
}

impl DepthPoller {
    /// Reads the depths of `queues` immediately, and then every `interval`.
    ///
    /// # Errors
    /// Fails if the thread cannot be spawned. A failed poll is logged and retried.
    pub fn start(
        client: ManagementClient,
        vhost: impl Into<String>,
        queues: impl IntoIterator<Item = impl Into<String>>,
        interval: Duration,
    ) -> io::Result<Self> {
        let mut state = PollerState {
            client,
            vhost: vhost.into(),
            queues: queues.into_iter().map(Into::into).collect(),
            depths: Arc::default(),
            is_failing: false,
        };
        let depths = state.depths.clone();
        let thread = PeriodicThread::start("rabbitkit-depths", interval, move || state.poll())?;
        Ok(Self { depths, thread })
    }

    /// Returns the depth of `queue` at the last poll.
    pub fn depth(&self, queue: &str) -> Option<Depth> {
        self.depths.lock().get(queue).copied()
    }

    /// Stops polling without blocking.
    pub fn stop(&self) {
        self.thread.stop();
    }
}

struct PollerState {
    client: ManagementClient,
    vhost: String,
    queues: Vec<String>,
    depths: Arc<Mutex<BTreeMap<String, Depth>>>,
    is_failing: bool,
}

impl PollerState {
    fn poll(&mut self) {
        let result = self.fetch_depths();
        // Logs only the first of consecutive failures.
        if let Err(error) = &result
            && !self.is_failing
        {
            tracing::warn!(%error, "cannot read queue depths; retrying");
        }
        self.is_failing = result.is_err();
        self.store_depths(result.unwrap_or_default());
    }

    fn fetch_depths(&self) -> Result<BTreeMap<String, Depth>, ManagementError> {
        let mut depths = BTreeMap::new();
        for name in &self.queues {
            let queue = self.client.queue(&self.vhost, name)?;
            if let Some(queue) = queue
                && let Some(ready) = queue.ready
                && let Some(unacked) = queue.unacked
            {
                depths.insert(name.clone(), Depth { ready, unacked });
            }
        }
        Ok(depths)
    }

    fn store_depths(&self, depths: BTreeMap<String, Depth>) {
        describe_gauge!(GAUGE_NAME, Unit::Count, "Messages in a queue, from the management API");
        for queue in &self.queues {
            let depth = depths.get(queue);
            let counts = [
                ("ready", depth.map(|depth| depth.ready)),
                ("unacked", depth.map(|depth| depth.unacked)),
            ];
            for (state, count) in counts {
                let vhost = self.vhost.clone();
                let queue = queue.clone();
                gauge!(GAUGE_NAME, "vhost" => vhost, "queue" => queue, "state" => state)
                    .set(count.map_or(f64::NAN, |count| count as f64));
            }
        }
        *self.depths.lock() = depths;
    }
}

/// Resets the depths to unknown, because they are no longer refreshed.
impl Drop for PollerState {
    fn drop(&mut self) {
        self.store_depths(BTreeMap::new());
    }
}
