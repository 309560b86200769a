//! The injected faults, and the measurement of each deployment's recovery time.

use crate::{
    deployment::Deployment,
    measure_until,
    workload::{MessageKind, Route},
};
use rabbitkit_conformance::{millis, secs};
use rabbitkit_testkit::live::{Cluster, FaultProxy};
use std::{
    fmt, thread,
    time::{Duration, SystemTime},
};

const RECOVERY_TIMEOUT: Duration = secs(120);
/// Longer than the two missed heartbeats that close a connection.
const BLACKHOLE_DURATION: Duration = secs(5);
const ALARM_DURATION: Duration = secs(1);
/// The restarts of one rolling deployment, which alternate between the replicas.
const RESTART_COUNT: usize = 6;
const RESTART_INTERVAL: Duration = millis(100);

/// The recovery time of each deployment, or `None` if it did not recover.
pub type RecoveryTimes = [Option<Duration>; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    NodeKill,
    ConnectionReset,
    Blackhole,
    Alarm,
    CleanRestarts,
    ConsumerKill,
    Poison(Route),
}

impl Fault {
    pub const CYCLE: [Self; 7] = [
        Self::NodeKill,
        Self::ConnectionReset,
        Self::Blackhole,
        Self::Alarm,
        Self::CleanRestarts,
        Self::ConsumerKill,
        Self::Poison(Route::Ordered),
    ];
    /// Runs last because it aborts the consumer whose memory is measured.
    pub const LAST: Self = Self::Poison(Route::Unordered);

    pub fn create_schedule(fault_count: usize) -> impl Iterator<Item = Self> {
        Self::CYCLE.into_iter().cycle().take(fault_count - 1).chain([Self::LAST])
    }

    /// Injects the fault, waits for the deployments to recover, and leaves every node running.
    pub fn inject(
        self,
        round: usize,
        cluster: &Cluster,
        deployments: &mut [Deployment; 2],
    ) -> RecoveryTimes {
        let started_at = SystemTime::now();
        let recovery = self.inject_and_measure(round, cluster, deployments);
        if !matches!(self, Self::Alarm | Self::CleanRestarts) {
            for deployment in deployments {
                deployment.record_unclean_period(started_at..SystemTime::now());
            }
        }
        recovery
    }

    fn inject_and_measure(
        self,
        round: usize,
        cluster: &Cluster,
        deployments: &mut [Deployment; 2],
    ) -> RecoveryTimes {
        let cycle_index = round / Self::CYCLE.len();
        let for_each_proxy = |action: fn(&FaultProxy)| {
            deployments.iter().flat_map(|deployment| &deployment.proxies).for_each(action)
        };
        match self {
            Self::NodeKill => {
                let route = Route::ALL[cycle_index / 2 % 2];
                let leader = deployments[cycle_index % 2].get_leader(route).unwrap_or_default();
                let is_leader =
                    |index: &usize| leader.starts_with(&format!("rabbit{}@", index + 1));
                let node = &cluster[(0..cluster.len()).find(is_leader).unwrap_or(0)];
                node.kill();
                let recovery = measure_recovery(deployments);
                node.restart();
                return recovery;
            }
            Self::ConnectionReset => for_each_proxy(|proxy| proxy.cut()),
            Self::Blackhole => {
                for_each_proxy(|proxy| proxy.silence());
                thread::sleep(BLACKHOLE_DURATION);
                for_each_proxy(|proxy| proxy.restore());
            }
            Self::Alarm => {
                let node = &cluster[round % cluster.len()];
                node.raise_memory_alarm();
                thread::sleep(ALARM_DURATION);
                node.clear_memory_alarm();
            }
            Self::CleanRestarts => thread::scope(|scope| {
                for Deployment { replicas, .. } in deployments.iter_mut() {
                    scope.spawn(|| {
                        for restart_index in 0..RESTART_COUNT {
                            replicas[restart_index % 2].terminate_and_restart();
                            thread::sleep(RESTART_INTERVAL);
                        }
                    });
                }
            }),
            Self::ConsumerKill => {
                for deployment in deployments.iter_mut() {
                    deployment.replicas[cycle_index % 2].kill_and_restart();
                }
            }
            Self::Poison(route) => {
                let times = measure_poison_message(route, deployments);
                let recovery = measure_recovery(deployments);
                return [0, 1].map(|index| Some(times[index]? + recovery[index]?));
            }
        }
        measure_recovery(deployments)
    }
}

/// Publishes a poison message, and returns the time until it is dead-lettered.
fn measure_poison_message(route: Route, deployments: &mut [Deployment; 2]) -> RecoveryTimes {
    let previous_counts =
        deployments.each_ref().map(|deployment| deployment.count_poison_messages(route));
    let mut admins = deployments.each_ref().map(Deployment::connect_admin);
    for deployment in deployments.iter() {
        deployment.enqueue_messages(route, MessageKind::Poison, 1);
    }
    measure_until(RECOVERY_TIMEOUT, deployments, |index, deployment| {
        deployment.collect_dead_letters(&mut admins[index]);
        deployment.has_dead_lettered_poison(route, previous_counts[index])
    })
}

/// Returns the time until each consumer has handled a message issued after this call.
fn measure_recovery(deployments: &mut [Deployment; 2]) -> RecoveryTimes {
    let next_numbers = deployments.each_ref().map(Deployment::get_next_numbers);
    measure_until(RECOVERY_TIMEOUT, deployments, |index, deployment| {
        deployment.has_reached(next_numbers[index])
    })
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NodeKill => "kill -9 of a queue's leader node",
            Self::ConnectionReset => "all connections reset",
            Self::Blackhole => "all connections blackholed",
            Self::Alarm => "memory alarm",
            Self::CleanRestarts => "rolling SIGTERM restarts",
            Self::ConsumerKill => "kill -9 of a consumer",
            Self::Poison(Route::Ordered) => "poison message on the ordered route",
            Self::Poison(Route::Unordered) => "poison message on the unordered route",
        })
    }
}
