//! The `dlq` subcommands.

use crate::{
    CommandResult,
    arguments::{self, Dlq, Source},
    inspect, publish, repair,
    table::Table,
    terminal::{Terminal, format_message_count, stop_on_signal},
};
use rabbitkit_cli::{Replay, Tool, escape_control_characters, write_json_line};
use serde_json::json;
use std::io::{self, Write};

pub fn run(command: Dlq, tool: Tool, terminal: &mut Terminal) -> CommandResult {
    let source_queue = match &command {
        Dlq::Inspect(arguments::Inspect { source, .. })
        | Dlq::Replay(arguments::Replay { source, .. })
        | Dlq::Delete(arguments::Delete { source, .. })
        | Dlq::Export(source) => Some(source.queue.clone()),
        Dlq::List { .. } | Dlq::Edit(_) | Dlq::Import { .. } | Dlq::Purge { .. } => None,
    };
    let is_success = dispatch_command(command, tool.clone(), terminal)?;
    if let Some(queue) = source_queue {
        suggest_dead_letter_queue(&queue, &tool, terminal);
    }
    Ok(is_success)
}

/// Suggests `QUEUE.dlq` if `queue` is empty, which could be misread as meaning that nothing failed.
fn suggest_dead_letter_queue(queue: &str, tool: &Tool, terminal: &Terminal) {
    let dead_letter_queue = format!("{queue}.dlq");
    if !queue.ends_with(".dlq")
        && let Ok(depth @ 1..) = tool.depth(&dead_letter_queue)
        && let Ok(0) = tool.depth(queue)
    {
        let count = format_message_count(depth);
        terminal.print_stderr(format_args!("did you mean {dead_letter_queue:?}? It holds {count}"));
    }
}

fn dispatch_command(command: Dlq, tool: Tool, terminal: &mut Terminal) -> CommandResult {
    match command {
        Dlq::Inspect(options) => {
            inspect::run(&options, &configure_for_reading(tool, &options.source)?, terminal)
        }
        Dlq::Replay(options) => {
            run_replay(&options, &configure_for_reading(tool, &options.source)?, terminal)
        }
        Dlq::List { json } => run_list(json, &tool, terminal),
        Dlq::Edit(options) => repair::run_edit(&options, tool, terminal),
        Dlq::Delete(options) => repair::run_delete(&options, tool, terminal),
        Dlq::Export(source) => {
            let tool = configure_for_reading(tool, &source)?;
            let count = tool.export(&source.queue, &source.build_filter(), terminal.stdout())?;
            let count = format_message_count(count);
            terminal.print_summary(format_args!("exported {count}; they remain in the queue"))?;
            Ok(true)
        }
        Dlq::Import { queue, file, from_line } => {
            publish::publish_file(&file, tool, terminal, |tool, input, on_failure| {
                tool.import(&queue, input, from_line, on_failure)
            })
        }
        Dlq::Purge { queue, yes } => run_purge(&queue, yes, &tool, terminal),
    }
}

fn configure_for_reading(tool: Tool, source: &Source) -> io::Result<Tool> {
    stop_on_signal(source.configure_tool(tool))
}

fn run_list(is_json: bool, tool: &Tool, terminal: &mut Terminal) -> CommandResult {
    let mut queues = tool.list_dead_letter_queues()?;
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.depth));
    let mut table = Table::new(["DEPTH", "TYPE", "SOURCES", "QUEUE"]);
    for queue in &queues {
        if is_json {
            let row = json!({
                "queue": queue.name,
                "depth": queue.depth,
                "type": queue.queue_type,
                "source_queues": queue.source_queues,
            });
            write_json_line(terminal.stdout(), &row)?;
        } else {
            let sources = queue.source_queues.join(", ");
            table.push_row([&queue.depth.to_string(), &queue.queue_type, &sources, &queue.name]);
        }
    }
    table.write(terminal.stdout())?;
    let total = format_message_count(queues.iter().map(|queue| queue.depth).sum::<u64>());
    let non_empty_count = queues.iter().filter(|queue| queue.depth > 0).count();
    terminal.print_summary(format_args!(
        "{total} in {non_empty_count} of {} dead-letter queues in {:?}",
        queues.len(),
        tool.vhost()
    ))?;
    Ok(true)
}

fn run_replay(options: &arguments::Replay, tool: &Tool, terminal: &mut Terminal) -> CommandResult {
    let mut replay = Replay::new().filter(options.source.build_filter());
    if let Some(limit) = options.limit {
        replay = replay.limit(limit);
    }
    if let Some(rate) = options.rate {
        replay = replay.rate(rate);
    }
    if let Some(queue) = &options.to {
        replay = replay.to(queue);
    }
    let report = if options.dry_run {
        tool.dry_run(&options.source.queue, &replay)?
    } else {
        tool.replay(&options.source.queue, &replay)?
    };
    let verb = if options.dry_run { "would replay" } else { "replayed" };
    let replayed = report.replayed();
    let failed = report.failed();
    let stdout = terminal.stdout();
    let write_result = if options.json {
        let result = json!({
            "dry_run": options.dry_run,
            "depth": report.depth,
            "replayed": replayed,
            "failed": failed,
            "moved_to_back": report.moved_to_back,
            "targets": report.targets,
            "failures": report.failures,
        });
        write_json_line(stdout, &result)
    } else {
        report.targets.iter().try_for_each(|(queue, count)| {
            let count = format_message_count(*count);
            writeln!(stdout, "{verb} {count} to {}", escape_control_characters(queue))
        })
    };
    for (reason, count) in &report.failures {
        terminal
            .print_stderr(format_args!("cannot replay {}: {reason}", format_message_count(*count)));
    }
    if report.moved_to_back > 0 {
        let moved = format_message_count(report.moved_to_back);
        terminal
            .print_stderr(format_args!("kept {moved} by republishing to the back of the queue"));
    }
    let summary = format!("{verb} {replayed} of {}", format_message_count(report.depth));
    let write_result = write_result.and_then(|()| terminal.print_summary(summary));
    match report.stopped {
        Some(error) => Err(error),
        None if failed > 0 => Ok(false),
        None => Ok(write_result.map(|()| true)?),
    }
}

fn run_purge(
    queue: &str,
    is_confirmed: bool,
    tool: &Tool,
    terminal: &mut Terminal,
) -> CommandResult {
    let confirmed_depth = (!is_confirmed).then(|| tool.depth(queue)).transpose()?;
    if let Some(depth @ 1..) = confirmed_depth {
        let count = format_message_count(depth);
        let vhost = tool.vhost();
        let prompt = format!("Delete {count} from {queue:?} in {vhost:?} permanently?");
        if !terminal.confirm_deletion(&prompt)? {
            return Ok(false);
        }
    }
    let count = tool.purge(queue, confirmed_depth)?;
    writeln!(terminal.stdout(), "deleted {}", format_message_count(count))?;
    Ok(true)
}
