//! The command line. The doc comments here are the help text.

use clap::{ArgGroup, Args, Parser, Subcommand, builder::NonEmptyStringValueParser};
use rabbitkit_cli::{Filter, Fingerprint, Tool};
use std::{num::NonZeroU32, path::PathBuf, time::Duration};

const EXIT_CODES_HELP: &str = "\
Exit codes:
    0  success
    1  some messages failed, the topology differs, or the service is not healthy
    2  invalid arguments or input
    3  the broker is unreachable, or rejected an operation
    4  aborted, because continuing could lose or reorder messages
  130  interrupted";

/// Inspects and replays RabbitMQ dead letters, publishes, and compares topology.
#[derive(Parser)]
#[command(name = "rabbitkit", version, after_help = EXIT_CODES_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub broker: BrokerArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerArgs {
    /// The broker's URL, as amqp://user:password@host:5672/vhost
    #[arg(long, global = true, env = "AMQP_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// The management API's URL, as http://user:password@host:15672, to read policies and bindings
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "RABBITMQ_MANAGEMENT_URL",
        hide_env_values = true
    )]
    pub management_url: Option<String>,
    /// The largest body to publish, if the broker's max_message_size is not 16 MiB
    #[arg(long, global = true, value_name = "BYTES")]
    pub max_body_size: Option<usize>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List dead-letter queues, and inspect, replay, edit, delete, export or import their messages
    #[command(subcommand)]
    Dlq(Dlq),
    /// Publish one message or a file of lines, with confirms
    Publish(Publish),
    /// Compare a definitions file with the broker, or create what is missing
    #[command(subcommand)]
    Topology(Topology),
    /// Query a service's health probe; exit 0 if it passes, and 1 if not
    Health {
        /// The probe's URL, such as localhost:8080/livez; the default path is /readyz
        #[arg(value_name = "URL")]
        probe: String,
        /// The request timeout
        #[arg(long, default_value = "3s", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// Print a completion script for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum Dlq {
    /// List every dead-letter queue with its depth; needs the management URL
    List {
        /// Write one JSON object per line
        #[arg(long)]
        json: bool,
    },
    /// List messages without removing them
    Inspect(Inspect),
    /// Republish messages to the queue that each failed on
    Replay(Replay),
    /// Change one message's body or headers, and replay it; without a change, open EDITOR
    Edit(Edit),
    /// Delete the messages that match the filters, after a confirmation prompt
    Delete(Delete),
    /// Write messages to standard output as JSON Lines, without removing them
    Export(Source),
    /// Publish exported messages to a queue
    Import {
        /// The queue, which must exist
        queue: String,
        /// The file, or - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        /// Start at this line, to resume after an interruption
        #[arg(long, default_value_t = 1, value_name = "N")]
        from_line: u64,
    },
    /// Delete every ready message, after a confirmation prompt
    Purge {
        /// The queue
        queue: String,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Inspect {
    /// Show at most N messages [default: 50 in the table, otherwise all]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
    /// Count the messages by cause instead of listing them
    #[arg(long, visible_alias = "group")]
    pub by_cause: bool,
    /// Show the Nth message that matches the filters in full, decompressed
    #[arg(long, value_name = "N", conflicts_with_all = ["by_cause", "limit"])]
    pub show: Option<u64>,
    /// Write one JSON object per line
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Args)]
pub struct Replay {
    /// Replay at most N messages
    #[arg(long, short = 'n', value_name = "N")]
    pub limit: Option<u64>,
    /// Replay at most N messages per second
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Replay to this queue instead of the one in each message's headers
    #[arg(long, value_name = "QUEUE")]
    pub to: Option<String>,
    /// Report what would be replayed, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Write the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Args)]
pub struct Delete {
    /// Delete at most N messages
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    pub yes: bool,
    /// Write the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Args)]
pub struct Edit {
    /// Replace the body with TEXT
    #[arg(
        long = "set-body",
        value_name = "TEXT",
        conflicts_with = "body_file",
        allow_hyphen_values = true
    )]
    pub body: Option<String>,
    /// Replace the body with this file, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// Replace the content type; a JSON body is validated before publishing
    #[arg(long, value_name = "MIME")]
    pub content_type: Option<String>,
    /// Add or replace a header; a number or a boolean keeps its type; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub set_header: Vec<(String, String)>,
    /// Remove a header; may be repeated
    #[arg(long, value_name = "NAME")]
    pub remove_header: Vec<String>,
    /// Replay to this queue instead of the one in the message's headers
    #[arg(long, value_name = "QUEUE")]
    pub to: Option<String>,
    #[command(flatten)]
    pub source: Source,
}

impl Edit {
    pub fn has_changes(&self) -> bool {
        self.body.is_some()
            || self.body_file.is_some()
            || self.content_type.is_some()
            || !self.set_header.is_empty()
            || !self.remove_header.is_empty()
    }
}

#[derive(Args)]
pub struct Source {
    /// The dead-letter queue
    pub queue: String,
    /// Assume that the queue has no delivery limit and is not auto-delete; if wrong, messages are lost
    #[arg(long)]
    skip_checks: bool,
    /// Read a queue with a delivery limit by republishing each message to its back, in order
    #[arg(long, conflicts_with = "skip_checks")]
    republish: bool,
    /// Only messages whose cause or error contains TEXT, ignoring case
    #[arg(long, value_name = "TEXT", help_heading = "Filters", value_parser = NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only messages with this message id
    #[arg(long, value_name = "ID", help_heading = "Filters", value_parser = NonEmptyStringValueParser::new())]
    message_id: Option<String>,
    /// Only messages whose decompressed body contains TEXT, ignoring case
    #[arg(long, value_name = "TEXT", help_heading = "Filters", value_parser = NonEmptyStringValueParser::new())]
    body_contains: Option<String>,
    /// Only the message with this fingerprint, as printed by inspect --show and --json
    #[arg(long, value_name = "HEX", help_heading = "Filters")]
    fingerprint: Option<Fingerprint>,
    /// Only messages whose original routing key matches; * is one word and # any number
    #[arg(long, value_name = "PATTERN", help_heading = "Filters")]
    routing_key: Option<String>,
    /// Only messages with this header; may be repeated
    #[arg(long, short = 'H', value_name = "NAME[=VALUE]", help_heading = "Filters")]
    header: Vec<String>,
    /// Only messages that last failed at least this long ago, such as 2h
    #[arg(long, value_name = "AGE", help_heading = "Filters", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Only messages that last failed less than this long ago
    #[arg(long, value_name = "AGE", help_heading = "Filters", value_parser = parse_duration)]
    newer_than: Option<Duration>,
}

impl Source {
    pub fn configure_tool(&self, tool: Tool) -> Tool {
        let tool = if self.skip_checks { tool.skip_checks() } else { tool };
        if self.republish { tool.allow_republish() } else { tool }
    }

    pub fn build_filter(&self) -> Filter {
        let mut filter = Filter::new();
        if let Some(text) = &self.error {
            filter = filter.error(text);
        }
        if let Some(id) = &self.message_id {
            filter = filter.message_id(id);
        }
        if let Some(text) = &self.body_contains {
            filter = filter.body(text);
        }
        if let Some(fingerprint) = self.fingerprint {
            filter = filter.fingerprint(fingerprint);
        }
        if let Some(pattern) = &self.routing_key {
            filter = filter.routing_key(pattern);
        }
        if let Some(age) = self.older_than {
            filter = filter.older_than(age);
        }
        if let Some(age) = self.newer_than {
            filter = filter.newer_than(age);
        }
        for header in &self.header {
            filter = match parse_assignment(header) {
                Ok((name, value)) => filter.header(&name, Some(&value)),
                Err(_) => filter.header(header.trim(), None),
            };
        }
        filter
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true))]
#[command(group = ArgGroup::new("content").required(true))]
pub struct Publish {
    /// The body of one message
    #[arg(group = "content")]
    pub body: Option<String>,
    /// Publish this file, or - for standard input, as one message
    #[arg(long, group = "content", value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// Publish each line of this file, or - for standard input, as a message
    #[arg(long, group = "content", value_name = "FILE")]
    pub lines: Option<PathBuf>,
    /// Start at this line, to resume after an interruption
    #[arg(long, default_value_t = 1, value_name = "N", conflicts_with_all = ["body", "body_file"])]
    pub from_line: u64,
    /// Publish to this queue, through the default exchange
    #[arg(long, short, group = "destination", conflicts_with = "routing_key")]
    pub queue: Option<String>,
    /// Publish to this exchange
    #[arg(long, short, group = "destination")]
    pub exchange: Option<String>,
    /// The routing key, for an exchange
    #[arg(long, short = 'k', value_name = "KEY")]
    pub routing_key: Option<String>,
    /// Add a text header; may be repeated
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub header: Vec<(String, String)>,
    /// The message id, which deduplication uses [default: random]
    #[arg(long, value_name = "ID", conflicts_with = "lines")]
    pub message_id: Option<String>,
    /// The type property, which can select the handler
    #[arg(long = "type", value_name = "NAME")]
    pub message_type: Option<String>,
    /// The content type; a JSON body is validated before publishing
    #[arg(long, value_name = "MIME")]
    pub content_type: Option<String>,
    /// Short for --content-type application/json
    #[arg(long, conflicts_with = "content_type")]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Topology {
    /// List what is missing or different on the broker; exit 1 if anything is
    Diff {
        /// The definitions file, or - for standard input
        file: PathBuf,
        /// Also list the queues and exchanges that only the broker has
        #[arg(long)]
        all: bool,
    },
    /// Create what is missing; nothing is changed or deleted
    Apply {
        /// The definitions file, or - for standard input
        file: PathBuf,
    },
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}

fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text.trim())
}
