//! The queues, exchanges and bindings that a service defines, and the validated declarations that
//! are planned from them.
//!
//! Each file imports only from those before it: `error`, `millis`, `names`, `queue_specs`,
//! `declaration`, `rejection`, `pattern`, `order`, `retry`, `stream_filter`, `exchange`, `queue`, `delay_fallback`,
//! `validation`, `partitions`, `route_plan`, `planner`.

mod declaration;
mod delay_fallback;
mod error;
mod exchange;
mod millis;
mod names;
mod order;
mod partitions;
mod pattern;
mod planner;
mod queue;
mod queue_specs;
mod rejection;
mod retry;
mod route_plan;
mod stream_filter;
#[cfg(test)]
mod tests;
mod validation;

pub use declaration::{Declaration, Topology, TopologyMode};
pub use error::TopologyError;
pub use exchange::{Exchange, HeaderMatch};
pub(crate) use names::{
    check_name, check_short_string, format_delay_queue_name, format_member_lock_name,
    format_members_queue_name, strip_partition_suffix,
};
pub use order::OrderBy;
pub(crate) use partitions::ObsoleteQueue;
pub(crate) use pattern::TopicPattern;
pub(crate) use planner::Planner;
pub use queue::{AckPolicy, Overflow, Queue, StreamStart};
pub use retry::Retry;
pub(crate) use route_plan::{QueueSource, RoutePlan};
pub use stream_filter::StreamFilter;
pub(crate) use validation::{MAX_TTL, check_arguments, check_concurrency, check_exchange_types};
