//! Finds the dead-letter queues of a virtual host.

use crate::{Tool, ToolError, filter::matches_topic_pattern};
use rabbitkit_health::{BindingInfo, ExchangeInfo, ManagementClient, PolicySet, QueueInfo};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// A queue with one of these words in its name is a dead-letter queue.
const DEAD_LETTER_WORDS: [&str; 5] = ["dlq", "dead", "deadletter", "deadletters", "poison"];
/// A queue whose name ends with one of these words is a dead-letter queue.
const DEAD_LETTER_SUFFIXES: [&str; 6] = ["dlx", "error", "errors", "failed", "parking", "parked"];
/// A queue with one of these words in its name dead-letters in order to delay messages.
const DELAY_WORDS: [&str; 5] = ["retry", "delay", "delayed", "wait", "waiting"];

/// A dead-letter queue and its depth.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetterQueue {
    /// The queue's name.
    pub name: String,
    /// `classic`, `quorum` or `stream`.
    pub queue_type: String,
    /// The number of ready messages.
    pub depth: u64,
    /// The queues whose dead-letter exchange (DLX) routes to this queue.
    pub source_queues: Vec<String>,
}

impl Tool {
    /// Lists, by name, each queue that a dead-letter exchange routes to or that has a conventional
    /// name such as `orders.dlq`. Retry queues and the work queues behind them are omitted.
    ///
    /// AMQP cannot list queues, so this fails unless [`management`](Self::management) is set.
    pub fn list_dead_letter_queues(&self) -> Result<Vec<DeadLetterQueue>, ToolError> {
        let Some(client) = &self.management else {
            return Err(ToolError::Invalid(
                "AMQP cannot list queues; set RABBITMQ_MANAGEMENT_URL or pass --management-url, such as http://user:password@localhost:15672".into(),
            ));
        };
        let admin = self.connect_admin()?;
        let mut queues = Vec::new();
        for mut queue in RoutingTable::fetch(client, &self.vhost())?.find_dead_letter_queues() {
            self.check_interrupted()?;
            // The management API's count lags, and is kept only if the passive declare is refused.
            match admin.query_depth(&queue.name) {
                Ok(depth) => queue.depth = depth.ready_count.into(),
                Err(ToolError::NoSuchQueue { .. }) => continue,
                Err(error) if error.is_rejection() => {}
                Err(error) => return Err(error),
            }
            queues.push(queue);
        }
        Ok(queues)
    }
}

struct RoutingTable {
    queues: BTreeMap<String, QueueInfo>,
    exchanges: BTreeMap<String, ExchangeInfo>,
    bindings_by_source: BTreeMap<String, Vec<BindingInfo>>,
    policies: PolicySet,
}

impl RoutingTable {
    fn fetch(client: &ManagementClient, vhost: &str) -> Result<Self, ToolError> {
        let queues = client.queues(vhost)?.into_iter();
        let exchanges = client.exchanges(vhost)?.into_iter();
        let mut bindings_by_source = BTreeMap::<_, Vec<_>>::new();
        for binding in client.bindings(vhost)? {
            bindings_by_source.entry(binding.source.clone()).or_default().push(binding);
        }
        Ok(Self {
            queues: queues.map(|queue| (queue.name.clone(), queue)).collect(),
            exchanges: exchanges.map(|exchange| (exchange.name.clone(), exchange)).collect(),
            bindings_by_source,
            policies: PolicySet::new(client.policies(vhost)?),
        })
    }

    fn find_dead_letter_queues(&self) -> Vec<DeadLetterQueue> {
        let mut sources_by_target = BTreeMap::<&str, Vec<String>>::new();
        for source in self.queues.values() {
            for target in self.find_dead_letter_targets(source) {
                if has_dead_letter_name(target) || !self.is_retry_route(source, target) {
                    sources_by_target.entry(&target.name).or_default().push(source.name.clone());
                }
            }
        }
        let describe_queue = |queue: &QueueInfo| {
            let source_queues = sources_by_target.remove(queue.name.as_str()).unwrap_or_default();
            (!source_queues.is_empty() || has_dead_letter_name(queue)).then(|| DeadLetterQueue {
                name: queue.name.clone(),
                queue_type: queue.kind.clone(),
                depth: queue.ready.unwrap_or(0),
                source_queues,
            })
        };
        self.queues.values().filter_map(describe_queue).collect()
    }

    /// Returns the value of `key` in the arguments of `queue`, or else in its policy.
    fn get_setting<'a>(&'a self, queue: &'a QueueInfo, key: &str) -> Option<&'a Value> {
        queue.arguments.get(&format!("x-{key}")).or_else(|| {
            let policies = self.policies.effective_policies(&queue.name, &queue.kind);
            policies.into_iter().find_map(|policy| policy.definition.get(key))
        })
    }

    /// Returns the queues that can receive the dead letters of `source`.
    fn find_dead_letter_targets<'a>(&'a self, source: &'a QueueInfo) -> Vec<&'a QueueInfo> {
        let get_text = |key| self.get_setting(source, key).and_then(Value::as_str);
        let Some(exchange) = get_text("dead-letter-exchange") else { return Vec::new() };
        let routing_key = get_text("dead-letter-routing-key");
        if exchange.is_empty() {
            return Vec::from_iter(routing_key.and_then(|name| self.queues.get(name)));
        }
        let mut target_names = BTreeSet::new();
        let mut visited_exchanges = BTreeSet::from([exchange]);
        let mut pending_exchanges = vec![exchange];
        while let Some(exchange) = pending_exchanges.pop() {
            for binding in self.bindings_by_source.get(exchange).into_iter().flatten() {
                if !self.can_route(binding, routing_key) {
                    continue;
                }
                let destination = binding.destination.as_str();
                if binding.destination_type == "queue" {
                    target_names.insert(destination);
                } else if visited_exchanges.insert(destination) {
                    pending_exchanges.push(destination);
                }
            }
        }
        target_names.remove(source.name.as_str());
        target_names.into_iter().filter_map(|name| self.queues.get(name)).collect()
    }

    /// `routing_key` is `None` if each dead letter keeps its own key, which may match any binding.
    fn can_route(&self, binding: &BindingInfo, routing_key: Option<&str>) -> bool {
        let exchange_type = self.exchanges.get(&binding.source).map(|info| info.kind.as_str());
        match (exchange_type, routing_key) {
            (Some("direct"), Some(key)) => binding.routing_key == key,
            (Some("topic"), Some(key)) => matches_topic_pattern(&binding.routing_key, key),
            _ => true,
        }
    }

    /// Returns whether `source` dead-letters to `target` in order to delay or retry messages.
    /// Consumer counts are no evidence, because they include a recent inspection.
    fn is_retry_route(&self, source: &QueueInfo, target: &QueueInfo) -> bool {
        let has_setting = |queue, key| self.get_setting(queue, key).is_some();
        let has_delay_name =
            |queue: &QueueInfo| contains_any_word(queue.name.as_str(), &DELAY_WORDS);
        let target_dead_letters = has_setting(target, "dead-letter-exchange");
        has_delay_name(source)
            || (target_dead_letters
                && (has_delay_name(target)
                    || [source, target].into_iter().any(|queue| has_setting(queue, "message-ttl"))))
    }
}

fn has_dead_letter_name(queue: &QueueInfo) -> bool {
    let name = queue.name.as_str();
    // The read lock and the delivery limit probe are named after the queue that is being read.
    if name.ends_with(".rabbitkit-lock") || name.contains(".trial-") {
        return false;
    }
    let last_word = split_words(name).next_back().unwrap_or_default();
    contains_any_word(name, &DEAD_LETTER_WORDS)
        || contains_any_word(last_word, &DEAD_LETTER_SUFFIXES)
}

fn contains_any_word(name: &str, words: &[&str]) -> bool {
    split_words(name).any(|word| words.iter().any(|known| word.eq_ignore_ascii_case(known)))
}

fn split_words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric())
}
