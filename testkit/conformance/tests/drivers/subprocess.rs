//! Runs the `subject` program and captures its output.

use rabbitkit_conformance::{AsyncDriver, Driver, Recorder, SyncDriver, secs};
use rabbitkit_testkit::live::{wait_until, wait_until_with_timeout};
use std::{
    io::{self, BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Stdio},
    thread::{self, JoinHandle},
};

/// A driver with its name on the `subject` command line.
pub trait NamedDriver: Driver {
    const NAME: &str;
}

impl NamedDriver for SyncDriver {
    const NAME: &str = "sync";
}

impl NamedDriver for AsyncDriver {
    const NAME: &str = "async";
}

/// A running `subject` process, which is killed on drop.
pub struct Subprocess {
    child: Child,
    lines: Recorder<String>,
    reader: Option<JoinHandle<()>>,
}

impl Subprocess {
    pub fn start<D: NamedDriver>(role: &str, url: &str, arguments: &[&str]) -> Self {
        let (output, writer) = io::pipe().unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_subject"))
            .args([role, D::NAME])
            .args(arguments)
            .env("AMQP_URL", url)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let lines = Recorder::new();
        let recorder = lines.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(output).lines() {
                recorder.push(line.unwrap());
            }
        });
        Self { child, lines, reader: Some(reader) }
    }

    #[track_caller]
    pub fn wait_for_line(&self, line: &str) {
        wait_until(&format!("the process prints {line:?}"), || {
            let lines = self.lines.entries();
            if lines.iter().any(|printed| printed == line) { Ok(()) } else { Err(lines) }
        });
    }

    /// Returns the lines that the process has printed so far.
    pub fn list_lines(&self) -> Vec<String> {
        self.lines.entries()
    }

    /// Unblocks one handler or hook by writing a line to standard input.
    pub fn unblock_step(&mut self) {
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
    }

    pub fn send_signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit, and returns its status and its complete output.
    #[track_caller]
    pub fn wait_for_exit(mut self) -> (ExitStatus, String) {
        let status = wait_until_with_timeout(secs(240), "it exits", || {
            self.child.try_wait().unwrap().ok_or_else(|| self.lines.entries())
        });
        self.reader.take().unwrap().join().unwrap();
        (status, self.lines.entries().join("\n"))
    }

    /// Calls [`wait_for_exit`](Self::wait_for_exit), asserts exit `code`, and returns the output.
    #[track_caller]
    pub fn expect_exit_code(self, code: i32) -> String {
        let (status, output) = self.wait_for_exit();
        assert_eq!(status.code(), Some(code), "{output}");
        output
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
