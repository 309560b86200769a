//! The harness that runs a scenario against RabbitMQ.

use crate::{AdminConnection, Driver, HarnessOptions, RunningBroker, TestHarness};
use rabbitkit_core::{Router, prelude::*};
use rabbitkit_sync::{Publisher, driver::Method};
use rabbitkit_testkit::live::{FaultProxy, Namespace};
use std::{cell::OnceCell, thread, time::Duration};

/// A broker of driver `D` in a dedicated virtual host, connected through a fault proxy.
pub struct LiveHarness<D: Driver> {
    /// Carries the service's connections, and those made with [`config`](Self::config).
    pub proxy: FaultProxy,
    running: Option<RunningBroker<D::Publisher>>,
    handle: Option<Handle>,
    admin: Option<AdminConnection>,
    external_publisher: OnceCell<Publisher>,
    options: HarnessOptions,
    /// The virtual host.
    pub namespace: Namespace,
}

impl<D: Driver> Default for LiveHarness<D> {
    fn default() -> Self {
        Self::with_namespace(Namespace::new())
    }
}

impl<D: Driver> LiveHarness<D> {
    /// Creates a harness in `namespace`, which may be on a private node.
    pub fn with_namespace(namespace: Namespace) -> Self {
        Self {
            proxy: FaultProxy::to(&namespace),
            running: None,
            handle: None,
            admin: None,
            external_publisher: OnceCell::new(),
            options: HarnessOptions::default(),
            namespace,
        }
    }

    /// Returns the service's configuration, which connects through the proxy.
    pub fn config(&self) -> Config {
        (self.options.config)(Config::from_url(&self.proxy.url()).unwrap())
    }

    /// Returns the running service's publisher.
    pub fn publisher(&self) -> D::Publisher {
        self.running.as_ref().expect("`publisher` needs a running service").publisher.clone()
    }

    /// Returns the admin connection, which bypasses the proxy.
    pub fn admin(&mut self) -> &mut AdminConnection {
        self.admin.get_or_insert_with(|| AdminConnection::connect(&self.namespace.url()))
    }

    /// Drops the connections that bypass the proxy, so that their next use reconnects. Call it
    /// after a node restart.
    pub fn reset_direct_connections(&mut self) {
        self.admin = None;
        self.external_publisher = OnceCell::new();
    }

    /// Declares the topology of `router`, and leaves no service running.
    pub fn declare(&mut self, router: Router<D::Mode>) {
        let config = Config::from_url(&self.namespace.url()).unwrap();
        let running = D::start(config, self.options.drain_timeout, router).unwrap();
        running.handle.stop();
        (running.join)().unwrap();
    }

    fn external_publisher(&self) -> &Publisher {
        let config = || Config::from_url(&self.namespace.url()).unwrap();
        self.external_publisher.get_or_init(|| Publisher::connect(config()).unwrap())
    }
}

impl<D: Driver> TestHarness for LiveHarness<D> {
    type Mode = D::Mode;

    fn options(&mut self) -> &mut HarnessOptions {
        &mut self.options
    }

    fn try_start(&mut self, router: Router<D::Mode>) -> Result<(), Error> {
        let _ = self.stop();
        let running = D::start(self.config(), self.options.drain_timeout, router)?;
        self.handle = Some(running.handle.clone());
        self.running = Some(running);
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Error> {
        self.running.take().map_or(Ok(()), |running| {
            running.handle.stop();
            (running.join)()
        })
    }

    fn handle(&self) -> Handle {
        self.handle.clone().expect("call `start` before `handle`")
    }

    fn try_send(&mut self, message: Outgoing) -> Result<(), PublishError> {
        self.external_publisher().send(message)
    }

    fn publish_numbers(&mut self, queue: &str, range: std::ops::Range<u32>) {
        let messages = range.map(|number| Outgoing::new("", queue, Json(number)));
        self.external_publisher().publish_all(messages).into_iter().for_each(Result::unwrap);
    }

    fn get_depth(&mut self, queue: &str) -> usize {
        self.admin().get_queue_counts(queue).map_or(0, |(messages, _)| messages)
    }

    fn get_messages(&mut self, queue: &str) -> Vec<Message> {
        self.admin().take_all(queue)
    }

    fn delete_queue(&mut self, queue: &str) {
        self.admin().invoke_method(Method::DeleteQueue(queue.into())).unwrap();
    }

    fn get_major_version(&mut self) -> u32 {
        self.admin().major_version
    }

    fn cut_connections(&mut self) {
        self.proxy.cut();
    }

    fn advance_time(&mut self, duration: Duration) {
        thread::sleep(duration);
    }
}

impl<D: Driver> Drop for LiveHarness<D> {
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            handle.stop_now();
        }
    }
}
