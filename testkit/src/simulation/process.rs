//! A simulated process: the tasks and sockets of one started service, which can be killed together.

use super::{Simulation, TaskClass};
use std::{
    cell::RefCell,
    panic::resume_unwind,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

thread_local! {
    static CURRENT_PROCESS: RefCell<Option<Arc<Process>>> = const { RefCell::new(None) };
}

/// Tasks and sockets belong to the process that is current when they are created.
pub(crate) struct Process {
    simulation: Weak<Simulation>,
    is_killed: AtomicBool,
}

/// Restores the previous current process on drop.
pub(crate) struct ProcessScope(Option<Arc<Process>>);

impl Drop for ProcessScope {
    fn drop(&mut self) {
        CURRENT_PROCESS.set(self.0.take());
    }
}

impl Process {
    pub fn new(simulation: &Arc<Simulation>) -> Arc<Self> {
        Arc::new(Self { simulation: Arc::downgrade(simulation), is_killed: AtomicBool::new(false) })
    }

    /// Makes `process` current on this thread. `None` stands for the test itself.
    pub fn enter(process: Option<Arc<Self>>) -> ProcessScope {
        ProcessScope(CURRENT_PROCESS.replace(process))
    }

    pub(super) fn get_current() -> Option<Arc<Self>> {
        CURRENT_PROCESS.with_borrow(Clone::clone)
    }

    /// Unwinds to the executor if the current process is killed. The pipeline catches a handler's
    /// panic, so the runtime calls this each time the process reads the clock or blocks.
    pub(super) fn unwind_if_killed() {
        let is_killed =
            CURRENT_PROCESS.with_borrow(|process| process.as_deref().is_some_and(Self::is_killed));
        if is_killed && !thread::panicking() {
            unwind();
        }
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(SeqCst)
    }

    /// Closes the sockets now. The tasks are dropped when the executor next runs.
    pub fn kill(&self) {
        let Some(simulation) = self.simulation.upgrade() else { return };
        self.is_killed.store(true, SeqCst);
        simulation.with_network(|network| network.abort_killed_sockets());
        simulation.executor.wake_all(TaskClass::Engine);
        simulation.executor.wake_all(TaskClass::Handler);
    }
}

fn unwind() -> ! {
    resume_unwind(Box::new("the service was killed"))
}

/// Kills the service from inside one of its handlers, as `std::process::abort` would kill a real
/// one. It has the effect of [`Controls::crash`](crate::Controls::crash).
///
/// # Panics
/// If the caller is not a handler or middleware that a test broker is running. A thread or a tokio
/// task that a handler spawns is not one.
pub fn abort_service() -> ! {
    let process = Process::get_current();
    process.expect("`abort_service` must be called from a handler on a test broker").kill();
    unwind()
}
