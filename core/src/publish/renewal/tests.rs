//! Runs several renewers against one simulated quorum queue, in virtual time.

use super::{QueueRenewer, RenewalTarget, target::TargetKind, transition::MAX_BATCH_COUNT};
use crate::{
    AmqpError, Config, ConnectionError, Message, Properties,
    command_queue::CommandQueue,
    connection::ConnectionManager,
    outgoing::DELAYED_AT,
    protocol::{
        Command, Event, Generation, Method, MethodResponse, ServerInfo, ServerVersion, SettleMethod,
    },
    status::{ConnectionRole, SharedConnectionStatus},
};
use bytes::Bytes;
use proptest::prelude::*;
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

const EXPIRES: Duration = Duration::from_secs(20);
const HOUR: Duration = Duration::from_hours(1);

struct StoredMessage {
    body: Bytes,
    properties: Bytes,
    delivery_count: u32,
    due: Option<Duration>,
}

struct Simulation {
    start: Instant,
    elapsed: Duration,
    server: ServerInfo,
    instances: Vec<(QueueRenewer, ConnectionManager)>,
    missing_queues: CommandQueue<()>,
    ttl: Option<Duration>,
    delivery_limit: u32,
    ready: VecDeque<StoredMessage>,
    unacked: Vec<(usize, Generation, StoredMessage)>,
    last_active: Duration,
    /// When each message left the queue by its TTL or the delivery limit.
    dead_letter_times: Vec<Duration>,
    /// The reply code with which the broker rejects `basic.get`.
    error_code: Option<u16>,
    accepts_publishes: bool,
    get_count: usize,
}

impl Simulation {
    #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
    fn new(kind: TargetKind, delivery_limit: u32, instance_count: u32) -> Self {
        let start = Instant::now();
        let missing_queues = CommandQueue::new();
        let config = Config::from_url("amqp://localhost").unwrap();
        let create_instance = |index| {
            let connection_status =
                Arc::new(SharedConnectionStatus::new(ConnectionRole::Publish, start));
            let targets = vec![RenewalTarget { name: "q".into(), kind }];
            let started_at = start + Duration::from_millis(700) * index;
            let renewer = QueueRenewer::new(targets, missing_queues.clone(), started_at);
            (renewer, ConnectionManager::new(&config, connection_status, 0, start))
        };
        Self {
            start,
            elapsed: Duration::ZERO,
            server: ServerInfo::rabbitmq(ServerVersion::new(4, 2, 5), 131_072),
            instances: (0..instance_count).map(create_instance).collect(),
            missing_queues,
            ttl: if let TargetKind::Delay(ttl) = kind { Some(ttl) } else { None },
            delivery_limit,
            ready: VecDeque::new(),
            unacked: Vec::new(),
            last_active: Duration::ZERO,
            dead_letter_times: Vec::new(),
            error_code: None,
            accepts_publishes: true,
            get_count: 0,
        }
    }

    fn publish_messages(&mut self, message_count: u8) {
        let mut properties = Properties::default();
        properties.headers.insert(DELAYED_AT, self.elapsed.as_millis() as i64);
        for index in 0..message_count {
            self.enqueue(vec![index].into(), properties.encode().unwrap());
        }
    }

    fn enqueue(&mut self, body: Bytes, properties: Bytes) {
        let message = Message::from_wire(b"", b"q", properties.clone(), body.clone());
        let expiration = (message.properties().expiration.as_ref())
            .map(|text| str::from_utf8(text.as_bytes()).unwrap().parse().unwrap());
        let due = expiration.map(Duration::from_millis).or(self.ttl).map(|ttl| self.elapsed + ttl);
        self.ready.push_back(StoredMessage { body, properties, delivery_count: 0, due });
    }

    fn get_bodies(&self) -> Vec<u8> {
        self.ready.iter().map(|entry| entry.body[0]).collect()
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.elapsed + duration;
        while self.elapsed < end {
            let timeouts = self.instances.iter().filter_map(|(renewer, _)| renewer.poll_timeout());
            let head_due = self.ready.front().and_then(|entry| entry.due);
            let next = timeouts.map(|at| at - self.start).chain(head_due).fold(end, Duration::min);
            self.elapsed = next.max(self.elapsed);
            if self.error_code.is_none() && self.accepts_publishes && self.unacked.is_empty() {
                assert!(self.elapsed <= self.last_active + EXPIRES, "the queue expired");
            }
            let elapsed = self.elapsed;
            while self
                .ready
                .pop_front_if(|entry| entry.due.is_some_and(|due| due <= elapsed))
                .is_some()
            {
                self.dead_letter_times.push(elapsed);
            }
            for index in 0..self.instances.len() {
                self.run_instance(index);
            }
        }
    }

    fn run_instance(&mut self, index: usize) {
        let now = self.start + self.elapsed;
        let wall_time = SystemTime::UNIX_EPOCH + self.elapsed;
        loop {
            let (renewer, connection) = &mut self.instances[index];
            renewer.advance(connection, self.server, now);
            let Some(command) = connection.commands.pop_front() else { return };
            let Some(event) = self.execute_command(index, command) else { continue };
            let (renewer, connection) = &mut self.instances[index];
            connection.handle_event(&event, now);
            renewer.handle_event(event, connection, now, wall_time);
        }
    }

    fn execute_command(&mut self, index: usize, command: Command) -> Option<Event> {
        let (channel, method) = match command {
            Command::SendMethod { channel, method } => (channel, method),
            Command::Settle { channel, method: kind, .. } => {
                for entry in self.take_unacked(index, channel) {
                    if kind == SettleMethod::NackRequeue {
                        self.ready.push_front(entry);
                    }
                }
                return None;
            }
            Command::Publish { channel, messages } => {
                let tag = messages.len() as u64;
                let is_ack = self.accepts_publishes;
                for message in messages.into_iter().filter(|_| is_ack) {
                    self.enqueue(message.body, message.properties);
                }
                return Some(Event::Confirmed { channel, tag, multiple: true, is_ack });
            }
            other => panic!("unexpected command {other:?}"),
        };
        let response = match method {
            Method::DeclareQueuePassive(_) if self.error_code == Some(AmqpError::NOT_FOUND) => {
                let cause = AmqpError { code: AmqpError::NOT_FOUND, text: String::new() };
                return Some(Event::ChannelClosed { channel, cause });
            }
            Method::DeclareQueuePassive(name) => {
                let messages = self.ready.len() as u32;
                MethodResponse::QueueDeclared {
                    name,
                    message_count: messages,
                    consumer_count: self.unacked.len() as u32,
                }
            }
            Method::Get(_) => {
                self.get_count += 1;
                if let Some(code) = self.error_code {
                    let cause = AmqpError { code, text: String::new() };
                    return Some(Event::ChannelClosed { channel, cause });
                }
                self.last_active = self.elapsed;
                MethodResponse::GetOk(self.ready.pop_front().map(|entry| {
                    let message = build_delivery(&entry);
                    self.unacked.push((index, channel, entry));
                    (self.get_count as u64, message)
                }))
            }
            Method::CloseChannel => {
                for mut entry in self.take_unacked(index, channel).into_iter().rev() {
                    entry.delivery_count += 1;
                    if entry.delivery_count > self.delivery_limit {
                        self.dead_letter_times.push(self.elapsed);
                    } else {
                        self.ready.push_front(entry);
                    }
                }
                MethodResponse::Done
            }
            _ => MethodResponse::Done,
        };
        Some(Event::Responded { channel, response })
    }

    fn take_unacked(&mut self, index: usize, channel: Generation) -> Vec<StoredMessage> {
        let taken =
            self.unacked.extract_if(.., |unacked| unacked.0 == index && unacked.1 == channel);
        let entries: Vec<_> = taken.map(|(_, _, entry)| entry).collect();
        if !entries.is_empty() {
            self.last_active = self.elapsed;
        }
        entries
    }
}

fn build_delivery(entry: &StoredMessage) -> Message {
    let stored = Message::from_wire(b"", b"q", entry.properties.clone(), Bytes::new());
    let mut properties = stored.properties().clone();
    properties.headers.insert("x-delivery-count", i64::from(entry.delivery_count));
    Message::from_wire(b"", b"q", properties.encode().unwrap(), entry.body.clone())
        .with_redelivered(entry.delivery_count > 0)
}

#[test]
fn one_hour_delay_is_exact_with_delivery_limit_2_and_five_instances() {
    let mut simulation = Simulation::new(TargetKind::Delay(HOUR), 2, 5);
    simulation.publish_messages(3);
    simulation.run_for(2 * HOUR);
    assert_eq!(simulation.dead_letter_times, [HOUR; 3]);
}

#[test]
fn default_delivery_limit_does_not_shorten_one_day_delay() {
    let mut simulation = Simulation::new(TargetKind::Delay(24 * HOUR), 20, 2);
    simulation.publish_messages(1);
    simulation.run_for(25 * HOUR);
    let [dead_letter_time] = simulation.dead_letter_times[..] else {
        panic!("{:?}", simulation.dead_letter_times)
    };
    assert!((24 * HOUR..24 * HOUR + Duration::from_secs(1)).contains(&dead_letter_time));
}

#[test]
fn delayed_message_without_timestamp_is_at_most_one_twelfth_late() {
    let mut simulation = Simulation::new(TargetKind::Delay(HOUR), 20, 5);
    simulation.enqueue(Bytes::new(), Properties::default().encode().unwrap());
    simulation.run_for(2 * HOUR);
    assert!((HOUR..=HOUR + HOUR / 12).contains(&simulation.dead_letter_times[0]));
}

#[test]
fn rabbitmq_4_3_preserves_order_of_long_dead_letter_queue() {
    let mut simulation = Simulation::new(TargetKind::DeadLetterQueue, 0, 3);
    simulation.server.version = ServerVersion::new(4, 3, 0);
    simulation.publish_messages(47);
    simulation.run_for(HOUR);
    assert_eq!(simulation.get_bodies(), Vec::from_iter(0..47));
}

#[test]
fn nacked_republish_increments_delivery_count_once() {
    let mut simulation = Simulation::new(TargetKind::DeadLetterQueue, 2, 1);
    simulation.publish_messages(3);
    simulation.accepts_publishes = false;
    simulation.run_for(HOUR);
    assert_eq!(simulation.get_bodies(), [0, 1, 2]);
    assert_eq!(simulation.ready[0].delivery_count, 1);
}

#[test]
fn queue_without_read_permission_is_tried_once_per_connection() {
    let mut simulation = Simulation::new(TargetKind::DeadLetterQueue, 2, 1);
    simulation.error_code = Some(AmqpError::ACCESS_REFUSED);
    simulation.run_for(HOUR);
    assert_eq!(simulation.get_count, 1);
    let now = simulation.start + simulation.elapsed;
    simulation.instances[0].0.handle_connection_loss(&ConnectionError::Closed, now);
    simulation.run_for(HOUR);
    assert_eq!(simulation.get_count, 2);
}

#[test]
fn missing_queue_is_reported_once() {
    let mut simulation = Simulation::new(TargetKind::DeadLetterQueue, 2, 1);
    simulation.error_code = Some(AmqpError::NOT_FOUND);
    simulation.run_for(HOUR);
    let mut reports = VecDeque::new();
    simulation.missing_queues.take_batch(None, &mut reports);
    assert_eq!(reports.len(), 1);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn dead_letters_survive_any_delivery_limit(
        delivery_limit in 0..=20_u32,
        instance_count in 1..4_u32,
        message_count in 0..30_u8,
    ) {
        let mut simulation = Simulation::new(TargetKind::DeadLetterQueue, delivery_limit, instance_count);
        simulation.publish_messages(message_count);
        simulation.run_for(Duration::from_mins(4));
        let mut bodies = simulation.get_bodies();
        if u32::from(message_count) > MAX_BATCH_COUNT {
            bodies.sort_unstable();
        }
        prop_assert_eq!(bodies, Vec::from_iter(0..message_count));
    }
}

#[test]
fn replaced_targets_stop_and_resume_renewal() {
    let kind = TargetKind::DeadLetterQueue;
    let mut simulation = Simulation::new(kind, 20, 1);
    let replace_targets = |simulation: &mut Simulation, names: &[&str]| {
        let targets = names.iter().map(|&name| RenewalTarget { name: name.into(), kind });
        let now = simulation.start + simulation.elapsed;
        let new = QueueRenewer::new(targets.collect(), CommandQueue::new(), now);
        simulation.instances[0].0.replace_targets(new);
    };
    replace_targets(&mut simulation, &[]);
    simulation.run_for(EXPIRES / 2);
    assert_eq!(simulation.instances[0].0.poll_timeout(), None);
    assert_eq!(simulation.get_count, 0);

    replace_targets(&mut simulation, &["q"]);
    replace_targets(&mut simulation, &["q"]);
    simulation.run_for(EXPIRES * 9 / 20);
    assert_eq!(simulation.get_count, 1);
}
