//! Health change notifications from a dedicated thread.

use crate::{Debounce, Probes, Report, debounce::Debouncer, periodic::PeriodicThread};
use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Reports health changes from a dedicated thread. Any thread, including that one, may call
/// [`stop`](Self::stop). Dropping the last clone also stops the watcher.
#[derive(Clone, Debug)]
#[must_use = "dropping a watcher stops it"]
pub struct HealthWatcher(PeriodicThread);

impl HealthWatcher {
    /// Calls `on_change` with the first report, and then for each change of health, liveness or
    /// readiness that passes `debounce`. A panic in `on_change` does not stop the watcher.
    ///
    /// # Errors
    /// Fails if the thread cannot be spawned.
    pub fn start(
        probes: impl Into<Probes>,
        debounce: Debounce,
        mut on_change: impl FnMut(Report) + Send + 'static,
    ) -> io::Result<Self> {
        let probes = probes.into();
        let mut debouncer = Debouncer::new(debounce);
        let take_sample = move || {
            if let Some(report) = debouncer.filter_report(probes.report()) {
                // The panic hook has already reported the panic.
                let _ = catch_unwind(AssertUnwindSafe(|| on_change(report)));
            }
        };
        PeriodicThread::start("rabbitkit-health", debounce.interval, take_sample).map(Self)
    }

    /// Stops the watcher without blocking. A running `on_change` completes.
    pub fn stop(&self) {
        self.0.stop();
    }
}
