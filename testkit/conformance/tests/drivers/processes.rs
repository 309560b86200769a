//! Behaviour that is observable only from outside a process: signals, exits, leaks and logs.

use crate::subprocess::{NamedDriver, Subprocess};
use rabbitkit_conformance::*;
use rabbitkit_testkit::live::{Permissions, wait_until};
use std::os::unix::process::ExitStatusExt;

test_live_drivers!(
    sigterm_and_sigint_drain_and_exit_successfully,
    second_signal_stops_immediately,
    second_signal_aborts_shutdown_hooks,
    signal_terminates_process_after_broker_stopped,
    hung_worker_does_not_block_exit,
    signal_while_connecting_aborts_start,
    signal_during_startup_hook_starts_no_handler,
    hung_startup_hook_is_abandoned_at_drain_deadline,
    lifecycle_transitions_are_logged,
    clean_stop_logs_no_warning_or_error,
    password_is_redacted_in_logs_errors_and_debug_output,
);

// The counts come from /proc.
#[cfg(target_os = "linux")]
test_live_drivers!(restarts_leak_no_resources, reconnects_leak_no_resources);

const LONG_DRAIN_TIMEOUT_MILLIS: &str = "3600000";
const UNFINISHED_MESSAGE: &str = "1 unfinished deliveries are requeued";

/// Starts a service, publishes `message_count` messages, and waits until a handler blocks.
fn start_with_blocked_handler<D: NamedDriver>(
    harness: &mut LiveHarness<D>,
    concurrency: &str,
    drain_timeout_millis: &str,
    message_count: u32,
) -> Subprocess {
    let subprocess =
        Subprocess::start::<D>("serve", &harness.proxy.url(), &[concurrency, drain_timeout_millis]);
    subprocess.wait_for_line("started");
    harness.publish_numbers("q", 0..message_count);
    subprocess.wait_for_line("handling");
    subprocess
}

fn sigterm_and_sigint_drain_and_exit_successfully<D: NamedDriver>(mut harness: LiveHarness<D>) {
    for (signal, concurrency, message_count) in [("TERM", "1", 3), ("INT", "2", 1)] {
        let mut subprocess = start_with_blocked_handler(
            &mut harness,
            concurrency,
            LONG_DRAIN_TIMEOUT_MILLIS,
            message_count,
        );
        subprocess.send_signal(signal);
        subprocess.wait_for_line("draining");
        assert!(subprocess.is_running());
        subprocess.unblock_step();
        let output = subprocess.expect_exit_code(0);
        assert_eq!(output.matches("handling").count(), 1, "{output}");
        assert!(output.ends_with("cleaned up"), "{output}");
        harness.wait_for_depth("q", message_count as usize - 1);
        assert!(harness.get_messages("q").iter().all(|remaining| remaining.body() != "0"));
    }
}

fn second_signal_stops_immediately<D: NamedDriver>(mut harness: LiveHarness<D>) {
    let subprocess = start_with_blocked_handler(&mut harness, "2", LONG_DRAIN_TIMEOUT_MILLIS, 1);
    subprocess.send_signal("TERM");
    subprocess.wait_for_line("draining");
    subprocess.send_signal("INT");
    let (status, output) = subprocess.wait_for_exit();
    // On an overloaded machine, `FORCED_STOP_TIMEOUT` may expire and terminate the process first.
    assert!(
        output.contains(UNFINISHED_MESSAGE) || status.signal() == Some(2),
        "{status}: {output}"
    );
    harness.wait_for_depth("q", 1);
}

/// Starts a service, sends it SIGTERM, and waits until it reaches the optional `step`.
fn start_and_stop_until_step<D: NamedDriver>(harness: &LiveHarness<D>, step: &str) -> Subprocess {
    let subprocess = Subprocess::start::<D>(
        "serve",
        &harness.proxy.url(),
        &["1", LONG_DRAIN_TIMEOUT_MILLIS, step],
    );
    subprocess.wait_for_line("started");
    subprocess.send_signal("TERM");
    subprocess.wait_for_line(step);
    subprocess
}

fn second_signal_aborts_shutdown_hooks<D: NamedDriver>(harness: LiveHarness<D>) {
    let subprocess = start_and_stop_until_step(&harness, "cleanup");
    subprocess.send_signal("INT");
    let output = subprocess.expect_exit_code(1);
    assert!(output.contains("shutdown hook 1 failed: the broker was stopped"), "{output}");
    assert!(!output.contains("cleaned up"), "{output}");
}

fn signal_terminates_process_after_broker_stopped<D: NamedDriver>(harness: LiveHarness<D>) {
    for (name, number) in [("TERM", 15), ("INT", 2)] {
        let subprocess = start_and_stop_until_step(&harness, "linger");
        subprocess.send_signal(name);
        assert_eq!(subprocess.wait_for_exit().0.signal(), Some(number));
    }
}

fn hung_worker_does_not_block_exit<D: NamedDriver>(mut harness: LiveHarness<D>) {
    let subprocess = start_with_blocked_handler(&mut harness, "2", "200", 1);
    subprocess.send_signal("TERM");
    let output = subprocess.expect_exit_code(1);
    assert!(output.contains("cleaned up") && output.contains(UNFINISHED_MESSAGE), "{output}");
    harness.wait_for_depth("q", 1);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn hung_inline_handler_requeues_at_deadline_and_second_signal_terminates() {
    let mut harness = LiveHarness::<SyncDriver>::default();
    let mut subprocess = start_with_blocked_handler(&mut harness, "1", "200", 3);
    subprocess.send_signal("TERM");
    harness.wait_for_depth("q", 3);
    assert!(subprocess.is_running());
    subprocess.send_signal("TERM");
    assert_eq!(subprocess.wait_for_exit().0.signal(), Some(15));
}

fn signal_while_connecting_aborts_start<D: NamedDriver>(harness: LiveHarness<D>) {
    harness.proxy.silence();
    let subprocess =
        Subprocess::start::<D>("serve", &harness.proxy.url(), &["1", LONG_DRAIN_TIMEOUT_MILLIS]);
    wait_until("both connections hang in their handshake", || harness.proxy.accepted_count() == 2);
    subprocess.send_signal("TERM");
    assert!(subprocess.expect_exit_code(0).contains("cleaned up"));
}

fn signal_during_startup_hook_starts_no_handler<D: NamedDriver>(mut harness: LiveHarness<D>) {
    harness
        .declare(Router::new().route(Queue::classic("q"), Recorder::new().create_number_handler()));
    harness.publish_numbers("q", 0..1);
    let mut subprocess = Subprocess::start::<D>(
        "serve",
        &harness.proxy.url(),
        &["1", LONG_DRAIN_TIMEOUT_MILLIS, "hook"],
    );
    subprocess.wait_for_line("hook");
    subprocess.send_signal("TERM");
    subprocess.wait_for_line("draining");
    subprocess.unblock_step();
    assert!(!subprocess.expect_exit_code(0).contains("handling"));
    harness.wait_for_depth("q", 1);
}

fn hung_startup_hook_is_abandoned_at_drain_deadline<D: NamedDriver>(harness: LiveHarness<D>) {
    let subprocess = Subprocess::start::<D>("serve", &harness.proxy.url(), &["1", "200", "hook"]);
    subprocess.wait_for_line("hook");
    subprocess.send_signal("TERM");
    assert!(
        subprocess.expect_exit_code(1).contains("startup hook 1 failed: the broker was stopped")
    );
    assert_eq!(harness.proxy.accepted_count(), 0);
}

#[cfg(target_os = "linux")]
fn restarts_leak_no_resources<D: NamedDriver>(harness: LiveHarness<D>) {
    Subprocess::start::<D>("restart", &harness.namespace.url(), &[]).expect_exit_code(0);
}

#[cfg(target_os = "linux")]
fn reconnects_leak_no_resources<D: NamedDriver>(harness: LiveHarness<D>) {
    Subprocess::start::<D>("reconnect", &harness.namespace.url(), &[]).expect_exit_code(0);
}

fn clean_stop_logs_no_warning_or_error<D: NamedDriver>(harness: LiveHarness<D>) {
    assert_eq!(
        Subprocess::start::<D>("quiet", &harness.namespace.url(), &[]).expect_exit_code(0),
        ""
    );
}

fn lifecycle_transitions_are_logged<D: NamedDriver>(harness: LiveHarness<D>) {
    let output =
        Subprocess::start::<D>("log", &harness.namespace.url(), &["60000"]).expect_exit_code(0);
    let lifecycle_lines =
        output.lines().filter(|line| line.contains("INFO") && line.contains("::life"));
    let steps = Vec::from_iter(lifecycle_lines.filter_map(|line| {
        ["started", "stopping", "stopped"].into_iter().find(|step| line.contains(step))
    }));
    assert_eq!(steps, ["started", "started", "stopping", "stopped", "stopping", "stopped"]);
}

fn password_is_redacted_in_logs_errors_and_debug_output<D: NamedDriver>(harness: LiveHarness<D>) {
    const PASSWORD: &str = "Tr0ub4dor";
    let bytes = format!("{:?}", PASSWORD.as_bytes());
    let hex: String = PASSWORD.bytes().map(|byte| format!("{byte:02x}")).collect();
    let assert_no_leak = |url: &str, timeout_millis, code, expected: &str| {
        let output = Subprocess::start::<D>("log", url, &[timeout_millis]).expect_exit_code(code);
        assert!(output.contains(expected), "no {expected:?} in {output}");
        for encoding in [PASSWORD, bytes.trim_matches(['[', ']']), &hex] {
            let leak = output.lines().find(|line| line.contains(encoding));
            assert_eq!(leak, None);
        }
        output
    };
    let user = harness.namespace.create_user(PASSWORD, Permissions::ALL);
    let output = assert_no_leak(&user.url, "60000", 0, "cannot reach amqp://");
    let library = if D::NAME == "sync" { "amiquip" } else { "lapin" };
    assert!(output.lines().any(|line| line.contains("TRACE") && line.contains(library)));

    assert_no_leak(
        &user.url.replace(PASSWORD, &format!("{PASSWORD}-old")),
        "60000",
        1,
        "ACCESS_REFUSED",
    );
    assert_no_leak(&format!("{}-missing", user.url), "60000", 1, "NOT_ALLOWED");
    let login = format!("{}:{PASSWORD}", user.name);
    for malformed in ["amqp://{}@127.0.0.1:port", "ampq://{}@127.0.0.1", "amqp://{}", "{}@[::1"] {
        let output = assert_no_leak(&malformed.replace("{}", &login), "300", 1, "Error: ");
        assert!(!output.contains("Config {"), "{malformed} was accepted");
    }
    let proxied = format!("amqp://{login}@{}", harness.proxy.address());
    harness.proxy.silence();
    assert_no_leak(&proxied, "300", 1, "cannot connect");
    harness.proxy.refuse();
    assert_no_leak(&proxied, "300", 1, "cannot connect");
}
