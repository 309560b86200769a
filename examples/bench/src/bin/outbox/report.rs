//! Markdown tables of medians. A ratio is the median of each round's ratio, which cancels drift in
//! the machine's speed.

use crate::{
    plan::{Case, Contender, Measurement, get_name},
    run::Sample,
};
use rabbitkit_bench::median;

/// A case and its sample from each round, or `None` for a round in which it failed.
pub struct CaseSamples {
    pub case: Case,
    pub samples: Vec<Option<Sample>>,
}

struct Column {
    heading: &'static str,
    decimal_count: usize,
    get_value: fn(&Sample) -> Option<f64>,
}

const RATE: Column = Column::new("msg/s", 0, |sample| sample.per_second);
const COMMITS: Column = Column::new("commits/s", 0, |sample| sample.commits_per_second);
const P50: Column = Column::new("p50 ms", 2, |sample| sample.p50_millis);
const P99: Column = Column::new("p99 ms", 2, |sample| sample.p99_millis);
const CPU: Column = Column::new("CPU µs/msg", 1, |sample| sample.cpu_micros);
const MEMORY: Column = Column::new("peak MB", 0, |sample| sample.peak_megabytes);
const COLUMNS: [Column; 6] = [RATE, COMMITS, P50, P99, CPU, MEMORY];

impl Column {
    const fn new(
        heading: &'static str,
        decimal_count: usize,
        get_value: fn(&Sample) -> Option<f64>,
    ) -> Self {
        Self { heading, decimal_count, get_value }
    }

    fn format_value(&self, value: f64) -> String {
        format!("{value:.*}", self.decimal_count)
    }
}

impl CaseSamples {
    pub fn count_failures(&self) -> usize {
        self.samples.iter().filter(|sample| sample.is_none()).count()
    }

    /// Returns the value of `column` in each round.
    fn list_values(&self, column: &Column) -> impl Iterator<Item = Option<f64>> {
        self.samples.iter().map(|sample| sample.as_ref().and_then(column.get_value))
    }

    /// Returns the ratios to `baseline` that both have values for, or `None` if there is none.
    fn format_ratios(&self, baseline: &Self) -> Option<String> {
        let is_same_measurement = self.case.measurement == baseline.case.measurement;
        let (label, columns) = if is_same_measurement {
            (get_name(&baseline.case.contender), &[RATE, P50, P99][..])
        } else {
            (get_name(&baseline.case.measurement), &[RATE, MEMORY][..])
        };
        let format_ratio = |column: &Column| {
            let rounds = self.list_values(column).zip(baseline.list_values(column));
            let ratio = median(rounds.filter_map(|(value, baseline)| Some(value? / baseline?)))?;
            Some(format!("{ratio:.2}×"))
        };
        let ratios = Vec::from_iter(columns.iter().filter_map(format_ratio));
        (!ratios.is_empty()).then(|| format!("{} {label}", ratios.join(" / ")))
    }
}

/// Returns whether the table compares `case` with `baseline`.
fn is_compared(case: &Case, baseline: &Case) -> bool {
    use Contender::*;
    if case.measurement == Measurement::Tenfold {
        return baseline.measurement == Measurement::Drain && baseline.contender == case.contender;
    }
    let is_blocking = matches!(case.contender, Postgres | Diesel);
    let has_blocking_baseline = is_blocking && case.measurement == Measurement::Drain;
    let is_rabbitkit = matches!(
        case.contender,
        Sqlx | TokioPostgres | Postgres | Diesel | Sqlite | SqlxBatch | PostgresBatch
    );
    let is_baseline = match baseline.contender {
        PublishAll => !has_blocking_baseline,
        PublishAllSync => has_blocking_baseline,
        PublishEach | HandWritten | Modkit | OutboxCore => true,
        _ => false,
    };
    is_rabbitkit && is_baseline && case.measurement == baseline.measurement
}

pub fn summarize_sample(sample: &Sample) -> String {
    let format_column = |column: &Column| {
        Some(format!("{} {}", column.format_value((column.get_value)(sample)?), column.heading))
    };
    Vec::from_iter(COLUMNS.iter().filter_map(format_column)).join(", ")
}

pub fn print_results(results: &[CaseSamples]) {
    let headings = COLUMNS.map(|column| column.heading).join(" | ");
    println!("| Measurement | Contender | Runs | {headings} | Ratios |");
    println!("|---|---|---:|{}---|", "---:|".repeat(COLUMNS.len()));
    for result in results {
        let medians = COLUMNS.map(|column| {
            let value = median(result.list_values(&column).flatten());
            value.map(|value| column.format_value(value)).unwrap_or_default()
        });
        let baselines = results.iter().filter(|baseline| is_compared(&result.case, &baseline.case));
        let ratios =
            Vec::from_iter(baselines.filter_map(|baseline| result.format_ratios(baseline)));
        println!(
            "| {} | {} | {} | {} | {} |",
            get_name(&result.case.measurement),
            get_name(&result.case.contender),
            result.samples.len() - result.count_failures(),
            medians.join(" | "),
            ratios.join("; ")
        );
    }
    println!(
        "\nRatios are of msg/s, p50 and p99, as present. Those of `tenfold` are of msg/s and peak MB."
    );
}
