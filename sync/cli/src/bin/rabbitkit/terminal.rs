//! Standard streams and signals. Data goes to standard output, and diagnostics to standard error.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rabbitkit_cli::{Progress, Tool, ToolError, escape_control_characters};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};
use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufWriter, IsTerminal, Read, Stdout, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

pub struct Terminal {
    stdout: BufWriter<Stdout>,
    is_stdout_terminal: bool,
    /// Hidden unless standard error is a terminal.
    progress_bar: ProgressBar,
}

impl Terminal {
    pub fn new() -> Self {
        let progress_bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
        let is_stdout_terminal = io::stdout().is_terminal();
        let progress_bar = progress_bar.with_style(parse_style("{human_pos} messages, {elapsed}"));
        Self {
            stdout: BufWriter::with_capacity(1 << 16, io::stdout()),
            is_stdout_terminal,
            progress_bar,
        }
    }

    pub fn create_progress_observer(&self) -> impl Fn(Progress) + Send + Sync + use<> {
        let progress_bar = self.progress_bar.clone();
        move |progress| {
            if progress_bar.is_finished() {
                progress_bar.reset();
                progress_bar.unset_length();
            }
            if let Some(total) = progress.total.filter(|_| progress_bar.length().is_none()) {
                progress_bar
                    .set_style(parse_style("{wide_bar} {human_pos}/{human_len}, {eta} left"));
                progress_bar.set_length(total);
            }
            progress_bar.set_position(progress.done);
        }
    }

    /// Returns standard output. Hides the progress bar if both write to the terminal.
    pub fn stdout(&mut self) -> &mut impl Write {
        if self.is_stdout_terminal && !self.progress_bar.is_hidden() {
            self.progress_bar.finish_and_clear();
            self.progress_bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        &mut self.stdout
    }

    /// Flushes standard output, and then prints `text` to standard error.
    pub fn print_summary(&mut self, text: impl Display) -> io::Result<()> {
        self.progress_bar.finish_and_clear();
        self.stdout.flush().map(|()| self.print_stderr(text))
    }

    /// Erases the progress bar until the next operation reports progress.
    pub fn clear_progress(&self) {
        self.progress_bar.finish_and_clear();
    }

    /// Prints `prompt`, and returns whether the operator answers yes.
    pub fn confirm_deletion(&self, prompt: &str) -> io::Result<bool> {
        write!(io::stderr(), "{prompt} [y/N] ")?;
        let mut response = Vec::new();
        io::stdin().lock().take(100).read_until(b'\n', &mut response)?;
        let is_confirmed = matches!(&*response.trim_ascii().to_ascii_lowercase(), b"y" | b"yes");
        if !is_confirmed {
            self.print_stderr("nothing was deleted; in a script, pass --yes");
        }
        Ok(is_confirmed)
    }

    pub fn print_stderr(&self, text: impl Display) {
        let line = escape_control_characters(&text.to_string());
        // There is nowhere to report that standard error is closed.
        let _ = self.progress_bar.suspend(|| writeln!(io::stderr(), "{line}"));
    }
}

fn parse_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

/// Makes the first SIGINT or SIGTERM stop the operation gracefully, and the second exit at once.
pub fn stop_on_signal(tool: Tool) -> io::Result<Tool> {
    Ok(StopSignal::register()?.attach(tool))
}

/// A flag that the first SIGINT or SIGTERM sets. A signal exits the process if it is already set.
pub struct StopSignal(Arc<AtomicBool>);

impl StopSignal {
    pub fn register() -> io::Result<Self> {
        let stop_flag = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, 130, Arc::clone(&stop_flag))?;
            flag::register(signal, Arc::clone(&stop_flag))?;
        }
        Ok(Self(stop_flag))
    }

    pub fn attach(&self, tool: Tool) -> Tool {
        tool.stop_on(Arc::clone(&self.0))
    }

    /// Runs `read_input`, which cannot poll the flag, so that the first signal exits the process.
    pub fn run_with_immediate_exit<T>(&self, read_input: impl FnOnce() -> T) -> T {
        let was_set = self.0.swap(true, SeqCst);
        let result = read_input();
        self.0.store(was_set, SeqCst);
        result
    }
}

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn open_input(path: &Path) -> Result<Box<dyn Read>, ToolError> {
    if is_standard_input(path) {
        return Ok(Box::new(io::stdin()));
    }
    match File::open(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => Err(ToolError::Invalid(format!("cannot read {path:?}: {error}"))),
    }
}

/// Returns `1 message` or `2 messages`.
pub fn format_message_count(count: impl Into<u64>) -> String {
    match count.into() {
        1 => "1 message".into(),
        count => format!("{count} messages"),
    }
}
