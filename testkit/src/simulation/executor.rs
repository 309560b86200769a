//! An executor that polls one task at a time, in wake order.

use super::Process;
use parking_lot::Mutex;
use rabbitkit_core::driver::BoxFuture;
use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, Waker},
};

/// The kind of code that a task runs. Each class has its own ready queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskClass {
    /// A state machine. An engine never blocks, so any blocking wait can poll it.
    Engine,
    /// User code, which may block.
    Handler,
}

#[derive(Default)]
pub(super) struct Executor(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    tasks: Vec<Task>,
    /// The indexes of the woken tasks, indexed by `TaskClass`.
    ready: [VecDeque<usize>; 2],
    /// Wakes the task on an outer runtime that drives this executor.
    outer_waker: Option<Waker>,
}

struct Task {
    class: TaskClass,
    process: Option<Arc<Process>>,
    /// `None` while the task is being polled, because polls can nest, and after it completes.
    body: Option<(BoxFuture<'static, ()>, Waker)>,
    is_woken: bool,
}

struct TaskWaker(Weak<Mutex<State>>, usize);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Some(state) = self.0.upgrade() else { return };
        let mut state = state.lock();
        if state.tasks.get_mut(self.1).is_some_and(|task| !mem::replace(&mut task.is_woken, true)) {
            state.enqueue(self.1);
        }
    }
}

impl State {
    fn enqueue(&mut self, index: usize) {
        let task = &self.tasks[index];
        if task.is_woken && task.body.is_some() {
            self.ready[task.class as usize].push_back(index);
            if let Some(waker) = &self.outer_waker {
                waker.wake_by_ref();
            }
        }
    }
}

/// Polls `future` with `process` as the current process. Returns `Ready` if `process` is killed.
fn poll_in_process(
    future: &mut BoxFuture<'static, ()>,
    waker: &Waker,
    process: Option<Arc<Process>>,
) -> Poll<()> {
    let is_killed = || process.as_deref().is_some_and(Process::is_killed);
    if is_killed() {
        return Poll::Ready(());
    }
    let _scope = Process::enter(process.clone());
    match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(&mut Context::from_waker(waker)))) {
        _ if is_killed() => Poll::Ready(()),
        Ok(poll) => poll,
        Err(payload) => resume_unwind(payload),
    }
}

impl Executor {
    pub fn spawn(&self, class: TaskClass, future: BoxFuture<'static, ()>) {
        let mut state = self.0.lock();
        let index = state.tasks.len();
        let waker = Arc::new(TaskWaker(Arc::downgrade(&self.0), index)).into();
        state.tasks.push(Task {
            class,
            process: Process::get_current(),
            body: Some((future, waker)),
            is_woken: true,
        });
        state.enqueue(index);
    }

    pub fn wake_all(&self, class: TaskClass) {
        let mut state = self.0.lock();
        for index in 0..state.tasks.len() {
            let task = &mut state.tasks[index];
            if task.class == class && !mem::replace(&mut task.is_woken, true) {
                state.enqueue(index);
            }
        }
    }

    /// Polls the first ready task of `class`. Returns whether a task was ready.
    pub fn poll_next(&self, class: TaskClass) -> bool {
        let mut state = self.0.lock();
        let Some(index) = state.ready[class as usize].pop_front() else { return false };
        let task = &mut state.tasks[index];
        task.is_woken = false;
        let Some((mut future, waker)) = task.body.take() else { return true };
        let process = task.process.clone();
        drop(state);
        if poll_in_process(&mut future, &waker, process).is_pending() {
            let mut state = self.0.lock();
            if let Some(task) = state.tasks.get_mut(index) {
                task.body = Some((future, waker));
                state.enqueue(index);
            }
        }
        true
    }

    #[cfg(feature = "tokio")]
    pub fn set_outer_waker(&self, waker: &Waker) {
        self.0.lock().outer_waker = Some(waker.clone());
    }

    pub fn wake_outer(&self) {
        if let Some(waker) = &self.0.lock().outer_waker {
            waker.wake_by_ref();
        }
    }

    /// Drops every task, which breaks the reference cycle between the tasks and the runtime.
    pub fn clear(&self) {
        let state = mem::take(&mut *self.0.lock());
        drop(state);
    }
}
