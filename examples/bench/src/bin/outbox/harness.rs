//! The parent process: gives each run a new virtual host and database, and spawns its steps.

use crate::{
    plan::{Case, Measurement, Sizes, get_name},
    queue::QUEUE,
    report::{self, CaseSamples},
    run::{RUN_VARIABLE, Run, Sample, Step},
};
use anyhow::{Context, Result, ensure};
use postgres::{Client, NoTls};
use rabbitkit_cli::Tool;
use rabbitkit_sync::{Queue, Router};
use rabbitkit_testkit::live::Namespace;
use std::{
    env,
    process::{self, Command, Stdio},
    time::Instant,
};
use tempfile::TempDir;
use url::Url;

/// Runs each case once per round, and reverses their order every round.
pub fn run_rounds(
    cases: Vec<Case>,
    sizes: &Sizes,
    round_count: Option<u16>,
) -> Result<Vec<CaseSamples>> {
    let mut server = DatabaseServer::connect()?;
    let mut results: Vec<_> =
        cases.into_iter().map(|case| CaseSamples { case, samples: Vec::new() }).collect();
    let count_rounds =
        |case: &Case| round_count.unwrap_or_else(|| case.measurement.default_round_count());
    let last_round = results.iter().map(|result| count_rounds(&result.case)).max().unwrap_or(0);
    for round in 1..=last_round {
        let mut run_order: Vec<_> =
            results.iter_mut().filter(|result| round <= count_rounds(&result.case)).collect();
        if round % 2 == 0 {
            run_order.reverse();
        }
        for CaseSamples { case, samples } in run_order {
            let started_at = Instant::now();
            let database_url = server.create_database()?;
            let outcome = measure_case(*case, sizes, database_url);
            server.drop_database()?;
            let summary = match &outcome {
                Ok(sample) => report::summarize_sample(sample),
                Err(error) => format!("FAILED: {error:#}"),
            };
            eprintln!(
                "round {round}  {} {}: {summary}  ({:.1?})",
                get_name(&case.measurement),
                get_name(&case.contender),
                started_at.elapsed()
            );
            samples.push(outcome.ok());
        }
    }
    Ok(results)
}

fn measure_case(case: Case, sizes: &Sizes, database_url: String) -> Result<Sample> {
    let namespace = Namespace::new();
    let directory = TempDir::new()?;
    let run = Run {
        case,
        sizes: sizes.clone(),
        amqp_url: namespace.url(),
        database_url,
        sqlite_path: directory.path().join("outbox.sqlite"),
    };
    let topology = Router::new().declare(Queue::quorum(QUEUE)).topology()?;
    Tool::new(run.build_config()?).apply(&topology, |_, _| {})?;

    // This transaction has an id and a snapshot that are older than every row of the run.
    let mut old_session = Client::connect(&run.database_url, NoTls)?;
    if case.measurement == Measurement::LongTransaction {
        old_session
            .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")?;
    }
    spawn_step(Step::Prepare, &run)?;
    analyze_filled_tables(&run)?;
    Ok(serde_json::from_slice(&spawn_step(Step::Measure, &run)?)?)
}

/// Collects the statistics that autovacuum would collect at an unpredictable time. Those of an empty
/// table would give its queries plans that are slow once it has rows.
fn analyze_filled_tables(run: &Run) -> Result<()> {
    let mut client = Client::connect(&run.database_url, NoTls)?;
    let list_tables = "SELECT relid::regclass::text FROM pg_stat_user_tables
        WHERE pg_relation_size(relid) > current_setting('block_size')::bigint";
    for row in client.query(list_tables, &[])? {
        client.batch_execute(&format!("ANALYZE {}", row.get::<_, &str>(0)))?;
    }
    Ok(())
}

/// Returns the standard output of the step's process.
fn spawn_step(step: Step, run: &Run) -> Result<Vec<u8>> {
    let name = get_name(&step);
    let output = Command::new(env::current_exe()?)
        .args(["--child", &name])
        .env(RUN_VARIABLE, serde_json::to_string(run)?)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the step `{name}` ended with {}", output.status);
    Ok(output.stdout)
}

/// The PostgreSQL server at `DATABASE_URL`. The database that the URL names is not modified.
struct DatabaseServer {
    client: Client,
    url: Url,
    database_name: String,
}

impl DatabaseServer {
    fn connect() -> Result<Self> {
        let url = env::var("DATABASE_URL").context(
            "DATABASE_URL is not set: run this under `testkit/conformance/postgres with --fsync`",
        )?;
        let mut client = Client::connect(&url, NoTls).context("cannot connect to DATABASE_URL")?;
        let fsync: String = client.query_one("SHOW fsync", &[])?.get(0);
        ensure!(fsync == "on", "the server at DATABASE_URL has fsync={fsync}, expected on");
        let database_name = format!("rabbitkit_bench_{}", process::id());
        Ok(Self { client, url: Url::parse(&url)?, database_name })
    }

    /// Returns the new database's URL.
    fn create_database(&mut self) -> Result<String> {
        self.client.batch_execute(&format!("CREATE DATABASE {}", self.database_name))?;
        let mut url = self.url.clone();
        url.set_path(&self.database_name);
        Ok(url.into())
    }

    fn drop_database(&mut self) -> Result<()> {
        let sql = format!("DROP DATABASE {} WITH (FORCE)", self.database_name);
        Ok(self.client.batch_execute(&sql)?)
    }
}
