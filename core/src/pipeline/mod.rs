//! The handler pipeline: routers, middleware, extractors and responses. Each attempt is one
//! future from delivery to outcome, which is the same for every driver.

mod acker;
mod batch;
mod body;
mod cancellation;
mod classification;
mod context;
mod deadline;
mod dependency;
mod dispatch;
mod extract;
mod handler;
mod header;
mod inbox;
mod infer_failure;
mod middleware;
mod named_values;
mod path;
mod propagation;
mod response;
mod route_control;
mod router;
mod undo_transforms;

pub use acker::Acker;
pub use batch::{BatchArguments, BatchCompletion, BatchOutcome, Batching};
pub use cancellation::Cancellation;
pub use context::Context;
pub use deadline::Deadline;
pub use dependency::{Dependency, Depends};
pub use dispatch::Handlers;
pub use extract::{Attempt, FromMessage, RouteValidator, RoutingKey, State};
pub use handler::{Arguments, Async, Blocking, Completion, Handler, IntoOutcome};
pub(crate) use handler::{ErasedHandler, catch_panic_async};
pub use header::Header;
pub use inbox::InboxLookup;
#[cfg(feature = "outbox")]
pub(crate) use inbox::{Inbox, InboxClaim, InboxEntry, Transaction, TransactionFailure};
pub(crate) use inbox::{NestedTransforms, StoredOffset, StreamProgress};
#[doc(hidden)]
pub use infer_failure::InferFailure;
pub use middleware::{Middleware, Next};
pub use path::Path;
pub use response::{IntoResponse, Reply, Response};
pub use route_control::AckError;
pub(crate) use route_control::{
    DeliveryId, Disposition, ErasedGuard, Interruption, RouteControl, RouteResources,
    SettleResultSender,
};
pub(crate) use router::{BuiltRoute, BuiltRouter, Observer, RouterScope, StateMap};
pub use router::{Declare, Router};
