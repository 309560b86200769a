//! Records the settlement and any failure of each delivery.

use rabbitkit_core::{Failure, Settled, Settlement};
use std::{collections::BTreeMap, fmt};

/// The number of most recent settlements that a report lists for each route.
const REPORTED_SETTLEMENT_COUNT: usize = 10;

/// Keyed by queue name.
#[derive(Default)]
pub(crate) struct SettlementLog(pub BTreeMap<String, RouteLog>);

#[derive(Default)]
pub(crate) struct RouteLog {
    pub settlements: Vec<Settlement>,
    pub failures: Vec<Failure>,
}

impl SettlementLog {
    pub fn record(&mut self, settled: Settled<'_>) {
        let route = match self.0.get_mut(settled.queue) {
            Some(route) => route,
            None => self.0.entry(settled.queue.into()).or_default(),
        };
        route.settlements.push(settled.settlement);
        route.failures.extend(settled.failure.cloned());
    }
}

impl fmt::Display for SettlementLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "settlements:")?;
        for (queue, RouteLog { settlements, failures }) in &self.0 {
            let latest =
                &settlements[settlements.len().saturating_sub(REPORTED_SETTLEMENT_COUNT)..];
            writeln!(f, "  {queue:?}: {} total, most recent {latest:?}", settlements.len())?;
            if let Some(failure) = failures.last() {
                writeln!(f, "    last failure: {:?}", failure.to_string())?;
            }
        }
        Ok(())
    }
}
