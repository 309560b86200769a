//! Many workloads, with rabbitkit at its default settings against the equivalent raw loop.

use crate::{
    contenders::{
        Contender,
        Job::{self, Call, Consume, Publish, Relay, Retry},
    },
    filter_by_name, harness,
    report::{self, MEMORY, RATE},
    workload::{NetworkPath, Workload},
};
use anyhow::{Context, Result};
use clap::Parser;

/// A job, a description of the workload, and the command-line options that produce it.
type Row = (Job, &'static str, &'static str);

const BASE_ARGUMENTS: [&str; 3] = ["bench", "--messages", "50000"];

const ROWS: &[Row] = &[
    (Consume, "20,000 messages", "--messages 20000"),
    (Consume, "200,000 messages", "--messages 200000"),
    (Consume, "empty bodies", "--body-bytes 0"),
    (Consume, "16 KiB bodies", "--body-bytes 16384 --messages 10000"),
    (Consume, "1 MiB bodies", "--body-bytes 1048576 --messages 300"),
    (Consume, "1 MiB bodies, 1,200 of them", "--body-bytes 1048576 --messages 1200"),
    (Consume, "8 MiB bodies", "--body-bytes 8388608 --messages 40"),
    (Consume, "10 headers", "--headers 10"),
    (Consume, "100 headers", "--headers 100 --messages 5000"),
    (Consume, "classic queue", "--queue-type classic"),
    (Consume, "stream", "--queue-type stream"),
    (Consume, "existing queue", "--feature existing"),
    (Consume, "single active consumer", "--feature single-active"),
    (Consume, "20 routes", "--routes 20 --messages 100000"),
    (Consume, "200 routes", "--routes 200 --queue-type classic --messages 100000"),
    (Consume, "concurrency 8", "--concurrency 8"),
    (Consume, "concurrency 256", "--concurrency 256"),
    (Consume, "TLS", "--link tls"),
    (Consume, "5 ms of delay", "--link delayed"),
    (Consume, "batch handler", "--feature batch"),
    (Consume, "timeout", "--feature timeout"),
    (Consume, "rate limit", "--feature rate-limit"),
    (Consume, "circuit breaker", "--feature circuit-breaker"),
    (Consume, "deduplication", "--feature dedup"),
    (Consume, "signing", "--feature signing"),
    (Consume, "gzip, 2 KiB bodies", "--feature gzip --body-bytes 2048 --messages 30000"),
    (Consume, "zstd, 2 KiB bodies", "--feature zstd --body-bytes 2048 --messages 30000"),
    (Publish, "20,000 messages", "--messages 20000"),
    (Publish, "200,000 messages", "--messages 200000"),
    (Publish, "empty bodies", "--body-bytes 0"),
    (Publish, "16 KiB bodies", "--body-bytes 16384 --messages 10000"),
    (Publish, "1 MiB bodies", "--body-bytes 1048576 --messages 300"),
    (Publish, "8 MiB bodies", "--body-bytes 8388608 --messages 40"),
    (Publish, "10 headers", "--headers 10"),
    (Publish, "100 headers", "--headers 100 --messages 5000"),
    (Publish, "classic queue", "--queue-type classic"),
    (Publish, "stream", "--queue-type stream"),
    (Publish, "TLS", "--link tls"),
    (Publish, "5 ms of delay", "--link delayed"),
    (Publish, "signing", "--feature signing"),
    (Publish, "gzip, 2 KiB bodies", "--feature gzip --body-bytes 2048 --messages 30000"),
    (Publish, "zstd, 2 KiB bodies", "--feature zstd --body-bytes 2048 --messages 30000"),
    (Relay, "one at a time", "--messages 2000"),
    (Relay, "256 at a time", "--concurrency 256"),
    (Retry, "every message fails", "--messages 30000"),
    (Call, "one caller", "--messages 1500"),
    (Call, "64 callers", "--messages 20000 --concurrency 64"),
];

#[derive(Parser)]
#[command(args_override_self = true)]
struct Options {
    #[command(flatten)]
    workload: Workload,
}

fn format_label((job, description, _): &Row) -> String {
    format!("{job:?}, {description}")
}

/// Returns the names of the rabbitkit contender and its baseline, for sync and then for async.
fn get_comparison_pairs(job: Job, workload: &Workload) -> [[&'static str; 2]; 2] {
    let (rabbitkit, amiquip, lapin) = match job {
        Consume => {
            let rabbitkit = ["rabbitkit-sync-defaults", "rabbitkit-async-defaults"];
            (rabbitkit, "amiquip-batched", "lapin-batched")
        }
        Publish => {
            (["rabbitkit-sync-all", "rabbitkit-async-all"], "amiquip-pipelined", "lapin-overlapped")
        }
        _ => (["rabbitkit-sync", "rabbitkit-async"], "lapin", "lapin"),
    };
    [
        [rabbitkit[0], if workload.link == NetworkPath::Tls { lapin } else { amiquip }],
        [rabbitkit[1], lapin],
    ]
}

pub fn compare_workloads(filters: &[String], round_count: u16) -> Result<()> {
    let mut rows = Vec::new();
    for row @ (job, _, options) in filter_by_name(ROWS, format_label, filters)? {
        eprintln!("{}: {options}", format_label(row));
        let workload =
            Options::try_parse_from(BASE_ARGUMENTS.into_iter().chain(options.split(' ')))?.workload;
        let [sync_pair, async_pair] = get_comparison_pairs(*job, &workload);
        let mut names = vec![sync_pair[0], sync_pair[1], async_pair[1], async_pair[0]];
        names.dedup();
        let contenders = names.iter().map(|name| Contender::find(&job.id(name)));
        let results =
            harness::run_rounds(&contenders.collect::<Result<Vec<_>>>()?, &workload, round_count)?;
        let mut cells = Vec::new();
        for pair in [sync_pair, async_pair] {
            let [rabbitkit, baseline] =
                pair.map(|name| report::find_samples(&results, &job.id(name)));
            let (rabbitkit, baseline) =
                rabbitkit.zip(baseline).context("a contender has no samples")?;
            cells.extend([
                RATE.format_ratio(rabbitkit, baseline),
                RATE.format_median(rabbitkit),
                MEMORY.format_median(rabbitkit),
            ]);
        }
        eprintln!(
            "{}: {}",
            format_label(row),
            Vec::from_iter(cells.iter().flatten().cloned()).join("  ")
        );
        rows.push((format_label(row), cells));
    }
    let headings = ["sync ÷ raw", "msg/s", "RSS MB", "async ÷ raw", "msg/s", "RSS MB"];
    report::print_table("workload", &headings, rows);
    Ok(())
}
