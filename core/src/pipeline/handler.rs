//! The traits that make a function a handler. The bound is split into arity, arguments and return
//! type, so that each has its own compile error.

use super::{
    Context, Deadline, FromMessage, InferFailure, IntoResponse, Response, RouteValidator,
    dependency::finish_dependencies,
    inbox::{InboxLookup, run_in_transaction},
};
use crate::{Failure, Outcome, runtime::BoxFuture, sealed::Sealed};
use futures_lite::FutureExt;
use std::{marker::PhantomData, panic::AssertUnwindSafe, pin::pin, sync::Arc};

/// The mode of a router whose handlers are plain functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Blocking {}

/// The mode of a router whose handlers are `async` functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Async {}

/// A message handler: a function or closure with up to eight arguments.
#[doc(alias("consumer", "callback", "subscriber"))]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "a handler is a function or `Fn` closure with up to eight arguments, none of them a reference"
)]
pub trait Handler<Args>: Send + Sync + 'static {
    /// The return type of the function.
    type Output;

    /// Calls the function with `args`.
    fn call(&self, args: Args) -> Self::Output;
}

/// The arguments of a handler, as a tuple of extractors. This trait is sealed; implement
/// [`FromMessage`] instead.
pub trait Arguments<M>: Sealed + Sized + Send + 'static {
    #[doc(hidden)]
    const INBOX: Option<InboxLookup>;

    /// Runs the extractors from left to right.
    #[doc(hidden)]
    fn extract(cx: &mut Context<'_>) -> impl Future<Output = Result<Self, Failure>> + Send;

    /// Calls [`FromMessage::check`] for each extractor.
    #[doc(hidden)]
    fn check(validator: &mut RouteValidator<'_>);
}

/// A value that a startup or shutdown hook can return: `()`, or a `Result<(), E>` whose error
/// `?` converts to a [`Failure`], such as [`Outcome`] or `anyhow::Result<()>`.
#[diagnostic::on_unimplemented(
    message = "a hook cannot finish with `{Self}`",
    note = "return `()`, `Outcome`, or a `Result` with another error type, such as `anyhow::Result<()>`"
)]
pub trait IntoOutcome {
    /// Converts the value to an [`Outcome`].
    fn into_outcome(self) -> Outcome;
}

impl IntoOutcome for () {
    fn into_outcome(self) -> Outcome {
        Ok(())
    }
}

impl<E: Into<Failure>> IntoOutcome for Result<(), E>
where
    dyn InferFailure<Failure, Output = ()>: InferFailure<E, Output = ()>,
{
    fn into_outcome(self) -> Outcome {
        self.map_err(Into::into)
    }
}

/// The return type of a handler on a router of mode `M`: an [`IntoResponse`], or a future of one.
/// To add a return type, implement [`IntoResponse`].
#[diagnostic::on_unimplemented(
    message = "a handler on a `{M}` router cannot return `{Self}`",
    note = "a `Blocking` router takes `fn`, and an `Async` router takes `async fn`",
    note = "either returns `()`, `Outcome`, or a `Result` with another error type, such as `anyhow::Result<()>`",
    note = "to publish a value, return `Outgoing` or `Reply(body)`, alone or in a `Result`",
    note = "a `Reply` holds text, bytes or a serializer such as `Json(value)`"
)]
pub trait Completion<M> {
    /// Waits for the handler's result and converts it to a [`Response`].
    #[doc(hidden)]
    fn finish(self) -> impl Future<Output = Result<Response, Failure>> + Send;
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> Completion<Blocking> for R {
    fn finish(self) -> impl Future<Output = Result<Response, Failure>> + Send {
        std::future::ready(Response::from_handler_output(self))
    }
}

impl<R: Future<Output: IntoResponse> + Send> Completion<Async> for R {
    async fn finish(self) -> Result<Response, Failure> {
        Response::from_handler_output(self.await)
    }
}

macro_rules! impl_handler {
    () => { impl_handler!(@one); };
    ($first:ident $($rest:ident)*) => { impl_handler!(@one $first $($rest)*); impl_handler!($($rest)*); };
    (@one $($arg:ident)*) => {
        #[allow(non_snake_case)]
        impl<F, R, $($arg),*> Handler<($($arg,)*)> for F
        where
            F: Fn($($arg),*) -> R + Send + Sync + 'static,
        {
            type Output = R;

            fn call(&self, ($($arg,)*): ($($arg,)*)) -> R {
                self($($arg),*)
            }
        }

        impl<$($arg),*> Sealed for ($($arg,)*) {}

        #[allow(unused_variables)]
        impl<M, $($arg: FromMessage<M> + 'static),*> Arguments<M> for ($($arg,)*) {
            const INBOX: Option<InboxLookup> = InboxLookup::find_first(&[$($arg::INBOX),*]);

            async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
                Ok(($($arg::extract(cx).await?,)*))
            }

            fn check(validator: &mut RouteValidator<'_>) {
                $($arg::check(validator);)*
            }
        }
    };
}

impl_handler!(A1 A2 A3 A4 A5 A6 A7 A8);

/// A type-erased handler, or a middleware around one. Each call allocates one boxed future.
pub(crate) trait ErasedHandler: Send + Sync {
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome>;
}

/// Adapts a [`Handler`] to [`ErasedHandler`]: runs the extractors, enforces the timeout and
/// publishes the response.
pub(super) struct HandlerAdapter<H, M, A>(pub H, pub PhantomData<fn(M, A)>);

impl<H: Handler<A, Output: Completion<M>>, M, A: Arguments<M>> ErasedHandler
    for HandlerAdapter<H, M, A>
{
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        if let Some(lookup) = A::INBOX
            && cx.transaction.is_none()
        {
            return Box::pin(run_in_transaction(self, lookup, cx));
        }
        Box::pin(async move {
            let deadline = Deadline::start(cx);
            cx.deadline.clone_from(&deadline);
            let result = {
                // Panics are also caught around the whole chain. Catching them here lets the
                // middleware see the failure.
                let future = pin!(catch_panic_async(async {
                    let arguments = A::extract(cx).await?;
                    let completion = self.0.call(arguments).finish();
                    completion.await
                }));
                Deadline::enforce(deadline.as_ref(), future).await
            };
            if result.is_ok() && deadline.is_some_and(|deadline| deadline.remaining().is_zero()) {
                tracing::warn!(
                    queue = cx.queue(),
                    "the handler succeeded after its `timeout` expired; using its result"
                );
            }
            if cx.dependencies.is_empty() && result.as_ref().is_ok_and(Response::is_empty) {
                return Ok(());
            }
            let result = result.map_err(|failure| cx.classify_failure(failure));
            // Boxed, to keep the future small for handlers without dependencies or a response.
            Box::pin(finish_and_publish(cx, result)).await
        })
    }
}

/// Finishes the dependencies, then publishes the response. In that order, a failed transaction
/// commit publishes nothing.
async fn finish_and_publish(cx: &mut Context<'_>, result: Result<Response, Failure>) -> Outcome {
    finish_dependencies(cx, result.as_ref().map(drop).map_err(Failure::clone)).await?;
    result?.publish(cx).await.map_err(|failure| cx.classify_failure(failure))
}

impl<E: ErasedHandler> ErasedHandler for Arc<E> {
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        E::call(self, cx)
    }
}

/// Awaits `future`, and converts a panic to a permanent failure.
pub(crate) async fn catch_panic_async<T>(
    future: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let result = AssertUnwindSafe(future).catch_unwind().await;
    result.unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
}
