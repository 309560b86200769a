//! Reads a queue up to its initial depth, and requeues in order the messages that were not acked.
//!
//! Messages are fetched in pages. Each page is one [`DeliveryBatch`] on its own channel. Only the bodies
//! in use are in memory: one page, or two during a replay. Pages are requeued by closing
//! their channels one after another: a quorum queue preserves the order within one consumer,
//! whereas rejecting would move each message to the back. From RabbitMQ 4.3 pages are requeued with
//! `basic.nack`, which preserves the order and does not count toward a delivery limit.

mod lock;
mod page;
mod spool;

use crate::{
    Tool, ToolError, UnsafeQueueReason,
    checks::{self, QueueBehavior},
    connection::ScopedAdmin,
};
use page::{Page, PageIndex};
use rabbitkit_sync::{
    Admin, AdminError, AdminErrorKind, BatchedDelivery, DeliveryBatch, DeliveryTag,
};
use spool::{Shortfall, Spool};
use std::{mem, thread, time::Duration};

/// The first page is small, because the message size is not known yet.
const FIRST_PAGE_SIZE: usize = 32;
const MAX_PAGE_SIZE: usize = 2048;
const TARGET_PAGE_BYTES: usize = 16 << 20;
/// amiquip keeps about 0.4 kB for each delivery of a page until the whole page is settled.
const UNACKED_SOFT_LIMIT: usize = 1 << 17;
/// Half of RabbitMQ's default `channel_max`.
const PAGE_COUNT_SOFT_LIMIT: usize = 1024;
/// How long the consumers of a killed process may remain in the queue's consumer count.
const CONSUMER_REMOVAL_DELAY: Duration = Duration::from_millis(300);
/// How long requeued messages may take to appear in the queue's ready count.
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(10);
/// Replaces [`REQUEUE_TIMEOUT`] after one page has timed out, or if other consumers distort the count.
const SHORT_REQUEUE_TIMEOUT: Duration = Duration::from_secs(1);

/// [`Admin::consume_batch`] or [`Admin::get_batch`].
type FetchBatch = fn(&Admin, &str, u16) -> Result<DeliveryBatch, AdminError>;

pub(crate) struct Reader<'a> {
    tool: &'a Tool,
    queue: &'a str,
    pub behavior: QueueBehavior,
    /// The number of ready messages at the start.
    pub depth: u64,
    /// The number of other consumers at the start.
    pub consumer_count: u32,
    remaining_count: usize,
    page_size: usize,
    /// The pages in delivery order. A settled page is removed at the next fetch.
    pages: Vec<Page>,
    next_page_index: PageIndex,
    /// The delivery that [`verify_empty`](Self::verify_empty) found, which is the next page.
    probed_deliveries: Vec<BatchedDelivery>,
    /// Whether the last delivery was a redelivery, so that more requeued messages may follow.
    is_last_redelivered: bool,
    spool: Spool,
    admin: ScopedAdmin,
}

impl<'a> Reader<'a> {
    /// Locks `queue`, and determines its depth and whether requeueing its messages is safe.
    pub fn open(tool: &'a Tool, queue: &'a str) -> Result<Self, ToolError> {
        let admin = tool.connect_admin()?;
        admin.require_queue(queue)?;
        lock::acquire_lock(&admin, queue)?;
        let mut behavior = checks::check_queue(tool, &admin, queue)?;
        let mut depth = admin.query_depth(queue)?;
        if depth.consumer_count > 0 {
            thread::sleep(CONSUMER_REMOVAL_DELAY);
            depth = admin.query_depth(queue)?;
        }
        if depth.consumer_count > 0 {
            let reason = UnsafeQueueReason::Consumers(depth.consumer_count);
            behavior.unsafe_reason.get_or_insert(reason);
        }
        Ok(Self {
            tool,
            queue,
            spool: Spool::new(!behavior.requeues_in_place)?,
            behavior,
            depth: depth.ready_count.into(),
            consumer_count: depth.consumer_count,
            remaining_count: depth.ready_count as usize,
            page_size: FIRST_PAGE_SIZE,
            pages: Vec::new(),
            next_page_index: 0,
            probed_deliveries: Vec::new(),
            is_last_redelivered: false,
            admin,
        })
    }

    /// Checks a depth of 0 with `basic.get`, because a quorum queue without a leader reports 0
    /// immediately. Updates `depth` if there is a message.
    pub fn verify_empty(&mut self) -> Result<(), ToolError> {
        if self.depth > 0 || !self.behavior.can_verify_empty_with_get {
            return Ok(());
        }
        self.probed_deliveries = self.fetch_page_with(Admin::get_batch, 1)?;
        if let Some(delivery) = self.probed_deliveries.first() {
            let ready_count = self.admin.query_depth(self.queue)?.ready_count;
            self.remaining_count = ready_count as usize;
            self.depth = u64::from(ready_count) + 1;
            self.is_last_redelivered = delivery.message.redelivered();
        }
        Ok(())
    }

    /// Returns up to `max_count` deliveries, or none at the end. The caller must pass each one to
    /// [`retain`](Self::retain) or [`ack`](Self::ack).
    pub fn next_page(&mut self, max_count: usize) -> Result<Vec<BatchedDelivery>, ToolError> {
        if max_count > 0 && !self.probed_deliveries.is_empty() {
            return Ok(mem::take(&mut self.probed_deliveries));
        }
        let count = max_count.min(self.page_size).min(self.remaining_count);
        if count == 0 {
            return Ok(Vec::new());
        }
        let deliveries = self.fetch_page(count)?;
        if self.pages.last().is_some_and(|page| page.batch.is_queue_drained()) {
            self.remaining_count = 0;
        } else {
            self.remaining_count -= deliveries.len();
        }
        let messages = deliveries.iter().map(|delivery| &delivery.message);
        let sizes =
            messages.map(|message| message.body().len() + message.encoded_properties().len());
        let max_message_size = sizes.max().unwrap_or(1).max(1);
        self.page_size =
            (TARGET_PAGE_BYTES / max_message_size).clamp(1, MAX_PAGE_SIZE.min(8 * self.page_size));
        self.is_last_redelivered = deliveries.last().is_some_and(|last| last.message.redelivered());
        self.tool.report_progress(self.depth - self.remaining_count as u64, Some(self.depth));
        Ok(deliveries)
    }

    /// Reads one more message than the initial depth, unless the last page drained the queue. Call
    /// it at most once for each delivery of that page.
    pub fn increment_remaining_count(&mut self) {
        if !self.pages.last().is_some_and(|page| page.batch.is_queue_drained()) {
            self.remaining_count += 1;
        }
    }

    /// Returns whether more unacked messages would take too much memory or too many channels.
    pub fn is_over_unacked_limit(&self) -> bool {
        self.pages.len() > PAGE_COUNT_SOFT_LIMIT
            || self.pages.iter().map(|page| page.delivery_count).sum::<usize>() > UNACKED_SOFT_LIMIT
    }

    /// Leaves `delivery` unacked, so that [`finish`](Self::finish) requeues it.
    pub fn retain(&mut self, delivery: &BatchedDelivery) -> Result<(), ToolError> {
        let Some(page) = self.find_page(delivery.tag) else { return Ok(()) };
        page.retain(delivery);
        let page_index = page.index;
        Ok(self.spool.append(page_index, &delivery.message)?)
    }

    pub fn retain_all(&mut self, deliveries: &[BatchedDelivery]) -> Result<(), ToolError> {
        deliveries.iter().try_for_each(|delivery| self.retain(delivery))
    }

    /// Acks `delivery` at the next flush.
    pub fn ack(&mut self, delivery: &BatchedDelivery) {
        if let Some(page) = self.find_page(delivery.tag) {
            page.ack(delivery.tag);
        }
    }

    /// Sends the buffered acks of every page. Fails if the channel of any page has closed.
    pub fn flush(&mut self) -> Result<(), ToolError> {
        let mut result = Ok(());
        for page in &mut self.pages {
            result = result.and(page.batch.flush());
        }
        Ok(result?)
    }

    /// Requeues the unacked messages, and restores from the spool those that the queue drops.
    pub fn finish(mut self) -> Result<(), ToolError> {
        let prepare_result = self.flush().and(self.prepare_requeue());
        let mut shortfalls = Vec::new();
        let mut requeue_result = Ok(());
        while !self.pages.is_empty() && requeue_result.is_ok() {
            let page = self.pages.remove(0);
            let page_index = page.index;
            let may_be_intentional = self.behavior.may_remove_messages || page.has_expiration;
            match self.requeue_page(page, !shortfalls.is_empty()) {
                Ok(0) => {}
                Ok(missing_count) => {
                    shortfalls.push(Shortfall { page_index, missing_count, may_be_intentional });
                }
                Err(error) => requeue_result = Err(error),
            }
        }
        // The messages that earlier pages lost are restored even if a later page failed.
        let restore_result = self.spool.restore(self.tool, self.queue, &shortfalls);
        restore_result.and(requeue_result).and(prepare_result)
    }

    fn find_page(&mut self, tag: DeliveryTag) -> Option<&mut Page> {
        self.pages.iter_mut().rfind(|page| page.contains(tag))
    }

    fn fetch_page(&mut self, count: usize) -> Result<Vec<BatchedDelivery>, ToolError> {
        // Cancelling its last consumer would delete an auto-delete queue.
        if self.behavior.auto_delete {
            self.fetch_page_with(Admin::get_batch, count)
        } else {
            self.fetch_page_with(Admin::consume_batch, count)
        }
    }

    fn fetch_page_with(
        &mut self,
        fetch_batch: FetchBatch,
        count: usize,
    ) -> Result<Vec<BatchedDelivery>, ToolError> {
        // `flush` fails after a connection loss. Otherwise the fetch would reconnect without the lock.
        self.flush()?;
        self.pages.retain(|page| !page.is_settled());
        let max_count = u16::try_from(count).unwrap_or(u16::MAX);
        let result = fetch_batch(&self.admin, self.queue, max_count);
        let mut batch = result.map_err(|error| self.convert_fetch_error(error))?;
        let deliveries = batch.take_deliveries();
        let fetch_error = batch.fetch_error().cloned();
        self.pages.push(Page::new(self.next_page_index, batch, &deliveries));
        self.next_page_index += 1;
        if let Some(error) = fetch_error {
            self.retain_all(&deliveries)?;
            return Err(self.convert_fetch_error(error));
        }
        Ok(deliveries)
    }

    /// Attributes a timeout to the queue's other consumers, such as a single active consumer.
    fn convert_fetch_error(&self, error: AdminError) -> ToolError {
        match (&error.kind, &self.behavior.unsafe_reason) {
            (AdminErrorKind::TimedOut(_), Some(reason @ UnsafeQueueReason::Consumers(_))) => {
                reason.clone().into_error(self.queue)
            }
            _ => error.into(),
        }
    }

    /// Fetches the further messages that must be unacked before the channels close.
    fn prepare_requeue(&mut self) -> Result<(), ToolError> {
        let probed_deliveries = mem::take(&mut self.probed_deliveries);
        self.retain_all(&probed_deliveries)?;
        if self.behavior.requeues_in_place || self.pages.iter().all(Page::is_settled) {
            return Ok(());
        }
        // A quorum queue puts requeued messages behind those that were requeued earlier.
        while self.behavior.unsafe_reason.is_none()
            && self.is_last_redelivered
            && self.remaining_count > 0
        {
            let deliveries = self.next_page(usize::MAX)?;
            self.retain_all(&deliveries)?;
        }
        // A channel buffers a burst of acks until the quorum queue has caught up, and discards them
        // if it closes first. The queue responds to a consume and a cancel only after those acks.
        if self.pages.iter().any(Page::has_single_acks) {
            let deliveries = self.fetch_page(1)?;
            self.retain_all(&deliveries)?;
        }
        Ok(())
    }

    /// Requeues the unacked messages of `page`, and returns how many of them are missing from the
    /// queue afterwards.
    fn requeue_page(&self, mut page: Page, has_shortfall: bool) -> Result<usize, ToolError> {
        page.batch.flush()?;
        if self.behavior.requeues_in_place || page.is_settled() {
            page.batch.close()?;
            return Ok(0);
        }
        let unsettled_count = page.batch.unsettled_count() as u32;
        let initial_count = self.admin.query_depth(self.queue)?.ready_count;
        let expected_count = initial_count.saturating_add(unsettled_count);
        let has_consumers =
            matches!(self.behavior.unsafe_reason, Some(UnsafeQueueReason::Consumers(_)));
        let timeout =
            if has_shortfall || has_consumers { SHORT_REQUEUE_TIMEOUT } else { REQUEUE_TIMEOUT };
        // The queue processes a requeue after the channel does, and pages must stay in order.
        let wait_for_requeue =
            || self.admin.wait_for_ready_count(self.queue, expected_count, timeout);
        let mut depth = if self.behavior.requeues_with_nack {
            page.batch.requeue_unsettled();
            page.batch.flush()?;
            let depth = wait_for_requeue()?;
            page.batch.close()?;
            depth
        } else {
            page.batch.close()?;
            wait_for_requeue()?
        };
        if depth.ready_count < expected_count {
            depth = self.admin.query_depth(self.queue)?;
        }
        // A cancelled consumer is still counted while it has unacked messages.
        let own_consumer_count = self.pages.iter().filter(|page| !page.is_settled()).count();
        if has_consumers || depth.consumer_count as usize > own_consumer_count {
            return Ok(0);
        }
        Ok(expected_count.saturating_sub(depth.ready_count).min(unsettled_count) as usize)
    }
}
