//! Fixtures for tests against a real RabbitMQ, as started by `testkit/with-rabbitmq`.
//!
//! A [`Namespace`] isolates a test on a shared broker, and a [`FaultProxy`] injects network faults.
//! A test that disrupts the broker itself starts its own [`Node`] or [`Cluster`].
//!
//! ```no_run
//! use rabbitkit_testkit::live::{FaultProxy, Namespace, wait_until};
//! # fn start_service(_: &str) {}
//!
//! let namespace = Namespace::new();
//! let proxy = FaultProxy::to(&namespace);
//! start_service(&proxy.url());
//!
//! let initial_count = proxy.accepted_count();
//! proxy.cut();
//! wait_until("the service reconnects", || proxy.accepted_count() > initial_count);
//! ```
//!
//! Every fixture blocks, is `Send + Sync`, cleans up when dropped, and panics with the cause when
//! an operation fails.

mod cluster;
mod credentials;
mod management;
mod namespace;
mod node;
mod proxy;
mod wait;

pub use cluster::Cluster;
pub use management::Management;
pub use namespace::{ClientConnection, Namespace, Permissions, User};
pub use node::{Node, NodeBuilder};
pub use proxy::{FaultProxy, Faults};
pub use serde_json::{Value, json};
pub use wait::{WaitCondition, wait_until, wait_until_with_timeout};
