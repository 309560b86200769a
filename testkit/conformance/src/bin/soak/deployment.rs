//! The publishers and consumers of one broker crate in the soak test.

use crate::{
    consumer::{Consumer, ConsumerSpec, ExitHistory},
    ledger::{Ledger, Ledgers},
    producer::{Producer, Target},
    workload::{Job, MessageKind, Route},
};
use rabbitkit_conformance::{soak::Broker, *};
use rabbitkit_testkit::live::{Cluster, FaultProxy, Namespace};
use std::{iter, ops::Range, time::SystemTime};

/// A virtual host with both routes, their publishers and consumers, and a proxy to each node.
pub struct Deployment {
    pub proxies: Vec<FaultProxy>,
    /// Consumes only the unordered route, and runs until the last fault so that a leak shows in
    /// its resident memory.
    pub long_lived_consumer: Consumer,
    /// The consumers of both routes, which the faults kill, restart and abort.
    pub replicas: [Consumer; 2],
    /// Indexed by route.
    producers: [Producer; 2],
    ledgers: Ledgers,
    broker: Broker,
    message_count: usize,
    namespace: Namespace,
}

/// The final state of a deployment.
pub struct DeploymentResult {
    pub broker: Broker,
    /// Indexed by route.
    pub ledgers: [Ledger; 2],
    pub exit_histories: Vec<ExitHistory>,
    /// Whether every message was confirmed, and the publishers closed cleanly.
    pub is_published: bool,
}

impl Deployment {
    pub fn start<D: Driver>(broker: Broker, cluster: &Cluster, message_count: usize) -> Self {
        let namespace = Namespace::on(&cluster[0]);
        let proxies =
            Vec::from_iter(cluster.iter().map(|node| FaultProxy::to_address(node.address())));
        let hosts = Vec::from_iter(proxies.iter().map(|proxy| proxy.address().to_string()));
        let url = format!("amqp://{}/{}?heartbeat=2", hosts.join(","), namespace.name());
        let config = Config::from_url(&url).expect("the URL is well formed");

        let topology = Route::ALL
            .iter()
            .fold(Router::new(), |router, route| router.declare(route.create_queue()));
        let declarer = D::start(config.clone(), secs(25), topology).expect("cannot declare");
        declarer.handle.stop();
        (declarer.join)().expect("cannot stop after declaring");

        let ledgers = Ledgers::default();
        let spec = ConsumerSpec { broker, url, has_ordered_route: true, ledgers: ledgers.clone() };
        let replicas = [(); 2].map(|()| Consumer::spawn(spec.clone()));
        let long_lived_consumer =
            Consumer::spawn(ConsumerSpec { has_ordered_route: false, ..spec });
        let producers = Route::ALL.map(|route| {
            let publisher = D::connect(config.clone()).expect("cannot connect the publisher");
            Producer::spawn::<D>(publisher, route, ledgers.clone())
        });
        Self {
            proxies,
            long_lived_consumer,
            replicas,
            producers,
            ledgers,
            broker,
            message_count,
            namespace,
        }
    }

    /// Publishes until the unordered route has had `total_count` messages.
    pub fn start_burst(&self, total_count: usize) {
        for (route, producer) in Route::ALL.iter().zip(&self.producers) {
            producer.set_target(Target::AtLeast(route.scale_count(total_count)));
        }
    }

    pub fn publish_remainder(&self) {
        for (route, producer) in Route::ALL.iter().zip(&self.producers) {
            producer.set_target(Target::Exactly(route.scale_count(self.message_count)));
        }
    }

    pub fn enqueue_messages(&self, route: Route, kind: MessageKind, count: usize) {
        self.producers[route as usize].enqueue_messages(kind, count);
    }

    pub fn restart_exited_consumers(&mut self) {
        iter::once(&mut self.long_lived_consumer)
            .chain(&mut self.replicas)
            .for_each(Consumer::restart_if_exited);
    }

    pub fn record_unclean_period(&self, period: Range<SystemTime>) {
        self.ledgers.lock(Route::Ordered).unclean_periods.push(period);
    }

    /// Returns the name of the node that leads the queue of `route`.
    pub fn get_leader(&self, route: Route) -> Option<String> {
        Some(self.namespace.queue(route.get_queue_name())?["leader"].as_str()?.into())
    }

    /// Connects to the first node without a proxy.
    pub fn connect_admin(&self) -> AdminConnection {
        AdminConnection::connect(&self.namespace.url())
    }

    /// Returns the next number of each route.
    pub fn get_next_numbers(&self) -> [usize; 2] {
        Route::ALL.map(|route| self.ledgers.lock(route).count_issued())
    }

    /// Whether every consumer, and the ordered route, has completed its number or a later one.
    pub fn has_reached(&self, [unordered_number, ordered_number]: [usize; 2]) -> bool {
        iter::once(&self.long_lived_consumer)
            .chain(&self.replicas)
            .all(|consumer| consumer.has_reached(unordered_number))
            && self.ledgers.lock(Route::Ordered).has_reached(ordered_number)
    }

    pub fn collect_dead_letters(&self, admin: &mut AdminConnection) {
        collect_dead_letters(admin, &self.ledgers);
    }

    /// Whether `route` has had more than `previous_count` poison messages, and all are dead letters.
    pub fn has_dead_lettered_poison(&self, route: Route, previous_count: usize) -> bool {
        let ledger = self.ledgers.lock(route);
        ledger.count_poison_messages() > previous_count
            && ledger.find_missing_poison_messages().is_empty()
    }

    pub fn count_poison_messages(&self, route: Route) -> usize {
        self.ledgers.lock(route).count_poison_messages()
    }

    pub fn is_complete(&self) -> bool {
        self.is_published()
            && Route::ALL.iter().all(|route| self.ledgers.lock(*route).find_missing().is_empty())
    }

    pub fn finish(self) -> DeploymentResult {
        let is_published = self.is_published();
        let close_results = self.producers.map(Producer::stop);
        let exit_histories =
            iter::once(self.long_lived_consumer).chain(self.replicas).map(Consumer::stop).collect();
        collect_dead_letters(&mut AdminConnection::connect(&self.namespace.url()), &self.ledgers);
        DeploymentResult {
            broker: self.broker,
            ledgers: Route::ALL.map(|route| self.ledgers.lock(route).clone()),
            exit_histories,
            is_published: is_published && !close_results.contains(&false),
        }
    }

    fn is_published(&self) -> bool {
        Route::ALL.iter().all(|route| {
            let ledger = self.ledgers.lock(*route);
            ledger.count_confirmed()
                == ledger.count_issued().max(route.scale_count(self.message_count))
        })
    }
}

/// Moves the messages of both dead-letter queues into `ledgers`.
fn collect_dead_letters(admin: &mut AdminConnection, ledgers: &Ledgers) {
    for route in Route::ALL {
        for message in admin.take_all(&route.get_dead_letter_queue_name()) {
            let job: Job = serde_json::from_slice(message.body()).expect("a dead letter is a job");
            ledgers.lock(route).dead_letters.insert(job.number);
        }
    }
}
