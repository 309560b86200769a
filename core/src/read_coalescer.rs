//! Chooses a socket's `SO_RCVLOWAT`: how many bytes the kernel buffers before it wakes the reader.
//!
//! RabbitMQ writes a backlog a few messages at a time, and waking for each write costs more than
//! processing the messages. Sparse deliveries and RPC requests are read without delay.

use std::time::{Duration, Instant};

/// The longest time for which the socket may withhold bytes from its reader.
pub const MAX_READ_DELAY: Duration = Duration::from_millis(1);
/// The low-water mark of a socket that wakes its reader for every byte.
pub const DEFAULT_LOW_WATER_MARK: usize = 1;
/// How long deliveries are sampled for each decision.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(8);
/// A mean interarrival time up to this value indicates a backlog.
const BACKLOG_INTERARRIVAL: Duration = Duration::from_micros(50);
/// How long coalescing stays off after batches failed to fill, which indicates that the publishers
/// were waiting for this consumer.
const COOLDOWN: Duration = Duration::from_secs(1);
/// A batch is the prefetch divided by this value, so that the broker can always fill it.
const PREFETCH_DIVISOR: usize = 4;
const MIN_BATCH_COUNT: usize = 16;
const MAX_BATCH_COUNT: usize = 64;
const MAX_BATCH_BYTES: usize = 64 << 10;
/// The approximate bytes that a delivery's three frames add to its properties and body.
const FRAMING_OVERHEAD: usize = 90;

/// Chooses the low-water mark of one socket from its prefetch values and its delivery rate.
///
/// Apply the mark only on Linux, where a non-blocking read may return fewer bytes than the mark.
#[derive(Debug, Default)]
pub struct ReadCoalescer {
    /// Indexed by channel number.
    prefetches: Vec<u16>,
    sample: Sample,
    /// The batch that the socket waits for, while coalescing is on.
    batch: Option<ReadBatch>,
    /// When the driver's timer forces the next read.
    read_deadline: Option<Instant>,
    cooldown_end: Option<Instant>,
}

#[derive(Debug, Default)]
struct Sample {
    start_time: Option<Instant>,
    message_count: usize,
    byte_count: usize,
    /// The largest batch that every sampled message allows.
    max_batch_count: Option<usize>,
    /// The messages read since the socket last returned `WouldBlock`.
    burst_count: usize,
    max_burst_count: usize,
}

#[derive(Clone, Copy, Debug)]
struct ReadBatch {
    message_count: usize,
    byte_count: usize,
    /// Whether a batch has filled since coalescing was turned on.
    has_filled: bool,
}

impl ReadCoalescer {
    /// Records the `basic.qos` of channel number `channel`.
    pub fn set_prefetch(&mut self, channel: u16, prefetch: u16) {
        let index = usize::from(channel);
        self.prefetches.resize(self.prefetches.len().max(index + 1), 0);
        self.prefetches[index] = prefetch;
    }

    /// Records a delivery whose properties and body total `size` bytes.
    pub fn record_delivery(&mut self, channel: u16, size: usize, is_request: bool) {
        let prefetch = self.prefetches.get(usize::from(channel)).filter(|_| !is_request);
        let limit = prefetch.map_or(0, |prefetch| usize::from(*prefetch) / PREFETCH_DIVISOR);
        let sample = &mut self.sample;
        sample.max_batch_count = Some(sample.max_batch_count.unwrap_or(MAX_BATCH_COUNT).min(limit));
        sample.message_count += 1;
        sample.byte_count += size;
        sample.burst_count += 1;
    }

    /// Call after `read` returns `WouldBlock`. Returns the `SO_RCVLOWAT` to set, in bytes, if any.
    ///
    /// After setting a mark above [`DEFAULT_LOW_WATER_MARK`], read again within
    /// [`MAX_READ_DELAY`], whether or not the socket is readable.
    pub fn handle_would_block(&mut self, now: Instant) -> Option<usize> {
        let sample = &mut self.sample;
        sample.max_burst_count = sample.max_burst_count.max(sample.burst_count);
        sample.burst_count = 0;
        if self.read_deadline.is_some_and(|deadline| now < deadline) {
            return None;
        }
        let previous_batch = self.batch;
        let elapsed = now - *sample.start_time.get_or_insert(now);
        if elapsed >= SAMPLE_INTERVAL {
            self.batch = self.choose_batch(elapsed, now);
            self.sample = Sample { start_time: Some(now), ..Sample::default() };
            if previous_batch.is_some_and(|batch| !batch.has_filled) && self.batch.is_none() {
                self.cooldown_end = Some(now + COOLDOWN);
            }
        }
        self.read_deadline = self.batch.map(|_| now + MAX_READ_DELAY);
        match self.batch {
            Some(batch) => Some(batch.byte_count),
            None => previous_batch.map(|_| DEFAULT_LOW_WATER_MARK),
        }
    }

    fn choose_batch(&self, elapsed: Duration, now: Instant) -> Option<ReadBatch> {
        let sample = &self.sample;
        let limit = sample.max_batch_count.filter(|count| *count >= MIN_BATCH_COUNT)?;
        let message_size = sample.byte_count / sample.message_count + FRAMING_OVERHEAD;
        let message_count = limit.min(MAX_BATCH_BYTES / message_size).max(1);
        let is_backlog =
            elapsed.as_nanos() <= BACKLOG_INTERARRIVAL.as_nanos() * sample.message_count as u128;
        let is_beneficial = match self.batch {
            // Three quarters suffice, because partial messages and TLS records count toward a mark.
            Some(batch) => 4 * sample.max_burst_count >= 3 * batch.message_count,
            None => self.cooldown_end.is_none_or(|end| end <= now),
        };
        (is_backlog && is_beneficial).then_some(ReadBatch {
            message_count,
            byte_count: (message_count * message_size).min(MAX_BATCH_BYTES),
            has_filled: self.batch.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    struct Simulation {
        coalescer: ReadCoalescer,
        now: Instant,
        mark: usize,
    }

    impl Simulation {
        #[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
        fn new(prefetch: u16) -> Self {
            let mut coalescer = ReadCoalescer::default();
            let now = Instant::now();
            coalescer.set_prefetch(1, prefetch);
            assert_eq!(coalescer.handle_would_block(now), None);
            Self { coalescer, now, mark: 1 }
        }

        /// Reads `count` deliveries each millisecond. Returns the milliseconds with a raised mark.
        fn run(&mut self, millis: usize, count: usize, size: usize, is_request: bool) -> usize {
            let mut raised_millis = 0;
            for _ in 0..millis {
                for _ in 0..count {
                    self.coalescer.record_delivery(1, size, is_request);
                }
                self.now += MAX_READ_DELAY;
                let mark = self.coalescer.handle_would_block(self.now);
                assert!(mark.is_some() || self.mark == 1, "the mark is raised without a timer");
                self.mark = mark.unwrap_or(self.mark);
                raised_millis += usize::from(self.mark > 1);
            }
            raised_millis
        }
    }

    #[test]
    fn backlog_batch_is_a_quarter_of_the_prefetch_within_limits() {
        let marks = [(32, 10), (64, 10), (1024, 10), (1024, 10_000)].map(|(prefetch, size)| {
            let mut simulation = Simulation::new(prefetch);
            simulation.run(100, 80, size, false);
            simulation.mark
        });
        assert_eq!(marks, [1, 1_600, 6_400, 60_540]);
    }

    #[test]
    fn rpc_requests_and_sparse_deliveries_are_not_delayed() {
        assert_eq!(Simulation::new(1024).run(100, 80, 300, true), 0);
        assert_eq!(Simulation::new(1024).run(100, 19, 300, false), 0);
    }

    #[test]
    fn batches_that_never_fill_delay_reads_under_one_percent_of_the_time() {
        assert!((1..100).contains(&Simulation::new(1024).run(10_000, 30, 300, false)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn mark_stays_within_the_prefetch_and_resets_when_idle(
            prefetch in 0..2000_u16,
            phases in prop::collection::vec((1..30_usize, 0..200_usize, 0..3000_usize), 1..8),
        ) {
            let mut simulation = Simulation::new(prefetch);
            for (millis, count, size) in phases {
                simulation.run(millis, count, size, false);
                let prefetch_bytes = usize::from(prefetch) * (3000 + FRAMING_OVERHEAD);
                let max_mark = (prefetch_bytes / PREFETCH_DIVISOR).clamp(1, MAX_BATCH_BYTES);
                prop_assert!(simulation.mark <= max_mark);
            }
            simulation.run(16, 0, 0, false);
            prop_assert_eq!(simulation.mark, 1);
        }
    }
}
