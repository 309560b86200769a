//! SIGTERM and SIGINT alongside the application's own handlers, and as PID 1. Each test re-executes
//! itself as a child process, which acts as the application.

use crate::{
    service::{Driver, build_runtime},
    test_live_drivers,
};
use rabbitkit_async::AsyncBroker;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::{Namespace, wait_until};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::{
    env, fs,
    io::{self, BufRead, BufReader},
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    process::{self, Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};
use tokio::signal::unix::{SignalKind, signal};

/// Holds the child's steps, separated by spaces. See [`run_steps`].
const STEPS_VARIABLE: &str = "SIGNAL_TEST_STEPS";
const TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than the second after which a hung inline handler ends the process.
const FORCED_STOP_MARGIN: Duration = Duration::from_millis(1500);

test_live_drivers!(
    application_handles_sigterm_after_broker_stops,
    handler_for_other_signal_keeps_sigterm_default_action,
    pid_1_exits_with_128_plus_the_signal_number,
);

fn application_handles_sigterm_after_broker_stops(driver: Driver) {
    let test = TestCase::enter("application_handles_sigterm_after_broker_stops", driver);
    for library in ["tokio", "signal-hook", "ctrlc"] {
        for steps in ["HANDLER start stop", "start HANDLER stop", "start stop HANDLER"] {
            let mut child = test.spawn(&steps.replace("HANDLER", &format!("{library}:{SIGTERM}")));
            for _ in 0..2 {
                child.send_signal(SIGTERM);
                child.wait_for_line("handled");
            }
            child.assert_survives(Duration::from_millis(100));
        }
    }
}

fn handler_for_other_signal_keeps_sigterm_default_action(driver: Driver) {
    let test = TestCase::enter("handler_for_other_signal_keeps_sigterm_default_action", driver);
    let mut cases = vec![
        "start stop start stop".to_owned(),
        format!("tokio:{SIGINT} start stop"),
        format!("start signal-hook:{SIGHUP} stop"),
    ];
    if matches!(driver, Driver::Async) {
        cases.push(format!("start tokio:{SIGINT} stop"));
    }
    for steps in cases {
        let mut child = test.spawn(&steps);
        child.send_signal(SIGTERM);
        assert_eq!(child.wait_for_exit().signal(), Some(SIGTERM), "{steps}");
    }
}

fn pid_1_exits_with_128_plus_the_signal_number(driver: Driver) {
    let test = TestCase::enter("pid_1_exits_with_128_plus_the_signal_number", driver);
    for signal_number in [SIGTERM, SIGINT] {
        let mut child = test.spawn_as_pid_1("start stop");
        child.send_signal(signal_number);
        assert_eq!(child.wait_for_exit().code(), Some(128 + signal_number));
    }
}

mod second_signal_with_hung_inline_handler {
    use super::*;

    #[test]
    #[ignore = "needs RabbitMQ"]
    fn sync_driver() {
        let test = TestCase::enter("second_signal_with_hung_inline_handler", Driver::Sync);
        let mut child = test.spawn_as_pid_1("start hang");
        child.send_signal(SIGTERM);
        child.wait_for_line("draining");
        child.send_signal(SIGTERM);
        assert_eq!(child.wait_for_exit().code(), Some(128 + SIGTERM));

        let test = TestCase::enter("second_signal_with_hung_inline_handler", Driver::Sync);
        let mut child = test.spawn(&format!("start signal-hook:{SIGTERM} hang"));
        for _ in 0..2 {
            child.send_signal(SIGTERM);
            child.wait_for_line("handled");
        }
        child.assert_survives(FORCED_STOP_MARGIN);
    }
}

struct TestCase {
    test_path: String,
    namespace: Namespace,
}

impl TestCase {
    /// In the child process, runs the steps and never returns.
    fn enter(name: &str, driver: Driver) -> Self {
        if let Ok(steps) = env::var(STEPS_VARIABLE) {
            run_steps(&steps, driver);
        }
        let suffix = if matches!(driver, Driver::Sync) { "sync_driver" } else { "async_driver" };
        Self { test_path: format!("signals::{name}::{suffix}"), namespace: Namespace::new() }
    }

    fn spawn(&self, steps: &str) -> ChildProcess {
        self.spawn_command(Command::new(env::current_exe().unwrap()), steps)
    }

    fn spawn_as_pid_1(&self, steps: &str) -> ChildProcess {
        let mut command = Command::new("unshare");
        if fs::metadata("/proc/self").unwrap().uid() != 0 {
            command.args(["--user", "--map-root-user"]);
        }
        command.args(["--pid", "--fork", "--kill-child"]).arg(env::current_exe().unwrap());
        self.spawn_command(command, steps)
    }

    /// Returns once the child has run its steps.
    fn spawn_command(&self, mut command: Command, steps: &str) -> ChildProcess {
        command.args(["--exact", &self.test_path, "--ignored", "--nocapture"]);
        command.env(STEPS_VARIABLE, steps).env("AMQP_URL", self.namespace.url());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut child = ChildProcess { child, lines, steps: steps.into(), pid: String::new() };
        child.pid = child.wait_for_line("ready as ");
        child
    }
}

struct ChildProcess {
    child: Child,
    lines: Receiver<String>,
    steps: String,
    /// The application's pid in the test's namespace.
    pid: String,
}

impl ChildProcess {
    /// Returns what follows `marker` in the next line that contains it.
    #[track_caller]
    fn wait_for_line(&self, marker: &str) -> String {
        loop {
            let Ok(line) = self.lines.recv_timeout(TIMEOUT) else {
                panic!("after {:?}, the child did not print {marker:?}", self.steps);
            };
            if let Some((_, rest)) = line.split_once(marker) {
                return rest.into();
            }
        }
    }

    fn send_signal(&self, signal_number: i32) {
        let script = format!("kill -{signal_number} {}", self.pid);
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    #[track_caller]
    fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until(&format!("the child exits after {:?}", self.steps), || {
            self.child.try_wait().unwrap()
        })
    }

    /// Asserts that the child is still running after `duration`, and then exits normally.
    #[track_caller]
    fn assert_survives(&mut self, duration: Duration) {
        thread::sleep(duration);
        drop(self.child.stdin.take());
        assert_eq!(self.wait_for_exit().code(), Some(0), "{}", self.steps);
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs the child's steps, and exits with 0 at the end of its input. `start` and `stop` control a
/// broker, `hang` blocks its inline handler, and `LIBRARY:SIGNAL` installs a signal handler.
fn run_steps(steps: &str, driver: Driver) -> ! {
    let tokio_runtime = build_runtime();
    let (handler_sender, handler_calls) = mpsc::channel();
    let mut broker = None;
    for step in steps.split(' ') {
        match (step, step.split_once(':')) {
            (_, Some((library, signal_number))) => {
                install_handler(library, signal_number.parse().unwrap(), &tokio_runtime);
            }
            ("start", _) => broker = Some(start_broker(driver, handler_sender.clone())),
            ("stop", _) => {
                let (handle, owner) = broker.take().unwrap();
                handle.stop();
                owner.join().unwrap().unwrap();
            }
            ("hang", _) => {
                let publisher = Publisher::connect(Config::from_env().unwrap()).unwrap();
                publisher.publish("", "jobs", "hang").unwrap();
                handler_calls.recv_timeout(TIMEOUT).unwrap();
                let status = broker.as_ref().unwrap().0.status();
                thread::spawn(move || {
                    wait_until("the broker drains", || status.phase().as_str() == "draining");
                    println!("draining");
                });
            }
            _ => panic!("unknown step {step:?}"),
        }
    }
    println!("ready as {}", fs::read_link("/proc/self").unwrap().display());
    io::stdin().read_line(&mut String::new()).unwrap();
    process::exit(0)
}

fn start_broker(
    driver: Driver,
    handler_calls: mpsc::Sender<()>,
) -> (Handle, thread::JoinHandle<Result<(), Error>>) {
    let config = Config::from_env().unwrap();
    let queue = Queue::classic("jobs");
    let (sender, handles) = mpsc::channel();
    let owner = thread::spawn(move || match driver {
        Driver::Sync => {
            let router = Router::new().route(queue, move || {
                handler_calls.send(()).unwrap();
                thread::sleep(TIMEOUT * 2);
            });
            let broker = SyncBroker::builder(config).stop_on_signal().start(router)?;
            sender.send(broker.handle()).unwrap();
            broker.run()
        }
        Driver::Async => build_runtime().block_on(async {
            let router = rabbitkit_async::Router::new().route(queue, async || ());
            let broker = AsyncBroker::builder(config).stop_on_signal().start(router).await?;
            sender.send(broker.handle()).unwrap();
            broker.run().await
        }),
    });
    (handles.recv().unwrap(), owner)
}

fn install_handler(library: &str, signal_number: i32, tokio_runtime: &tokio::runtime::Runtime) {
    match library {
        "tokio" => {
            let _context = tokio_runtime.enter();
            let mut stream = signal(SignalKind::from_raw(signal_number)).unwrap();
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    println!("handled");
                }
            });
        }
        "signal-hook" => {
            let mut signals = signal_hook::iterator::Signals::new([signal_number]).unwrap();
            thread::spawn(move || signals.forever().for_each(|_| println!("handled")));
        }
        // ctrlc calls `sigaction` directly, for SIGINT, SIGTERM and SIGHUP.
        "ctrlc" => ctrlc::set_handler(|| println!("handled")).unwrap(),
        _ => panic!("unknown library {library:?}"),
    }
}
