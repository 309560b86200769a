//! Contracts of RPC requests, which also state the type of the response.

use super::Contract;
use crate::{Async, Blocking, Json, Reply};

/// A [`Contract`] for an RPC request. `Publisher::call_contract` sends it, and a handler that was
/// added with `Router::serve` replies.
pub trait RpcContract: Contract {
    /// The type of the JSON reply. It has no version of its own.
    type Response: Send + 'static;
}

/// The return type of an RPC handler on a router of mode `M`, if its reply has the type `R`:
/// `Reply<Json<R>>`, alone, in a `Result`, or after the messages to publish in a pair.
#[diagnostic::on_unimplemented(
    message = "the handler must reply with `Reply<Json<{R}>>`, but it returns `{Self}`",
    note = "`RpcContract::Response` is the type of the reply"
)]
pub trait RepliesWith<M, R> {}

impl<R> RepliesWith<Blocking, R> for Reply<Json<R>> {}

#[diagnostic::do_not_recommend]
impl<R, T: RepliesWith<Blocking, R>, E> RepliesWith<Blocking, R> for Result<T, E> {}

#[diagnostic::do_not_recommend]
impl<R, Messages> RepliesWith<Blocking, R> for (Messages, Reply<Json<R>>) {}

impl<R, F: Future<Output: RepliesWith<Blocking, R>>> RepliesWith<Async, R> for F {}
