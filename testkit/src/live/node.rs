//! A private RabbitMQ node, controlled through the `rabbitmq-node` script.

use super::{Management, wait_until};
use parking_lot::Mutex;
use std::{
    fmt, fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

/// A private, temporary RabbitMQ node on loopback, for tests that disrupt a broker.
///
/// It needs `bash`, and RabbitMQ's executables in `RABBITMQ_PATH` (which `testkit/with-rabbitmq`
/// sets) or `PATH`. The node is stopped and its files are deleted when this value is dropped or the
/// process exits, even on `SIGKILL`. Any thread may use it.
pub struct Node {
    supervisor: Mutex<Supervisor>,
    amqp_port: u16,
    management_port: u16,
    tls_port: Option<u16>,
    directory: PathBuf,
}

/// The settings of a [`Node`], or of each node in a [`Cluster`](super::Cluster).
#[derive(Clone, Default)]
#[must_use]
pub struct NodeBuilder {
    config: Vec<String>,
    advanced_config: String,
    plugins: Vec<String>,
    has_tls: bool,
}

impl NodeBuilder {
    /// Adds a line to `rabbitmq.conf`, such as `consumer_timeout = 2000`.
    pub fn config(mut self, line: impl Into<String>) -> Self {
        self.config.push(line.into());
        self
    }

    /// Sets the contents of `advanced.config`, for settings that `rabbitmq.conf` cannot express.
    pub fn advanced_config(mut self, erlang_terms: impl Into<String>) -> Self {
        self.advanced_config = erlang_terms.into();
        self
    }

    /// Enables a plugin, such as `rabbitmq_auth_mechanism_ssl`. The management plugin is always
    /// enabled.
    pub fn plugin(mut self, name: impl Into<String>) -> Self {
        self.plugins.push(name.into());
        self
    }

    /// Adds a TLS listener at [`Node::tls_address`], given the absolute paths of three PEM files.
    ///
    /// To request client certificates (mTLS), add the line `ssl_options.verify = verify_peer`.
    pub fn tls(mut self, authority: &Path, certificate: &Path, key: &Path) -> Self {
        self.has_tls = true;
        self.config(format!("ssl_options.cacertfile = {}", authority.display()))
            .config(format!("ssl_options.certfile = {}", certificate.display()))
            .config(format!("ssl_options.keyfile = {}", key.display()))
    }

    /// Starts the node, and waits until it accepts connections.
    pub fn start(self) -> Node {
        self.start_as("rabbit@localhost", None)
    }

    pub(super) fn start_as(self, name: &str, peer: Option<&Node>) -> Node {
        let mut command = build_script_command();
        command
            .arg("run")
            .env("NODE_NAME", name)
            .env("NODE_CONFIG", self.config.join("\n"))
            .env("NODE_ADVANCED", self.advanced_config)
            .env("NODE_PLUGINS", self.plugins.join(","))
            .env("NODE_TLS", if self.has_tls { "1" } else { "" })
            .env("NODE_PEER", peer.map_or(Path::new(""), |peer| &peer.directory));
        let mut supervisor = Supervisor::spawn(command);
        let startup_line = supervisor.read_line();
        let [amqp, management, tls, directory] =
            startup_line.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            panic!(
                "cannot prepare a node: run this under testkit/with-rabbitmq, or install RabbitMQ"
            )
        };
        let parse_port = |text: &str| text.parse().expect("the supervisor prints port numbers");
        let node = Node {
            supervisor: Mutex::new(supervisor),
            amqp_port: parse_port(amqp),
            management_port: parse_port(management),
            tls_port: self.has_tls.then(|| parse_port(tls)),
            directory: directory.into(),
        };
        node.run_command("start");
        node
    }
}

impl Node {
    /// Starts a node with the default settings, and waits until it accepts connections.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Returns a builder for a node with custom settings.
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// Returns the AMQP URL of the virtual host `/`, for the user `guest`.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@{}/%2f", self.address())
    }

    /// Returns the address of the AMQP listener without TLS.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.amqp_port).into()
    }

    /// Returns the address of the TLS listener. Panics unless [`NodeBuilder::tls`] was called.
    pub fn tls_address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.tls_port.expect("this node was started without TLS")).into()
    }

    /// Returns the URL of the management API, with credentials.
    pub fn management_url(&self) -> String {
        format!("http://guest:guest@127.0.0.1:{}", self.management_port)
    }

    /// Returns a client for the management API.
    pub fn management(&self) -> Management {
        Management::new(&self.management_url().parse().expect("the URL is well formed"))
    }

    /// Kills the node with `SIGKILL`.
    ///
    /// A quorum queue declared in the last three seconds may be empty after a restart.
    pub fn kill(&self) {
        self.run_command("kill");
    }

    /// Shuts the node down gracefully, and waits until it has exited.
    pub fn stop(&self) {
        self.run_command("stop");
    }

    /// Stops the node if it is running, and starts it with the same data and ports.
    pub fn restart(&self) {
        self.stop();
        self.run_command("start");
    }

    /// Raises a memory alarm, so that the node blocks every connection that publishes.
    pub fn raise_memory_alarm(&self) {
        self.set_memory_watermark("0.0000001", true);
    }

    /// Clears the memory alarm.
    pub fn clear_memory_alarm(&self) {
        self.set_memory_watermark("0.6", false);
    }

    fn set_memory_watermark(&self, fraction: &str, expect_alarm: bool) {
        self.ctl(&["set_vm_memory_high_watermark", fraction]);
        wait_until("the memory alarm matches the watermark", || {
            self.ctl(&["eval", "rabbit_alarm:get_local_alarms()."]).contains("memory")
                == expect_alarm
        });
    }

    /// Runs `rabbitmqctl` against the node, and returns its standard output.
    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let mut command = build_script_command();
        command.arg("ctl").arg(&self.directory).args(arguments);
        let output = command.output().expect("cannot run bash");
        assert!(
            output.status.success(),
            "rabbitmqctl {} failed: {}",
            arguments.first().unwrap_or(&""),
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Returns the node's log since its last start.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join("log")).unwrap_or_default()).into()
    }

    fn run_command(&self, command: &str) {
        let has_succeeded = self.supervisor.lock().run_command(command);
        assert!(has_succeeded, "the node failed to {command}; its log:\n{}", self.log());
    }
}

/// The `rabbitmq-node run` process, which enforces its own timeouts and cleans up when its standard
/// input closes.
struct Supervisor {
    process: Child,
    stdout: BufReader<ChildStdout>,
}

impl Supervisor {
    fn spawn(mut command: Command) -> Self {
        // Outside our process group, it survives a signal to the whole test run and can clean up.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().expect("cannot run bash");
        let stdout = BufReader::new(process.stdout.take().expect("the output is piped"));
        Self { process, stdout }
    }

    /// Sends `command`, and returns whether it succeeded.
    fn run_command(&mut self, command: &str) -> bool {
        let input = self.process.stdin.as_mut().expect("the input is piped");
        writeln!(input, "{command}").is_ok() && self.read_line() == "ok"
    }

    /// Returns the next line of output, or an empty string if the supervisor has exited.
    fn read_line(&mut self) -> String {
        (&mut self.stdout).lines().next().and_then(Result::ok).unwrap_or_default()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // `wait` closes the input first.
        let _ = self.process.wait();
    }
}

fn build_script_command() -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", include_str!("../../rabbitmq-node"), "rabbitmq-node"]);
    command
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("amqp_port", &self.amqp_port)
            .field("directory", &self.directory)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder")
            .field("plugins", &self.plugins)
            .field("tls", &self.has_tls)
            .finish_non_exhaustive()
    }
}
