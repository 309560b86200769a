//! Health change notifications from a tokio task.

use crate::{Debounce, Probes, Report, debounce::Debouncer, periodic::MIN_INTERVAL};
use futures_util::FutureExt;
use std::{io, panic::AssertUnwindSafe, sync::Arc};
use tokio::{runtime::Handle, task::AbortHandle};

/// Reports health changes from a tokio task. Any thread may call [`stop`](Self::stop). Dropping the
/// last clone also stops the watcher.
///
/// It cannot report that its own runtime is blocked; use a [`HealthWatcher`](crate::HealthWatcher)
/// for that.
#[derive(Clone, Debug)]
#[must_use = "dropping a watcher stops it"]
pub struct AsyncHealthWatcher(Arc<AbortOnDrop>);

#[derive(Debug)]
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl AsyncHealthWatcher {
    /// Calls and awaits `on_change` with the first report, and then for each change of health,
    /// liveness or readiness that passes `debounce`. A panic in `on_change` does not stop the
    /// watcher.
    ///
    /// # Errors
    /// Fails if called outside a tokio runtime.
    pub fn start<F: Future<Output = ()> + Send>(
        probes: impl Into<Probes>,
        debounce: Debounce,
        mut on_change: impl FnMut(Report) -> F + Send + 'static,
    ) -> io::Result<Self> {
        let probes = probes.into();
        let mut debouncer = Debouncer::new(debounce);
        let task = Handle::try_current().map_err(io::Error::other)?.spawn(async move {
            loop {
                if let Some(report) = debouncer.filter_report(probes.report()) {
                    // The panic hook has already reported the panic.
                    let _ =
                        AssertUnwindSafe(async { on_change(report).await }).catch_unwind().await;
                }
                tokio::time::sleep(debounce.interval.max(MIN_INTERVAL)).await;
            }
        });
        Ok(Self(Arc::new(AbortOnDrop(task.abort_handle()))))
    }

    /// Stops the watcher without blocking. A running `on_change` is cancelled at its next await.
    pub fn stop(&self) {
        self.0.0.abort();
    }
}
