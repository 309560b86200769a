//! The interface through which a scenario controls a service and its RabbitMQ.

use crate::{HandlerMode, Recorder};
use rabbitkit_core::{DeadLetter, IntoBody, Router, prelude::*};
use std::time::Duration;

/// Long enough for a loaded machine. A passing test never reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns a duration of `count` milliseconds.
pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Returns a duration of `count` seconds.
pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The settings for the next service that a harness starts.
pub struct HarnessOptions {
    /// Modifies the harness's base configuration.
    pub config: Box<dyn Fn(Config) -> Config + Send>,
    /// The drain timeout.
    pub drain_timeout: Duration,
}

impl Default for HarnessOptions {
    fn default() -> Self {
        Self { config: Box::new(|config| config), drain_timeout: secs(25) }
    }
}

/// An isolated RabbitMQ, real or in memory, with at most one service running on it.
pub trait TestHarness: Default {
    /// The router mode: `Blocking` or `Async`.
    type Mode: HandlerMode;

    /// Returns the settings, which must be changed before the first start.
    fn options(&mut self) -> &mut HarnessOptions;

    /// Stops the previous service, if any, and starts one for `router`. Queues are preserved.
    fn try_start(&mut self, router: Router<Self::Mode>) -> Result<(), Error>;

    /// Drains and stops the service.
    fn stop(&mut self) -> Result<(), Error>;

    /// Returns the service's handle.
    fn handle(&self) -> Handle;

    /// Publishes `message` from outside the service.
    fn try_send(&mut self, message: Outgoing) -> Result<(), PublishError>;

    /// Returns the number of ready messages in `queue`.
    fn get_depth(&mut self, queue: &str) -> usize;

    /// Returns the ready messages in `queue`. An implementation may also remove them.
    fn get_messages(&mut self, queue: &str) -> Vec<Message>;

    /// Deletes `queue`.
    fn delete_queue(&mut self, queue: &str);

    /// Resets the service's connections.
    fn cut_connections(&mut self);

    /// Advances real or virtual time by `duration`.
    fn advance_time(&mut self, duration: Duration);

    /// Returns RabbitMQ's major version.
    fn get_major_version(&mut self) -> u32 {
        4
    }

    /// Returns whether time is virtual, so that a decision based on measured durations is
    /// deterministic.
    fn has_virtual_clock(&self) -> bool {
        false
    }

    /// Returns whether the broker is the model of RabbitMQ 4.3.
    fn is_rabbitmq_4_3(&self) -> bool {
        false
    }

    /// Sets the function that modifies the service's configuration.
    fn configure(&mut self, change: impl Fn(Config) -> Config + Send + 'static) {
        self.options().config = Box::new(change);
    }

    /// Calls [`try_start`](Self::try_start) and panics on an error.
    #[track_caller]
    fn start(&mut self, router: Router<Self::Mode>) {
        self.try_start(router).unwrap();
    }

    /// Returns the service's status.
    fn status(&self) -> Status {
        self.handle().status()
    }

    /// Calls [`try_send`](Self::try_send) and panics on an error.
    #[track_caller]
    fn send(&mut self, message: Outgoing) {
        self.try_send(message).unwrap();
    }

    /// Calls [`send`](Self::send) for a message with default properties.
    #[track_caller]
    fn publish(&mut self, exchange: &str, routing_key: &str, body: impl IntoBody) {
        self.send(Outgoing::new(exchange, routing_key, body));
    }

    /// Publishes each number in `range` to `queue`, in order, as JSON.
    #[track_caller]
    fn publish_numbers(&mut self, queue: &str, range: std::ops::Range<u32>) {
        for number in range {
            self.publish("", queue, Json(number));
        }
    }

    /// Advances time until `condition` holds. Panics with `description` after 60 s.
    #[track_caller]
    fn wait_until(&mut self, description: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        for _ in 0..WAIT_TIMEOUT.div_duration_f64(POLL_INTERVAL) as u32 {
            if condition(self) {
                return;
            }
            self.advance_time(POLL_INTERVAL);
        }
        panic!(
            "timed out after {WAIT_TIMEOUT:?} waiting until {description}: {:#?}",
            self.status()
        );
    }

    /// Waits until `recorder` has at least `count` entries, and returns all of its entries.
    #[track_caller]
    fn wait_for_entries<T: Clone>(&mut self, recorder: &Recorder<T>, count: usize) -> Vec<T> {
        self.wait_until(&format!("{count} entries are recorded"), |_| recorder.count() >= count);
        recorder.entries()
    }

    /// Waits until exactly `count` messages are ready in `queue`.
    #[track_caller]
    fn wait_for_depth(&mut self, queue: &str, count: usize) {
        let description = format!("queue {queue} has {count} ready messages");
        self.wait_until(&description, |harness| harness.get_depth(queue) == count);
    }

    /// Waits until the dead-letter queue of `queue` has exactly `count` messages, and returns them.
    #[track_caller]
    fn wait_for_dead_letters(&mut self, queue: &str, count: usize) -> Vec<DeadLetter> {
        let queue = format!("{queue}.dlq");
        self.wait_for_depth(&queue, count);
        self.get_messages(&queue).into_iter().map(DeadLetter::read).collect()
    }

    /// Waits until the service is ready.
    #[track_caller]
    fn wait_until_ready(&mut self) {
        self.wait_until("the service is ready", |harness| harness.status().is_ready());
    }
}
