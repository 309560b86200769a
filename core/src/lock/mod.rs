//! A distributed lock for each key: the middleware, its extractor and its stores.

mod held;
mod memory;
mod middleware;
mod redis;
mod store;
mod wait_queue;

pub use held::HeldLock;
pub use middleware::Lock;
pub use store::LockStore;
