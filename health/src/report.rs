//! The result of the health checks, and its JSON form.

use crate::{
    checks::{Finding, LivenessTimeouts, Severity, run_checks},
    outbox::{list_connection_stalls, list_relay_stalls},
};
use rabbitkit_core::{ConnectionStatus, ConsumerStatus, OutboxStatus, Snapshot, Stall};
use serde::Serialize;
use serde_json::{Value, json};
use std::{fmt, time::Instant};

/// The overall health of a service, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Every check passes.
    Healthy,
    /// Blocked by a resource alarm, paused, draining, with some handlers wedged, partly stalled, or
    /// unable to redeclare its topology.
    Degraded,
    /// Starting, stopped, disconnected, not consuming a queue, fully stalled, or wedged.
    Unhealthy,
}

impl Health {
    /// Returns the value of the `status` field in probe responses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Unhealthy => "unhealthy",
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The result of the health checks at one point in time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The overall health.
    pub health: Health,
    /// The liveness result, which is `false` only if the process needs a restart.
    pub live: bool,
    /// The readiness result: running, connected, not blocked, subscribed on every route, and
    /// without a blocking stall.
    pub ready: bool,
    /// A description of each failed check, in order of descending severity.
    pub reasons: Vec<String>,
    /// The status that was checked.
    pub snapshot: Snapshot,
    /// The number of leading `reasons` that fail liveness.
    hung_count: usize,
    created_at: Instant,
}

impl Report {
    pub(crate) fn new(snapshot: Snapshot, timeouts: LivenessTimeouts, created_at: Instant) -> Self {
        let findings = run_checks(&snapshot, timeouts, created_at);
        let hung_count =
            findings.iter().filter(|finding| finding.severity == Severity::Hung).count();
        let health = match findings.first() {
            None => Health::Healthy,
            Some(Finding { severity: Severity::Degraded, .. }) => Health::Degraded,
            Some(_) => Health::Unhealthy,
        };
        let reasons = findings.into_iter().map(|finding| finding.reason).collect();
        Self {
            health,
            live: hung_count == 0,
            ready: snapshot.is_ready(),
            reasons,
            snapshot,
            hung_count,
            created_at,
        }
    }

    pub(crate) fn serialize_liveness(&self) -> (bool, Value) {
        serialize_probe_result(self.live, &self.reasons[..self.hung_count])
    }

    pub(crate) fn serialize_readiness(&self) -> (bool, Value) {
        serialize_probe_result(self.ready, if self.ready { &[] } else { &self.reasons })
    }

    pub(crate) fn serialize_details(&self) -> (bool, Value) {
        let Snapshot { phase, consuming, publishing, consumers, outbox, .. } = &self.snapshot;
        let [consuming, publishing] = [consuming, publishing]
            .map(|status| status.as_ref().map(|status| self.serialize_connection(status)));
        let consumers = consumers.iter().map(|route| self.serialize_consumer(route));
        let body = json!({
            "status": self.health,
            "reasons": self.reasons,
            "live": self.live,
            "ready": self.ready,
            "phase": phase.as_str(),
            "connections": { "consuming": consuming, "publishing": publishing },
            "consumers": Value::from_iter(consumers),
            "outbox": outbox.as_ref().map(|status| self.serialize_outbox(status)),
        });
        (self.health != Health::Unhealthy, body)
    }

    fn serialize_connection(&self, status: &ConnectionStatus) -> Value {
        json!({
            "state": status.state.as_str(),
            "seconds_in_state": (self.created_at - status.since).as_secs(),
            "endpoint": status.endpoint,
            "reconnects": status.reconnects,
            "unconfirmed": status.unconfirmed,
            "last_error": status.last_error.as_ref().map(ToString::to_string),
            "stalls": self.serialize_stalls(list_connection_stalls(status)),
        })
    }

    fn serialize_consumer(&self, status: &ConsumerStatus) -> Value {
        let longest_seconds =
            status.running.iter().min().map(|started_at| (self.created_at - *started_at).as_secs());
        json!({
            "queue": status.queue,
            "state": status.state.as_str(),
            "prefetch": status.prefetch,
            "in_flight": status.in_flight,
            "concurrency": status.concurrency,
            "running": status.running.len(),
            "longest_running_seconds": longest_seconds,
            "last_error": status.last_error,
            "stalls": self.serialize_stalls(&status.stalls),
        })
    }

    fn serialize_outbox(&self, status: &OutboxStatus) -> Value {
        json!({
            "active": status.is_active,
            "backlog": status.backlog.message_count,
            "oldest_age_seconds": status.backlog.oldest_age.map(|age| age.as_secs_f64()),
            "parked": status.backlog.parked_count,
            "stalls": self.serialize_stalls(list_relay_stalls(&self.snapshot)),
        })
    }

    fn serialize_stalls<'a>(&self, stalls: impl IntoIterator<Item = &'a Stall>) -> Value {
        Value::from_iter(stalls.into_iter().map(|stall| {
            json!({
                "cause": stall.cause.as_str(),
                "impact": stall.impact.as_str(),
                "detail": stall.detail,
                "seconds": (self.created_at - stall.since).as_secs(),
            })
        }))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.reasons.is_empty() {
            write!(f, "{}", self.health)
        } else {
            write!(f, "{}: {}", self.health, self.reasons.join("; "))
        }
    }
}

fn serialize_probe_result(is_passing: bool, reasons: &[String]) -> (bool, Value) {
    let status = if is_passing { Health::Healthy } else { Health::Unhealthy };
    (is_passing, json!({ "status": status, "reasons": reasons }))
}
