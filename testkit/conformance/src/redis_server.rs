//! A Redis server fixture.

use parking_lot::Mutex;
use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};
use tempfile::TempDir;

/// A dedicated `redis-server` on loopback, with persistence disabled.
pub struct RedisServer {
    port: u16,
    /// The port of TLS connections, or of the cluster bus.
    second_port: u16,
    extra_arguments: Vec<String>,
    directory: TempDir,
    process: Option<Child>,
}

impl RedisServer {
    /// The script that installs and runs `redis-server` and `redis-cli`.
    pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/redis");

    /// Starts a server on a free port.
    pub fn start() -> Self {
        Self::start_with_arguments(|_| Vec::new())
    }

    /// Starts a server that also accepts TLS, at [`tls_url`](Self::tls_url). `directory` contains
    /// `server.crt`, `server.key` and `ca.crt`, which is the CA of client certificates.
    pub fn start_with_tls(directory: &Path, requires_client_certificate: bool) -> Self {
        let format_path = |name: &str| directory.join(name).display().to_string();
        let client_policy = if requires_client_certificate { "yes" } else { "no" };
        Self::start_with_arguments(|tls_port| {
            vec![
                ("--tls-port", tls_port.to_string()),
                ("--tls-cert-file", format_path("server.crt")),
                ("--tls-key-file", format_path("server.key")),
                ("--tls-ca-cert-file", format_path("ca.crt")),
                ("--tls-auth-clients", client_policy.into()),
            ]
        })
    }

    /// Starts a cluster of one node, which serves every slot and refuses cross-slot commands.
    pub fn start_cluster() -> Self {
        let server = Self::start_with_arguments(|bus_port| {
            vec![("--cluster-enabled", "yes".into()), ("--cluster-port", bus_port.to_string())]
        });
        assert_eq!(server.run_command(&["cluster", "addslotsrange", "0", "16383"]), "OK");
        for _ in 0..300 {
            if server.run_command(&["cluster", "info"]).contains("cluster_state:ok") {
                return server;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        panic!("the Redis cluster is not ready after 60s");
    }

    /// `build_options` receives the second port, and returns the names and values of options.
    fn start_with_arguments(build_options: impl Fn(u16) -> Vec<(&'static str, String)>) -> Self {
        // The first start may install Redis, so starts are serialized.
        static START_LOCK: Mutex<()> = Mutex::new(());
        let _guard = START_LOCK.lock();
        let try_start = |_| {
            let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
            let [port, second_port] =
                listeners.map(|listener| listener.local_addr().unwrap().port());
            let options = build_options(second_port).into_iter();
            let extra_arguments = options.flat_map(|(name, value)| [name.into(), value]).collect();
            let directory = TempDir::new().unwrap();
            let mut server = Self { port, second_port, extra_arguments, directory, process: None };
            server.restart().then_some(server)
        };
        (0..3).find_map(try_start).expect("cannot start redis-server in 3 attempts")
    }

    /// Returns the server's port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the server's URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Returns the TLS URL of a server from [`start_with_tls`](Self::start_with_tls).
    pub fn tls_url(&self) -> String {
        format!("rediss://127.0.0.1:{}", self.second_port)
    }

    /// Runs one command, and returns the output of `redis-cli`.
    pub fn run_command(&self, arguments: &[&str]) -> String {
        let mut cli = Command::new(Self::SCRIPT);
        let output =
            cli.args(["cli", "-p", &self.port.to_string()]).args(arguments).output().unwrap();
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    /// Kills the server process.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts a new process on the same port. Returns whether it accepts connections.
    pub fn restart(&mut self) -> bool {
        let process = Command::new(Self::SCRIPT)
            .args(["server", "--bind", "127.0.0.1", "--save", "", "--port", &self.port.to_string()])
            .args(&self.extra_arguments)
            .current_dir(self.directory.path())
            .stdout(Stdio::piped())
            .spawn();
        let log = self.process.insert(process.unwrap()).stdout.as_mut().unwrap();
        let mut lines = BufReader::new(log).lines().map_while(Result::ok);
        lines.any(|line| line.contains("Ready to accept connections"))
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}
