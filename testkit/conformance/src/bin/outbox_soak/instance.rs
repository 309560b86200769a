//! The supervisor of one service process.

use crate::{Arguments, service::ServiceEvent};
use parking_lot::Mutex;
use rabbitkit_conformance::soak::{Broker, ServiceProcess};
use std::{sync::Arc, time::SystemTime};

/// The parameters of a service process.
#[derive(Clone)]
pub struct InstanceSpec {
    pub broker: Broker,
    pub amqp_url: String,
    pub database_url: String,
    pub arguments: Arguments,
}

/// The state that a service process has reported.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub has_started: bool,
    pub is_relay_active: bool,
    pub are_writers_stopped: bool,
    /// The creation time of the newest event that the probe queue's handler has received.
    pub newest_received: Option<SystemTime>,
    /// Includes the instance's earlier processes.
    pub rolled_back_count: usize,
}

pub struct Instance {
    spec: InstanceSpec,
    process: ServiceProcess,
    progress: Arc<Mutex<Progress>>,
    errors: Vec<String>,
}

impl Instance {
    pub fn spawn(spec: InstanceSpec) -> Self {
        let progress = Arc::default();
        Self {
            process: spawn_process(&spec, Arc::clone(&progress)),
            spec,
            progress,
            errors: vec![],
        }
    }

    pub fn get_progress(&self) -> Progress {
        *self.progress.lock()
    }

    pub fn kill(&mut self) {
        self.restart_if_exited();
        self.process.kill();
    }

    /// Replaces a process that has exited.
    pub fn restart(&mut self) {
        let rolled_back_count = self.get_progress().rolled_back_count;
        *self.progress.lock() = Progress { rolled_back_count, ..Progress::default() };
        self.process = spawn_process(&self.spec, self.progress.clone());
    }

    /// Records an error and starts another process if this one has exited without a kill.
    pub fn restart_if_exited(&mut self) {
        if self.process.has_exited() {
            let status = self.process.wait_for_exit();
            self.record_error(&format!("exited unexpectedly with {status}"));
            self.restart();
        }
    }

    pub fn stop_writers(&mut self) {
        if let Err(error) = self.process.write_line("stop the writers") {
            self.record_error(&format!("closed its standard input: {error}"));
        }
        self.process.wait_until(|_| self.progress.lock().are_writers_stopped);
    }

    /// Stops the process gracefully, and returns the errors of all of the instance's processes.
    pub fn stop(mut self) -> Vec<String> {
        self.process.close_input();
        let status = self.process.wait_for_exit();
        if !status.success() {
            self.record_error(&format!("exited with {status} after the final stop"));
        }
        self.errors
    }

    fn record_error(&mut self, error: &str) {
        self.errors.push(format!("the {} service {error}", self.spec.broker.name()));
    }
}

fn spawn_process(spec: &InstanceSpec, progress: Arc<Mutex<Progress>>) -> ServiceProcess {
    ServiceProcess::spawn(
        |command| {
            command
                .args(["--service", spec.broker.name(), "--rate", &spec.arguments.rate.to_string()])
                .args(spec.arguments.verbose.then_some("--verbose"))
                .env("AMQP_URL", &spec.amqp_url)
                .env("DATABASE_URL", &spec.database_url)
        },
        move |event| {
            let mut progress = progress.lock();
            match event {
                ServiceEvent::Started => progress.has_started = true,
                ServiceEvent::RelayChanged { is_active } => progress.is_relay_active = is_active,
                ServiceEvent::Received(created_at) => {
                    progress.newest_received = progress.newest_received.max(Some(created_at));
                }
                ServiceEvent::RolledBack { event_count } => {
                    progress.rolled_back_count += event_count;
                }
                ServiceEvent::WritersStopped => progress.are_writers_stopped = true,
            }
        },
    )
}
