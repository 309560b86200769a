//! A client for RabbitMQ's HTTP management API, and the checks that use it.

mod client;
mod depth_poller;
mod error;
mod http_client;
mod objects;
mod policy_keys;
mod policy_set;
mod preflight;

pub use client::ManagementClient;
pub use depth_poller::{Depth, DepthPoller};
pub use error::ManagementError;
pub use objects::{Alarm, BindingInfo, ExchangeInfo, Policy, QueueInfo};
pub use policy_set::PolicySet;
pub use preflight::{PolicyRisk, PolicyWarning};
