//! The part of rabbitkit that is the same everywhere: messages, topology, routers, the handler
//! pipeline and every decision about delivery. It starts no thread, opens no socket and reads no
//! clock.
//!
//! Applications depend on `rabbitkit-sync` or `rabbitkit-async`, which re-export all of this.
//! Depend on it directly to write middleware or extractors that serve both.
//!
//! What these pages leave out, such as the module `driver`, is there for rabbitkit's own crates. It
//! is outside the promise of semantic versioning, and may change in any release.
//!
//! ```
//! use rabbitkit_core::{Blocking, Exchange, Queue, Router, RoutingKey};
//!
//! fn log(RoutingKey(key): RoutingKey, text: String) {
//!     println!("{key}: {text}");
//! }
//!
//! let audit = Queue::quorum("audit").bind(Exchange::topic("shop"), "#");
//! let topology = Router::<Blocking>::new().route(audit, log).topology()?;
//!
//! // The exchange, the queue, its dead-letter queue, three delay queues and the binding.
//! assert_eq!(topology.declarations.len(), 7);
//! # Ok::<(), rabbitkit_core::TopologyError>(())
//! ```

mod admin;
mod admin_error;
mod backoff;
mod byte_order_mark;
#[cfg(feature = "json")]
mod celery;
mod command_queue;
mod config;
mod connection;
#[cfg(feature = "json")]
mod contract;
mod dedup;
#[doc(hidden)]
pub mod driver;
mod engine;
mod enum_display;
mod error;
#[cfg(feature = "export")]
pub mod export;
mod failure;
mod limits;
mod lock;
mod message;
mod offload;
#[cfg(feature = "outbox")]
mod outbox;
mod outgoing;
mod pipeline;
mod protocol;
mod publish;
mod read_coalescer;
mod redact;
mod republish;
mod result_store;
mod runtime;
mod runtime_handle;
mod sealed;
mod serializer;
mod signals;
mod spec;
mod state_machine;
mod status;
mod telemetry;
mod throttle;
mod topology;
mod transform;
mod wire;

pub use admin::{BatchedDelivery, DeliveryTag, QueueDepth};
pub use admin_error::{AdminError, AdminErrorKind};
pub use bytes::Bytes;
#[cfg(feature = "json")]
pub use celery::{CeleryTask, Task, TaskRequest};
pub use config::*;
#[cfg(feature = "json")]
pub use contract::{Contract, Event, HasArgument, RepliesWith, RpcContract};
pub use dedup::{Claim, Dedup, DedupStore, Lease, MemoryStore, RedisClient, RedisStore};
pub use engine::{Handle, RouteChange};
pub use error::{Error, RouteChangeError, ShutdownReport, StoreError};
pub use failure::{
    CancellationReason, Cancelled, Failure, FailureKind, FailureSource, Outcome, Settled,
    Settlement, UNTYPED_ERROR_TYPE,
};
pub use lock::{HeldLock, Lock, LockStore};
pub use message::{
    Body, DeepValue, DeliveryMode, FieldValue, Headers, IntoBody, InvalidMessage, Message,
    Properties, ShortStr,
};
#[cfg(feature = "outbox")]
pub use outbox::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Dialect, Executor, InboxTransaction,
    IntoDatabase, Outbox, OutboxError, OutboxId, ParkedMessage, Recurrence, Relay, ScheduleId,
    ScheduledMessage, SqlValue, Statement,
};
pub use outgoing::{Outgoing, Propagation, PublishError, PublishFailureCause, Unroutable};
pub use pipeline::{
    AckError, Acker, Arguments, Async, Attempt, BatchArguments, BatchCompletion, BatchOutcome,
    Batching, Blocking, Cancellation, Completion, Context, Deadline, Declare, Dependency, Depends,
    FromMessage, Handler, Handlers, Header, InferFailure, IntoOutcome, IntoResponse, Middleware,
    Next, Path, Reply, Response, RouteValidator, Router, RoutingKey, State,
};
pub use protocol::{AmqpError, ConnectionError, ServerVersion};
pub use publish::CallError;
pub use republish::{DeadLetter, DeathCause, DeathReason};
pub use result_store::{ResultStore, StoreResults};
pub use runtime_handle::RuntimeHandle;
pub use serializer::*;
pub use smol_str::SmolStr;
pub use spec::{BindingSpec, Destination, ExchangeKind, ExchangeSpec, QueueSpec};
pub use status::{
    Backlog, ConnectionState, ConnectionStatus, ConsumerState, ConsumerStatus, OutboxStatus, Phase,
    Snapshot, Stall, StallCause, StallImpact, Status,
};
pub use throttle::{CircuitBreaker, RateLimit};
pub use topology::{
    AckPolicy, Declaration, Exchange, HeaderMatch, OrderBy, Overflow, Queue, Retry, StreamFilter,
    StreamStart, Topology, TopologyError, TopologyMode,
};
pub use transform::*;

/// The names that most programs use. Each broker crate's prelude adds its own to these.
pub mod prelude {
    #[cfg(any(feature = "gzip", feature = "zstd"))]
    pub use crate::Compression;
    #[cfg(feature = "json")]
    pub use crate::Json;
    #[cfg(feature = "msgpack")]
    pub use crate::MsgPack;
    #[cfg(feature = "protobuf")]
    pub use crate::Protobuf;
    #[cfg(feature = "signing")]
    pub use crate::Signing;
    pub use crate::{
        AckPolicy, Attempt, Batching, Bytes, Cancellation, CancellationReason, Cancelled,
        CircuitBreaker, Config, Context, Deadline, Decoded, Dedup, Dependency, Depends, Error,
        Exchange, Failure, FailureKind, Handle, Handlers, Header, HeaderMatch, HeldLock, Lock,
        MemoryStore, Message, Middleware, Next, OrderBy, Outcome, Outgoing, Path, Propagation,
        Properties, PublishError, Queue, RateLimit, Reply, Retry, RouteChange, RouteChangeError,
        RoutingKey, Settlement, State, Status, StoreResults, StreamFilter,
    };
    #[cfg(feature = "json")]
    pub use crate::{CeleryTask, Contract, Event, RpcContract, Task, TaskRequest};
    #[cfg(feature = "outbox")]
    pub use crate::{Database, OutboxError, OutboxId, Recurrence, ScheduleId};
}

/// Property tests run the same cases every time, and leave no files behind.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
