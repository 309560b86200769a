//! One blocking interface over `rabbitkit-sync` and `rabbitkit-async`.

use crate::HandlerMode;
use rabbitkit_async::AsyncBroker;
use rabbitkit_core::{Async, Blocking, Router, prelude::*};
use rabbitkit_sync::SyncBroker;
use std::{
    fmt::Debug,
    num::NonZeroUsize,
    sync::{LazyLock, mpsc},
    thread,
    time::Duration,
};
use tokio::runtime::Runtime;

type PublishResult = Result<(), PublishError>;
type Deferred<T> = Box<dyn FnOnce() -> T + Send>;

/// A started broker.
pub struct RunningBroker<P> {
    /// The broker's handle.
    pub handle: Handle,
    /// The broker's publisher.
    pub publisher: P,
    /// Blocks until the broker stops, and returns the result of `run`.
    pub join: Deferred<Result<(), Error>>,
}

/// One of the two broker crates. Each method calls the crate's corresponding method and blocks.
#[expect(missing_docs, reason = "the broker crates document these methods")]
pub trait Driver: 'static {
    type Mode: HandlerMode;
    type Publisher: Clone + Debug + Send + Sync + 'static;
    type Pool: Clone + Debug + Default + Send + Sync + 'static;

    fn start(
        config: Config,
        drain_timeout: Duration,
        router: Router<Self::Mode>,
    ) -> Result<RunningBroker<Self::Publisher>, Error>;
    fn connect(config: Config) -> Result<Self::Publisher, Error>;
    fn with_connections(connections: NonZeroUsize) -> Self::Pool;
    fn connect_pooled(pool: &Self::Pool, config: Config) -> Result<Self::Publisher, Error>;
    fn send(publisher: &Self::Publisher, message: Outgoing) -> PublishResult;
    fn send_pending(publisher: &Self::Publisher, message: Outgoing) -> Deferred<PublishResult>;
    fn publish_all(
        publisher: &Self::Publisher,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Vec<PublishResult>;
    fn get_status(publisher: &Self::Publisher) -> Status;
    fn close(publisher: &Self::Publisher) -> Result<(), Error>;
}

/// Implements the publishing methods, which have the same names in both crates. `$wait` blocks on
/// a method's return value, and `$wait_pending` on a `PendingConfirm`.
macro_rules! impl_publisher_methods {
    ($broker_crate:ident, $wait:path, $wait_pending:path) => {
        type Publisher = $broker_crate::Publisher;
        type Pool = $broker_crate::Pool;

        fn connect(config: Config) -> Result<Self::Publisher, Error> {
            $wait(Self::Publisher::connect(config))
        }

        fn with_connections(connections: NonZeroUsize) -> Self::Pool {
            Self::Pool::with_connections(connections)
        }

        fn connect_pooled(pool: &Self::Pool, config: Config) -> Result<Self::Publisher, Error> {
            $wait(pool.publisher(config))
        }

        fn send(publisher: &Self::Publisher, message: Outgoing) -> PublishResult {
            $wait(publisher.send(message))
        }

        fn send_pending(publisher: &Self::Publisher, message: Outgoing) -> Deferred<PublishResult> {
            let pending = $wait(publisher.send_pending(message));
            Box::new(|| $wait_pending(pending))
        }

        fn publish_all(
            publisher: &Self::Publisher,
            messages: impl IntoIterator<Item = Outgoing>,
        ) -> Vec<PublishResult> {
            $wait(publisher.publish_all(messages))
        }

        fn get_status(publisher: &Self::Publisher) -> Status {
            publisher.status()
        }

        fn close(publisher: &Self::Publisher) -> Result<(), Error> {
            $wait(publisher.close())
        }
    };
}

/// `rabbitkit-sync`.
pub enum SyncDriver {}

impl Driver for SyncDriver {
    type Mode = Blocking;

    impl_publisher_methods!(
        rabbitkit_sync,
        std::convert::identity,
        rabbitkit_sync::PendingConfirm::wait
    );

    fn start(
        config: Config,
        drain_timeout: Duration,
        router: Router<Blocking>,
    ) -> Result<RunningBroker<Self::Publisher>, Error> {
        let (started_sender, started_receiver) = mpsc::channel();
        let builder = SyncBroker::builder(config).drain_timeout(drain_timeout);
        let owner = thread::spawn(move || {
            let broker = builder.start(router)?;
            started_sender.send((broker.handle(), broker.publisher())).unwrap();
            broker.run()
        });
        let join: Deferred<_> = Box::new(|| owner.join().unwrap());
        match started_receiver.recv() {
            Ok((handle, publisher)) => Ok(RunningBroker { handle, publisher, join }),
            Err(_) => Err(join().unwrap_err()),
        }
    }
}

/// `rabbitkit-async`, on a multi-thread runtime that all scenarios share.
pub enum AsyncDriver {}

impl AsyncDriver {
    /// Runs `future` to completion on the shared runtime.
    pub fn block_on<T>(future: impl Future<Output = T>) -> T {
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        RUNTIME.block_on(future)
    }
}

impl Driver for AsyncDriver {
    type Mode = Async;

    impl_publisher_methods!(rabbitkit_async, Self::block_on, Self::block_on);

    fn start(
        config: Config,
        drain_timeout: Duration,
        router: Router<Async>,
    ) -> Result<RunningBroker<Self::Publisher>, Error> {
        let broker = Self::block_on(
            AsyncBroker::builder(config).drain_timeout(drain_timeout).start(router),
        )?;
        let handle = broker.handle();
        let publisher = broker.publisher();
        Ok(RunningBroker { handle, publisher, join: Box::new(|| Self::block_on(broker.run())) })
    }
}
