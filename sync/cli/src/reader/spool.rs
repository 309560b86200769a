//! An unnamed temporary file with each retained message of a queue that can have a delivery limit.
//! Messages that the queue drops when they are requeued are restored from it.

use super::page::PageIndex;
use crate::{Record, Tool, ToolError};
use rabbitkit_sync::{Bytes, Message};
use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek, Write},
};

/// The messages of one page that are missing from the queue after their requeue.
pub(super) struct Shortfall {
    pub page_index: PageIndex,
    pub missing_count: usize,
    /// Whether a TTL or a length limit may account for the missing messages.
    pub may_be_intentional: bool,
}

pub(super) struct Spool {
    /// `None` if the spool is disabled.
    file: Option<BufWriter<File>>,
    /// One entry for each message in `file`.
    entries: Vec<SpoolEntry>,
}

struct SpoolEntry {
    page_index: PageIndex,
    /// The number of earlier requeues, from `x-delivery-count`.
    delivery_count: i64,
}

impl Spool {
    pub fn new(is_enabled: bool) -> io::Result<Self> {
        let file = is_enabled.then(tempfile::tempfile).transpose().map_err(add_spool_context)?;
        Ok(Self {
            file: file.map(|file| BufWriter::with_capacity(1 << 16, file)),
            entries: Vec::new(),
        })
    }

    pub fn append(&mut self, page_index: PageIndex, message: &Message) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        write_length_prefixed(file, message.encoded_properties()).map_err(add_spool_context)?;
        write_length_prefixed(file, message.body()).map_err(add_spool_context)?;
        // A first delivery can carry a header that its publisher copied from another message.
        let header = message.header("x-delivery-count").filter(|_| message.redelivered());
        let delivery_count = header.and_then(|count| count.as_i64()).unwrap_or(0);
        self.entries.push(SpoolEntry { page_index, delivery_count });
        Ok(())
    }

    /// Republishes the missing messages to `queue`, and reports that as an error. If the queue may
    /// have removed them on purpose, only saves them to a file, because publishing to a full queue
    /// would displace other messages.
    pub fn restore(
        &mut self,
        tool: &Tool,
        queue: &str,
        shortfalls: &[Shortfall],
    ) -> Result<(), ToolError> {
        let Some(file) = self.file.take().filter(|_| !shortfalls.is_empty()) else { return Ok(()) };
        let is_save_only = shortfalls.iter().any(|shortfall| shortfall.may_be_intentional);
        let mut min_delivery_counts = BTreeMap::new();
        for shortfall in shortfalls {
            let min_count =
                self.find_min_dropped_delivery_count(shortfall).filter(|_| !is_save_only);
            min_delivery_counts.insert(shortfall.page_index, min_count.unwrap_or(i64::MIN));
        }

        let mut file = BufReader::new(file.into_inner().map_err(io::Error::from)?);
        file.rewind()?;
        let saved = tempfile::Builder::new().prefix("rabbitkit-").suffix(".jsonl").tempfile()?;
        let mut writer = BufWriter::new(saved.as_file());
        let mut count = 0;
        for entry in &self.entries {
            let properties = read_length_prefixed(&mut file)?;
            let body = read_length_prefixed(&mut file)?;
            let min_count = min_delivery_counts.get(&entry.page_index);
            if min_count.is_some_and(|min_count| entry.delivery_count >= *min_count) {
                let message = Message::from_wire(b"", b"", properties, body);
                Record::of(&message).write_line(&mut writer)?;
                count += 1;
            }
        }
        writer.into_inner().map_err(io::Error::from)?;
        if is_save_only {
            let count = shortfalls.iter().map(|shortfall| shortfall.missing_count).sum();
            let (_, saved) = saved.keep().map_err(io::Error::from)?;
            return Err(ToolError::NotRequeued { count, saved });
        }
        // A new `Tool` has its own stop flag, so an interruption does not abort the import.
        let report = Tool::new(tool.config.clone()).import(queue, saved.reopen()?, 1, |_, _| {});
        let saved = match report {
            Ok(report) if report.confirmed == count as u64 => None,
            _ => Some(saved.keep().map_err(io::Error::from)?.1),
        };
        Err(ToolError::Dropped { count, saved })
    }

    /// Returns the lowest delivery count among the messages of `shortfall`. A delivery limit drops
    /// the messages with the highest counts.
    fn find_min_dropped_delivery_count(&self, shortfall: &Shortfall) -> Option<i64> {
        let entries = self.entries.iter().filter(|entry| entry.page_index == shortfall.page_index);
        let mut delivery_counts: Vec<_> = entries.map(|entry| entry.delivery_count).collect();
        delivery_counts.sort_unstable_by_key(|count| Reverse(*count));
        delivery_counts.get(shortfall.missing_count - 1).copied()
    }
}

fn write_length_prefixed(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    file.write_all(&bytes.len().to_ne_bytes())?;
    file.write_all(bytes)
}

fn read_length_prefixed(file: &mut impl Read) -> io::Result<Bytes> {
    let mut length = [0; size_of::<usize>()];
    file.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    file.read_exact(&mut bytes)?;
    Ok(bytes.into())
}

fn add_spool_context(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot write the spool file in the temporary directory: {error}"))
}
