//! A child process that reports events as JSON lines on its standard output.

use crate::{millis, secs};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Exceeds the drain timeout of 25 s.
const PROCESS_TIMEOUT: Duration = secs(40);

/// A child process of the current executable. The child must exit at the end of its standard input,
/// so that it never outlives this process.
pub struct ServiceProcess {
    child: Child,
    reader: Option<JoinHandle<()>>,
}

impl ServiceProcess {
    /// Starts the process with the arguments and environment that `configure` sets. A thread calls
    /// `handle_event` with each event that the process passes to [`write_event`].
    pub fn spawn<E: DeserializeOwned>(
        configure: impl FnOnce(&mut Command) -> &mut Command,
        mut handle_event: impl FnMut(E) + Send + 'static,
    ) -> Self {
        let mut command = Command::new(env::current_exe().expect("cannot find this program"));
        configure(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("cannot start a service");
        let output = BufReader::new(child.stdout.take().expect("the output is piped"));
        let reader = thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                handle_event(serde_json::from_str(&line).expect("a service prints only events"));
            }
        });
        Self { child, reader: Some(reader) }
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether the process has exited.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("cannot poll a service").is_some()
    }

    /// Kills the process with SIGKILL, and waits until it has exited.
    pub fn kill(&mut self) {
        self.child.kill().expect("cannot kill a service");
        self.wait_for_exit();
    }

    /// Writes `line` to the process's standard input.
    pub fn write_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?, "{line}")
    }

    /// Closes the process's standard input, which tells it to stop.
    pub fn close_input(&mut self) {
        drop(self.child.stdin.take());
    }

    /// Returns once the process has exited and all of its events are handled.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.wait_until(Self::has_exited);
        let status = self.child.wait().expect("cannot wait for a service");
        if let Some(reader) = self.reader.take() {
            reader.join().expect("cannot read a service's output");
        }
        status
    }

    /// Waits until `condition` holds. Kills the process if that takes more than 40 s.
    pub fn wait_until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PROCESS_TIMEOUT;
        while !condition(self) {
            if Instant::now() >= deadline {
                return self.child.kill().expect("cannot kill a service");
            }
            thread::sleep(millis(5));
        }
    }
}

/// Reports `event` to the parent process. Writes the line in one call, which a pipe makes atomic.
pub fn write_event(event: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(event)?;
    line.push(b'\n');
    io::stdout().write_all(&line)
}
