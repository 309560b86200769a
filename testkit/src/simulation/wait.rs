//! Implements a blocking wait by driving the simulation until the awaited future is ready.

use super::{Process, Simulation, TaskClass, compute_jump_limit};
use std::{
    panic::resume_unwind,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
    thread,
};

/// Bounds stack usage, because a handler that runs during another handler's wait is nested in it.
const MAX_HANDLER_DEPTH: usize = 16;

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Simulation {
    pub(super) fn run_until_ready(&self, mut future: Pin<&mut dyn Future<Output = ()>>) {
        let is_test_thread = thread::current().id() == self.test_thread;
        let depth = self.handler_depth.load(SeqCst);
        let is_test_caller = is_test_thread && depth == 0;
        // A handler that awaits an RPC reply needs other handlers to run. A handler that awaits a
        // publisher confirm does not, and may hold a lock that other handlers need.
        let can_run_handlers = || {
            is_test_caller
                || is_test_thread
                    && depth < MAX_HANDLER_DEPTH
                    && self.busy_publisher_count.load(SeqCst) == 0
        };
        let wake_flag = Arc::new(WakeFlag(AtomicBool::new(true)));
        let waker = Waker::from(wake_flag.clone());
        let mut jump_budget = None;
        if is_test_caller {
            self.reset_poll_count();
        }
        loop {
            Process::unwind_if_killed();
            if wake_flag.0.swap(false, SeqCst)
                && future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready()
            {
                break;
            }
            if self.poll_next_task(can_run_handlers) {
                continue;
            }
            if let Some(reason) = self.stall_reason.get() {
                assert!(!is_test_caller, "the test can make no progress: {reason}");
                // Unwinds the handler without a panic message. The test then reports `reason`.
                resume_unwind(Box::new(reason.clone()));
            }
            let _guard = self.engine_lock.lock();
            // Another thread may have taken an engine's waker without calling it yet.
            self.executor.wake_all(TaskClass::Engine);
            while self.poll_next_task(|| false) {}
            if wake_flag.0.load(SeqCst) {
                continue;
            }
            let remaining_jumps =
                jump_budget.get_or_insert_with(|| compute_jump_limit(&self.network.lock().node));
            match self.next_timer().filter(|_| *remaining_jumps > 0) {
                Some(time) => {
                    *remaining_jumps -= 1;
                    self.jump_to(time);
                }
                None => {
                    let reason = "a blocking wait never completes, however far the clock advances";
                    _ = self.stall_reason.set(reason.into());
                }
            }
        }
        if is_test_caller {
            self.run_until_blocked();
        }
    }
}
