//! One pass over a queue, which replays, deletes or visits the selected messages and keeps the
//! others. One page is published on a background thread while the next is fetched.

mod selector;

use crate::{
    Edit, Replay, ReplayReport, Selection, SelectionReport, Tool, ToolError,
    connection::ScopedPublisher, error::is_connection_failure, reader::Reader, republish,
};
use rabbitkit_sync::{BatchedDelivery, DeadLetter, Outgoing, PublishError, Publisher};
use selector::{SelectedMessage, Selector};
use std::{
    io, iter, mem,
    ops::ControlFlow,
    panic,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The longest sleep between checks for an interruption, and the maximum lag that the rate limiter
/// recovers with a burst.
const MAX_SLEEP: Duration = Duration::from_millis(50);

/// A quorum queue interleaves high and normal priority two to one. After more consecutive copies
/// than this, no unread message is left behind them.
const MAX_CONSECUTIVE_COPY_COUNT: u32 = 2;

/// What a pass does with each selected message.
pub(crate) enum Action<'a> {
    /// Replays it, after applying the edit if there is one.
    Replay(Option<&'a Edit>),
    Delete,
    /// Passes it to the callback with its position, and keeps it in the queue.
    Visit(&'a mut dyn FnMut(u64, DeadLetter) -> io::Result<ControlFlow<()>>),
}

/// A delivery that is acked once its republished message is confirmed.
struct PendingRepublish {
    delivery: BatchedDelivery,
    /// The target queue of a replay. `None` if the message moves to the back of its own queue.
    target: Option<(String, SelectedMessage)>,
}

/// A running `publish_all` call, with one entry in `republishes` for each of its results.
struct PublishJob {
    republishes: Vec<PendingRepublish>,
    thread: JoinHandle<Vec<Result<(), PublishError>>>,
}

struct PassResult {
    report: ReplayReport,
    completed: Selection,
    not_found: Selection,
}

pub(crate) struct Pass<'a> {
    tool: &'a Tool,
    queue: &'a str,
    options: &'a Replay,
    action: Action<'a>,
    selector: Selector<'a>,
    /// Marks the copies that this pass publishes to the back of the queue.
    id: String,
    reader: Reader<'a>,
    publisher: ScopedPublisher,
    /// The messages of the next job.
    unsent_messages: Vec<(PendingRepublish, Outgoing)>,
    job: Option<PublishJob>,
    report: ReplayReport,
    completed: Selection,
    /// The error of an [`Action::Visit`] callback. The pass continues, to preserve the order.
    visit_error: Option<io::Error>,
    /// The position of the last message read, counted from 1.
    position: u64,
    consecutive_copy_count: u32,
    /// When the rate limit allows the next message.
    next_publish_at: Instant,
    is_over_unacked_limit: bool,
    /// Once one message has moved to the back, all must, to preserve their order.
    is_moving_to_back: bool,
    /// Whether a connection has failed, so that further publishes would time out or stay unacked.
    has_connection_failed: bool,
}

impl<'a> Pass<'a> {
    pub fn open(
        tool: &'a Tool,
        queue: &'a str,
        options: &'a Replay,
        action: Action<'a>,
    ) -> Result<Self, ToolError> {
        Self::with_reader(tool, queue, options, action, Reader::open(tool, queue)?)
    }

    pub fn with_reader(
        tool: &'a Tool,
        queue: &'a str,
        options: &'a Replay,
        action: Action<'a>,
        mut reader: Reader<'a>,
    ) -> Result<Self, ToolError> {
        let publisher = tool.connect_publisher()?;
        reader.verify_empty()?;
        Ok(Self {
            tool,
            queue,
            options,
            action,
            selector: Selector::new(options),
            id: format!("{:016x}", fastrand::u64(..)),
            report: ReplayReport { depth: reader.depth, ..ReplayReport::default() },
            reader,
            publisher,
            unsent_messages: Vec::new(),
            job: None,
            completed: Selection::new(),
            visit_error: None,
            position: 0,
            consecutive_copy_count: 0,
            next_publish_at: Instant::now(),
            is_over_unacked_limit: false,
            is_moving_to_back: false,
            has_connection_failed: false,
        })
    }

    /// Acts on the messages that match the filter of `options`.
    pub fn run(self) -> ReplayReport {
        self.execute().report
    }

    /// Acts only on the messages in `selection`.
    pub fn run_on_selection(mut self, selection: &Selection) -> SelectionReport {
        self.selector.restrict_to(selection.clone());
        let PassResult { report, completed, not_found } = self.execute();
        let ReplayReport { targets, failures, moved_to_back, stopped, .. } = report;
        SelectionReport { completed, not_found, failures, targets, moved_to_back, stopped }
    }

    fn execute(mut self) -> PassResult {
        self.process_pages();
        self.drain_publishes();
        let Self { reader, mut report, selector, completed, visit_error, .. } = self;
        if let Err(error) = reader.finish()
            && (error.is_message_loss() || report.stopped.is_none())
        {
            report.stopped = Some(error);
        }
        report.stopped = report.stopped.or(visit_error.map(ToolError::from));
        let not_found =
            if report.stopped.is_none() { selector.into_not_found() } else { Selection::new() };
        PassResult { report, completed, not_found }
    }

    fn process_pages(&mut self) {
        while self.report.stopped.is_none() {
            let fetch_limit = self.get_fetch_limit();
            if fetch_limit > 0
                && let Err(error) = self.tool.check_interrupted()
            {
                return self.stop(error);
            }
            let deliveries = match self.reader.next_page(fetch_limit) {
                Ok(deliveries) if deliveries.is_empty() => return,
                Ok(deliveries) => deliveries,
                Err(error) => return self.stop(error),
            };
            self.is_over_unacked_limit |= self.reader.is_over_unacked_limit();
            for delivery in deliveries {
                self.process_delivery(delivery);
            }
            self.finish_job();
            self.start_job();
        }
    }

    /// Returns the maximum size of the next page. Without a filter that is the number of messages
    /// that remain of `limit`, and at most `2 * rate`.
    fn get_fetch_limit(&self) -> usize {
        if self.selector.is_finished() {
            return if self.is_moving_to_back { usize::MAX } else { 0 };
        }
        let rate_limit_count = self.options.rate.map_or(u64::MAX, |rate| 2 * u64::from(rate.get()));
        let count = self.selector.get_unconditional_count();
        count.and_then(|count| count.min(rate_limit_count).try_into().ok()).unwrap_or(usize::MAX)
    }

    fn process_delivery(&mut self, delivery: BatchedDelivery) {
        if self.is_moving_to_back && republish::is_copy_from_pass(&delivery.message, &self.id) {
            return self.skip_copy(delivery);
        }
        self.consecutive_copy_count = 0;
        self.position += 1;
        let dead_letter = DeadLetter::read(delivery.message.clone());
        let Some(selected) =
            self.selector.select(&dead_letter).filter(|_| self.wait_for_rate_limit())
        else {
            return self.keep_in_queue(delivery);
        };
        match &mut self.action {
            Action::Replay(edit) => {
                let edit = *edit;
                self.enqueue_replay(delivery, &dead_letter, selected, edit);
            }
            Action::Delete => {
                self.reader.ack(&delivery);
                self.completed.extend(selected.fingerprint);
            }
            Action::Visit(visit) => {
                let result = visit(self.position, dead_letter);
                if !matches!(result, Ok(ControlFlow::Continue(()))) {
                    self.selector.finish();
                    self.visit_error = result.err();
                }
                self.keep_in_queue(delivery);
            }
        }
    }

    /// Keeps a message that this pass has already moved to the back. With priorities, such a copy
    /// can overtake unread messages, so it does not count toward the initial depth.
    fn skip_copy(&mut self, delivery: BatchedDelivery) {
        self.consecutive_copy_count += 1;
        if self.consecutive_copy_count <= MAX_CONSECUTIVE_COPY_COUNT {
            self.reader.increment_remaining_count();
        }
        self.keep_in_queue(delivery);
    }

    fn enqueue_replay(
        &mut self,
        delivery: BatchedDelivery,
        dead_letter: &DeadLetter,
        selected: SelectedMessage,
        edit: Option<&Edit>,
    ) {
        let build_replay = || -> Result<_, String> {
            let target = self.options.resolve_target(dead_letter, self.queue)?;
            let message = match edit {
                Some(edit) => {
                    edit.build_replay(dead_letter, &target).map_err(|error| error.to_string())?
                }
                None => republish::build_replay(dead_letter, &target),
            };
            Ok((target, message))
        };
        match build_replay() {
            Ok((target, message)) => {
                let target = Some((target, selected));
                self.unsent_messages.push((PendingRepublish { delivery, target }, message));
            }
            Err(reason) => {
                self.report.record_failure(reason, 1);
                self.keep_in_queue(delivery);
            }
        }
    }

    /// Waits until the rate limit allows the next message. Returns `false` if the pass stopped.
    fn wait_for_rate_limit(&mut self) -> bool {
        loop {
            if let Err(error) = self.tool.check_interrupted() {
                self.stop(error);
            }
            if self.report.stopped.is_some() {
                return false;
            }
            let Some(rate) = self.options.rate else { return true };
            let now = Instant::now();
            if now >= self.next_publish_at {
                let lag = (now - self.next_publish_at).min(MAX_SLEEP);
                self.next_publish_at = now - lag + Duration::from_secs(1) / rate.get();
                return true;
            }
            self.drain_publishes();
            let delay = self.next_publish_at.saturating_duration_since(Instant::now());
            thread::sleep(delay.min(MAX_SLEEP));
        }
    }

    /// Keeps a message in the dead-letter queue: unacked until the end or, if requeueing is unsafe,
    /// by republishing it to the back.
    fn keep_in_queue(&mut self, delivery: BatchedDelivery) {
        let is_requeue_safe =
            self.reader.behavior.unsafe_reason.is_none() && !self.is_over_unacked_limit;
        if is_requeue_safe || self.has_connection_failed {
            return self.retain(&delivery);
        }
        self.is_moving_to_back = true;
        let dead_letter = DeadLetter::read(delivery.message.clone());
        let message = republish::build_copy(&dead_letter, self.queue, &self.id);
        self.unsent_messages.push((PendingRepublish { delivery, target: None }, message));
    }

    fn retain(&mut self, delivery: &BatchedDelivery) {
        if let Err(error) = self.reader.retain(delivery) {
            self.stop(error);
        }
    }

    /// Starts publishing the unsent messages, or retains them if that is impossible.
    fn start_job(&mut self) {
        let (republishes, messages): (Vec<_>, Vec<_>) =
            mem::take(&mut self.unsent_messages).into_iter().unzip();
        if !messages.is_empty() && !self.has_connection_failed {
            let publisher = Publisher::clone(&self.publisher);
            let builder = thread::Builder::new().name("rabbitkit-replay".into());
            match builder.spawn(move || publisher.publish_all(messages)) {
                Ok(thread) => {
                    self.job = Some(PublishJob { republishes, thread });
                    return;
                }
                Err(error) => self.stop(error.into()),
            }
        }
        for republish in &republishes {
            self.retain(&republish.delivery);
        }
    }

    /// Waits for the running job, at most `publish_timeout` per message, and acks its confirmed messages.
    fn finish_job(&mut self) {
        if let Some(PublishJob { republishes, thread }) = self.job.take() {
            let results = thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            for (republish, result) in iter::zip(republishes, results) {
                self.handle_publish_result(republish, result);
            }
        }
        if let Err(error) = self.reader.flush() {
            self.has_connection_failed = true;
            self.stop(error);
        }
    }

    /// Publishes until no message is unsent. A failed replay can add one that moves to the back.
    fn drain_publishes(&mut self) {
        self.finish_job();
        while !self.unsent_messages.is_empty() {
            self.start_job();
            self.finish_job();
        }
    }

    fn handle_publish_result(
        &mut self,
        republish: PendingRepublish,
        result: Result<(), PublishError>,
    ) {
        let PendingRepublish { delivery, target } = republish;
        let Err(error) = result else {
            match target {
                Some((target, selected)) => {
                    *self.report.targets.entry(target).or_default() += 1;
                    self.completed.extend(selected.fingerprint);
                }
                None => self.report.moved_to_back += 1,
            }
            return self.reader.ack(&delivery);
        };
        self.has_connection_failed |= is_connection_failure(&error);
        // If messages cannot move to the back, reading more would increment their delivery counts.
        if self.has_connection_failed || target.is_none() {
            self.stop(error.clone().into());
        }
        match (target, error) {
            (None, _) => return self.retain(&delivery),
            (Some((target, _)), PublishError::Unroutable(_)) => {
                self.report.record_missing_queue(&target, 1);
            }
            (Some(_), error) => self.report.record_failure(error, 1),
        }
        self.keep_in_queue(delivery);
    }

    /// Ends the pass after the current page. Only the first `error` is reported.
    fn stop(&mut self, error: ToolError) {
        self.report.stopped.get_or_insert(error);
    }
}
