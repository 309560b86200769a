//! Runs the CLI against a dedicated virtual host.

use rabbitkit_cli::Tool;
use rabbitkit_sync::{
    Config, Declaration, Message, Outgoing, Publisher, Topology,
    driver::{
        AmiquipTransport, Command as TransportCommand, Event, Generation, Method, Transport,
        current_thread_waker, park_until,
    },
};
use rabbitkit_testkit::live::{Namespace, Value, json, wait_until};
use std::{
    collections::VecDeque,
    io::{Seek, Write},
    process::{Command, Output, Stdio},
    task::Context,
    time::{Duration, Instant},
};

pub const DLQ: &str = "orders.dlq";

const MANAGEMENT_URL_VARIABLE: &str = "RABBITMQ_MANAGEMENT_URL";

pub struct CliFixture {
    pub namespace: Namespace,
    pub config: Config,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let decode = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            exit_code: output.status.code(),
            stdout: decode(output.stdout),
            stderr: decode(output.stderr),
        }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit(0, "")
    }

    #[track_caller]
    pub fn assert_exit(self, exit_code: i32, expected_stderr: &str) -> Self {
        assert!(
            self.exit_code == Some(exit_code) && self.stderr.contains(expected_stderr),
            "{self:#?}"
        );
        self
    }

    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Builds the CLI command with the whitespace-separated arguments in `line`, and no broker URL.
pub fn build_command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rabbitkit"));
    command
        .args(line.split_whitespace())
        .env_remove("AMQP_URL")
        .env_remove(MANAGEMENT_URL_VARIABLE);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run_command(command: &mut Command) -> CommandOutput {
    command.output().unwrap().into()
}

pub fn create_stdin(bytes: impl AsRef<[u8]>) -> Stdio {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes.as_ref()).and_then(|()| file.rewind()).unwrap();
    file.into()
}

/// Builds a dead letter of `orders` with rabbitkit's headers, whose body is `number`.
pub fn build_dead_letter(queue: &str, number: u32) -> Outgoing {
    let error = if number.is_multiple_of(2) { "Timed out" } else { "declined" };
    Outgoing::new("", queue, number.to_string())
        .header("tenant", number % 10)
        .header("x-rabbitkit-original-queue", "orders")
        .header("x-rabbitkit-original-routing-key", format!("order.{}.created", number % 3))
        .header("x-rabbitkit-error-category", "transient")
        .header("x-rabbitkit-error-message", format!("{error} on order {number}"))
        .header("x-rabbitkit-last-failed-at", "2020-01-01T00:00:00+00:00")
}

impl CliFixture {
    /// Creates a fixture with the classic queue `orders` and its dead-letter queue, [`DLQ`].
    pub fn new() -> Self {
        let fixture = Self::empty();
        fixture.declare_queue("orders", json!({}));
        let topology = Topology::from_iter([Declaration::DeadLetterQueue(DLQ.into())]);
        fixture.create_tool().apply(&topology, |_, _| {}).unwrap();
        fixture
    }

    pub fn empty() -> Self {
        Self::with_namespace(Namespace::new())
    }

    pub fn with_namespace(namespace: Namespace) -> Self {
        Self { config: Config::from_url(&namespace.url()).unwrap(), namespace }
    }

    pub fn create_tool(&self) -> Tool {
        Tool::new(self.config.clone())
    }

    pub fn is_rabbitmq_3(&self) -> bool {
        let overview = self.namespace.management().get(&["overview"]).unwrap();
        overview["rabbitmq_version"].as_str().unwrap().starts_with("3.")
    }

    pub fn declare_queue(&self, queue: &str, arguments: Value) {
        self.put_resource("queues", queue, json!({ "durable": true, "arguments": arguments }));
    }

    pub fn put_resource(&self, kind: &str, name: &str, body: Value) {
        self.namespace.management().put(&[kind, self.namespace.name(), name], body);
    }

    pub fn build_command(&self, line: &str) -> Command {
        let mut command = build_command(line);
        command.env("AMQP_URL", self.namespace.url());
        command
    }

    pub fn run(&self, line: &str) -> CommandOutput {
        run_command(&mut self.build_command(line))
    }

    /// Builds the CLI command with both the AMQP URL and the management URL.
    pub fn build_command_with_management(&self, line: &str) -> Command {
        let default_url = || format!("http://{}:15672", self.namespace.address().ip());
        let mut command = self.build_command(line);
        command.env(
            MANAGEMENT_URL_VARIABLE,
            std::env::var(MANAGEMENT_URL_VARIABLE).unwrap_or_else(|_| default_url()),
        );
        command
    }

    pub fn run_with_stdin(&self, line: &str, bytes: impl AsRef<[u8]>) -> CommandOutput {
        run_command(self.build_command(line).stdin(create_stdin(bytes)))
    }

    /// Runs the first command of `lines` to completion. Sends SIGKILL to each later one, after a
    /// seeded random fraction of that duration.
    pub fn kill_at_random_points(&self, mut lines: impl Iterator<Item = String>) {
        let started_at = Instant::now();
        run_command(&mut self.build_command_with_management(&lines.next().unwrap()))
            .assert_success();
        let duration = started_at.elapsed();
        let mut random = fastrand::Rng::with_seed(1);
        for line in lines {
            let mut child = self.build_command_with_management(&line).spawn().unwrap();
            std::thread::sleep(duration.mul_f64(0.2 + 0.8 * random.f64()));
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    pub fn publish_all(&self, messages: impl IntoIterator<Item = Outgoing>) {
        let config = self.config.clone().publish_timeout(Duration::from_secs(60));
        let publisher = Publisher::connect(config).unwrap();
        for result in publisher.publish_all(messages) {
            result.unwrap();
        }
        publisher.close().unwrap();
    }

    pub fn publish_dead_letters(&self, queue: &str, count: u32) {
        self.publish_all((0..count).map(|number| build_dead_letter(queue, number)));
    }

    pub fn get_depth(&self, queue: &str) -> u32 {
        self.create_tool().depth(queue).unwrap()
    }

    #[track_caller]
    pub fn wait_for_depth(&self, queue: &str, depth: u32) {
        let check_depth =
            || Some(self.get_depth(queue)).filter(|actual| *actual != depth).map_or(Ok(()), Err);
        wait_until(&format!("{queue} has {depth} ready messages"), check_depth);
    }

    /// Empties `queue` with an auto-ack consumer that is independent of `Admin`.
    pub fn consume_all(&self, queue: &str) -> Vec<Message> {
        let depth = self.get_depth(queue) as usize;
        let mut transport = AmiquipTransport::new(&self.config);
        let mut events = VecDeque::new();
        let mut messages = Vec::new();
        let channel = Generation::default();
        let deadline = Instant::now() + Duration::from_secs(60);
        transport.execute(TransportCommand::Connect { connection: channel, host_index: 0 });
        while messages.len() < depth {
            assert!(Instant::now() < deadline, "received {} of {depth}", messages.len());
            park_until(Some(Instant::now() + Duration::from_millis(5)));
            transport.poll_events(&mut Context::from_waker(&current_thread_waker()), &mut events);
            for event in events.drain(..) {
                match event {
                    Event::Connected { .. } => {
                        let queue = queue.into();
                        let arguments = Default::default();
                        let method = Method::Consume { queue, arguments, auto_ack: true };
                        transport.execute(TransportCommand::SendMethod {
                            channel,
                            method: Method::OpenChannel,
                        });
                        transport.execute(TransportCommand::SendMethod { channel, method });
                    }
                    Event::Delivered { message, .. } => messages.push(message),
                    _ => {}
                }
            }
        }
        transport.execute(TransportCommand::SendMethod { channel, method: Method::CancelOldest });
        transport.execute(TransportCommand::Close);
        messages
    }

    pub fn consume_numbers(&self, queue: &str) -> Vec<u32> {
        let parse_number =
            |message: &Message| str::from_utf8(message.body()).unwrap().parse().unwrap();
        self.consume_all(queue).iter().map(parse_number).collect()
    }

    #[track_caller]
    pub fn assert_contents(&self, queue: &str, expected: impl IntoIterator<Item = u32>) {
        let actual = self.consume_numbers(queue);
        let expected = Vec::from_iter(expected);
        let first_mismatch = actual.iter().zip(&expected).enumerate().find(|(_, (a, b))| a != b);
        assert_eq!((first_mismatch, actual.len()), (None, expected.len()), "in {queue}");
    }
}
