//! Declares the topology on the consuming connection, one declaration at a time.

use crate::{
    AmqpError, ConnectionError, Declaration, QueueSpec, Topology, TopologyError, TopologyMode,
    backoff::Backoff,
    connection::ConnectionManager,
    protocol::{Event, Generation, Method, ServerInfo},
    topology::ObsoleteQueue,
};
use smol_str::SmolStr;
use std::{
    collections::VecDeque,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

/// A pass requested this long after the previous one ended resets the backoff.
const BACKOFF_RESET_INTERVAL: Duration = Duration::from_secs(10);
/// The reply codes with which the broker closes a connection because of an invalid method.
const INVALID_METHOD_CODES: RangeInclusive<u16> = 501..=540;

/// Runs *passes* over the whole topology on a dedicated channel: after each connect, and whenever a
/// queue or exchange is found missing.
///
/// Until one pass has succeeded, a pass ends at its first error. A later one continues, so that one
/// invalid queue does not affect the others.
pub(super) struct TopologyDeclarer {
    pub mode: TopologyMode,
    pass: Option<DeclarationPass>,
    next_pass_at: Option<Instant>,
    backoff: Backoff,
    started_pass_count: u64,
    completed_pass_count: u64,
    last_pass_ended_at: Instant,
    has_succeeded: bool,
    /// The first error of the last completed pass.
    pub error: Option<TopologyError>,
}

#[derive(Default)]
struct DeclarationPass {
    channel: Option<Generation>,
    stage: PassStage,
    /// The queues that must not exist, which are checked first.
    obsolete_queues: Vec<ObsoleteQueue>,
    /// The remaining declarations, starting with the current one.
    declarations: VecDeque<Declaration>,
    consumed_queues: Vec<SmolStr>,
    /// Set when declaring a dead-letter queue failed, and a passive declare is tried instead.
    dlq_declare_error: Option<AmqpError>,
    error: Option<TopologyError>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum PassStage {
    #[default]
    Idle,
    Opening,
    CheckingObsoleteQueue,
    Declaring,
}

impl TopologyDeclarer {
    pub fn new(mode: TopologyMode, seed: u128, now: Instant) -> Self {
        Self {
            mode,
            pass: None,
            next_pass_at: None,
            backoff: Backoff::new(seed),
            started_pass_count: 0,
            completed_pass_count: 0,
            last_pass_ended_at: now,
            has_succeeded: false,
            error: None,
        }
    }

    /// Schedules an immediate pass, for a new connection. Returns the pass number.
    pub fn restart_pass(&mut self, now: Instant) -> u64 {
        self.pass = None;
        self.next_pass_at = Some(now);
        self.backoff.reset();
        self.started_pass_count + 1
    }

    /// Schedules a pass after the backoff delay, unless one is scheduled. Returns the pass number.
    pub fn request_pass(&mut self, now: Instant) -> u64 {
        if self.next_pass_at.is_none() {
            if self.pass.is_none() && now >= self.last_pass_ended_at + BACKOFF_RESET_INTERVAL {
                self.backoff.reset();
            }
            self.next_pass_at = Some(now + self.backoff.next_delay());
        }
        self.started_pass_count + 1
    }

    /// Cancels the running and the scheduled pass. Call when the connection is lost or closing.
    pub fn cancel_pass(&mut self) {
        self.pass = None;
        self.next_pass_at = None;
    }

    /// Removes from the running pass the matching declarations that follow the current one.
    pub fn skip_declarations(&mut self, is_skipped: impl Fn(&Declaration) -> bool) {
        if let Some(pass) = &mut self.pass
            && let Some(current) = pass.declarations.pop_front()
        {
            pass.declarations.retain(|declaration| !is_skipped(declaration));
            pass.declarations.push_front(current);
        }
    }

    pub fn has_completed(&self, pass: u64) -> bool {
        self.completed_pass_count >= pass
    }

    pub fn is_running(&self) -> bool {
        self.pass.is_some()
    }

    pub fn owns_channel(&self, channel: Generation) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.channel == Some(channel))
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.next_pass_at.filter(|_| self.pass.is_none())
    }

    /// Returns an error if the broker has closed the connection because of the current declaration.
    pub fn explain_connection_loss(&self, cause: &ConnectionError) -> Option<TopologyError> {
        let pass = self.pass.as_ref().filter(|pass| pass.stage == PassStage::Declaring)?;
        match cause {
            ConnectionError::Refused(cause) if INVALID_METHOD_CODES.contains(&cause.code) => Some(
                TopologyError::from_rejected_declaration(pass.declarations.front()?, cause.clone()),
            ),
            _ => None,
        }
    }

    /// Returns an error if `event` reports that a declaration or its channel failed.
    pub fn handle_event(&mut self, event: Event, now: Instant) -> Option<TopologyError> {
        let pass = self.pass.as_mut().filter(|pass| pass.channel == event.channel())?;
        let stage = std::mem::take(&mut pass.stage);
        let cause = match event {
            Event::ChannelClosed { cause, .. } => {
                pass.channel = None;
                Some(cause)
            }
            _ => None,
        };
        let error = match (stage, cause) {
            (PassStage::CheckingObsoleteQueue, None) => pass.obsolete_queues.pop()?.error,
            (PassStage::CheckingObsoleteQueue, Some(AmqpError { code: 1.., .. })) => {
                pass.obsolete_queues.pop();
                return None;
            }
            (PassStage::Declaring, None) => {
                pass.declarations.pop_front();
                pass.dlq_declare_error = None;
                return None;
            }
            (PassStage::Declaring, Some(cause @ AmqpError { code: 1.., .. })) => {
                pass.handle_rejection(cause, self.mode == TopologyMode::Verify)?
            }
            (_, None) => return None,
            (_, Some(cause)) => {
                self.pass = None;
                self.request_pass(now);
                return Some(TopologyError::from_amqp_error("a channel".into(), cause));
            }
        };
        if !self.has_succeeded {
            pass.obsolete_queues.clear();
            pass.declarations.clear();
        }
        pass.error.get_or_insert(error.clone());
        Some(error)
    }

    /// Starts a pass over `topology` if one is due, and sends its next method. Returns whether a
    /// pass has completed.
    pub fn advance(
        &mut self,
        topology: &Topology,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> bool {
        if self.pass.is_none()
            && self.next_pass_at.take_if(|next_pass_at| *next_pass_at <= now).is_some()
        {
            self.pass = Some(self.create_pass(topology));
            self.started_pass_count += 1;
        }
        let idle_pass = self.pass.as_mut().filter(|pass| pass.stage == PassStage::Idle);
        let (Some(pass), Some(server)) = (idle_pass, connection.get_unblocked_server()) else {
            return false;
        };
        if pass.declarations.is_empty() && pass.obsolete_queues.is_empty() {
            if let Some(channel) = pass.channel {
                connection.send_method(channel, Method::CloseChannel, now);
            }
            self.error = self.pass.take().and_then(|pass| pass.error);
            self.completed_pass_count = self.started_pass_count;
            self.last_pass_ended_at = now;
            self.has_succeeded |= self.error.is_none();
            if self.error.is_some() {
                self.request_pass(now);
            }
            return true;
        }
        let Some(channel) = pass.channel else {
            pass.channel = Some(connection.open_channel(now));
            pass.stage = PassStage::Opening;
            return false;
        };
        if let Some(queue) = pass.obsolete_queues.last() {
            connection.send_method(channel, Method::DeclareQueuePassive(queue.name.clone()), now);
            pass.stage = PassStage::CheckingObsoleteQueue;
            return false;
        }
        let Some(declaration) = pass.declarations.front() else { return false };
        let is_passive = self.mode == TopologyMode::Verify || pass.dlq_declare_error.is_some();
        connection.send_method(channel, to_method(declaration.clone(), is_passive, server), now);
        pass.stage = PassStage::Declaring;
        false
    }

    fn create_pass(&self, topology: &Topology) -> DeclarationPass {
        let is_sent = |declaration: &&Declaration| match self.mode {
            TopologyMode::Declare => true,
            TopologyMode::Verify => !matches!(declaration, Declaration::Binding(_)),
            TopologyMode::LeaveAlone => false,
        };
        DeclarationPass {
            obsolete_queues: if self.has_succeeded {
                Vec::new()
            } else {
                ObsoleteQueue::find_all(topology)
            },
            declarations: topology.declarations.iter().filter(is_sent).cloned().collect(),
            consumed_queues: topology.consumed.clone(),
            ..DeclarationPass::default()
        }
    }
}

impl DeclarationPass {
    /// Handles the rejection of the current declaration. Returns `None` if that is not an error.
    fn handle_rejection(
        &mut self,
        cause: AmqpError,
        is_verify_only: bool,
    ) -> Option<TopologyError> {
        let declaration = self.declarations.pop_front()?;
        let is_passive = is_verify_only
            || matches!(
                declaration,
                Declaration::ExistingQueue(_) | Declaration::ExistingExchange(_)
            );
        let error = match (&declaration, self.dlq_declare_error.take()) {
            (_, Some(declare_error)) => {
                TopologyError::from_rejected_declaration(&declaration, declare_error)
            }
            _ if is_passive && cause.code == AmqpError::NOT_FOUND => {
                TopologyError::Missing { subject: declaration.to_string() }
            }
            (Declaration::DeadLetterQueue(_), None) if !is_passive => {
                self.dlq_declare_error = Some(cause);
                self.declarations.push_front(declaration);
                return None;
            }
            // RabbitMQ 4.2.6 and 4.3.0 require configure permission for a passive declare. The
            // queue may still be readable, and `basic.consume` fails if it is not or is missing.
            (Declaration::ExistingQueue(name), None)
                if cause.code == AmqpError::ACCESS_REFUSED
                    && self.consumed_queues.contains(name) =>
            {
                return None;
            }
            _ => TopologyError::from_rejected_declaration(&declaration, cause),
        };
        // A binding would add a partition to the other layout, which would move its keys.
        if let (Declaration::Exchange(spec), TopologyError::PartitionsChanged { .. }) =
            (&declaration, &error)
        {
            self.declarations.retain(|remaining| {
                !matches!(remaining, Declaration::Binding(binding) if binding.involves_exchange(&spec.name))
            });
        }
        Some(error)
    }
}

fn to_method(declaration: Declaration, is_passive: bool, server: ServerInfo) -> Method {
    match declaration {
        Declaration::Exchange(spec) if is_passive => Method::DeclareExchangePassive(spec.name),
        Declaration::Exchange(spec) => Method::DeclareExchange(spec),
        Declaration::ExistingExchange(name) => Method::DeclareExchangePassive(name),
        Declaration::Queue(spec) if is_passive => Method::DeclareQueuePassive(spec.name),
        Declaration::Queue(spec) => Method::DeclareQueue(spec.adapt_to_version(server.version)),
        Declaration::DeadLetterQueue(name) if !is_passive => {
            Method::DeclareQueue(QueueSpec::for_dead_letters(name, server.version.major))
        }
        Declaration::DeadLetterQueue(name) | Declaration::ExistingQueue(name) => {
            Method::DeclareQueuePassive(name)
        }
        Declaration::Binding(spec) => Method::Bind(spec),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
    fn passive_declare_access_refused_is_ignored_for_consumed_queue() {
        for is_consumed in [true, false] {
            let mut topology = Topology::from_iter([Declaration::ExistingQueue("q".into())]);
            topology.consumed.extend(is_consumed.then(|| "q".into()));
            let now = Instant::now();
            let channel = Generation::default();
            let mut declarer = TopologyDeclarer::new(TopologyMode::Declare, 0, now);
            declarer.pass = Some(DeclarationPass {
                channel: Some(channel),
                stage: PassStage::Declaring,
                ..declarer.create_pass(&topology)
            });
            let text = "configure access to queue 'q' in vhost '/' refused for user 'u'".into();
            let cause = AmqpError { code: AmqpError::ACCESS_REFUSED, text };
            let error = declarer.handle_event(Event::ChannelClosed { channel, cause }, now);
            assert_eq!(error.is_none(), is_consumed);
            assert!(declarer.pass.unwrap().declarations.is_empty());
        }
    }
}
