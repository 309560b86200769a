//! Publishes one message, or one message for each line of a file.

use crate::{Record, Tool, ToolError, error::is_connection_failure, lines};
use rabbitkit_sync::{Outgoing, PublishError};
use std::{
    io::{BufRead, Read},
    iter,
    time::{Duration, Instant},
};

/// The number of messages per `publish_all` call, which bounds the results in memory. The
/// publisher's own window bounds the messages.
const CHUNK_SIZE: usize = 4096;
/// A `publish_all` call takes no more lines after this long. Once one of its messages has timed
/// out, it fails all later ones, so a slow pipe must not keep feeding the same call.
const CHUNK_DURATION: Duration = Duration::from_secs(1);

/// The reason that one line was not published.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LineError {
    /// The line could not be parsed into a message.
    #[error("{0}")]
    Malformed(String),
    /// The line's publish failed.
    #[error(transparent)]
    Publish(PublishError),
}

/// The result of publishing the lines of a file.
#[derive(Debug, Default)]
#[non_exhaustive]
#[must_use = "some lines may have failed"]
pub struct LoadReport {
    /// The number of messages that were routed and confirmed.
    pub confirmed: u64,
    /// The number of lines that were reported as failures.
    pub failed: u64,
    /// The error that ended the operation early, and the number of the first unprocessed line.
    pub stopped: Option<(ToolError, u64)>,
}

impl Tool {
    /// Publishes `message`, and returns once it is routed and confirmed.
    pub fn publish(&self, message: Outgoing) -> Result<(), ToolError> {
        Ok(self.connect_publisher()?.send(message)?)
    }

    /// Publishes the [`Record`]s in `input`, from `first_line` on, to `queue` only. Calls
    /// `on_failure` for each line that fails, with its number, counted from 1.
    ///
    /// `expiration`, `user_id` and `CC` move to `x-rabbitkit-original-*` headers, because the broker
    /// would expire, reject or fan out the message.
    pub fn import(
        &self,
        queue: &str,
        input: impl Read,
        first_line: u64,
        on_failure: impl FnMut(u64, LineError),
    ) -> Result<LoadReport, ToolError> {
        self.connect_admin()?.require_queue(queue)?;
        let build_message = |line: &str| {
            let (properties, body) = Record::parse(line)?;
            Ok(Outgoing::republish_to(queue, properties, body))
        };
        self.publish_lines(input, first_line, build_message, on_failure)
    }

    /// Publishes the result of `build_message` for each non-blank line of `input`, from
    /// `first_line` on. Calls `on_failure` for each line that fails, with its number, counted
    /// from 1.
    pub fn publish_lines(
        &self,
        input: impl Read,
        first_line: u64,
        mut build_message: impl FnMut(&str) -> Result<Outgoing, String>,
        mut on_failure: impl FnMut(u64, LineError),
    ) -> Result<LoadReport, ToolError> {
        let publisher = self.connect_publisher()?;
        let mut source = LineSource::new(self, lines::decode_to_utf8(input), first_line);
        let mut report = LoadReport::default();
        let mut publish_error = None;
        // The message of the last line read, if it arrived after its chunk had ended.
        let mut deferred_message = None;
        while !source.is_finished && publish_error.is_none() {
            let mut line_numbers = Vec::new();
            let chunk_deadline = Instant::now() + CHUNK_DURATION;
            // The iterator is lazy, so a line from a pipe is published as soon as it is read.
            let messages = iter::from_fn(|| {
                loop {
                    let next_message = deferred_message.take().map(Ok);
                    match next_message.or_else(|| source.read_message(&mut build_message))? {
                        Ok(message)
                            if !line_numbers.is_empty() && Instant::now() >= chunk_deadline =>
                        {
                            deferred_message = Some(message);
                            return None;
                        }
                        Ok(message) => {
                            line_numbers.push(source.line_number);
                            return Some(message);
                        }
                        Err(reason) => {
                            report.failed += 1;
                            on_failure(source.line_number, LineError::Malformed(reason));
                        }
                    }
                }
            });
            let results = publisher.publish_all(messages.take(CHUNK_SIZE));
            for (line_number, result) in iter::zip(line_numbers, results) {
                let Err(error) = result else {
                    report.confirmed += 1;
                    continue;
                };
                report.failed += 1;
                if publish_error.is_none() && is_connection_failure(&error) {
                    publish_error = Some(error.clone().into());
                }
                on_failure(line_number, LineError::Publish(error));
            }
            self.report_progress(report.confirmed + report.failed, None);
        }
        let next_line = source.line_number + u64::from(deferred_message.is_none());
        report.stopped = source.error.or(publish_error).map(|error| (error, next_line));
        Ok(report)
    }
}

/// Reads the non-blank lines of an input, from `first_line` on.
struct LineSource<'a, R> {
    tool: &'a Tool,
    input: R,
    first_line: u64,
    buffer: Vec<u8>,
    /// The number of the last line that was read.
    line_number: u64,
    is_finished: bool,
    /// The read error or interruption that ended the input early.
    error: Option<ToolError>,
}

impl<'a, R: BufRead> LineSource<'a, R> {
    fn new(tool: &'a Tool, input: R, first_line: u64) -> Self {
        let buffer = Vec::new();
        Self { tool, input, first_line, buffer, line_number: 0, is_finished: false, error: None }
    }

    /// Returns the next line's message or the reason that the line is malformed, or `None` at the
    /// end of the input.
    fn read_message(
        &mut self,
        build_message: impl FnOnce(&str) -> Result<Outgoing, String>,
    ) -> Option<Result<Outgoing, String>> {
        loop {
            match self.read_line() {
                Ok(true) => self.line_number += 1,
                end => {
                    self.is_finished = true;
                    self.error = end.err();
                    return None;
                }
            }
            match lines::parse_line(&self.buffer) {
                _ if self.line_number < self.first_line => {}
                Ok(text) if text.trim().is_empty() => {}
                text => return Some(text.map_err(String::from).and_then(build_message)),
            }
        }
    }

    fn read_line(&mut self) -> Result<bool, ToolError> {
        self.tool.check_interrupted()?;
        Ok(lines::read_line(&mut self.input, &mut self.buffer)?)
    }
}
