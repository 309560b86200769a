//! Probes, telemetry, signals and password files, on `SyncBroker` and `AsyncBroker`.

mod alarm;
mod depth_poller;
mod outbox;
mod password_file;
mod probe_client;
mod probes;
mod recording;
mod service;
#[cfg(target_os = "linux")]
mod signals;
mod stalls;
mod telemetry;

/// Runs each `fn(Driver)` against RabbitMQ on both brokers.
macro_rules! test_live_drivers {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs RabbitMQ"]
            fn sync_driver() {
                super::$test(crate::service::Driver::Sync);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn async_driver() {
                super::$test(crate::service::Driver::Async);
            }
        }
    )*};
}
use test_live_drivers;
