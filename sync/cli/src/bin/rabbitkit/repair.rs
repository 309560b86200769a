//! `dlq delete` and `dlq edit`. Each reads the queue twice: first to select messages by their
//! fingerprints, and then to act on exactly those.

use crate::{
    CommandResult,
    arguments::{self, Source},
    inspect, publish,
    terminal::{StopSignal, Terminal, format_message_count, open_input},
};
use rabbitkit_cli::{
    CauseGroups, Edit, Fingerprint, Selection, SelectionReport, Tool, ToolError,
    escape_control_characters, is_json_content_type, read_text, write_json_line,
};
use rabbitkit_sync::DeadLetter;
use serde_json::json;
use std::{
    env, fs,
    io::{self, IsTerminal, Write},
    ops::ControlFlow,
    process::Command,
};

/// The number of causes that precede the confirmation prompt.
const MAX_PROMPT_GROUP_COUNT: usize = 10;

/// Like a replay, these commands move messages to the back if the queue has a delivery limit.
fn configure_tool(tool: Tool, source: &Source) -> io::Result<(Tool, StopSignal)> {
    let stop_signal = StopSignal::register()?;
    Ok((stop_signal.attach(source.configure_tool(tool).allow_republish()), stop_signal))
}

pub fn run_delete(
    options: &arguments::Delete,
    tool: Tool,
    terminal: &mut Terminal,
) -> CommandResult {
    let (tool, stop_signal) = configure_tool(tool, &options.source)?;
    let queue = &options.source.queue;
    let mut selection = Selection::new();
    let mut groups = CauseGroups::new();
    let depth = tool.inspect(queue, &options.source.build_filter(), |_, dead_letter| {
        selection.insert(Fingerprint::compute(&dead_letter));
        groups.add(selection.len(), &dead_letter);
        let is_limit_reached = options.limit == Some(selection.len());
        Ok(if is_limit_reached { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    if !options.yes && !selection.is_empty() {
        terminal.clear_progress();
        write_causes(groups)?;
        let prompt = format!(
            "Delete {} of {} from {queue:?} in {:?} permanently?",
            selection.len(),
            format_message_count(depth),
            tool.vhost()
        );
        if !stop_signal.run_with_immediate_exit(|| terminal.confirm_deletion(&prompt))? {
            return Ok(false);
        }
    }
    let report = if selection.is_empty() {
        SelectionReport::default()
    } else {
        tool.delete_selection(queue, &selection)?
    };
    let deleted_count = report.completed.len();
    let write_result = if options.json {
        let result = json!({
            "depth": depth,
            "selected": selection.len(),
            "deleted": deleted_count,
            "not_found": report.not_found.len(),
            "moved_to_back": report.moved_to_back,
        });
        write_json_line(terminal.stdout(), &result)
    } else {
        writeln!(terminal.stdout(), "deleted {}", format_message_count(deleted_count))
    };
    finish_report(report, write_result, terminal)
}

fn write_causes(groups: CauseGroups) -> io::Result<()> {
    let groups = groups.into_sorted();
    let (listed, omitted) = groups.split_at(groups.len().min(MAX_PROMPT_GROUP_COUNT));
    inspect::build_cause_table(listed).write(&mut io::stderr())?;
    if !omitted.is_empty() {
        let count = format_message_count(omitted.iter().map(|group| group.count).sum::<u64>());
        writeln!(io::stderr(), "and {count} with other causes")?;
    }
    Ok(())
}

pub fn run_edit(options: &arguments::Edit, tool: Tool, terminal: &mut Terminal) -> CommandResult {
    let opens_editor = !options.has_changes();
    if opens_editor && !io::stdin().is_terminal() && find_editor_command().is_none() {
        return Err(ToolError::Invalid(
            "no change was given; pass --set-body, --body-file, --content-type, --set-header or --remove-header, or set EDITOR".into(),
        ));
    }
    let (tool, stop_signal) = configure_tool(tool, &options.source)?;
    let dead_letter = find_only_match(&options.source, &tool)?;
    terminal.clear_progress();
    // Both can block on the operator's input.
    let body = stop_signal.run_with_immediate_exit(|| {
        if opens_editor { run_editor(&dead_letter) } else { read_body(options, &dead_letter) }
    })?;
    if opens_editor && body.is_none() {
        terminal.print_stderr("the body is unchanged, so nothing was replayed");
        return Ok(false);
    }
    let edit = build_edit(options, body.clone());
    let result = replay_edited(&options.source.queue, &dead_letter, &edit, &tool, terminal);
    if let Some(body) = body.filter(|_| opens_editor && !matches!(result, Ok(true))) {
        let (mut file, path) = create_body_file(&dead_letter)?.keep().map_err(io::Error::from)?;
        file.write_all(&body)?;
        terminal.print_stderr(format_args!("the edited body is saved in {path:?} (--body-file)"));
    }
    result
}

fn replay_edited(
    queue: &str,
    dead_letter: &DeadLetter,
    edit: &Edit,
    tool: &Tool,
    terminal: &mut Terminal,
) -> CommandResult {
    edit.validate(dead_letter)?;
    let report = tool.edit(queue, Fingerprint::compute(dead_letter), edit)?;
    let write_result = report.targets.keys().try_for_each(|target| {
        let target = escape_control_characters(target);
        writeln!(terminal.stdout(), "replayed 1 edited message to {target}")
    });
    finish_report(report, write_result, terminal)
}

/// Returns the message that the filter matches. Identical copies count as one message.
fn find_only_match(source: &Source, tool: &Tool) -> Result<DeadLetter, ToolError> {
    let mut first_match = None;
    let mut matches = Selection::new();
    let depth = tool.inspect(&source.queue, &source.build_filter(), |_, dead_letter| {
        matches.insert(Fingerprint::compute(&dead_letter));
        first_match.get_or_insert(dead_letter);
        Ok(ControlFlow::Continue(()))
    })?;
    let problem = match first_match {
        Some(dead_letter) if matches.iter().count() == 1 => return Ok(dead_letter),
        Some(_) => format!(
            "{} messages match, and `dlq edit` changes one; add --message-id, or the --fingerprint that `dlq inspect --show` prints",
            matches.len()
        ),
        None => format!("no message matches; the queue depth is {depth}"),
    };
    Err(ToolError::Invalid(problem))
}

fn build_edit(options: &arguments::Edit, body: Option<Vec<u8>>) -> Edit {
    let mut edit = Edit::new();
    if let Some(body) = body {
        edit = edit.body(body);
    }
    if let Some(content_type) = &options.content_type {
        edit = edit.content_type(content_type);
    }
    for name in &options.remove_header {
        edit = edit.remove_header(name.trim());
    }
    for (name, value) in &options.set_header {
        edit = edit.header(name, value);
    }
    if let Some(queue) = &options.to {
        edit = edit.to(queue);
    }
    if let Some(user) = get_first_variable(["USER", "USERNAME"]) {
        edit = edit.editor(&user);
    }
    edit
}

/// Reads `--body` or `--body-file`. JSON is decoded as `publish` decodes it.
fn read_body(
    options: &arguments::Edit,
    dead_letter: &DeadLetter,
) -> Result<Option<Vec<u8>>, ToolError> {
    let content_type = options.content_type.as_deref().or(dead_letter.message.content_type());
    Ok(match &options.body_file {
        Some(file) if content_type.is_some_and(is_json_content_type) => {
            Some(read_text(open_input(file)?, publish::MAX_BODY_SIZE)?.into_bytes())
        }
        Some(file) => Some(publish::read_bytes(file)?),
        None => options.body.clone().map(String::into_bytes),
    })
}

fn get_first_variable(names: [&str; 2]) -> Option<String> {
    names.into_iter().filter_map(|name| env::var(name).ok()).find(|value| !value.trim().is_empty())
}

fn find_editor_command() -> Option<String> {
    get_first_variable(["VISUAL", "EDITOR"])
}

/// Creates a temporary file that only its owner can read.
fn create_body_file(dead_letter: &DeadLetter) -> io::Result<tempfile::NamedTempFile> {
    let is_json = dead_letter.message.content_type().is_some_and(is_json_content_type);
    let suffix = if is_json { ".json" } else { ".txt" };
    tempfile::Builder::new().prefix("rabbitkit-").suffix(suffix).tempfile()
}

/// Opens the decompressed body in the operator's editor. Returns `None` if it is unchanged.
fn run_editor(dead_letter: &DeadLetter) -> Result<Option<Vec<u8>>, ToolError> {
    let original = dead_letter.message.decompressed_body().ok();
    let Some(original) = original.filter(|body| str::from_utf8(body).is_ok()) else {
        return Err(ToolError::Invalid("the body is not UTF-8 text; pass --body-file".into()));
    };
    let path = create_body_file(dead_letter)?.into_temp_path();
    fs::write(&path, &original)?;
    let editor = find_editor_command().unwrap_or_else(|| "vi".into());
    // The variable is a shell command, such as `code --wait`.
    let status =
        Command::new("sh").args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(&path).status()?;
    if !status.success() {
        let problem = format!("the editor {editor:?} failed ({status}), so nothing was replayed");
        return Err(ToolError::Invalid(problem));
    }
    let edited = fs::read(&path)?;
    // Most editors append a line break when they save.
    let edited = match edited.strip_suffix(b"\n") {
        Some(line) if !original.ends_with(b"\n") => line.strip_suffix(b"\r").unwrap_or(line),
        _ => &edited,
    };
    Ok((edited != &original[..]).then(|| edited.to_vec()))
}

/// Prints the diagnostics of `report`. They take precedence over `write_result`.
fn finish_report(
    report: SelectionReport,
    write_result: io::Result<()>,
    terminal: &mut Terminal,
) -> CommandResult {
    terminal.clear_progress();
    for reason in report.failures.keys() {
        terminal.print_stderr(format_args!("the message stays in the queue, unchanged: {reason}"));
    }
    if !report.not_found.is_empty() {
        let count = format_message_count(report.not_found.len());
        terminal.print_stderr(format_args!("{count} had left the queue since it was read"));
    }
    match report.stopped {
        Some(error) => Err(error),
        None if !report.failures.is_empty() || !report.not_found.is_empty() => Ok(false),
        None => Ok(write_result.map(|()| true)?),
    }
}
