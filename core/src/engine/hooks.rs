//! Runs startup and shutdown hooks, each with its own timeout.

use super::Handle;
use crate::{
    Error, Failure, Outcome, Phase, limits::MAX_TIMEOUT, pipeline::catch_panic_async,
    runtime::BoxFuture,
};
use futures_channel::oneshot;
use futures_lite::future;
use futures_util::future::abortable;
use std::{pin::pin, time::Duration};

/// The total time for the shutdown hooks after `Handle::stop_now`. It is enough for a flush.
const IMMEDIATE_STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// Code that runs before a broker connects, or after it has stopped.
///
/// Each hook runs on its own thread or task, so a hook that hangs delays the rest only by its
/// timeout.
#[derive(Default)]
pub struct Hooks {
    hooks: Vec<(Duration, BoxFuture<'static, Outcome>)>,
    /// Stops the outbox relay, before a shutdown hook can close its pool.
    pub(super) stop_relay: Option<BoxFuture<'static, ()>>,
}

impl Hooks {
    /// Adds a hook, which does not start until it is polled.
    pub fn add(&mut self, timeout: Duration, hook: impl Future<Output = Outcome> + Send + 'static) {
        self.hooks.push((timeout.min(MAX_TIMEOUT), Box::pin(hook)));
    }

    /// Runs the hooks in order as shutdown hooks, and returns the first failure.
    pub async fn run_shutdown(mut self, handle: &Handle) -> Result<(), Error> {
        if let Some(stop_relay) = self.stop_relay.take() {
            future::or(stop_relay, handle.wait_for_immediate_stop()).await;
        }
        let cancellation = async {
            handle.wait_for_immediate_stop().await;
            handle.runtime.sleep_until(handle.runtime.now() + IMMEDIATE_STOP_TIMEOUT).await;
        };
        self.run_in_order("shutdown", handle, cancellation, |_| false).await
    }

    /// Runs the hooks in order, until one fails or a stop is requested through `handle`.
    pub(super) async fn run_startup(self, handle: &Handle) -> Result<(), Error> {
        let should_skip_remaining =
            |has_failed| has_failed || handle.status.phase() > Phase::Starting;
        self.run_in_order(
            "startup",
            handle,
            handle.wait_for_drain_deadline(),
            should_skip_remaining,
        )
        .await
    }

    /// When `cancellation` completes, the running hook is aborted and the rest are skipped.
    /// `should_skip_remaining` is called before each hook, with whether an earlier hook has failed.
    async fn run_in_order(
        self,
        stage: &str,
        Handle { runtime, .. }: &Handle,
        cancellation: impl Future<Output = ()>,
        should_skip_remaining: impl Fn(bool) -> bool,
    ) -> Result<(), Error> {
        let mut result = Ok(());
        let mut cancellation = pin!(cancellation);
        let mut is_cancelled = false;
        for (index, (timeout, hook)) in self.hooks.into_iter().enumerate() {
            if is_cancelled || should_skip_remaining(result.is_err()) {
                break;
            }
            let (outcome_sender, outcome_receiver) = oneshot::channel();
            let (task, abort_handle) =
                abortable(async { drop(outcome_sender.send(catch_panic_async(hook).await)) });
            runtime.spawn("rabbitkit-hook", Box::pin(async { task.await.unwrap_or(()) }));
            let cancelled = async {
                cancellation.as_mut().await;
                is_cancelled = true;
                Ok(Err(Failure::permanent("the broker was stopped before the hook completed")))
            };
            let completion = runtime
                .timeout_at(runtime.now() + timeout, future::or(outcome_receiver, cancelled));
            let failure = match completion.await {
                Some(Ok(Ok(()))) => continue,
                Some(Ok(Err(failure))) => failure,
                Some(Err(_)) => Failure::permanent("its thread or task could not be spawned"),
                None => Failure::permanent(format_args!("timed out after {timeout:?}")),
            };
            abort_handle.abort();
            let hook = format!("{stage} hook {}", index + 1);
            tracing::error!(hook, ?failure, "a hook failed");
            result = result.and(Err(Error::Hook { hook, cause: failure.to_string() }));
        }
        result
    }
}
