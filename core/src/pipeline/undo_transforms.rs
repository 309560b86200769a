//! The outermost step of a route that has transforms.

use super::{Context, ErasedHandler};
use crate::{Outcome, TransformMessage, failure::FailureOrigin, runtime::BoxFuture};

/// Undoes the route's transforms, and then runs the rest of its chain.
pub(super) struct UndoTransforms(pub Box<dyn ErasedHandler>);

impl ErasedHandler for UndoTransforms {
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let message = cx.message();
            let plan = cx.route.plan;
            let runtime = cx.route.runtime.as_dyn();
            let input = TransformMessage::from_received(message, runtime);
            #[cfg(feature = "signing")]
            let input = input.with_delivery_info(crate::transform::DeliveryInfo {
                queue: plan.label().into(),
                is_route_unverified: message.is_restored()
                    && !plan.is_routed_to_queue(message.exchange(), message.routing_key()),
                is_in_place_retry: cx.attempt() > 1 && !message.is_restored(),
            });
            let result = plan.transforms.undo(input, runtime).await;
            let output = result.map_err(|failure| failure.with_origin(FailureOrigin::Transform))?;
            cx.set_body(output.body);
            self.0.call(cx).await
        })
    }
}
