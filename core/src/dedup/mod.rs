//! Deduplication: middleware that skips already handled messages, and its stores. Locks and stored
//! results use the same stores and the same lease renewal.

mod hash_slot;
pub(crate) mod hook;
mod memory;
mod middleware;
mod record;
mod redis;
pub(crate) mod renewal;
pub(crate) mod store;

pub use memory::MemoryStore;
pub use middleware::Dedup;
pub use redis::{REDIS_TIMEOUT, RedisClient, RedisStore};
pub use store::{Claim, DedupStore, Lease};
