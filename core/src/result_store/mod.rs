//! Stored results: middleware that stores each reply under its correlation id, and its stores.

mod memory;
mod middleware;
mod reader;
mod redis;
mod store;

pub use middleware::StoreResults;
#[doc(hidden)]
pub use reader::ResultPoller;
pub use store::ResultStore;
