//! The parent process's side of a run: prepares the queues, spawns the contender and verifies the
//! queue depths.

use crate::{
    broker::BenchBroker,
    contenders::{Contender, Job},
    report::ContenderSamples,
    run::Sample,
    workload::{DELAY_QUEUE, Feature, QueueType, RELAY_QUEUE, Workload},
};
use amiquip::{AmqpValue, Channel, QueueDeclareOptions};
use anyhow::{Context, Result, ensure};
use rabbitkit_bench::connect_amiquip;
use rabbitkit_testkit::live::wait_until;
use std::{
    env,
    process::{Command, Stdio},
};

/// The environment variable that passes the workload to a contender's process, as JSON.
pub const WORKLOAD_VARIABLE: &str = "BENCH_WORKLOAD";

/// Runs each contender once per round, and reverses their order every round.
pub fn run_rounds(
    contenders: &[&'static Contender],
    workload: &Workload,
    round_count: u16,
) -> Result<Vec<ContenderSamples>> {
    let broker = BenchBroker::new(workload.link)?;
    let mut results: Vec<ContenderSamples> =
        contenders.iter().map(|contender| (*contender, Vec::new())).collect();
    for round in 1..=round_count {
        let mut run_order: Vec<_> = results.iter_mut().collect();
        if round % 2 == 0 {
            run_order.reverse();
        }
        for (contender, samples) in run_order {
            let id = contender.id();
            let sample = measure_run(contender, workload, &broker)
                .with_context(|| format!("{id} failed"))?;
            eprintln!("round {round}/{round_count}  {id}: {:.0} msg/s", sample.per_second);
            samples.push(sample);
        }
    }
    Ok(results)
}

/// Runs `contender` once on new queues, and verifies their final depths.
fn measure_run(contender: &Contender, workload: &Workload, broker: &BenchBroker) -> Result<Sample> {
    let environment = broker.create_environment();
    let job = contender.job;
    let mut connection = connect_amiquip(&environment.namespace.url())?;
    let channel = connection.open_channel(None)?;
    for (queue, _) in workload.queues() {
        declare_queue(&channel, &queue, workload)?;
    }
    if let Some(target) = get_target_queue(job) {
        declare_queue(&channel, target, workload)?;
    }
    // A stream retains consumed messages, and reports its depth several seconds late.
    let counted_queues = || workload.queues().filter(|_| workload.queue_type != QueueType::Stream);

    if matches!(job, Job::Consume | Job::Relay | Job::Retry) {
        // Only rabbitkit's publisher adds ids and signatures, and only its consumers decompress.
        let is_rabbitkit = contender.name.starts_with("rabbitkit");
        let publisher_id = match workload.feature {
            Some(Feature::Dedup | Feature::Signing) => "publish/rabbitkit-sync-all",
            Some(Feature::Gzip | Feature::Zstd) if is_rabbitkit => "publish/rabbitkit-sync-all",
            _ => "publish/amiquip-pipelined",
        };
        run_child(publisher_id, &environment.namespace.url(), workload)
            .context("cannot fill the queue")?;
        for (queue, message_count) in counted_queues() {
            wait_for_depth(&channel, &queue, message_count);
        }
    }
    let sample = run_child(&contender.id(), &environment.url, workload)?;
    for (queue, message_count) in counted_queues() {
        wait_for_depth(&channel, &queue, if job == Job::Publish { message_count } else { 0 });
        wait_for_depth(&channel, &format!("{queue}.dlq"), 0);
    }
    if let Some(target) = get_target_queue(job) {
        wait_for_depth(&channel, target, workload.messages);
    }

    channel.close()?;
    connection.close()?;
    Ok(sample)
}

/// Returns the queue that `job` forwards its messages to, if any.
fn get_target_queue(job: Job) -> Option<&'static str> {
    match job {
        Job::Relay => Some(RELAY_QUEUE),
        Job::Retry => Some(DELAY_QUEUE),
        _ => None,
    }
}

/// Uses the same queue arguments as rabbitkit, so that its redeclaration is equivalent.
fn declare_queue(channel: &Channel, name: &str, workload: &Workload) -> Result<()> {
    let queue_type = workload.queue_type;
    let text = |text: &str| AmqpValue::LongString(text.into());
    let declare_durable = |name: &str, arguments: &[(&str, AmqpValue)]| {
        let arguments = arguments.iter().map(|(key, value)| (key.to_string(), value.clone()));
        let options = QueueDeclareOptions {
            durable: true,
            arguments: arguments.collect(),
            ..Default::default()
        };
        channel.queue_declare(name, options).map(drop)
    };
    let mut arguments = vec![("x-queue-type", text(queue_type.name()))];
    if queue_type == QueueType::Stream {
        return Ok(declare_durable(name, &arguments)?);
    }
    let dead_letter_target = match name.split_once(".retry.") {
        Some((queue, _)) => {
            arguments.push(("x-message-ttl", AmqpValue::LongLongInt(3_600_000)));
            queue.into()
        }
        None => {
            let dead_letter_target = format!("{name}.dlq");
            declare_durable(&dead_letter_target, &arguments)?;
            dead_letter_target
        }
    };
    arguments.push(("x-dead-letter-exchange", text("")));
    arguments.push(("x-dead-letter-routing-key", text(&dead_letter_target)));
    if workload.feature == Some(Feature::SingleActive) {
        arguments.push(("x-single-active-consumer", AmqpValue::Boolean(true)));
    }
    if queue_type == QueueType::Quorum {
        arguments.push(("x-dead-letter-strategy", text("at-least-once")));
        arguments.push(("x-overflow", text("reject-publish")));
    }
    Ok(declare_durable(name, &arguments)?)
}

/// Also waits for a consumer count of 0, because the depth excludes unacked messages until their
/// consumer is gone.
fn wait_for_depth(channel: &Channel, name: &str, expected_depth: u64) {
    wait_until(&format!("{name} has {expected_depth} messages and no consumer"), || {
        let queue = channel.queue_declare_passive(name).map_err(|error| error.to_string())?;
        let depth = queue.declared_message_count().map(u64::from);
        match (depth, queue.declared_consumer_count()) {
            actual if actual == (Some(expected_depth), Some(0)) => Ok(()),
            actual => Err(format!("{actual:?}")),
        }
    });
}

fn run_child(id: &str, url: &str, workload: &Workload) -> Result<Sample> {
    let output = Command::new(env::current_exe()?)
        .args(["--child", id])
        .env("AMQP_URL", url)
        .env(WORKLOAD_VARIABLE, serde_json::to_string(workload)?)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the process for {id} failed with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
