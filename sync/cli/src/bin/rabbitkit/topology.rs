//! The `topology` subcommands.

use crate::{
    CommandResult,
    arguments::Topology,
    terminal::{Terminal, open_input},
};
use rabbitkit_cli::{Applied, Drift, Tool, ToolError, describe, escape_control_characters};
use std::io::Write;

pub fn run(command: Topology, tool: &Tool, terminal: &mut Terminal) -> CommandResult {
    match command {
        Topology::Diff { file, all } => {
            let diff = tool.diff(&tool.read_definitions(open_input(&file)?)?)?;
            let reported =
                diff.drift.iter().filter(|drift| all || !matches!(drift, Drift::Unlisted(_)));
            let lines: Vec<_> =
                reported.map(|drift| escape_control_characters(&drift.to_string())).collect();
            // A closed standard output must not change the exit code.
            let _ = lines.iter().try_for_each(|line| writeln!(terminal.stdout(), "{line}"));
            if diff.partial {
                let _ = terminal.print_summary(
                    "bindings and extra queues were not compared; that needs --management-url",
                );
            }
            if lines.is_empty() && diff.partial {
                let message = "the comparison is incomplete without the management API";
                return Err(ToolError::Invalid(message.into()));
            }
            Ok(lines.is_empty())
        }
        Topology::Apply { file } => {
            let topology = tool.read_definitions(open_input(&file)?)?;
            let mut is_complete = true;
            tool.apply(&topology, |declaration, applied| {
                let subject = escape_control_characters(&describe(declaration));
                let verb = match applied {
                    Applied::Created => "created",
                    Applied::Bound => "ensured",
                    Applied::Rejected(error) => {
                        is_complete = false;
                        return terminal
                            .print_stderr(format_args!("cannot apply {subject}: {error}"));
                    }
                    _ => return,
                };
                // Applying continues if standard output is closed.
                let _ = writeln!(terminal.stdout(), "{verb} {subject}");
            })?;
            Ok(is_complete)
        }
    }
}
