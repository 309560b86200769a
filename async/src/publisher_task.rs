//! The task that owns a publishing connection.

use crate::{
    runtime::{TokioRuntime, drive_until},
    transport::LapinTransport,
};
use rabbitkit_core::{
    Config,
    driver::{Driver, PublishEngine, PublishLauncher, Runtime, StateMachine},
};
use std::sync::Arc;

/// Spawns the task for one publishing connection.
pub(crate) struct PublisherTask {
    runtime: Arc<TokioRuntime>,
}

impl PublisherTask {
    pub fn new(runtime: Arc<TokioRuntime>) -> Self {
        Self { runtime }
    }
}

impl PublishLauncher for PublisherTask {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        self.runtime.clone()
    }

    fn launch(self, engine: PublishEngine, config: &Config) {
        let mut driver = Driver::new(engine, LapinTransport::new(config), self.runtime.clone());
        self.runtime.0.spawn(async move {
            drive_until(&mut driver, |engine| engine.is_finished().then_some(())).await;
        });
    }
}
