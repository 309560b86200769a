//! Startup and shutdown hooks.

use crate::LONG_TIMEOUT;
use futures_lite::future;
use rabbitkit_async::AsyncBroker;
use rabbitkit_conformance::*;
use rabbitkit_core::{Phase, driver::BoxFuture};
use rabbitkit_sync::SyncBroker;
use rabbitkit_testkit::live::{FaultProxy, wait_until};
use std::{sync::Arc, time::Duration};

test_live_drivers!(
    hooks_run_in_order_before_connecting_and_after_closing,
    startup_hook_error_panic_or_timeout_fails_start,
    shutdown_hook_failure_is_reported_and_next_hook_runs,
    shutdown_hooks_run_after_connect_failure,
);

type Hook = (Duration, BoxFuture<'static, Outcome>);

trait HookDriver: Driver {
    /// Starts a broker with the given hooks, and stops it.
    fn start_and_stop(config: Config, startup: Vec<Hook>, shutdown: Vec<Hook>)
    -> Result<(), Error>;
}

/// Adds hooks to either crate's builder. `$run` adapts a hook's future to that builder.
macro_rules! add_hooks {
    ($builder:expr, $startup:ident, $shutdown:ident, $run:path) => {{
        let builder = $startup
            .into_iter()
            .fold($builder, |builder, (timeout, hook)| builder.on_startup(timeout, || $run(hook)));
        $shutdown
            .into_iter()
            .fold(builder, |builder, (timeout, hook)| builder.on_shutdown(timeout, || $run(hook)))
    }};
}

impl HookDriver for SyncDriver {
    fn start_and_stop(
        config: Config,
        startup: Vec<Hook>,
        shutdown: Vec<Hook>,
    ) -> Result<(), Error> {
        let builder = add_hooks!(SyncBroker::builder(config), startup, shutdown, future::block_on);
        let status = builder.status();
        let result = builder.start(Router::new()).and_then(SyncBroker::stop);
        assert_eq!(status.phase(), Phase::Stopped);
        result
    }
}

impl HookDriver for AsyncDriver {
    fn start_and_stop(
        config: Config,
        startup: Vec<Hook>,
        shutdown: Vec<Hook>,
    ) -> Result<(), Error> {
        let builder =
            add_hooks!(AsyncBroker::builder(config), startup, shutdown, std::convert::identity);
        let status = builder.status();
        let result = Self::block_on(async { builder.start(Router::new()).await?.stop().await });
        assert_eq!(status.phase(), Phase::Stopped);
        result
    }
}

fn create_hook(work: impl FnOnce() -> Outcome + Send + 'static) -> Hook {
    (LONG_TIMEOUT, Box::pin(async { work() }))
}

fn create_recording_hook(recorder: &Recorder<&'static str>, name: &'static str) -> Hook {
    let recorder = recorder.clone();
    create_hook(move || {
        recorder.push(name);
        Ok(())
    })
}

/// Returns hooks that fail, panic and time out, each with a substring of the expected error.
fn create_faulty_hooks() -> [(Hook, &'static str); 3] {
    [
        (create_hook(|| Err(Failure::permanent("no database"))), "no database"),
        (create_hook(|| panic!("oops")), "oops"),
        ((millis(50), Box::pin(future::pending())), "timed out after 50ms"),
    ]
}

fn hooks_run_in_order_before_connecting_and_after_closing<D: HookDriver>(harness: LiveHarness<D>) {
    let recorder = Recorder::new();
    let startup_proxy = Arc::new(FaultProxy::to(&harness.namespace));
    let shutdown_proxy = startup_proxy.clone();
    let config = Config::from_url(&startup_proxy.url()).unwrap();
    let assert_not_connected = create_hook(move || {
        assert_eq!(startup_proxy.accepted_count(), 0);
        Ok(())
    });
    let assert_closed = create_hook(move || {
        wait_until("both have closed", || {
            (shutdown_proxy.accepted_count(), shutdown_proxy.open_count()) == (2, 0)
        });
        Ok(())
    });
    let startup = vec![
        create_recording_hook(&recorder, "a"),
        create_recording_hook(&recorder, "b"),
        assert_not_connected,
    ];
    D::start_and_stop(
        config,
        startup,
        vec![
            assert_closed,
            create_recording_hook(&recorder, "c"),
            create_recording_hook(&recorder, "d"),
        ],
    )
    .unwrap();
    assert_eq!(recorder.entries(), ["a", "b", "c", "d"]);
}

fn startup_hook_error_panic_or_timeout_fails_start<D: HookDriver>(harness: LiveHarness<D>) {
    for (faulty_hook, expected_cause) in create_faulty_hooks() {
        let recorder = Recorder::new();
        let startup = vec![
            create_recording_hook(&recorder, "first"),
            faulty_hook,
            create_recording_hook(&recorder, "third"),
        ];
        let error = D::start_and_stop(
            harness.config(),
            startup,
            vec![create_recording_hook(&recorder, "shutdown")],
        )
        .unwrap_err();
        let error = error.to_string();
        assert!(
            error.starts_with("startup hook 2 failed") && error.contains(expected_cause),
            "{error}"
        );
        assert_eq!((recorder.entries(), harness.proxy.accepted_count()), (vec!["first"], 0));
    }
}

fn shutdown_hook_failure_is_reported_and_next_hook_runs<D: HookDriver>(harness: LiveHarness<D>) {
    for (faulty_hook, expected_cause) in create_faulty_hooks() {
        let recorder = Recorder::new();
        let error = D::start_and_stop(
            harness.config(),
            vec![],
            vec![faulty_hook, create_recording_hook(&recorder, "next")],
        )
        .unwrap_err();
        let error = error.to_string();
        assert!(
            error.starts_with("shutdown hook 1 failed") && error.contains(expected_cause),
            "{error}"
        );
        assert_eq!(recorder.entries(), ["next"]);
    }
}

fn shutdown_hooks_run_after_connect_failure<D: HookDriver>(harness: LiveHarness<D>) {
    let recorder = Recorder::new();
    let config = harness.config().start_timeout(millis(100));
    harness.proxy.refuse();
    let result = D::start_and_stop(
        config,
        vec![create_recording_hook(&recorder, "up")],
        vec![create_recording_hook(&recorder, "down")],
    );
    assert!(matches!(result, Err(Error::Connect { .. })), "{result:?}");
    assert_eq!(recorder.entries(), ["up", "down"]);
}
