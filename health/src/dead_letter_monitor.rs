//! Detects expired messages that the broker cannot dead-letter out of a delay queue.

use crate::periodic::PeriodicThread;
use rabbitkit_core::{Declaration, QueueSpec, SmolStr, StallCause, StallImpact, Status, Topology};
use std::{
    collections::BTreeMap,
    fmt::Display,
    io,
    time::{Duration, Instant},
};

const STALL_CAUSE: StallCause = StallCause::DeadLettersStuck;
const POLLS_PER_THRESHOLD: u32 = 4;

/// Reports a degrading stall while a delay queue holds expired messages that the broker cannot
/// dead-letter to their target. AMQP does not expose them; the management API counts them in a
/// queue's `messages_dlx` field.
///
/// It polls on a dedicated thread. Any thread may call [`stop`](Self::stop). Dropping the last
/// clone also stops the monitor.
#[doc(alias = "DLX", alias = "messages_dlx")]
#[derive(Clone, Debug)]
#[must_use = "dropping a monitor stops it"]
pub struct DeadLetterMonitor(PeriodicThread);

impl DeadLetterMonitor {
    /// Monitors the delay queues in `topology`. A retry queue's stall is reported on its route in
    /// `status`, and any other on the publishing connection.
    ///
    /// `read_count` returns the `messages_dlx` of the named queue, or `None` if the queue or the
    /// field is absent. A queue is stalled once that count has stayed at or above a nonzero value
    /// for `threshold`, and until it is zero. Keep `threshold` well above the broker's statistics
    /// interval of 5 s; each queue is read four times per `threshold`.
    ///
    /// # Errors
    /// Fails if the thread cannot be spawned. A `read_count` error is logged and changes no stall.
    pub fn start<E: Display>(
        status: Status,
        topology: &Topology,
        threshold: Duration,
        mut read_count: impl FnMut(&str) -> Result<Option<u64>, E> + Send + 'static,
    ) -> io::Result<Self> {
        let specs = topology.declarations.iter().filter_map(|declaration| match declaration {
            Declaration::Queue(spec) => Some(spec),
            _ => None,
        });
        let mut queues_by_route: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for spec in specs.filter(|spec| is_delay_queue(spec, topology)) {
            let target =
                spec.arguments.get("x-dead-letter-routing-key").and_then(|key| key.as_str());
            let route = topology.consumed.iter().find(|queue| Some(queue.as_str()) == target);
            queues_by_route.entry(route.cloned()).or_default().push(DelayQueue::new(&spec.name));
        }
        let mut poller = Poller { status, threshold, queues_by_route, is_failing: false };
        let poll = move || poller.poll(&mut read_count);
        PeriodicThread::start("rabbitkit-dead-letters", threshold / POLLS_PER_THRESHOLD, poll)
            .map(Self)
    }

    /// Stops polling without blocking. The monitor's thread then clears its stalls.
    pub fn stop(&self) {
        self.0.stop();
    }
}

fn is_delay_queue(spec: &QueueSpec, topology: &Topology) -> bool {
    let strategy = spec.arguments.get("x-dead-letter-strategy").and_then(|value| value.as_str());
    strategy == Some("at-least-once")
        && spec.arguments.get("x-message-ttl").is_some()
        && !topology.consumed.contains(&spec.name)
}

struct Poller {
    status: Status,
    threshold: Duration,
    /// The key `None` stands for the publishing connection.
    queues_by_route: BTreeMap<Option<SmolStr>, Vec<DelayQueue>>,
    /// Whether a read failed in the last poll, so that an outage is logged once.
    is_failing: bool,
}

impl Poller {
    fn poll<E: Display>(&mut self, read_count: &mut impl FnMut(&str) -> Result<Option<u64>, E>) {
        let mut last_error = None;
        for (route, queues) in &mut self.queues_by_route {
            for queue in queues.iter_mut() {
                match read_count(&queue.name) {
                    Ok(count) => {
                        queue.record_count(count.unwrap_or(0), self.threshold, Instant::now())
                    }
                    Err(error) => last_error = Some(error),
                }
            }
            let stuck_queues = queues.iter().filter(|queue| queue.is_stuck);
            let details: Vec<_> = stuck_queues
                .map(|queue| format!("{} in queue {:?}", queue.count, queue.name))
                .collect();
            if details.is_empty() {
                self.status.clear_stall(route.as_deref(), STALL_CAUSE);
            } else {
                let detail = details.join(", ");
                self.status.report_stall(
                    route.as_deref(),
                    STALL_CAUSE,
                    StallImpact::Degrading,
                    &detail,
                    Instant::now(),
                );
            }
        }
        if let Some(error) = last_error.as_ref().filter(|_| !self.is_failing) {
            tracing::warn!(%error, "cannot read messages_dlx of a delay queue; retrying");
        }
        self.is_failing = last_error.is_some();
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        for route in self.queues_by_route.keys() {
            self.status.clear_stall(route.as_deref(), STALL_CAUSE);
        }
    }
}

struct DelayQueue {
    name: SmolStr,
    count: u64,
    /// A nonzero count, and the time since which the queue has held at least that many dead
    /// letters. A busy queue always has some in flight, but its count keeps reaching new minimums.
    low_water_mark: Option<(u64, Instant)>,
    is_stuck: bool,
}

impl DelayQueue {
    fn new(name: &str) -> Self {
        Self { name: name.into(), count: 0, low_water_mark: None, is_stuck: false }
    }

    fn record_count(&mut self, count: u64, threshold: Duration, now: Instant) {
        self.count = count;
        match self.low_water_mark {
            _ if count == 0 => {
                self.low_water_mark = None;
                self.is_stuck = false;
            }
            Some((lowest_count, since)) if count >= lowest_count => {
                self.is_stuck |= now - since >= threshold
            }
            _ => self.low_water_mark = Some((count, now)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether the queue is stuck after each of `counts`, which are a second apart.
    fn get_stuck_flags<const N: usize>(counts: [u64; N]) -> [u8; N] {
        let mut queue = DelayQueue::new("orders.retry.1s");
        let mut now = Instant::now();
        counts.map(|count| {
            now += Duration::from_secs(1);
            queue.record_count(count, Duration::from_secs(2), now);
            queue.is_stuck.into()
        })
    }

    #[test]
    fn non_decreasing_count_is_stuck_until_zero() {
        assert_eq!(get_stuck_flags([0, 3, 9, 3, 1, 0, 1]), [0, 0, 0, 1, 1, 0, 0]);
    }

    #[test]
    fn decreasing_count_is_not_stuck() {
        assert_eq!(get_stuck_flags([9, 12, 7, 8, 2, 0, 5, 5]), [0; 8]);
    }
}
