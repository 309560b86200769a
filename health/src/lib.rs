//! Liveness, readiness and a detailed health report for a rabbitkit broker or publisher, served
//! over HTTP or watched from code. It needs no async runtime.
//!
//! ```no_run
//! use rabbitkit_health::ProbeServer;
//! use rabbitkit_sync::prelude::*;
//!
//! fn main() -> Result<(), Error> {
//!     let builder = SyncBroker::builder(Config::from_env()?).stop_on_signal();
//!     // Bind first, so that /livez, /readyz and /healthz respond while the broker starts.
//!     let _probes = ProbeServer::bind("0.0.0.0:8080", builder.status())?;
//!     let app = Router::new().route(Queue::quorum("audit"), |text: String| println!("{text}"));
//!     builder.start(app)?.run()
//! }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `prometheus` | `record_metrics`, and with it `/metrics` |
//! | `tokio` | `AsyncHealthWatcher` |
//! | `management` | `ManagementClient`, its policy preflight, and `DepthPoller` |

#[cfg(feature = "tokio")]
mod async_watcher;
mod checks;
mod dead_letter_monitor;
mod debounce;
#[cfg(feature = "management")]
mod management;
mod outbox;
mod periodic;
mod probes;
#[cfg(feature = "prometheus")]
mod prometheus;
mod report;
mod server;
mod watcher;

#[cfg(feature = "tokio")]
pub use async_watcher::AsyncHealthWatcher;
pub use dead_letter_monitor::DeadLetterMonitor;
pub use debounce::Debounce;
#[cfg(feature = "management")]
pub use management::{
    Alarm, BindingInfo, Depth, DepthPoller, ExchangeInfo, ManagementClient, ManagementError,
    Policy, PolicyRisk, PolicySet, PolicyWarning, QueueInfo,
};
pub use probes::Probes;
#[cfg(feature = "prometheus")]
pub use prometheus::{MetricsError, record_metrics};
pub use report::{Health, Report};
pub use server::{BindError, ProbeServer};
pub use watcher::HealthWatcher;
