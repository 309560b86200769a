//! The supervisor of one consumer process.

use crate::{ledger::Ledgers, service::Event, workload::Route};
use rabbitkit_conformance::soak::{Broker, ServiceProcess};
use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

/// The parameters of a consumer process.
#[derive(Clone)]
pub struct ConsumerSpec {
    pub broker: Broker,
    pub url: String,
    pub has_ordered_route: bool,
    pub ledgers: Ledgers,
}

pub struct Consumer {
    spec: ConsumerSpec,
    process: ServiceProcess,
    /// The progress of the current process.
    progress: Arc<Progress>,
    history: ExitHistory,
}

/// The exits of a consumer's processes.
#[derive(Default)]
pub struct ExitHistory {
    pub clean_restart_count: usize,
    pub abort_count: usize,
    pub errors: Vec<String>,
}

#[derive(Default)]
struct Progress {
    has_started: AtomicBool,
    is_aborting: AtomicBool,
    /// The highest completed message number on the unordered route, plus one.
    completed_end: AtomicUsize,
}

impl Consumer {
    pub fn spawn(spec: ConsumerSpec) -> Self {
        let (process, progress) = spawn_process(&spec);
        Self { process, progress, spec, history: ExitHistory::default() }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Whether the current process has completed `number` or a later one on the unordered route.
    pub fn has_reached(&self, number: usize) -> bool {
        self.progress.completed_end.load(Relaxed) > number
    }

    /// Kills the process with SIGKILL, and starts another.
    pub fn kill_and_restart(&mut self) {
        self.process.kill();
        self.restart();
    }

    /// Stops the process with SIGTERM, and starts another.
    pub fn terminate_and_restart(&mut self) {
        self.wait_for_start();
        if !self.process.has_exited() {
            let status = Command::new("kill").args(["-TERM", &self.id().to_string()]).status();
            assert!(
                status.is_ok_and(|status| status.success()),
                "cannot send SIGTERM to a consumer"
            );
        }
        self.expect_clean_exit("SIGTERM");
        self.history.clean_restart_count += 1;
        self.restart();
        self.wait_for_start();
    }

    /// Starts another process if this one has exited, which only a poison message may cause.
    pub fn restart_if_exited(&mut self) {
        if !self.process.has_exited() {
            return;
        }
        let status = self.process.wait_for_exit();
        if self.progress.is_aborting.load(Relaxed) {
            self.history.abort_count += 1;
        } else {
            self.history.errors.push(format!("a consumer exited unexpectedly with {status}"));
        }
        self.restart();
    }

    pub fn stop(mut self) -> ExitHistory {
        self.process.close_input();
        self.expect_clean_exit("the final stop");
        self.history
    }

    fn restart(&mut self) {
        (self.process, self.progress) = spawn_process(&self.spec);
    }

    fn wait_for_start(&mut self) {
        self.process
            .wait_until(|process| self.progress.has_started.load(Relaxed) || process.has_exited());
    }

    fn expect_clean_exit(&mut self, cause: &str) {
        let status = self.process.wait_for_exit();
        if !status.success() {
            self.history.errors.push(format!("a consumer exited with {status} after {cause}"));
        }
    }
}

fn spawn_process(spec: &ConsumerSpec) -> (ServiceProcess, Arc<Progress>) {
    let progress = Arc::new(Progress::default());
    let reader_progress = progress.clone();
    let ledgers = spec.ledgers.clone();
    let process = ServiceProcess::spawn(
        |command| {
            command
                .args(["--consume", spec.broker.name()])
                .args(spec.has_ordered_route.then_some("--with-ordered-route"))
                .env("AMQP_URL", &spec.url)
        },
        move |event| match event {
            Event::Started => reader_progress.has_started.store(true, Relaxed),
            Event::Aborting => reader_progress.is_aborting.store(true, Relaxed),
            Event::Completed(route, completion) => {
                ledgers.lock(route).record_completion(completion);
                if route == Route::Unordered {
                    reader_progress.completed_end.fetch_max(completion.number + 1, Relaxed);
                }
            }
        },
    );
    (process, progress)
}
