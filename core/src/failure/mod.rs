//! Handler failures and settlements, and the headers that record them on the broker.

mod cancelled;
pub(crate) mod header_names;
mod outcome;
mod properties;
mod settlement;
mod source_error;

pub use cancelled::{CancellationReason, Cancelled};
pub(crate) use outcome::FailureOrigin;
pub use outcome::{Failure, FailureKind, FailureSource, Outcome, UNTYPED_ERROR_TYPE};
pub(crate) use properties::prepare_for_republish;
pub(crate) use properties::{
    remove_failure_headers, restore_properties, strip_broker_directives, to_short_string_bytes,
};
pub use settlement::{Settled, Settlement};
