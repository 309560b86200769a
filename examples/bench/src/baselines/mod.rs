//! Hand-written loops on the client libraries, and other frameworks, tuned as a careful user would.
//!
//! Consumers cancel after their last ack, because closing immediately loses acks that a quorum
//! queue has not yet applied.

pub mod amiquip;
pub mod amqprs;
pub mod lapin;
pub mod ruststream;
pub mod shove;

use crate::{run::Run, workload::Order};
use anyhow::Result;
use std::time::Duration;
use tokio::sync::Notify;

static LAST_ORDER: Notify = Notify::const_new();

/// The handler that the other frameworks call.
fn handle_order(order: &Order) {
    Run::current().record_order(order);
    if Run::current().count_completion() {
        LAST_ORDER.notify_one();
    }
}

/// Waits for the last order, and then 300 ms for the broker to apply the acks.
async fn wait_until_all_handled() {
    LAST_ORDER.notified().await;
    tokio::time::sleep(Duration::from_millis(300)).await;
}

/// Runs `work` as a task on the default runtime, which avoids a thread switch at each wake-up.
pub fn run_on_tokio(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(runtime.spawn(work))?
}
