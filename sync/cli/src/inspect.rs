//! Reads dead letters without removing them.

use crate::{
    Filter, Record, Replay, Tool, ToolError, UnsafeQueueReason,
    pass::{Action, Pass},
    reader::Reader,
};
use rabbitkit_sync::{DeadLetter, DeathCause, UNTYPED_ERROR_TYPE};
use std::{
    io::{self, Write},
    ops::ControlFlow,
    time::{Duration, SystemTime},
};

impl Tool {
    /// Calls `visit` with each message that matches `filter` and its position, counted from 1, until
    /// `visit` breaks. Returns the queue's depth.
    ///
    /// The messages are requeued in order, which marks them as redelivered. Fails with
    /// [`ToolError::Unsafe`] if that would count toward a delivery limit, unless
    /// [`allow_republish`](Self::allow_republish) is set.
    pub fn inspect(
        &self,
        queue: &str,
        filter: &Filter,
        mut visit: impl FnMut(u64, DeadLetter) -> io::Result<ControlFlow<()>>,
    ) -> Result<u64, ToolError> {
        let mut reader = Reader::open(self, queue)?;
        if reader.behavior.unsafe_reason.is_none() {
            reader.verify_empty()?;
        }
        let depth = reader.depth;
        if self.allow_republish && depth > 0 && reader.behavior.unsafe_reason.is_some() {
            if reader.consumer_count > 0 {
                return Err(UnsafeQueueReason::Consumers(reader.consumer_count).into_error(queue));
            }
            let options = Replay::new().filter(filter.clone());
            let pass = Pass::with_reader(self, queue, &options, Action::Visit(&mut visit), reader)?;
            return pass.run().stopped.map_or(Ok(depth), Err);
        }
        if let Some(reason) = reader.behavior.unsafe_reason.take().filter(|_| depth > 0) {
            return Err(reason.into_error(queue));
        }
        let now = SystemTime::now();
        let mut position = 0;
        let mut visit_pages = || -> Result<(), ToolError> {
            loop {
                let deliveries = reader.next_page(usize::MAX)?;
                if deliveries.is_empty() {
                    return Ok(());
                }
                reader.retain_all(&deliveries)?;
                for delivery in deliveries {
                    self.check_interrupted()?;
                    position += 1;
                    let dead_letter = DeadLetter::read(delivery.message);
                    if filter.matches(&dead_letter, now) && visit(position, dead_letter)?.is_break()
                    {
                        return Ok(());
                    }
                }
            }
        };
        let visit_result = visit_pages();
        match reader.finish() {
            Err(error) if error.is_message_loss() => Err(error),
            finish_result => visit_result.and(finish_result).map(|()| depth),
        }
    }

    /// Writes each message that matches `filter` as one [`Record`] per line, and returns their
    /// number. Like [`inspect`](Self::inspect), it removes nothing.
    pub fn export(
        &self,
        queue: &str,
        filter: &Filter,
        mut writer: impl Write,
    ) -> Result<u64, ToolError> {
        let mut count = 0;
        self.inspect(queue, filter, |_, dead_letter| {
            count += 1;
            Record::of(&dead_letter.message).write_line(&mut writer).map(ControlFlow::Continue)
        })?;
        writer.flush()?;
        Ok(count)
    }
}

/// The fields of a dead letter that the CLI displays and filters by.
#[derive(Clone, Copy, Debug)]
pub struct Summary<'a>(pub &'a DeadLetter);

impl<'a> Summary<'a> {
    /// Returns `transient`, `permanent`, the broker's `x-death` reason, or `unknown`.
    pub fn cause(self) -> &'a str {
        match &self.0.cause {
            DeathCause::Failed(kind) => kind.as_str(),
            DeathCause::Broker(reason) => reason.as_str(),
            _ => "unknown",
        }
    }

    /// Returns the error's type and text, as far as they were recorded.
    pub fn error(self) -> String {
        self.prefix_error_type(self.0.error.as_deref().unwrap_or_default())
    }

    /// Returns `text` after the error's type, if one was recorded.
    pub(crate) fn prefix_error_type(self, text: &str) -> String {
        let error_type = self.0.error_type.as_deref().filter(|name| *name != UNTYPED_ERROR_TYPE);
        let parts = error_type.into_iter().chain([text]);
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }

    /// Returns the original routing key or, if none was recorded, the delivery's routing key.
    pub fn routing_key(self) -> &'a str {
        self.0.routing_key.as_deref().unwrap_or(self.0.message.routing_key())
    }

    /// Returns the time from the last failure to `now`.
    pub fn age(self, now: SystemTime) -> Option<Duration> {
        Some(now.duration_since(self.0.last_failed_at?).unwrap_or_default())
    }
}
