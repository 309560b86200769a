//! The three views of `dlq inspect`.

use crate::{
    CommandResult,
    arguments::Inspect,
    table::Table,
    terminal::{Terminal, format_message_count},
};
use rabbitkit_cli::{
    CauseGroup, CauseGroups, Fingerprint, Record, Summary, Tool, ToolError,
    escape_control_characters, write_json_line,
};
use rabbitkit_sync::DeadLetter;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    io::{self, Write},
    ops::ControlFlow,
    time::{Duration, SystemTime},
};

const DEFAULT_ROW_LIMIT: u64 = 50;

/// Where a message is, counted from 1.
#[derive(Clone, Copy)]
struct MessageLocation {
    /// The position in the queue.
    position: u64,
    /// The position among the messages that match the filter, which `--show` takes.
    match_number: u64,
}

pub fn run(options: &Inspect, tool: &Tool, terminal: &mut Terminal) -> CommandResult {
    match options.show {
        Some(match_number) => show_message(options, match_number, tool, terminal),
        None if options.by_cause => group_by_cause(options, tool, terminal),
        None => list_messages(options, tool, terminal),
    }
    .map(|()| true)
}

/// Visits up to `limit` messages. Returns their number and the queue's depth.
fn visit_messages(
    options: &Inspect,
    tool: &Tool,
    limit: Option<u64>,
    mut on_message: impl FnMut(MessageLocation, &DeadLetter) -> io::Result<()>,
) -> Result<(u64, u64), ToolError> {
    let mut visited_count = 0;
    let depth = tool.inspect(
        &options.source.queue,
        &options.source.build_filter(),
        |position, dead_letter| {
            visited_count += 1;
            on_message(MessageLocation { position, match_number: visited_count }, &dead_letter)?;
            Ok(if limit == Some(visited_count) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        },
    )?;
    Ok((visited_count, depth))
}

fn list_messages(options: &Inspect, tool: &Tool, terminal: &mut Terminal) -> Result<(), ToolError> {
    if options.json {
        let write = |location, dead_letter: &DeadLetter| {
            write_json_line(terminal.stdout(), &to_json(location, dead_letter))
        };
        return visit_messages(options, tool, options.limit, write).map(drop);
    }
    let mut table = Table::new(["#", "AGE", "QUEUE", "ROUTING KEY", "ATTEMPTS", "CAUSE", "ERROR"]);
    let now = SystemTime::now();
    let limit = options.limit.unwrap_or(DEFAULT_ROW_LIMIT);
    let (visited_count, depth) =
        visit_messages(options, tool, Some(limit), |location, dead_letter| {
            let summary = Summary(dead_letter);
            table.push_row([
                &location.match_number.to_string(),
                &format_age(summary.age(now)),
                dead_letter.queue.as_deref().unwrap_or_default(),
                summary.routing_key(),
                &dead_letter.attempts.to_string(),
                summary.cause(),
                &summary.error(),
            ]);
            Ok(())
        })?;
    table.write(terminal.stdout())?;
    let hint = if visited_count == limit && visited_count < depth {
        "; raise --limit, or count them --by-cause"
    } else {
        ""
    };
    Ok(terminal
        .print_summary(format_args!("{visited_count} of {}{hint}", format_message_count(depth)))?)
}

fn group_by_cause(
    options: &Inspect,
    tool: &Tool,
    terminal: &mut Terminal,
) -> Result<(), ToolError> {
    let mut groups = CauseGroups::new();
    // The groups record match numbers, and the JSON also has the queue position of each first match.
    let mut first_positions = BTreeMap::new();
    let (visited_count, depth) =
        visit_messages(options, tool, options.limit, |location, dead_letter| {
            let index = groups.add(location.match_number, dead_letter);
            first_positions
                .entry(groups.as_slice()[index].first_position)
                .or_insert(location.position);
            Ok(())
        })?;
    let groups = groups.into_sorted();
    if options.json {
        for group in &groups {
            let row = json!({
                "count": group.count,
                "first_position": first_positions.get(&group.first_position),
                "first_match_number": group.first_position,
                "oldest_seconds": compute_oldest_age(group).map(|age| age.as_secs()),
                "queue": group.queue,
                "cause": group.cause,
                "shape": group.shape,
                "example": group.example,
            });
            write_json_line(terminal.stdout(), &row)?;
        }
    } else {
        build_cause_table(&groups).write(terminal.stdout())?;
    }
    Ok(terminal
        .print_summary(format_args!("{visited_count} of {}", format_message_count(depth)))?)
}

pub fn build_cause_table(groups: &[CauseGroup]) -> Table<6> {
    let mut table = Table::new(["COUNT", "FIRST", "OLDEST", "QUEUE", "CAUSE", "EXAMPLE"]);
    for group in groups {
        table.push_row([
            &group.count.to_string(),
            &group.first_position.to_string(),
            &format_age(compute_oldest_age(group)),
            group.queue.as_deref().unwrap_or_default(),
            &group.cause,
            &group.example,
        ]);
    }
    table
}

fn compute_oldest_age(group: &CauseGroup) -> Option<Duration> {
    Some(group.oldest_failure?.elapsed().unwrap_or_default())
}

fn show_message(
    options: &Inspect,
    match_number: u64,
    tool: &Tool,
    terminal: &mut Terminal,
) -> Result<(), ToolError> {
    let mut found = None;
    let (match_count, depth) =
        visit_messages(options, tool, Some(match_number), |location, dead_letter| {
            found =
                (location.match_number == match_number).then(|| (location, dead_letter.clone()));
            Ok(())
        })?;
    let Some((location, dead_letter)) = found else {
        return Err(ToolError::Invalid(format!(
            "no message to show at position {match_number}; the queue depth is {depth}, and the number of matches is {match_count}"
        )));
    };
    let stdout = terminal.stdout();
    let document = to_json(location, &dead_letter);
    if options.json {
        return Ok(write_json_line(stdout, &document)?);
    }
    let record = Record::of(&dead_letter.message);
    let fields = ["cause", "queue", "exchange", "routing_key", "attempts", "error_type", "error"];
    let fields = fields.into_iter().chain([
        "first_failed_at",
        "last_failed_at",
        "fingerprint",
        "body_error",
    ]);
    let fields = fields.map(|name| (name, &document[name])).filter(|(_, value)| !value.is_null());
    write_section(stdout, "Failure", fields)?;
    write_section(
        stdout,
        "Properties",
        record.properties().iter().map(|(name, value)| (name.as_str(), value)),
    )?;
    write_section(
        stdout,
        "Headers",
        record.headers().iter().map(|(name, value)| (name.as_str(), value)),
    )?;
    match (&document["body"], &document["body_base64"]) {
        (Value::String(text), _) => {
            writeln!(stdout, "Body")?;
            text.split('\n')
                .try_for_each(|line| writeln!(stdout, "{}", escape_control_characters(line)))?;
        }
        (_, encoded) => {
            writeln!(stdout, "Body, in base64\n{}", encoded.as_str().unwrap_or_default())?
        }
    }
    Ok(())
}

fn write_section<'a>(
    stdout: &mut impl Write,
    title: &str,
    entries: impl Iterator<Item = (&'a str, &'a Value)>,
) -> io::Result<()> {
    writeln!(stdout, "{title}")?;
    for (name, value) in entries {
        let value = value.as_str().map_or_else(|| value.to_string(), String::from);
        writeln!(
            stdout,
            "  {}: {}",
            escape_control_characters(name),
            escape_control_characters(&value)
        )?;
    }
    Ok(())
}

fn to_json(location: MessageLocation, dead_letter: &DeadLetter) -> Value {
    let summary = Summary(dead_letter);
    let record = Record::of(&dead_letter.message);
    let (mut document, body_error) = match dead_letter.message.decompressed_body() {
        Ok(body) => (json!(record.with_body(&body)), None),
        Err(error) => (json!(record), Some(format!("cannot decompress the body: {error}"))),
    };
    let fields = [
        ("position", json!(location.position)),
        ("match_number", json!(location.match_number)),
        ("fingerprint", json!(Fingerprint::compute(dead_letter).to_string())),
        ("cause", json!(summary.cause())),
        ("queue", json!(dead_letter.queue)),
        (
            "exchange",
            json!(dead_letter.exchange.as_deref().unwrap_or(dead_letter.message.exchange())),
        ),
        ("routing_key", json!(summary.routing_key())),
        ("attempts", json!(dead_letter.attempts)),
        ("error_type", json!(dead_letter.error_type)),
        ("error", json!(dead_letter.error)),
        ("first_failed_at", json!(dead_letter.first_failed_at.and_then(format_timestamp))),
        ("last_failed_at", json!(dead_letter.last_failed_at.and_then(format_timestamp))),
        ("body_error", json!(body_error)),
    ];
    for (name, value) in fields {
        document[name] = value;
    }
    document
}

fn format_timestamp(timestamp: SystemTime) -> Option<String> {
    // The formatter panics from the year 10000 on, and a header can contain any time.
    const YEAR_10000: u64 = 253_402_300_800;
    let seconds = timestamp.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs();
    (seconds < YEAR_10000).then(|| humantime::format_rfc3339_seconds(timestamp).to_string())
}

fn format_age(age: Option<Duration>) -> String {
    match age.map(|age| age.as_secs()) {
        None => String::new(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ ..7200) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}
