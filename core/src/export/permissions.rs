//! Computes the least-privilege permissions of a router.

use crate::{
    BindingSpec, Declaration, Destination, FieldValue, Headers, QueueSpec, Router, TopologyError,
    TopologyMode,
    publish::RenewalTarget,
    topology::{QueueSource, RoutePlan, format_members_queue_name},
};
use std::{collections::BTreeSet, fmt};

/// The name under which permissions refer to the default exchange.
const DEFAULT_EXCHANGE: &str = "amq.default";
/// Matches the names that the broker gives to server-named queues.
const SERVER_NAMED_PATTERN: &str = r"amq\.gen-.*";

/// The configure, write and read permissions that a router needs, as RabbitMQ's regular
/// expressions.
///
/// They cover its declarations, its consumers, and republishing to its retry and dead-letter
/// queues. Add the exchanges that its handlers publish to with [`publish_to`](Self::publish_to).
/// `Display` prints the three shell-quoted patterns that `rabbitmqctl set_permissions USER` takes.
///
/// ```
/// use rabbitkit_core::{Blocking, Queue, Retry, Router, TopologyMode, export::Permissions};
///
/// let orders = Queue::quorum("orders").retry(Retry::after_secs([5]));
/// let router = Router::<Blocking>::new().route(orders, || {});
/// let permissions = Permissions::for_router(router, TopologyMode::Declare)?.publish_to("shop");
/// assert_eq!(permissions.configure_pattern(), r"^(orders|orders\.dlq|orders\.retry\.5s)$");
/// assert_eq!(permissions.write_pattern(), r"^(amq\.default|shop)$");
/// # Ok::<(), rabbitkit_core::TopologyError>(())
/// ```
#[doc(alias("acl", "set_permissions", "least_privilege"))]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Permissions {
    // Each set holds the alternatives of one pattern, already escaped.
    configure: BTreeSet<String>,
    write: BTreeSet<String>,
    read: BTreeSet<String>,
    /// The names of the router's exchanges, including the exchanges of its delay steps.
    exchange_names: BTreeSet<String>,
}

impl Permissions {
    /// Computes what `router` needs when it runs with `mode`, without a connection.
    ///
    /// # Errors
    /// Returns [`TopologyError::Invalid`] if the router's topology is invalid.
    pub fn for_router<M: 'static>(
        router: Router<M>,
        mode: TopologyMode,
    ) -> Result<Self, TopologyError> {
        let built = router.build()?;
        let declarations = &built.topology.declarations;
        let mut permissions = Self::default();
        for route in &built.routes {
            permissions.add_route(&route.plan);
        }
        for declaration in declarations {
            if let Declaration::Exchange(spec) = declaration {
                permissions.exchange_names.insert(spec.name.to_string());
            }
            if mode == TopologyMode::Declare {
                permissions.add_declaration(declaration);
            }
        }
        for target in RenewalTarget::find_all(&built.topology) {
            permissions.read.insert(escape_regex(&target.name));
            if let Some(exchange) = target.get_republish_exchange() {
                permissions.write.insert(escape_exchange(exchange));
            }
        }
        if mode != TopologyMode::LeaveAlone {
            for declaration in declarations {
                permissions.add_passive_declaration(declaration);
            }
        }
        Ok(permissions)
    }

    /// Also allows publishing to `exchange`, and to the delay steps that the router declares for
    /// it. Use `""` for RPC replies and for publishing straight to a queue.
    pub fn publish_to(mut self, exchange: &str) -> Self {
        let prefix = format!("{exchange}.delay.");
        let delay_steps = self.exchange_names.iter().filter(|name| {
            let delay = name.strip_prefix(&prefix);
            delay.is_some_and(|delay| delay.starts_with(|first: char| first.is_ascii_digit()))
        });
        self.write.extend(delay_steps.map(|name| escape_regex(name)));
        self.write.insert(escape_exchange(exchange));
        self
    }

    /// Returns the regular expression for the configure permission.
    pub fn configure_pattern(&self) -> String {
        join_alternatives(&self.configure)
    }

    /// Returns the regular expression for the write permission.
    pub fn write_pattern(&self) -> String {
        join_alternatives(&self.write)
    }

    /// Returns the regular expression for the read permission.
    pub fn read_pattern(&self) -> String {
        join_alternatives(&self.read)
    }

    fn add_route(&mut self, route: &RoutePlan) {
        self.read.insert(escape_queue(&route.queue));
        let has_retry_queues = !route.retry.is_in_place && !route.retry.delays.is_empty();
        let republishes_dead_letters = route.dead_letter_queue.is_some() && !route.rejects_failures;
        if has_retry_queues || republishes_dead_letters {
            self.write.insert(escape_regex(DEFAULT_EXCHANGE));
        }
        // A consumer group consumes its offset queue, and publishes each new offset to it.
        if let Some(offset_queue) = &route.offset_queue {
            self.read.insert(escape_regex(offset_queue));
            self.write.insert(escape_regex(DEFAULT_EXCHANGE));
        }
        // Each instance consumes and counts the members queue, and declares a lock, in every mode.
        if route.is_partitioned() {
            let members_queue = escape_regex(&format_members_queue_name(&route.queue));
            self.read.extend(route.partition_queues.iter().map(|queue| escape_regex(queue)));
            self.read.insert(members_queue.clone());
            self.configure.insert(members_queue);
            self.configure.insert(format!(r"{}\.member\.\d+", escape_regex(&route.queue)));
        }
        // The subscription declares this queue itself, in every mode.
        if let QueueSource::ServerNamed(spec, bindings) = &route.source {
            self.add_queue(spec);
            for binding in bindings {
                self.add_binding(binding);
            }
        }
    }

    fn add_declaration(&mut self, declaration: &Declaration) {
        match declaration {
            Declaration::Exchange(spec) => {
                self.add_resource(escape_regex(&spec.name), &spec.arguments, "alternate-exchange");
            }
            Declaration::Queue(spec) => self.add_queue(spec),
            Declaration::DeadLetterQueue(name) => {
                self.configure.insert(escape_regex(name));
            }
            Declaration::Binding(binding) => self.add_binding(binding),
            Declaration::ExistingExchange(_) | Declaration::ExistingQueue(_) => {}
        }
    }

    fn add_queue(&mut self, spec: &QueueSpec) {
        self.add_resource(escape_queue(&spec.name), &spec.arguments, "x-dead-letter-exchange");
    }

    /// Adds configure permission on `pattern`. A resource that forwards to the exchange in its
    /// `target_argument` also needs read on the resource and write on that exchange.
    fn add_resource(&mut self, pattern: String, arguments: &Headers, target_argument: &str) {
        if let Some(target) = arguments.get(target_argument).and_then(FieldValue::as_str) {
            self.read.insert(pattern.clone());
            self.write.insert(escape_exchange(target));
        }
        self.configure.insert(pattern);
    }

    fn add_binding(&mut self, binding: &BindingSpec) {
        self.read.insert(escape_regex(&binding.source));
        self.write.insert(match &binding.destination {
            Destination::Queue(name) => escape_queue(name),
            Destination::Exchange(name) => escape_regex(name),
        });
    }

    /// Recent versions of RabbitMQ require any one permission for a passive declare. Write on a
    /// queue and read on an exchange allow neither consuming nor publishing.
    fn add_passive_declaration(&mut self, declaration: &Declaration) {
        let (name, is_queue) = match declaration {
            Declaration::Exchange(spec) => (&spec.name, false),
            Declaration::ExistingExchange(name) => (name, false),
            Declaration::Queue(spec) => (&spec.name, true),
            Declaration::DeadLetterQueue(name) | Declaration::ExistingQueue(name) => (name, true),
            Declaration::Binding(_) => return,
        };
        let pattern = escape_regex(name);
        if [&self.configure, &self.write, &self.read].iter().all(|set| !set.contains(&pattern)) {
            let set = if is_queue { &mut self.write } else { &mut self.read };
            set.insert(pattern);
        }
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let patterns = [self.configure_pattern(), self.write_pattern(), self.read_pattern()];
        let quoted = patterns.map(|pattern| format!("'{}'", pattern.replace('\'', r"'\''")));
        f.write_str(&quoted.join(" "))
    }
}

fn join_alternatives(alternatives: &BTreeSet<String>) -> String {
    if alternatives.is_empty() {
        return "^$".into();
    }
    format!("^({})$", Vec::from_iter(alternatives.iter().map(String::as_str)).join("|"))
}

fn escape_queue(name: &str) -> String {
    if name.is_empty() { SERVER_NAMED_PATTERN.into() } else { escape_regex(name) }
}

fn escape_exchange(name: &str) -> String {
    escape_regex(if name.is_empty() { DEFAULT_EXCHANGE } else { name })
}

fn escape_regex(name: &str) -> String {
    let mut escaped = String::with_capacity(name.len());
    for character in name.chars() {
        if r"\^$.|?*+()[]{}".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
