//! The internal API for the broker crates, the test broker and the CLI. It is not meant for
//! applications, and may change in any release.

pub use crate::admin::{AdminClient, AdminEngine, UnackedBatch, UnackedDelivery};
pub use crate::byte_order_mark::{strip_byte_order_mark, trim_byte_order_mark};
pub use crate::config::endpoint::Endpoint;
pub use crate::dedup::REDIS_TIMEOUT;
pub use crate::engine::{
    BrokerOptions, ConsumerEngine, EngineLauncher, ExecutionMode, Hooks, InlineJob, JobResult,
    PreparedBroker,
};
pub use crate::message::{FRAME_MAX, Publication};
#[cfg(feature = "outbox")]
pub use crate::outbox::{
    IdRange, NEVER, Operation, ParkedRow, RecurringFiring, RelayTiming, Row, Signals,
    StoredMessage, UnparkTarget,
};
pub use crate::pipeline::InboxLookup;
pub use crate::protocol::{
    Command, CredentialsStatus, Event, Generation, LARGE_BODY_THRESHOLD, Method, MethodResponse,
    ServerInfo, ServerProduct, ServerVersion, SettleMethod, Transport,
};
pub use crate::publish::{Confirmation, EnginePool, PublishClient, PublishEngine, PublishLauncher};
pub use crate::read_coalescer::{DEFAULT_LOW_WATER_MARK, MAX_READ_DELAY, ReadCoalescer};
pub use crate::result_store::ResultPoller;
pub use crate::runtime::{BoxFuture, Runtime};
pub use crate::signals::SignalSubscription;
pub use crate::state_machine::{Driver, IDLE_POLL_INTERVAL, StateMachine};
pub use crate::wire::{
    CredentialRefresher, ExpectedWrites, FilterHandle, FilterHooks, FilterOptions, FrameFilter,
    decode_deliveries, decode_get_ok, frame, method_id,
};

use std::fmt;

/// Implements `Debug` without the fields, which are closures, buffers or confidential messages.
macro_rules! impl_opaque_debug {
    ($($name:ident $(<$($parameter:ident),*>)?),*) => {$(
        impl$(<$($parameter),*>)? fmt::Debug for $name$(<$($parameter),*>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

impl_opaque_debug!(Driver<M, T>, ConsumerEngine, JobResult, Hooks, InlineJob, EngineLauncher, PreparedBroker, PublishEngine, BrokerOptions);
impl_opaque_debug!(CredentialRefresher, ExpectedWrites, FilterHandle, FrameFilter);
