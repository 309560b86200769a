//! A PostgreSQL server fixture, with PgBouncer.

use parking_lot::Mutex;
use postgres::{Client, NoTls, SimpleQueryMessage};
use std::{
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    sync::{
        Once,
        atomic::{AtomicU32, Ordering},
    },
};

/// The settings of a [`PostgresServer`]. Both are off by default.
#[derive(Clone, Copy, Default)]
pub struct PostgresOptions {
    /// Whether each commit is flushed to disk. [`PostgresServer::kill`] loses no commit either way.
    pub fsync: bool,
    /// Whether the server also accepts TLS, with a certificate for `localhost` and `127.0.0.1`.
    pub tls: bool,
}

/// A dedicated PostgreSQL server on loopback, in a temporary directory. Any thread may use it.
///
/// The server and the directory are removed on drop, and when this process exits or is killed.
pub struct PostgresServer {
    port: u16,
    password: String,
    directory: PathBuf,
    database_count: AtomicU32,
    supervisor: Mutex<Supervisor>,
}

/// The process of `postgres serve`, which cleans up when its standard input is closed.
struct Supervisor {
    process: Child,
    responses: BufReader<ChildStdout>,
}

impl Supervisor {
    fn read_response(&mut self) -> String {
        let mut response = String::new();
        self.responses.read_line(&mut response).unwrap();
        assert!(!response.is_empty(), "`postgres serve` exited; see its standard error");
        response.trim().into()
    }

    fn run_command(&mut self, command: &str) -> String {
        writeln!(self.process.stdin.as_mut().unwrap(), "{command}").unwrap();
        self.read_response()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // `wait` closes the standard input first.
        let _ = self.process.wait();
    }
}

impl PostgresServer {
    /// The script that installs and runs PostgreSQL and PgBouncer.
    pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/postgres");

    /// Starts a server on a free port, without fsync and TLS.
    pub fn start() -> Self {
        Self::start_with_options(PostgresOptions::default())
    }

    /// Starts a server on a free port.
    pub fn start_with_options(options: PostgresOptions) -> Self {
        static INSTALLATION: Once = Once::new();
        INSTALLATION.call_once(|| {
            let status = Command::new(Self::SCRIPT).arg("install").status().unwrap();
            assert!(status.success(), "`postgres install` failed with {status}");
        });
        let mut process = Command::new(Self::SCRIPT)
            .arg("serve")
            .args(options.fsync.then_some("--fsync"))
            .args(options.tls.then_some("--tls"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // The supervisor must survive a SIGKILL to this process group in order to clean up.
            .process_group(0)
            .spawn()
            .unwrap();
        let responses = BufReader::new(process.stdout.take().unwrap());
        let mut supervisor = Supervisor { process, responses };
        let response = supervisor.read_response();
        let fields: Vec<_> = response.splitn(3, ' ').collect();
        Self {
            port: fields[0].parse().unwrap(),
            password: fields[1].into(),
            directory: fields[2].into(),
            database_count: AtomicU32::new(0),
            supervisor: Mutex::new(supervisor),
        }
    }

    /// Returns the server's port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the password of the user `postgres`.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// Returns the path of the CA certificate (PEM) of a server with [`PostgresOptions::tls`].
    pub fn ca_certificate_path(&self) -> PathBuf {
        self.directory.join("ca.crt")
    }

    /// Creates an empty database, and returns its name.
    pub fn create_database(&self) -> String {
        let database = format!("test_{}", self.database_count.fetch_add(1, Ordering::Relaxed));
        self.run_sql("postgres", &format!("CREATE DATABASE {database}"));
        database
    }

    /// Returns the URL of `database`.
    pub fn url(&self, database: &str) -> String {
        self.format_url(self.port, database)
    }

    /// Starts PgBouncer in transaction mode unless it is running, and returns the URL of `database`
    /// through it. It discards all session state after each transaction.
    pub fn start_pgbouncer(&self, database: &str) -> String {
        let port = self.supervisor.lock().run_command("pgbouncer").parse().unwrap();
        self.format_url(port, database)
    }

    fn format_url(&self, port: u16, database: &str) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{port}/{database}", self.password)
    }

    /// Runs `sql` on a new connection, and returns its rows as text. NULL is an empty string.
    pub fn run_sql(&self, database: &str, sql: &str) -> Vec<Vec<String>> {
        let run_query = || Client::connect(&self.url(database), NoTls)?.simple_query(sql);
        // `Client` panics on a thread that runs a tokio runtime.
        let result = std::thread::scope(|scope| scope.spawn(run_query).join().unwrap());
        let messages = result.unwrap_or_else(|error| panic!("`{sql}` failed: {error:?}"));
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        rows.map(|row| (0..row.len()).map(|index| row.get(index).unwrap_or("").into()).collect())
            .collect()
    }

    /// Returns the lines of the server's log that concern `database`.
    pub fn read_log(&self, database: &str) -> Vec<String> {
        let log = std::fs::read(self.directory.join("log")).unwrap();
        // A line starts with the date, the time, the time zone and the database.
        let is_match = |line: &&str| line.split(' ').nth(3) == Some(database);
        String::from_utf8_lossy(&log).lines().filter(is_match).map(Into::into).collect()
    }

    /// Sends SIGKILL to every process of the server. PgBouncer keeps running.
    pub fn kill(&self) {
        self.supervisor.lock().run_command("kill");
    }

    /// Starts a killed server on the same port, and waits until it has recovered.
    pub fn restart(&self) {
        self.supervisor.lock().run_command("start");
    }
}
