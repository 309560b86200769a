//! The health checks, which turn a status snapshot into findings with a severity.

use crate::outbox::{list_connection_stalls, list_relay_stalls};
use rabbitkit_core::{
    ConnectionState, ConnectionStatus, ConsumerState, ConsumerStatus, Phase, Snapshot, Stall,
    StallImpact,
};
use std::{
    fmt,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// The service runs at reduced capacity, or is paused or draining intentionally.
    Degraded,
    /// The service cannot process messages, and a restart would not help.
    Unavailable,
    /// A handler or an event loop makes no progress, and only a restart helps. Fails liveness.
    Hung,
}

#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub severity: Severity,
    pub reason: String,
}

/// How long a handler or an event loop may make no progress before it counts as hung, which the
/// public API and the reasons call "wedged".
#[derive(Clone, Copy, Debug)]
pub(crate) struct LivenessTimeouts {
    pub handler: Duration,
    pub event_loop: Duration,
}

impl Default for LivenessTimeouts {
    /// The timeouts are equal, because a handler that blocks an async runtime's thread also blocks
    /// the event loop.
    fn default() -> Self {
        Self { handler: Duration::from_secs(300), event_loop: Duration::from_secs(300) }
    }
}

/// Returns the findings for `snapshot`, sorted by descending severity.
pub(crate) fn run_checks(
    snapshot: &Snapshot,
    timeouts: LivenessTimeouts,
    now: Instant,
) -> Vec<Finding> {
    let mut check = HealthCheck { timeouts, now, findings: Vec::new() };
    match snapshot.phase {
        Phase::Starting => check.add_finding(Severity::Unavailable, "starting".into()),
        Phase::Running => {}
        // Draining has its own timeout, and is expected to close the connections.
        Phase::Draining => return check.finish_with(Severity::Degraded, "draining"),
        Phase::Stopped => return check.finish_with(Severity::Unavailable, "stopped"),
    }
    if let Some(connection) = &snapshot.consuming {
        check.check_connection("consuming", connection);
        // An inline handler blocks the event loop while it runs, so `timeouts.handler` applies.
        let mut inline_routes = snapshot.consumers.iter().filter(|route| route.inline);
        if inline_routes.clone().next().is_none() {
            check.check_event_loop("consuming", connection, timeouts.event_loop);
        } else if inline_routes.all(|route| route.running.is_empty()) {
            check.check_event_loop(
                "consuming",
                connection,
                timeouts.event_loop.max(timeouts.handler),
            );
        }
    }
    if let Some(connection) = &snapshot.publishing {
        check.check_connection("publishing", connection);
        check.check_event_loop("publishing", connection, timeouts.event_loop);
    }
    check.check_stalls(format_args!("the outbox relay"), list_relay_stalls(snapshot));
    let is_connected =
        snapshot.consuming.iter().all(|connection| connection.state != ConnectionState::Connecting);
    for route in &snapshot.consumers {
        check.check_handlers(route);
        check.check_stalls(format_args!("queue {:?}", route.queue), &route.stalls);
        // During an outage, the connection's finding already covers every route.
        if is_connected {
            check.check_subscription(route);
        }
    }
    if let Some(error) = &snapshot.topology_error {
        check.add_finding(Severity::Degraded, format!("the topology cannot be declared: {error}"));
    }
    check.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    check.findings
}

struct HealthCheck {
    timeouts: LivenessTimeouts,
    now: Instant,
    findings: Vec<Finding>,
}

impl HealthCheck {
    fn add_finding(&mut self, severity: Severity, reason: String) {
        self.findings.push(Finding { severity, reason });
    }

    fn finish_with(mut self, severity: Severity, reason: &str) -> Vec<Finding> {
        self.add_finding(severity, reason.into());
        self.findings
    }

    fn check_stalls<'a>(
        &mut self,
        subject: fmt::Arguments<'_>,
        stalls: impl IntoIterator<Item = &'a Stall>,
    ) {
        for Stall { cause, impact, detail, since, .. } in stalls {
            let severity = match impact {
                StallImpact::Degrading => Severity::Degraded,
                StallImpact::Blocking => Severity::Unavailable,
            };
            let seconds = (self.now - *since).as_secs();
            self.add_finding(
                severity,
                format!("{subject} has been stalled for {seconds} s: {cause}: {detail}"),
            );
        }
    }

    fn check_connection(&mut self, role: &str, connection: &ConnectionStatus) {
        self.check_stalls(
            format_args!("the {role} connection"),
            list_connection_stalls(connection),
        );
        let seconds = (self.now - connection.since).as_secs();
        let (severity, state) = match (&connection.state, &connection.last_error) {
            (ConnectionState::Connected, _) => return,
            (ConnectionState::Blocked { reason }, _) => (
                Severity::Degraded,
                format!("has been blocked by a broker alarm for {seconds} s: {reason}"),
            ),
            (ConnectionState::Connecting, Some(error)) => (
                Severity::Unavailable,
                format!("to {} has been down for {seconds} s: {error}", connection.endpoint),
            ),
            (ConnectionState::Connecting, None) => {
                (Severity::Unavailable, "is not established yet".into())
            }
            _ => (Severity::Unavailable, "is closed".into()),
        };
        self.add_finding(severity, format!("the {role} connection {state}"));
    }

    fn check_event_loop(&mut self, role: &str, connection: &ConnectionStatus, timeout: Duration) {
        // A resource alarm can block a write, and a closed connection has no event loop.
        let should_be_polled =
            matches!(connection.state, ConnectionState::Connecting | ConnectionState::Connected);
        let time_since_poll = self.now - connection.last_poll_at;
        if should_be_polled && time_since_poll >= timeout {
            let seconds = time_since_poll.as_secs();
            self.add_finding(
                Severity::Hung,
                format!("the {role} loop has not run for {seconds} s"),
            );
        }
    }

    fn check_subscription(&mut self, route: &ConsumerStatus) {
        let (severity, state) = match (route.state, &route.last_error) {
            (ConsumerState::Subscribed, _) => return,
            (ConsumerState::Paused, _) => (Severity::Degraded, "is paused".into()),
            (_, Some(error)) => (Severity::Unavailable, format!("is not being consumed: {error}")),
            (_, None) => (Severity::Unavailable, "is not being consumed".into()),
        };
        self.add_finding(severity, format!("queue {:?} {state}", route.queue));
    }

    /// Each route has its own workers, so a route whose workers are all hung cannot recover.
    fn check_handlers(&mut self, route: &ConsumerStatus) {
        let run_times = route.running.iter().map(|started_at| self.now - *started_at);
        let hung_run_times: Vec<_> =
            run_times.filter(|run_time| *run_time >= self.timeouts.handler).collect();
        let Some(longest_seconds) = hung_run_times.iter().max().map(Duration::as_secs) else {
            return;
        };
        let queue = &route.queue;
        let hung_count = hung_run_times.len();
        let worker_count = route.concurrency;
        self.add_finding(
            if hung_count >= worker_count { Severity::Hung } else { Severity::Degraded },
            format!(
                "queue {queue:?} has {hung_count} of {worker_count} handlers wedged, \
                 for up to {longest_seconds} s"
            ),
        );
    }
}
