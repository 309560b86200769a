//! Runs a sequence of transforms on outgoing and received messages.

use super::{Transform, TransformMessage};
use crate::{
    Failure, Headers, Message, Outcome,
    failure::FailureOrigin,
    offload::{catch_panic, exceeds_offload_threshold, offload},
    runtime::Runtime,
};
use std::{fmt, sync::Arc};

/// Transforms in the order they are applied. Cloning an empty list touches no reference count.
#[derive(Clone, Default)]
pub(crate) struct Transforms(Option<Arc<[Arc<dyn Transform>]>>);

impl Transforms {
    pub fn from_transform(transform: impl Transform) -> Self {
        Self(Some(Arc::new([Arc::new(transform) as _])))
    }

    /// Returns these transforms followed by `later`.
    pub fn then(&self, later: &Self) -> Self {
        let transforms: Vec<_> = self.iter().chain(later.iter()).cloned().collect();
        Self((!transforms.is_empty()).then(|| transforms.into()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub async fn apply(
        &self,
        mut message: TransformMessage,
        runtime: &dyn Runtime,
    ) -> Result<TransformMessage, Failure> {
        let apply =
            |transform: &dyn Transform, message: &mut TransformMessage| transform.apply(message);
        for transform in self.iter() {
            message = run_transform(transform, apply, message, runtime).await?;
        }
        Ok(message)
    }

    pub async fn undo(
        &self,
        mut message: TransformMessage,
        runtime: &dyn Runtime,
    ) -> Result<TransformMessage, Failure> {
        let undo = |transform: &dyn Transform, message: &mut TransformMessage| {
            transform.undo(message).map_err(Failure::into_permanent)
        };
        for transform in self.iter().rev() {
            message = run_transform(transform, undo, message, runtime).await?;
        }
        Ok(message)
    }

    /// Lets each transform add `headers` to the retry or dead letter of `message`.
    pub fn annotate_republished(
        &self,
        message: &Message,
        queue: &str,
        failure: &Failure,
        headers: &mut Headers,
    ) {
        let is_accepted = failure.origin() != FailureOrigin::Transform;
        for transform in self.iter() {
            transform.annotate_republished(message, queue, is_accepted, headers);
        }
    }

    fn iter(&self) -> std::slice::Iter<'_, Arc<dyn Transform>> {
        self.0.as_deref().unwrap_or_default().iter()
    }
}

/// Runs `operation` on `message`: inline for a small input, and off the async runtime otherwise.
async fn run_transform(
    transform: &Arc<dyn Transform>,
    operation: fn(&dyn Transform, &mut TransformMessage) -> Outcome,
    mut message: TransformMessage,
    runtime: &dyn Runtime,
) -> Result<TransformMessage, Failure> {
    if !exceeds_offload_threshold(catch_panic(|| Ok(transform.input_size(&message)))?) {
        return catch_panic(|| operation(&**transform, &mut message)).map(|()| message);
    }
    let transform = transform.clone();
    offload(runtime, move || operation(&*transform, &mut message).map(|()| message)).await
}

impl fmt::Debug for Transforms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transforms({})", self.iter().len())
    }
}
