//! Tests of the test brokers and the in-memory node. None needs RabbitMQ.

#[cfg(feature = "tokio")]
mod async_broker;
mod broker;
#[cfg(feature = "json")]
mod contracts;
mod crashes;
mod faults;
mod instances;
mod node;
mod quorum_requeues;
mod seeds;
mod shop;
mod simulation;
mod stall_detection;
mod workload_simulation;
