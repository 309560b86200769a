//! Random operations on a random topology.

use crate::{
    builders::{create_consume_method, create_publication},
    comparator::{Channel, Comparator},
    topology::{Topology, choose, generate_headers, generate_routing_key},
};
use rabbitkit_core::{
    FieldValue, Headers, SmolStr,
    driver::{Event, Method, MethodResponse, Publication, SettleMethod},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::{env, ops::Range, time::Duration};

const STEP_COUNT: usize = 120;

/// Returns the seeds to run: `0..10`, or a range such as `DIFFERENTIAL_SEEDS=100..200`.
fn get_seeds() -> Range<u64> {
    let Ok(range) = env::var("DIFFERENTIAL_SEEDS") else { return 0..10 };
    let (start, end) =
        range.split_once("..").expect("DIFFERENTIAL_SEEDS must be a range such as 100..200");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_random_operations_on_classic_queues_match() {
    for seed in get_seeds() {
        run_seed("classic", seed);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_random_operations_on_quorum_queues_match() {
    for seed in get_seeds() {
        run_seed("quorum", seed);
    }
}

/// A channel that reads one queue, with `basic.consume` or `basic.get`.
struct Reader {
    channel: Channel,
    queue: SmolStr,
    is_consuming: bool,
    unacked_tags: Vec<u64>,
}

struct RandomRun {
    comparator: Comparator,
    rng: SmallRng,
    topology: Topology,
    publisher: Channel,
    readers: Vec<Reader>,
    published_count: usize,
    is_quorum: bool,
}

fn run_seed(queue_type: &str, seed: u64) {
    let mut comparator = Comparator::new(format!("{queue_type}, seed {seed}"));
    let mut rng = SmallRng::seed_from_u64(seed);
    let publisher = comparator.open_confirm_channel(0);
    let topology = Topology::declare(&mut comparator, publisher, &mut rng, queue_type);
    let mut run = RandomRun {
        comparator,
        rng,
        topology,
        publisher,
        readers: Vec::new(),
        published_count: 0,
        is_quorum: queue_type == "quorum",
    };
    for _ in 0..STEP_COUNT {
        run.run_step();
    }
    while !run.readers.is_empty() {
        run.close_reader(0, true);
    }
    // The remaining messages must match in content and order.
    for queue in run.topology.source_queues.iter().chain(&run.topology.sink_queues) {
        let channel = run.comparator.open_channel(1);
        run.comparator.invoke_method(channel, create_consume_method(queue, Headers::new()));
    }
    run.comparator.finish();
}

impl RandomRun {
    fn run_step(&mut self) {
        match self.rng.random_range(0..100) {
            0..40 => self.publish(),
            40..48 if self.readers.len() < 5 => self.add_reader(),
            48..50 => {
                let binding = self.topology.generate_binding(&mut self.rng);
                self.invoke_method(self.publisher, binding);
            }
            50 => {
                let queue = choose(&mut self.rng, &self.topology.source_queues);
                self.invoke_method(self.publisher, Method::PurgeQueue(queue));
            }
            _ if self.readers.is_empty() => self.add_reader(),
            _ => self.run_reader_step(),
        }
    }

    fn publish(&mut self) {
        self.published_count += 1;
        let rng = &mut self.rng;
        let uses_default_exchange = rng.random_bool(0.4);
        let exchange = if uses_default_exchange {
            SmolStr::default()
        } else {
            choose(rng, &self.topology.exchanges).0
        };
        let generate_key = |rng: &mut SmallRng| {
            if uses_default_exchange {
                choose(rng, &self.topology.source_queues).to_string()
            } else {
                generate_routing_key(rng, false)
            }
        };
        let body = format!("m{}{}", self.published_count, choose(rng, &["", "", "-longer"]));
        let message = create_publication(&exchange, &generate_key(rng), &body, |properties| {
            properties.headers = generate_headers(rng);
            for header_name in ["CC", "BCC"] {
                if rng.random_bool(0.12) {
                    properties
                        .headers
                        .insert(header_name, vec![FieldValue::from(generate_key(rng))]);
                }
            }
            properties.priority = choose(rng, &[None, None, Some(1), Some(4), Some(5), Some(9)]);
            // A classic queue expires a message late if it overtook others by priority. The model
            // does not.
            if properties.priority.is_none() && rng.random_bool(0.3) {
                properties.expiration = Some(choose(rng, &["0", "600000"]).into());
            }
        });
        let message = Publication { mandatory: rng.random_bool(0.7), ..message };
        let events = self.comparator.publish(self.publisher, message);
        self.record_events(events);
        // A quorum queue treats a TTL of 0 as 1 ms.
        let events = self.comparator.wait(Duration::from_millis(2));
        self.record_events(events);
    }

    fn add_reader(&mut self) {
        let queues = if self.rng.random_bool(0.75) {
            &self.topology.source_queues
        } else {
            &self.topology.sink_queues
        };
        let queue = choose(&mut self.rng, queues);
        let channel = self.comparator.open_channel(1);
        let is_consuming = self.rng.random_bool(0.7);
        self.readers.push(Reader {
            channel,
            queue: queue.clone(),
            is_consuming,
            unacked_tags: Vec::new(),
        });
        if is_consuming {
            let prefetch = choose(&mut self.rng, &[0, 1, 1, 2, 3]);
            self.invoke_method(channel, Method::Qos(prefetch));
            self.invoke_method(channel, create_consume_method(&queue, Headers::new()));
        }
    }

    fn run_reader_step(&mut self) {
        let index = self.rng.random_range(..self.readers.len());
        let reader = &mut self.readers[index];
        let channel = reader.channel;
        match self.rng.random_range(0..100) {
            0..8 => self.close_reader(index, true),
            8..12 if reader.is_consuming => {
                reader.is_consuming = false;
                self.invoke_method(channel, Method::CancelOldest);
            }
            12..14 => self.close_reader(index, false),
            14..60 if !reader.is_consuming => {
                let method = Method::Get(reader.queue.clone());
                self.invoke_method(channel, method);
            }
            _ if reader.unacked_tags.is_empty() => self.publish(),
            _ => {
                let tag = choose(&mut self.rng, &reader.unacked_tags);
                let settle_methods = [
                    SettleMethod::Ack,
                    SettleMethod::AckMultiple,
                    SettleMethod::RejectRequeue,
                    SettleMethod::RejectRequeue,
                    SettleMethod::Reject,
                ];
                let settle_method = choose(&mut self.rng, &settle_methods);
                reader.unacked_tags.retain(|&unacked| {
                    unacked > tag || (unacked < tag && settle_method != SettleMethod::AckMultiple)
                });
                self.settle(channel, tag, settle_method);
            }
        }
    }

    /// Closes the channel with `channel.close` if `is_graceful`, otherwise by causing a channel
    /// error.
    fn close_reader(&mut self, index: usize, is_graceful: bool) {
        let Reader { channel, ref queue, is_consuming, .. } = self.readers[index];
        // A quorum queue does not order messages that reach a delivery limit together, or that are
        // requeued from several `basic.get` calls.
        if self.topology.low_limit_queues.contains(queue) || (self.is_quorum && !is_consuming) {
            while let [tag, _, ..] = self.readers[index].unacked_tags[..] {
                self.readers[index].unacked_tags.remove(0);
                self.settle(channel, tag, SettleMethod::Ack);
            }
        }
        self.readers.remove(index);
        let closing_method = if is_graceful {
            Method::CloseChannel
        } else {
            Method::DeclareQueuePassive("missing".into())
        };
        self.invoke_method(channel, closing_method);
    }

    fn settle(&mut self, channel: Channel, tag: u64, settle_method: SettleMethod) {
        let events = self.comparator.settle(channel, tag, settle_method);
        self.record_events(events);
    }

    fn invoke_method(&mut self, channel: Channel, method: Method) {
        let events = self.comparator.invoke_method(channel, method);
        self.record_events(events);
    }

    fn record_events(&mut self, events: Vec<Event>) {
        for event in events {
            match event {
                Event::Delivered { channel, tag, .. }
                | Event::Responded { channel, response: MethodResponse::GetOk(Some((tag, _))) } => {
                    let reader =
                        self.readers.iter_mut().find(|reader| reader.channel.id == channel);
                    reader.expect("delivery on a channel without a reader").unacked_tags.push(tag);
                }
                Event::ChannelClosed { channel, .. } => {
                    self.readers.retain(|reader| reader.channel.id != channel)
                }
                _ => {}
            }
        }
    }
}
