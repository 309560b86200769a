//! Tests of the outbox, the inbox and the scheduler on `MemoryDatabase`. None needs a server.

#[cfg(feature = "tokio")]
mod async_broker;
mod batches;
mod fixture;
mod inbox;
mod relay;
mod scheduler;
#[path = "../testkit/seeds.rs"]
mod seeds;
mod simulation;
mod streams;
