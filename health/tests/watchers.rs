//! `HealthWatcher` and `AsyncHealthWatcher` on the test broker.

use parking_lot::Mutex;
use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_health::{AsyncHealthWatcher, Debounce, Health, HealthWatcher, Report};
use rabbitkit_testkit::TestBroker;
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::Duration,
};
use tokio::runtime;

const FAST_DEBOUNCE: Debounce = Debounce::new(Duration::from_millis(2), 3);
const TIMEOUT: Duration = Duration::from_secs(60);

fn start_broker() -> TestBroker {
    TestBroker::start(Router::<Blocking>::new().route(Queue::quorum("work"), |_: Message| {}))
}

fn send_report_then_panic(reports: &Sender<Report>, report: Report) {
    let health = report.health;
    reports.send(report).unwrap();
    assert_ne!(health, Health::Unhealthy, "a callback that panics");
}

fn assert_reports_outage(broker: &mut TestBroker, reports: &Receiver<Report>, stop: impl FnOnce()) {
    let receive_report = || reports.recv_timeout(TIMEOUT);
    assert_eq!(receive_report().unwrap().to_string(), "healthy");
    broker.begin_outage();
    broker.run();
    let report = receive_report().unwrap();
    assert_eq!((report.health, report.live, report.ready), (Health::Unhealthy, true, false));
    broker.end_outage();
    broker.advance(Duration::from_secs(60));
    assert_eq!(receive_report().unwrap().health, Health::Healthy);
    stop();
    assert_eq!(receive_report().unwrap_err(), RecvTimeoutError::Disconnected);
}

#[test]
fn watcher_reports_each_change_once_and_survives_panic() {
    let mut broker = start_broker();
    let (sender, reports) = mpsc::channel();
    let on_change = move |report| send_report_then_panic(&sender, report);
    let watcher = HealthWatcher::start(broker.status(), FAST_DEBOUNCE, on_change).unwrap();
    assert_reports_outage(&mut broker, &reports, || watcher.stop());
}

#[test]
fn async_watcher_reports_each_change_once_and_survives_panic() {
    let mut broker = start_broker();
    let (sender, reports) = mpsc::channel();
    let runtime =
        runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
    let on_change = move |report| {
        let sender = sender.clone();
        async move { send_report_then_panic(&sender, report) }
    };
    let status = broker.status();
    assert!(AsyncHealthWatcher::start(status.clone(), FAST_DEBOUNCE, on_change.clone()).is_err());
    let watcher =
        runtime.block_on(async { AsyncHealthWatcher::start(status, FAST_DEBOUNCE, on_change) });
    assert_reports_outage(&mut broker, &reports, || drop(watcher));
}

#[test]
fn watcher_can_be_stopped_from_its_callback() {
    let slot = Arc::new(Mutex::new(None::<HealthWatcher>));
    let (sender, reports) = mpsc::channel();
    let shared_slot = slot.clone();
    let mut slot_guard = slot.lock();
    let stop = move |report: Report| {
        shared_slot.lock().as_ref().unwrap().stop();
        sender.send(report.health).unwrap();
    };
    *slot_guard = Some(HealthWatcher::start(Status::default(), FAST_DEBOUNCE, stop).unwrap());
    drop(slot_guard);
    assert_eq!(reports.recv_timeout(TIMEOUT), Ok(Health::Unhealthy));
    assert_eq!(reports.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
}
