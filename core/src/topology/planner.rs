//! Converts `Queue` and `Exchange` definitions to declarations and per-route settings.

use super::{
    AckPolicy, Declaration, Exchange, Queue, QueueSource, Retry, RoutePlan, StreamStart, Topology,
    TopologyError,
    delay_fallback::DelayFallback,
    exchange::Binding,
    names::{
        SHARED_DEAD_LETTER_QUEUE, check_name, format_dead_letter_queue_name,
        format_delay_queue_name, format_members_queue_name, format_offset_queue_name,
    },
    partitions::{PartitionLayout, get_partition_prefetch, list_partition_queues},
    queue::{DeadLetterTarget, QueueKind},
    validation,
};
use crate::{
    BindingSpec, Destination, ExchangeSpec, FieldValue, Headers, QueueSpec, limits::MAX_TIMEOUT,
    transform::Transforms,
};
use smol_str::SmolStr;
use std::collections::BTreeMap;

/// Validates queue and exchange definitions, and merges them into one [`Topology`].
#[derive(Clone, Default)]
pub(crate) struct Planner {
    exchanges: BTreeMap<SmolStr, Declaration>,
    /// User-defined queues are declared first, so that a conflict leaves no derived queue behind.
    queues: BTreeMap<SmolStr, (QueueOrigin, Declaration)>,
    bindings: Vec<BindingSpec>,
    consumed: Vec<SmolStr>,
    /// The exchanges that need a fallback for unroutable delayed messages.
    delayed_exchanges: BTreeMap<SmolStr, ExchangeSpec>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum QueueOrigin {
    User,
    Derived,
}

impl Planner {
    /// Plans `exchange`, its alternate exchange, its bindings and its delay queues.
    pub fn plan_exchange(&mut self, exchange: &Exchange) -> Result<(), TopologyError> {
        let name = &exchange.spec.name;
        let subject = format!("exchange {name:?}");
        check_name(&subject, name)?;
        validation::check_arguments(&subject, &exchange.spec.arguments)?;
        let declaration = if exchange.is_existing {
            Declaration::ExistingExchange(name.clone())
        } else {
            Declaration::Exchange(exchange.spec.clone())
        };
        merge_declarations(
            self.exchanges.entry(name.clone()).or_insert(declaration.clone()),
            declaration,
        )?;
        if let Some(alternate) = &exchange.alternate {
            self.plan_exchange(alternate)?;
        }
        let destination = Destination::Exchange(name.clone());
        let bindings = self.plan_bindings(&subject, &exchange.bindings, destination)?;
        self.bindings.extend(bindings);
        if exchange.needs_delay_fallback() {
            self.delayed_exchanges.insert(name.clone(), exchange.spec.clone());
        }
        // A fanout exchange in front of each delay queue preserves the message's routing key.
        for delay in &exchange.delays {
            validation::check_delay(&subject, *delay)?;
            let delay_queue_name = format_delay_queue_name(name, "delay", *delay);
            let fanout_binding = [Binding::from_key(Exchange::fanout(&delay_queue_name), "")];
            let bindings = self.plan_bindings(
                &subject,
                &fanout_binding,
                Destination::Queue(delay_queue_name.clone()),
            )?;
            self.bindings.extend(bindings);
            let spec = QueueSpec::for_delay(delay_queue_name.clone(), *delay, name);
            self.add_queue(&delay_queue_name, QueueOrigin::Derived, Declaration::Queue(spec))?;
        }
        Ok(())
    }

    /// Plans a queue that this program declares and does not consume.
    pub fn plan_unconsumed_queue(&mut self, queue: &Queue) -> Result<(), TopologyError> {
        if queue.kind == QueueKind::ServerNamed {
            return Err(TopologyError::invalid(
                &queue.describe(),
                "cannot be declared without a handler",
            ));
        }
        // An existing queue or a stream needs a dead-letter queue only if a route consumes it.
        let is_consumed_elsewhere = matches!(queue.kind, QueueKind::Existing | QueueKind::Stream);
        let dead_letter_queue = resolve_dead_letter_queue(queue).filter(|_| !is_consumed_elsewhere);
        self.plan_queue(queue, dead_letter_queue).map(drop)
    }

    /// Plans a consumed queue with its retry, dead-letter and offset queues.
    pub fn plan_route(&mut self, queue: &Queue) -> Result<RoutePlan, TopologyError> {
        let subject = queue.describe();
        let dead_letter_queue = resolve_dead_letter_queue(queue);
        let source = self.plan_queue(queue, dead_letter_queue.clone())?;
        let mut retry = match queue.ack {
            AckPolicy::Auto | AckPolicy::Manual => queue.get_retry(),
            AckPolicy::RequeueOnError | AckPolicy::AckFirst => Retry::none(),
        };
        // A retry queue would outlive a temporary queue, and would append a duplicate to a stream.
        retry.is_in_place |= !matches!(source, QueueSource::Durable | QueueSource::Existing);
        retry.is_in_place &= !retry.delays.is_empty();
        validation::check_route(&subject, queue, &retry)?;
        let partition_queues = list_partition_queues(queue);
        let is_partitioned = !partition_queues.is_empty();
        let consumed_queues =
            if is_partitioned { &partition_queues[..] } else { std::slice::from_ref(&queue.name) };
        for delay in retry.iter_possible_delays().filter(|_| !retry.is_in_place) {
            validation::check_delay(&subject, delay)?;
            for target in consumed_queues {
                let name = format_delay_queue_name(target, "retry", delay);
                let mut spec = QueueSpec::for_delay(name.clone(), delay, "");
                spec.arguments.insert("x-dead-letter-routing-key", target.as_str());
                self.add_queue(&name, QueueOrigin::Derived, Declaration::Queue(spec))?;
            }
        }
        if is_partitioned {
            let name = format_members_queue_name(&queue.name);
            let spec = QueueSpec::for_members(name.clone());
            self.add_queue(&name, QueueOrigin::Derived, Declaration::Queue(spec))?;
        }
        let offset_queue =
            queue.consumer_group.as_ref().map(|group| format_offset_queue_name(&queue.name, group));
        if let Some(name) = &offset_queue {
            let spec = QueueSpec::for_stream_offsets(name.clone());
            self.add_queue(name, QueueOrigin::Derived, Declaration::Queue(spec))?;
        }
        self.consumed.extend(consumed_queues.iter().filter(|name| !name.is_empty()).cloned());
        Ok(RoutePlan {
            queue: queue.name.clone(),
            partition_queues,
            arguments: build_queue_spec(queue, dead_letter_queue.as_deref()).arguments,
            has_dead_letter_exchange: dead_letter_queue.is_some()
                && !queue.omits_default_arguments
                && !matches!(source, QueueSource::Existing | QueueSource::Stream(_)),
            source,
            dead_letter_queue,
            rejects_failures: queue.rejects_failures,
            offset_queue,
            stream_filter: queue.stream_filter.clone(),
            retry,
            ack: queue.ack,
            prefetch: if is_partitioned {
                Some(get_partition_prefetch(queue))
            } else {
                queue.prefetch
            },
            concurrency: queue.concurrency * queue.batch_size,
            batch_size: queue.batch_size,
            order_by: queue.order_by.clone(),
            timeout: queue.timeout.map(|timeout| timeout.min(MAX_TIMEOUT)),
            bindings: queue.bindings.clone(),
            transforms: Transforms::default(),
            is_cancellable: false,
        })
    }

    pub fn finish(mut self) -> Topology {
        for exchange in std::mem::take(&mut self.delayed_exchanges).values() {
            self.add_delay_fallback(exchange);
        }
        let mut queues: Vec<_> = self.queues.into_values().collect();
        queues.sort_by_key(|(origin, _)| *origin);
        // An exchange's bindings are planned once per reference to it, so they are deduplicated.
        let mut seen = std::collections::BTreeSet::new();
        let bindings = self.bindings.into_iter().filter(|spec| seen.insert(format!("{spec:?}")));
        let declarations = (self.exchanges.into_values())
            .chain(queues.into_iter().map(|(_, declaration)| declaration))
            .chain(bindings.map(Declaration::Binding));
        Topology { declarations: declarations.collect(), consumed: self.consumed }
    }

    fn plan_queue(
        &mut self,
        queue: &Queue,
        dead_letter_queue: Option<SmolStr>,
    ) -> Result<QueueSource, TopologyError> {
        let name = &queue.name;
        let subject = queue.describe();
        validation::check_queue(&subject, queue)?;
        if let Some(target) = &dead_letter_queue {
            if target == name {
                let problem = "`dead_letter_queue` must differ from the queue's own name";
                return Err(TopologyError::invalid(&subject, problem));
            }
            // The Python package gives a dead-letter queue the type of its source.
            let declaration = if queue.is_python_compatible && queue.kind == QueueKind::Classic {
                let arguments = Headers::new().with("x-queue-type", "classic");
                Declaration::Queue(QueueSpec::durable(target.clone(), arguments))
            } else {
                Declaration::DeadLetterQueue(target.clone())
            };
            self.add_queue(target, QueueOrigin::Derived, declaration)?;
        }
        let spec = build_queue_spec(queue, dead_letter_queue.as_deref());
        if let Some(layout) = PartitionLayout::new(queue)? {
            return self.plan_partitions(queue, layout, &spec).map(|()| QueueSource::Durable);
        }
        let bindings =
            self.plan_bindings(&subject, &queue.bindings, Destination::Queue(name.clone()))?;
        let source = match queue.kind {
            QueueKind::ServerNamed => return Ok(QueueSource::ServerNamed(spec, bindings)),
            _ if queue.is_stream() => {
                QueueSource::Stream(queue.start.unwrap_or(StreamStart::First))
            }
            QueueKind::Existing => QueueSource::Existing,
            _ if queue.exclusive || queue.auto_delete => QueueSource::Temporary,
            _ => QueueSource::Durable,
        };
        let declaration = match queue.kind {
            QueueKind::Existing => Declaration::ExistingQueue(name.clone()),
            _ => Declaration::Queue(spec),
        };
        self.add_queue(name, QueueOrigin::User, declaration)?;
        self.bindings.extend(bindings);
        Ok(source)
    }

    /// Plans a copy of `spec` for each partition, behind the exchange that hashes the keys.
    fn plan_partitions(
        &mut self,
        queue: &Queue,
        layout: PartitionLayout,
        spec: &QueueSpec,
    ) -> Result<(), TopologyError> {
        self.plan_exchange(&layout.exchange)?;
        let exchange_name = layout.exchange.spec.name;
        for name in layout.queue_names {
            let spec = QueueSpec { name: name.clone(), ..spec.clone() };
            self.add_queue(&name, QueueOrigin::User, Declaration::Queue(spec))?;
            self.bindings.push(BindingSpec {
                source: exchange_name.clone(),
                destination: Destination::Queue(name),
                // The key is the partition's weight.
                routing_key: "1".into(),
                arguments: Headers::new(),
            });
        }
        // These bindings come last, so that no message is hashed over some of the partitions only.
        let destination = Destination::Exchange(exchange_name);
        let bindings = self.plan_bindings(&queue.describe(), &queue.bindings, destination)?;
        self.bindings.extend(bindings);
        Ok(())
    }

    /// Adds the [`DelayFallback`] of `exchange`. Call it once every binding has been planned. A
    /// user's declaration of one of the fallback's names takes precedence.
    fn add_delay_fallback(&mut self, exchange: &ExchangeSpec) {
        let Some(fallback) = DelayFallback::plan(exchange, &self.bindings) else { return };
        let queue_entry = self.queues.entry(fallback.queue.name.clone());
        queue_entry.or_insert((QueueOrigin::Derived, Declaration::Queue(fallback.queue)));
        for spec in fallback.exchanges {
            self.exchanges.entry(spec.name.clone()).or_insert(Declaration::Exchange(spec));
        }
        self.bindings.extend(fallback.bindings);
    }

    fn add_queue(
        &mut self,
        name: &SmolStr,
        origin: QueueOrigin,
        declaration: Declaration,
    ) -> Result<(), TopologyError> {
        check_name(&declaration.to_string(), name)?;
        let entry = self.queues.entry(name.clone()).or_insert((origin, declaration.clone()));
        merge_declarations(&mut entry.1, declaration)
    }

    /// Plans the source exchanges of `bindings`, and returns the bindings' declarations.
    fn plan_bindings(
        &mut self,
        subject: &str,
        bindings: &[Binding],
        destination: Destination,
    ) -> Result<Vec<BindingSpec>, TopologyError> {
        let plan_binding = |binding: &Binding| {
            validation::check_binding(subject, binding)?;
            self.plan_exchange(&binding.source)?;
            Ok(BindingSpec {
                source: binding.source.spec.name.clone(),
                destination: destination.clone(),
                routing_key: binding.key.clone(),
                arguments: binding.arguments.clone(),
            })
        };
        bindings.iter().map(plan_binding).collect()
    }
}

/// Merges two declarations of one name. The more specific one wins, and equally specific ones must
/// be equal.
fn merge_declarations(current: &mut Declaration, new: Declaration) -> Result<(), TopologyError> {
    let get_specificity = |declaration: &Declaration| match declaration {
        Declaration::ExistingExchange(_) | Declaration::ExistingQueue(_) => 0,
        Declaration::DeadLetterQueue(_) => 1,
        _ => 2,
    };
    if get_specificity(&new) > get_specificity(current) {
        *current = new;
    } else if get_specificity(&new) == get_specificity(current) && new != *current {
        let problem = "it is declared twice with different settings; build it once and clone it";
        return Err(TopologyError::invalid(&new.to_string(), problem));
    }
    Ok(())
}

fn resolve_dead_letter_queue(queue: &Queue) -> Option<SmolStr> {
    match &queue.dead_letter_target {
        DeadLetterTarget::Discarded => None,
        _ if queue.rejects_failures && queue.kind == QueueKind::Existing => None,
        DeadLetterTarget::Named(name) => Some(name.clone()),
        DeadLetterTarget::Derived if queue.exclusive || queue.auto_delete => {
            Some(SHARED_DEAD_LETTER_QUEUE.into())
        }
        DeadLetterTarget::Derived => Some(format_dead_letter_queue_name(&queue.name)),
    }
}

fn build_queue_spec(queue: &Queue, dead_letter_queue: Option<&str>) -> QueueSpec {
    let has_argument = |name| queue.arguments.get(name).is_some();
    // The type is always sent, because a virtual host can change the default.
    let kind = match queue.kind {
        QueueKind::Quorum => "quorum",
        QueueKind::Stream => "stream",
        QueueKind::Classic | QueueKind::ServerNamed | QueueKind::Existing => "classic",
    };
    let mut arguments = Headers::new().with("x-queue-type", kind);
    if queue.kind != QueueKind::Stream && !queue.omits_default_arguments {
        let has_length_limit = has_argument("x-max-length") || has_argument("x-max-length-bytes");
        if (queue.kind == QueueKind::Quorum || has_length_limit) && !queue.is_python_compatible {
            arguments.insert("x-overflow", "reject-publish");
        }
        if let Some(target) = dead_letter_queue {
            arguments.insert("x-dead-letter-exchange", "");
            arguments.insert("x-dead-letter-routing-key", target);
            let overflow = queue.arguments.get("x-overflow").and_then(FieldValue::as_str);
            if queue.kind == QueueKind::Quorum
                && overflow != Some("drop-head")
                && !queue.is_python_compatible
            {
                arguments.insert("x-dead-letter-strategy", "at-least-once");
            }
        }
    }
    arguments.extend(queue.arguments.clone());
    if queue.partition_count.is_some() {
        arguments.insert("x-single-active-consumer", true);
    }
    // An auto-delete queue stays durable, because RabbitMQ 4.3 rejects transient non-exclusive
    // queues.
    QueueSpec {
        name: queue.name.clone(),
        durable: !queue.exclusive,
        exclusive: queue.exclusive,
        auto_delete: queue.auto_delete,
        arguments,
    }
}
