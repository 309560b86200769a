//! The middleware trait, and the composition of middleware into a chain.

use super::{Context, ErasedHandler, RouteValidator};
use crate::{Outcome, runtime::BoxFuture};
use std::sync::Arc;

/// Code that wraps every handler of a router. The same middleware runs on every broker.
///
/// A middleware receives the outcome of the inner middleware and the handler, including a handler
/// panic. Its return value determines whether the message is acked, retried or dead-lettered.
///
/// A tuple of middleware is also a middleware, outermost first. A tuple allocates less per message
/// than one [`layer`](crate::Router::layer) call for each element.
///
/// ```
/// use rabbitkit_core::{Context, Failure, Middleware, Next, Outcome};
///
/// struct RequireTenant;
///
/// impl Middleware for RequireTenant {
///     async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
///         match cx.message().header("tenant") {
///             Some(_) => next.run(cx).await,
///             None => Err(Failure::permanent("no tenant header")),
///         }
///     }
/// }
/// ```
#[doc(alias("Layer", "interceptor"))]
pub trait Middleware: Send + Sync + 'static {
    /// Whether the middleware may delay a message for a long time. If `true`, a blocking broker
    /// runs handlers on its worker pool, so that the delay does not block other routes.
    const WAITS: bool = false;

    /// Handles one attempt, usually by calling `next.run(cx)`. To stay independent of the runtime,
    /// wait with [`Context::sleep`].
    fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> impl Future<Output = Outcome> + Send;

    /// Validates each route once, at startup, so that an incompatible route fails before it
    /// consumes.
    fn check(&self, _validator: &mut RouteValidator<'_>) {}
}

/// The rest of the chain: the inner middleware and the handler.
pub trait Next: Send + Sync {
    /// Runs the rest of the chain and returns its outcome.
    fn run(&self, cx: &mut Context<'_>) -> impl Future<Output = Outcome> + Send;
}

/// A middleware and the rest of the chain that follows it in a tuple.
struct Chain<'a, M, N>(&'a M, &'a N);

impl<M: Middleware, N: Next> Next for Chain<'_, M, N> {
    fn run(&self, cx: &mut Context<'_>) -> impl Future<Output = Outcome> + Send {
        self.0.call(cx, self.1)
    }
}

impl<M: Middleware> Middleware for Arc<M> {
    const WAITS: bool = M::WAITS;

    fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> impl Future<Output = Outcome> + Send {
        M::call(self, cx, next)
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        M::check(self, validator);
    }
}

macro_rules! chain {
    ($next:ident) => { $next };
    ($next:ident $layer:ident $($rest:ident)*) => { &Chain($layer, chain!($next $($rest)*)) };
}

macro_rules! impl_middleware_for_tuples {
    ($last:ident) => {};
    ($first:ident $($rest:ident)+) => {
        #[allow(non_snake_case)]
        impl<$first: Middleware, $($rest: Middleware),+> Middleware for ($first, $($rest),+) {
            const WAITS: bool = $first::WAITS $(|| $rest::WAITS)+;

            async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
                let ($first, $($rest),+) = self;
                $first.call(cx, chain!(next $($rest)+)).await
            }

            fn check(&self, validator: &mut RouteValidator<'_>) {
                let ($first, $($rest),+) = self;
                $first.check(validator);
                $($rest.check(validator);)+
            }
        }
        impl_middleware_for_tuples!($($rest)+);
    };
}

impl_middleware_for_tuples!(M1 M2 M3 M4 M5 M6 M7 M8);

/// Adapts a middleware and the chain inside it to [`ErasedHandler`].
pub(super) struct MiddlewareAdapter<L>(pub Arc<L>, pub Box<dyn ErasedHandler>);

impl Next for Box<dyn ErasedHandler> {
    async fn run(&self, cx: &mut Context<'_>) -> Outcome {
        self.call(cx).await
    }
}

impl<L: Middleware> ErasedHandler for MiddlewareAdapter<L> {
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move { L::call(&self.0, cx, &self.1).await })
    }
}
