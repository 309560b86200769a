//! The workload options and the message payload.

use crate::contenders::Job;
use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Orders are published to this queue through the default exchange.
pub const QUEUE: &str = "bench";
/// The queue that a relay publishes to.
pub const RELAY_QUEUE: &str = "onward";
/// The delay queue for failed orders. Its TTL is longer than any run.
pub const DELAY_QUEUE: &str = "bench.retry.3600s";
/// The publish rate of a latency run, in messages per second.
pub const LATENCY_RUN_RATE: u64 = 1_000;

#[derive(Args, Clone, Deserialize, Serialize)]
pub struct Workload {
    /// Messages in each run
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(2..))]
    pub messages: u64,
    /// Messages in each latency run, at 1,000 a second
    #[arg(long, default_value_t = 5_000, value_parser = value_parser!(u64).range(2..))]
    pub latency_messages: u64,
    /// Size of each JSON body: 100 or more, or 0 for no body
    #[arg(long, default_value_t = 300, value_parser = parse_body_size)]
    pub body_bytes: u32,
    /// Text headers on each message
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u16).range(..=1_000))]
    pub headers: u16,
    /// Type of the queues
    #[arg(long, value_enum, default_value_t = QueueType::Quorum)]
    pub queue_type: QueueType,
    /// Queues that a consumer's messages are spread over
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=500))]
    pub routes: u64,
    /// Messages prefetched, or published and not yet confirmed
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    pub window: u16,
    /// rabbitkit's handlers per route; also the concurrent relays or RPC requests of any contender
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1_024))]
    pub concurrency: u16,
    /// A feature that rabbitkit enables; the baselines do no equivalent work
    #[arg(long, value_enum)]
    pub feature: Option<Feature>,
    /// The network path between client and broker
    #[arg(long, value_enum, default_value_t = NetworkPath::Plain)]
    pub link: NetworkPath,
    /// Timeout for each run, in seconds
    #[arg(long, default_value_t = 300)]
    pub timeout: u64,
}

fn parse_body_size(text: &str) -> Result<u32, &'static str> {
    let size = text.parse().ok().filter(|size| matches!(size, 0 | 100..=0x100_0000));
    size.ok_or("expected 0, or 100 to 16777216")
}

impl Workload {
    pub fn get_message_count(&self, job: Job) -> u64 {
        match job {
            Job::Latency => self.latency_messages,
            Job::Idle => 1,
            _ => self.messages,
        }
    }

    /// Returns each queue's name and message count. Order `id` is in queue `id % routes`.
    pub fn queues(&self) -> impl Iterator<Item = (String, u64)> {
        let name = |route| if route == 0 { QUEUE.into() } else { format!("{QUEUE}-{route}") };
        let message_count = |route| self.messages.saturating_sub(route).div_ceil(self.routes);
        (0..self.routes).map(move |route| (name(route), message_count(route)))
    }

    pub fn header_pairs(&self) -> impl Iterator<Item = (String, String)> {
        (0..self.headers).map(|number| (format!("header-{number}"), format!("value-{number}")))
    }

    /// Returns the number of deliveries that one ack covers in a loop that batches acks.
    pub fn ack_batch_size(&self) -> u64 {
        u64::from(self.window / 4).max(1)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, body_bytes, headers, queue_type, window, .. } = self;
        let queue = queue_type.name();
        write!(f, "{queue} queue, {messages} persistent JSON messages of {body_bytes} bytes ")?;
        write!(f, "with {headers} headers, window {window}")
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum QueueType {
    Quorum,
    Classic,
    Stream,
}

impl QueueType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quorum => "quorum",
            Self::Classic => "classic",
            Self::Stream => "stream",
        }
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum Feature {
    /// A batch handler, for 64 at a time
    Batch,
    /// `Queue::existing`
    Existing,
    /// A queue with a single active consumer
    SingleActive,
    Timeout,
    RateLimit,
    CircuitBreaker,
    /// With the store in memory
    Dedup,
    Signing,
    Gzip,
    Zstd,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum NetworkPath {
    Plain,
    /// A proxy that delays all bytes by 5 ms in each direction
    Delayed,
    /// TLS to a dedicated node; for lapin and rabbitkit only
    Tls,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Order {
    pub id: u64,
    customer: String,
    cents: u32,
    express: bool,
    note: String,
}

impl Order {
    /// Returns an order whose JSON is `bytes` long. With 0, it is sent as an empty body.
    pub fn with_size(id: u64, bytes: u32) -> Self {
        const FIXED_JSON: &str =
            r#"{"id":,"customer":"customer-42","cents":1999,"express":true,"note":""}"#;
        if bytes == 0 {
            return Self::default();
        }
        let digits = id.checked_ilog10().unwrap_or(0) + 1;
        let note = "x".repeat((bytes - digits) as usize - FIXED_JSON.len());
        Self { id, customer: "customer-42".into(), cents: 1999, express: true, note }
    }

    pub fn is_empty(&self) -> bool {
        self.customer.is_empty()
    }

    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        if self.is_empty() { Ok(Vec::new()) } else { serde_json::to_vec(self) }
    }

    pub fn decode(body: &[u8]) -> serde_json::Result<Self> {
        if body.is_empty() { Ok(Self::default()) } else { serde_json::from_slice(body) }
    }
}
