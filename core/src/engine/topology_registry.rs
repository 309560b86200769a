//! The topology of the running routes, which changes as routes are added and removed.

use crate::{
    Declaration, Destination, Topology,
    command_queue::CommandQueue,
    publish::{PublishClient, QueueRenewer, RenewalTarget},
};
use std::time::{Duration, Instant};

/// The minimum time between two updates of the renewer, each of which reads the whole topology.
const RENEWER_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct TopologyRegistry {
    pub topology: Topology,
    /// Receives an item when a renewal finds a derived queue missing.
    pub missing_queue_events: CommandQueue<()>,
    /// The declarations from `Router::declare` of the initial router and of added routers without
    /// routes. They are never removed.
    unrouted_declarations: Vec<Declaration>,
    /// The client whose connection renews the derived queues, unless that is disabled.
    renewal_client: Option<PublishClient>,
    is_renewer_stale: bool,
    next_renewer_update_at: Instant,
}

impl TopologyRegistry {
    pub fn new(
        topology: Topology,
        unrouted_declarations: Vec<Declaration>,
        renewal_client: Option<PublishClient>,
        now: Instant,
    ) -> Self {
        let mut registry = Self {
            topology,
            missing_queue_events: CommandQueue::new(),
            unrouted_declarations,
            renewal_client,
            is_renewer_stale: true,
            next_renewer_update_at: now,
        };
        registry.update_renewer(now);
        registry
    }

    pub fn add(&mut self, added: Topology, unrouted_declarations: Vec<Declaration>) {
        extend_unique(&mut self.topology.declarations, added.declarations);
        extend_unique(&mut self.unrouted_declarations, unrouted_declarations);
        self.topology.consumed.extend(added.consumed);
        self.is_renewer_stale = true;
    }

    /// Removes the declarations of `route_topology` that are not in `remaining_topologies`, and
    /// returns them.
    pub fn remove<'a>(
        &mut self,
        route_topology: &Topology,
        remaining_topologies: impl Iterator<Item = &'a Topology> + Clone,
    ) -> Vec<Declaration> {
        let is_needed = |declaration: &Declaration| {
            self.unrouted_declarations.contains(declaration)
                || remaining_topologies
                    .clone()
                    .any(|other| other.declarations.contains(declaration))
        };
        let unneeded: Vec<_> =
            route_topology.declarations.iter().filter(|entry| !is_needed(entry)).collect();
        // The fallback of a delayed exchange has bindings that depend on the whole router.
        let should_remove = |declaration: &mut Declaration| {
            unneeded.contains(&&*declaration)
                || unneeded.iter().any(|endpoint| is_binding_of(declaration, endpoint))
                    && !is_needed(declaration)
        };
        let removed: Vec<_> = self.topology.declarations.extract_if(.., should_remove).collect();
        // The planner merges a dead-letter queue into an explicit declaration of the same queue.
        for declaration in &removed {
            let Declaration::Queue(spec) = declaration else { continue };
            let dead_letter_queue = Declaration::DeadLetterQueue(spec.name.clone());
            if is_needed(&dead_letter_queue)
                && !self.topology.declarations.contains(&dead_letter_queue)
            {
                self.topology.declarations.insert(0, dead_letter_queue);
            }
        }
        self.topology.consumed.retain(|queue| !route_topology.consumed.contains(queue));
        self.is_renewer_stale = true;
        removed
    }

    /// Sends the renewer its targets if they have changed. It has no timer, because a real driver
    /// polls every second and the test broker renews nothing.
    pub fn update_renewer(&mut self, now: Instant) {
        if self.is_renewer_stale
            && self.next_renewer_update_at <= now
            && let Some(client) = &self.renewal_client
        {
            self.is_renewer_stale = false;
            self.next_renewer_update_at = now + RENEWER_UPDATE_INTERVAL;
            let targets = RenewalTarget::find_all(&self.topology);
            client.start_renewer(QueueRenewer::new(
                targets,
                self.missing_queue_events.clone(),
                now,
            ));
        }
    }
}

fn extend_unique(declarations: &mut Vec<Declaration>, mut added: Vec<Declaration>) {
    added.retain(|declaration| !declarations.contains(declaration));
    declarations.append(&mut added);
}

/// Whether `declaration` is a binding from or to the queue or exchange `endpoint`.
fn is_binding_of(declaration: &Declaration, endpoint: &Declaration) -> bool {
    match (declaration, endpoint) {
        (Declaration::Binding(binding), Declaration::Exchange(spec)) => {
            binding.involves_exchange(&spec.name)
        }
        (Declaration::Binding(binding), Declaration::Queue(spec)) => {
            matches!(&binding.destination, Destination::Queue(name) if *name == spec.name)
        }
        _ => false,
    }
}
