//! The `rabbitkit` command.

mod arguments;
mod dlq;
mod inspect;
mod publish;
mod repair;
mod table;
mod terminal;
mod topology;

use arguments::{Arguments, BrokerArgs, Command};
use clap::{CommandFactory, Parser};
use rabbitkit_cli::{ManagementClient, Tool, ToolError, escape_control_characters};
use rabbitkit_sync::{Config, Error, PublishError};
use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
    time::Duration,
};
use terminal::Terminal;

/// `Ok(false)` if the command completed with a negative result, which is exit code 1.
type CommandResult = Result<bool, ToolError>;

fn main() -> ExitCode {
    let Arguments { command, broker } = Arguments::parse();
    let mut terminal = Terminal::new();
    let result = run(command, &broker, &mut terminal);
    let flush_result = terminal.stdout().flush();
    ExitCode::from(match (result, flush_result) {
        (Ok(false), _) => 1,
        (Ok(true), Ok(())) => 0,
        (Ok(true), Err(error)) => report_error(&terminal, &error.into()),
        (Err(error), _) => report_error(&terminal, &error),
    })
}

/// Prints `error`, and returns the exit code.
fn report_error(terminal: &Terminal, error: &ToolError) -> u8 {
    let (code, option_hint) = match error {
        ToolError::Io(error) if error.kind() == ErrorKind::BrokenPipe => return 0,
        ToolError::Publish(PublishError::NotSent(_) | PublishError::Unknown(_)) => (3, ""),
        ToolError::Dropped { .. } => (1, " (--management-url)"),
        ToolError::NotRequeued { .. } | ToolError::Publish(_) | ToolError::Probe(_) => (1, ""),
        ToolError::Start(Error::Config(_))
        | ToolError::Invalid(_)
        | ToolError::Definitions(_)
        | ToolError::Io(_) => (2, ""),
        ToolError::Unsafe { reason: rabbitkit_cli::UnsafeQueueReason::Unknown(_), .. } => {
            (4, " (--management-url, --skip-checks)")
        }
        ToolError::Unsafe {
            reason: rabbitkit_cli::UnsafeQueueReason::DeliveryLimit(_), ..
        } => (4, " (--republish)"),
        ToolError::Unsafe { .. } => (4, ""),
        ToolError::Interrupted => (130, ""),
        _ => (3, ""),
    };
    terminal.print_stderr(format_args!("rabbitkit: {error}{option_hint}"));
    code
}

fn run(command: Command, broker: &BrokerArgs, terminal: &mut Terminal) -> CommandResult {
    match command {
        Command::Dlq(command) => dlq::run(command, build_tool(broker, terminal)?, terminal),
        Command::Publish(options) => {
            publish::run(&options, build_tool(broker, terminal)?, terminal)
        }
        Command::Topology(command) => {
            topology::run(command, &build_tool(broker, terminal)?, terminal)
        }
        Command::Health { probe, timeout } => {
            let health = rabbitkit_cli::probe(&probe, timeout.min(Duration::from_secs(3600)))?;
            let mut lines = [health.status].into_iter().chain(health.reasons);
            // A closed standard output must not change the exit code.
            let _ = lines.try_for_each(|line| {
                writeln!(terminal.stdout(), "{}", escape_control_characters(&line))
            });
            Ok(health.passed)
        }
        Command::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rabbitkit", &mut script);
            terminal.stdout().write_all(&script)?;
            Ok(true)
        }
    }
}

fn build_tool(broker: &BrokerArgs, terminal: &Terminal) -> Result<Tool, ToolError> {
    let Some(url) = broker.url.as_ref().filter(|url| !url.trim().is_empty()) else {
        let message = "no broker URL; set AMQP_URL or pass --url, such as amqp://localhost";
        return Err(ToolError::Invalid(message.into()));
    };
    // An operator is waiting, so this is shorter than a service's default.
    let start_timeout = Duration::from_secs(5);
    let config = Config::from_url(url).map_err(Error::from)?;
    let mut config = config.start_timeout(start_timeout).connection_name("rabbitkit");
    if let Some(max_body_size) = broker.max_body_size {
        config = config.max_body_size(max_body_size);
    }
    let mut tool = Tool::new(config).on_progress(terminal.create_progress_observer());
    if let Some(url) = broker.management_url.as_deref().filter(|url| !url.trim().is_empty()) {
        let client =
            ManagementClient::new(url).map_err(|error| ToolError::Invalid(error.to_string()))?;
        tool = tool.management(client);
    }
    Ok(tool)
}
