//! The conformance suite. The `rabbitkit_conformance` crate docs describe how to add a scenario.

mod acks;
mod admin;
mod batches;
mod cancellation;
mod celery;
mod contracts;
mod dedup;
mod encodings;
mod error_types;
mod extractors;
mod feature_matrix;
mod handling;
mod header_dispatch;
mod inline_routes;
mod locks;
mod message_size;
mod ordering;
mod partitions;
mod plugin_exchanges;
mod prefetch;
mod propagation;
mod publishing;
mod python;
mod queue_expiry;
mod rabbitmq_4_3;
mod recovery;
mod rejecting;
mod republish_failures;
mod republishing;
mod responses;
mod restarts;
mod retries;
mod route_control;
mod rpc;
mod shutdown;
mod slowdowns;
mod stalls;
mod steady_traffic;
mod stored_results;
mod stream_filters;
mod stream_groups;
mod throttling;
mod topology;
mod transforms;

/// Added to each asserted deadline, to allow for CPU contention from concurrent tests.
const TIMING_TOLERANCE: std::time::Duration = std::time::Duration::from_secs(3);
