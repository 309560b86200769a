//! The operations of the `rabbitkit` CLI as a library: inspecting, replaying, editing, deleting,
//! exporting and importing dead letters on any RabbitMQ queue, and comparing a topology with
//! a live broker.
//!
//! ```no_run
//! use rabbitkit_cli::{Filter, Replay, Tool};
//! use rabbitkit_sync::Config;
//!
//! let tool = Tool::new(Config::from_env()?);
//! let timeouts = Replay::new().filter(Filter::new().error("timed out")).limit(1000);
//! let report = tool.replay("orders.dlq", &timeouts)?;
//! println!("{} replayed, {} failed", report.replayed(), report.failed());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cause;
mod checks;
mod connection;
mod edit;
mod error;
mod escape;
mod filter;
mod fingerprint;
mod inspect;
mod lines;
mod list;
mod pass;
mod probe;
mod publish;
mod purge;
mod reader;
mod record;
mod replay;
mod republish;
mod selection;
mod tool;
mod topology;

pub use cause::{CauseGroup, CauseGroups};
pub use edit::{Edit, is_json_content_type};
pub use error::{ToolError, UnsafeQueueReason};
pub use escape::{escape_control_characters, write_json_line};
pub use filter::Filter;
pub use fingerprint::Fingerprint;
pub use inspect::Summary;
pub use lines::read_text;
pub use list::DeadLetterQueue;
pub use probe::{Health, probe};
pub use publish::{LineError, LoadReport};
pub use rabbitkit_health::ManagementClient;
pub use record::Record;
pub use replay::{Replay, ReplayReport};
pub use selection::{Selection, SelectionReport};
pub use tool::{Progress, Tool};
pub use topology::*;
