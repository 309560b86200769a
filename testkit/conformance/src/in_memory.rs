//! The harness that runs a scenario on the in-memory test broker.

use crate::{HandlerMode, HarnessOptions, TestHarness};
use rabbitkit_core::{Router, prelude::*};
use rabbitkit_testkit::{RabbitMqVersion, TestBroker};
use std::{marker::PhantomData, time::Duration};

/// The test broker, running routers of mode `M`.
pub struct InMemoryHarness<M> {
    broker: Option<TestBroker>,
    options: HarnessOptions,
    version: RabbitMqVersion,
    mode: PhantomData<M>,
}

impl<M> Default for InMemoryHarness<M> {
    fn default() -> Self {
        Self {
            broker: None,
            options: HarnessOptions::default(),
            version: RabbitMqVersion::V4_2,
            mode: PhantomData,
        }
    }
}

impl<M> InMemoryHarness<M> {
    /// Returns a harness that uses the model of RabbitMQ 4.3.
    pub fn with_rabbitmq_4_3() -> Self {
        Self { version: RabbitMqVersion::V4_3, ..Self::default() }
    }

    /// Returns the test broker, for the controls that a real broker lacks.
    pub fn broker(&mut self) -> &mut TestBroker {
        self.broker.as_mut().expect("call `start` before `broker`")
    }
}

impl<M: HandlerMode> TestHarness for InMemoryHarness<M> {
    type Mode = M;

    fn options(&mut self) -> &mut HarnessOptions {
        &mut self.options
    }

    fn has_virtual_clock(&self) -> bool {
        true
    }

    fn is_rabbitmq_4_3(&self) -> bool {
        self.version == RabbitMqVersion::V4_3
    }

    fn try_start(&mut self, router: Router<M>) -> Result<(), Error> {
        if let Some(broker) = &mut self.broker {
            return broker.restart(router);
        }
        let builder =
            TestBroker::builder().rabbitmq_version(self.version).config(&self.options.config);
        self.broker = Some(builder.drain_timeout(self.options.drain_timeout).try_start(router)?);
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Error> {
        self.broker().stop()
    }

    fn handle(&self) -> Handle {
        self.broker.as_ref().expect("call `start` before `handle`").handle()
    }

    fn try_send(&mut self, message: Outgoing) -> Result<(), PublishError> {
        self.broker().try_publish(message)
    }

    fn get_depth(&mut self, queue: &str) -> usize {
        self.broker().depth(queue)
    }

    fn get_messages(&mut self, queue: &str) -> Vec<Message> {
        self.broker().messages(queue)
    }

    fn delete_queue(&mut self, queue: &str) {
        self.broker().delete_queue(queue);
    }

    fn cut_connections(&mut self) {
        self.broker().cut_connections();
    }

    fn advance_time(&mut self, duration: Duration) {
        self.broker().advance(duration);
    }
}
