//! Scenarios that are written once and run on the test broker, `SyncBroker` and `AsyncBroker`.
//!
//! A scenario is a function that is generic over a [`TestHarness`] and listed in
//! [`test_all_drivers!`]. A scenario that needs a real network or node takes a [`LiveHarness`] and
//! is listed in [`test_live_drivers!`]. A handler that returns [`finish_now`] or [`finish_after`]
//! is accepted by both blocking and async routers.
//!
//! ```
//! use rabbitkit_conformance::*;
//!
//! fn handler_receives_text<H: TestHarness>(mut harness: H) {
//!     let received = Recorder::new();
//!     let handler = received.create_handler(|text: String| text);
//!     harness.start(Router::new().route(Queue::quorum("q"), handler));
//!     harness.publish("", "q", "hello");
//!     assert_eq!(harness.wait_for_entries(&received, 1), ["hello"]);
//! }
//!
//! test_all_drivers!(handler_receives_text);
//! # handler_receives_text(InMemoryHarness::<rabbitkit_core::Async>::default());
//! ```

#![allow(missing_debug_implementations, reason = "this crate is not published")]

mod admin;
mod drivers;
mod handlers;
mod harness;
mod in_memory;
mod live;
mod postgres_server;
mod redis_server;
pub mod soak;

pub use admin::AdminConnection;
pub use drivers::{AsyncDriver, Driver, RunningBroker, SyncDriver};
pub use handlers::{
    BatchOutcomes, Gate, HandlerFuture, HandlerIo, HandlerMode, Recorder, create_gated_handler,
    finish_after, finish_now, finish_with_value,
};
pub use harness::{HarnessOptions, TestHarness, millis, secs};
pub use in_memory::InMemoryHarness;
pub use live::LiveHarness;
pub use postgres_server::{PostgresOptions, PostgresServer};
pub use rabbitkit_core::{Router, prelude::*};
pub use redis_server::RedisServer;

/// Runs each scenario on the test broker's 4.2 and 4.3 models in both modes, and on `SyncBroker`
/// and `AsyncBroker` against RabbitMQ.
#[macro_export]
macro_rules! test_all_drivers {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn in_memory_4_3_blocking() {
                super::$scenario($crate::InMemoryHarness::<rabbitkit_core::Blocking>::with_rabbitmq_4_3());
            }

            #[test]
            fn in_memory_4_3_async() {
                super::$scenario($crate::InMemoryHarness::<rabbitkit_core::Async>::with_rabbitmq_4_3());
            }

            #[test]
            fn in_memory_blocking() {
                super::$scenario($crate::InMemoryHarness::<rabbitkit_core::Blocking>::default());
            }

            #[test]
            fn in_memory_async() {
                super::$scenario($crate::InMemoryHarness::<rabbitkit_core::Async>::default());
            }

            $crate::test_live_drivers!(@tests $scenario);
        }
    )*};
}

/// Runs each scenario on `SyncBroker` and `AsyncBroker` against RabbitMQ.
#[macro_export]
macro_rules! test_live_drivers {
    (@tests $scenario:ident) => {
        #[test]
        #[ignore = "needs RabbitMQ"]
        fn sync_broker() {
            super::$scenario($crate::LiveHarness::<$crate::SyncDriver>::default());
        }

        #[test]
        #[ignore = "needs RabbitMQ"]
        fn async_broker() {
            super::$scenario($crate::LiveHarness::<$crate::AsyncDriver>::default());
        }
    };
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            $crate::test_live_drivers!(@tests $scenario);
        }
    )*};
}
