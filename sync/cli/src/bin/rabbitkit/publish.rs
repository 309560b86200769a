//! The `publish` command, and the reporting that `dlq import` shares with it.

use crate::{
    CommandResult,
    arguments::Publish,
    terminal::{Terminal, format_message_count, is_standard_input, open_input, stop_on_signal},
};
use rabbitkit_cli::{LineError, LoadReport, Tool, ToolError, is_json_content_type, read_text};
use rabbitkit_sync::Outgoing;
use serde::de::IgnoredAny;
use std::{
    io::{Read, Write},
    path::Path,
};

/// The upper bound of RabbitMQ's `max_message_size`.
pub const MAX_BODY_SIZE: u64 = 512 << 20;

pub fn run(options: &Publish, tool: Tool, terminal: &mut Terminal) -> CommandResult {
    if let Some(file) = &options.lines {
        return publish_file(file, tool, terminal, |tool, input, on_failure| {
            let parse_line = |line: &str| build_message(options, line.into());
            tool.publish_lines(input, options.from_line, parse_line, on_failure)
        });
    }
    let argument = options.body.as_deref().unwrap_or_default().as_bytes();
    let body = match &options.body_file {
        Some(file) if is_json(options) => read_text(open_input(file)?, MAX_BODY_SIZE)?.into_bytes(),
        Some(file) => read_bytes(file)?,
        None if is_json(options) => read_text(argument, MAX_BODY_SIZE)?.into_bytes(),
        None => argument.to_vec(),
    };
    tool.publish(build_message(options, body).map_err(ToolError::Invalid)?)?;
    writeln!(terminal.stdout(), "published 1 message")?;
    Ok(true)
}

pub fn read_bytes(file: &Path) -> Result<Vec<u8>, ToolError> {
    let mut body = Vec::new();
    if open_input(file)?.take(MAX_BODY_SIZE + 1).read_to_end(&mut body)? as u64 > MAX_BODY_SIZE {
        return Err(ToolError::Invalid("--body-file exceeds RabbitMQ's limit of 512 MiB".into()));
    }
    Ok(body)
}

fn get_content_type(options: &Publish) -> Option<&str> {
    if options.json { Some("application/json") } else { options.content_type.as_deref() }
}

fn is_json(options: &Publish) -> bool {
    get_content_type(options).is_some_and(is_json_content_type)
}

fn build_message(options: &Publish, body: Vec<u8>) -> Result<Outgoing, String> {
    if is_json(options) {
        serde_json::from_slice::<IgnoredAny>(&body)
            .map_err(|error| format!("not JSON: {error}"))?;
    }
    let exchange = options.exchange.as_deref().unwrap_or_default();
    let routing_key =
        options.queue.as_deref().or(options.routing_key.as_deref()).unwrap_or_default();
    let mut message = Outgoing::new(exchange, routing_key, body);
    if let Some(content_type) = get_content_type(options) {
        message = message.content_type(content_type);
    }
    if let Some(message_id) = options.message_id.as_deref() {
        message = message.message_id(message_id);
    }
    if let Some(message_type) = options.message_type.as_deref() {
        message = message.message_type(message_type);
    }
    for (name, value) in options.header.iter().cloned() {
        message = message.header(name, value);
    }
    Ok(message)
}

/// Runs `publish` over a file, and reports each failed line and the totals.
pub fn publish_file(
    file: &Path,
    tool: Tool,
    terminal: &mut Terminal,
    publish: impl FnOnce(
        Tool,
        Box<dyn Read>,
        &mut dyn FnMut(u64, LineError),
    ) -> Result<LoadReport, ToolError>,
) -> CommandResult {
    // A blocked read of standard input would not see the stop flag, so signals keep their default.
    let tool = if is_standard_input(file) { tool } else { stop_on_signal(tool)? };
    let mut on_failure = |line, error| terminal.print_stderr(format_args!("line {line}: {error}"));
    let LoadReport { confirmed, failed, stopped, .. } =
        publish(tool, open_input(file)?, &mut on_failure)?;
    let failures = if failed > 0 { format!(", and {failed} failed") } else { String::new() };
    writeln!(terminal.stdout(), "published {}{failures}", format_message_count(confirmed))?;
    let Some((error, line)) = stopped else { return Ok(failed == 0) };
    terminal
        .print_stderr(format_args!("stopped before line {line}; resume with --from-line {line}"));
    Err(error)
}
