//! The outbox measurements: drain a backlog, with or without writers, and then commit at a fixed rate.

use crate::{
    plan::{Contender, Workload},
    queue::{QueueObserver, compute_latencies, verify_key_order},
    relays::{self, Relay},
    run::{Run, Sample, run_task},
};
use anyhow::{Result, ensure};
use cpu_time::ProcessTime;
use rabbitkit_bench::read_peak_rss_megabytes;
use std::{
    process, thread,
    time::{Duration, Instant},
};

/// 200 messages a second.
pub const PACING_INTERVAL: Duration = Duration::from_millis(5);
/// The number of paced messages that are committed before the measured ones.
const WARMUP_COUNT: u64 = 40;

fn has_database(contender: Contender) -> bool {
    !matches!(contender, Contender::PublishAll | Contender::PublishAllSync | Contender::PublishEach)
}

pub fn prepare(run: &'static Run) -> Result<()> {
    if has_database(run.case.contender) { relays::open_relay(run)?.store_backlog() } else { Ok(()) }
}

pub fn measure(run: &'static Run) -> Result<Sample> {
    let observer = QueueObserver::connect(run)?;
    let sample = if has_database(run.case.contender) {
        measure_relay(run, &observer)?
    } else {
        measure_publisher(run, &observer)?
    };
    observer.close()?;
    Ok(sample)
}

fn measure_relay(run: &'static Run, observer: &QueueObserver) -> Result<Sample> {
    let Workload { backlog_count, written_count, paced_count, key_count, .. } = run.case.workload;
    let drained_count = backlog_count + written_count;
    let mut sample = Sample::default();
    let mut relay = relays::open_relay(run)?;

    let cpu_started_at = ProcessTime::now();
    let started_at = Instant::now();
    relay.start()?;
    if written_count > 0 {
        run_writers(run, &*relay)?;
        sample.commits_per_second = Some(written_count as f64 / started_at.elapsed().as_secs_f64());
    }
    if drained_count > 0 {
        observer.wait_for_depth(drained_count)?;
        sample.record_throughput(drained_count, started_at.elapsed(), cpu_started_at.elapsed());
    }

    let mut expected_depth = drained_count;
    if paced_count > 0 {
        let purged_count = observer.purge_queue()?;
        ensure!(
            purged_count == drained_count,
            "{purged_count} of {drained_count} messages arrived"
        );
        expected_depth = 0;
        let message_count = WARMUP_COUNT + paced_count;
        let (arrivals, commit_times) = observer
            .receive_orders(message_count, || commit_at_fixed_rate(&*relay, message_count))?;
        let mut latencies = compute_latencies(arrivals, &commit_times)?;
        sample.record_latencies(latencies.split_off(WARMUP_COUNT as usize));
    }

    // A confirmed message leaves the outbox slightly after it enters the queue.
    while relay.count_unsent()? > 0 {
        thread::sleep(Duration::from_millis(10));
    }
    relay.stop()?;
    observer.verify_depth(expected_depth)?;
    // The verification below buffers deliveries.
    sample.peak_megabytes = read_peak_rss_megabytes(process::id());
    if key_count > 0 {
        let (arrivals, ()) = observer.receive_orders(expected_depth, || Ok(()))?;
        verify_key_order(&arrivals, key_count)?;
    }
    Ok(sample)
}

/// Commits `written_count` messages as fast as `--writers` concurrent writers can.
fn run_writers(run: &Run, relay: &dyn Relay) -> Result<()> {
    let Workload { backlog_count, written_count, .. } = run.case.workload;
    let writer_count = run.sizes.writers;
    thread::scope(|scope| {
        let spawn_writer = |writer_index| {
            let ids = backlog_count + writer_index..backlog_count + written_count;
            let mut ids = ids.step_by(writer_count as usize);
            scope.spawn(move || ids.try_for_each(|id| relay.commit_order(id).map(drop)))
        };
        let writers: Vec<_> = (0..writer_count).map(spawn_writer).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })
}

/// Returns the time at which each commit started.
fn commit_at_fixed_rate(relay: &dyn Relay, message_count: u64) -> Result<Vec<Instant>> {
    let mut due_at = Instant::now();
    let commit_when_due = |id| {
        due_at += PACING_INTERVAL;
        thread::sleep(due_at.saturating_duration_since(Instant::now()));
        relay.commit_order(id)
    };
    (0..message_count).map(commit_when_due).collect()
}

/// Publishes the backlog from memory. The bodies are encoded in advance, as an outbox's are.
fn measure_publisher(run: &'static Run, observer: &QueueObserver) -> Result<Sample> {
    let message_count = run.case.workload.backlog_count;
    let messages: Vec<_> = (0..message_count).map(|id| run.build_message(id)).collect();
    let config = run.build_config()?;
    let publish: Box<dyn FnOnce() -> Result<()> + Send> = match run.case.contender {
        Contender::PublishAllSync => {
            let publisher = rabbitkit_sync::Publisher::connect(config)?;
            Box::new(move || {
                Ok(publisher.publish_all(messages).into_iter().collect::<Result<(), _>>()?)
            })
        }
        contender => {
            let publisher =
                run_task(async { Ok(rabbitkit_async::Publisher::connect(config).await?) })?;
            let publish = async move {
                if contender == Contender::PublishEach {
                    for message in messages {
                        publisher.send(message).await?;
                    }
                    return Ok(());
                }
                Ok(publisher.publish_all(messages).await.into_iter().collect::<Result<(), _>>()?)
            };
            Box::new(|| run_task(publish))
        }
    };

    let mut sample = Sample::default();
    let cpu_started_at = ProcessTime::now();
    let started_at = Instant::now();
    thread::scope(|scope| {
        let publishing = scope.spawn(publish);
        observer.wait_for_depth(message_count)?;
        sample.record_throughput(message_count, started_at.elapsed(), cpu_started_at.elapsed());
        publishing.join().expect("the publishing thread panicked")
    })?;
    observer.verify_depth(message_count)?;
    Ok(sample)
}
