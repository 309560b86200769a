//! Moves CPU-intensive work on large bodies off the async runtime.

use crate::{Failure, runtime::Runtime};
use futures_channel::oneshot;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The input size, in bytes, from which work is offloaded so that it blocks no other handler.
const OFFLOAD_THRESHOLD: usize = 256 << 10;

pub(crate) fn exceeds_offload_threshold(size: usize) -> bool {
    size >= OFFLOAD_THRESHOLD
}

/// Runs `task`, and converts a panic to a permanent failure.
pub(crate) fn catch_panic<T>(task: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(task)).unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
}

/// Runs `task` with [`Runtime::offload`] and awaits its result.
pub(crate) async fn offload<T: Send + 'static>(
    runtime: &dyn Runtime,
    task: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let (result_sender, result_receiver) = oneshot::channel();
    runtime.offload(Box::new(move || drop(result_sender.send(catch_panic(task)))));
    result_receiver
        .await
        .unwrap_or_else(|_| Err(Failure::transient("the runtime is shutting down")))
}
