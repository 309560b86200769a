//! Repeats an operation, and fails if the process leaks threads, tasks or file descriptors.

use rabbitkit_conformance::*;
use rabbitkit_testkit::live::wait_until;
use std::fs;
use tokio::runtime;

/// Tokio keeps a few blocking threads for some seconds after their last use.
const MAX_IDLE_THREAD_COUNT: usize = 8;

#[derive(Clone, Copy, Debug)]
struct ResourceCounts {
    thread_count: usize,
    task_count: usize,
    descriptor_count: usize,
}

impl ResourceCounts {
    fn measure() -> Self {
        let count_entries = |path| fs::read_dir(path).unwrap().count();
        let runtime = AsyncDriver::block_on(async { runtime::Handle::current() });
        Self {
            task_count: runtime.metrics().num_alive_tasks(),
            thread_count: count_entries("/proc/self/task"),
            descriptor_count: count_entries("/proc/self/fd"),
        }
    }

    fn wait_until_restored(self) {
        wait_until(&format!("the resource counts return to {self:?}"), || {
            let current = Self::measure();
            let is_restored = current.thread_count <= self.thread_count + MAX_IDLE_THREAD_COUNT
                && current.task_count <= self.task_count
                && current.descriptor_count <= self.descriptor_count;
            if is_restored { Ok(()) } else { Err(current) }
        });
    }
}

pub fn check_leaks_across_restarts<D: Driver>() -> Result<(), Error> {
    let config = Config::from_env()?;
    let received = Recorder::new();
    let baseline = ResourceCounts::measure();
    for round in 0..200 {
        let queue = Queue::classic("q").retry(Retry::none()).concurrency(1 + round % 2);
        let running = D::start(
            config.clone(),
            secs(25),
            Router::new().route(queue, received.create_number_handler()),
        )?;
        D::send(&running.publisher, Outgoing::new("", "q", Json(round)).transient())?;
        wait_until("the message is handled", || received.count() > round);
        running.handle.stop();
        (running.join)()?;
    }
    assert!(received.entries().into_iter().eq(0..200));
    baseline.wait_until_restored();
    Ok(())
}

/// Disconnects 20 services 5 times each, because one service would back off for minutes.
pub fn check_leaks_across_reconnects<D: Driver>() -> Result<(), Error> {
    let harness = LiveHarness::<D>::default();
    let received = Recorder::new();
    let start = |index| {
        let queue = Queue::classic(format!("q{index}")).retry(Retry::none()).discard_failures();
        D::start(
            harness.config(),
            secs(25),
            Router::new().route(queue, received.create_number_handler()),
        )
    };
    let services = (0..20).map(start).collect::<Result<Vec<_>, _>>()?;
    let create_message = |index| Outgoing::new("", format!("q{index}"), Json(0)).transient();
    // A route spawns its worker for its first message, which must precede the baseline.
    for (index, service) in services.iter().enumerate() {
        D::send(&service.publisher, create_message(index))?;
    }
    wait_until("every route has a worker", || received.count() == services.len());
    let baseline = ResourceCounts::measure();
    for cut_count in 1..=5 {
        harness.proxy.cut();
        for (index, service) in services.iter().enumerate() {
            wait_until("the service has reconnected", || {
                let snapshot = service.handle.status().snapshot();
                let mut connections = snapshot.consuming.iter().chain(&snapshot.publishing);
                snapshot.is_ready()
                    && connections.all(|connection| connection.reconnects >= cut_count)
            });
            D::send(&service.publisher, create_message(index))?;
        }
    }
    baseline.wait_until_restored();
    Ok(())
}
