//! The schedule of kills, and the measurement of each recovery.

use crate::{deployment::Deployment, instance::Progress};
use rabbitkit_conformance::{millis, secs};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use std::{
    fmt, iter,
    time::{Duration, Instant, SystemTime},
};

const RECOVERY_TIMEOUT: Duration = secs(120);

#[derive(Clone, Copy)]
pub enum Target {
    /// The index of an instance.
    Service(usize),
    BothServices,
    Database,
    Broker,
}

/// A row of the report's table of recovery times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Category {
    ActiveService,
    StandbyService,
    BothServices,
    Database,
    Broker,
}

impl Category {
    pub const ALL: [Self; 5] = [
        Self::ActiveService,
        Self::StandbyService,
        Self::BothServices,
        Self::Database,
        Self::Broker,
    ];
}

#[derive(Clone, Copy)]
pub struct Recovery {
    pub category: Category,
    /// The time from a service's kill, or from a server's restart, until a handler receives an
    /// event that was created later. `None` after `RECOVERY_TIMEOUT`.
    pub duration: Option<Duration>,
}

/// Returns each kill's target, and the delay before it. Servers are killed less often than services
/// because they restart slowly.
pub fn create_schedule(kill_count: usize, seed: u64) -> Vec<(Target, Duration)> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut targets: Vec<_> =
        [(Target::Broker, 40), (Target::Database, 14), (Target::BothServices, 20)]
            .into_iter()
            .flat_map(|(target, period)| iter::repeat_n(target, kill_count.div_ceil(period)))
            .chain([Target::Service(0), Target::Service(1)].into_iter().cycle())
            .take(kill_count)
            .collect();
    targets.shuffle(&mut rng);
    targets.into_iter().map(|target| (target, millis(rng.random_range(0..400)))).collect()
}

/// Sends SIGKILL to `target`, restarts it, and waits until both services work again.
pub fn kill_and_recover(target: Target, deployment: &mut Deployment) -> Recovery {
    let category = match target {
        Target::Service(index) => {
            let instance = &mut deployment.instances[index];
            instance.kill();
            let was_active = instance.get_progress().is_relay_active;
            instance.restart();
            if was_active { Category::ActiveService } else { Category::StandbyService }
        }
        Target::BothServices => {
            for instance in &mut deployment.instances {
                instance.kill();
                instance.restart();
            }
            Category::BothServices
        }
        Target::Database => {
            deployment.postgres.kill();
            deployment.postgres.restart();
            Category::Database
        }
        Target::Broker => {
            deployment.node.kill();
            deployment.node.restart();
            Category::Broker
        }
    };
    Recovery { category, duration: measure_recovery(deployment) }
}

pub fn measure_recovery(deployment: &mut Deployment) -> Option<Duration> {
    let started_at = Instant::now();
    let threshold = Some(SystemTime::now());
    let has_new_event = |progress: &Progress| progress.newest_received > threshold;
    let is_relaying = deployment.wait_until(RECOVERY_TIMEOUT, |deployment| {
        deployment.get_progress().iter().any(has_new_event)
    });
    let duration = started_at.elapsed();
    let has_recovered = is_relaying
        && deployment.wait_until(RECOVERY_TIMEOUT, |deployment| {
            deployment.get_progress().iter().all(|progress| progress.has_started)
        });
    has_recovered.then_some(duration)
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ActiveService => "the service with the active relay",
            Self::StandbyService => "the other service",
            Self::BothServices => "both services",
            Self::Database => "PostgreSQL",
            Self::Broker => "RabbitMQ",
        })
    }
}
