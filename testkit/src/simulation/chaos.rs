//! Seeded random latency and fault injection.
//!
//! Each fault occurs on a real RabbitMQ or network, and none loses a message from a durable queue.

use crate::model::{Model, PublishFault, Reachability};
use fastrand::Rng;
use std::{collections::VecDeque, fmt, time::Duration};

const MAX_HISTORY_LEN: usize = 30;

pub(crate) struct Chaos {
    seed: u64,
    rng: Rng,
    max_latency_micros: u64,
    has_faults: bool,
    commands_until_fault: u64,
    /// The upper bound of `commands_until_fault`. Grows with each fault, so that a workload of any
    /// size completes.
    max_fault_interval: u64,
    outage_until: Option<Duration>,
    alarm_until: Option<Duration>,
    history: VecDeque<(Duration, &'static str)>,
}

impl Chaos {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let max_fault_interval = rng.u64(4..40);
        Self {
            seed,
            max_latency_micros: [0, 300, 5_000, 200_000][rng.usize(..4)],
            has_faults: true,
            commands_until_fault: rng.u64(1..=max_fault_interval),
            max_fault_interval,
            rng,
            outage_until: None,
            alarm_until: None,
            history: VecDeque::new(),
        }
    }

    pub fn without_faults(seed: u64, max_latency: Duration) -> Self {
        let max_latency_micros = max_latency.min(Duration::from_hours(1)).as_micros() as u64;
        Self {
            max_latency_micros,
            has_faults: false,
            commands_until_fault: u64::MAX,
            ..Self::new(seed)
        }
    }

    /// Returns a random latency. With faults enabled, half of the samples are zero, which
    /// produces bursts.
    pub(super) fn sample_latency(&mut self) -> Duration {
        if !self.has_faults {
            let max = self.max_latency_micros;
            return Duration::from_micros(self.rng.u64(max / 4..=max));
        }
        let max_micros = if self.rng.bool() { self.max_latency_micros } else { 0 };
        Duration::from_micros(self.rng.u64(..=max_micros))
    }

    pub(super) fn next_recovery_at(&self) -> Option<Duration> {
        self.outage_until.into_iter().chain(self.alarm_until).min()
    }

    pub(super) fn clear_expired_faults(&mut self, node: &mut Model) {
        if self.outage_until.take_if(|until| *until <= node.now()).is_some() {
            node.set_reachability(Reachability::Reachable);
        }
        if self.alarm_until.take_if(|until| *until <= node.now()).is_some() {
            node.set_alarm(false);
        }
    }

    /// Call before the node executes each command. Injects a fault when `commands_until_fault`
    /// reaches zero.
    pub fn count_command(&mut self, node: &mut Model) {
        self.commands_until_fault -= 1;
        if self.commands_until_fault > 0 {
            return;
        }
        self.max_fault_interval += self.max_fault_interval / 2;
        self.commands_until_fault = self.rng.u64(1..=self.max_fault_interval);
        if let Some(fault) = self.inject_random_fault(node) {
            self.history.push_front((node.now(), fault));
            self.history.truncate(MAX_HISTORY_LEN);
        }
    }

    fn inject_random_fault(&mut self, node: &mut Model) -> Option<&'static str> {
        let client_ids = node.list_connected_clients();
        let client_id = *self.rng.choice(&client_ids)?;
        // The range covers durations both below and above the usual 10 s timeout.
        let max_duration_millis = [100, 5_000, 40_000][self.rng.usize(..3)];
        let until = Some(node.now() + Duration::from_millis(self.rng.u64(..max_duration_millis)));
        Some(match self.rng.u8(..10) {
            0 | 1 => {
                node.reset_connection(client_id);
                "reset a connection"
            }
            2 => {
                node.silence_connection(client_id);
                "silenced a connection"
            }
            3 => {
                let is_refusing = self.rng.bool();
                node.set_reachability(if is_refusing {
                    Reachability::Refusing
                } else {
                    Reachability::Silent
                });
                for client_id in client_ids {
                    node.reset_connection(client_id);
                }
                self.outage_until = until;
                "began an outage"
            }
            4 => {
                node.close_channel(client_id, self.rng.u16(..).into());
                "closed a channel"
            }
            5 => {
                node.set_alarm(true);
                self.alarm_until = until;
                "raised a memory alarm"
            }
            6 => {
                node.inject_publish_fault(None, PublishFault::Nack);
                "scheduled a nack for the next publish"
            }
            7 => {
                node.inject_publish_fault(None, PublishFault::LoseConfirm);
                "scheduled the loss of the next confirm"
            }
            _ => {
                node.lose_next_ack(None);
                "scheduled the loss of the next ack"
            }
        })
    }
}

impl fmt::Display for Chaos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.has_faults {
            return writeln!(f, "latency seed {}", self.seed);
        }
        writeln!(f, "chaos seed {0}; reproduce it with `.chaos({0})`:", self.seed)?;
        self.history.iter().rev().try_for_each(|(at, fault)| writeln!(f, "  at {at:?}: {fault}"))
    }
}
